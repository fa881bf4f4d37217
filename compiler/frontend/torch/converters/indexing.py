"""Reads and writes by index or by mask."""

import math
from collections.abc import Sequence

import numpy as np

from ascforge.compiler.frontend.arrange import align
from ascforge.compiler.frontend.compositions import flat_index
from ascforge.compiler.frontend.scatter import masked_write, scatter, scatter_elements
from ascforge.compiler.frontend.selection import compress, nonzero
from ascforge.compiler.frontend.torch.call import AtenCall, converts, pull_back, resolve_axis
from ascforge.ir.dtypes import DType
from ascforge.ir.ops.elementwise import broadcast_shape
from ascforge.ir.ops.reductions import identity
from ascforge.ir.value import Operand, Value

Indices = Sequence[Value | None]

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


@converts("embedding")
def embedding(call: AtenCall, table: Value, indices: Value) -> Value:
    return table.op("gather", indices, axis=0)


@converts("embedding_dense_backward")
def embedding_backward(
    call: AtenCall, gradient: Value, indices: Value, rows: int, padding: int, by_frequency: bool
) -> list[Value] | None:
    if by_frequency:
        return None
    if padding >= 0:
        gradient = align(indices.op("equal", padding), 0, gradient.rank).select(0, gradient)
    return pull_back(lambda table, at: table.op("gather", at, axis=0), gradient, call.type, indices)[:1]


@converts("index_select")
def index_select(call: AtenCall, x: Value, dim: int, indices: Value) -> Value:
    return x.with_rank(max(x.rank, 1)).op("gather", indices, axis=resolve_axis(dim, x.rank))


def _unscalar(*values: Value) -> list[Value]:
    return [x.with_rank(max(x.rank, 1)) for x in values]


@converts("gather")
def gather(call: AtenCall, x: Value, dim: int, indices: Value) -> Value:
    x, indices = _unscalar(x, indices)
    return x.op("gather_elements", indices, axis=dim % x.rank)


def _is_mask(index: Value) -> bool:
    return index.dtype in (DType.BOOL, DType.U8)


