"""Comparisons and selection. A truth value is one bit for each element, as `Compare` writes it."""

from ascforge.compiler.lowering.vector.arrange import expand
from ascforge.compiler.lowering.vector.builder import (
    Layout,
    Operand,
    UbValue,
    VectorBuilder,
    argument,
    joint_layout,
)
from ascforge.compiler.lowering.vector.words import HIGH, by_parts, ordered_low, to_i64, word
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.calls import COMPARE_TYPES, EQUAL_TYPES, MIRRORED_COMPARISONS, SELECT_TYPES
from ascforge.ir.isa.vector import Compare, Elementwise, Select
from ascforge.ir.target import REPEAT_BYTES, Arch

_SAME_SIZE_FLOAT = {2: DType.F16, 4: DType.F32}


def compare(builder: VectorBuilder, mode: str, left: Operand, right: Operand) -> UbValue:
    """For f16, f32, i32 and i64."""
    if isinstance(left, Scalar) and isinstance(right, UbValue):
        return compare(builder, MIRRORED_COMPARISONS[mode], right, left)
    if mode == "NE" and builder.arch is Arch.A2:  # A2's NE is false for NaN
        return combine_bits(builder, "Not", compare(builder, "EQ", left, right))
    layout = joint_layout(left, right)
    a = expand(builder, left, layout)
    b = right if isinstance(right, Scalar) else expand(builder, right, layout)
    if (EQUAL_TYPES if mode == "EQ" else COMPARE_TYPES).allow(a.dtype, builder.arch):
        bits = builder.new(DType.BOOL, layout, "bits")
        count = round_up(builder.size(layout), REPEAT_BYTES // a.dtype.size)
        builder.emit(Compare(bits.window, (a.window, argument(b)), mode, builder.named(count)))
        return bits
    return _compare_i32(builder, mode, a, b) if a.dtype is DType.I32 else _compare_i64(builder, mode, a, b)


def _compare_i32(builder: VectorBuilder, mode: str, a: UbValue, b: Operand) -> UbValue:
    """A2 can only test i32 for equality, but `a >= b` is `max(a, b) == a`."""
    name = "Max" if mode in ("GE", "LT") else "Min"
    extreme = builder.new(a.dtype, a.layout, name)
    name += "s" if isinstance(b, Scalar) else ""
    builder.emit(Elementwise(extreme.window, (a.window, argument(b)), name, builder.count(a.layout)))
    return compare(builder, "EQ" if mode in ("GE", "LE") else "NE", extreme, a)


def _compare_i64(builder: VectorBuilder, mode: str, a: Operand, b: Operand) -> UbValue:
    """The high words decide, unless they are equal."""
    highs = word(builder, a, HIGH), word(builder, b, HIGH)
    by_lows = compare(builder, mode, ordered_low(builder, a), ordered_low(builder, b))
    tied = combine_bits(builder, "And", compare(builder, "EQ", *highs), by_lows)
    if mode == "EQ":
        return tied
    return combine_bits(builder, "Or", compare(builder, "LT" if mode in ("LT", "LE") else "GT", *highs), tied)


def combine_bits(builder: VectorBuilder, name: str, *operands: Operand) -> UbValue:
    """`And`, `Or` or `Not`, sixteen truth values at a time."""
    layout = joint_layout(*operands)
    sources = tuple(_expand_bits(builder, bits, layout).window.as_type(DType.U16) for bits in operands)
    result = builder.new(DType.BOOL, layout, "bits")
    builder.emit(
        Elementwise(result.window.as_type(DType.U16), sources, name, ceil_div(builder.size(layout), 16))
    )
    return result


def _expand_bits(builder: VectorBuilder, bits: Operand, layout: Layout) -> UbValue:
    if isinstance(bits, UbValue) and bits.layout is layout:
        return bits
    return builder.once(
        bits.scope if isinstance(bits, UbValue) else builder.root,
        (bits, layout),
        lambda: to_bits(builder, expand(builder, to_number(builder, bits, DType.F32), layout)),
    )


def to_number(builder: VectorBuilder, bits: Operand, dtype: DType) -> Operand:
    """1 or 0."""
    if isinstance(bits, Scalar):
        return Scalar(int(bits.value != 0), dtype)
    return select(builder, bits, Scalar(1, dtype), Scalar(0, dtype))


def to_bits(builder: VectorBuilder, number: UbValue) -> UbValue:
    """For a number that is not negative."""
    return compare(builder, "GT", number, Scalar(0, number.dtype))


def select(builder: VectorBuilder, bits: Operand, if_true: Operand, if_false: Operand) -> UbValue:
    """For any number. Selecting only moves bits, so A2 does it as the float of the same size."""
    layout = joint_layout(bits, if_true, if_false)
    dtype = if_true.dtype
    mask = _expand_bits(builder, bits, layout)
    moved = dtype if SELECT_TYPES.allow(dtype, builder.arch) else _SAME_SIZE_FLOAT.get(dtype.size)
    if moved is None:
        return _select_i64(builder, mask, if_true, if_false)
    if isinstance(if_true, Scalar) and isinstance(if_false, UbValue):
        mask, if_true, if_false = combine_bits(builder, "Not", mask), if_false, if_true
    a = expand(builder, if_true, layout)
    takes_scalar = isinstance(if_false, Scalar) and dtype in (DType.F16, DType.F32)
    b = argument(if_false if takes_scalar else expand(builder, if_false, layout))
    result = builder.new(dtype, layout)
    sources = (mask.window, a.window.as_type(moved), b if isinstance(b, Scalar) else b.as_type(moved))
    builder.emit(Select(result.window.as_type(moved), sources, builder.count(layout)))
    return result


def _select_i64(builder: VectorBuilder, bits: UbValue, if_true: Operand, if_false: Operand) -> UbValue:
    """Through a mask of 64 ones or zeros for each element."""

    def bitwise(call: str, *operands: Operand) -> UbValue:
        return by_parts(builder, call, DType.U16, bits.layout, *operands)

    ones = to_i64(builder, select(builder, bits, Scalar(-1, DType.F32), Scalar(0, DType.F32)), bits.layout)
    return bitwise("Or", bitwise("And", if_true, ones), bitwise("And", if_false, bitwise("Not", ones)))
