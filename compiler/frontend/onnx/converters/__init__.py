"""The meaning of each ONNX op. Importing a family's module registers its converters."""

from ascforge.compiler.frontend.onnx.call import CONVERTERS
from ascforge.compiler.frontend.onnx.converters import (
    activations,
    constants,
    convolution,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    scatter,
    shapes,
)

__all__ = [
    "CONVERTERS",
    "activations",
    "constants",
    "convolution",
    "elementwise",
    "indexing",
    "linear",
    "normalization",
    "pooling",
    "quantization",
    "recurrent",
    "reductions",
    "resize",
    "scatter",
    "shapes",
]
