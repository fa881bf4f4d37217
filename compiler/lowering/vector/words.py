"""An i64 as two 32-bit *words*, the low one first, which is all that A2's vector unit can compute on."""

from ascforge.compiler.lowering.vector.arrange import expand, gather_window, word_offsets
from ascforge.compiler.lowering.vector.builder import Layout, Operand, UbValue, VectorBuilder
from ascforge.ir.dtypes import DType
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.vector import Cast, Elementwise

LOW, HIGH = 0, 1
SIGN_BIT = -(2**31)


def word(builder: VectorBuilder, value: Operand, which: int) -> Operand:
    """As an i32. `Cast` would saturate."""
    if isinstance(value, Scalar):
        assert isinstance(value.value, int)
        return Scalar(((value.value >> 32 * which) - SIGN_BIT) % 2**32 + SIGN_BIT, DType.I32)
    size = builder.size(value.layout)
    offsets = builder.once(builder.root, ("words", size), lambda: word_offsets(builder, size, 8), "offsets")
    result = builder.new(DType.I32, value.layout, "high" if which else "low")
    gather_window(builder, result.window, value.window.as_type(DType.I32), offsets, size, 4 * which)
    return result


def ordered_low(builder: VectorBuilder, value: Operand) -> Operand:
    """The low word is unsigned. With its top bit flipped, it compares alike as an i32."""
    if isinstance(value, Scalar):
        assert isinstance(value.value, int)
        return Scalar(value.value % 2**32 + SIGN_BIT, DType.I32)
    low = word(builder, value, LOW)
    assert isinstance(low, UbValue)
    sources = (low.window, Scalar(SIGN_BIT, DType.I32))
    builder.emit(Elementwise(low.window, sources, "Adds", builder.count(low.layout)))
    return low


def to_i64(builder: VectorBuilder, value: Operand, layout: Layout) -> UbValue:
    """From i32, or from whole numbers in f32."""
    result, mode = builder.new(DType.I64, layout), "CAST_RINT" if value.dtype.is_float else "CAST_NONE"
    builder.emit(Cast(result.window, (expand(builder, value, layout).window,), mode, builder.count(layout)))
    return result


def by_parts(builder: VectorBuilder, call: str, part: DType, layout: Layout, *operands: Operand) -> UbValue:
    """One call that takes each element as several of the type `part`, with no carry between them."""
    sources = tuple(expand(builder, x, layout).window.as_type(part) for x in operands)
    result = builder.new(operands[0].dtype, layout)
    count = builder.count(layout) * (result.dtype.size // part.size)
    builder.emit(Elementwise(result.window.as_type(part), sources, call, count))
    return result
