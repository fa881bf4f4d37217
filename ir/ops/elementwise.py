"""Elementwise ops. Operands broadcast as in NumPy, and integers wrap."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ascforge.ir.dtypes import FLOATS, GRAPH_DTYPES, NUMBERS, Array, DType, Shape, TensorType, saturate
from ascforge.ir.errors import UnequalExtentsError
from ascforge.ir.ops.schema import Amp, Kind, OpSchema, Saves, common_dtype, composite, register
from ascforge.ir.value import Value


def broadcast_shape(types: Sequence[TensorType]) -> Shape:
    rank = max(type.rank for type in types)
    padded = [(1,) * (rank - type.rank) + type.shape for type in types]
    extents = [set(column) - {1} for column in zip(*padded, strict=True)]
    if any(len(column) > 1 for column in extents):
        raise UnequalExtentsError(
            f"{' and '.join(map(str, types))} do not broadcast; "
            "counting from the last axis, make the lengths equal or 1",
            extents,
        )
    return tuple(min(column, default=1) for column in extents)


def declare(
    name: str,
    numpy: Callable[..., Any],
    amp: Amp,
    dtypes: Sequence[DType] = NUMBERS,
    result: DType | None = None,
    **fields: Any,
) -> None:
    """An op with a `call`, or with an `expand` that composes it. Its operands share one of `dtypes`."""

    def infer(*types: TensorType, **attrs: Any) -> TensorType:
        dtype = common_dtype(types, dtypes)
        return TensorType(result or dtype, broadcast_shape(types))

    register(OpSchema(name, Kind.ELEMENTWISE, infer, numpy, amp, **fields))


def _divide(x: Array, y: Array) -> Any:
    """Integers truncate towards zero, and give 0 for a zero divisor."""
    if x.dtype.kind == "f":
        return x / y
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0)))


def each_element(function: Callable[[float], float]) -> Callable[[Array], Array]:
    """For a function that NumPy lacks."""
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _extremum_gradient(g: Value, a: Value, b: Value, loses: str) -> tuple[Value, Value]:
    """A tie shares the gradient evenly."""
    share = a.op("equal", b).select(g * 0.5, g)
    return a.op(loses, b).select(0, share), b.op(loses, a).select(0, share)


def _prelu_gradient(g: Value, y: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    """At 0 the slope applies, as in PyTorch."""
    return (x > 0).select(g, slope * g), (x > 0).select(0, x * g)


declare(
    "add",
    np.add,
    Amp.PROMOTE,
    call="Add",
    affine=lambda other, first: (1, other),
    signless=True,
    commutes=True,
    wraps=True,
    gradient=lambda g, y, a, b: (g, g),
)
declare(
    "sub",
    np.subtract,
    Amp.PROMOTE,
    call="Sub",
    affine=lambda other, first: (1, -other) if first else None,
    signless=True,
    wraps=True,
    gradient=lambda g, y, a, b: (g, -g),
)
declare(
    "mul",
    np.multiply,
    Amp.PROMOTE,
    call="Mul",
    affine=lambda other, first: (other, 0),
    signless=True,
    commutes=True,
    wraps=True,
    gradient=lambda g, y, a, b: (g * b, g * a),
    saves=Saves.INPUTS,
)
declare(
    "div",
    _divide,
    Amp.PROMOTE,
    call="Div",
    affine=lambda other, first: (1 / other, 0) if first else None,
    wraps=True,
    flushes=True,
    gradient=lambda g, y, a, b: (g / b, -(g / b * y)),
    saves=Saves.BOTH,
)
declare(
    "maximum",
    np.maximum,
    Amp.PROMOTE,
    GRAPH_DTYPES,
    call="Max",
    commutes=True,
    gradient=lambda g, y, a, b: _extremum_gradient(g, a, b, "less"),
    saves=Saves.INPUTS,
)
declare(
    "minimum",
    np.minimum,
    Amp.PROMOTE,
    GRAPH_DTYPES,
    call="Min",
    commutes=True,
    gradient=lambda g, y, a, b: _extremum_gradient(g, a, b, "greater"),
    saves=Saves.INPUTS,
)
declare(
    "prelu",
    lambda x, w: np.where(x >= 0, x, w * x),
    Amp.KEEP_INPUT,
    call="Prelu",
    wraps=True,
    gradient=_prelu_gradient,
    saves=Saves.INPUTS,
)

declare(
    "neg",
    np.negative,
    Amp.PROMOTE,
    expand=lambda x: x * -1 if x.dtype.is_float else 0 - x,
    gradient=lambda g, y, x: [-g],
)
declare(
    "abs",
    np.abs,
    Amp.PROMOTE,
    call="Abs",
    wraps=True,
    gradient=lambda g, y, x: [g * x.op("sign")],
    saves=Saves.INPUTS,
)


def declare_smooth(
    name: str,
    numpy: Callable[..., Any],
    amp: Amp,
    call: str,
    saves: Saves,
    gradient: Callable[[Value, Value], Value],
    **fields: Any,
) -> None:
    """A function of one float. `gradient` takes the result's gradient and the one value that is saved."""

    def rule(g: Value, y: Value, x: Value) -> list[Value]:
        return [gradient(g, y if saves is Saves.OUTPUT else x)]

    declare(name, numpy, amp, FLOATS, call=call, gradient=rule, saves=saves, **fields)


