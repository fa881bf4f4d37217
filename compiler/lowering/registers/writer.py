"""Collects the calls of one vector function, each with a new register, and then shares the registers out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

from ascforge.ir.dtypes import DType
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.registers import RegDuplicate, Register, RegisterCall, RegisterOperand, RegMask
from ascforge.ir.isa.vector_function import (
    DATA_REGISTERS,
    MASK_REGISTERS,
    HardwareLoop,
    RegisterBlock,
    RegisterStatement,
    VectorFunction,
    register_calls,
)
from ascforge.ir.names import Names

LANES = 64
"""Of a register of 32-bit values."""

Interleaved: TypeAlias = tuple[Register, ...]
"""A value in each of the rows that one trip works on, or in one register if the rows share it."""
Held: TypeAlias = Interleaved | Scalar
MakeRegisterCall: TypeAlias = Callable[[Register, tuple[RegisterOperand, ...], Register], RegisterCall]


def dtype_of(value: Held) -> DType:
    return value.dtype if isinstance(value, Scalar) else value[0].dtype


def _in_row(value: Held, row: int) -> Register | Scalar:
    return value if isinstance(value, Scalar) else value[row % len(value)]


class FunctionWriter:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.prologue: list[RegisterStatement] = []
        self.body = self.block = list[RegisterStatement]()
        self.label = "value"
        """What new registers are named after."""
        self._count = 0
        self._constants: dict[str, Register] = {}
        self.all = self.mask = self.new(DType.BOOL, "all")

    def new(self, dtype: DType, label: str | None = None, row: int = 0, lanes: int | None = None) -> Register:
        self._count += 1
        name = label or self.label
        if dtype.size == 2 and self.lanes == LANES and not name.endswith(dtype.short):
            name += f" {dtype.short}"
        return Register(self._count, dtype, lanes or self.lanes, name + " b" * row)

    @contextmanager
    def into(self, block: list[RegisterStatement], mask: Register) -> Iterator[None]:
        outer = self.block, self.mask, self.label
        self.block, self.mask = block, mask
        try:
            yield
        finally:
            self.block, self.mask, self.label = outer

    def call(self, make: MakeRegisterCall, dtype: DType, *operands: Held, mask: Held = ()) -> Interleaved:
        """Once for each row in which the operands differ."""
        rows = max(len(x) for x in (*operands, mask, (self.mask,)) if not isinstance(x, Scalar))
        results = tuple(self.new(dtype, row=row) for row in range(rows))
        for row, result in enumerate(results):
            lanes = _in_row(mask or (self.mask,), row)
            assert isinstance(lanes, Register)
            self.block.append(make(result, tuple(_in_row(x, row) for x in operands), lanes))
        return results

    def in_register(self, value: Held) -> Interleaved:
        """A scalar is spread once, ahead of the loops."""
        if not isinstance(value, Scalar):
            return value
        if repr(value) not in self._constants:
            self._constants[repr(value)] = register = self.new(value.dtype, "constant")
            self.prologue.append(RegDuplicate(register, (value,), None))
        return (self._constants[repr(value)],)

    def finish(self) -> VectorFunction:
        block = (*self.prologue, *self.body)
        if any(call.mask == self.all for call in register_calls(block)):
            block = (RegMask(self.all, (), None), *block)
        return VectorFunction(_share_registers(block))


def _share_registers(block: RegisterBlock) -> RegisterBlock:
    """
    Mul(mul, x, x); Mul(mul2, mul, x)      ->      Mul(mul, x, x); Mul(mul, mul, x)

    A value takes a free register of its own label, and one of another label only when registers run short.
    """
    ends: dict[Register, int] = {}
    _find_ends(block, 0, ends, set())
    names, given = Names(), dict[Register, Register]()
    holders: dict[Register, Register] = {}
    """For each register of the result, the value that it was last given to."""

    def give(value: Register, now: int, *, declared_in_place: bool) -> Register:
        is_mask = value.dtype is DType.BOOL
        free = [x for x, last in holders.items() if x.dtype is value.dtype and ends.get(last, -1) <= now]
        used = sum((x.dtype is DType.BOOL) == is_mask for x in holders)
        if used < (MASK_REGISTERS // 2 if is_mask else DATA_REGISTERS * 3 // 4):
            free = [x for x in free if holders[x].name == value.name]
        if free and not declared_in_place:
            chosen = max(free, key=lambda x: ends.get(holders[x], -1))
        else:
            suffix = "" if value.lanes == 1 else "_mask" if is_mask else "_reg"
            chosen = replace(value, name=names.fresh(value.name, suffix))
        if not declared_in_place:
            holders[chosen] = value
        return chosen

    clock = iter(range(sum(1 for _ in register_calls(block))))

    def renamed(statement: RegisterStatement) -> RegisterStatement:
        if isinstance(statement, HardwareLoop):
            return replace(statement, body=tuple(map(renamed, statement.body)))
        if not isinstance(statement, RegisterCall):
            return statement
        now, dst = next(clock), statement.dst
        if isinstance(dst, Register):
            if dst not in given:
                given[dst] = give(dst, now, declared_in_place=dst.lanes == 1)
            dst = given[dst]
        sources = tuple(given[x] if isinstance(x, Register) else x for x in statement.sources)
        return replace(statement, dst=dst, sources=sources, mask=statement.mask and given[statement.mask])

    return tuple(map(renamed, block))


def _find_ends(
    block: Sequence[RegisterStatement], now: int, ends: dict[Register, int], made: set[Register]
) -> int:
    """The number of the last call that needs each value. One from outside a loop is needed all through it."""
    for statement in block:
        if isinstance(statement, HardwareLoop):
            outer, start = set(made), now
            now = _find_ends(statement.body, now, ends, made)
            ends |= {value: now for value in outer if ends.get(value, -1) >= start}
        elif isinstance(statement, RegisterCall):
            ends |= {x: now for x in statement.operands[1:] if isinstance(x, Register)}
            if isinstance(statement.dst, Register):
                made.add(statement.dst)
            now += 1
    return now
