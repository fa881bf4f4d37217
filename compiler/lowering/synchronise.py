"""Turns dependences into flags: a `SetFlag` after the source, and a `WaitFlag` before the sink.

Each dependence of a pool has an id for each slot. It is set and waited for once in every turn, and the way
round through the other dependences keeps a second set from coming before the first wait. One that reaches
into the next turn is set once ahead of all loops, and waited for after them.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ascforge.compiler.lowering.dependences import Pool, joint_use
from ascforge.compiler.lowering.uses import Path, find_uses, insert, map_body
from ascforge.compiler.lowering.writer import Needs
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.isa.sync import Event, Flag, SetFlag, WaitFlag
from ascforge.ir.kernel import Block, Section, Statement, instructions
from ascforge.ir.target import Memory, Pipe


def synchronise(section: Section, pools: Sequence[Pool], needs: Needs) -> Section:
    """
    x_ub = load(...)          wait V_MTE2; x_ub = load(...); set MTE2_V
    t_ub = Exp(x_ub)    ->    wait MTE2_V; t_ub = Exp(x_ub); set V_MTE2
    """
    uses = find_uses(section, needs)
    before: defaultdict[Path, list[Statement]] = defaultdict(list)
    after: defaultdict[Path, list[Statement]] = defaultdict(list)
    primed: list[tuple[Event, int]] = []
    ids: Counter[Event] = Counter()
    for pool in pools:
        groups = [(joint_use(group, uses), section.buffers.get(group[0])) for group in pool.groups]
        for dependence in pool.dependences:
            event, base = dependence.event, ids[dependence.event]
            ids[event] += pool.slots
            if dependence.is_carried:
                primed += [(event, base + slot) for slot in range(pool.slots)]
            for use, buffer in groups:
                index = base + (buffer.slot if buffer and buffer.slot else 0)
                after[(*use.home, use.phases[dependence.source].last)].append(SetFlag(event, index))
                before[(*use.home, use.phases[dependence.sink].first)].append(WaitFlag(event, index))
    for event, count in ids.items():
        if count > event.spare_ids:
            raise PlanError(f"it needs {count} ids of event {event}, more than a core has free")
    body = _fence_scalar_work(insert(section.body, before, after))
    return replace(section, body=(*(SetFlag(*f) for f in primed), *body, *(WaitFlag(*f) for f in primed)))


def _fence_scalar_work(block: Block) -> Block:
    """The vector pipe waits out each stretch of scalar work, so its flags order that work too."""
    result: list[Statement] = []
    for scalar, run in groupby(block, _is_scalar_work):
        if scalar:
            result += [*handshake(Pipe.V, Pipe.S), *run, *handshake(Pipe.S, Pipe.V)]
        else:
            result += [map_body(statement, _fence_scalar_work) for statement in run]
    return tuple(result)


def _is_scalar_work(statement: Statement) -> bool:
    inside = list(instructions([statement]))
    reads_buffers = any(
        i.pipe is Pipe.S and x.memory is Memory.UB for i in inside for x in (*i.reads, *i.writes)
    )
    return reads_buffers and not any(i.pipe is Pipe.V or isinstance(i, Flag) for i in inside)


def handshake(source: Pipe, destination: Pipe) -> Block:
    """`destination` waits here until `source` has done all its earlier work."""
    return SetFlag(Event(source, destination), 0), WaitFlag(Event(source, destination), 0)