ERF_SLOPE = 2 / math.sqrt(math.pi)

declare_smooth("exp", np.exp, Amp.FORCE_FP32, "Exp", Saves.OUTPUT, lambda g, y: g * y, flushes=True)
declare_smooth(
    "log", np.log, Amp.FORCE_FP32, "Ln", Saves.INPUTS, lambda g, x: g / x, flushes=True, positive=True
)
declare_smooth(
    "sqrt", np.sqrt, Amp.PROMOTE, "Sqrt", Saves.OUTPUT, lambda g, y: g / (y * 2), flushes=True, positive=True
)
declare_smooth(
    "erf",
    each_element(math.erf),
    Amp.PROMOTE,
    "Erf",
    Saves.INPUTS,
    lambda g, x: g * ((-(x * x)).op("exp") * ERF_SLOPE),
    flushes=True,
)


def _sign(x: Value) -> Value:
    rest = x if x.dtype.is_unsigned else (x < 0).select(-1, x)
    return (x > 0).select(1, rest)


declare("sign", lambda x: np.where(x == 0, x, np.sign(x)), Amp.KEEP_INPUT, expand=_sign)
declare("logical_and", np.logical_and, Amp.KEEP_INPUT, [DType.BOOL], call="And")
declare("logical_or", np.logical_or, Amp.KEEP_INPUT, [DType.BOOL], call="Or")

for _name, _numpy, _mode in (
    ("equal", np.equal, "EQ"),
    ("not_equal", np.not_equal, "NE"),
    ("less", np.less, "LT"),
    ("less_equal", np.less_equal, "LE"),
    ("greater", np.greater, "GT"),
    ("greater_equal", np.greater_equal, "GE"),
):
    declare(
        _name, _numpy, Amp.KEEP_INPUT, GRAPH_DTYPES, DType.BOOL, call=_mode, signless=_mode in ("EQ", "NE")
    )
declare("isnan", np.isnan, Amp.KEEP_INPUT, GRAPH_DTYPES, DType.BOOL, expand=lambda x: x.op("not_equal", x))
declare("isfinite", np.isfinite, Amp.KEEP_INPUT, FLOATS, DType.BOOL, expand=lambda x: x.op("abs") < math.inf)

# A dense tensor of its own in global memory, for a consumer that cannot read through a view.
declare("copy", lambda x: x, Amp.KEEP_INPUT, GRAPH_DTYPES, gradient=lambda g, y, x: [g])
declare("stop_gradient", lambda x: x, Amp.KEEP_INPUT, GRAPH_DTYPES, expand=lambda x: x)


def _select_type(condition: TensorType, *choices: TensorType) -> TensorType:
    common_dtype([condition], [DType.BOOL])
    return TensorType(common_dtype(choices, GRAPH_DTYPES), broadcast_shape([condition, *choices]))


def _cast(x: Array, *, dtype: DType) -> Array:
    """Floats become integers by truncating and saturating; integers narrow by wrapping."""
    if x.dtype.kind == "f" and dtype.is_integer:
        return saturate(np.trunc(x), dtype)
    return x.astype(np.float32) if dtype.is_float else x


def _simplify_cast(x: Value, *, dtype: DType) -> Value | None:
    """Widening a float and narrowing it again changes nothing. Nor does a way through i64."""
    if x.node.op == "cast" and x.dtype is DType.I64 is not dtype and x.operands[0].dtype is DType.I32:
        return x.operands[0].cast(dtype)
    if x.node.op == "cast" and x.dtype is DType.F32 and dtype.is_float and x.operands[0].dtype is dtype:
        return x.operands[0]
    return x if x.dtype is dtype else None


register(
    OpSchema(
        "select",
        Kind.ELEMENTWISE,
        _select_type,
        np.where,
        Amp.KEEP_INPUT,
        gradient=lambda g, y, condition, a, b: (None, condition.select(g, 0), condition.select(0, g)),
        saves=Saves.INPUTS,
    )
)
register(
    OpSchema(
        "cast",
        Kind.ELEMENTWISE,
        lambda x, *, dtype: TensorType(dtype, x.shape),
        _cast,
        Amp.KEEP_INPUT,
        simplify=_simplify_cast,
        gradient=lambda g, y, x, *, dtype: [g.cast(x.dtype)],
    )
)


@composite(Amp.PROMOTE)
def reciprocal(x: Value) -> Value:
    """A division, because the chips' `Reciprocal` is only approximate."""
    common_dtype([x.type], FLOATS)
    return 1 / x


@composite(Amp.PROMOTE, positive=True)
def rsqrt(x: Value) -> Value:
    return (1 / x.widen().op("sqrt")).cast(x.dtype)
