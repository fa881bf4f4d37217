"""Separates dependent vector calls on A2, where they would otherwise overlap in the pipe."""

from collections.abc import Mapping
from dataclasses import replace

from ascforge.compiler.lowering.synchronise import handshake
from ascforge.compiler.lowering.uses import find_uses, insert, with_paths
from ascforge.ir.expr import variables
from ascforge.ir.isa.arrange import CreateVecIndex
from ascforge.ir.isa.base import Instruction
from ascforge.ir.isa.sync import PipeBarrier
from ascforge.ir.kernel import Block, Buffer, Comment, If, Loop, Section, Statement, instructions
from ascforge.ir.target import Pipe

_Accesses = frozenset[tuple[str, bool]]
"""Buffer names, each with whether it is written."""


def place_barriers(section: Section) -> Section:
    """
    t_ub = Exp(x_ub)               t_ub = Exp(x_ub)
    y_ub = Abs(t_ub)       ->      PipeBarrier<PIPE_V>(); y_ub = Abs(t_ub)
    """
    return replace(section, body=_separate(_fence_index_seeds(section), frozenset(), section.buffers)[0])


def _fence_index_seeds(section: Section) -> Block:
    """The scalar unit writes the first block of a `CreateVecIndex`, and no vector barrier holds it back.

    So it has to wait for the vector calls that had those bytes before.
    """
    seeds = [(path, s.dst.name) for path, s in with_paths(section.body) if isinstance(s, CreateVecIndex)]
    uses = find_uses(section) if seeds else {}
    fences = {
        path: handshake(Pipe.V, Pipe.S)
        for path, seeded in seeds
        if uses[seeded].loop is not None
        or any(
            use.start < path and _share_bytes(section.buffers[name], section.buffers[seeded])
            for name, use in uses.items()
        )
    }
    return insert(section.body, fences, {}) if fences else section.body


def _separate(block: Block, pending: _Accesses, buffers: Mapping[str, Buffer]) -> tuple[Block, _Accesses]:
    result: list[Statement] = []
    for statement in block:
        accesses = _accesses(statement)
        if _is_one_step(statement):
            if any(_clash(a, b, buffers) for a in accesses for b in pending):
                position = len(result) - bool(result and isinstance(result[-1], Comment))
                result.insert(position, PipeBarrier(Pipe.V))
                pending = frozenset()
            pending |= accesses
        elif isinstance(statement, Loop | If):
            body, left = _separate(statement.body, pending, buffers)
            if isinstance(statement, Loop):
                body, left = _separate(statement.body, pending | left, buffers)
            statement = replace(statement, body=body)
            pending |= left
        result.append(statement)
    return tuple(result), pending


def _is_one_step(statement: Statement) -> bool:
    """One call, or a loop of calls that fill separate parts of one buffer."""
    if not isinstance(statement, Loop):
        return isinstance(statement, Instruction)
    inside = list(instructions(statement.body))
    written = [window for instruction in inside for window in instruction.writes]
    return (
        all(instruction.pipe is Pipe.V for instruction in inside)
        and len({window.name for window in written}) == 1
        and all(statement.var.name in variables(window.offset) for window in written)
    )


def _accesses(statement: Statement) -> _Accesses:
    return frozenset(
        (window.name, written)
        for instruction in instructions([statement])
        if instruction.pipe is Pipe.V
        for windows, written in ((instruction.reads, False), (instruction.writes, True))
        for window in windows
    )


def _clash(a: tuple[str, bool], b: tuple[str, bool], buffers: Mapping[str, Buffer]) -> bool:
    return (a[1] or b[1]) and _share_bytes(buffers[a[0]], buffers[b[0]])


def _share_bytes(x: Buffer, y: Buffer) -> bool:
    assert x.address is not None and y.address is not None
    return x.address < y.address + y.nbytes and y.address < x.address + x.nbytes
