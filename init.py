"""Initialisers for parameters, as in AXLearn."""

from ascforge.compiler.frontend.tracer.fans import AxisType, FanAxes, compute_fans, maybe_prepend_axis
from ascforge.compiler.frontend.tracer.initializers import (
    ConstantInitializer,
    DefaultInitializer,
    Initializer,
    WeightInitializer,
    constant,
    he,
    lecun,
    prelu_gain,
    xavier,
)

__all__ = [
    "AxisType",
    "ConstantInitializer",
    "DefaultInitializer",
    "FanAxes",
    "Initializer",
    "WeightInitializer",
    "compute_fans",
    "constant",
    "he",
    "lecun",
    "maybe_prepend_axis",
    "prelu_gain",
    "xavier",
]
