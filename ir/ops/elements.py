"""Reads and writes of single elements, where each index replaces its own coordinate along one axis."""

from functools import partial
from typing import Any

import numpy as np

from ascforge.ir.dtypes import Array, DType, TensorType, dense_strides
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import check_indices
from ascforge.ir.ops.scatter import SCATTERS, scatter, within
from ascforge.ir.ops.schema import Amp, Kind, OpSchema, check_axes, common_dtype, composite, lookup, register
from ascforge.ir.sizes import upper
from ascforge.ir.value import Value

SLAB_SCATTERS = {fold: f"slab_{name}" for fold, name in SCATTERS.items()}


def check_elements(data: TensorType, indices: TensorType, axis: int) -> None:
    common_dtype([indices], [DType.I32, DType.I64])
    check_axes(data, [axis])
    lengths = enumerate(zip(indices.shape, data.shape, strict=False))
    if indices.rank != data.rank or any(own != axis and upper(n - most) > 0 for own, (n, most) in lengths):
        raise AscforgeError(
            f"indices {indices} do not suit {data}; give them the same rank, and no other axis that is longer"
        )


def flat_positions(data: Value, indices: Value, axis: int) -> Value:
    """Where each index points in the flattened data. A negative one counts from the end."""
    check_elements(data.type, indices.type, axis)
    extent = data.shape[axis]
    at = indices.cast(DType.I32 if upper(data.type.size) < 2**31 else DType.I64)
    strides = dense_strides(data.shape)
    flat = (at < 0).select(at + extent, at) * strides[axis]
    for own, count in enumerate(indices.shape):
        if own != axis and count != 1:
            steps = data.builder.iota(count, at.dtype) * strides[own]
            flat = flat + steps.reshape((count, *(1,) * (data.rank - own - 1)))
    return flat


@composite(Amp.KEEP_INPUT, indices=1)
def gather_elements(data: Value, indices: Value, *, axis: int) -> Value:
    flat = flat_positions(data, indices, axis)
    if indices.constant is not None:
        check_indices(indices.constant, data.shape[axis])
    return data.reshape([-1]).op("gather", flat, axis=0)


@composite(Amp.KEEP_INPUT, indices=1)
def scatter_elements(
    data: Value, indices: Value, updates: Value, *, axis: int, fold: str | None, drops: bool
) -> Value:
    """As the scatters of rows, but a negative index counts from the end even with `drops`."""
    extent, flat = data.shape[axis], flat_positions(data, indices, axis)
    if indices.constant is not None and not drops:
        check_indices(indices.constant, extent)
    flat = within(indices, -extent, extent).select(flat, data.type.size)
    return scatter(
        data.reshape([-1]), flat.reshape([-1]), updates.reshape([-1]), 0, fold, drops=drops
    ).reshape(data.shape)


def _slab_type(data: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    return TensorType(data.dtype, (data.shape[0], *indices.shape[1:]))


def _slab_gather(data: Array, indices: Array, *, axis: int) -> Any:
    """The same along the middle one of three axes. The indices may broadcast along the first."""
    check_indices(indices, data.shape[axis])
    return np.take_along_axis(data, indices, axis)


register(OpSchema("slab_gather", Kind.INDEXED, _slab_type, _slab_gather, Amp.KEEP_INPUT, indices=1))


def _slab_scatter(
    fold: str | None, data: Array, indices: Array, updates: Array, *, axis: int, drops: bool
) -> Array:
    """Along the middle one of three axes, one row of updates after another, rounding each time."""
    outer, extent, inner = data.shape
    at = np.where((indices >= -extent) & (indices < extent), indices % extent, extent)
    result, (lines, columns) = np.concatenate([data, data[:, :1]], axis), np.ogrid[:outer, :inner]
    for rows, new in zip(np.moveaxis(at, axis, 0), np.moveaxis(updates, axis, 0), strict=True):
        result[lines, rows, columns] = lookup(fold).numpy(result[lines, rows, columns], new) if fold else new
    return result[:, :extent]


for _fold, _name in SLAB_SCATTERS.items():
    register(
        OpSchema(
            _name,
            Kind.INDEXED,
            lambda data, *_, **__: data,
            partial(_slab_scatter, _fold),
            Amp.KEEP_INPUT,
            indices=1,
            fold=_fold,
        )
    )
