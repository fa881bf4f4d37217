"""The elementwise calls: which types each takes on each architecture, and what it computes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ascforge.ir import ops
from ascforge.ir.dtypes import DType
from ascforge.ir.isa import formulas
from ascforge.ir.isa.base import Scalar
from ascforge.ir.target import Arch


def _types(names: str) -> frozenset[DType]:
    return frozenset(DType[name.upper()] for name in names.split())


@dataclass(frozen=True)
class Types:
    """The types that a call takes: on both architectures, on 950, and on 950 in the count form only."""

    both: str
    adds: str = ""
    adds_counted: str = ""

    def allow(self, dtype: DType, arch: Arch, *, strided: bool = False) -> bool:
        names = (
            self.both
            if arch is Arch.A2
            else f"{self.both} {self.adds} {'' if strided else self.adds_counted}"
        )
        return dtype.short in names.split()


@dataclass(frozen=True)
class VectorCall:
    types: Types
    numpy: Callable[..., Any]
    """The meaning. That of a high-level call also takes the keyword `arch`."""
    with_scalar: str | None = None
    """The call that takes a scalar in place of the last tensor."""
    scratch: int = 0
    """High-level calls: f32 scratch for a single pass, as a multiple of the operand's bytes."""
    sources: str = "TT"
    """A letter for each source: T for a tensor, S for a scalar."""


def _like(op: str, types: Types, with_scalar: str | None = None) -> VectorCall:
    return VectorCall(types, ops.lookup(op).numpy, with_scalar)


def _unary(op: str, types: Types) -> VectorCall:
    return VectorCall(types, ops.lookup(op).numpy, sources="T")


def _scalar(op: str, types: Types) -> VectorCall:
    return VectorCall(types, ops.lookup(op).numpy, sources="TS")


_FLOAT = Types("f16 f32")
_ARITHMETIC = Types("f16 f32 i16 i32", "bf16 u16 u32", "i8 u8 i64")
_SCALAR_ARITHMETIC = Types("f16 f32 i16 i32", "bf16", "i8 u8 i64")
_BITWISE = Types("i16 u16", "i32 u32", "i8 u8 i64")
_SHIFT = Types("i16 u16 i32 u32", "", "i8 u8 i64")

CALLS = {
    "Add": _like("add", _ARITHMETIC, "Adds"),
    "Sub": _like("sub", _ARITHMETIC),
    "Mul": _like("mul", Types("f16 f32 i16 i32", "bf16 u16 u32", "i64"), "Muls"),
    "Div": _like("div", Types("f16 f32", "i16 u16 i32 u32", "i64")),
    "Max": _like("maximum", _ARITHMETIC, "Maxs"),
    "Min": _like("minimum", _ARITHMETIC, "Mins"),
    "Prelu": _like("prelu", Types("", "", "f16 f32"), "LeakyRelu"),
    "Adds": _scalar("add", _SCALAR_ARITHMETIC),
    "Muls": _scalar("mul", Types("f16 f32 i16 i32", "bf16", "i64")),
    "Maxs": _scalar("maximum", _SCALAR_ARITHMETIC),
    "Mins": _scalar("minimum", _SCALAR_ARITHMETIC),
    "LeakyRelu": _scalar("prelu", _FLOAT),
    "Abs": _unary("abs", Types("f16 f32", "i16 i32", "i8 i64")),
    "Exp": _unary("exp", _FLOAT),
    "Ln": _unary("log", _FLOAT),
    "Sqrt": _unary("sqrt", _FLOAT),
    "And": VectorCall(_BITWISE, np.bitwise_and),
    "Or": VectorCall(_BITWISE, np.bitwise_or),
    "Not": VectorCall(_BITWISE, np.invert, sources="T"),
    # The signed left shift keeps its sign bit, which is never what a graph means, so it is left out.
    "ShiftLeft": VectorCall(Types("u16 u32", "", "u8"), np.left_shift, sources="TS"),
    "ShiftRight": VectorCall(_SHIFT, np.right_shift, sources="TS"),
    # The high-level calls take f16 too, but widen it themselves at a greater cost in scratch.
    "Erf": VectorCall(Types("f32"), formulas.erf, scratch=3, sources="T"),
    "Tanh": VectorCall(Types("f32"), formulas.tanh, scratch=1, sources="T"),
    "Sin": VectorCall(Types("f32"), formulas.sin, scratch=3, sources="T"),
    "Cos": VectorCall(Types("f32"), formulas.cos, scratch=3, sources="T"),
    "Power": VectorCall(Types("f32"), formulas.power, scratch=4),
}


