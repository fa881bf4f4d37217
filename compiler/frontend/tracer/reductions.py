"""Reductions, norms and rankings. `dim` is one axis or several, and None means all."""

from collections.abc import Callable
from typing import Any

from ascforge.compiler.frontend.compositions import arg_extremum
from ascforge.compiler.frontend.sorting import top_k
from ascforge.compiler.frontend.tracer.dtypes import TopKAlgo
from ascforge.compiler.frontend.tracer.operation import (
    TensorLike,
    apply,
    apply_aligned,
    as_axes,
    as_axis,
    as_tensor,
    method,
)
from ascforge.compiler.frontend.tracer.scalar import as_float, as_int
from ascforge.compiler.frontend.tracer.state import current
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value


def _reduce(build: Callable[[Value, Shape], Value], input: TensorLike, dim: Any, keepdim: bool) -> Tensor:
    tensor = as_tensor(input)
    axes = tuple(sorted(as_axes(dim, tensor.dim)))
    dropped = () if keepdim else axes

    def squeezed(x: Value) -> Value:
        result = build(x, axes)
        return result.reshape([extent for axis, extent in enumerate(result.shape) if axis not in dropped])

    return apply(squeezed, tensor, dropped=dropped)


@method
def sum_(input: TensorLike, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(lambda x, axes: x.reduce("sum", axes), input, dim, keepdim)


@method
def amax(input: TensorLike, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(lambda x, axes: x.reduce("max", axes), input, dim, keepdim)


@method
def amin(input: TensorLike, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(lambda x, axes: x.reduce("min", axes), input, dim, keepdim)


@method
def mean(input: TensorLike, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(lambda x, axes: x.reduce("mean", axes), input, dim, keepdim)


@method
def var(input: TensorLike, dim: Any = None, correction: float = 1, keepdim: bool = False) -> Tensor:
    attrs = {"correction": as_float(correction, "correction")}
    return _reduce(
        lambda x, axes: x.op("reduce_var", axes=axes, **attrs),
        input,
        None if dim in ([], ()) else dim,
        keepdim,
    )


@method
def prod(input: TensorLike, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(lambda x, axes: x.reduce("prod", axes), input, dim, keepdim)


def _along(op: str, input: TensorLike, dim: Any, **attrs: Any) -> Tensor:
    tensor = as_tensor(input)
    axes = tuple(sorted(as_axes(dim, tensor.dim)))
    return apply(lambda x: x.op(op, axes=axes, **attrs), tensor)


@method
def cumsum(input: TensorLike, dim: int) -> Tensor:
    return _along("cumsum", input, as_int(dim, "dim"))


@method
def cumprod(input: TensorLike, dim: int) -> Tensor:
    return _along("cumprod", input, as_int(dim, "dim"))


@method
def softmax(input: TensorLike, dim: int) -> Tensor:
    return _along("softmax", input, dim)


@method
def log_softmax(input: TensorLike, dim: int) -> Tensor:
    return _along("log_softmax", input, dim)


def _norm(
    op: str, input: TensorLike, gamma: TensorLike | None, beta: TensorLike | None, epsilon: float
) -> Tensor:
    """All of it in f32, with one rounding at the end."""
    tensor = as_tensor(input)
    axes = (as_axis(-1, tensor.dim),)
    affine = {
        name: as_tensor(x, tensor.dtype) for name, x in (("mul", gamma), ("add", beta)) if x is not None
    }

    def build(x: Value, *terms: Value) -> Value:
        result = x.widen().op(op, axes=axes, epsilon=as_float(epsilon, "epsilon"))
        for name, term in zip(affine, terms, strict=True):
            result = result.op(name, term.widen())
        return result if current().amp else result.cast(x.dtype)

    return apply_aligned(build, tensor, *affine.values())


@method
def rms_norm(input: TensorLike, gamma: TensorLike | None = None, epsilon: float = 1e-6) -> Tensor:
    """Over the last axis."""
    return _norm("rms_norm", input, gamma, None, epsilon)


@method
def layer_norm(
    input: TensorLike, gamma: TensorLike | None = None, beta: TensorLike | None = None, epsilon: float = 1e-5
) -> Tensor:
    """Over the last axis."""
    return _norm("layer_norm", input, gamma, beta, epsilon)


def _position(kind: str, input: TensorLike, dim: int, keepdim: bool) -> Tensor:
    return _reduce(
        lambda x, axes: arg_extremum(x, kind, axes[0]).cast(DType.I32), input, as_int(dim, "dim"), keepdim
    )


@method
def argmax(input: TensorLike, dim: int = -1, keepdim: bool = False) -> Tensor:
    return _position("max", input, dim, keepdim)


@method
def argmin(input: TensorLike, dim: int = -1, keepdim: bool = False) -> Tensor:
    return _position("min", input, dim, keepdim)


@method
def topk(
    input: TensorLike,
    k: int,
    dim: int | None = None,
    largest: bool = True,
    algo: TopKAlgo = TopKAlgo.MERGE_SORT,
) -> tuple[Tensor, Tensor]:
    """The values in order and their int32 positions. The first of equals wins."""
    tensor, count = as_tensor(input), as_int(k, "k")
    axis = as_axis(-1 if dim is None else dim, tensor.dim)
    if not 1 <= count <= tensor._shape[axis]:
        raise AscforgeError(
            f"k is {count} for axis {axis} of {tensor._contents.type}; give 1 to {tensor._shape[axis]}"
        )

    def best(x: Value) -> list[Value]:
        return top_k(x, axis, min(count, x.shape[axis]), largest=largest)

    values = apply(lambda x: best(x)[0], tensor, tiled=False)
    return values, apply(lambda x: best(x)[1].cast(DType.I32), tensor, tiled=False)


@method
def argsort(input: TensorLike, dim: int | None = None, descending: bool = False) -> Tensor:
    """Stable, with int32 positions."""
    tensor = as_tensor(input)
    axis = as_axis(-1 if dim is None else dim, tensor.dim)
    return topk(tensor, tensor._shape[axis], axis, descending)[1]
