"""Ties the lines of a kernel's source to its instructions and to the model's ops."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ascforge.codegen.emit import emit_kernel
from ascforge.ir.isa.base import Instruction
from ascforge.ir.kernel import Block, Comment, If, Kernel, Loop, Statement
from ascforge.ir.program import LoweredProgram
from ascforge.ir.target import Unit

_MARK = Comment("listing mark")


@dataclass(frozen=True)
class Step:
    """An instruction that touches data, as a flag or a barrier does not."""

    instruction: Instruction
    unit: Unit
    lines: tuple[int, int]
    """Its first line and the one after its last, counted from 0."""
    op: int | None
    """A place in the kernel's origins."""
    comment: str
    """The nearest one before it, by which the time model names it."""
    loops: tuple[Loop, ...]


@dataclass
class Listing:
    lines: list[str]
    steps: list[Step] = field(default_factory=list)
    line_ops: dict[int, int] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        steps = [
            {"text": s.instruction.describe(), "pipe": s.instruction.pipe.value, "lines": s.lines, "op": s.op}
            for s in self.steps
        ]
        line_ops = [self.line_ops.get(number, -1) for number in range(len(self.lines))]
        return {"lines": self.lines, "line_ops": line_ops, "steps": steps}


def list_kernel(kernel: Kernel, program: LoweredProgram) -> Listing:
    """Prints the kernel a second time with a mark around every statement, to learn where each one lands."""
    lines = emit_kernel(kernel, program).splitlines()
    sections = tuple(replace(section, body=_marked(section.body)) for section in kernel.sections)
    marks = _find_marks(emit_kernel(replace(kernel, sections=sections), program).splitlines(), lines)
    ops = {f"{origin.op} ({origin.where})": place for place, origin in reversed([*enumerate(kernel.origins)])}
    listing = Listing(lines)
    for section in kernel.sections:
        _Reader(listing, marks, ops, section.unit).read(section.body)
    return listing


def _marked(block: Block) -> Block:
    def around(statement: Statement) -> tuple[Statement, ...]:
        if isinstance(statement, Loop | If):
            statement = replace(statement, body=_marked(statement.body))
        return _MARK, statement, _MARK

    return tuple(itertools.chain.from_iterable(map(around, block)))


def _find_marks(marked: list[str], lines: list[str]) -> Iterator[int]:
    """For each mark, the number of the real line after it. Only marks and blank lines tell the two apart."""
    numbers = [*(number for number, line in enumerate(lines) if line), len(lines)]
    seen = 0
    for line in filter(None, marked):
        if line == lines[numbers[seen]]:
            seen += 1
        else:
            yield numbers[seen]


@dataclass
class _Reader:
    listing: Listing
    marks: Iterator[int]
    ops: Mapping[str, int]
    unit: Unit
    comment: str = ""
    op: int | None = None
    start: int = 0
    """The line of that op's comment."""

    def read(self, block: Block, loops: tuple[Loop, ...] = ()) -> None:
        """An op's comment holds until the next op's: a reduction goes on folding after its loop."""
        for statement in block:
            first = next(self.marks)
            if isinstance(statement, Comment):
                self.comment = statement.text
                if statement.text in self.ops:
                    self.op, self.start = self.ops[statement.text], first
            elif isinstance(statement, Loop | If):
                self.read(statement.body, (*loops, statement) if isinstance(statement, Loop) else loops)
            end = next(self.marks)
            if isinstance(statement, Instruction) and (statement.reads or statement.writes):
                self._add_step(statement, first, end - (not self.listing.lines[end - 1]), loops)

    def _add_step(self, instruction: Instruction, first: int, end: int, loops: tuple[Loop, ...]) -> None:
        self.listing.steps.append(Step(instruction, self.unit, (first, end), self.op, self.comment, loops))
        if self.op is not None:
            self.listing.line_ops |= dict.fromkeys(range(self.start, end), self.op)
