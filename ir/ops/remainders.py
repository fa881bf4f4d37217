"""Remainders, floor division and gcd. On floats they are exact, where x - floor(x / y) * y would round."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ascforge.ir.dtypes import INTEGERS, Array, DType
from ascforge.ir.ops.elementwise import declare
from ascforge.ir.ops.refinements import leading_bits
from ascforge.ir.ops.schema import Amp, Round, Saves
from ascforge.ir.value import Value

_QUOTIENT_BITS = 11
"""A quotient this short times half of an f32 significand is exact."""
_EXACT_IN_F32 = 2**23
"""Whole numbers up to this leave room for the product within a remainder."""


def _fmod(x: Value, y: Value) -> Value:
    """With the sign of `x`."""
    if not x.dtype.is_float:
        return x - x / y * y
    wide = x.widen()
    size = _positive_remainder(wide.op("abs"), y.widen().op("abs"), x.dtype)
    signed = (wide < 0).select(-size, size)
    return y.op("isnan").select(y, signed.cast(x.dtype))


def _signs_differ(rest: Value, y: Value) -> Value:
    return ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))


def _remainder(x: Value, y: Value) -> Value:
    """With the sign of `y`, as in Python."""
    rest = _fmod(x, y)
    if x.dtype.is_unsigned:
        return rest
    result = _signs_differ(rest, y).select(rest + y, rest)
    if x.dtype.is_float:
        return result.op("equal", 0).select((y < 0).select(x.full(-0.0), 0), result)
    return result


def _floor_div(x: Value, y: Value) -> Value:
    """1 // 0.1 is 9, as in Python, although 1 / 0.1 rounds to 10."""
    rest, divisor = _fmod(x, y).widen(), y.widen()
    plain = x.widen() / divisor
    whole = ((x.widen() - rest) / divisor).op("round") if x.dtype.is_float else plain
    result = _signs_differ(rest, divisor).select(whole - 1, whole)
    return y.op("equal", 0).select(plain, result).cast(x.dtype) if x.dtype.is_float else result


def _positive_remainder(x: Value, y: Value, source: DType) -> Value:
    """Long division in f32, a few bits of the quotient at a time."""
    top, bottom = (16, -24) if source is DType.F16 else (128, -149)
    if y.constant is not None:
        if (np.frexp(y.constant)[0] == 0.5).all() and (y.constant >= 1).all():  # then no step rounds
            return x - (x / y).op("floor") * y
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
    scale = (x > 2.0**100).select(x.full(2.0**-16), 1)
    return leading_bits(x * scale, 12) / scale


def _scale(x: Value, exponent: int) -> Value:
    """x * 2**exponent, even where that power is beyond f32."""
    while exponent:
        step = min(exponent, 127)
        x, exponent = x * 2.0**step, exponent - step
    return x


def _declare(
    name: str, numpy: Callable[..., Any], expand: Callable[[Value, Value], Value], **fields: Any
) -> None:
    def on_integers(x: Value, y: Value) -> Value | None:
        """These take only a few steps, and their division is then there for other passes to see."""
        return None if x.dtype.is_float else expand(x, y)

    declare(name, numpy, Amp.FORCE_FP32, expand=expand, simplify=on_integers, **fields)


def _declare_remainder(name: str, numpy: Callable[..., Any], expand: Callable[[Value, Value], Value]) -> None:
    def meaning(x: Array, y: Array) -> Any:
        """An integer divided by zero gives 0, so all of it remains."""
        return numpy(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, numpy(x, y))

    def gradient(g: Value, rest: Value, x: Value, y: Value) -> list[Value]:
        quotient = ((x.widen() - rest.widen()) / y.widen()).op("round")
        return [g, -(g.widen() * quotient).cast(g.dtype)]

    _declare(name, meaning, expand, gradient=gradient, saves=Saves.BOTH)


_declare_remainder("fmod", np.fmod, _fmod)
_declare_remainder("remainder", np.remainder, _remainder)
_declare("floor_div", np.floor_divide, _floor_div)


def _gcd(x: Value, y: Value) -> Value:
    wide = DType.I64 if x.dtype in (DType.I64, DType.U32) else DType.I32
    low, high = x.dtype.extremes
    return x.cast(wide).op("euclid", y.cast(wide), limit=int(max(-low, high))).cast(x.dtype)


def _euclid_rounds(*, limit: int) -> list[Round]:
    """Euclid's steps with the least absolute remainder, two to a trip, for operands up to `limit` in size.

    Until one of a pair is 0, k steps leave it within `limit` over the kth Pell number. So the pair soon fits
    f32, where steps are cheaper, and at last the second is 1 or -1.
    """
    pell = [0, 1]
    while pell[-1] <= limit // 2:
        pell.append(2 * pell[-1] + pell[-2])
    on_integers = next(k for k in range(0, len(pell), 2) if limit <= max(pell[k], 1) * _EXACT_IN_F32) // 2
    return [
        Round(_integer_steps, on_integers),
        Round(_to_floats),
        Round(_float_steps, (len(pell) - 1) // 2 - on_integers),
        Round(_divisor),
    ]


def _integer_steps(a: Value, b: Value) -> list[Value]:
    """Any whole quotient keeps the divisors, so one that is estimated in f32 will do, as will any by 0.

    One that is too long for f32 wastes two steps, but gains the twenty bits of fifteen.
    """
    near_b = b.cast(DType.F32)
    a = a - (a.cast(DType.F32) / near_b).op("round").cast(a.dtype) * b
    return [a, b - (near_b / a.cast(DType.F32)).op("round").cast(a.dtype) * a]


def _to_floats(a: Value, b: Value) -> list[Value]:
    """A pair that has ended may be too large for f32, so its sum is kept, and a product that tells."""
    x, y = a.cast(DType.F32), b.cast(DType.F32)
    return [x, y, x * y, a + b]


def _float_steps(x: Value, y: Value, *kept: Value) -> list[Value]:
    """The fraction changes no whole number but 0, by which it keeps a quotient finite."""
    x = x - (x / (y + 2.0**-30)).op("round") * y
    return [x, y - (y / (x + 2.0**-30)).op("round") * x, *kept]


def _divisor(x: Value, y: Value, product: Value, early: Value) -> list[Value]:
    late = (x * y).op("equal", 0).select(x + y, 1)
    return [product.op("equal", 0).select(early, late.cast(early.dtype)).op("abs")]


declare("gcd", np.gcd, Amp.KEEP_INPUT, INTEGERS, expand=_gcd)
declare(
    "euclid", lambda x, y, limit: np.gcd(x, y), Amp.KEEP_INPUT, (DType.I32, DType.I64), rounds=_euclid_rounds
)
