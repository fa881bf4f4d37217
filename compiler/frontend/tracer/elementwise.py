"""Elementwise ops. Those that need no code of their own are made from the op registry."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ascforge.compiler.frontend.tracer.dtypes import CastMode, PrecisionType, SaturationMode, as_dtype
from ascforge.compiler.frontend.tracer.operation import (
    TensorLike,
    apply,
    apply_aligned,
    as_tensor,
    as_tensors,
    is_tail,
    method,
)
from ascforge.compiler.frontend.tracer.options import ignore
from ascforge.compiler.frontend.tracer.scalar import as_int
from ascforge.compiler.frontend.tracer.state import current
from ascforge.compiler.frontend.tracer.tensor import METHODS, Tensor
from ascforge.ir import ops
from ascforge.ir.dtypes import FLOATS, DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.elementwise import broadcast_shape
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.value import Value

_INTERNAL = ("copy", "select")


def elementwise(name: str, *operands: Any) -> Tensor:
    return apply_aligned(lambda *values: _op(name, *values), *as_tensors(*operands))


def _op(name: str, *values: Value) -> Value:
    """A filled operand stays one number, where it would otherwise be stored and loaded whole."""
    shape = broadcast_shape([value.type for value in values])
    return values[0].builder.op(name, *map(_unfilled, values)).broadcast(shape)


def _unfilled(value: Value) -> Value:
    known = value.constant
    if (
        known is None
        or known.size <= 1
        or any(n > 1 and s for n, s in zip(known.shape, known.strides, strict=True))
    ):
        return value
    return value.builder.const(known.flat[0])


def registered(name: str, op: str | None = None) -> Callable[..., Tensor]:
    """The function for an op of the registry that takes tensors and nothing else."""
    names = _operand_names(ops.lookup(op or name))
    assert names
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    precision = inspect.Parameter("precision_type", kind, default=None)
    signature = inspect.Signature([*(inspect.Parameter(x, kind) for x in names), precision])

    def function(*args: Any, **kwargs: Any) -> Tensor:
        operands = signature.bind(*args, **kwargs).arguments
        precision_type = operands.pop("precision_type", None)
        if not isinstance(precision_type, PrecisionType | None):
            raise AscforgeError(f"there is an operand too many; pass {', '.join(names)}")
        ignore(name, precision_type=precision_type)
        return elementwise(op or name, *operands.values())

    function.__name__ = function.__qualname__ = name
    function.__signature__ = signature  # type: ignore[attr-defined]
    return method(function)


def _operand_names(schema: ops.OpSchema) -> tuple[str, ...] | None:
    """None for an op that has attributes or is not elementwise."""
    if schema.kind not in (ops.Kind.ELEMENTWISE, ops.Kind.COMPOSITE) or schema.name in _INTERNAL:
        return None
    rule = schema.expand or schema.numpy
    if isinstance(rule, np.ufunc):
        count = rule.nin
    else:
        parameters = [p for p in inspect.signature(rule).parameters.values() if p.default is p.empty]
        if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters):
            return None
        count = len(parameters)
    return ("input", "other", "third")[:count]


abs_, neg, sign, invert = map(registered, ("abs", "neg", "sign", "invert"))
ceil, floor, trunc = map(registered, ("ceil", "floor", "trunc"))
exp, log, sqrt, rsqrt, reciprocal = map(registered, ("exp", "log", "sqrt", "rsqrt", "reciprocal"))
erf, tanh, sin, cos, relu, sigmoid = map(registered, ("erf", "tanh", "sin", "cos", "relu", "sigmoid"))
mul, div, maximum, minimum = map(registered, ("mul", "div", "maximum", "minimum"))
isnan, logical_and, logical_or = map(registered, ("isnan", "logical_and", "logical_or"))
eq, ne = registered("eq", "equal"), registered("ne", "not_equal")
lt, le = registered("lt", "less"), registered("le", "less_equal")
gt, ge = registered("gt", "greater"), registered("ge", "greater_equal")


@method
def add(input: TensorLike, other: TensorLike, *, alpha: float = 1) -> Tensor:
    input, other = as_tensors(input, other)
    return elementwise("add", input, other if alpha == 1 else other * alpha)


@method
def sub(input: TensorLike, other: TensorLike, *, alpha: float = 1) -> Tensor:
    input, other = as_tensors(input, other)
    return elementwise("sub", input, other if alpha == 1 else other * alpha)


@method
def pow_(base: TensorLike, other: TensorLike, precision_type: PrecisionType | None = None) -> Tensor:
    ignore("pow", precision_type=precision_type)
    if isinstance(base, Tensor) and base.dtype.is_integer and isinstance(other, int) and other >= 0:
        return apply(lambda x: _integer_power(x, other), base)
    return elementwise("pow", base, other)


def _integer_power(x: Value, exponent: int) -> Value:
    if exponent <= 1:
        return x if exponent else x.full(1, x.shape)
    even = _integer_power(x * x, exponent // 2)
    return even * x if exponent % 2 else even


def _floor_div(x: Value, y: Value) -> Value:
    if x.dtype.is_float:
        return (x.widen() / y.widen()).op("floor").cast(x.dtype)
    quotient = x / y
    rest = x - quotient * y
    return (rest.op("not_equal", 0) & (rest < 0).op("not_equal", y < 0)).select(quotient - 1, quotient)


@method
def floor_div(input: TensorLike, other: TensorLike) -> Tensor:
    return apply_aligned(_floor_div, *as_tensors(input, other))


@method
def remainder(input: TensorLike, other: TensorLike) -> Tensor:
    """With the sign of the divisor, as Python's `%`."""

    def build(x: Value, y: Value) -> Value:
        common_dtype([x.type, y.type], [x.dtype])
        return (x.widen() - _floor_div(x.widen(), y.widen()) * y.widen()).cast(x.dtype)

    return apply_aligned(build, *as_tensors(input, other))


