"""Writes by index. Each op mirrors `gather`: the updates have the shape that it would return.

Where an index repeats, `scatter` keeps the last update and the other ops fold in all of them. With `drops`,
an index outside the axis writes nothing. Otherwise it is an error, and a negative one counts from the end.
`unique` is a promise that no position is named twice.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ascforge.ir.dtypes import GRAPH_DTYPES, NUMBERS, Array, DType, TensorType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import check_indices
from ascforge.ir.ops.reductions import identity
from ascforge.ir.ops.schema import Amp, Kind, OpSchema, Saves, common_dtype, lookup, register
from ascforge.ir.sizes import upper
from ascforge.ir.value import Value

SCATTERS = {
    None: "scatter",
    "add": "scatter_add",
    "mul": "scatter_mul",
    "maximum": "scatter_max",
    "minimum": "scatter_min",
}
"""By the op that folds an update into its element."""
SEGMENT_FOLDS = {"add": "segment_sum", "maximum": "segment_max", "minimum": "segment_min"}
MOST_PAIRED = 256
"""Up to this many indices, comparing all pairs is the quickest way to find the repeats."""


def scatter(
    data: Value,
    indices: Value,
    updates: Value,
    axis: int,
    fold: str | None = None,
    *,
    drops: bool = False,
    unique: bool = False,
) -> Value:
    return data.op(SCATTERS[fold], indices, updates, axis=axis, drops=drops, unique=unique)


def _scatter_type(
    dtypes: Sequence[DType],
    data: TensorType,
    indices: TensorType,
    updates: TensorType,
    *,
    axis: int,
    **_: bool,
) -> TensorType:
    common_dtype([data, updates], dtypes)
    if updates.shape != (wanted := lookup("gather").infer(data, indices, axis=axis).shape):
        raise AscforgeError(f"updates {updates} do not suit the indices; pass {format_shape(wanted)}")
    return data


def _scatter(
    fold: np.ufunc | None,
    data: Array,
    indices: Array,
    updates: Array,
    *,
    axis: int,
    drops: bool,
    unique: bool,
) -> Array:
    """Floats are folded in float64, and so rounded once."""
    extent, at = data.shape[axis], indices.ravel().astype(np.int64)
    rows = np.moveaxis(updates.reshape(*data.shape[:axis], at.size, *data.shape[axis + 1 :]), axis, 0)
    if drops:
        inside = (at >= 0) & (at < extent)
        at, rows = at[inside], rows[inside]
    check_indices(at, extent)
    work = np.float64 if fold and data.dtype.kind not in "iub" else data.dtype
    result = data.astype(work)
    if fold:
        fold.at(np.moveaxis(result, axis, 0), at, rows.astype(work))
    else:
        places, from_end = np.unique(at[::-1] % extent, return_index=True)
        np.moveaxis(result, axis, 0)[places] = rows[::-1][from_end]
    return result


def _simplify(
    data: Value, indices: Value, updates: Value, *, axis: int, drops: bool, **_: bool
) -> Value | None:
    if indices.constant is not None and not drops:
        check_indices(indices.constant, data.shape[axis])
    return None if updates.type.size else data


def places(indices: Value, extent: int, *, drops: bool) -> Value:
    """The positions that are written, as i32, with `extent` for an update that is dropped."""
    at = indices.cast(DType.I32)
    if not drops:
        return (at < 0).select(at + extent, at)
    return within(indices, 0, extent).select(at, extent)


def within(indices: Value, low: int, end: int) -> Value:
    """Narrowing i64 would wrap, and A2 compares it only on the scalar unit. So it is compared as f32."""
    at = indices.cast(DType.F32) if indices.dtype is DType.I64 and upper(end) < 2**24 else indices
    return (at >= low) & (at < end)


def last_writes(at: Value, extent: int) -> Value:
    """`places`, with every update dropped that a later one replaces."""
    flat = at.reshape([-1])
    count = flat.shape[0]
    if upper(count) <= MOST_PAIRED:
        turns = at.builder.iota(count, DType.F32)
        rivals = flat.reshape((count, 1)).op("equal", flat).select(turns, 0)
        last = rivals.reduce("max", [1], keepdims=False)
    else:
        turns = at.builder.iota(count, DType.I32)
        last = scatter(turns.full(0, [extent + 1]), flat, turns, 0, "maximum").op("gather", flat, axis=0)
    return last.op("equal", turns).select(flat, extent).reshape(at.shape)


def _read_back(x: Value, at: Value, axis: int) -> Value:
    """The element that each update went to, and 0 for one that was dropped."""
    extent = x.shape[axis]
    kept = (at < extent).reshape(at.shape + (1,) * (x.rank - axis - 1))
    return kept.select(x.op("gather", at.op("minimum", extent - 1), axis=axis), 0)


def _set_gradient(g: Value, y: Value, data: Value, updates: Value, at: Value, axis: int) -> list[Value]:
    last = last_writes(at, data.shape[axis])
    cleared = scatter(g, last, g.full(0, updates.shape), axis, drops=True, unique=True)
    return [cleared, _read_back(g, last, axis)]


def _add_gradient(g: Value, y: Value, data: Value, updates: Value, at: Value, axis: int) -> list[Value]:
    return [g, _read_back(g, at, axis)]


def _count(in_data: Value, in_updates: Value, at: Value, axis: int) -> Value:
    return scatter(in_data.cast(DType.F32), at, in_updates.cast(DType.F32), axis, "add", drops=True)


def _extremum_gradient(g: Value, y: Value, data: Value, updates: Value, at: Value, axis: int) -> list[Value]:
    """Ties share the gradient evenly."""
    stays, wins = data.op("equal", y), updates.op("equal", _read_back(y, at, axis))
    share = (g.widen() / _count(stays, wins, at, axis)).cast(g.dtype)
    return [stays.select(share, 0), wins.select(_read_back(share, at, axis), 0)]


def _product_gradient(g: Value, y: Value, data: Value, updates: Value, at: Value, axis: int) -> list[Value]:
    """Each factor gets the product of the others. Zeros are counted apart, as nothing divides by them."""
    is_zero = [x.op("equal", 0) for x in (data, updates)]
    factors = [zero.select(1, x).widen() for zero, x in zip(is_zero, (data, updates), strict=True)]
    product = g.widen() * scatter(factors[0], at, factors[1], axis, "mul", drops=True)
    zeros = _count(is_zero[0], is_zero[1], at, axis)
    seen = [(product, zeros), (_read_back(product, at, axis), _read_back(zeros, at, axis))]
    return [
        count.op("equal", zero.cast(DType.F32)).select(whole / factor, 0).cast(g.dtype)
        for (whole, count), zero, factor in zip(seen, is_zero, factors, strict=True)
    ]


def _declare(
    fold: str | None, ufunc: np.ufunc | None, rule: Callable[..., list[Value]], saves: Saves
) -> None:
    def gradient(g: Value, y: Value, data: Value, indices: Value, updates: Value, **attrs: Any) -> list[Any]:
        at = places(indices, data.shape[attrs["axis"]], drops=attrs["drops"])
        for_data, for_updates = rule(g, y, data, updates, at, attrs["axis"])
        return [for_data, None, for_updates]

    register(
        OpSchema(
            SCATTERS[fold],
            Kind.INDEXED,
            partial(_scatter_type, NUMBERS if fold in ("add", "mul") else GRAPH_DTYPES),
            partial(_scatter, ufunc),
            Amp.KEEP_INPUT,
            simplify=_simplify,
            indices=1,
            overwrites=True,
            fold=fold,
            gradient=gradient,
            saves=saves,
        )
    )


_declare(None, None, _set_gradient, Saves.INPUTS)
_declare("add", np.add, _add_gradient, Saves.INPUTS)
_declare("mul", np.multiply, _product_gradient, Saves.INPUTS)
_declare("maximum", np.maximum, _extremum_gradient, Saves.BOTH)
_declare("minimum", np.minimum, _extremum_gradient, Saves.BOTH)


def _segments_type(
    updates: TensorType, order: TensorType, starts: TensorType, *base: TensorType, axis: int
) -> TensorType:
    return TensorType(updates.dtype, (updates.shape[0], starts.size - 1, updates.shape[2]))


def _fold_segments(fold: str, updates: Array, order: Array, starts: Array, *base: Array, axis: int) -> Array:
    """Along the middle one of three axes, row r folds the updates `order[starts[r] : starts[r + 1]]`."""
    lengths: Array = np.diff(starts.astype(np.int64))
    rows = np.arange(lengths.size).repeat(lengths)
    shape = len(updates), lengths.size, updates.shape[2]
    data = base[0] if base else np.full(shape, identity(fold, DType.F32), np.float32)
    terms = updates[:, order[: rows.size]]
    return np.asarray(lookup(SCATTERS[fold]).numpy(data, rows, terms, axis=axis, drops=False, unique=False))


for _fold, _name in SEGMENT_FOLDS.items():
    register(
        OpSchema(
            _name,
            Kind.INDEXED,
            _segments_type,
            partial(_fold_segments, _fold),
            Amp.KEEP_INPUT,
            indices=1,
            fold=_fold,
        )
    )


def around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The shape as three axes: all before `axis`, that one, and all after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
