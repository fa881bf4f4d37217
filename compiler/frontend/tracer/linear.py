"""Matmul, convolution and pooling. Images are [N, C, ...], with any number of spatial axes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ascforge.compiler.frontend.tracer.dtypes import ReLuType, as_dtype
from ascforge.compiler.frontend.tracer.operation import (
    TensorLike,
    apply,
    as_tensor,
    as_tensors,
    is_tail,
    method,
)
from ascforge.compiler.frontend.tracer.options import ignore
from ascforge.compiler.frontend.tracer.scalar import as_int, as_ints
from ascforge.compiler.frontend.tracer.state import current
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import Widths
from ascforge.ir.value import Value


@method
def matmul(
    input: TensorLike,
    mat2: TensorLike,
    out_dtype: Any = None,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: Mapping[str, Any] | None = None,
) -> Tensor:
    """Floats accumulate in f32 and int8 in int32. `extend_params` may give `bias_tensor` and `relu_type`."""
    extras = dict(extend_params or {})
    bias, relu = extras.pop("bias_tensor", None), extras.pop("relu_type", None)
    if extras:
        raise AscforgeError(
            f"extend_params {', '.join(extras)} is not supported; apply it as an op of its own"
        )
    ignore("matmul", c_matrix_nz=c_matrix_nz)
    left, right = as_tensors(input, mat2)
    vectors = [axis for axis, x in ((-2, left), (-1, right)) if x.dim == 1]
    left = left.unsqueeze(0) if left.dim == 1 else left.transpose(-2, -1) if a_trans else left
    right = right.unsqueeze(1) if right.dim == 1 else right.transpose(-2, -1) if b_trans else right
    wide = DType.F32 if left.dtype.is_float else DType.I32 if left.dtype.size == 1 else left.dtype
    result = as_dtype(out_dtype) if out_dtype else None if left.dtype.is_float else wide
    if result and result.is_float != left.dtype.is_float:
        raise AscforgeError(f"{left.dtype} operands cannot give {result}; ask for {wide} and cast that")
    summed = wide if bias is not None else result

    def build(a: Value, b: Value) -> Value:
        if (is_tail(left) or is_tail(right)) and left._shape[-1] == right._shape[-2]:
            depth = min(a.shape[-1], b.shape[-2])
            a, b = a.slice(a.rank - 1, 0, depth), b.slice(b.rank - 2, 0, depth)
        plain = summed is None or (summed is a.dtype and not current().amp)
        return a.op("matmul", b) if plain else a.op("matmul", b, dtype=summed)

    product = apply(build, left, right, tiled=False)
    if bias is not None:
        product = (product + as_tensor(bias).cast(wide)).cast(result or left.dtype)
    product = product.relu() if relu is ReLuType.RELU else product
    return product.squeeze(vectors) if vectors else product


def _per_axis(given: Any, count: int, what: str) -> Shape:
    values = as_ints(given, what)
    if len(values) not in (1, count):
        raise AscforgeError(
            f"{what} {list(values)} do not suit {count} spatial axes; give one number, or one for each"
        )
    return values * count if len(values) == 1 else values


def _geometry(x: Tensor, strides: Any, paddings: Any, dilations: Any) -> dict[str, Any]:
    count = x.dim - 2
    if count < 1:
        raise AscforgeError(f"{x._contents.type} has no spatial axis; pass [N, C, ...]")
    flat = as_ints(paddings, "paddings")
    if len(flat) != 2 * count:
        flat = tuple(width for width in _per_axis(flat, count, "paddings") for _ in range(2))
    pads: Widths = tuple(zip(flat[::2], flat[1::2], strict=True))
    return {
        "strides": _per_axis(strides, count, "strides"),
        "dilations": _per_axis(dilations, count, "dilations"),
        "pads": pads,
    }


def _convolve(op: str, x: Tensor, w: Tensor, bias: TensorLike | None, attrs: dict[str, Any]) -> Tensor:
    def build(image: Value, weight: Value, *offsets: Value) -> Value:
        result = image.op(op, weight, **attrs)
        for offset in offsets:
            if offset.shape != result.shape[1:2]:
                raise AscforgeError(
                    f"bias {offset.type} does not suit {result.type}; pass one entry for each channel"
                )
            result = result + offset.reshape(offset.shape + (1,) * (x.dim - 2))
        return result

    return apply(build, x, w, *([] if bias is None else [as_tensor(bias, x.dtype)]), tiled=False)


@method
def conv(
    input: TensorLike,
    weight: TensorLike,
    out_dtype: Any = None,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    *,
    groups: int = 1,
    bias: TensorLike | None = None,
) -> Tensor:
    """`weight` is [O, C / groups, ...]. `paddings` is one number, one for each axis, or two for each."""
    x, w = as_tensors(input, weight)
    attrs = {**_geometry(x, strides, paddings, dilations), "groups": as_int(groups, "groups")}
    result = _convolve("conv", x, w, bias, attrs)
    return result.cast(out_dtype) if out_dtype else result


@method
def conv_transpose(
    input: TensorLike,
    weight: TensorLike,
    *,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    groups: int = 1,
    bias: TensorLike | None = None,
) -> Tensor:
    """`weight` is [C, O / groups, ...], and `paddings` crop the full result."""
    x, w = as_tensors(input, weight)
    attrs = {**_geometry(x, strides, paddings, dilations), "groups": as_int(groups, "groups")}
    return _convolve("conv_transpose", x, w, bias, attrs)


def _window(x: Tensor, size: Any, strides: Any, paddings: Any, dilations: Any) -> dict[str, Any]:
    geometry = _geometry(x, size if strides is None else strides, paddings, dilations)
    return {"sizes": _per_axis(size, x.dim - 2, "sizes"), **geometry}


@method
def max_pool(
    input: TensorLike, size: Any, strides: Any = None, paddings: Any = 0, dilations: Any = 1
) -> Tensor:
    """The strides are the window's size by default."""
    tensor = as_tensor(input)
    attrs = _window(tensor, size, strides, paddings, dilations)
    return apply(lambda x: x.op("max_pool", **attrs), tensor, tiled=False)


@method
def avg_pool(
    input: TensorLike, size: Any, strides: Any = None, paddings: Any = 0, *, count_include_pad: bool = True
) -> Tensor:
    """The strides are the window's size by default."""
    tensor = as_tensor(input)
    attrs = _window(tensor, size, strides, paddings, 1)

    def build(x: Value) -> Value:
        counts = x.builder.const(math.prod(attrs["sizes"]), DType.F32)
        if not count_include_pad:
            counts = x.builder.const(np.ones((1, 1, *x.shape[2:])), DType.F32).op("sum_pool", **attrs)
        return x.op("mean_pool", counts, **attrs)

    return apply(build, tensor, tiled=False)
