"""Conversions between dtypes, by the routes that `Cast` allows."""

from ascforge.compiler.lowering.vector.builder import BYTES, Operand, UbValue, VectorBuilder, held_as
from ascforge.compiler.lowering.vector.logic import compare, to_number
from ascforge.compiler.lowering.vector.words import LOW, word
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.isa.calls import cast_modes
from ascforge.ir.isa.vector import Cast, Elementwise

_SHORTS = (DType.I16, DType.U16)


def cast_window(
    builder: VectorBuilder, dst: Window, src: Window, count: Expr, mode: str | None = None
) -> None:
    modes = cast_modes(src.dtype, dst.dtype, builder.arch)
    builder.emit(Cast(dst, (src,), mode or ("CAST_RINT" if "CAST_RINT" in modes else modes[0]), count))


def cast(builder: VectorBuilder, value: UbValue, dtype: DType, mode: str | None = None) -> UbValue:
    """One `Cast` call, rounding to even unless told otherwise."""
    if value.dtype is dtype and mode is None:
        return value
    result = builder.new(dtype, value.layout, dtype.short)
    cast_window(builder, result.window, value.window, builder.count(value.layout), mode)
    return result


def to_f32(builder: VectorBuilder, value: Operand) -> Operand:
    if value.dtype is DType.BOOL:
        return to_number(builder, value, DType.F32)
    if isinstance(value, Scalar):
        return Scalar(value.value, DType.F32)
    return builder.once(value.scope, (value, DType.F32), lambda: cast(builder, value, DType.F32))


def convert(builder: VectorBuilder, value: UbValue, dtype: DType) -> UbValue:
    """The graph's `cast`: floats truncate and saturate, and integers wrap.

    i16, u16 and u32 meet only i32 here.
    """
    if dtype is value.dtype:  # a byte that was loaded as f16, or what a rounding has converted
        return value
    if dtype is DType.BOOL:
        tested = to_f32(builder, value) if value.dtype is DType.BF16 else value
        return compare(builder, "NE", tested, Scalar(0, tested.dtype))
    if {value.dtype, dtype} == {DType.I32, DType.U32}:
        return value.as_type(dtype)
    if value.dtype in _SHORTS:  # A2 widens i16 only to floats
        whole = cast(builder, cast(builder, value.as_type(DType.I16), DType.F32), DType.I32)
        return whole if value.dtype is DType.I16 else _low_bits(builder, whole, DType.U16)
    if dtype in _SHORTS:
        return cast(builder, _low_bits(builder, value, DType.I16), DType.I16).as_type(dtype)
    if value.dtype.is_integer and dtype.is_integer:
        narrow = word(builder, value, LOW) if value.dtype is DType.I64 else value
        assert isinstance(narrow, UbValue)
        return wrap(builder, cast(builder, narrow, held_as(dtype)), dtype)
    wide = to_f32(builder, value)
    assert isinstance(wide, UbValue)
    if dtype.is_float:
        return cast(builder, wide, dtype)
    whole = cast(builder, wide, held_as(dtype), "CAST_TRUNC")
    if dtype in BYTES:
        for name, limit in zip(("Maxs", "Mins"), dtype.extremes, strict=True):
            sources = (whole.window, Scalar(limit, DType.I32))
            builder.emit(Elementwise(whole.window, sources, name, builder.count(whole.layout)))
    return whole


def wrap(builder: VectorBuilder, value: UbValue, dtype: DType) -> UbValue:
    """Brings an i32 that holds an 8-bit integer back into that type's range."""
    return _low_bits(builder, value, dtype) if dtype in BYTES else value


def _low_bits(builder: VectorBuilder, value: UbValue, dtype: DType) -> UbValue:
    """The i32 that equals these bits of an i32, taken as a narrower type."""
    spare = 32 - 8 * dtype.size
    result = builder.new(DType.I32, value.layout, dtype.short)
    count = builder.count(value.layout)
    top = result.window.as_type(DType.U32)
    back = top if dtype.is_unsigned else result.window
    builder.emit(
        Elementwise(top, (value.window.as_type(DType.U32), Scalar(spare, DType.U32)), "ShiftLeft", count),
        Elementwise(back, (back, Scalar(spare, back.dtype)), "ShiftRight", count),
    )
    return result
