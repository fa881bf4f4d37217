"""Collects the buffers and statements of one section while a plan is lowered."""

from collections.abc import Iterator
from contextlib import contextmanager

from ascforge.ir.dtypes import DType
from ascforge.ir.expr import CORE, Expr, Var, chunks, round_up
from ascforge.ir.isa.base import Window
from ascforge.ir.kernel import Buffer, If, Let, Loop, Section, Statement, instructions
from ascforge.ir.names import Names
from ascforge.ir.target import Memory, Unit


class SectionWriter:
    """Writes straight-line intent. Slots, addresses and flags are added by later passes."""

    def __init__(self, unit: Unit, cores: int) -> None:
        self.unit = unit
        self.cores = cores
        self.names = Names()
        self.buffers: dict[str, Buffer] = {}
        self.block: list[Statement] = []

    def buffer(self, label: str, memory: Memory, dtype: DType, elements: int) -> Window:
        name = self.names.fresh(label, f"_{memory.value.lower()}")
        self.buffers[name] = Buffer(name, memory, dtype, round_up(elements * dtype.size, memory.alignment))
        return self.buffers[name].window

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
    def loop(self, name: str, count: Expr) -> Iterator[Expr]:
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

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.into([]) as body:
            yield
        if not isinstance(condition, int):
            self.emit(If(condition, tuple(body)))
        elif condition:
            self.emit(*body)

    def share(self, tiles: int) -> Expr:
        """How many tiles this core gets when they are dealt out in turn: `CORE + step * cores`."""
        return tiles // self.cores if tiles % self.cores == 0 else chunks(tiles - CORE, self.cores)

    def finish(self) -> Section:
        return Section(self.unit, self.cores, dict(self.buffers), tuple(self.block))
