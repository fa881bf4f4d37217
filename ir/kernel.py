"""The kernel IR: buffers with addresses, rolled loops, and instructions over windows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.expr import Expr, Var
from ascforge.ir.graph import Graph, Origin
from ascforge.ir.isa.base import Instruction, Window
from ascforge.ir.sizes import Dim, bind
from ascforge.ir.target import Memory, Unit


@dataclass(frozen=True)
class Buffer:
    """Bytes of one core's memory. A double buffer has two slots, one after the other."""

    name: str
    memory: Memory
    dtype: DType
    slot_bytes: int
    """A multiple of the memory's alignment."""
    address: int | None = None
    slots: int = 1
    slot: Var | None = None
    """The variable that picks the slot; its `Let` comes before every use of the buffer."""

    @property
    def nbytes(self) -> int:
        return self.slot_bytes * self.slots

    @property
    def window(self) -> Window:
        return Window(self.name, self.memory, self.dtype)


@dataclass(frozen=True)
class Let:
    """Names a value for the rest of its block. One that is a plain int is printed as a constant."""

    var: Var
    value: Expr


@dataclass(frozen=True)
class Loop:
    """Runs `body` for `var` from 0 up to `count`."""

    var: Var
    count: Expr
    body: "Block"


@dataclass(frozen=True)
class If:
    """Runs `body` unless `condition` is 0."""

    condition: Expr
    body: "Block"


@dataclass(frozen=True)
class Comment:
    """Ties the steps after it to an op. The text may hold the user's names, unescaped."""

    text: str


Statement: TypeAlias = Instruction | Let | Loop | If | Comment
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Section:
    """What the cores of one kind run. `CORE` counts them from 0."""

    unit: Unit
    cores: int
    buffers: Mapping[str, Buffer]
    body: Block

    def used_bytes(self, memory: Memory) -> int:
        ends = ((b.address or 0) + b.nbytes for b in self.buffers.values() if b.memory is memory)
        return max(ends, default=0)


@dataclass(frozen=True)
class Kernel:
    """One launch. A mix kernel has a cube section and then a vector section with twice the cores."""

    name: str
    sections: tuple[Section, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    """`reads` and then `writes` are the kernel's parameters: names of global tensors."""
    reference: Graph
    """What it computes. Inputs and outputs are named after global tensors and hold as many elements
    as they do, in the same order; weights appear as constants."""
    origins: tuple[Origin, ...]
    """The model's ops that it covers."""
    space: Shape
    tile: Shape
    """The iteration space, and one tile's extent along each of its axes."""
    notes: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()
    """Those of `writes` whose old values it needs. It may read them, and leave part of them as they are."""
    sizes: tuple[Dim, ...] = ()
    """The run-time sizes that it takes after its pointers."""

    @property
    def unit(self) -> str:
        return self.sections[0].unit.value if len(self.sections) == 1 else "mix"

    @property
    def blocks(self) -> int:
        """The launch's block count."""
        return self.sections[0].cores

    @property
    def params(self) -> tuple[str, ...]:
        return self.reads + self.writes

    def at(self, sizes: Mapping[str, int]) -> "Kernel":
        """For one value of each run-time size, which a `Let` then names."""
        lets = tuple(Let(Var(size.identifier), sizes[size.name]) for size in self.sizes)
        sections = tuple(replace(s, cores=bind(s.cores, sizes), body=lets + s.body) for s in self.sections)
        space, tile = bind((self.space, self.tile), sizes)
        reference = self.reference.at(sizes)
        return replace(self, sections=sections, reference=reference, space=space, tile=tile, sizes=())


def walk(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, outer before inner, in program order."""
    for statement in block:
        yield statement
        if isinstance(statement, Loop | If):
            yield from walk(statement.body)


def map_statements(block: Block, change: Callable[[Statement], Statement]) -> Block:
    """`change` gets each statement that is no loop or branch, however deep it lies."""
    return tuple(
        replace(x, body=map_statements(x.body, change)) if isinstance(x, Loop | If) else change(x)
        for x in block
    )


def instructions(block: Sequence[Statement]) -> Iterator[Instruction]:
    return (statement for statement in walk(block) if isinstance(statement, Instruction))
