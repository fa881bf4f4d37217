"""Rearrangements that the front ends share, composed from views, concat and gather."""

from collections.abc import Sequence

import numpy as np

from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import Array, DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import Widths
from ascforge.ir.sizes import is_fixed, larger, lower, smaller, upper
from ascforge.ir.value import Value

MAX_TABLE = 2**26
EXACT_IN_F32 = 2**24


def replaced(shape: Shape, axis: int, *extents: int) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def align(x: Value, axis: int, rank: int) -> Value:
    """Adds trailing axes of length 1, so that `x` broadcasts from `axis` of a tensor of this rank."""
    return x.reshape(x.shape + (1,) * (rank - axis - x.rank))


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0].op("concat", *parts[1:], axis=axis)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([part.reshape((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)


def pick(x: Value, axis: int, index: int) -> Value:
    """One position of an axis, without that axis."""
    return x.slice(axis, index, 1).reshape(replaced(x.shape, axis))


def slice_range(extent: int, start: int | None, end: int | None, step: int = 1) -> tuple[int, int]:
    """The first position and the length of `range(extent)[start:end:step]`, where all may be sizes."""
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def place(given: int | None, default: int) -> int:
        if given is None:
            return default
        if is_fixed(given) and abs(given) > upper(extent):
            return high if given > 0 else low
        return larger(given + extent, low) if given < 0 else smaller(given, high)

    first, stop = map(place, (start, end), (low, high) if step > 0 else (high, low))
    return first, range_length(first, stop, step)


def range_length(start: int, stop: int, step: int) -> int:
    span = stop - start if step > 0 else start - stop
    return larger((span + abs(step) - 1) // abs(step), 0)


def sliced(x: Value, axis: int, start: int | None, end: int | None, step: int = 1) -> Value:
    """As Python slices."""
    first, count = slice_range(x.shape[axis], start, end, step)
    return x.slice(axis, first, count, step if upper(count) > 1 else 1)


def cropped(x: Value, widths: Widths) -> tuple[Value, Widths]:
    """Applies the negative widths of a padding, and returns the others."""
    for axis, (low, high) in enumerate(widths):
        x = x.slice(axis, larger(-low, 0), larger(x.shape[axis] + smaller(low, 0) + smaller(high, 0), 0))
    return x, tuple((larger(low, 0), larger(high, 0)) for low, high in widths)


def flip(x: Value, axis: int) -> Value:
    return x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)


def pad_with(x: Value, widths: Widths, fill: Value) -> Value:
    """`fill` is a scalar, which need not be known."""
    if fill.constant is not None:
        return x.pad(widths, fill.constant.item())
    for axis, pair in enumerate(widths):
        before, after = (fill.broadcast(replaced(x.shape, axis, width)) for width in pair)
        x = concat([before, x, after], axis)
    return x


def pad_edge(x: Value, axis: int, low: int, high: int) -> Value:
    before = x.slice(axis, 0, 1).broadcast(replaced(x.shape, axis, low))
    after = x.slice(axis, x.shape[axis] - 1, 1).broadcast(replaced(x.shape, axis, high))
    return concat([before, x, after], axis)


def repeat(x: Value, axis: int, times: int, *, each: bool) -> Value:
    """Repeats each element along an axis, or else the whole axis."""
    extent = x.shape[axis]
    single, spread = ((extent, 1), (extent, times)) if each else ((1, extent), (times, extent))
    copies = x.reshape(replaced(x.shape, axis, *single)).broadcast(replaced(x.shape, axis, *spread))
    return copies.reshape(replaced(x.shape, axis, extent * times))


def take(x: Value, axis: int, table: Array) -> Value:
    """The elements at known positions along an axis."""
    return x.op("gather", x.builder.const(table, index_dtype(x.shape[axis])), axis=axis)


def index_dtype(count: int) -> DType:
    """A2 has no vector arithmetic on int64."""
    return DType.I32 if upper(count) < 2**31 else DType.I64


def counting_dtype(count: int) -> DType:
    """The cheapest type in which to compare and reduce positions up to `count`."""
    return DType.F32 if upper(count) <= EXACT_IN_F32 else index_dtype(count)


def positions(like: Value, count: int, dtype: DType | None = None) -> Value:
    """0, 1, ..., count - 1: a constant, or a slice of one if `count` is a size."""
    check_table(count)
    return like.builder.iota(count, dtype or counting_dtype(count))


def whole_range(builder: Builder, start: int, stop: int, step: int, dtype: DType) -> Value:
    """`range` of sizes, as a slice of the numbers that it can hold."""
    least, most = min(lower(start), lower(stop)), max(upper(start), upper(stop))
    count = range_length(start, stop, step)
    check_table(most - least)
    return builder.const(np.arange(least, most + 1), dtype).slice(0, start - least, count, step)


def check_table(entries: int) -> None:
    """Bounds a constant that is computed at import, where a few bytes of a file can ask for any size."""
    if not 0 <= upper(entries) <= MAX_TABLE:
        raise AscforgeError(
            f"it needs a constant of {upper(entries):,} elements, outside the limit of {MAX_TABLE:,}; "
            "compile a smaller shape"
        )


def pad_from_inside(x: Value, axis: int, low: int, high: int, mode: str) -> Value:
    """`mode` is edge, reflect or wrap."""
    extent = x.shape[axis]
    if not extent:
        raise AscforgeError(
            f"axis {axis} of {x.type} is empty, so it has nothing to repeat; pad by a constant"
        )
    if mode == "edge":
        return pad_edge(x, axis, low, high)
    if low >= extent or high >= extent:
        check_table(extent + low + high)
        table = np.pad(np.arange(extent), (low, high), "wrap" if mode == "wrap" else "reflect")
        return take(x, axis, table)
    if mode == "wrap":
        return concat([x.slice(axis, extent - low, low), x, x.slice(axis, 0, high)], axis)
    return concat([x.slice(axis, low, low, -1), x, x.slice(axis, extent - 2, high, -1)], axis)
