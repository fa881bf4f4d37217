"""Ties the lines of a kernel's source to its instructions and to the model's ops."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ascforge.codegen.cpp_text import comment
from ascforge.codegen.emit import emit_kernel
from ascforge.codegen.parts import ends_part
from ascforge.codegen.vector_function import FunctionPrinter, print_functions
from ascforge.ir import ops
from ascforge.ir.graph import Node
from ascforge.ir.isa.base import Instruction
from ascforge.ir.isa.vector_function import VectorFunction
from ascforge.ir.kernel import Block, Comment, If, Kernel, Loop, Statement, walk
from ascforge.ir.program import LoweredProgram
from ascforge.ir.target import Memory, Unit

_MARK = Comment("listing mark")


@dataclass(frozen=True)
class Step:
    """An instruction that touches data, as a flag or a barrier does not."""

    instruction: Instruction
    unit: Unit
    lines: tuple[int, int]
    """Its first line and the one after its last, counted from 0."""
    op: int | None
    """The op that it serves, as a place in the kernel's origins."""
    comment: str
    """The nearest one before it, by which the time model names it."""
    scopes: tuple[Loop | If, ...]
    part: int
    """Of a shared launch."""
    function: Mapping[int, int | None]
    """If it calls a vector function: the lines of that function's calls, each with its op."""

    @property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(scope for scope in self.scopes if isinstance(scope, Loop))


@dataclass
class Listing:
    lines: list[str]
    steps: list[Step] = field(default_factory=list)
    comments: dict[int, int] = field(default_factory=dict)
    """The op that each of these lines announces."""

    def to_json(self) -> dict[str, Any]:
        steps = [
            {
                "text": s.instruction.describe(),
                "pipe": s.instruction.pipe.value,
                "lines": s.lines,
                "op": s.op,
                "part": s.part,
                "function": list(s.function.items()),
            }
            for s in self.steps
        ]
        return {"lines": self.lines, "comments": self.comments, "steps": steps}


def list_kernel(kernel: Kernel, program: LoweredProgram) -> Listing:
    """Prints the kernel a second time with a mark around every statement, to learn where each one lands.

    With run-time sizes that is the kernel as it is emitted, which takes them as arguments.
    """
    program = program.emitted
    kernel = next(launch for launch in program.kernels if launch.name == kernel.name)
    lines = emit_kernel(kernel, program).splitlines()
    sections = tuple(replace(section, body=_marked(section.body)) for section in kernel.sections)
    marks = _find_marks(emit_kernel(replace(kernel, sections=sections), program).splitlines(), lines)
    listing = Listing(lines)
    for section in kernel.sections:
        start = len(listing.steps)
        reader = _Reader(
            listing, marks, _op_places(kernel), section.unit, print_functions(section, kernel.name)
        )
        reader.read(section.body)
        listing.steps[start:] = _follow_data(listing.steps[start:], reader.after_load, kernel)
    return listing


def commented_ops(kernel: Kernel) -> tuple[int | None, ...]:
    """Launches of equal code that agree in this too have the same listing, but for names."""
    places = _op_places(kernel)
    statements = (statement for section in kernel.sections for statement in walk(section.body))
    return tuple(places.get(statement.text) for statement in statements if isinstance(statement, Comment))


def _op_places(kernel: Kernel) -> dict[str, int]:
    return {str(origin): place for place, origin in reversed([*enumerate(kernel.origins)])}


