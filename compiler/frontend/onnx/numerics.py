"""Arithmetic that the graph IR has no primitive for, composed without losing accuracy."""

import math

import numpy as np

from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.value import Value

_QUOTIENT_BITS = 11
"""A quotient this short times half of an f32 significand is exact."""


def log1p(x: Value) -> Value:
    """The factor x / ((1 + x) - 1) undoes the rounding of 1 + x."""
    rounded = x + 1
    vanished = rounded.op("equal", 1)
    correction = (x > 1).select(1, x / vanished.select(1, rounded - 1))
    return vanished.select(x, rounded.op("log") * correction)


def expm1(x: Value) -> Value:
    """Near zero, where exp(x) - 1 cancels, the Taylor series is exact to f32."""
    near = x.op("abs") < 0.25
    small = near.select(x, 0)
    series = small / 7 + 1
    for order in range(6, 1, -1):
        series = series * small * (1 / order) + 1
    return near.select(small * series, x.op("exp") - 1)


def softplus(x: Value) -> Value:
    positive = x > 0
    return positive.select(x, 0) + log1p(positive.select(-x, x).op("exp"))


def log_sum_exp_shifted(shifted: Value, axes: Shape) -> Value:
    """For values whose maximum is 0. That term is kept out of the sum, where its 1 would swamp the rest."""
    peak = shifted.op("equal", 0)
    rest = peak.select(0, shifted.op("exp")).reduce("sum", axes)
    return log1p(rest + (peak.cast(shifted.dtype).reduce("sum", axes) - 1))


def remainder(x: Value, y: Value) -> Value:
    """Exact, with the sign of `x`."""
    if not x.dtype.is_float:
        return x - x / y * y
    wide = x.widen()
    size = _positive_remainder(wide.op("abs"), y.widen().op("abs"), x.dtype)
    signed = (wide < 0).select(-size, size)
    return y.op("isnan").select(y, signed.cast(x.dtype))


def modulo(x: Value, y: Value) -> Value:
    """With the sign of `y`, as in Python."""
    rest = remainder(x, y)
    if x.dtype is DType.U8:
        return rest
    result = (((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))).select(rest + y, rest)
    if x.dtype.is_float:
        return result.op("equal", 0).select((y < 0).select(x.full(-0.0), 0), result)
    return result


def _positive_remainder(x: Value, y: Value, source: DType) -> Value:
    """Long division in f32, a few bits of the quotient at a time. x - trunc(x / y) * y would round."""
    top, bottom = (16, -24) if source is DType.F16 else (128, -149)
    if y.constant is not None:
        bottom = max(bottom, math.frexp(np.min(y.constant, initial=2.0**127, where=y.constant > 0))[1] - 1)
    # Halving the largest dividends keeps every product below finite.
    huge = x >= 2.0**127
    rest, y_high = huge.select(x * 0.5, x), _high_half(y)
    for shift in reversed(range(0, max(top - bottom, 1), _QUOTIENT_BITS)):
        divisor, high = _scale(y, shift), _scale(y_high, shift)
        quotient = (rest / divisor).op("floor")
        reduced = rest - quotient * high - quotient * (divisor - high)
        rest = (rest >= divisor).select((reduced < 0).select(reduced + divisor, reduced), rest)
    rest = huge.select(rest + rest, rest)
    return (rest >= y).select(rest - y, rest)


def _high_half(x: Value) -> Value:
    """The leading 12 bits, by Veltkamp's split."""
    scale = (x > 2.0**100).select(x.full(2.0**-16), 1)
    scaled = x * scale
    spread = scaled * 4097
    return (spread - (spread - scaled)) / scale


def _scale(x: Value, exponent: int) -> Value:
    """x * 2**exponent, even where that power is beyond f32."""
    while exponent:
        step = min(exponent, 127)
        x, exponent = x * 2.0**step, exponent - step
    return x


def integer_power(x: Value, exponent: Value) -> Value:
    """By repeated squaring. A negative power truncates to 0 unless the base is 1 or -1."""
    exponent = exponent.cast(DType.I64) if exponent.dtype is DType.U8 else exponent
    if exponent.constant is not None and exponent.type.size == 1 and 0 < exponent.constant.item() < 64:
        result = x
        for digit in f"{exponent.constant.item():b}"[1:]:
            result = result * result * x if digit == "1" else result * result
        return result.with_rank(max(x.rank, exponent.rank))
    # Outside 0 to 63 only the bases 0, 1 and -1 give a result that fits, and only parity matters to them.
    parity = remainder(exponent, exponent.full(2)).op("abs")
    left = ((exponent < 0) | (exponent > 63)).select(parity + 62, exponent).cast(DType.F32)
    result = x.full(1)
    for bit in (32, 16, 8, 4, 2, 1):
        taken = left >= bit
        left = taken.select(left - bit, left)
        result = result * result * taken.select(x, 1)
    return ((exponent < 0) & x.op("abs").op("not_equal", 1)).select(0, result)
