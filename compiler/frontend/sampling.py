"""Sampling an image at the points of a grid: a weighted sum of gathered pixels."""

import functools
import math
from typing import NamedTuple

from ascforge.compiler.frontend.arrange import align, index_dtype, pick, positions
from ascforge.ir.dtypes import FLOATS, dense_strides
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.value import Value

_CUBIC_A = -0.75


class _Neighbours(NamedTuple):
    """Those along one axis, for every point of the grid. They lie along a leading axis of their own."""

    positions: Value
    """Always within the axis."""
    weights: Value | None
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
    coordinates = (pick(grid.widen(), last, last - 2 - i) for i in range(len(extents)))
    axes = [
        _neighbours(coordinate.with_rank(last + len(extents) - i), extent, mode, padding, corners)
        for i, (coordinate, extent) in enumerate(zip(coordinates, extents, strict=True))
    ]
    steps = zip(axes, dense_strides(tuple(extents)), strict=True)
    at = sum((axis.positions.cast(dtype) * stride for axis, stride in steps), first)
    terms = pixels.op("gather", at, axis=0).widen()
    if weights := [axis.weights for axis in axes if axis.weights]:
        terms = terms * align(functools.reduce(Value.__mul__, weights), 0, terms.rank)
    if insides := [axis.inside for axis in axes if axis.inside]:
        terms = align(functools.reduce(Value.__and__, insides), 0, terms.rank).select(terms, 0)
    total = terms.reduce("sum", range(len(extents)), keepdims=False)
    return total.cast(x.dtype).move_axis(last, 1)


def _neighbours(coordinate: Value, extent: int, mode: str, padding: str, corners: bool) -> _Neighbours:
    at = (coordinate + 1) * ((extent - 1) / 2) if corners else ((coordinate + 1) * extent - 1) * 0.5
    if padding != "reflection":
        at = at.op("clip", -3, extent + 2)  # no tap is inside from there on, and an infinity gives no NaN
    near, weights = _interpolation(at, mode)
    if padding == "reflection":
        low, span = (0.0, extent - 1) if corners else (-0.5, extent)
        near = _reflected(near - low, max(span, 1)) + low
    inside = ~((near < 0) | (near > extent - 1)) if padding == "zeros" else None
    return _Neighbours((near > 0).select(near, 0).op("minimum", extent - 1), weights, inside)


def _interpolation(at: Value, mode: str) -> tuple[Value, Value | None]:
    """Positions and weights, along the first axis."""

    def each(*numbers: float) -> Value:
        return align(at.builder.const(numbers, at.dtype), 0, at.rank)

    if mode == "nearest":
        return at.op("round"), None
    below = at.op("floor")
    past = at - below
    if mode == "linear":
        return below + each(0, 1), past * each(-1, 1) + each(1, 0)
    d = past * each(1, 1, -1, -1) + each(0, 0, 1, 1)
    near, far = (d * (_CUBIC_A + 2) - (_CUBIC_A + 3)) * d * d + 1, d * (d - 1) * (d - 1) * _CUBIC_A
    return below + each(-1, 0, 1, 2), (each(0, 1, 1, 0) > 0).select(near, far)


def _reflected(x: Value, span: int) -> Value:
    """Folded back and forth into 0 to `span`."""
    return (x - (x / (2 * span)).op("round") * (2 * span)).op("abs")
