"""Ops that move elements without one affine map: pad, concat and gather."""

import itertools

import numpy as np

from ascforge.ir.dtypes import GRAPH_DTYPES, Array, DType, TensorType
from ascforge.ir.errors import AscforgeError, UnequalExtentsError
from ascforge.ir.ops.schema import Amp, Kind, OpSchema, Saves, check_axes, common_dtype, register
from ascforge.ir.sizes import advice_to_lengthen, format_dims, is_fixed, lower
from ascforge.ir.value import Value

Widths = tuple[tuple[int, int], ...]


def _pad_type(x: TensorType, *, widths: Widths, value: float) -> TensorType:
    if len(widths) != x.rank or any(lower(width) < 0 for pair in widths for width in pair):
        raise AscforgeError(f"widths {list(widths)} do not suit {x}; give two that are not negative per axis")
    return TensorType(x.dtype, tuple(n + low + high for n, (low, high) in zip(x.shape, widths, strict=True)))


def pad_array(x: Array, *, widths: Widths, value: float) -> Array:
    result = np.full([n + low + high for n, (low, high) in zip(x.shape, widths, strict=True)], value, x.dtype)
    result[tuple(slice(low, low + n) for n, (low, _) in zip(x.shape, widths, strict=True))] = x
    return result


def _simplify_pad(x: Value, *, widths: Widths, value: float) -> Value | None:
    return None if any(map(any, widths)) else x


def pad_axis(x: Value, axis: int, low: int, high: int, value: float = 0) -> Value:
    return x.pad([(low, high) if i == axis else (0, 0) for i in range(x.rank)], value)


def unpad(x: Value, widths: Widths) -> Value:
    shape = tuple(n - low - high for n, (low, high) in zip(x.shape, widths, strict=True))
    return x.op("slice", starts=tuple(low for low, _ in widths), steps=(1,) * x.rank, shape=shape)


register(
    OpSchema(
        "pad",
        Kind.MOVE,
        _pad_type,
        pad_array,
        Amp.KEEP_INPUT,
        simplify=_simplify_pad,
        gradient=lambda g, y, x, *, widths, value: [unpad(g, widths)],
    )
)


def _concat_type(*parts: TensorType, axis: int) -> TensorType:
    check_axes(parts[0], [axis])
    if len({(part.rank, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise UnequalExtentsError(
            f"{', '.join(map(str, parts))} cannot be joined; only axis {axis} may differ",
            zip(*(part.shape[:axis] + part.shape[axis + 1 :] for part in parts), strict=False),
        )
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return TensorType(common_dtype(parts, GRAPH_DTYPES), tuple(shape))


def _simplify_concat(*parts: Value, axis: int) -> Value | None:
    filled = [part for part in parts if part.shape[axis]]
    if len(filled) == 1:
        return filled[0]
    return filled[0].op("concat", *filled[1:], axis=axis) if len(filled) < len(parts) else None


def _concat_gradient(g: Value, y: Value, *parts: Value, axis: int) -> list[Value]:
    ends = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [g.slice(axis, start, end - start) for start, end in itertools.pairwise(ends)]


register(
    OpSchema(
        "concat",
        Kind.MOVE,
        _concat_type,
        lambda *parts, axis: np.concatenate(parts, axis),
        Amp.KEEP_INPUT,
        simplify=_simplify_concat,
        gradient=_concat_gradient,
    )
)


def _gather_type(data: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    check_axes(data, [axis])
    common_dtype([indices], [DType.I32, DType.I64])
    if indices.size and not data.shape[axis]:
        raise AscforgeError(f"axis {axis} of {data} is empty, so no index can be in range")
    return TensorType(data.dtype, data.shape[:axis] + indices.shape + data.shape[axis + 1 :])


def check_indices(indices: Array, extent: int) -> None:
    """Along a free axis they must fit its least length."""
    least = lower(extent)
    outside = indices[(indices < -least) | (indices >= least)]
    if outside.size and not is_fixed(extent):
        needed = max(int(outside.max()) + 1, -int(outside.min()))
        raise AscforgeError(
            f"index {outside[0]} is out of range where {format_dims(extent)} makes its axis as short as "
            f"{least}; {advice_to_lengthen(needed - extent)}, or take a slice, which may be empty"
        )
    if outside.size:
        raise AscforgeError(f"index {outside[0]} is out of range; use {-extent} to {extent - 1}")


def _gather(data: Array, indices: Array, *, axis: int) -> Array:
    """A negative index counts from the end."""
    check_indices(indices, data.shape[axis])
    return np.take(data, indices, axis)


def _simplify_gather(data: Value, indices: Value, *, axis: int) -> Value | None:
    """Known, evenly spaced indices are a slice."""
    if indices.constant is None:
        return None
    flat, extent = indices.constant.ravel(), data.shape[axis]
    check_indices(flat, extent)
    if is_fixed(extent):
        flat = flat % extent
    elif (flat < 0).any() != (flat < 0).all():
        return None
    steps = np.unique(np.diff(flat)).tolist() or [1]
    if len(steps) > 1 or steps == [0]:
        return None
    shape = _gather_type(data.type, indices.type, axis=axis).shape
    return data.slice(axis, int(flat[0]) + (extent if flat[0] < 0 else 0), flat.size, steps[0]).reshape(shape)


def _gather_gradient(g: Value, y: Value, data: Value, indices: Value, *, axis: int) -> tuple[Value, None]:
    """Each row of the data gets the sum of the rows that were taken from it."""
    zeros = g.full(0, data.shape)
    return zeros.op("scatter_add", indices, g, axis=axis, drops=False, unique=False), None


register(
    OpSchema(
        "gather",
        Kind.MOVE,
        _gather_type,
        _gather,
        Amp.KEEP_INPUT,
        simplify=_simplify_gather,
        indices=1,
        gradient=_gather_gradient,
        saves=Saves.INPUTS,
    )
)
