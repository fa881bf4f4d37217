"""The converters, one module for each family of ATen ops. Importing a module declares its converters."""

from ascforge.compiler.frontend.torch.converters import (
    elementwise,
    indexing,
    neural,
    recurrent,
    reductions,
    selection,
    shapes,
    windows,
)

__all__ = [
    "elementwise",
    "indexing",
    "neural",
    "recurrent",
    "reductions",
    "selection",
    "shapes",
    "windows",
]
