"""Conversions between dtypes, by the routes that `Cast` allows."""

from ascforge.compiler.vector.arrange import gather_window, word_offsets
from ascforge.compiler.vector.bench import Bench, Operand, Resident, held_as
from ascforge.compiler.vector.logic import compare, to_number
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.isa.calls import cast_modes
from ascforge.ir.isa.vector import Cast, Elementwise

_BYTES = (DType.I8, DType.U8)


def cast_window(bench: Bench, dst: Window, src: Window, count: Expr, mode: str | None = None) -> None:
    modes = cast_modes(src.dtype, dst.dtype, bench.arch)
    bench.emit(Cast(dst, (src,), mode or ("CAST_RINT" if "CAST_RINT" in modes else modes[0]), count))


def cast(bench: Bench, value: Resident, dtype: DType, mode: str | None = None) -> Resident:
    """One `Cast` call, rounding to even unless told otherwise."""
    if value.dtype is dtype and mode is None:
        return value
    result = bench.new(dtype, value.layout, dtype.short)
    cast_window(bench, result.window, value.window, bench.count(value.layout), mode)
    return result


def to_f32(bench: Bench, value: Operand) -> Operand:
    if value.dtype is DType.BOOL:
        return to_number(bench, value, DType.F32)
    if isinstance(value, Scalar):
        return Scalar(value.value, DType.F32)
    return bench.once(value.scope, (value, DType.F32), lambda: cast(bench, value, DType.F32))


def convert(bench: Bench, value: Resident, dtype: DType) -> Resident:
    """The graph's `cast`: floats truncate and saturate, and integers wrap."""
    if dtype is DType.BOOL:
        tested = to_f32(bench, value) if value.dtype is DType.BF16 else value
        return compare(bench, "NE", tested, Scalar(0, tested.dtype))
    if value.dtype.is_integer and dtype.is_integer:
        if value.dtype is DType.I64:
            value = _low_words(bench, value)
        return wrap(bench, cast(bench, value, held_as(dtype)), dtype)
    wide = to_f32(bench, value)
    assert isinstance(wide, Resident)
    if dtype.is_float:
        return cast(bench, wide, dtype)
    whole = cast(bench, wide, held_as(dtype), "CAST_TRUNC")
    if dtype in _BYTES:
        for name, limit in zip(("Maxs", "Mins"), dtype.extremes, strict=True):
            sources = (whole.window, Scalar(limit, DType.I32))
            bench.emit(Elementwise(whole.window, sources, name, bench.count(whole.layout)))
    return whole


def _low_words(bench: Bench, value: Resident) -> Resident:
    """`Cast` would saturate."""
    size = bench.size(value.layout)
    offsets = bench.once(bench.root, ("low words", size), lambda: word_offsets(bench, size, 8), "offsets")
    result = bench.new(DType.I32, value.layout)
    gather_window(bench, result.window, value.window.as_type(DType.I32), offsets, size)
    return result


def wrap(bench: Bench, value: Resident, dtype: DType) -> Resident:
    """Brings an i32 that holds an 8-bit integer back into that type's range."""
    if dtype not in _BYTES:
        return value
    result = bench.new(DType.I32, value.layout, dtype.short)
    count = bench.count(value.layout)
    top = result.window.as_type(DType.U32)
    back = result.window if dtype is DType.I8 else top
    bench.emit(
        Elementwise(top, (value.window.as_type(DType.U32), Scalar(24, DType.U32)), "ShiftLeft", count),
        Elementwise(back, (back, Scalar(24, back.dtype)), "ShiftRight", count),
    )
    return result
