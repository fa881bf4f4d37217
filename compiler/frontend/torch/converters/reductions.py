"""Reductions, running totals and sorting."""

from collections.abc import Sequence

from ascforge.compiler.frontend.compositions import arg_extremum
from ascforge.compiler.frontend.sorting import top_k
from ascforge.compiler.frontend.torch.call import AtenCall, converts, resolve_axis, resolve_dims
from ascforge.ir.dtypes import DType
from ascforge.ir.value import Value

Dims = int | Sequence[int] | None

_KINDS = {"all": "min", "amax": "max", "amin": "min", "any": "max"}


@converts("all.dim", "any.dim", "amax", "amin", "mean.dim", "prod.dim_int", "sum.dim_IntList")
def reduce(call: AtenCall, x: Value, dims: Dims) -> Value:
    x = x.cast(DType.BOOL) if call.name in ("all", "any") else call.promoted(x)
    return x.reduce(_KINDS.get(call.name, call.name), resolve_dims(dims, x.rank))


@converts(*(f"{name}.default" for name in ("all", "any", "max", "mean", "min", "prod", "sum")))
def reduce_all(call: AtenCall, x: Value) -> Value:
    return reduce(call, x, None)


@converts("all.dims", "any.dims", "prims.amax", "prims.amin", "prims.prod", "prims.sum")
def reduce_listed(call: AtenCall, x: Value, dims: Sequence[int] | None) -> Value:
    """Here an empty list stands for no axis."""
    if dims is not None and not dims:
        return x.cast(DType.BOOL) if call.name in ("all", "any") else x
    return reduce(call, x, dims)


@converts("var.correction", "prims.var")
def variance(call: AtenCall, x: Value, dims: Dims, correction: float | None) -> Value:
    axes = resolve_dims(dims, x.rank)
    return x.op("reduce_var", axes=axes, correction=1 if correction is None else correction)


@converts("linalg_vector_norm")
def vector_norm(call: AtenCall, x: Value, order: float, dims: Dims) -> Value | None:
    return (
        call.promoted(x).op("reduce_norm", axes=resolve_dims(dims, x.rank), order=2) if order == 2 else None
    )


def _along(x: Value, dim: int) -> tuple[Value, int]:
    """A scalar counts as a vector, and bools as bytes."""
    x = x.cast(DType.U8) if x.dtype is DType.BOOL else x
    return x.with_rank(max(x.rank, 1)), resolve_axis(dim, x.rank)


@converts("argmax", "argmin")
def arg_reduce(call: AtenCall, x: Value, dim: int | None) -> Value:
    x, axis = _along(x.reshape([-1]), 0) if dim is None else _along(x, dim)
    return arg_extremum(x, call.name.removeprefix("arg"), axis)


@converts("max.dim", "min.dim")
def extremum(call: AtenCall, x: Value, dim: int) -> list[Value]:
    x, axis = _along(x, dim)
    return [x.reduce(call.name, [axis]), arg_extremum(x, call.name, axis)]


@converts("cumsum", "cumprod")
def running_total(call: AtenCall, x: Value, dim: int) -> Value:
    x, axis = _along(call.promoted(x), dim)
    return x.op(call.name, axes=(axis,))


@converts("cummax", "cummin")
def running_extremum(call: AtenCall, x: Value, dim: int) -> list[Value]:
    x, axis = _along(x, dim)
    fold = "maximum" if call.name == "cummax" else "minimum"
    return [x.op(call.name, axes=(axis,)), x.op("cumarg", axes=(axis,), fold=fold)]


@converts("topk")
def topk(call: AtenCall, x: Value, k: int, dim: int, largest: bool) -> list[Value]:
    x, axis = _along(x, dim)
    return top_k(x, axis, k, largest=largest)


@converts("sort.default")
def sort(call: AtenCall, x: Value, dim: int, descending: bool) -> list[Value]:
    return topk(call, x, x.shape[dim] if x.rank else 1, dim, descending)


@converts("sort.stable")
def stable_sort(call: AtenCall, x: Value, stable: bool | None, dim: int, descending: bool) -> list[Value]:
    return sort(call, x, dim, descending)
