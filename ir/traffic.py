"""How many bytes of global memory a kernel touches, and how many it copies."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from ascforge.ir.dtypes import Array
from ascforge.ir.errors import VerifyError
from ascforge.ir.expr import CORE, Expr, evaluate, variables
from ascforge.ir.isa.base import Instruction
from ascforge.ir.isa.copies import DataCopy, DataCopyPad
from ascforge.ir.isa.cube import Fixpipe
from ascforge.ir.isa.cube_loads import Nd2Nz
from ascforge.ir.isa.scalar import ReadScalar
from ascforge.ir.kernel import Block, If, Kernel, Let, Loop, Section, Statement, instructions
from ascforge.ir.program import GlobalTensor
from ascforge.ir.target import BLOCK_BYTES, Memory

_TRIPS_AT_ONCE = 2**16


def footprint_bytes(kernel: Kernel, tensors: Mapping[str, GlobalTensor]) -> int:
    """Each global tensor that the kernel touches, counted once."""
    return sum(tensors[name].type.nbytes for name in set(kernel.params))


def moved_bytes(kernel: Kernel) -> int:
    """Every copy between global memory and a core. A branch on loaded data counts as taken."""
    return sum(map(_section_bytes, with_assumed_values(kernel).sections))


def with_assumed_values(kernel: Kernel) -> Kernel:
    """For modelling only: each loaded length is followed by a `Let` of the value that is assumed for it."""

    def fixed(block: Block) -> Iterator[Statement]:
        for s in block:
            yield replace(s, body=tuple(fixed(s.body))) if isinstance(s, Loop | If) else s
            if isinstance(s, ReadScalar) and s.assumed:
                yield Let(s.var, s.assumed)

    found = (x for section in kernel.sections for x in instructions(section.body))
    if not any(isinstance(x, ReadScalar) and x.assumed for x in found):
        return kernel
    return replace(kernel, sections=tuple(replace(s, body=tuple(fixed(s.body))) for s in kernel.sections))


def copied_bytes(instruction: Instruction) -> Expr:
    """The bytes that one instruction moves to or from global memory."""
    if all(window.memory is not Memory.GM for window in (*instruction.reads, *instruction.writes)):
        return 0
    match instruction:
        case ReadScalar():
            return instruction.src.dtype.size
        case DataCopy():
            return instruction.count * instruction.src.dtype.size // BLOCK_BYTES * BLOCK_BYTES
        case DataCopyPad():
            return instruction.rows * instruction.row_bytes
        case Nd2Nz():
            return instruction.rows * instruction.columns * instruction.src.dtype.size
        case Fixpipe():
            return instruction.m * instruction.n * instruction.dst.dtype.size
    raise VerifyError(f"the traffic of {type(instruction).__name__} is not known")


@dataclass(frozen=True)
class _CountedBlock:
    """A loop or a branch, cut down to the copies in it and to what their sizes depend on."""

    head: Loop | If
    steps: tuple["_Step", ...]
    needs: frozenset[str]


_Step: TypeAlias = "_CountedBlock | Let | Expr"


@dataclass(frozen=True)
class _Visits:
    """The ways in which a block is reached: one entry for each, with how often it happens."""

    values: dict[str, Array]
    times: Array

    def evaluate(self, expr: Expr) -> Array:
        return np.broadcast_to(evaluate(expr, self.values), self.times.shape)

    def knows(self, expr: Expr) -> bool:
        return variables(expr) <= self.values.keys()

    def merged(self, names: frozenset[str], times: Array) -> "_Visits":
        """Entries that agree on `names` become one, so all the whole tiles are counted at once."""
        reached = times > 0
        values = {name: value[reached] for name, value in self.values.items() if name in names}
        group = np.zeros(np.count_nonzero(reached), np.int64)
        for value in values.values():
            group = group * len(group) + np.unique(value, return_inverse=True)[1]
            group = np.unique(group, return_inverse=True)[1]
        first = np.unique(group, return_index=True)[1]
        totals = np.zeros(len(first), np.int64)
        np.add.at(totals, group, times[reached])
        return _Visits({name: value[first] for name, value in values.items()}, totals)


def _section_bytes(section: Section) -> int:
    cores = _Visits({CORE.name: np.arange(section.cores)}, np.ones(section.cores, np.int64))
    return _total(_prune(section.body)[0], cores)


def _prune(block: Block) -> tuple[tuple[_Step, ...], frozenset[str]]:
    """The steps that bear on traffic, and the outer variables that they need."""
    steps: list[_Step] = []
    needs: set[str] = set()
    for statement in reversed(block):
        if isinstance(statement, Let) and statement.var.name in needs:
            steps.append(statement)
            needs = needs - {statement.var.name} | variables(statement.value)
        elif isinstance(statement, Loop | If):
            inner, inner_needs = _prune(statement.body)
            if inner:
                steps.append(_CountedBlock(statement, inner, inner_needs))
                if isinstance(statement, Loop):
                    needs |= inner_needs - {statement.var.name} | variables(statement.count)
                else:
                    needs |= inner_needs | variables(statement.condition)
        elif isinstance(statement, Instruction) and (size := copied_bytes(statement)) != 0:
            steps.append(size)
            needs |= variables(size)
    return tuple(reversed(steps)), frozenset(needs)


def _total(steps: tuple[_Step, ...], visits: _Visits) -> int:
    total = 0
    for step in steps:
        if isinstance(step, _CountedBlock):
            total += sum(_total(step.steps, inner) for inner in _enter(step, visits))
        elif not isinstance(step, Let):
            total += int(visits.evaluate(step) @ visits.times)
        elif visits.knows(step.value):
            visits = _Visits({**visits.values, step.var.name: visits.evaluate(step.value)}, visits.times)
    return total


def _enter(region: _CountedBlock, visits: _Visits) -> Iterator[_Visits]:
    head = region.head
    if isinstance(head, If):
        taken = visits.evaluate(head.condition) != 0 if visits.knows(head.condition) else 1
        yield visits.merged(region.needs, visits.times * taken)
    elif head.var.name not in region.needs:
        yield visits.merged(region.needs, visits.times * visits.evaluate(head.count))
    else:
        yield from _trips(head, visits.merged(region.needs | variables(head.count), visits.times))


def _trips(loop: Loop, visits: _Visits) -> Iterator[_Visits]:
    """Trips whose copies differ in size are evaluated as arrays, a batch at a time."""
    counts = np.maximum(visits.evaluate(loop.count), 0)
    ends = np.cumsum(counts)
    for start in range(0, int(counts.sum()), _TRIPS_AT_ONCE):
        trips = np.arange(start, min(start + _TRIPS_AT_ONCE, ends[-1]))
        entry = np.searchsorted(ends, trips, side="right")
        values = {name: value[entry] for name, value in visits.values.items()}
        yield _Visits({**values, loop.var.name: trips - (ends - counts)[entry]}, visits.times[entry])