def _follow_data(steps: list[Step], after_load: list[bool], kernel: Kernel) -> list[Step]:
    """An op's operands are loaded and prepared before its comment, and its result may be stored long after.

    So a step that only readies data serves the next step to read it, and a store the last one to write it.
    """
    gathers, found = _gathered_tensors(kernel), [step.op for step in steps]
    writer: dict[str, int] = {}
    for number, step in enumerate(steps):
        reads, writes = step.instruction.reads, step.instruction.writes
        makers = [found[writer[window.name]] for window in reads if window.name in writer]
        if gathered := [gathers[w.name] for w in reads if w.memory is Memory.GM and w.name in gathers]:
            found[number] = gathered[0]
        elif any(window.memory is Memory.GM for window in writes):
            found[number] = next(iter(makers), None)
        elif after_load[number] and step.op not in makers:
            found[number] = None
        writer |= {window.name: number for window in writes if window.memory is not Memory.GM}
    reader: dict[str, int | None] = {}
    only = 0 if len(kernel.origins) == 1 else None
    for number in reversed(range(len(steps))):
        instruction = steps[number].instruction
        if found[number] is None:
            served = (reader.get(window.name) for window in instruction.writes)
            found[number] = next((op for op in served if op is not None), only)
        first = next(iter(steps[number].function.values()), found[number])
        reader |= {window.name: first for window in instruction.reads}
    return [replace(step, op=op) for step, op in zip(steps, found, strict=True)]


def _gathered_tensors(kernel: Kernel) -> dict[str, int]:
    """A gather has no call but the loads of its table and its indices."""
    graph, places, gathered = kernel.reference, _op_places(kernel), {}
    names: dict[Node, str] = {node: name for name, node in graph.inputs.items()} | graph.names
    for gather in (node for node in graph.nodes if node.op == "gather" and str(node.origin) in places):
        for operand, *_ in map(ops.view_chain, gather.inputs):
            if operand in names:
                gathered[names[operand]] = places[str(gather.origin)]
    return gathered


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
    functions: Mapping[int, FunctionPrinter]
    part: int = 0
    comment: str = ""
    op: int | None = None
    loaded: bool = False
    after_load: list[bool] = field(default_factory=list)
    """For each step, whether a vector core has loaded something since the last op's comment."""

    def read(self, block: Block, scopes: tuple[Loop | If, ...] = ()) -> None:
        """An op's comment holds until the next op's: a reduction goes on folding after its loop."""
        for statement in block:
            first = next(self.marks)
            if isinstance(statement, Loop | If):
                self.read(statement.body, (*scopes, statement))
            end = next(self.marks)
            if ends_part(statement):
                self.part, self.op = self.part + 1, None
            if isinstance(statement, Comment):
                self.comment = statement.text
                if statement.text in self.ops:
                    self.op, self.loaded = self.ops[statement.text], False
                    self.listing.comments |= {n: self.op for n in range(first, end) if self.listing.lines[n]}
            if isinstance(statement, Instruction) and (statement.reads or statement.writes):
                self._add_step(statement, first, end - (not self.listing.lines[end - 1]), scopes)

    def _add_step(
        self, instruction: Instruction, first: int, end: int, scopes: tuple[Loop | If, ...]
    ) -> None:
        function = self._read_function(instruction) if isinstance(instruction, VectorFunction) else {}
        step = Step(instruction, self.unit, (first, end), self.op, self.comment, scopes, self.part, function)
        self.listing.steps.append(step)
        self.loaded |= self.unit is Unit.VECTOR and any(w.memory is Memory.GM for w in instruction.reads)
        self.after_load.append(self.loaded)

    def _read_function(self, function: VectorFunction) -> dict[int, int | None]:
        """The loads before its first comment belong to that op too. The call counts as its last op's."""
        definition = self.functions[id(function)].definition()
        body = list(enumerate(definition, self.listing.lines.index(definition[0])))[
            definition.index("") + 1 :
        ]
        announced = {_unwrapped(comment(text)): op for text, op in self.ops.items()}
        calls: dict[int, int | None] = {}
        first = None
        for is_comment, group in itertools.groupby(body, lambda line: line[1].lstrip().startswith("//")):
            lines = dict(group)
            if not is_comment:
                calls |= {n: self.op for n, x in lines.items() if not x.endswith(("{", "}"))}
            elif (op := announced.get(_unwrapped(lines.values()))) is not None:
                if first is None:
                    first, calls = op, dict.fromkeys(calls, op)
                self.op, self.loaded = op, False
                self.listing.comments |= dict.fromkeys(lines, op)
        return calls


def _unwrapped(lines: Iterable[str]) -> str:
    return "".join(word for line in lines for word in line.split()[1:])
