"""Ops that select by the data, and so give a result of a length that only the device knows."""

import math
from typing import NamedTuple

from ascforge.compiler.frontend.arrange import concat, counting_dtype, positions, replaced, stack
from ascforge.compiler.frontend.data_lengths import DataLengths
from ascforge.compiler.frontend.sorting import argsort, row_order, run_starts
from ascforge.ir.dtypes import FLOATS, DType, Shape, dense_strides
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.ops.scatter import scatter
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.sizes import lower, upper
from ascforge.ir.value import Value


def nonzero(x: Value, lengths: DataLengths) -> list[Value]:
    """For each axis, the coordinates of the elements that are not 0, in i32."""
    mask = _at_most(x.cast(DType.BOOL))
    found, count = _true_positions(mask.reshape([-1]))
    return [lengths.cut(along, count) for along in _coordinates(found, mask.shape)]


def compress(x: Value, mask: Value, axis: int, lengths: DataLengths) -> Value:
    """What the mask selects. It stands for as many axes as it has, from `axis` on, and those become one."""
    flat = mask.reshape([mask.type.size])
    rows = x.reshape((*x.shape[:axis], *flat.shape, *x.shape[axis + mask.rank :]))
    return rows.op("gather", *nonzero(flat, lengths), axis=axis)


class UniqueSlices(NamedTuple):
    """The distinct slices along an axis. The positions and the counts are i32 vectors."""

    values: Value
    firsts: Value
    """Where each first stands in the operand."""
    inverse: Value
    """For each slice of the operand, where it is in `values`."""
    counts: Value


def unique(x: Value, axis: int, lengths: DataLengths) -> UniqueSlices:
    """In rising order. NaN equals nothing, and comes last."""
    extent = x.shape[axis]
    if not x.type.size:
        return unique_consecutive(x, axis, lengths)
    order = row_order(x.move_axis(axis, 0).reshape((extent, math.prod(replaced(x.shape, axis)))))
    runs = unique_consecutive(x.op("gather", order, axis=axis), axis, lengths)
    inverse = scatter(order.full(0, [extent]), order, runs.inverse, 0, unique=True)
    return runs._replace(firsts=order.op("gather", runs.firsts, axis=0), inverse=inverse)


def unique_consecutive(x: Value, axis: int, lengths: DataLengths) -> UniqueSlices:
    """The first of each run of equal slices."""
    extent, others = x.shape[axis], [other for other in range(x.rank) if other != axis]
    is_first = run_starts(x, axis).reduce("max", others, keepdims=False)
    found, count = _true_positions(_at_most(is_first))
    following = pad_axis(found, 0, 0, 1).slice(0, 1, upper(extent))
    ends = (positions(x, upper(extent), DType.I32) < count - 1).select(following, extent)
    firsts, counts = (lengths.cut(y, count, min(lower(extent), 1)) for y in (found, ends - found))
    inverse = is_first.cast(DType.I32).op("cumsum", axes=(0,)) - 1
    return UniqueSlices(x.op("gather", firsts, axis=axis), firsts, inverse, counts)


def by_first_occurrence(found: UniqueSlices, axis: int) -> UniqueSlices:
    dtype = counting_dtype(found.inverse.shape[0])
    order = argsort(found.firsts.cast(dtype))
    firsts, counts = (x.op("gather", order, axis=0) for x in (found.firsts, found.counts))
    inverse = argsort(order.cast(dtype)).op("gather", found.inverse, axis=0)
    return UniqueSlices(found.values.op("gather", order, axis=axis), firsts, inverse, counts)


def repeated_positions(times: Value, room: int) -> Value:
    """Each position of a vector as many times as it says, in i32. What is left of `room` is past its end."""
    ends = times.cast(DType.I32).op("cumsum", axes=(0,))
    steps = scatter(ends.full(0, [room]), ends, ends.full(1, ends.shape), 0, "add", drops=True)
    return steps.op("cumsum", axes=(0,))


def repeated_positions_up_to(times: Value, bound: int, lengths: DataLengths) -> Value:
    """The total is looked up as an index, so a run refuses one that is over the bound."""
    total = times.cast(DType.I32).reduce("sum", [0], keepdims=False)
    count = positions(times, bound + 1, DType.I32).op("gather", total, axis=0)
    return lengths.cut(repeated_positions(times, bound), count)


def non_max_suppression(
    boxes: Value,
    scores: Value,
    lengths: DataLengths,
    *,
    most: int,
    overlap: Value,
    least_score: Value | None,
    centred: bool,
) -> Value:
    """A row of image, class and box for each pick. Each class has at most `most`, by falling score.

    A box is two opposite corners or, if `centred`, its middle and its size.
    """
    common_dtype([boxes.type], FLOATS)
    if boxes.rank != 3 or scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise AscforgeError(
            f"boxes {boxes.type} and scores {scores.type} do not suit; "
            "pass [images, boxes, 4] and [images, classes, boxes]"
        )
    keep = min(most, upper(boxes.shape[1]))
    if keep <= 0 or not scores.type.size:
        return boxes.builder.const(0, DType.I64).broadcast((0, 3))
    first, second = (_at_most(boxes.widen()).slice(2, start, 2) for start in (0, 2))
    if centred:
        corners = concat([first - second * 0.5, first + second * 0.5], 2)
    else:
        corners = concat([first.op("minimum", second), first.op("maximum", second)], 2)
    eligible = scores.widen() > least_score if least_score else scores.builder.const(True)
    eligible = _at_most(eligible.broadcast(scores.shape))
    keys = eligible.select(_at_most(scores), -math.inf)
    order = keys.op("argsort", axes=(2,), k=keys.shape[2], descending=True)
    counts = eligible.cast(DType.F32).reduce("sum", [2], keepdims=False).cast(DType.I32)
    picks = corners.op("suppress", order, counts, overlap, keep=keep).reshape([-1])
    found, count = _true_positions(picks >= 0)
    image, label, _ = _coordinates(found, (*counts.shape, keep))
    return lengths.cut(stack([image, label, picks.op("gather", found, axis=0)], 1).cast(DType.I64), count)


def _at_most(x: Value) -> Value:
    """Padded with zeros to the upper end of each free axis."""
    return x.pad([(0, upper(extent) - extent) for extent in x.shape])


def _true_positions(mask: Value) -> tuple[Value, Value]:
    """Those of a vector in order, followed by the false ones, and how many are true."""
    (size,) = mask.shape
    if not size:
        return mask.cast(DType.I32), mask.builder.const(0, DType.I32)
    every, seen = positions(mask, size, DType.I32), mask.cast(DType.I32).op("cumsum", axes=(0,))
    count = seen.slice(0, size - 1, 1).reshape(())
    places = mask.select(seen - 1, count + every - seen)
    return scatter(every.full(0, [size]), places, every, 0, unique=True), count


def _coordinates(flat: Value, shape: Shape) -> list[Value]:
    coordinates = []
    for extent, stride in zip(shape, dense_strides(shape), strict=True):
        coordinates.append(flat.full(0, flat.shape) if extent <= 1 else flat / stride if stride > 1 else flat)
        flat = flat - coordinates[-1] * stride
    return coordinates
