"""Elementwise ops and casts. Those that need no code of their own are made from the op registry."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ascforge.compiler.frontend.compositions import integer_power
from ascforge.compiler.frontend.tracer.dtypes import (
    CastMode,
    PrecisionType,
    SaturationMode,
    TileOpFormat,
    as_dtype,
)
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
from ascforge.compiler.frontend.tracer.state import current, follows_pypto
from ascforge.compiler.frontend.tracer.tensor import METHODS, Tensor
from ascforge.ir import ops
from ascforge.ir.dtypes import FLOATS, DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.elementwise import broadcast_shape
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.value import Value

_CHAINED = ("add", "sub", "mul")
_INTERNAL = (
    *("copy", "euclid", "round_away", "round_decimals", "select"),
    *("equal", "not_equal", "less", "less_equal", "greater_equal"),
)
"""Ops that users reach under another name, or not at all."""
_TO_WHOLE = {
    CastMode.CAST_RINT: "round",
    CastMode.CAST_ROUND: "round_away",
    CastMode.CAST_FLOOR: "floor",
    CastMode.CAST_CEIL: "ceil",
}


def elementwise(name: str, *operands: Any) -> Tensor:
    return apply_aligned(lambda *values: _op(name, *values), *as_tensors(*operands))


def _op(name: str, *values: Value) -> Value:
    """A filled operand stays one number, where it would otherwise be stored and loaded whole."""
    shape = broadcast_shape([value.type for value in values])
    operands = [_unfilled(value) for value in values]
    if (
        _is_widened(name, operands)
        and any(map(_is_chained, operands))
        and not current().amp
        and follows_pypto()
    ):
        dtype = common_dtype([x.type for x in operands], FLOATS)
        return values[0].builder.op(name, *map(_unrounded, operands)).cast(dtype).broadcast(shape)
    return values[0].builder.op(name, *operands).broadcast(shape)


def _is_widened(name: str, operands: Sequence[Value]) -> bool:
    """PyPTO does these in f32, and does not round from one to the next. With a number they are other ops."""
    return name in _CHAINED and all(x.rank or not x.is_constant for x in operands)


def _is_chained(x: Value) -> bool:
    narrowed = x.node.op == "cast" and x.node.origin.op in _CHAINED
    return x.dtype in (DType.F16, DType.BF16) and (narrowed or _is_widened(x.node.op, x.operands))


def _unrounded(x: Value) -> Value:
    if not _is_chained(x):
        return x.widen()
    first, *rest = (operand.widen() for operand in x.operands)
    return first.op(x.node.op, *rest) if rest else first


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
    if schema.kind not in (ops.Kind.ELEMENTWISE, ops.Kind.COMPOSITE):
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
expm1, log2, log10, log1p = map(registered, ("expm1", "log2", "log10", "log1p"))
erfc, tan, softplus, mish = map(registered, ("erfc", "tan", "softplus", "mish"))
sinh, cosh, asinh, acosh, atanh = map(registered, ("sinh", "cosh", "asinh", "acosh", "atanh"))
fmod, remainder, floor_div = map(registered, ("fmod", "remainder", "floor_div"))
isfinite, greater = map(registered, ("isfinite", "greater"))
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
def exp2(input: TensorLike, precision_type: PrecisionType | None = None) -> Tensor:
    """Integers give f32."""
    ignore("exp2", precision_type=precision_type)
    x = as_tensor(input)
    return elementwise("exp2", x.cast(DType.F32) if x.dtype.is_integer else x)


@method
def pow_(base: TensorLike, other: TensorLike, precision_type: PrecisionType | None = None) -> Tensor:
    ignore("pow", precision_type=precision_type)
    x, y = as_tensors(base, other)
    if x.dtype.is_integer and y.dtype.is_integer:
        return apply_aligned(integer_power, x, y)
    return elementwise("pow", x, y)


@method
def round_(input: TensorLike, decimals: int = 0) -> Tensor:
    """Ties go to the even neighbour."""
    tensor, places = as_tensor(input), as_int(decimals, "decimals")
    if abs(places) > 38:
        raise AscforgeError(f"10**{places} is outside the range of f32; give decimals from -38 to 38")
    if places == 0 or (tensor.dtype.is_integer and places > 0):
        return elementwise("round", tensor)
    return apply(lambda x: x.op("round_decimals", decimals=places), tensor)


@method
def logical_not(input: TensorLike) -> Tensor:
    return elementwise("equal", input, False)


@method
def clip(input: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    tensor = as_tensor(input)
    low, high = tensor.dtype.extremes
    return elementwise("clip", tensor, low if min is None else min, high if max is None else max)


@method
def where(condition: TensorLike, input: TensorLike, other: TensorLike) -> Tensor:
    return apply_aligned(
        lambda *values: _op("select", *values), as_tensor(condition), *as_tensors(input, other)
    )


def _where(x: Tensor, condition: TensorLike, y: TensorLike) -> Tensor:
    return where(condition, x, y)


# On a bool tensor the method is `condition.where(x, y)`, and on any other PyPTO's `x.where(condition, y)`.
METHODS["where"] = lambda x, *args, **names: (where if x.dtype is DType.BOOL else _where)(x, *args, **names)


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
    if w.format is TileOpFormat.TILEOP_NZ:
        raise AscforgeError(f"weight {w_type} has the NZ format, which is not supported here; use TILEOP_ND")
    channels = 1 if x.dim == 1 else x._shape[1]
    if w.dim != 1:
        raise AscforgeError(f"weight {w_type} has rank {w.dim}; pass a rank-1 weight of shape [{channels}]")
    if len(w) != channels:
        needs = f"the rank-1 input {x_type} takes 1" if x.dim == 1 else f"axis 1 of {x_type} has {channels}"
        raise AscforgeError(
            f"weight has {len(w)} element{'s' * (len(w) != 1)} but {needs}; "
            f"pass {channels} weight{'s' * (channels > 1)}"
        )
    slopes = apply(lambda slope: slope.reshape(slope.shape + (1,) * (x.dim - 2)), w, tiled=False)
    return elementwise("prelu", x, slopes)


@method
def gelu(input: TensorLike, approximate: bool | str = False) -> Tensor:
    """`approximate`, True or "tanh", takes the tanh form."""
    if approximate not in (False, True, "none", "tanh"):
        raise AscforgeError(f'approximate is {approximate!r}; use "none" or "tanh"')
    return apply(lambda x: x.op("gelu", approximate=approximate in (True, "tanh")), as_tensor(input))


@method
def silu(input: TensorLike) -> Tensor:
    return apply(lambda x: (x.widen() * x.widen().op("sigmoid")).cast(x.dtype), as_tensor(input))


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
            if x.dtype is not to:
                return _rounded(x, to, mode)
            raise AscforgeError(
                f"{mode.name} from {x.dtype} to {to} is not supported; "
                "use CAST_NONE, which rounds to nearest-even"
            )
        if x.dtype.is_float and to.is_integer and mode in _TO_WHOLE:
            x = x.op(_TO_WHOLE[mode])
        if x.dtype.is_integer and to.is_integer and satmode is SaturationMode.ON:
            (low, high), (least, most) = to.extremes, x.dtype.extremes
            x = x.op("clip", max(low, least), min(high, most))
        return x.cast(to)

    return apply(build, as_tensor(input))


def _rounded(x: Value, to: DType, mode: CastMode) -> Value:
    """Chooses between the two floats on either side of `x`, which a cast to nearest-even helps to find."""
    info, nearest = ml_dtypes.finfo(to.numpy), x.cast(to).widen()  # type: ignore[no-untyped-call]
    unit = 2.0 ** -(info.nmant + 1)
    largest = min(float(info.max), (x.dtype.extremes[1] + 1) * (1 - unit))
    near = nearest.op("clip", -float(info.max), largest)
    error = (x.widen() - near) if x.dtype.is_float else (x - near.cast(x.dtype)).cast(DType.F32)
    # Just over half a unit in the last place, so that the sum rounds to the neighbour (Rump et al., 2009).
    step = (near.op("abs") * (unit * (1 + 2 * unit))).op("maximum", float(info.smallest_subnormal))
    other = (near + step * error.op("sign")).cast(to).widen()
    low, high = near.op("minimum", other), near.op("maximum", other)
    if mode is CastMode.CAST_ROUND:
        tie = (error * 2).op("equal", other - near)
        chosen = tie.select((x < 0).select(low, high), nearest)
    elif mode is CastMode.CAST_ODD:
        even = (low + (high - low) * 0.5).cast(to).widen()
        chosen = (even.op("equal", near) & other.op("isfinite")).select(other, near)
    elif mode is CastMode.CAST_TRUNC:
        chosen = (x < 0).select(high, low)
    else:
        chosen = low if mode is CastMode.CAST_FLOOR else high
    return error.op("isfinite").select(chosen, nearest).cast(to)


def from_registry() -> dict[str, Callable[..., Tensor]]:
    """A function for each elementwise op that the front end does not spell out."""
    rest = [name for name in ops.REGISTRY if name not in METHODS and name not in _INTERNAL]
    return {name: registered(name) for name in rest if _operand_names(ops.lookup(name))}
