"""Elementwise ops: the schema's own call where the chip has it, and an exact substitute where not."""

from collections.abc import Sequence

from ascforge.compiler.lowering.vector.arrange import call_broadcasting, copy_window, expand
from ascforge.compiler.lowering.vector.builder import (
    Layout,
    Operand,
    UbValue,
    VectorBuilder,
    argument,
    joint_layout,
)
from ascforge.compiler.lowering.vector.convert import cast, convert, to_f32, wrap
from ascforge.compiler.lowering.vector.logic import combine_bits, compare, select, to_bits
from ascforge.compiler.lowering.vector.words import SIGN_BIT, by_parts, ordered_low, to_i64
from ascforge.ir import ops
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Graph, Node
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.calls import CALLS, scalar_form
from ascforge.ir.isa.scalar import ScalarLoop
from ascforge.ir.isa.vector import Elementwise, HighLevel
from ascforge.ir.ops.schema import trace_steps
from ascforge.ir.target import REPEAT_BYTES, Arch


def apply(
    builder: VectorBuilder, node: Node, operands: list[Operand], spent: Sequence[UbValue] = ()
) -> UbValue:
    """Nothing reads the `spent` operands afterwards, so a single call may leave its result in one."""
    if not any(isinstance(operand, UbValue) for operand in operands):
        operands = [_in_buffer(builder, operands[0]), *operands[1:]]
    schema = ops.lookup(node.op)
    if schema.refine:
        given = [(x.value, x.dtype) if isinstance(x, Scalar) else x.dtype for x in operands]
        return apply_steps(builder, trace_steps(schema.refine, given), operands)[0]
    single = node.dtype is DType.F32 and schema.call in CALLS and schema.call != "Prelu"
    builder.spent = list(spent) if single else []
    result = _apply_call(builder, node, operands)
    builder.spent = []
    return result


def apply_steps(
    builder: VectorBuilder, steps: Graph, operands: Sequence[Operand], in_place: bool = False
) -> list[UbValue]:
    """Selects ops that each have a call.

    `in_place`, each result replaces the operand of its position, which no later step may read.
    """
    values = {node: operands[int(name)] for name, node in steps.inputs.items()}
    replaced = {node: operands[int(name)] for name, node in steps.outputs.items() if in_place}
    for node in steps.nodes:
        if node.constant is not None:
            values[node] = Scalar(node.constant.item(), node.dtype)
        elif node.inputs and (mode := ops.lookup(node.op).call or "").startswith("CAST_"):
            wanted = {user.dtype if user.op == "cast" else node.dtype for user in steps.users(node)}
            dtype = wanted.pop() if wanted in ({DType.I32}, {DType.I64}) else node.dtype
            fraction = values[node.inputs[0]]
            assert isinstance(fraction, UbValue)
            values[node] = cast(builder, fraction, dtype, mode)
        elif node.inputs:
            builder.spent = [place] if isinstance(place := replaced.get(node), UbValue) else []
            values[node] = _apply_call(builder, node, [values[operand] for operand in node.inputs])
    builder.spent = []
    results = [value for node in steps.outputs.values() if isinstance(value := values[node], UbValue)]
    for result, place in zip(results, operands, strict=True) if in_place else ():
        if isinstance(place, UbValue) and result != place:  # it took several calls
            copy_window(builder, place.window, result.window, builder.count(place.layout))
    return results


def _apply_call(builder: VectorBuilder, node: Node, operands: list[Operand]) -> UbValue:
    first, call = operands[0], ops.lookup(node.op).call
    if node.op == "cast":
        assert isinstance(first, UbValue)
        return convert(builder, first, node.dtype)
    if node.op == "select":
        return _choose_by_bits(builder, *operands)
    assert call is not None
    if node.dtype is DType.BOOL:
        return _truth(builder, call, operands)
    if node.dtype.is_float and _needs_f32(builder, call, node.dtype):
        return cast(builder, compute(builder, node.op, [to_f32(builder, x) for x in operands]), node.dtype)
    result = compute(builder, node.op, operands)
    return wrap(builder, result, node.dtype) if ops.lookup(node.op).wraps else result


