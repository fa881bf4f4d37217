"""The register calls of one elementwise op. They give the same bits as the calls on tensors."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from ascforge.compiler.lowering.registers.writer import LANES, FunctionWriter, Held, Interleaved, dtype_of
from ascforge.compiler.lowering.vector.builder import BYTES
from ascforge.ir import ops
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Graph
from ascforge.ir.isa import formulas
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.calls import MIRRORED_COMPARISONS, scalar_form
from ascforge.ir.isa.registers import (
    NUMBERS,
    REGISTER_TYPES,
    RegCast,
    RegCompare,
    RegElementwise,
    RegSelect,
    RegTruncate,
)
from ascforge.ir.isa.vector_function import register_calls
from ascforge.ir.ops.schema import trace_steps
from ascforge.ir.sizes import Size
from ascforge.ir.tile.nest import Apply, Splat, Term
from ascforge.ir.timing.register_rates import slots_of
from ascforge.ir.value import Value


class _NoRegisterFormError(Exception):
    pass


class RegisterForm(NamedTuple):
    """What an op takes for one register of results."""

    calls: int
    slots: float
    chain: int
    """The most calls that wait for one another."""
    is_16_bit: bool


def register_form(term: Term) -> RegisterForm | None:
    """None for a term that is not an elementwise op with register calls."""
    if not isinstance(term, Apply) or all(isinstance(operand, Splat) for operand in term.operands):
        return None
    return _try_out(term.node.op, term.dtype, tuple(map(_number_or_type, term.operands)))


def _number_or_type(term: Term) -> Scalar | DType:
    if isinstance(term, Splat) and not isinstance(term.value, Size):
        return Scalar(np.asarray(term.value, term.dtype.numpy).item(), term.dtype)
    return term.dtype


@lru_cache(maxsize=4096)
def _try_out(op: str, dtype: DType, operands: tuple[Scalar | DType, ...]) -> RegisterForm | None:
    types = [x if isinstance(x, DType) else x.dtype for x in operands]
    if op == "cast" and types[0] in BYTES:  # UB holds bytes in a wider type already
        operands = (DType.F16 if dtype.is_float else DType.I32,)
    elif not {*types} <= {*NUMBERS, DType.BOOL}:
        return None
    if dtype not in (*NUMBERS, DType.BOOL):
        return None
    writer = FunctionWriter(LANES)
    given = [(writer.new(x),) if isinstance(x, DType) else x for x in operands]
    try:
        result = select_op(writer, op, dtype, given)
    except _NoRegisterFormError:
        return None
    calls, chains = list(register_calls(writer.body)), dict[object, int]()
    for call in calls:
        chains[call.dst] = 1 + max(chains.get(x, 0) for x in call.operands[1:])
    sizes = [x.dtype.size for call in calls for x in call.operands] + [dtype_of(x).size for x in given]
    return RegisterForm(len(calls), sum(map(slots_of, calls)), chains.get(result[0], 0), max(sizes) <= 2)


def select_op(writer: FunctionWriter, op: str, dtype: DType, operands: Sequence[Held]) -> Interleaved:
    if refine := ops.lookup(op).refine:
        return _compose(writer, refine, operands)
    return _bare(writer, op, dtype, operands)


def _compose(writer: FunctionWriter, compose: Callable[..., Value], operands: Sequence[Held]) -> Interleaved:
    given = tuple((x.value, x.dtype) if isinstance(x, Scalar) else x[0].dtype for x in operands)
    return select_steps(writer, _traced(compose, given), operands)[0]


_traced = lru_cache(maxsize=256)(trace_steps)


def select_steps(writer: FunctionWriter, steps: Graph, operands: Sequence[Held]) -> list[Interleaved]:
    values = {node: operands[int(name)] for name, node in steps.inputs.items()}
    for node in steps.nodes:
        if node.constant is not None:
            values[node] = Scalar(node.constant.item(), node.dtype)
        elif node.inputs:
            values[node] = _bare(writer, node.op, node.dtype, [values[operand] for operand in node.inputs])
    return [writer.in_register(values[node]) for node in steps.outputs.values()]


def _bare(writer: FunctionWriter, op: str, dtype: DType, operands: Sequence[Held]) -> Interleaved:
    name = ops.lookup(op).call or ""
    if any(isinstance(x, Scalar) and x.dtype is DType.BOOL for x in operands):
        if name == "EQ" and operands[1] == Scalar(False, DType.BOOL):
            return elementwise(writer, "Not", operands[0])
        raise _NoRegisterFormError
    if op == "cast":
        return writer.in_register(convert(writer, operands[0], dtype))
    if op == "select" and dtype is not DType.BOOL:
        return choose(writer, *operands)
    if name in MIRRORED_COMPARISONS and dtype_of(operands[0]) is not DType.BOOL:
        return _compare(writer, name, *operands)
    if dtype is DType.BOOL:
        name = {"Min": "And", "Max": "Or"}.get(name, name)
    if dtype in REGISTER_TYPES.get(name, ()):
        return _with_scalar(writer, op, name, operands)
    if dtype in (DType.F16, DType.BF16):
        wide = _bare(writer, op, DType.F32, [convert(writer, x, DType.F32) for x in operands])
        return writer.call(RegCast, dtype, wide)
    if dtype is DType.F32 and name.startswith("CAST_"):
        return writer.call(partial(RegTruncate, mode=name), dtype, writer.in_register(operands[0]))
    if dtype is DType.F32 and name in formulas.AS_STEPS:
        return _compose(writer, formulas.AS_STEPS[name], operands)
    raise _NoRegisterFormError


def elementwise(writer: FunctionWriter, name: str, *operands: Held) -> Interleaved:
    return writer.call(partial(RegElementwise, name=name), dtype_of(operands[0]), *operands)


def _with_scalar(writer: FunctionWriter, op: str, name: str, operands: Sequence[Held]) -> Interleaved:
    if isinstance(operands[0], Scalar) and ops.lookup(op).commutes:
        operands = operands[::-1]
    if len(operands) == 2 and isinstance(operands[1], Scalar):
        form, scalar = scalar_form(name, operands[1])
        if form and scalar.dtype in REGISTER_TYPES[form]:
            return elementwise(writer, form, writer.in_register(operands[0]), scalar)
    return elementwise(writer, name, *map(writer.in_register, operands))


def _compare(writer: FunctionWriter, mode: str, left: Held, right: Held) -> Interleaved:
    if isinstance(left, Scalar):
        mode, left, right = MIRRORED_COMPARISONS[mode], writer.in_register(right), left
    return writer.call(partial(RegCompare, mode=mode), DType.BOOL, left, right)


def choose(writer: FunctionWriter, condition: Held, if_true: Held, if_false: Held) -> Interleaved:
    sides = map(writer.in_register, (if_true, if_false))
    return writer.call(RegSelect, dtype_of(if_true), *sides, mask=condition)


def convert(writer: FunctionWriter, value: Held, dtype: DType) -> Held:
    """The graph's `cast`, by way of f32."""
    source = dtype_of(value)
    if source is dtype:
        return value
    if isinstance(value, Scalar) and dtype is DType.F32:
        return Scalar(value.value, dtype)
    if source is DType.BOOL:
        return choose(writer, value, Scalar(1, dtype), Scalar(0, dtype))
    if dtype is DType.BOOL:
        return _compare(writer, "NE", writer.in_register(value), Scalar(0, source))
    wide = value if DType.F32 in (source, dtype) else convert(writer, value, DType.F32)
    return writer.call(RegCast, dtype, writer.in_register(wide))
