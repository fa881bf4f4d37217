"""What every op of the front end shares: its place in the user's code, its tile, tail blocks and autocast."""

import builtins
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce, wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from ascforge.compiler.frontend.tracer.access import read
from ascforge.compiler.frontend.tracer.dtypes import ArgumentError, Element, TileOpFormat, as_array, as_dtype
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar, as_int, as_ints
from ascforge.compiler.frontend.tracer.state import current, user_call, user_location
from ascforge.compiler.frontend.tracer.tensor import METHODS, Tensor
from ascforge.compiler.passes.autocast import apply_amp
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import Array, DType, Shape, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.sizes import Size, smaller, upper
from ascforge.ir.value import Operand, Value

_P = ParamSpec("_P")
_R = TypeVar("_R")

TensorLike: TypeAlias = Tensor | Array | Element | SymbolicScalar | float

# PyPTO's releases and pages differ in what they call the first two parameters.
_FIRST_NAMES = ("input", "input_tensor", "input_conv", "input1", "first", "self", "a", "x")
_SECOND_NAMES = ("input2", "second", "other", "padding", "perm")


def _public_name(function: Callable[..., Any]) -> str:
    """A last underscore marks an op as in place, unless it only keeps a builtin from being shadowed."""
    bare = function.__name__.rstrip("_")
    return bare if hasattr(builtins, bare) else function.__name__