def scalar_form(call: str, scalar: Scalar) -> tuple[str | None, Scalar]:
    """A2 and register code have no `Subs` or `Divs`, so those become other calls where that is exact."""
    value, dtype = scalar.value, scalar.dtype
    assert isinstance(value, int | float)
    if call == "Sub" and (dtype.is_float or value != dtype.extremes[0]):
        return "Adds", Scalar(-float(value) if dtype.is_float else -value, dtype)
    if call == "Div" and dtype.is_float and abs(math.frexp(value)[0]) == 0.5:
        with np.errstate(over="ignore"):
            if float(dtype.numpy.type(1 / value)) == 1 / value:
                return "Muls", Scalar(1 / value, dtype)
    return CALLS[call].with_scalar, scalar


MIRRORED_COMPARISONS = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "EQ": "EQ", "NE": "NE"}
COMPARE_TYPES = Types("f16 f32", "bf16 i8 u8 i16 u16 i32 u32 i64")
EQUAL_TYPES = Types("f16 f32 i32", COMPARE_TYPES.adds)
SELECT_TYPES = COMPARE_TYPES
MOVE_TYPES = Types("f16 bf16 f32 i16 u16 i32 u32")
"""`Brcb`, `Copy` and `Gather`."""
SCATTER_TYPES = Types("", f"{MOVE_TYPES.both} i64")
DUPLICATE_TYPES = Types(MOVE_TYPES.both, "", "i8 u8 i64")
INDEX_TYPES = Types("f16 f32 i16 i32", "i8 i64")
REDUCE_TYPES = Types("f16 f32", "i16 u16 i32 u32")

_ROUNDINGS = ("CAST_RINT", "CAST_FLOOR", "CAST_CEIL", "CAST_ROUND", "CAST_TRUNC")
_NONE = ("CAST_NONE",)
# Sources, destinations, modes on A2, modes on 950.
_CASTS = (
    ("f32", "f16", (*_ROUNDINGS, "CAST_ODD", *_NONE), (*_ROUNDINGS, "CAST_ODD", *_NONE)),
    ("f32", "bf16 f32 i16 i32 i64", _ROUNDINGS, _ROUNDINGS),
    ("f16 bf16 i16", "f32", _NONE, _NONE),
    ("f16", "i16 i32", _ROUNDINGS, _ROUNDINGS),
    ("bf16", "i32", _ROUNDINGS, _ROUNDINGS),
    ("f16", "i8 u8", _ROUNDINGS + _NONE, _ROUNDINGS),
    ("i8 u8", "f16", _NONE, _NONE),
    ("i16", "f16", _ROUNDINGS + _NONE, _ROUNDINGS),
    ("i32", "f32", _ROUNDINGS + _NONE, _ROUNDINGS),
    ("i32", "i16 i64", _NONE, _NONE),
    ("i64", "i32", _NONE, _NONE),
    ("i64", "f32", _ROUNDINGS, _ROUNDINGS),
    ("f16", "bf16", (), _ROUNDINGS),
    ("bf16", "f16", (), _ROUNDINGS),
    ("i8", "i16 i32", (), _NONE),
    ("i32", "u8 u16", (), _NONE),
)
_CAST_MODES = {
    (source, destination, arch): modes
    for sources, destinations, *by_arch in _CASTS
    for source in _types(sources)
    for destination in _types(destinations)
    for arch, modes in zip(Arch, by_arch, strict=True)
}


def cast_modes(source: DType, destination: DType, arch: Arch) -> tuple[str, ...]:
    """The round modes in which `Cast` takes this pair; none if the pair is illegal."""
    return _CAST_MODES.get((source, destination, arch), ())