def _coordinates(call: AtenCall, indices: Indices) -> dict[int, Value]:
    """The index for each axis that has one. A mask stands for the coordinates of its true elements."""
    listed: list[Value | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            listed.append(index)
        elif index.constant is not None:
            listed += map(index.builder.const, np.nonzero(index.constant))
        else:
            listed += nonzero(index, call.lengths)
    return {axis: index for axis, index in enumerate(listed) if index is not None}


def _lone_mask(indices: Indices) -> tuple[int, Value] | None:
    """The axis and the mask, if that is the only index and cannot be turned into known coordinates."""
    (axis, index), *others = ((axis, index) for axis, index in enumerate(indices) if index is not None)
    is_lone = not others and _is_mask(index) and (index.constant is None or not index.rank)
    return (axis, index) if is_lone else None


def _place(axes: Sequence[int]) -> int:
    """Where the indices' axes go in the result: in place of adjacent indexed axes, or else first."""
    return axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def _indexed_first(x: Value, axes: Sequence[int]) -> list[int]:
    return [*axes, *(axis for axis in range(x.rank) if axis not in axes)]


def _moved(rank: int, count: int, place: int) -> list[int]:
    """The order that takes the first `count` axes to `place`."""
    return [*range(count, count + place), *range(count), *range(count + place, rank)]


@converts("index.Tensor", "_unsafe_index", selects=True)
def index(call: AtenCall, x: Value, indices: Indices) -> Value:
    if lone := _lone_mask(indices):
        axis, mask = lone
        return compress(x, mask, axis, call.lengths)
    coordinates = _coordinates(call, indices)
    axes, shape = list(coordinates), broadcast_shape([at.type for at in coordinates.values()])
    spans = [axis for at in coordinates.values() for axis in _varying(at, len(shape))]
    if spans == sorted(set(spans)) and _place(axes) == axes[0]:
        # Each index has axes of its own, as in x[rows[:, None], columns], so whole rows are copied.
        taken = x
        for axis in axes:
            taken = taken.op("gather", coordinates[axis].reshape([-1]), axis=axis)
        return taken.reshape(x.shape[: axes[0]] + shape + x.shape[axes[-1] + 1 :])
    rows = x.transpose(_indexed_first(x, axes))
    flat = flat_index(list(coordinates.values()), rows.shape[: len(axes)])
    taken = rows.reshape((math.prod(rows.shape[: len(axes)]), *rows.shape[len(axes) :])).op(
        "gather", flat, axis=0
    )
    return taken.transpose(_moved(taken.rank, len(shape), _place(axes)))


def _varying(x: Value, rank: int) -> list[int]:
    return [axis for axis, extent in enumerate(x.with_rank(rank).shape) if extent != 1]


@converts("masked_select", selects=True)
def masked_select(call: AtenCall, x: Value, mask: Value) -> Value:
    shape = broadcast_shape([x.type, mask.type])
    return index(call, x.broadcast(shape).reshape([-1]), [mask.broadcast(shape).reshape([-1])])


@converts("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(call: AtenCall, x: Value, indices: Indices, updates: Value, accumulate: bool) -> Value:
    updates = call.promoted(updates)
    if lone := _lone_mask(indices):
        return _put_by_mask(x, *lone, updates, accumulate)
    coordinates = _coordinates(call, indices)
    axes, reduction = list(coordinates), "add" if accumulate else "none"
    place = _place(axes)
    order = [*range(x.rank)] if place else _indexed_first(x, axes)
    rows, picks = x.transpose(order), broadcast_shape([at.type for at in coordinates.values()])
    shape = rows.shape[:place] + picks + rows.shape[place + len(axes) :]
    updates = _without_leading_ones(updates, len(shape)).broadcast(shape)
    return _restored(scatter(rows, list(coordinates.values()), updates, reduction, axis=place), order)


def _restored(x: Value, order: Sequence[int]) -> Value:
    return x.transpose([order.index(axis) for axis in range(x.rank)])


def _without_leading_ones(x: Value, rank: int) -> Value:
    return x.reshape(x.shape[max(x.rank - rank, 0) :])


def _put_by_mask(x: Value, axis: int, mask: Value, updates: Value, accumulate: bool) -> Value:
    """`updates` has one axis in place of those of the mask."""
    mask, end = mask.cast(DType.BOOL), axis + mask.rank
    rank = x.rank - mask.rank + 1
    updates = _without_leading_ones(updates, rank).with_rank(rank)
    count = updates.shape[axis]
    if count == 1:
        spread = updates.reshape((*updates.shape[:axis], *(1,) * mask.rank, *updates.shape[axis + 1 :]))
    elif count == 0:
        return x
    else:
        turns = mask.cast(DType.I32).reshape([-1]).op("cumsum", axes=(0,)) - 1
        spread = updates.op("gather", turns.op("clip", 0, count - 1).reshape(x.shape[axis:end]), axis=axis)
    return align(mask, axis, x.rank).select(x + spread if accumulate else spread, x)


@converts("masked_scatter")
def masked_scatter(call: AtenCall, x: Value, mask: Value, source: Value) -> Value:
    return masked_write(x.broadcast(call.shape), mask.broadcast(call.shape), source)


def _scatter_elements(x: Value, dim: int, indices: Value, source: Value, reduction: str) -> Value:
    """The source may be larger than the indices, or a single number."""
    if not indices.type.size:
        return x
    x, indices = _unscalar(x, indices)
    if source.rank:
        source = source.op("slice", starts=(0,) * x.rank, steps=(1,) * x.rank, shape=indices.shape)
    return scatter_elements(x, indices, source.broadcast(indices.shape), dim % x.rank, reduction)


@converts("scatter.src", "scatter.value", "scatter_add")
def scatter_(call: AtenCall, x: Value, dim: int, indices: Value, source: Operand) -> Value:
    reduction = "add" if call.name == "scatter_add" else "none"
    return _scatter_elements(x, dim, indices, call.promoted(source), reduction)


@converts("scatter.reduce", "scatter.value_reduce")
def scatter_folding(call: AtenCall, x: Value, dim: int, indices: Value, source: Operand, how: str) -> Value:
    return _scatter_elements(x, dim, indices, call.promoted(source), "add" if how == "add" else "mul")


@converts("scatter_reduce.two")
def scatter_reduce(
    call: AtenCall, x: Value, dim: int, indices: Value, source: Value, how: str, include_self: bool
) -> Value:
    reduction = _REDUCTIONS[how]
    if not include_self:
        fold = {"max": "maximum", "min": "minimum"}.get(reduction, reduction)
        x = _scatter_elements(
            x, dim, indices, x.full(1 if how == "prod" else identity(fold, x.dtype)), "none"
        )
    result = _scatter_elements(x, dim, indices, source, reduction)
    if how != "mean":
        return result
    counts = _scatter_elements(x.full(int(include_self), result.shape), dim, indices, x.full(1), "add")
    return result.op("div" if x.dtype.is_float else "floor_div", counts.op("maximum", 1))
