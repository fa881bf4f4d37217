"""Views: ops that only say where each element of the result is read from."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ascforge.ir.affine import Index, broadcast_index
from ascforge.ir.dtypes import Array, Shape, TensorType, format_shape
from ascforge.ir.errors import AscforgeError, UnequalExtentsError
from ascforge.ir.ops.adjoints import dilate, overlap_add, sum_to
from ascforge.ir.ops.elementwise import broadcast_shape
from ascforge.ir.ops.schema import Amp, Kind, OpSchema, check_axes, register
from ascforge.ir.sizes import advice_to_lengthen, format_dims, is_fixed, lower, upper
from ascforge.ir.value import Value


def _declare(name: str, infer: Callable[..., TensorType], numpy: Callable[..., Any], **fields: Any) -> None:
    register(OpSchema(name, Kind.VIEW, infer, numpy, Amp.KEEP_INPUT, **fields))


def _reshape_type(x: TensorType, *, shape: Shape) -> TensorType:
    if math.prod(shape) != x.size:
        raise UnequalExtentsError(
            f"{x} has {x.size} elements but {format_shape(shape)} has {math.prod(shape)}; "
            "give a shape of the same size",
            [(x.size, math.prod(shape))],
        )
    return TensorType(x.dtype, shape)


def _simplify_reshape(x: Value, *, shape: Shape) -> Value | None:
    if x.node.op == "reshape":
        return x.operands[0].reshape(shape)
    return x if x.shape == shape else None


# The one view without a `source_index`: undoing a merge of axes takes a division.
_declare(
    "reshape",
    _reshape_type,
    lambda x, *, shape: x.reshape(shape),
    simplify=_simplify_reshape,
    gradient=lambda g, y, x, *, shape: [g.reshape(x.shape)],
)


def _transpose_type(x: TensorType, *, perm: Shape) -> TensorType:
    if sorted(perm) != list(range(x.rank)):
        raise AscforgeError(f"{list(perm)} does not reorder {x}; name each of its {x.rank} axes once")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in perm))


def _simplify_transpose(x: Value, *, perm: Shape) -> Value | None:
    if x.node.op == "transpose":
        return x.operands[0].transpose([x.node.attrs["perm"][axis] for axis in perm])
    return x if perm == tuple(range(x.rank)) else None


_declare(
    "transpose",
    _transpose_type,
    lambda x, *, perm: x.transpose(perm),
    simplify=_simplify_transpose,
    source_index=lambda index, source, *, perm: tuple(index[perm.index(axis)] for axis in range(len(perm))),
    gradient=lambda g, y, x, *, perm: [g.transpose([perm.index(axis) for axis in range(len(perm))])],
)


def _broadcast_type(x: TensorType, *, shape: Shape) -> TensorType:
    result = TensorType(x.dtype, shape)
    if broadcast_shape([x, result]) != shape:
        raise AscforgeError(f"{x} cannot be broadcast to {format_shape(shape)}; only axes of length 1 grow")
    return result


_declare(
    "broadcast",
    _broadcast_type,
    lambda x, *, shape: np.broadcast_to(x, shape),
    simplify=lambda x, *, shape: x.reshape(shape) if x.type.size == math.prod(shape) else None,
    source_index=lambda index, source, *, shape: broadcast_index(index, source),
    gradient=lambda g, y, x, *, shape: [sum_to(g, x.shape)],
)


def _slice_type(x: TensorType, *, starts: Shape, steps: Shape, shape: Shape) -> TensorType:
    for axis, (extent, start, step, count) in enumerate(zip(x.shape, starts, steps, shape, strict=True)):
        least, most = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
        if step == 0 or (count and (lower(least) < 0 or upper(most - extent) >= 0)):
            raise AscforgeError(
                f"{count} elements from {start} in steps of {step} leave axis {axis} of {x}; "
                f"stay within 0 to {extent - 1}"
            )
    return TensorType(x.dtype, shape)


def _slice(x: Array, *, starts: Shape, steps: Shape, shape: Shape) -> Array:
    strided = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return strided[tuple(slice(count) for count in shape)]


def _simplify_slice(x: Value, *, starts: Shape, steps: Shape, shape: Shape) -> Value | None:
    if x.node.op == "slice":
        inner = x.node.attrs
        return x.operands[0].op(
            "slice",
            starts=tuple(a + b * c for a, b, c in zip(inner["starts"], inner["steps"], starts, strict=True)),
            steps=tuple(a * b for a, b in zip(inner["steps"], steps, strict=True)),
            shape=shape,
        )
    return x if shape == x.shape and not any(starts) else None


def _slice_index(index: Index, source: Shape, *, starts: Shape, steps: Shape, shape: Shape) -> Index:
    return tuple(at * step + start for at, start, step in zip(index, starts, steps, strict=True))


def _slice_gradient(
    g: Value, y: Value, x: Value, *, starts: Shape, steps: Shape, shape: Shape
) -> list[Value]:
    for axis, (step, count) in enumerate(zip(steps, shape, strict=True)):
        if step < 0:
            g = g.slice(axis, count - 1, count, -1)
        if upper(count) > 1:
            g = dilate(g, axis, abs(step))
    firsts = (start + (n - 1) * min(step, 0) for start, step, n in zip(starts, steps, shape, strict=True))
    return [g.pad([(low, n - low - m) for low, n, m in zip(firsts, x.shape, g.shape, strict=True)])]


_declare(
    "slice",
    _slice_type,
    _slice,
    simplify=_simplify_slice,
    source_index=_slice_index,
    gradient=_slice_gradient,
)


def _window_type(x: TensorType, *, axes: Shape, sizes: Shape, strides: Shape, dilations: Shape) -> TensorType:
    """Each of `axes` now counts window positions, and one new last axis for each counts the taps."""
    check_axes(x, axes)
    shape = list(x.shape)
    for axis, size, stride, dilation in zip(axes, sizes, strides, dilations, strict=True):
        shape[axis] = window_count(x.shape[axis], size, stride, dilation)
    return TensorType(x.dtype, (*shape, *sizes))


def window_count(extent: int, size: int, stride: int, dilation: int) -> int:
    """How many windows fit along an axis whose `extent` includes its padding."""
    if min(size, stride, dilation) < 1:
        raise AscforgeError(f"window size {size}, stride {stride} and dilation {dilation} must be positive")
    span = (size - 1) * dilation + 1
    if upper(span - extent) > 0 and not is_fixed(extent):
        raise AscforgeError(
            f"a window spans {span}, but {format_dims(extent)} makes its axis as short as {lower(extent)} "
            f"with the padding; {advice_to_lengthen(span - extent)}, or pad more"
        )
    if upper(span - extent) > 0:
        raise AscforgeError(
            f"a window spans {span} but its axis has only {lower(extent)}; use a larger input or pad"
        )
    return (extent - span) // stride + 1


def sliding_windows(x: Array, *, axes: Shape, sizes: Shape, strides: Shape, dilations: Shape) -> Array:
    spans = tuple((size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True))
    every = np.lib.stride_tricks.sliding_window_view(x, spans, axes)
    steps = dict(zip(axes, strides, strict=True))
    positions = (slice(None, None, steps.get(axis)) for axis in range(x.ndim))
    return every[(*positions, *(slice(None, None, dilation) for dilation in dilations))]


def _window_index(
    index: Index, source: Shape, *, axes: Shape, sizes: Shape, strides: Shape, dilations: Shape
) -> Index:
    result = list(index[: len(source)])
    for axis, tap, stride, dilation in zip(axes, index[len(source) :], strides, dilations, strict=True):
        result[axis] = result[axis] * stride + tap * dilation
    return tuple(result)


_declare(
    "window",
    _window_type,
    sliding_windows,
    source_index=_window_index,
    gradient=lambda g, y, x, **attrs: [overlap_add(g, x.shape, **attrs)],
)