def _in_buffer(builder: VectorBuilder, value: Operand) -> UbValue:
    if value.dtype is DType.BOOL:
        return to_bits(builder, expand(builder, to_f32(builder, value), Layout.SCALAR))
    return expand(builder, value, Layout.SCALAR)


def _needs_f32(builder: VectorBuilder, call: str, dtype: DType) -> bool:
    if call == "Prelu":
        return dtype is DType.BF16
    return call not in CALLS or not CALLS[call].types.allow(dtype, builder.arch)


def _choose_by_bits(builder: VectorBuilder, bits: Operand, if_true: Operand, if_false: Operand) -> UbValue:
    if if_true.dtype is DType.BOOL:
        return to_bits(builder, select(builder, bits, to_f32(builder, if_true), to_f32(builder, if_false)))
    return select(builder, bits, if_true, if_false)


def _truth(builder: VectorBuilder, call: str, operands: list[Operand]) -> UbValue:
    left, right = operands
    if left.dtype is DType.BOOL:
        if call in ("And", "Min", "Or", "Max"):
            return combine_bits(builder, "And" if call in ("And", "Min") else "Or", left, right)
        if call == "EQ" and isinstance(right, Scalar) and not right.value:
            return combine_bits(builder, "Not", left)
    if left.dtype in (DType.BOOL, DType.BF16):
        left, right = to_f32(builder, left), to_f32(builder, right)
    return compare(builder, call, left, right)


def compute(builder: VectorBuilder, op: str, operands: list[Operand]) -> UbValue:
    """A numeric op whose operands need no widening."""
    call = ops.lookup(op).call
    assert call is not None
    if op == "prelu":
        return _prelu(builder, *operands)
    if call in ("And", "Or"):  # sixteen bits at a time, which is all that A2 has
        return by_parts(builder, call, DType.U16, joint_layout(*operands), *operands)
    if call in ("ShiftLeft", "ShiftRight"):
        return _shift(builder, op, call, *operands)
    if call not in CALLS:
        return _round(builder, call, expand(builder, operands[0], joint_layout(*operands)))
    if len(operands) == 2 and not CALLS[call].scratch:
        return _binary(builder, op, call, operands[0], operands[1])
    if not CALLS[call].types.allow(operands[0].dtype, builder.arch):
        assert op == "abs", f"{call} does not take {operands[0].dtype}"
        negated = compute(builder, "sub", [Scalar(0, operands[0].dtype), *operands])
        return compute(builder, "maximum", [*operands, negated])
    return _counted(builder, call, [expand(builder, x, joint_layout(*operands)) for x in operands])


def _counted(builder: VectorBuilder, call: str, operands: list[Operand], role: str = "") -> UbValue:
    """The count form, for tensors that share a layout."""
    layout = joint_layout(*operands)
    result = (builder.new if CALLS[call].scratch else builder.result)(operands[0].dtype, layout, role)
    sources = tuple(map(argument, operands))
    if CALLS[call].scratch:
        # 950 keeps the steps in registers, so there all but `Power` get the least that they may.
        unused = builder.arch is Arch.A950 and call != "Power"
        each = REPEAT_BYTES if unused else builder.writer.buffers[result.window.name].slot_bytes
        nbytes = CALLS[call].scratch * each
        scratch = builder.buffer(DType.U8, nbytes, "scratch")
        builder.emit(HighLevel(result.window, sources, call, scratch, builder.count(layout)))
    else:
        builder.emit(Elementwise(result.window, sources, call, builder.count(layout)))
    return result


