"""Ops that make tensors, or rearrange their elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ascforge.compiler.frontend.arrange import whole_range
from ascforge.compiler.frontend.tracer.access import settle
from ascforge.compiler.frontend.tracer.body import RolledBody
from ascforge.compiler.frontend.tracer.dtypes import Element, TileOpFormat, as_array, as_dtype
from ascforge.compiler.frontend.tracer.operation import (
    TensorLike,
    apply,
    as_axes,
    as_axis,
    as_tensor,
    as_tensors,
    constant,
    is_tail,
    method,
    operation,
)
from ascforge.compiler.frontend.tracer.scalar import (
    SymbolicScalar,
    as_float,
    as_ints,
    as_sizes,
    start_stop_step,
    symbolic,
)
from ascforge.compiler.frontend.tracer.state import current, follows_pypto, user_call, user_location
from ascforge.compiler.frontend.tracer.tensor import METHODS, Tensor
from ascforge.ir.dtypes import DType, Shape, TensorType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.limits import check_size
from ascforge.ir.sizes import is_fixed, upper
from ascforge.ir.value import Value


def valid_extents(valid_shape: Sequence[Any], shape: Shape) -> list[SymbolicScalar]:
    if not isinstance(valid_shape, list | tuple) or len(valid_shape) != len(shape):
        raise AscforgeError(
            f"valid_shape {valid_shape} does not suit {format_shape(shape)}; give one entry for each axis"
        )
    return [
        symbolic(x, "an entry of valid_shape").min(n).max(0) for x, n in zip(valid_shape, shape, strict=True)
    ]


def _resized(tensor: Tensor, op: str, shape: Shape, valid: Shape) -> Tensor:
    """Reshapes or broadcasts the valid elements, and gives the result its full shape."""

    def build(x: Value) -> Value:
        return x.op(op, shape=shape if is_tail(tensor) and x.shape == tensor._shape else valid)

    result = apply(build, tensor, tiled=False)
    result._shape = shape
    return result


@operation
def from_torch(
    tensor: Any,
    name: str = "",
    dynamic_axis: Any = None,
    tensor_format: TileOpFormat | None = None,
    dtype: Any = None,
) -> Tensor:
    """A copy of a CPU tensor's values. A jit function that writes to it writes to `tensor` as well."""
    result = Tensor(as_array(tensor), dtype, name, tensor_format)
    result._source = tensor
    return result


@operation
def full(
    size: Sequence[int], fill_value: Any, dtype: Any, *, valid_shape: Sequence[Any] | None = None
) -> Tensor:
    number = fill_value.value if isinstance(fill_value, Element) else fill_value
    to = as_dtype(dtype)
    if isinstance(number, Tensor):
        return expand_clone(apply(lambda x: x.cast(to), number, tiled=False), size, valid_shape=valid_shape)
    whole = isinstance(number, float) and not to.is_float and number.is_integer()
    return expand_clone(constant(int(number) if whole else number, to), size, valid_shape=valid_shape)


@operation
def zeros(*size: Any, dtype: Any = None) -> Tensor:
    return full(size[0] if len(size) == 1 else size, 0, dtype or DType.F32)


@operation
def ones(*size: Any, dtype: Any = None) -> Tensor:
    return full(size[0] if len(size) == 1 else size, 1, dtype or DType.F32)


@operation
def arange(*bounds: float) -> Tensor:
    """`arange(end)` or `arange(start, end[, step])`: f32 if a bound is a float, otherwise int32."""
    bounds = start_stop_step(bounds)
    dtype = DType.F32 if any(isinstance(bound, float | np.floating) for bound in bounds) else DType.I32
    if dtype is DType.I32 and not is_fixed(ends := as_sizes(bounds, "the bounds")):
        first, stop, stride = ends
        with user_call("arange") as origin, (builder := current().builder).at(origin):
            return Tensor._of(whole_range(builder, first, stop, int(stride), dtype).node)
    start, end, step = (as_float(bound, "a bound") for bound in bounds)
    check_size(TensorType(dtype, (max(math.ceil((end - start) / step), 0),)), "the range")
    return Tensor(np.arange(start, end, step), dtype)


