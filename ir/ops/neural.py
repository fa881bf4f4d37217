"""Activations and norms, as compositions. 16-bit operands are computed in f32 and rounded once."""

import math

from ascforge.ir.dtypes import FLOATS, Shape
from ascforge.ir.ops.schema import Amp, Saves, common_dtype, composite
from ascforge.ir.value import Value

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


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
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which takes fewer steps and does not cancel
        twice = (wide * wide * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE) * wide
        return (wide * twice.op("sigmoid")).cast(x.dtype)
    return (wide * 0.5 * ((wide * math.sqrt(0.5)).op("erf") + 1)).cast(x.dtype)


@composite(Amp.FORCE_FP32)
def elu(x: Value, *, alpha: float, width: float) -> Value:
    """With `alpha` for its width it is CELU. At 0 the slope is the curve's, as in PyTorch."""
    wide = _wide(x)
    positive = wide > 0
    left = positive.select(0, wide)
    curve = (left if width == 1 else left / width).op("expm1")
    return positive.select(wide, curve if alpha == 1 else curve * alpha).cast(x.dtype)


def _hard_sigmoid_gradient(g: Value, y: Value, x: Value, *, alpha: float, beta: float) -> list[Value]:
    """At both kinks it is 0, as in PyTorch."""
    line = x.widen() * alpha + beta
    return [((line > 0) & (line < 1)).select(g * alpha, 0)]


@composite(Amp.PROMOTE, gradient=_hard_sigmoid_gradient)
def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return (_wide(x) * alpha + beta).op("minimum", 1).op("maximum", 0).cast(x.dtype)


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


def _norm_gradient(g: Value, y: Value, x: Value, *, axes: Shape, order: float) -> list[Value]:
    """It is 0 for an element that is 0, and so for a row of them, as in PyTorch."""
    g, norm, wide = g.widen(), y.widen(), x.widen()
    share = wide / norm.op("equal", 0).select(math.inf, norm)
    if order == 1:
        share = share.op("sign")
    elif order != 2:
        share = share.op("equal", 0).select(0, share.op("sign") * share.op("abs").op("pow", order - 1))
    return [(g * share).cast(x.dtype)]


@composite(Amp.FORCE_FP32, Saves.BOTH, gradient=_norm_gradient)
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