def _binary(
    builder: VectorBuilder, op: str, call: str, left: Operand, right: Operand, role: str = ""
) -> UbValue:
    dtype, layout = left.dtype, joint_layout(left, right)
    if isinstance(left, Scalar) and ops.lookup(op).commutes:
        left, right = right, left
    if not CALLS[call].types.allow(dtype, builder.arch):
        if call in ("Max", "Min"):
            return select(
                builder, compare(builder, "GT" if call == "Max" else "LT", left, right), left, right
            )
        if call in ("Add", "Sub"):
            return _add_i64(builder, call, left, right)
        return _one_by_one(builder, op, left, right)
    if isinstance(left, UbValue) and isinstance(right, Scalar):
        name, scalar = scalar_form(call, right)
        if name and CALLS[name].types.allow(dtype, builder.arch):
            return _counted(builder, name, [left, scalar], role)
    if op == "div" and dtype.is_integer:
        # The chip promises nothing for a zero divisor, where the graph promises 0.
        quotient = _counted(builder, call, [expand(builder, x, layout) for x in (left, right)], "quotient")
        if isinstance(right, Scalar) and right.value:
            return quotient
        return select(builder, compare(builder, "NE", right, Scalar(0, dtype)), quotient, Scalar(0, dtype))
    if CALLS[call].types.allow(dtype, builder.arch, strided=True):
        return call_broadcasting(builder, call, left, right, role)
    return _counted(builder, call, [expand(builder, x, layout) for x in (left, right)], role)


def _one_by_one(builder: VectorBuilder, op: str, *operands: Operand) -> UbValue:
    layout = joint_layout(*operands)
    sources = tuple(x if isinstance(x, Scalar) else expand(builder, x, layout).window for x in operands)
    result = builder.result(operands[0].dtype, layout)
    builder.emit(ScalarLoop(op, result.window, sources, builder.count(layout)))
    return result


def _add_i64(builder: VectorBuilder, call: str, left: Operand, right: Operand) -> UbValue:
    """`Add` or `Sub` of each word, and then of what the low words carry or borrow."""
    layout = joint_layout(left, right)
    words = by_parts(builder, call, DType.I32, layout, left, right)
    before, after = ordered_low(builder, left), ordered_low(builder, words)
    wrapped = compare(builder, "LT" if call == "Add" else "GT", after, before)
    carry = to_i64(
        builder, select(builder, wrapped, Scalar(2.0**32, DType.F32), Scalar(0, DType.F32)), layout
    )
    return by_parts(builder, call, DType.I32, layout, words, carry)


def _shift(builder: VectorBuilder, op: str, call: str, x: Operand, amount: Operand) -> UbValue:
    """The vector unit takes one amount for all lanes. Its signed left shift would keep the sign."""
    known = amount.value if isinstance(amount, Scalar) else None
    if x.dtype is not DType.I32 or not isinstance(known, int) or not 0 <= known < 32:
        return _one_by_one(builder, op, x, amount)
    assert isinstance(x, UbValue)
    dtype = DType.U32 if call == "ShiftLeft" else DType.I32
    return _counted(builder, call, [x.as_type(dtype), Scalar(known, dtype)]).as_type(DType.I32)


def _prelu(builder: VectorBuilder, x: Operand, slope: Operand) -> UbValue:
    """Selects rather than blends, which keeps -0, infinities and NaN for every slope."""
    layout = joint_layout(x, slope)
    x = expand(builder, x, layout)
    if isinstance(slope, Scalar) and x.dtype.is_float:
        return _counted(builder, "LeakyRelu", [x, slope])
    if CALLS["Prelu"].types.allow(x.dtype, builder.arch):
        return _counted(builder, "Prelu", [x, expand(builder, slope, layout)])
    scaled = _binary(builder, "mul", "Mul", x, slope, "scaled")
    return select(builder, compare(builder, "GE", x, Scalar(0, x.dtype)), x, scaled)


def _round(builder: VectorBuilder, mode: str, x: UbValue) -> UbValue:
    whole = cast(builder, x, DType.F32, mode)
    if builder.arch is Arch.A2:  # its Cast gives +0 where the answer is -0, so the sign is copied over
        sign_bit = expand(builder, Scalar(SIGN_BIT, DType.I32), x.layout)
        sign = builder.new(DType.F32, x.layout, "sign")
        a, b, c, d = (value.window.as_type(DType.U16) for value in (x, sign_bit, sign, whole))
        halves = builder.count(x.layout) * 2
        builder.emit(Elementwise(c, (a, b), "And", halves), Elementwise(d, (d, c), "Or", halves))
    return whole
