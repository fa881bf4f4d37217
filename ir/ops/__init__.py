"""The op registry. Importing a family's module declares its ops."""

from ascforge.ir.ops import (
    bitwise,
    cube,
    curves,
    elementwise,
    linear,
    moves,
    neural,
    pooling,
    reductions,
    refinements,
    remainders,
    rounding,
    views,
)
from ascforge.ir.ops.schema import REGISTRY, Amp, Kind, OpSchema, Saves, lookup

__all__ = [
    "REGISTRY",
    "Amp",
    "Kind",
    "OpSchema",
    "Saves",
    "bitwise",
    "cube",
    "curves",
    "elementwise",
    "linear",
    "lookup",
    "moves",
    "neural",
    "pooling",
    "reductions",
    "refinements",
    "remainders",
    "rounding",
    "views",
]
