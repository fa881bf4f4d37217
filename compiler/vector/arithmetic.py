"""Elementwise ops: the schema's own call where the chip has it, and an exact substitute where not."""

import math

import numpy as np

from ascforge.compiler.vector.arrange import call_broadcasting, expand
from ascforge.compiler.vector.bench import Bench, Layout, Operand, Resident, argument, joint_layout
from ascforge.compiler.vector.convert import cast, convert, to_f32, wrap
from ascforge.compiler.vector.logic import combine_bits, compare, select, to_bits
from ascforge.ir import ops
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Node
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.calls import CALLS
from ascforge.ir.isa.scalar import ScalarLoop
from ascforge.ir.isa.vector import Elementwise, HighLevel
from ascforge.ir.target import Arch

_COMMUTATIVE = ("add", "mul", "maximum", "minimum")
_CAN_OVERFLOW = ("add", "sub", "mul", "div", "abs", "prelu")
_SIGN_BIT = -(2**31)


def apply(bench: Bench, node: Node, operands: list[Operand]) -> Resident:
    if not any(isinstance(operand, Resident) for operand in operands):
        operands = [_in_buffer(bench, operands[0]), *operands[1:]]
    first, call = operands[0], ops.lookup(node.op).call
    if node.op == "cast":
        assert isinstance(first, Resident)
        return convert(bench, first, node.dtype)
    if node.op == "select":
        return choose_by_bits(bench, *operands)
    assert call is not None
    if node.dtype is DType.BOOL:
        return _truth(bench, call, operands)
    if node.dtype.is_float and _needs_f32(bench, call, node.dtype):
        return cast(bench, compute(bench, node.op, [to_f32(bench, x) for x in operands]), node.dtype)
    result = compute(bench, node.op, operands)
    return wrap(bench, result, node.dtype) if node.op in _CAN_OVERFLOW else result


def _in_buffer(bench: Bench, value: Operand) -> Resident:
    if value.dtype is DType.BOOL:
        return to_bits(bench, expand(bench, to_f32(bench, value), Layout.SCALAR))
    return expand(bench, value, Layout.SCALAR)


def _needs_f32(bench: Bench, call: str, dtype: DType) -> bool:
    if call == "Prelu":
        return dtype is DType.BF16
    return call not in CALLS or not CALLS[call].types.allow(dtype, bench.arch)


def choose_by_bits(bench: Bench, bits: Operand, if_true: Operand, if_false: Operand) -> Resident:
    if if_true.dtype is DType.BOOL:
        return to_bits(bench, select(bench, bits, to_f32(bench, if_true), to_f32(bench, if_false)))
    return select(bench, bits, if_true, if_false)


def _truth(bench: Bench, call: str, operands: list[Operand]) -> Resident:
    left, right = operands
    if left.dtype is DType.BOOL:
        if call in ("And", "Min", "Or", "Max"):
            return combine_bits(bench, "And" if call in ("And", "Min") else "Or", left, right)
        if call == "EQ" and isinstance(right, Scalar) and not right.value:
            return combine_bits(bench, "Not", left)
    if left.dtype in (DType.BOOL, DType.BF16):
        left, right = to_f32(bench, left), to_f32(bench, right)
    return compare(bench, call, left, right)


def compute(bench: Bench, op: str, operands: list[Operand]) -> Resident:
    """A numeric op whose operands need no widening."""
    call = ops.lookup(op).call
    assert call is not None
    if op == "prelu":
        return _prelu(bench, *operands)
    if call not in CALLS:
        return _round(bench, call, expand(bench, operands[0], joint_layout(*operands)))
    if len(operands) == 2 and not CALLS[call].scratch:
        return _binary(bench, op, call, operands[0], operands[1])
    if not CALLS[call].types.allow(operands[0].dtype, bench.arch):
        assert op == "abs", f"{call} does not take {operands[0].dtype}"
        negated = compute(bench, "mul", [*operands, Scalar(-1, operands[0].dtype)])
        return compute(bench, "maximum", [*operands, negated])
    return _counted(bench, call, [expand(bench, x, joint_layout(*operands)) for x in operands])


