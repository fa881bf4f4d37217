"""Sampling an image at the points of a grid: a weighted sum of gathered pixels."""

import functools
import itertools
import math
from typing import NamedTuple

from ascforge.compiler.frontend.arrange import (
    align,
    index_dtype,
    pick,
    positions,
)
from ascforge.ir.dtypes import FLOATS, dense_strides
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.value import Value

_CUBIC_A = -0.75


class _Tap(NamedTuple):
    """One neighbour along one axis, for every point of the grid."""

    position: Value
    """Always within the axis."""
    weight: Value | None
    inside: Value | None
    """False where it reads the padding of zeros."""


def grid_sample(x: Value, grid: Value, mode: str, padding: str, corners: bool) -> Value:
    """`mode` is linear, nearest or cubic, and `padding` zeros, border or reflection."""
    for operand in (x, grid):
        common_dtype([operand.type], FLOATS)
    if x.rank < 3 or grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.rank - 2):
        raise AscforgeError(
            f"grid {grid.type} does not suit {x.type}; pass [N, C, ...] and [N, ..., one coordinate per axis]"
        )
    batch, channels, *extents = x.shape
    pixels = x.move_axis(1, x.rank - 1).reshape((batch * math.prod(extents), channels))
    dtype, last = index_dtype(pixels.shape[0]), grid.rank - 1
    first = align(positions(x, batch, dtype) * math.prod(extents), 0, last)
    # The grid names the axes from the last to the first.
    axes = [
        _taps(pick(grid.widen(), last, last - 2 - i), n, mode, padding, corners)
        for i, n in enumerate(extents)
    ]
    terms = []
    for taps in itertools.product(*axes):
        steps = zip(taps, dense_strides(tuple(extents)), strict=True)
        at = sum((tap.position.cast(dtype) * stride for tap, stride in steps), first)
        term = pixels.op("gather", at, axis=0).widen()
        if weights := [tap.weight for tap in taps if tap.weight]:
            term = term * align(functools.reduce(Value.__mul__, weights), 0, x.rank)
        if insides := [tap.inside for tap in taps if tap.inside]:
            term = align(functools.reduce(Value.__and__, insides), 0, x.rank).select(term, 0)
        terms.append(term)
    return functools.reduce(Value.__add__, terms).cast(x.dtype).move_axis(last, 1)


def _taps(coordinate: Value, extent: int, mode: str, padding: str, corners: bool) -> list[_Tap]:
    at = (coordinate + 1) * ((extent - 1) / 2) if corners else ((coordinate + 1) * extent - 1) * 0.5
    if padding != "reflection":
        at = at.op("clip", -3, extent + 2)  # no tap is inside from there on, and an infinity gives no NaN
    taps = []
    for position, weight in _neighbours(at, mode):
        if padding == "reflection":
            low, span = (0.0, extent - 1) if corners else (-0.5, extent)
            position = _reflected(position - low, max(span, 1)) + low
        inside = ~((position < 0) | (position > extent - 1)) if padding == "zeros" else None
        taps.append(_Tap((position > 0).select(position, 0).op("minimum", extent - 1), weight, inside))
    return taps


def _neighbours(at: Value, mode: str) -> list[tuple[Value, Value | None]]:
    if mode == "nearest":
        return [(at.op("round"), None)]
    below = at.op("floor")
    past = at - below
    if mode == "linear":
        return [(below, 1 - past), (below + 1, past)]
    near = [(d * (_CUBIC_A + 2) - (_CUBIC_A + 3)) * d * d + 1 for d in (past, 1 - past)]
    far = [d * (d - 1) * (d - 1) * _CUBIC_A for d in (past, 1 - past)]
    return [(below - 1, far[0]), (below, near[0]), (below + 1, near[1]), (below + 2, far[1])]


def _reflected(x: Value, span: int) -> Value:
    """Folded back and forth into 0 to `span`."""
    return (x - (x / (2 * span)).op("round") * (2 * span)).op("abs")
