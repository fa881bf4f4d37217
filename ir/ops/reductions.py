"""Reductions, which keep their reduced axes at length 1."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ascforge.ir.dtypes import FLOATS, GRAPH_DTYPES, NUMBERS, Array, DType, Shape, TensorType
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.ops.schema import Amp, Kind, OpSchema, Saves, check_axes, common_dtype, composite, register
from ascforge.ir.sizes import is_fixed
from ascforge.ir.value import Value


def identity(fold: str, dtype: DType) -> float:
    """The value that changes nothing when folded in with `add`, `maximum` or `minimum`."""
    low, high = dtype.extremes
    return {"add": 0, "maximum": low, "minimum": high}[fold]


def _declare(
    name: str, fold: str, numpy: Callable[..., Any], amp: Amp, dtypes: Sequence[DType], **fields: Any
) -> None:
    def infer(x: TensorType, *, axes: Shape) -> TensorType:
        check_axes(x, axes)
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        return TensorType(common_dtype([x], dtypes), shape)

    def meaning(x: Array, *, axes: Shape) -> Any:
        initial = identity(fold, DType.F32 if x.dtype.kind == "f" else DType.of(x.dtype))
        return numpy(x, axis=axes, keepdims=True, initial=initial)

    def simplify(x: Value, *, axes: Shape) -> Value | None:
        return x if all(x.shape[axis] == 1 for axis in axes) else None

    register(OpSchema(name, Kind.REDUCE, infer, meaning, amp, call=fold, simplify=simplify, **fields))


def _sum(x: Array, **options: Any) -> Any:
    """NumPy adds along outer axes one by one, so float32 would drift over a long one."""
    return np.sum(x, dtype=np.float64 if x.dtype.kind == "f" else x.dtype, **options)


def _extremum_gradient(g: Value, y: Value, x: Value, *, axes: Shape) -> list[Value]:
    """Ties share the gradient evenly, as in PyTorch's `amax`."""
    hit = x.op("equal", y)
    count = hit.cast(DType.F32).reduce("sum", axes)
    return [hit.select((g.widen() / count).cast(x.dtype), 0)]


_declare("reduce_sum", "add", _sum, Amp.PROMOTE, NUMBERS, gradient=lambda g, y, x, *, axes: [g])
_declare(
    "reduce_max",
    "maximum",
    np.max,
    Amp.KEEP_INPUT,
    GRAPH_DTYPES,
    gradient=_extremum_gradient,
    saves=Saves.BOTH,
)
_declare(
    "reduce_min",
    "minimum",
    np.min,
    Amp.KEEP_INPUT,
    GRAPH_DTYPES,
    gradient=_extremum_gradient,
    saves=Saves.BOTH,
)


@composite(Amp.PROMOTE, Saves.NOTHING)
def reduce_mean(x: Value, *, axes: Shape) -> Value:
    """Summed wide: a mean can fit its type where the sum does not."""
    total = (x.cast(DType.I64) if x.dtype.is_integer else x.widen()).reduce("sum", axes)
    return (total / math.prod(x.shape[axis] for axis in axes)).cast(x.dtype)


@composite(Amp.KEEP_INPUT)
def reduce_var(x: Value, *, axes: Shape, correction: float) -> Value:
    common_dtype([x.type], FLOATS)
    centred = x.widen() - x.widen().reduce("mean", axes)
    terms = math.prod(x.shape[axis] for axis in axes)
    count = (
        max(terms - correction, 0) if is_fixed(terms) else (centred.full(terms) - correction).op("maximum", 0)
    )
    return ((centred * centred).reduce("sum", axes) / count).cast(x.dtype)


def widened_terms(x: Value, axes: Shape) -> Value:
    check_axes(x.type, axes)
    common_dtype([x.type], NUMBERS)
    return x.widen()


@composite(Amp.PROMOTE)
def reduce_prod(x: Value, *, axes: Shape) -> Value:
    """Multiplies the two halves of each axis until one element is left."""
    rest = widened_terms(x, axes)
    for axis in axes:
        while (extent := rest.shape[axis]) != 1:
            half = max((extent + 1) // 2, 1)
            rest = pad_axis(rest, axis, 0, 2 * half - extent, 1)
            rest = rest.slice(axis, 0, half) * rest.slice(axis, half, half)
    return rest.cast(x.dtype)