@method
def round_(input: TensorLike, decimals: int = 0) -> Tensor:
    """Ties go to the even neighbour."""
    places = as_int(decimals, "decimals")
    if abs(places) > 38:
        raise AscforgeError(f"10**{places} is outside the range of f32; give decimals from -38 to 38")

    def build(x: Value) -> Value:
        if places == 0 or (x.dtype.is_integer and places > 0):
            return x.op("round")
        wide, scale = x.cast(DType.F32), 10.0 ** abs(places)
        return (
            (wide * scale).op("round") / scale if places > 0 else (wide / scale).op("round") * scale
        ).cast(x.dtype)

    return apply(build, as_tensor(input))


@method
def logical_not(input: TensorLike) -> Tensor:
    return elementwise("equal", input, False)


@method
def clip(input: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    result = as_tensor(input)
    result = result if min is None else elementwise("maximum", result, min)
    return result if max is None else elementwise("minimum", result, max)


@method
def where(condition: TensorLike, input: TensorLike, other: TensorLike) -> Tensor:
    return apply_aligned(
        lambda *values: _op("select", *values), as_tensor(condition), *as_tensors(input, other)
    )


@method
def lrelu(other: TensorLike, negative_slope: TensorLike = 0.01) -> Tensor:
    return elementwise("prelu", other, negative_slope)


@method
def prelu(input: TensorLike, weight: TensorLike) -> Tensor:
    """`x` where `x >= 0` and `w * x` elsewhere, with one weight for each entry of axis 1."""
    x, w = as_tensors(input, weight)
    x_type, w_type = x._contents.type, w._contents.type
    for types in [[x_type], [w_type]] if current().amp else [[x_type, w_type]]:
        common_dtype(types, FLOATS)
    if not 1 <= x.dim <= 4:
        raise AscforgeError(f"input {x_type} has rank {x.dim}; reshape it to rank 1 to 4")
    if not x_type.size and not is_tail(x):
        raise AscforgeError(f"input {x_type} is empty; pass at least one element")
    channels = 1 if x.dim == 1 else x._shape[1]
    if w.dim != 1:
        raise AscforgeError(f"weight {w_type} has rank {w.dim}; pass a rank-1 weight of shape [{channels}]")
    if len(w) != channels:
        needs = f"the rank-1 input {x_type} takes 1" if x.dim == 1 else f"axis 1 of {x_type} has {channels}"
        raise AscforgeError(
            f"weight has {len(w)} elements but {needs}; pass {channels} weight{'s' * (channels > 1)}"
        )
    slopes = apply(lambda slope: slope.reshape(slope.shape + (1,) * (x.dim - 2)), w, tiled=False)
    return elementwise("prelu", x, slopes)


@method
def gelu(input: TensorLike, approximate: bool | str = False) -> Tensor:
    """`approximate`, True or "tanh", takes the tanh form."""
    return apply(lambda x: x.op("gelu", approximate=approximate in (True, "tanh")), as_tensor(input))


@method
def silu(input: TensorLike) -> Tensor:
    return apply(lambda x: (x.widen() * x.widen().op("sigmoid")).cast(x.dtype), as_tensor(input))


def _round_half_away(x: Value) -> Value:
    """Adding 0.5 would round a second time."""
    whole = x.op("trunc")
    return ((x - whole).op("abs") >= 0.5).select(whole + x.op("sign"), whole)


_TO_WHOLE: dict[CastMode, Callable[[Value], Value]] = {
    CastMode.CAST_RINT: lambda x: x.op("round"),
    CastMode.CAST_ROUND: _round_half_away,
    CastMode.CAST_FLOOR: lambda x: x.op("floor"),
    CastMode.CAST_CEIL: lambda x: x.op("ceil"),
}


@method
def cast(
    input: TensorLike,
    dtype: Any,
    mode: CastMode = CastMode.CAST_NONE,
    satmode: SaturationMode = SaturationMode.OFF,
) -> Tensor:
    """By default floats become integers by truncating, and other floats by rounding to nearest-even."""
    to = as_dtype(dtype)
    if not isinstance(mode, CastMode):
        raise AscforgeError(f"mode {mode!r} is not a CastMode; pass one such as CastMode.CAST_RINT")

    def build(x: Value) -> Value:
        inexact = to.is_float and (x.dtype.size >= to.size or not x.dtype.is_float) and x.dtype.size > 1
        if inexact and mode not in (CastMode.CAST_NONE, CastMode.CAST_RINT):
            raise AscforgeError(
                f"{mode.name} from {x.dtype} to {to} is not supported; "
                "use CAST_NONE, which rounds to nearest-even"
            )
        if x.dtype.is_float and to.is_integer and mode in _TO_WHOLE:
            x = _TO_WHOLE[mode](x)
        if x.dtype.is_integer and to.is_integer and satmode is SaturationMode.ON:
            (low, high), (least, most) = to.extremes, x.dtype.extremes
            x = x.op("maximum", max(low, least)).op("minimum", min(high, most))
        return x.cast(to)

    return apply(build, as_tensor(input))


def from_registry() -> dict[str, Callable[..., Tensor]]:
    """A function for each elementwise op that the front end does not spell out."""
    names = [name for name, schema in ops.REGISTRY.items() if name not in METHODS and _operand_names(schema)]
    return {name: registered(name) for name in names}
