"""Reductions, norms and rankings. `dim` is one axis or several, and None means all."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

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
from ascforge.compiler.frontend.tracer.scalar import as_int
from ascforge.compiler.frontend.tracer.state import current
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value

MAX_TOP_K = 256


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
def var(input: TensorLike, dim: Any = None, *, correction: float = 1, keepdim: bool = False) -> Tensor:
    def build(x: Value, axes: Shape) -> Value:
        centred = x.widen() - x.widen().reduce("mean", axes)
        count = max(math.prod(x.shape[axis] for axis in axes) - correction, 0)
        return ((centred * centred).reduce("sum", axes) / count).cast(x.dtype)

    return _reduce(build, input, dim, keepdim)


def _along(op: str, input: TensorLike, dim: Any, **attrs: Any) -> Tensor:
    tensor = as_tensor(input)
    axes = tuple(sorted(as_axes(dim, tensor.dim)))
    return apply(lambda x: x.op(op, axes=axes, **attrs), tensor)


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
        result = x.widen().op(op, axes=axes, epsilon=float(epsilon))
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


def positions(like: Value, axis: int) -> Value:
    """0, 1, 2... along one axis, ready to broadcast."""
    shape = (-1,) + (1,) * (like.rank - 1 - axis)
    return like.builder.const(np.arange(like.shape[axis]).reshape(shape), DType.I32)


def _first(x: Value, best: Value, axis: int, free: Value | None = None) -> Value:
    """The first position that holds `best` and is still `free`."""
    hit = x.op("equal", best)
    hit = hit | (x.op("isnan") & best.op("isnan")) if x.dtype.is_float else hit
    return (hit & free if free else hit).select(positions(x, axis), x.shape[axis]).reduce("min", [axis])


@method
def argmax(input: TensorLike, dim: int = -1, keepdim: bool = False) -> Tensor:
    return _reduce(
        lambda x, axes: _first(x, x.reduce("max", axes), axes[0]), input, as_int(dim, "dim"), keepdim
    )


@method
def argmin(input: TensorLike, dim: int = -1, keepdim: bool = False) -> Tensor:
    return _reduce(
        lambda x, axes: _first(x, x.reduce("min", axes), axes[0]), input, as_int(dim, "dim"), keepdim
    )


@method
def topk(
    input: TensorLike,
    k: int,
    dim: int | None = None,
    largest: bool = True,
    algo: TopKAlgo = TopKAlgo.MERGE_SORT,
) -> tuple[Tensor, Tensor]:
    """The values in order and their int32 positions, by `k` rounds of argmax. The first of equals wins."""
    tensor, count = as_tensor(input), as_int(k, "k")
    axis = as_axis(-1 if dim is None else dim, tensor.dim)
    limit = min(tensor._contents.type.shape[axis], MAX_TOP_K)
    if not 1 <= count <= limit:
        raise AscforgeError(f"k is {count} for axis {axis} of {tensor._contents.type}; give 1 to {limit}")

    def rank(x: Value, part: int) -> Value:
        rounds: list[tuple[Value, Value]] = []
        free: Value | None = None
        for _ in range(count):
            rest = free.select(x, x.dtype.extremes[not largest]) if free else x
            best = rest.reduce("max" if largest else "min", [axis])
            rounds.append((best, _first(x, best, axis, free)))
            others = positions(x, axis).op("not_equal", rounds[-1][1])
            free = free & others if free else others
        return x.builder.op("concat", *(found[part] for found in rounds), axis=axis)

    return apply(lambda x: rank(x, 0), tensor), apply(lambda x: rank(x, 1), tensor)
