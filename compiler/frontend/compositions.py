"""Compositions over positions and integers that the tracer and the ONNX importer share."""

import math
from collections.abc import Sequence

from ascforge.compiler.frontend.arrange import align, index_dtype, positions
from ascforge.ir.dtypes import DType, Shape, dense_strides
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import Widths, check_indices
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.value import Value


def arg_extremum(x: Value, kind: str, axis: int, *, last: bool = False, among: Value | None = None) -> Value:
    """Where the max or min lies, in the type of `positions`. NaN wins, as in NumPy.

    With `among`, only the elements where it is true take part.
    """
    extent = x.shape[axis]
    if not extent:
        raise AscforgeError(f"axis {axis} of {x.type} is empty, so it has no {kind}; check the input shapes")
    rivals = x if among is None else among.select(x, x.dtype.extremes[kind == "min"])
    found = rivals.op("equal", rivals.reduce(kind, [axis]))
    if x.dtype.is_float:
        found = found | rivals.op("isnan")
    if among is not None:
        found = found & among
    candidates = found.select(align(positions(x, extent), axis, x.rank), 0 if last else extent - 1)
    return candidates.reduce("max" if last else "min", [axis])


def flat_index(coordinates: Sequence[Value], shape: Shape) -> Value:
    """Row-major positions in `shape`. Negative coordinates count from the end.

    A coordinate out of range gives a position out of range, rather than one in a neighbouring row.
    """
    size = math.prod(shape)
    flat = coordinates[0].builder.const(0, index_dtype(size))
    outside = coordinates[0].builder.const(False)
    for coordinate, extent, stride in zip(coordinates, shape, dense_strides(shape), strict=True):
        common_dtype([coordinate.type], [DType.I32, DType.I64])
        if coordinate.constant is not None:
            check_indices(coordinate.constant, extent)
        at = coordinate.cast(flat.dtype)
        flat = flat + (at < 0).select(at + extent, at) * stride
        if coordinate.constant is None:
            outside = outside | (at < -extent) | (at >= extent)
    return flat if outside.constant is not None else outside.select(size, flat)


def element_positions(data: Value, indices: Value, axis: int) -> Value:
    """Where each index points in the flattened data, when it replaces its own coordinate on `axis`."""
    if indices.rank != data.rank:
        raise AscforgeError(f"indices {indices.type} do not suit {data.type}; give them the same rank")
    coordinates = [align(positions(data, n, DType.I64), i, data.rank) for i, n in enumerate(indices.shape)]
    coordinates[axis] = indices
    return flat_index(coordinates, data.shape)


def gather_elements(data: Value, indices: Value, axis: int) -> Value:
    """One element along `axis` for each index."""
    return data.reshape([-1]).op("gather", element_positions(data, indices, axis), axis=0)


def integer_power(x: Value, exponent: Value) -> Value:
    """By repeated squaring. A negative power truncates to 0 unless the base is 1 or -1."""
    exponent = exponent.cast(DType.I64) if exponent.dtype is DType.U8 else exponent
    if exponent.constant is not None and exponent.type.size == 1 and 0 < exponent.constant.item() < 64:
        result = x
        for digit in f"{exponent.constant.item():b}"[1:]:
            result = result * result * x if digit == "1" else result * result
        return result.with_rank(max(x.rank, exponent.rank))
    # Outside 0 to 63 only the bases 0, 1 and -1 give a result that fits, and only parity matters to them.
    parity = exponent.op("fmod", 2).op("abs")
    left = ((exponent < 0) | (exponent > 63)).select(parity + 62, exponent).cast(DType.F32)
    result = x.full(1)
    for bit in (32, 16, 8, 4, 2, 1):
        taken = left >= bit
        left = taken.select(left - bit, left)
        result = result * result * taken.select(x, 1)
    return ((exponent < 0) & x.op("abs").op("not_equal", 1)).select(0, result)


def first_maximum(x: Value, maxima: Value, *, pads: Widths, **window: Shape) -> Value:
    """The row-major position in `x` of the first maximum of each window."""
    last = x.type.size - 1

    def windows(value: Value, fill: float) -> Value:
        return value.pad(((0, 0), (0, 0), *pads), fill).op("window", axes=tuple(range(2, x.rank)), **window)

    taps = windows(x, x.dtype.extremes[0])
    found = taps.op("equal", maxima.reshape(maxima.shape + (1,) * len(pads))) | taps.op("isnan")
    candidates = found.select(windows(positions(x, x.type.size).reshape(x.shape), last), last)
    return candidates.reduce("min", range(x.rank, taps.rank), keepdims=False)


def matmul(a: Value, b: Value) -> Value:
    """As in NumPy: a vector is a matrix for the product, and loses the added axis after it."""
    result = (a.with_rank(2) if a.rank == 1 else a).op(
        "matmul", b.reshape((*b.shape, 1)) if b.rank == 1 else b
    )
    *batch, rows, columns = result.shape
    return result.reshape(batch + [rows] * (a.rank > 1) + [columns] * (b.rank > 1))
