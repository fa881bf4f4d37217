"""Rearrangements that the front ends share, composed from views, concat and gather."""

from collections.abc import Sequence

import numpy as np

from ascforge.ir.dtypes import Array, DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value

MAX_TABLE = 2**26
_EXACT_IN_F32 = 2**24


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


def flip(x: Value, axis: int) -> Value:
    return x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)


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
    return DType.I32 if count < 2**31 else DType.I64


def counting_dtype(count: int) -> DType:
    """The cheapest type in which to compare and reduce positions up to `count`."""
    return DType.F32 if count <= _EXACT_IN_F32 else index_dtype(count)


def positions(like: Value, count: int, dtype: DType | None = None) -> Value:
    """The constant 0, 1, ..., count - 1."""
    check_table(count)
    return like.builder.const(np.arange(count), dtype or counting_dtype(count))


def check_table(entries: int) -> None:
    """Bounds a constant that is computed at import, where a few bytes of a file can ask for any size."""
    if not 0 <= entries <= MAX_TABLE:
        raise AscforgeError(
            f"it needs a constant of {entries:,} elements, outside the limit of {MAX_TABLE:,}; "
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
    if max(low, high) >= extent:
        check_table(extent + low + high)
        table = np.pad(np.arange(extent), (low, high), "wrap" if mode == "wrap" else "reflect")
        return take(x, axis, table)
    if mode == "wrap":
        return concat([x.slice(axis, extent - low, low), x, x.slice(axis, 0, high)], axis)
    return concat([x.slice(axis, low, low, -1), x, x.slice(axis, extent - 2, high, -1)], axis)