@method
def clone(input: TensorLike) -> Tensor:
    return apply(lambda x: x, as_tensor(input), tiled=False)


@method
def reshape(
    input: TensorLike,
    shape: Sequence[int],
    *,
    valid_shape: Sequence[Any] | None = None,
    inplace: bool = False,
) -> Tensor:
    """One entry may be -1. With `inplace`, what is written to the result is written to the input too."""
    tensor, wanted = as_tensor(input), as_sizes(shape, "shape")
    if wanted.count(-1) > 1 or any(n < -1 for n in wanted):
        raise AscforgeError(f"{list(wanted)} is not a shape; one entry may be -1, and no other negative")
    known = math.prod(extent for extent in wanted if extent != -1)
    full = tuple(math.prod(tensor._shape) // (known or 1) if extent == -1 else extent for extent in wanted)
    if not is_tail(tensor):
        result = _resized(tensor, "reshape", full, full)
        if valid_shape is not None:
            result = result.view(full, [0] * len(full), valid_shape=valid_shape)
        elif inplace:
            result._scope, result._aliases = tensor._scope, tensor._aliases
            tensor._aliases.append(result)
        return result
    valid = _tail_shape(tensor, full) if valid_shape is None else valid_extents(valid_shape, full)
    extents = None if valid is None else settle(current().builder, tensor, [symbolic(x) for x in valid])
    if extents is None or math.prod(extents) != tensor._contents.type.size:
        return reshape(_padded(tensor, full), full, valid_shape=valid_shape)
    return _resized(tensor, "reshape", full, extents)


def _padded(tensor: Tensor, shape: Shape) -> Tensor:
    """PyPTO reshapes the whole buffer, so the padding of its last short axis ends up among the elements."""
    type = tensor._contents.type
    axis = max(axis for axis, extent in enumerate(type.shape) if extent < tensor._shape[axis])
    problem = (
        f"only {type} of this {format_shape(tensor._shape)} block is valid, "
        f"which is no block of {format_shape(shape)}"
    )
    if not follows_pypto():
        raise AscforgeError(f"{problem}; keep axis {axis} apart from those before it")
    if isinstance(tensor._scope, RolledBody):
        tensor._scope.forbid_tail("it reshapes the padding of a block")
    current().note(f"{user_location()}: {problem}, so axis {axis} is padded with zeros")
    widths = [(0, tensor._shape[axis] - n if own == axis else 0) for own, n in enumerate(type.shape)]
    result = apply(lambda x: x.pad(widths), tensor, tiled=False)
    result._shape = tensor._shape
    return result


def _tail_shape(tensor: Tensor, shape: Shape) -> list[int] | None:
    """Each short axis shortens the axis of the result that starts where it does, if there is one."""
    old, valid = tensor._shape, list(shape)
    for axis, extent in enumerate(tensor._contents.type.shape):
        if extent != old[axis]:
            before = math.prod(old[:axis])
            places = [i for i, n in enumerate(shape) if upper(n) > 1 and math.prod(shape[:i]) == before]
            if not places or valid[places[0]] * extent % old[axis]:
                return None
            valid[places[0]] = valid[places[0]] * extent // old[axis]
    return valid


@method
def expand_clone(
    input: TensorLike, shape: Sequence[int], *, valid_shape: Sequence[Any] | None = None
) -> Tensor:
    """Repeats the axes of length 1, as broadcasting would."""
    tensor, full = as_tensor(input), as_sizes(shape, "shape")
    valid = list(full)
    for axis in range(-min(tensor.dim, len(full)), 0):
        if tensor._shape[axis] == full[axis]:
            valid[axis] = tensor._contents.type.shape[axis]
    result = _resized(tensor, "broadcast", full, tuple(valid))
    return result if valid_shape is None else result.view(full, [0] * len(full), valid_shape=valid_shape)


@method
def unsqueeze(input: TensorLike, dim: int) -> Tensor:
    tensor = as_tensor(input)
    axis = as_axis(dim, tensor.dim + 1)
    return apply(lambda x: x.reshape((*x.shape[:axis], 1, *x.shape[axis:])), tensor, tiled=False)


@method
def squeeze(input: TensorLike, dim: Any = None) -> Tensor:
    """Drops those of the axes `dim` that have length 1."""
    tensor = as_tensor(input)
    axes = [axis for axis in as_axes(dim, tensor.dim) if symbolic(tensor._shape[axis]) == 1]
    return reshape(tensor, [extent for axis, extent in enumerate(tensor._shape) if axis not in axes])


@method
def permute(input: TensorLike, dims: Sequence[int]) -> Tensor:
    tensor = as_tensor(input)
    return apply(lambda x: x.transpose(as_axes(dims, tensor.dim)), tensor, tiled=False)


@method
def transpose(input: TensorLike, dim0: int, dim1: int) -> Tensor:
    tensor = as_tensor(input)
    a, b = as_axis(dim0, tensor.dim), as_axis(dim1, tensor.dim)
    return permute(tensor, [{a: b, b: a}.get(axis, axis) for axis in range(tensor.dim)])


@operation
def concat(tensors: Sequence[TensorLike], dim: int = 0) -> Tensor:
    if not isinstance(tensors, list | tuple) or not tensors:
        raise AscforgeError("there is nothing to join; pass a list of at least one tensor")
    parts = as_tensors(*tensors)
    axis = as_axis(dim, parts[0].dim)
    return apply(lambda first, *rest: first.op("concat", *rest, axis=axis), *parts, tiled=False)


METHODS["concat"] = lambda first, tensors, dim=0: concat([first, *tensors], dim)


@method
def pad(input: TensorLike, pad: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    """`pad` gives the widths before and after the last axis, then those of the axis before it, and so on."""
    tensor, flat = as_tensor(input), as_ints(pad, "pad")
    if mode != "constant":
        raise AscforgeError(f'mode {mode!r} is not supported; use "constant"')
    if len(flat) % 2 or len(flat) > 2 * tensor.dim:
        raise AscforgeError(
            f"{list(flat)} does not suit {tensor.dim} axes; give two widths for each padded axis"
        )
    constant(value, tensor.dtype)  # refuses a value that the type cannot hold
    pairs = list(zip(flat[::2], flat[1::2], strict=True))
    widths = [(0, 0)] * (tensor.dim - len(pairs)) + pairs[::-1]
    return apply(lambda x: x.pad(widths, value), tensor, tiled=False)


@method
def index_select(input: TensorLike, dim: int, index: TensorLike) -> Tensor:
    """Replaces axis `dim` by the axes of `index`, as `numpy.take` does."""
    tensor = as_tensor(input)
    axis = as_axis(dim, tensor.dim)
    if isinstance(index, list | tuple):
        known = as_array(index)
        return apply(lambda x: x.op("gather", x.builder.const(known), axis=axis), tensor, tiled=False)
    return apply(lambda x, at: x.op("gather", at, axis=axis), tensor, as_tensor(index), tiled=False)


@method
def gather(input: TensorLike, dim: int, index: TensorLike) -> Tensor:
    """One element along `dim` for each entry of `index`, as `torch.gather` does."""
    tensor = as_tensor(input)
    axis = as_axis(dim, tensor.dim)

    def build(x: Value, at: Value) -> Value:
        others = [i for i in range(x.rank) if i != axis]
        if (
            at.rank != x.rank
            or any(at.shape[i] > x.shape[i] for i in others)
            or at.dtype not in (DType.I32, DType.I64)
        ):
            raise AscforgeError(
                f"index {at.type} does not suit {x.type}; "
                f"pass int32 or int64 of that rank, longer only on axis {axis}"
            )
        return x.op("gather_elements", at, axis=axis)

    return apply(build, tensor, as_tensor(index), tiled=False)
