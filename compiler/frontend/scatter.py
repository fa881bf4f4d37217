"""Writes by index, by mask and at a position, in terms of the graph's scatters."""

import math
from collections.abc import Sequence

import numpy as np

from ascforge.compiler.frontend.arrange import align, concat, replaced
from ascforge.compiler.frontend.compositions import flat_index
from ascforge.ir.dtypes import Array, DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops import scatter as op
from ascforge.ir.ops.elements import check_elements, flat_positions
from ascforge.ir.ops.moves import check_indices
from ascforge.ir.sizes import is_fixed, larger
from ascforge.ir.value import Value

_FOLDS = {"none": None, "add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


def scatter(
    data: Value,
    coordinates: Sequence[Value],
    updates: Value,
    reduction: str = "none",
    *,
    axis: int = 0,
    drops: bool = False,
) -> Value:
    """`data[:, ..., :, *coordinates] = updates`, where the coordinates are for the axes from `axis` on.

    `reduction` is none, add, mul, max or min. With `drops`, a run-time index out of range is no error.
    """
    plain = len(coordinates) == 1 and not drops
    targets = coordinates[0] if plain else flat_index(coordinates, data.shape[axis : axis + len(coordinates)])
    return scatter_flat(data, len(coordinates), targets, updates, reduction, axis=axis, drops=drops)


def scatter_flat(
    data: Value,
    depth: int,
    targets: Value,
    updates: Value,
    reduction: str = "none",
    *,
    axis: int = 0,
    drops: bool = False,
) -> Value:
    """`targets` are row-major positions in `depth` axes. Known ones that fill a box are a concat."""
    if not updates.type.size:
        return data
    before, indexed, after = data.shape[:axis], data.shape[axis : axis + depth], data.shape[axis + depth :]
    rows, targets = data.reshape((*before, math.prod(indexed), *after)), targets.reshape([-1])
    if targets.constant is not None and reduction == "none" and is_fixed(indexed):
        check_indices(targets.constant, math.prod(indexed))
        if box := _as_box(targets.constant % math.prod(indexed), indexed):
            corner, extents = box
            return paste(data, updates.reshape(before + extents + after), (0,) * axis + corner)
    updates = updates.reshape(before + targets.shape + after)
    return op.scatter(rows, targets, updates, axis, _fold(reduction, data), drops=drops).reshape(data.shape)


def scatter_elements(
    data: Value, indices: Value, updates: Value, axis: int, reduction: str = "none", *, drops: bool = False
) -> Value:
    """Each index replaces its own coordinate on `axis`. Indices that vary only along it move whole rows."""
    check_elements(data.type, indices.type, axis)
    given = indices.operands[0].with_rank(data.rank) if indices.node.op == "broadcast" else indices
    count = indices.shape[axis]
    if given.type.size == given.shape[axis] and indices.shape == replaced(data.shape, axis, count):
        return scatter(
            data, [given.reshape([-1]).broadcast([count])], updates, reduction, axis=axis, drops=drops
        )
    if not updates.type.size:
        return data
    if indices.constant is not None:
        check_indices(indices.constant, data.shape[axis])
        return scatter_flat(
            data, data.rank, flat_positions(data, indices, axis), updates, reduction, drops=drops
        )
    return data.op("scatter_elements", indices, updates, axis=axis, fold=_fold(reduction, data), drops=drops)


def _fold(reduction: str, data: Value) -> str | None:
    fold = _FOLDS[reduction]
    if data.dtype is DType.BOOL and fold:
        return "maximum" if fold in ("add", "maximum") else "minimum"
    return fold


def masked_write(data: Value, mask: Value, updates: Value) -> Value:
    """The selected elements take the updates in turn, starting again at their end."""
    if mask.shape != data.shape[: mask.rank]:
        raise AscforgeError(f"mask {mask.type} does not suit {data.type}; give it the leading axes' lengths")
    mask, flat = align(mask, 0, data.rank).broadcast(data.shape), updates.reshape([-1])
    if flat.type.size in (0, 1):
        return mask.select(flat.reshape(()), data) if flat.type.size else data
    if mask.node.op == "broadcast":
        # Where whole blocks are selected and the updates fill one, each block gets the same.
        lengths = mask.operands[0].with_rank(data.rank).shape
        for axis in range(data.rank):
            if math.prod(lengths[axis:]) == 1 and math.prod(data.shape[axis:]) == flat.type.size:
                return mask.select(flat.reshape(data.shape[axis:]), data)
    earlier = mask.cast(DType.I32).reshape([-1]).op("cumsum", axes=(0,)) - 1
    turn = earlier.op("remainder", larger(flat.type.size, 1)).reshape(data.shape)
    return mask.select(flat.op("gather", turn, axis=0), data)


def write_from(cache: Value, update: Value, axis: int, starts: Value, *, circular: bool = False) -> Value:
    """Each entry of axis 0 takes its update along `axis`, from its own start. `starts` is a column."""
    lines, length, count = math.prod(cache.shape[:axis]), cache.shape[axis], update.shape[axis]
    starts = (starts.op("remainder", length) if circular else starts).cast(DType.I32)
    places = starts + cache.builder.iota(count, DType.I32)
    if circular:
        places = (places >= length).select(places - length, places)
    if cache.shape[0] == 1:
        return op.scatter(cache, places.reshape([count]), update, axis, drops=True, unique=True)
    firsts = align((cache.builder.iota(lines, DType.I32) * length).reshape((cache.shape[0], -1)), 0, 3)
    places = places.reshape((-1, 1, count))
    places = ((places >= 0) & (places < length)).select(firsts + places, -1).reshape([-1])
    rows, new = (x.reshape((lines * x.shape[axis], *x.shape[axis + 1 :])) for x in (cache, update))
    return op.scatter(rows, places, new, 0, drops=True, unique=True).reshape(cache.shape)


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
