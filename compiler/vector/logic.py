"""Comparisons and selection. A truth value is one bit for each element, as `Compare` writes it."""

from ascforge.compiler.vector.arrange import expand
from ascforge.compiler.vector.bench import Bench, Layout, Operand, Resident, argument, joint_layout
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.calls import COMPARE_TYPES, EQUAL_TYPES, SELECT_TYPES
from ascforge.ir.isa.scalar import ScalarLoop
from ascforge.ir.isa.vector import Compare, Elementwise, Select
from ascforge.ir.target import REPEAT_BYTES, Arch

_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "EQ": "EQ", "NE": "NE"}
_SAME_SIZE_FLOAT = {2: DType.F16, 4: DType.F32}


def compare(bench: Bench, mode: str, left: Operand, right: Operand) -> Resident:
    """For f16, f32, i32 and i64."""
    if isinstance(left, Scalar) and isinstance(right, Resident):
        return compare(bench, _MIRRORED[mode], right, left)
    if mode == "NE" and bench.arch is Arch.A2:  # A2's NE is false for NaN
        return combine_bits(bench, "Not", compare(bench, "EQ", left, right))
    layout = joint_layout(left, right)
    a = expand(bench, left, layout)
    b = right if isinstance(right, Scalar) else expand(bench, right, layout)
    if (EQUAL_TYPES if mode == "EQ" else COMPARE_TYPES).allow(a.dtype, bench.arch):
        bits = bench.new(DType.BOOL, layout, "bits")
        count = round_up(bench.size(layout), REPEAT_BYTES // a.dtype.size)
        bench.emit(Compare(bits.window, (a.window, argument(b)), mode, bench.named(count)))
        return bits
    return _compare_i32(bench, mode, a, b) if a.dtype is DType.I32 else _compare_i64(bench, mode, a, b)


def _compare_i32(bench: Bench, mode: str, a: Resident, b: Operand) -> Resident:
    """A2 can only test i32 for equality, but `a >= b` is `max(a, b) == a`."""
    name = "Max" if mode in ("GE", "LT") else "Min"
    extreme = bench.new(a.dtype, a.layout, name)
    name += "s" if isinstance(b, Scalar) else ""
    bench.emit(Elementwise(extreme.window, (a.window, argument(b)), name, bench.count(a.layout)))
    return compare(bench, "EQ" if mode in ("GE", "LE") else "NE", extreme, a)


def _compare_i64(bench: Bench, mode: str, a: Resident, b: Operand) -> Resident:
    truth = bench.new(DType.I32, a.layout, "truth")
    sources = (argument(b), a.window) if mode in ("GT", "LE") else (a.window, argument(b))
    bench.emit(ScalarLoop("equal" if mode == "EQ" else "less", truth.window, sources, bench.count(a.layout)))
    return compare(bench, "EQ", truth, Scalar(int(mode in ("EQ", "LT", "GT")), DType.I32))


def combine_bits(bench: Bench, name: str, *operands: Operand) -> Resident:
    """`And`, `Or` or `Not`, sixteen truth values at a time."""
    layout = joint_layout(*operands)
    sources = tuple(expand_bits(bench, bits, layout).window.as_type(DType.U16) for bits in operands)
    result = bench.new(DType.BOOL, layout, "bits")
    bench.emit(Elementwise(result.window.as_type(DType.U16), sources, name, ceil_div(bench.size(layout), 16)))
    return result


def expand_bits(bench: Bench, bits: Operand, layout: Layout) -> Resident:
    if isinstance(bits, Resident) and bits.layout is layout:
        return bits
    return bench.once(
        bits.scope if isinstance(bits, Resident) else bench.root,
        (bits, layout),
        lambda: to_bits(bench, expand(bench, to_number(bench, bits, DType.F32), layout)),
    )


def to_number(bench: Bench, bits: Operand, dtype: DType) -> Operand:
    """1 or 0."""
    if isinstance(bits, Scalar):
        return Scalar(int(bits.value != 0), dtype)
    return select(bench, bits, Scalar(1, dtype), Scalar(0, dtype))


def to_bits(bench: Bench, number: Resident) -> Resident:
    """For a number that is not negative."""
    return compare(bench, "GT", number, Scalar(0, number.dtype))


def select(bench: Bench, bits: Operand, if_true: Operand, if_false: Operand) -> Resident:
    """For any number. Selecting only moves bits, so A2 does it as the float of the same size."""
    layout = joint_layout(bits, if_true, if_false)
    dtype = if_true.dtype
    mask = expand_bits(bench, bits, layout)
    if isinstance(if_true, Scalar) and isinstance(if_false, Resident):
        mask, if_true, if_false = combine_bits(bench, "Not", mask), if_false, if_true
    a = expand(bench, if_true, layout)
    moved = dtype if SELECT_TYPES.allow(dtype, bench.arch) else _SAME_SIZE_FLOAT.get(dtype.size)
    takes_scalar = isinstance(if_false, Scalar) and (moved is None or dtype in (DType.F16, DType.F32))
    b = argument(if_false if takes_scalar else expand(bench, if_false, layout))
    if moved is None:
        truth = argument(to_number(bench, mask, DType.I32))
        result = bench.new(dtype, layout)
        bench.emit(ScalarLoop("select", result.window, (truth, a.window, b), bench.count(layout)))
    else:
        result = bench.new(dtype, layout)
        sources = (mask.window, a.window.as_type(moved), b if isinstance(b, Scalar) else b.as_type(moved))
        bench.emit(Select(result.window.as_type(moved), sources, bench.count(layout)))
    return result
