"""Elementwise ops. Operands broadcast as in NumPy, and integers wrap."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ascforge.ir.dtypes import FLOATS, GRAPH_DTYPES, NUMBERS, Array, DType, Shape, TensorType, saturate
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.schema import Amp, Kind, OpSchema, common_dtype, composite, register
from ascforge.ir.value import Value


def broadcast_shape(types: Sequence[TensorType]) -> Shape:
    rank = max(type.rank for type in types)
    padded = [(1,) * (rank - type.rank) + type.shape for type in types]
    extents = [set(column) - {1} for column in zip(*padded, strict=True)]
    if any(len(column) > 1 for column in extents):
        raise AscforgeError(
            f"{' and '.join(map(str, types))} do not broadcast; "
            "counting from the last axis, make the lengths equal or 1"
        )
    return tuple(min(column, default=1) for column in extents)


def _declare(
    name: str,
    numpy: Callable[..., Any],
    amp: Amp,
    dtypes: Sequence[DType] = NUMBERS,
    result: DType | None = None,
    **fields: Any,
) -> None:
    def infer(*types: TensorType) -> TensorType:
        dtype = common_dtype(types, dtypes)
        return TensorType(result or dtype, broadcast_shape(types))

    register(OpSchema(name, Kind.ELEMENTWISE, infer, numpy, amp, **fields))


def _divide(x: Array, y: Array) -> Any:
    """Integers truncate towards zero, and give 0 for a zero divisor."""
    if x.dtype.kind == "f":
        return x / y
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0)))


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _small_power(x: Value, y: Value) -> Value | None:
    if y.constant is None or y.type.size != 1 or y.rank > x.rank:
        return None
    return {1.0: lambda: x, 2.0: lambda: x * x}.get(float(y.constant.item()), lambda: None)()


_declare("add", np.add, Amp.PROMOTE, call="Add")
_declare("sub", np.subtract, Amp.PROMOTE, call="Sub")
_declare("mul", np.multiply, Amp.PROMOTE, call="Mul")
_declare("div", _divide, Amp.PROMOTE, call="Div", flushes=True)
_declare("maximum", np.maximum, Amp.PROMOTE, GRAPH_DTYPES, call="Max")
_declare("minimum", np.minimum, Amp.PROMOTE, GRAPH_DTYPES, call="Min")
_declare("pow", np.power, Amp.FORCE_FP32, FLOATS, call="Power", simplify=_small_power)
_declare("prelu", lambda x, w: np.where(x >= 0, x, w * x), Amp.KEEP_INPUT, call="Prelu")

_declare("neg", np.negative, Amp.PROMOTE, expand=lambda x: x * -1 if x.dtype.is_float else 0 - x)
_declare("abs", np.abs, Amp.PROMOTE, call="Abs")
_declare("exp", np.exp, Amp.FORCE_FP32, FLOATS, call="Exp", flushes=True)
_declare("log", np.log, Amp.FORCE_FP32, FLOATS, call="Ln", flushes=True)
_declare("sqrt", np.sqrt, Amp.PROMOTE, FLOATS, call="Sqrt", flushes=True)
_declare("erf", _erf, Amp.PROMOTE, FLOATS, call="Erf")
_declare("tanh", np.tanh, Amp.PROMOTE, FLOATS, call="Tanh")
_declare("sin", np.sin, Amp.PROMOTE, FLOATS, call="Sin")
_declare("cos", np.cos, Amp.PROMOTE, FLOATS, call="Cos")


def _rounding(name: str, numpy: Callable[..., Any], mode: str) -> None:
    _declare(name, numpy, Amp.KEEP_INPUT, call=mode, simplify=lambda x: x if x.dtype.is_integer else None)


_rounding("ceil", np.ceil, "CAST_CEIL")
_rounding("floor", np.floor, "CAST_FLOOR")
_rounding("round", np.round, "CAST_RINT")
_rounding("trunc", np.trunc, "CAST_TRUNC")


def _sign(x: Value) -> Value:
    rest = x if x.dtype is DType.U8 else (x < 0).select(-1, x)
    return (x > 0).select(1, rest)


def _invert(x: Value) -> Value:
    if x.dtype is DType.BOOL:
        return x.op("equal", False)
    return (255 if x.dtype is DType.U8 else -1) - x


_declare("sign", lambda x: np.where(x == 0, x, np.sign(x)), Amp.KEEP_INPUT, expand=_sign)
_declare("invert", np.invert, Amp.KEEP_INPUT, [d for d in GRAPH_DTYPES if not d.is_float], expand=_invert)
_declare("logical_and", np.logical_and, Amp.KEEP_INPUT, [DType.BOOL], call="And")
_declare("logical_or", np.logical_or, Amp.KEEP_INPUT, [DType.BOOL], call="Or")

for _name, _numpy, _mode in (
    ("equal", np.equal, "EQ"),
    ("not_equal", np.not_equal, "NE"),
    ("less", np.less, "LT"),
    ("less_equal", np.less_equal, "LE"),
    ("greater", np.greater, "GT"),
    ("greater_equal", np.greater_equal, "GE"),
):
    _declare(_name, _numpy, Amp.KEEP_INPUT, GRAPH_DTYPES, DType.BOOL, call=_mode)

# A dense tensor of its own in global memory, for a consumer that cannot read through a view.
_declare("copy", lambda x: x, Amp.KEEP_INPUT, GRAPH_DTYPES)


def _select_type(condition: TensorType, *choices: TensorType) -> TensorType:
    common_dtype([condition], [DType.BOOL])
    return TensorType(common_dtype(choices, GRAPH_DTYPES), broadcast_shape([condition, *choices]))


def _cast(x: Array, *, dtype: DType) -> Array:
    """Floats become integers by truncating and saturating; integers narrow by wrapping."""
    if x.dtype.kind == "f" and dtype.is_integer:
        return saturate(np.trunc(x), dtype)
    return x.astype(np.float32) if dtype.is_float else x


register(OpSchema("select", Kind.ELEMENTWISE, _select_type, np.where, Amp.KEEP_INPUT))
register(
    OpSchema(
        "cast",
        Kind.ELEMENTWISE,
        lambda x, *, dtype: TensorType(dtype, x.shape),
        _cast,
        Amp.KEEP_INPUT,
        simplify=lambda x, *, dtype: x if x.dtype is dtype else None,
    )
)


@composite(Amp.PROMOTE)
def reciprocal(x: Value) -> Value:
    """A division, because the chips' `Reciprocal` is only approximate."""
    common_dtype([x.type], FLOATS)
    return 1 / x


@composite(Amp.PROMOTE)
def rsqrt(x: Value) -> Value:
    return (1 / x.widen().op("sqrt")).cast(x.dtype)


@composite(Amp.KEEP_INPUT)
def isnan(x: Value) -> Value:
    return x.op("not_equal", x)
