"""Rounding and clipping. Each keeps its operand's type under autocast."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ascforge.ir.dtypes import FLOATS, Array
from ascforge.ir.ops.elementwise import declare
from ascforge.ir.ops.schema import Amp, Saves
from ascforge.ir.value import Value


def _rounding(name: str, numpy: Callable[..., Any], mode: str) -> None:
    declare(name, numpy, Amp.KEEP_INPUT, call=mode, simplify=lambda x: x if x.dtype.is_integer else None)


def round_half_away(x: Array) -> Any:
    """Ties go away from zero. Adding 0.5 would round a second time."""
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_rounding("ceil", np.ceil, "CAST_CEIL")
_rounding("floor", np.floor, "CAST_FLOOR")
_rounding("round", np.round, "CAST_RINT")
_rounding("round_away", round_half_away, "CAST_ROUND")
_rounding("trunc", np.trunc, "CAST_TRUNC")


def _round_decimals(x: Value, *, decimals: int) -> Value:
    wide, scale = x.widen(), 10.0 ** abs(decimals)
    rounded = (wide * scale).op("round") / scale if decimals > 0 else (wide / scale).op("round") * scale
    return rounded.cast(x.dtype)


declare("round_decimals", np.round, Amp.KEEP_INPUT, FLOATS, expand=_round_decimals)


def _clip(x: Value, low: Value, high: Value) -> Value:
    """A bound at the end of the type's range takes no instruction."""
    for op, bound, end in zip(("maximum", "minimum"), (low, high), x.dtype.extremes, strict=True):
        if bound.rank or bound.constant is None or bound.constant != end:
            x = x.op(op, bound)
    return x


def _clip_gradient(g: Value, y: Value, x: Value, low: Value, high: Value) -> list[Value]:
    """On a bound, all of it goes to `x`, as in PyTorch."""
    takers = ((x >= low) & (x <= high), (x < low) & (low < high), (x > high) | (high < low))
    return [taker.select(g, 0) for taker in takers]


declare(
    "clip",
    lambda x, low, high: np.minimum(np.maximum(x, low), high),
    Amp.KEEP_INPUT,
    expand=_clip,
    gradient=_clip_gradient,
    saves=Saves.INPUTS,
)
