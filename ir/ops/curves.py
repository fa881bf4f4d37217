"""Functions of one float that no chip has a call for, composed without losing accuracy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ascforge.ir.dtypes import FLOATS, Array
from ascforge.ir.ops.elementwise import ERF_SLOPE, declare, each_element
from ascforge.ir.ops.refinements import sine_error
from ascforge.ir.ops.schema import Amp, Saves
from ascforge.ir.value import Value

Curve = Callable[[Value], Value]

_LN2 = math.log(2)
_LN10 = math.log(10)
_ERFC_SERIES = (
    *(-0.0601071805, 0.28943968, -0.496818301, 0.28850441, -0.0333929985),
    *(0.205358408, 0.242479771, 0.282453802, 0.282082359),
)
"""A least-squares fit in t = 2 / (2 + x) of erfc(x) * exp(x**2) / t, within 6e-8 for x from 0 to 10."""


def _curve(
    name: str, numpy: Callable[..., Any], amp: Amp, formula: Curve, slope: Curve, **fields: Any
) -> None:
    """`formula` and `slope`, its derivative, get f32, so a 16-bit result is rounded once."""
    declare(
        name,
        numpy,
        amp,
        FLOATS,
        expand=lambda x: formula(x.widen()).cast(x.dtype),
        gradient=lambda g, y, x: [(g.widen() * slope(x.widen())).cast(x.dtype)],
        saves=Saves.INPUTS,
        **fields,
    )


def _exp2(x: Value) -> Value:
    return x.full(2).op("pow", x)


def _expm1(x: Value) -> Value:
    """Near zero, where exp(x) - 1 cancels, the Taylor series is exact to f32."""
    near = x.op("abs") < 0.25
    small = near.select(x, 0)
    series = small / 7 + 1
    for order in range(6, 1, -1):
        series = series * small * (1 / order) + 1
    return near.select(small * series, x.op("exp") - 1)


def _log1p(x: Value) -> Value:
    """The factor x / ((1 + x) - 1) undoes the rounding of 1 + x."""
    rounded = x + 1
    vanished = rounded.op("equal", 1)
    correction = (x > 1).select(1, x / vanished.select(1, rounded - 1))
    return vanished.select(x, rounded.op("log") * correction)


_curve("exp2", np.exp2, Amp.FORCE_FP32, _exp2, lambda x: _exp2(x) * _LN2)
_curve("expm1", np.expm1, Amp.FORCE_FP32, _expm1, lambda x: x.op("exp"))
_curve("log1p", np.log1p, Amp.FORCE_FP32, _log1p, lambda x: 1 / (x + 1))
_curve("log2", np.log2, Amp.FORCE_FP32, lambda x: x.op("log") / _LN2, lambda x: 1 / (x * _LN2), positive=True)
_curve(
    "log10", np.log10, Amp.FORCE_FP32, lambda x: x.op("log") / _LN10, lambda x: 1 / (x * _LN10), positive=True
)


def _bell(x: Value) -> Value:
    return (-(x * x)).op("exp")


def _erfc(x: Value) -> Value:
    """1 - erf(x) would be zero from x = 4 on."""
    t = 2 / (x.op("abs") + 2)
    series = t.full(_ERFC_SERIES[0])
    for coefficient in _ERFC_SERIES[1:]:
        series = series * t + coefficient
    tail = series * t * _bell(x)
    return (x < 0).select(2 - tail, tail)


def _tan_slope(x: Value) -> Value:
    return 1 / (x.op("cos") * x.op("cos"))


def _tan_error(y: Array, x: Array) -> Any:
    """Unbounded where the cosine's own error reaches 0."""
    error = sine_error(y, x)
    return error * (1 + np.abs(y)) / np.maximum(np.abs(np.cos(x)) - error, 0)


_curve("erfc", each_element(math.erfc), Amp.PROMOTE, _erfc, lambda x: _bell(x) * -ERF_SLOPE)
_curve("tan", np.tan, Amp.PROMOTE, lambda x: x.op("sin") / x.op("cos"), _tan_slope, error=_tan_error)


def _cosh(x: Value) -> Value:
    root = (x.op("abs") * 0.5).op("exp")  # exp(x) itself overflows before cosh(x) does
    return root * 0.5 * root + 0.5 / root / root


def _sinh(x: Value) -> Value:
    size = x.op("abs")
    grown = _expm1(size)
    return x.op("sign") * (size < 10).select((grown + grown / (grown + 1)) * 0.5, _cosh(x))


def _asinh(x: Value) -> Value:
    size = x.op("abs")
    near = _log1p(size + size * size / ((size * size + 1).op("sqrt") + 1))
    return x.op("sign") * (size > 4096).select(size.op("log") + _LN2, near)


def _acosh_root(x: Value) -> Value:
    return (x - 1).op("sqrt") * (x + 1).op("sqrt")


def _acosh(x: Value) -> Value:
    return (x > 4096).select(x.op("log") + _LN2, _log1p(x - 1 + _acosh_root(x)))


def _atanh(x: Value) -> Value:
    return (_log1p(x) - _log1p(-x)) * 0.5


_curve("cosh", np.cosh, Amp.FORCE_FP32, _cosh, _sinh)
_curve("sinh", np.sinh, Amp.FORCE_FP32, _sinh, _cosh)
_curve("asinh", np.arcsinh, Amp.PROMOTE, _asinh, lambda x: (x * x + 1).op("rsqrt"))
_curve("acosh", np.arccosh, Amp.FORCE_FP32, _acosh, lambda x: 1 / _acosh_root(x))
_curve("atanh", np.arctanh, Amp.FORCE_FP32, _atanh, lambda x: 1 / ((1 - x) * (1 + x)))


def _softplus_of_array(x: Array) -> Any:
    return np.logaddexp(x, 0)


def _softplus(x: Value) -> Value:
    positive = x > 0
    return positive.select(x, 0) + _log1p(positive.select(-x, x).op("exp"))


def _mish_gate(x: Value) -> Value:
    """tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2), and is 1 in f32 long before x reaches 20."""
    grown = x.op("minimum", 20).op("exp")
    numerator = grown * (grown + 2)
    return numerator / (numerator + 2)


def _mish_slope(x: Value) -> Value:
    gate = _mish_gate(x)
    return gate + x * x.op("sigmoid") * (1 - gate * gate)


_curve("softplus", _softplus_of_array, Amp.FORCE_FP32, _softplus, lambda x: x.op("sigmoid"))
_curve(
    "mish",
    lambda x: x * np.tanh(_softplus_of_array(x)),
    Amp.FORCE_FP32,
    lambda x: x * _mish_gate(x),
    _mish_slope,
)