def operation(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes a function one op of the user's model, whatever it is composed of."""
    name = _public_name(function)
    signature = inspect.signature(function)
    own = list(signature.parameters)

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for proper, aliases in zip(own, (_FIRST_NAMES, _SECOND_NAMES), strict=False):
            for alias in kwargs.keys() & {*aliases} - {*own}:
                kwargs[proper] = kwargs.pop(alias)
        with user_call(name):
            _check_arguments(name, signature, args, kwargs)
            return function(*args, **kwargs)

    return call


def _check_arguments(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        bare = inspect.Signature([x.replace(annotation=x.empty) for x in signature.parameters.values()])
        raise ArgumentError(f"{error}; call it as {name}{bare}") from None


def method(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """An operation that is also a method of Tensor."""
    METHODS[_public_name(function)] = call = operation(function)
    return call


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_ | SymbolicScalar)


def as_tensor(value: Any, like: DType | None = None) -> Tensor:
    """A Python number takes the type `like`, and so does a float64 array if that is a float type."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Element):
        return constant(value.value, as_dtype(value.dtype))
    if is_number(value):
        return constant(value, like)
    array = as_array(value)
    return Tensor(array, like if like and like.is_float and array.dtype == np.float64 else None)


def as_tensors(*operands: Any) -> list[Tensor]:
    typed = [as_tensor(x) for x in operands if isinstance(x, Tensor | Element)]
    typed = typed or [as_tensor(x) for x in operands if not is_number(x)]
    floats = any(isinstance(x, float) for x in operands)
    like = typed[0].dtype if typed else DType.F32 if floats else None
    if current().amp and like and like.is_float:
        like = DType.F32  # the op's policy rounds a number, unless that would lose it
    return [as_tensor(operand, like) for operand in operands]


def constant(number: Any, dtype: DType | None) -> Tensor:
    if not is_number(number):
        raise AscforgeError(f"{number!r} is not a number; give a Python number or an Element")
    number = number._size() if isinstance(number, SymbolicScalar) else number
    number = number.item() if isinstance(number, np.generic) else number
    dtype = dtype or {bool: DType.BOOL, int: DType.I32, Size: DType.I32}.get(type(number), DType.F32)
    low, high = dtype.extremes
    if not dtype.is_float and (isinstance(number, float) or not low <= number <= high):
        raise AscforgeError(
            f"{number!r} is not a value of {dtype}; give an integer from {low} to {high}, or cast the tensor"
        )
    with user_call("constant") as origin, (builder := current().builder).at(origin):
        return Tensor._of(builder.const(number, dtype).node)


def as_axis(dim: Any, rank: int) -> int:
    axis = as_int(dim, "dim")
    if not -rank <= axis < rank:
        way_out = f"use {-rank} to {rank - 1}" if rank else "unsqueeze the tensor first"
        raise AscforgeError(f"dim {axis} is out of range for {rank} axes; {way_out}")
    return axis % rank


def as_axes(dims: Any, rank: int) -> Shape:
    """None means every axis."""
    return tuple(range(rank)) if dims is None else tuple(as_axis(dim, rank) for dim in as_ints(dims, "dim"))


def is_tail(tensor: Tensor) -> bool:
    return tensor._shape != tensor._contents.type.shape


def apply(build: Callable[..., Value], *operands: Tensor, tiled: bool = True, dropped: Shape = ()) -> Tensor:
    """Records `build` on the operands' valid elements. A reduction names the axes that it has `dropped`."""
    trace = current()
    builder = trace.builder
    with user_call("op") as origin:
        for operand in operands:
            if operand.format is TileOpFormat.TILEOP_NZ and tiled:
                raise AscforgeError(
                    f"{operand._contents.type} has the NZ format, which is not supported here; "
                    "use TILEOP_ND, or pass it to matmul"
                )
        tiled = tiled and bool(trace.vec_tile)
        with builder.at(origin):
            values = [read(builder, operand) for operand in operands]
        shape = None
        if tiled or any(map(is_tail, operands)):
            shape = _full_shape(build, operands)
            if tiled:
                origin = replace(origin, tile=_tile_for(trace.vec_tile, shape, dropped))
        with builder.at(origin):
            return Tensor._of(_record(build, builder, values, trace.amp).node, shape)


def _full_shape(build: Callable[..., Value], operands: Sequence[Tensor]) -> Shape:
    """The shape of the result if no operand were a tail block."""
    scratch = Builder()
    values = [scratch.input(str(i), TensorType(x.dtype, x._shape)) for i, x in enumerate(operands)]
    return _record(build, scratch, values, current().amp).shape


def _tile_for(setting: Shape, shape: Shape, dropped: Shape) -> Shape:
    """The last entries go to the last axes, as in broadcasting."""
    rank = len(shape) + len(dropped)
    if len(setting) < rank:
        raise AscforgeError(
            f"the tile {list(setting)} has {len(setting)} entries but this op works on {rank} "
            "axes; call set_vec_tile_shapes with one entry for each axis"
        )
    used = setting[len(setting) - rank :]
    if 0 < rank < len(setting):
        current().note(
            f"{user_location()}: the tile {list(setting)} has more entries than this op has axes, "
            f"so {list(used)} is used"
        )
    entries = [entry for axis, entry in enumerate(used) if axis not in dropped]
    return tuple(max(min(entry, upper(extent)), 1) for entry, extent in zip(entries, shape, strict=True))


def _record(build: Callable[..., Value], builder: Builder, values: list[Value], amp: DType | None) -> Value:
    if amp is None:
        return build(*values)
    caster = _Autocast(builder, amp)
    return build(*(Value(caster, value.node) for value in values))


class _Autocast(Builder):
    """Passes each op on to another builder, with the casts that its AMP policy asks for."""

    def __init__(self, inner: Builder, dtype: DType) -> None:
        super().__init__()
        self._inner, self._dtype = inner, dtype

    def op(self, name: str, /, *operands: Operand, **attrs: Any) -> Value:
        values = [Value(self._inner, x.node) if isinstance(x, Value) else x for x in operands]
        return Value(self, apply_amp(self._inner, name, values, attrs, self._dtype).node)


def apply_aligned(build: Callable[..., Value], *operands: Tensor, tiled: bool = True) -> Tensor:
    """For broadcasting ops: where one operand is a tail block, the others are cut to its valid extent."""
    rank = max(operand.dim for operand in operands)

    def cropped(*values: Value) -> Value:
        aligned = list(values)
        for axis in range(-rank, 0):
            full = [i for i, x in enumerate(operands) if x.dim >= -axis and x._shape[axis] != 1]
            extent = reduce(smaller, [values[i].shape[axis] for i in full] or [0])
            if len({operands[i]._shape[axis] for i in full}) == 1:
                for i in full:
                    aligned[i] = aligned[i].slice(aligned[i].rank + axis, 0, extent)
        return build(*aligned)

    return apply(cropped if any(map(is_tail, operands)) else build, *operands, tiled=tiled)
