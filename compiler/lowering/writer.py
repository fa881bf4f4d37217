"""Collects the buffers and statements of one section while its instructions are selected."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, Var, round_up
from ascforge.ir.isa.base import Window
from ascforge.ir.kernel import Buffer, If, Let, Loop, Section, Statement, instructions
from ascforge.ir.names import Names
from ascforge.ir.sizes import Size, upper
from ascforge.ir.target import Memory, Unit


@dataclass
class Needs:
    """What the passes that finish a section cannot tell from its instructions. All keys are names."""

    slots: dict[str, int] = field(default_factory=dict)
    """For the buffers that do not take the section's usual number."""
    families: dict[str, str] = field(default_factory=dict)
    """Buffers of one family take turns at the same bytes, as two products do at L0."""
    carried: set[str] = field(default_factory=set)
    """Buffers of the vector pipe whose values outlive the trips of every loop."""
    scratch: set[str] = field(default_factory=set)
    """Global tensors that a core reads back after it has written them."""
    most_trips: dict[str, int] = field(default_factory=dict)
    """For loops whose count is not constant."""


class SectionWriter:
    """Writes straight-line intent. Slots, addresses and flags are added by later passes."""

    def __init__(self, unit: Unit, cores: int) -> None:
        self.unit = unit
        self.cores = cores
        self.names = Names()
        self.buffers: dict[str, Buffer] = {}
        self.needs = Needs()
        self.block: list[Statement] = []

    def buffer(self, label: str, memory: Memory, dtype: DType, elements: int) -> Window:
        name = self.names.fresh(label, f"_{memory.value.lower()}")
        self.buffers[name] = Buffer(
            name, memory, dtype, round_up(upper(elements) * dtype.size, memory.alignment)
        )
        return self.buffers[name].window

    def discard(self, name: str) -> None:
        """Takes back a buffer that no statement uses."""
        del self.buffers[name]
        self.names.release(name)

    def emit(self, *statements: Statement) -> None:
        self.block += statements

    def let(self, name: str, value: Expr) -> Expr:
        """Names a value, unless it is a number or a name already."""
        if isinstance(value, int | Var):
            return value
        var = Var(self.names.fresh(name))
        self.emit(Let(var, value))
        return var

    def constant(self, name: str, value: int) -> Var:
        var = Var(self.names.fresh(name).upper())
        self.emit(Let(var, value))
        return var

    @contextmanager
    def into(self, block: list[Statement]) -> Iterator[list[Statement]]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    @contextmanager
    def loop(self, name: str, count: Expr, most: int | None = None) -> Iterator[Expr]:
        """Yields the index. A single trip needs no loop."""
        if count == 1:
            yield 0
            return
        var = Var(self.names.fresh(name))
        with self.into([]) as body:
            yield var
        self.emit(Loop(var, count, tuple(body)))
        if len({instruction.pipe for instruction in instructions(body)}) == 1:  # no slot is named after it
            self.names.release(var.name)
        elif most or isinstance(count, Size):
            self.needs.most_trips[var.name] = upper(most or cast(int, count))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.into([]) as body:
            yield
        if not isinstance(condition, int):
            self.emit(*([If(condition, tuple(body))] if body else []))
        elif condition:
            self.emit(*body)

    def finish(self) -> Section:
        return Section(self.unit, self.cores, dict(self.buffers), tuple(self.block))
