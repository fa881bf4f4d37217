"""Writes by index. Each element of the result finds its own update, so nothing is written twice."""

import math

import numpy as np

from ascforge.compiler.frontend.arrange import align, check_table, concat, index_dtype, positions, take
from ascforge.ir.dtypes import Array, DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.reductions import identity
from ascforge.ir.value import Value

_FOLDS = {"add": ("add", "sum"), "max": ("maximum", "max"), "min": ("minimum", "min")}


def scatter(data: Value, depth: int, targets: Value, updates: Value, reduction: str = "none") -> Value:
    """`targets` are row-major positions in the first `depth` axes of the data.

    `reduction` is none, add, mul, max or min.
    """
    if not updates.type.size:
        return data
    rows = data.reshape((math.prod(data.shape[:depth]), -1))
    targets, updates = targets.reshape([-1]), updates.reshape((-1, rows.shape[1]))
    if targets.constant is not None and reduction == "none":
        if box := _as_box(targets.constant, data.shape[:depth]):
            corner, extents = box
            return paste(data, updates.reshape(extents + data.shape[depth:]), corner)
        check_table(rows.shape[0])
        sources = np.arange(rows.shape[0])
        sources[targets.constant] = rows.shape[0] + np.arange(targets.type.size)
        return take(concat([rows, updates], 0), 0, sources).reshape(data.shape)

    every_row = align(positions(data, rows.shape[0]), 0, 2)
    hits = every_row.op("equal", targets.cast(every_row.dtype))
    result = (
        _replace(rows, hits, updates) if reduction == "none" else _combine(rows, hits, updates, reduction)
    )
    return result.reshape(data.shape)


def masked_write(data: Value, mask: Value, updates: Value) -> Value:
    """The selected elements take the updates in turn, starting again at their end."""
    if mask.shape != data.shape[: mask.rank]:
        raise AscforgeError(f"mask {mask.type} does not suit {data.type}; give it the leading axes' lengths")
    mask, flat = align(mask, 0, data.rank).broadcast(data.shape), updates.reshape([-1])
    if flat.type.size <= 1:
        return mask.select(flat.reshape(()), data) if flat.type.size else data
    if mask.node.op == "broadcast":
        # Where whole blocks are selected and the updates fill one, each block gets the same.
        lengths = mask.operands[0].with_rank(data.rank).shape
        for axis in range(data.rank):
            if math.prod(lengths[axis:]) == 1 and math.prod(data.shape[axis:]) == flat.type.size:
                return mask.select(flat.reshape(data.shape[axis:]), data)
    earlier = mask.cast(DType.I32).reshape([-1]).op("cumsum", axes=(0,)) - 1
    turn = earlier.op("remainder", flat.type.size).reshape(data.shape)
    return mask.select(flat.op("gather", turn, axis=0), data)


def write_from(cache: Value, update: Value, axis: int, starts: Value, *, circular: bool = False) -> Value:
    """Each entry of axis 0 takes its update along `axis`, from its own start. `starts` is a column."""
    batch, length, count = cache.shape[0], cache.shape[axis], update.shape[axis]
    if circular:
        source = positions(cache, length, DType.I32) - starts.op("remainder", length).cast(DType.I32)
        source = (source < 0).select(source + length, source)
    else:
        source = positions(cache, length, DType.I32) - starts.cast(DType.I32)
    lands = align((source >= 0) & (source < count), 0, cache.rank).move_axis(1, axis)
    if count == 1:
        return lands.select(update, cache)
    at = source.op("clip", 0, count - 1) + align(positions(cache, batch, DType.I32) * count, 0, 2)
    rows = update.move_axis(axis, 1)
    written = rows.reshape((batch * count, *rows.shape[2:])).op("gather", at, axis=0)
    return lands.select(written.move_axis(1, axis), cache)


def _as_box(targets: Array, shape: Shape) -> tuple[Shape, Shape] | None:
    """The corner and the extents of the box that the targets fill in row-major order, if they do."""
    coordinates = np.array(np.unravel_index(targets, shape))
    corner = coordinates[:, 0]
    extents = tuple((coordinates[:, -1] - corner + 1).tolist())
    if min(extents) < 1 or math.prod(extents) != targets.size:
        return None
    filled = np.array_equal(coordinates, np.indices(extents).reshape(len(shape), -1) + corner[:, None])
    return (tuple(corner.tolist()), extents) if filled else None


def paste(data: Value, box: Value, corner: Shape, axis: int = 0) -> Value:
    """`data` with `box` in place of the elements from `corner` on."""
    if axis == len(corner):
        return box
    start, end = corner[axis], corner[axis] + box.shape[axis]
    middle = paste(data.slice(axis, start, end - start), box, corner, axis + 1)
    return concat([data.slice(axis, 0, start), middle, data.slice(axis, end, data.shape[axis] - end)], axis)


def _replace(rows: Value, hits: Value, updates: Value) -> Value:
    """`hits[r, u]` says that update u goes to row r. The last such update wins."""
    count = updates.shape[0]
    winner = hits.select(positions(rows, count), -1).reduce("max", [1])
    chosen = updates.op("gather", winner.op("relu").cast(index_dtype(count)).reshape([-1]), axis=0)
    return (winner >= 0).select(chosen, rows)


def _combine(rows: Value, hits: Value, updates: Value, reduction: str) -> Value:
    hits, wide = align(hits, 0, 3), rows.widen()
    if reduction == "mul":
        return (wide * hits.select(updates.widen(), 1).reduce("prod", [1]).reshape(rows.shape)).cast(
            rows.dtype
        )
    fold, kind = _FOLDS[reduction]
    terms = hits.select(updates.widen(), identity(fold, rows.dtype))
    return wide.op(fold, terms.reduce(kind, [1], keepdims=False)).cast(rows.dtype)
