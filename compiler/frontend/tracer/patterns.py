"""Ops that pick or place elements by a fixed pattern: triangles, lanes, padding and bytes."""

from typing import Any

from ascforge.compiler.frontend import bits
from ascforge.compiler.frontend.arrange import align, concat, positions, stack
from ascforge.compiler.frontend.tracer.blocks import move
from ascforge.compiler.frontend.tracer.body import RolledBody
from ascforge.compiler.frontend.tracer.dtypes import as_dtype
from ascforge.compiler.frontend.tracer.operation import (
    TensorLike,
    apply,
    as_axis,
    as_tensor,
    as_tensors,
    method,
)
from ascforge.compiler.frontend.tracer.scalar import as_int
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.compiler.frontend.tracer.views import full, pad
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value

_LANES = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}
"""For each of `gathermask`'s patterns, which element it takes out of how many."""


def _triangle(input: TensorLike, diagonal: Any, comparison: str) -> Tensor:
    tensor, offset = as_tensor(input), as_int(diagonal, "diagonal")
    as_axis(-2, tensor.dim)

    def build(x: Value) -> Value:
        rows, columns = (positions(x, extent, DType.F32) for extent in x.shape[-2:])
        return columns.op(comparison, align(rows, 0, 2) + offset).select(x, 0)

    return apply(build, tensor)


@method
def triu(input: TensorLike, diagonal: int = 0) -> Tensor:
    return _triangle(input, diagonal, "greater_equal")


@method
def tril(input: TensorLike, diagonal: int = 0) -> Tensor:
    return _triangle(input, diagonal, "less_equal")


@method
def triu_(input: Tensor, diagonal: int = 0) -> Tensor:
    move(input, triu(input, diagonal))
    return input


@method
def tril_(input: Tensor, diagonal: int = 0) -> Tensor:
    move(input, tril(input, diagonal))
    return input


@method
def fill_(input: Tensor, other: Any) -> Tensor:
    move(input, full(input._shape, other, input.dtype))
    return input


@method
def one_hot(input: TensorLike, num_classes: int) -> Tensor:
    """int64, along a new last axis."""
    tensor, count = as_tensor(input), as_int(num_classes, "num_classes")
    if count < 1 or not tensor.dtype.is_integer:
        raise AscforgeError(f"{tensor.dtype} and {count} classes do not suit; pass integers, and 1 or more")

    def build(x: Value) -> Value:
        classes = positions(x, count)
        return align(x.cast(classes.dtype), 0, x.rank + 1).op("equal", classes).cast(DType.I64)

    return apply(build, tensor, tiled=False)


@method
def fillpad(input: TensorLike, mode: str = "constant", value: float | str = 0) -> Tensor:
    """Makes a whole block of a tail, with `value` where it was not valid."""
    tensor = as_tensor(input)
    number: Any = float(value) if value in ("inf", "-inf") else value  # as PyPTO's example spells them
    if isinstance(tensor._scope, RolledBody):
        tensor._scope.forbid_tail("it fills the padding of a block")
    valid = tensor._contents.type.shape
    widths = [
        n for whole, own in zip(tensor._shape[::-1], valid[::-1], strict=True) for n in (0, whole - own)
    ]
    result = pad(tensor, widths, mode, number)
    result._shape = tensor._shape
    return result


def _lane(input: Tensor, first: int, step: int) -> Tensor:
    axis = as_axis(-1, input.dim)
    if input._shape[axis] % step:
        raise AscforgeError(f"the last axis has {input._shape[axis]} elements; give it a multiple of {step}")
    return apply(
        lambda x: x.slice(axis, first, len(range(first, x.shape[axis], step)), step), input, tiled=False
    )


@method
def gathermask(input: TensorLike, pattern_mode: int) -> Tensor:
    """Of the last axis, patterns 1 and 2 take one in two, 3 to 6 one in four, and 7 all."""
    if pattern_mode not in _LANES:
        raise AscforgeError(f"pattern_mode is {pattern_mode!r}; give 1 to 7")
    return _lane(as_tensor(input), *_LANES[pattern_mode])


@method
def interleave(input: TensorLike, other: TensorLike) -> tuple[Tensor, Tensor]:
    """The two halves of the last axes' elements taken in turn."""
    operands = as_tensors(input, other)
    axis = as_axis(-1, operands[0].dim)

    def half(number: int) -> Tensor:
        def build(a: Value, b: Value) -> Value:
            both = stack([a, b], a.rank).reshape((*a.shape[:axis], -1))
            return both.slice(axis, number * a.shape[axis], a.shape[axis])

        return apply(build, *operands, tiled=False)

    return half(0), half(1)


@method
def deinterleave(input: TensorLike, other: TensorLike | None = None) -> tuple[Tensor, Tensor]:
    """The even and the odd elements of the last axis, on which `other` follows `input`."""
    both = as_tensor(input)
    if other is not None:
        both = apply(lambda *parts: concat(parts, as_axis(-1, both.dim)), both, as_tensor(other), tiled=False)
    return _lane(both, 0, 2), _lane(both, 1, 2)


@method
def pack(input: TensorLike) -> Tensor:
    """The bytes, as a flat uint8 tensor."""
    return apply(lambda x: bits.bitcast(x.reshape([-1]), DType.U8), as_tensor(input), tiled=False)


@method
def unpack(input: TensorLike, dtype: Any) -> Tensor:
    """Undoes `pack`."""
    return apply(lambda x: bits.bitcast(x.reshape([-1]), as_dtype(dtype)), as_tensor(input), tiled=False)
