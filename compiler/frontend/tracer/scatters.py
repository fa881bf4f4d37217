"""Writes at indices that a tensor holds. An index out of range writes nothing, and the last write wins."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ascforge.compiler.frontend import scatter as writes
from ascforge.compiler.frontend.arrange import replaced, take
from ascforge.compiler.frontend.tracer.access import read, rolling_around
from ascforge.compiler.frontend.tracer.blocks import as_destination, assemble, move, view
from ascforge.compiler.frontend.tracer.operation import (
    TensorLike,
    apply,
    as_axis,
    as_tensor,
    method,
    operation,
)
from ascforge.compiler.frontend.tracer.scalar import as_int
from ascforge.compiler.frontend.tracer.state import current, user_call
from ascforge.compiler.frontend.tracer.tensor import METHODS, Tensor
from ascforge.ir.dtypes import DType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.elementwise import broadcast_shape
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.value import Value

_REDUCTIONS = {None: "none", "add": "add", "multiply": "mul"}


@method
def scatter(
    input: TensorLike, dim: int, index: TensorLike, src: TensorLike, *, reduce: str | None = None
) -> Tensor:
    """As `torch.scatter`: each index replaces its coordinate on `dim`. `reduce` is "add" or "multiply"."""
    tensor = as_tensor(input)
    axis = as_axis(dim, tensor.dim)
    if reduce not in _REDUCTIONS:
        raise AscforgeError(f'reduce is {reduce!r}; use None, "add" or "multiply"')

    def build(x: Value, at: Value, updates: Value) -> Value:
        common_dtype([x.type, updates.type], [x.dtype])
        if updates.rank not in (0, at.rank) or any(map(int.__lt__, updates.shape, at.shape)):
            raise AscforgeError(f"src {updates.type} does not cover index {at.type}; pass a number, or more")
        for own in range(updates.rank):
            updates = updates.slice(own, 0, at.shape[own])
        return writes.scatter_elements(
            x, at, updates.broadcast(at.shape), axis, _REDUCTIONS[reduce], drops=True
        )

    return apply(build, tensor, as_tensor(index), as_tensor(src, tensor.dtype), tiled=False)


@method
def scatter_(
    input: Tensor, dim: int, index: TensorLike, src: TensorLike, *, reduce: str | None = None
) -> Tensor:
    move(input, scatter(input, dim, index, src, reduce=reduce))
    return input


@method
def index_add(
    input: TensorLike, dim: int, index: TensorLike, source: TensorLike, *, alpha: float = 1
) -> Tensor:
    """Adds `alpha` times each slice of `source` along `dim` to the slice that `index` names."""
    tensor, terms = as_tensor(input), as_tensor(source)
    axis = as_axis(dim, tensor.dim)

    def build(x: Value, at: Value, updates: Value) -> Value:
        if at.rank != 1 or updates.shape != replaced(x.shape, axis, *at.shape):
            raise AscforgeError(
                f"index {at.type} and source {terms._contents.type} do not suit {x.type}; "
                f"pass one index for each slice along axis {axis}"
            )
        scaled = updates if alpha == 1 else updates * alpha
        return writes.scatter(x, [at], scaled, "add", axis=axis, drops=True)

    return apply(build, tensor, as_tensor(index), terms, tiled=False)


@method
def index_add_(input: Tensor, dim: int, index: TensorLike, source: TensorLike, *, alpha: float = 1) -> Tensor:
    move(input, index_add(input, dim, index, source, alpha=alpha))
    return input


METHODS.update(index_add_ub=index_add, index_add__ub=index_add_)


@method
def index_put_(
    input: Tensor, indices: Sequence[TensorLike], values: TensorLike, accumulate: bool = False
) -> None:
    """`input[indices] = values`, with one tensor of indices for each leading axis."""
    if not isinstance(indices, list | tuple) or not 1 <= len(indices) <= as_destination(input).dim:
        raise AscforgeError(f"the indices do not suit; pass a tuple of 1 to {input.dim} tensors")

    def build(x: Value, updates: Value, *coordinates: Value) -> Value:
        depth = len(coordinates)
        updates = updates.broadcast(broadcast_shape([at.type for at in coordinates]) + x.shape[depth:])
        common_dtype([x.type, updates.type], [x.dtype])
        return writes.scatter(x, coordinates, updates, "add" if accumulate else "none", drops=True)

    move(input, apply(build, input, as_tensor(values, input.dtype), *map(as_tensor, indices), tiled=False))


@method
def scatter_update(input: Tensor, dim: int, index: TensorLike, src: TensorLike) -> Tensor:
    """Writes each row of `src` to the row of `input` that `index` names, in place.

    The rows of a rank-4 input are its first two axes together.
    """
    tensor = as_destination(input)
    if as_int(dim, "dim") != -2 or tensor.dim not in (2, 4):
        raise AscforgeError(
            f"dim {dim} of {tensor._contents.type} is not supported; use dim -2 with rank 2 or 4"
        )

    depth = tensor.dim // 2
    operands = as_tensor(index), as_tensor(src)

    def flat(at: Value, rows: Value) -> tuple[Value, Value]:
        row = tensor._contents.type.shape[depth:]
        if at.dtype not in (DType.I32, DType.I64) or rows.type.size != at.type.size * math.prod(row):
            raise AscforgeError(
                f"index {at.type} and src {rows.type} do not suit; "
                f"pass one integer for each row of {format_shape(row)}"
            )
        common_dtype([tensor._contents.type, rows.type], [tensor.dtype])
        return at.reshape([-1]), rows.reshape((-1, *row))

    def build(x: Value, at: Value, rows: Value) -> Value:
        at, rows = flat(at, rows)
        if (known := at.constant) is not None:
            inside = np.flatnonzero((known >= 0) & (known < math.prod(x.shape[:depth])))
            at, rows = take(at, 0, inside), take(rows, 0, inside)
        return writes.scatter_flat(x, depth, at, rows, drops=True)

    if (loop := rolling_around(tensor)) and tensor._table is None:
        with user_call("scatter_update") as origin, (builder := current().builder).at(origin):
            loop.scatter(tensor, *flat(*(read(builder, x) for x in operands)))
    else:
        move(tensor, apply(build, tensor, *operands, tiled=False))
    return tensor


@operation
def atomic_add(src: TensorLike, offsets: Sequence[Any], dst: Tensor) -> None:
    """Adds `src` to the block of `dst` at `offsets`."""
    terms = as_tensor(src, as_destination(dst).dtype)
    assemble(view(dst, terms.shape, offsets) + terms, offsets, dst)
