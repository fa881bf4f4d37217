"""Resizes a tensor one axis at a time, from tables of positions and weights."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ascforge.compiler.frontend.arrange import (
    align,
    repeat,
    take,
)
from ascforge.ir.dtypes import Array, DType
from ascforge.ir.value import Value

_SHORT_ROW = 8


class Filter(NamedTuple):
    """What each element of a resized axis reads, as [tap, element]. Taps beyond either end read the edge."""

    taps: Array
    weights: Array | None = None
    """None for one tap that is copied."""


def resample(x: Value, filters: Mapping[int, Filter]) -> Value:
    row = _row_axis(x, filters.get(x.rank - 1))
    result = x if all(along.weights is None for along in filters.values()) else x.widen()
    if row in filters:
        result = _filtered(result, row, filters[row])
    if row != x.rank - 1:
        result = result.move_axis(row, x.rank - 1).op("copy")
    for axis, along in filters.items():
        if axis != row:
            result = _filtered(result, axis - (axis > row), along)
    return result.cast(x.dtype).move_axis(x.rank - 1, row)


def _row_axis(x: Value, along_last: Filter | None) -> int:
    """The axis to keep last while the others are resized, since a gather copies one such row at a time."""
    last = x.rank - 1
    if along_last is None or (along_last.weights is None and _repeats(along_last.taps[0], x.shape[last])):
        return last
    # The channels come first, because convolutions on either side already keep them last.
    return next((axis for axis in (1, *range(x.rank)) if axis < last and x.shape[axis] >= _SHORT_ROW), last)


def _filtered(x: Value, axis: int, along: Filter) -> Value:
    if along.weights is None:
        return _read(x, axis, along.taps[0])
    terms = [
        _read(x, axis, tap) * align(x.builder.const(weight, DType.F32), axis, x.rank)
        for tap, weight in zip(along.taps, along.weights, strict=True)
        if weight.any() or not weight.size
    ]
    return functools.reduce(Value.__add__, terms)


def _read(x: Value, axis: int, table: Array) -> Value:
    if times := _repeats(table, x.shape[axis]):
        return repeat(x, axis, times, each=True)
    return take(x, axis, np.clip(table, 0, x.shape[axis] - 1))


def _repeats(table: Array, extent: int) -> int:
    """How often the table names each position in turn, or 0 if it does anything else."""
    times = table.size // max(extent, 1)
    return times if np.array_equal(np.clip(table, 0, extent - 1), np.arange(extent).repeat(times)) else 0
