"""Running sums, products and extremes. Each element of the result folds those up to its own."""

from functools import partial

import numpy as np

from ascforge.ir.dtypes import GRAPH_DTYPES, NUMBERS, Array, DType, Shape, TensorType, widen
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.ops.reductions import widened_terms
from ascforge.ir.ops.schema import Amp, Kind, OpSchema, Saves, check_axes, common_dtype, composite, register
from ascforge.ir.sizes import upper
from ascforge.ir.value import Value

SCANS = {"add": "cumsum", "maximum": "cummax", "minimum": "cummin"}
"""By the op that folds."""


def _scan_type(dtypes: tuple[DType, ...], x: TensorType, *, axes: Shape) -> TensorType:
    check_axes(x, axes)
    common_dtype([x], dtypes)
    return x


def _cumsum(x: Array, *, axes: Shape) -> Array:
    totals = x if x.dtype.kind in "iu" else x.astype(np.float64)
    for axis in axes:
        totals = np.cumsum(totals, axis, totals.dtype)
    return totals


def _cumsum_gradient(g: Value, y: Value, x: Value, *, axes: Shape) -> list[Value]:
    def flipped(value: Value) -> Value:
        for axis in axes:
            value = value.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
        return value

    return [flipped(flipped(g).op("cumsum", axes=axes))]


def _extremes(fold: str, x: Array, *, axes: Shape) -> Array:
    """Along one axis. NaN wins."""
    (axis,) = axes
    return (np.maximum if fold == "maximum" else np.minimum).accumulate(widen(x), axis)


def _extremes_gradient(fold: str, g: Value, y: Value, x: Value, *, axes: Shape) -> list[Value]:
    at = x.op("cumarg", axes=axes, fold=fold)
    return [g.full(0, x.shape).op("scatter_elements", at, g, axis=axes[0], fold="add", drops=True)]


def _cumarg_type(x: TensorType, *, axes: Shape, fold: str) -> TensorType:
    check_axes(x, axes)
    return TensorType(DType.I64, x.shape)


def _cumarg(x: Array, *, axes: Shape, fold: str) -> Array:
    """Where each running extreme comes from. The later of equals wins, and of NaNs."""
    (axis,), x = axes, widen(x)
    leads = (x == _extremes(fold, x, axes=axes)) | (x != x)
    return np.maximum.accumulate(leads * np.indices(x.shape, sparse=True)[axis], axis)


def _declare_extremes(fold: str) -> None:
    infer, meaning, gradient = (
        partial(_scan_type, GRAPH_DTYPES),
        partial(_extremes, fold),
        partial(_extremes_gradient, fold),
    )
    register(
        OpSchema(
            SCANS[fold],
            Kind.INDEXED,
            infer,
            meaning,
            Amp.KEEP_INPUT,
            fold=fold,
            gradient=gradient,
            saves=Saves.INPUTS,
        )
    )


register(
    OpSchema(
        "cumsum",
        Kind.INDEXED,
        partial(_scan_type, NUMBERS),
        _cumsum,
        Amp.KEEP_INPUT,
        fold="add",
        gradient=_cumsum_gradient,
    )
)
_declare_extremes("maximum")
_declare_extremes("minimum")
register(OpSchema("cumarg", Kind.INDEXED, _cumarg_type, _cumarg, Amp.KEEP_INPUT))


@composite(Amp.KEEP_INPUT)
def cumprod(x: Value, *, axes: Shape) -> Value:
    """Each step folds in the products from twice as far back, which also gives the gradient at a zero."""
    totals = widened_terms(x, axes)
    for axis in axes:
        for step in range(max(upper(x.shape[axis]) - 1, 0).bit_length()):
            totals *= pad_axis(totals, axis, 2**step, 0, 1).slice(axis, 0, x.shape[axis])
    return totals.cast(x.dtype)
