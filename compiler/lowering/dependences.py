"""Finds what one pipe has to wait for on another, in local buffers and in global scratch alike.

Buffers that change pipes at the same points form a *group*, which is synchronised as one. Groups that are
never live together take turns in a *pool*, and share its slots, its bytes and its flag ids.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

from ascforge.compiler.lowering.uses import Phase, Use, find_uses
from ascforge.compiler.lowering.writer import Needs
from ascforge.ir.errors import VerifyError
from ascforge.ir.isa.sync import Event
from ascforge.ir.kernel import Section
from ascforge.ir.target import Memory


@dataclass(frozen=True)
class Dependence:
    """The phase `sink` reads what the phase `source` wrote, or overwrites what it read or wrote."""

    source: int
    sink: int
    event: Event

    @property
    def is_carried(self) -> bool:
        """Whether the sink is that of the next turn."""
        return self.sink <= self.source


@dataclass
class Pool:
    dependences: tuple[Dependence, ...]
    slots: int
    family: str | None
    """None for a pool that admits no second group."""
    groups: list[list[str]] = field(default_factory=list)


def find_dependences(phases: tuple[Phase, ...], *, repeats: bool) -> tuple[Dependence, ...]:
    """Readers do not wait for one another. A writer waits for them, and through them for the last writer."""
    found: dict[tuple[int, Event], Dependence] = {}
    writer: list[int] = []
    readers: list[int] = []
    for sink in (*range(len(phases)),) * (1 + repeats):
        phase = phases[sink]
        for source in (readers or writer) if phase.writes else writer:
            if phases[source].pipe is not phase.pipe:
                event = Event(phases[source].pipe, phase.pipe)
                found.setdefault((source, event), Dependence(source, sink, event))
        writer, readers = ([sink], []) if phase.writes else (writer, [*readers, sink])
    return tuple(found.values())


def find_pools(section: Section, needs: Needs, depth: int) -> list[Pool]:
    """`depth` is the slots of a buffer that is filled afresh in a loop, unless `needs` says otherwise."""
    uses = find_uses(section, needs)
    groups: list[tuple[Pool, list[str]]] = []
    for name, use in uses.items():
        if not use.crosses_pipes:
            continue
        if not _in_turn(use):
            raise VerifyError(f"one statement uses {name} from two pipes")
        kind = _pool_for(name, use, section, needs, depth)
        for other, group in groups:
            if other == kind and _may_join(name, group, uses, section):
                group.append(name)
                break
        else:
            groups.append((kind, [name]))
    pools: list[Pool] = []
    for kind, group in groups:
        use = joint_use(group, uses)
        for pool in pools:
            alike = kind.family is not None and replace(pool, groups=[]) == kind
            if alike and not any(use.overlaps(joint_use(other, uses)) for other in pool.groups):
                pool.groups.append(group)
                break
        else:
            pools.append(replace(kind, groups=[group]))
    return pools


def joint_use(group: Iterable[str], uses: Mapping[str, Use]) -> Use:
    first, *rest = (uses[name] for name in group)
    phases = (
        replace(same[0], first=min(phase.first for phase in same), last=max(phase.last for phase in same))
        for same in zip(first.phases, *(use.phases for use in rest), strict=True)
    )
    return replace(first, phases=tuple(phases)) if rest else first


def _pool_for(name: str, use: Use, section: Section, needs: Needs, depth: int) -> Pool:
    """An empty pool that would suit the buffer. UB is scarce, so all that repeats there is one family."""
    buffer = section.buffers.get(name)
    repeats = use.loop is not None or name in needs.families
    dependences = find_dependences(use.phases, repeats=repeats)
    if buffer is None or not repeats or not use.phases[0].writes:
        return Pool(dependences, 1, None)
    family = needs.families.get(name, "UB" if buffer.memory is Memory.UB else None)
    return Pool(dependences, buffer.slots if buffer.slot else needs.slots.get(name, depth), family)


def _may_join(name: str, group: list[str], uses: Mapping[str, Use], section: Section) -> bool:
    ours, theirs = (
        (
            uses[x].home,
            [phase.pipe for phase in uses[x].phases],
            x in section.buffers and section.buffers[x].slot,
        )
        for x in (name, group[0])
    )
    return ours == theirs and _in_turn(joint_use([*group, name], uses))


def _in_turn(use: Use) -> bool:
    return all(earlier.last < later.first for earlier, later in pairwise(use.phases))
