"""The inverse trigonometric functions of f32, composed from one series."""

import math

from ascforge.compiler.frontend.bits import sign_bit, with_sign
from ascforge.ir.value import Value

_WIDEST_SLOPE = math.tan(math.pi / 8)
_LAST_POWER = 17
"""Up to tan(pi / 8), the next term of the series is below 1e-8 of the result."""


def angle(rise: Value, run: Value) -> Value:
    """Of a point that is not left of the origin, measured from the nearest multiple of 45 degrees."""
    negative = rise < 0
    rise = negative.select(-rise, rise)
    flat, steep = rise < run * _WIDEST_SLOPE, run < rise * _WIDEST_SLOPE
    slope = flat.select(rise, steep.select(-run, rise - run)) / flat.select(
        run, steep.select(rise, rise + run)
    )
    series = slope.full(1 / _LAST_POWER)
    for power in range(_LAST_POWER - 2, 0, -2):
        series = 1 / power - series * (slope * slope)
    angle = slope * series + flat.select(0, steep.select(slope.full(math.pi / 2), math.pi / 4))
    return negative.select(-angle, angle)


def atan(x: Value) -> Value:
    return angle(x, x.full(1))


def asin(x: Value) -> Value:
    return angle(x, ((1 - x) * (1 + x)).op("sqrt"))


def acos(x: Value) -> Value:
    return angle((1 - x).op("sqrt"), (1 + x).op("sqrt")) * 2


def atan2(rise: Value, run: Value) -> Value:
    """It does without `abs`, whose gradient at 0 would put a kink on each axis."""
    up, along = with_sign(rise, rise), with_sign(run, run)
    # Two zeros or two infinities have no slope of their own.
    alike, flat = up.op("equal", along) & (up + up).op("equal", up), up.op("equal", 0)
    first = angle(alike.select(flat.select(0, up.full(1)), up), alike.select(1, along))
    return with_sign(sign_bit(run).select(math.pi - first, first), rise)
