"""Activations and norms, as compositions. 16-bit operands are computed in f32 and rounded once."""

import math

from ascforge.ir.dtypes import FLOATS, Shape
from ascforge.ir.ops.schema import Amp, Saves, common_dtype, composite
from ascforge.ir.value import Value


def _wide(x: Value) -> Value:
    common_dtype([x.type], FLOATS)
    return x.widen()


@composite(Amp.KEEP_INPUT, Saves.OUTPUT, gradient=lambda g, y, x: [(y <= 0).select(0, g)])
def relu(x: Value) -> Value:
    return x.op("maximum", 0)


@composite(Amp.PROMOTE, Saves.OUTPUT, gradient=lambda g, y, x: [g * (y * (1 - y))])
def sigmoid(x: Value) -> Value:
    return (1 / (1 + (-_wide(x)).op("exp"))).cast(x.dtype)


@composite(Amp.FORCE_FP32)
def gelu(x: Value, *, approximate: bool) -> Value:
    wide = _wide(x)
    if approximate:
        curve = ((wide + wide * wide * wide * 0.044715) * math.sqrt(2 / math.pi)).op("tanh")
    else:
        curve = (wide * math.sqrt(0.5)).op("erf")
    return (wide * 0.5 * (curve + 1)).cast(x.dtype)


def _softmax_gradient(g: Value, y: Value, x: Value, *, axes: Shape) -> list[Value]:
    g, y = g.widen(), y.widen()
    return [(y * (g - (g * y).reduce("sum", axes))).cast(x.dtype)]


@composite(Amp.FORCE_FP32, Saves.OUTPUT, gradient=_softmax_gradient)
def softmax(x: Value, *, axes: Shape) -> Value:
    wide = _wide(x)
    weights = (wide - wide.reduce("max", axes)).op("exp")
    return (weights / weights.reduce("sum", axes)).cast(x.dtype)


def log_sum_exp_shifted(shifted: Value, axes: Shape) -> Value:
    """For values whose maximum is 0. That term is kept out of the sum, where its 1 would swamp the rest."""
    peak = shifted.op("equal", 0)
    rest = peak.select(0, shifted.op("exp")).reduce("sum", axes)
    return (rest + (peak.cast(shifted.dtype).reduce("sum", axes) - 1)).op("log1p")


def _log_softmax_gradient(g: Value, y: Value, x: Value, *, axes: Shape) -> list[Value]:
    g, y = g.widen(), y.widen()
    return [(g - y.op("exp") * g.reduce("sum", axes)).cast(x.dtype)]


@composite(Amp.FORCE_FP32, Saves.OUTPUT, gradient=_log_softmax_gradient)
def log_softmax(x: Value, *, axes: Shape) -> Value:
    wide = _wide(x)
    shifted = wide - wide.reduce("max", axes)
    return (shifted - log_sum_exp_shifted(shifted, axes)).cast(x.dtype)


@composite(Amp.FORCE_FP32)
def reduce_norm(x: Value, *, axes: Shape, order: float) -> Value:
    """The p-norm. In f16 the squares would overflow from 256 on."""
    wide = _wide(x)
    if order == 2:
        return (wide * wide).reduce("sum", axes).op("sqrt").cast(x.dtype)
    return wide.op("abs").op("pow", order).reduce("sum", axes).op("pow", 1 / order).cast(x.dtype)


@composite(Amp.FORCE_FP32)
def rms_norm(x: Value, *, axes: Shape, epsilon: float) -> Value:
    """Without the scale, which a front end multiplies in."""
    wide = _wide(x)
    return (wide / ((wide * wide).reduce("mean", axes) + epsilon).op("sqrt")).cast(x.dtype)


@composite(Amp.FORCE_FP32)
def layer_norm(x: Value, *, axes: Shape, epsilon: float) -> Value:
    """Without the scale and the bias."""
    wide = _wide(x)
    return rms_norm(wide - wide.reduce("mean", axes), axes=axes, epsilon=epsilon).cast(x.dtype)
