"""The op registry. Importing a family's module declares its ops."""

from ascforge.ir.ops import cube, elementwise, linear, moves, neural, pooling, reductions, views
from ascforge.ir.ops.schema import REGISTRY, Amp, Kind, OpSchema, Saves, lookup

__all__ = [
    "REGISTRY",
    "Amp",
    "Kind",
    "OpSchema",
    "Saves",
    "cube",
    "elementwise",
    "linear",
    "lookup",
    "moves",
    "neural",
    "pooling",
    "reductions",
    "views",
]