def _counted(bench: Bench, call: str, operands: list[Operand], role: str = "") -> Resident:
    """The count form, for tensors that share a layout."""
    layout = joint_layout(*operands)
    result = bench.new(operands[0].dtype, layout, role)
    sources = tuple(map(argument, operands))
    if CALLS[call].scratch:
        nbytes = CALLS[call].scratch * bench.writer.buffers[result.window.name].slot_bytes
        scratch = bench.buffer(DType.U8, nbytes, "scratch")
        bench.emit(HighLevel(result.window, sources, call, scratch, bench.count(layout)))
    else:
        bench.emit(Elementwise(result.window, sources, call, bench.count(layout)))
    return result


def _binary(bench: Bench, op: str, call: str, left: Operand, right: Operand, role: str = "") -> Resident:
    dtype, layout = left.dtype, joint_layout(left, right)
    if isinstance(left, Scalar) and op in _COMMUTATIVE:
        left, right = right, left
    if not CALLS[call].types.allow(dtype, bench.arch):
        sources = tuple(
            x if isinstance(x, Scalar) else expand(bench, x, layout).window for x in (left, right)
        )
        result = bench.new(dtype, layout)
        bench.emit(ScalarLoop(op, result.window, sources, bench.count(layout)))
        return result
    if isinstance(left, Resident) and isinstance(right, Scalar):
        name, scalar = _scalar_form(call, right)
        if name and CALLS[name].types.allow(dtype, bench.arch):
            return _counted(bench, name, [left, scalar], role)
    if op == "div" and dtype.is_integer:
        # The chip promises nothing for a zero divisor, where the graph promises 0.
        quotient = _counted(bench, call, [expand(bench, x, layout) for x in (left, right)], "quotient")
        if isinstance(right, Scalar) and right.value:
            return quotient
        return select(bench, compare(bench, "NE", right, Scalar(0, dtype)), quotient, Scalar(0, dtype))
    if CALLS[call].types.allow(dtype, bench.arch, strided=True):
        return call_broadcasting(bench, call, left, right, role)
    return _counted(bench, call, [expand(bench, x, layout) for x in (left, right)], role)


def _scalar_form(call: str, scalar: Scalar) -> tuple[str | None, Scalar]:
    """A2 has no `Subs` or `Divs`, so those become other calls where that changes no bit."""
    value, dtype = scalar.value, scalar.dtype
    assert isinstance(value, int | float)
    if call == "Sub" and (dtype.is_float or value != dtype.extremes[0]):
        return "Adds", Scalar(-float(value) if dtype.is_float else -value, dtype)
    if call == "Div" and dtype.is_float and abs(math.frexp(value)[0]) == 0.5:
        with np.errstate(over="ignore"):
            if float(dtype.numpy.type(1 / value)) == 1 / value:
                return "Muls", Scalar(1 / value, dtype)
    return CALLS[call].with_scalar, scalar


def _prelu(bench: Bench, x: Operand, slope: Operand) -> Resident:
    """Selects rather than blends, which keeps -0, infinities and NaN for every slope."""
    layout = joint_layout(x, slope)
    x = expand(bench, x, layout)
    if isinstance(slope, Scalar) and x.dtype.is_float:
        return _counted(bench, "LeakyRelu", [x, slope])
    if CALLS["Prelu"].types.allow(x.dtype, bench.arch):
        return _counted(bench, "Prelu", [x, expand(bench, slope, layout)])
    scaled = _binary(bench, "mul", "Mul", x, slope, "scaled")
    return select(bench, compare(bench, "GE", x, Scalar(0, x.dtype)), x, scaled)


def _round(bench: Bench, mode: str, x: Resident) -> Resident:
    whole = cast(bench, x, DType.F32, mode)
    if bench.arch is Arch.A2:  # its Cast gives +0 where the answer is -0, so the sign is copied over
        sign_bit = expand(bench, Scalar(_SIGN_BIT, DType.I32), x.layout)
        sign = bench.new(DType.F32, x.layout, "sign")
        a, b, c, d = (value.window.as_type(DType.U16) for value in (x, sign_bit, sign, whole))
        halves = bench.count(x.layout) * 2
        bench.emit(Elementwise(c, (a, b), "And", halves), Elementwise(d, (d, c), "Or", halves))
    return whole
