"""Plays the flags of a launch, and stamps each access with a vector clock of what has surely finished."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ascforge.ir.errors import KernelError
from ascforge.ir.isa.sync import CROSS_CORE_DEPTH, CROSS_CORE_IDS
from ascforge.ir.target import Pipe, Unit
from ascforge.runtime.checks.trace import Access, Barrier, CrossSet, CrossWait, Label, Set, Trace, Wait

Clock: TypeAlias = tuple[int, ...]
"""For each lane, which is one pipe of one core, how many of its steps have finished."""
Mark: TypeAlias = tuple[int, int]
"""A lane, and the number of a step on it."""

_HARDWARE_IDS = 8
_LANE = {pipe: lane for lane, pipe in enumerate(Pipe)}
# No call runs on ALL, so its lane counts the waits that stop the core from issuing anything.
_ISSUE = _LANE[Pipe.ALL]


class Stamp(NamedTuple):
    access: Access
    member: int
    lane: int
    number: int
    clock: Clock
    drained: int
    """The last step of its own lane that it waits for, if `clock` does not say so already."""


@dataclass
class ClusterGroup:
    """Clusters that took the same steps. A cluster is one core, or a cube core and its vector cores."""

    kernel: str
    members: tuple[Trace, ...]
    clusters: list[tuple[int, ...]] = field(default_factory=list)
    """For each cluster, the position of each member in its trace's `cores`."""
    stamps: list[Stamp] = field(default_factory=list)
    """In an order in which they could have run."""
    hazards: list[KernelError] = field(default_factory=list)
    overruns: list[KernelError] = field(default_factory=list)
    """Flags that are paired but badly timed. The race that often comes with one explains more."""

    def core_name(self, member: int, cluster: int = 0) -> str:
        trace = self.members[member]
        unit = f"{trace.unit.value} " if len(self.members) > 1 else ""
        return f"{unit}core {trace.cores[self.clusters[cluster][member]]}"

    def fault(self, kind: str, message: str, member: int, label: Label, cluster: int = 0) -> KernelError:
        return KernelError(kind, message, f"kernel {self.kernel}, {self.core_name(member, cluster)}, {label}")


def order_steps(kernel: str, traces: Sequence[Trace]) -> list[ClusterGroup]:
    groups = _group(kernel, traces)
    for group in groups:
        _play(group)
    return groups


def _group(kernel: str, traces: Sequence[Trace]) -> list[ClusterGroup]:
    if len({trace.unit for trace in traces}) < 2:
        return [
            ClusterGroup(kernel, (trace,), [(row,) for row in range(len(trace.cores))]) for trace in traces
        ]
    places = {
        (trace.unit, core): (index, row)
        for index, trace in enumerate(traces)
        for row, core in enumerate(trace.cores)
    }
    groups: dict[tuple[int, ...], ClusterGroup] = {}
    for block in sorted({core if unit is Unit.CUBE else core // 2 for unit, core in places}):
        cluster = ((Unit.CUBE, block), (Unit.VECTOR, 2 * block), (Unit.VECTOR, 2 * block + 1))
        indices, rows = zip(*(places[core] for core in cluster), strict=True)
        members = tuple(traces[index] for index in indices)
        groups.setdefault(indices, ClusterGroup(kernel, members)).clusters.append(rows)
    return list(groups.values())


@dataclass
class _FlagQueue:
    """One cross-core flag, from one core to another."""

    pending: deque[tuple[Clock, Label]] = field(default_factory=deque)
    waits: list[Mark] = field(default_factory=list)


_Channels: TypeAlias = defaultdict[tuple[int, int, int], _FlagQueue]
"""By sender, receiver and id."""


def _play(group: ClusterGroup) -> None:
    channels: _Channels = defaultdict(_FlagQueue)
    cores = [_CoreClocks(group, member, channels) for member in range(len(group.members))]
    running = dict(enumerate(core.run() for core in cores))
    while running:
        before = (len(running), sum(core.position for core in cores))
        blocked = {member: wait for member, run in running.items() if (wait := next(run, None))}
        running = {member: running[member] for member in blocked}
        if before == (len(running), sum(core.position for core in cores)):
            (member, wait), *others = blocked.items()
            message = f"it waits for cross-core flag {wait.id}, which is never set"
            for other, held in others[:1]:
                message += (
                    f", while {group.core_name(other)} waits for cross-core flag {held.id} at {held.label}"
                )
            raise group.fault("deadlock", message, member, wait.label)
    for (sender, _, id), channel in channels.items():
        if channel.pending:
            message = f"cross-core flag {id} is set here and never waited for"
            raise group.fault("unpaired flag", message, sender, channel.pending[0][1])


class _CoreClocks:
    def __init__(self, group: ClusterGroup, member: int, channels: _Channels) -> None:
        self.group, self.member, self.channels = group, member, channels
        self.peers = [0] if member else list(range(1, len(group.members)))
        self.base = member * len(Pipe)
        self.position = 0
        self.clocks: list[Clock] = [(0,) * (len(Pipe) * len(group.members))] * len(Pipe)
        self.issued = [0] * len(Pipe)
        self.drained = [0] * len(Pipe)
        self.raised: dict[tuple[int, int, int], tuple[Clock, Set]] = {}
        self.cleared: dict[tuple[int, int, int], Mark] = {}

    def run(self) -> Iterator[CrossWait]:
        """Yields for as long as another core holds it up."""
        for step in self.group.members[self.member].steps:
            if isinstance(step, Access):
                self._access(step)
            elif isinstance(step, Set):
                self._set(step)
            elif isinstance(step, Wait):
                self._wait(step)
            elif isinstance(step, Barrier):
                self._barrier(step)
            elif isinstance(step, CrossSet):
                self._cross_set(step)
            else:
                while not self._cross_wait(step):
                    yield step
            self.position += 1
        for _, step in self.raised.values():
            message = f"{step.event} id {step.id} is set here and never waited for"
            raise self._fault("unpaired flag", f"{message}, so it leaks into the next kernel", step.label)

    def _access(self, step: Access) -> None:
        pipe = _LANE[step.pipe]
        if step.in_order:
            self.drained[pipe] = self.issued[pipe]
        self.issued[pipe] += 1
        stamp = Stamp(
            step, self.member, self.base + pipe, self.issued[pipe], self.clocks[pipe], self.drained[pipe]
        )
        self.group.stamps.append(stamp)

    def _set(self, step: Set) -> None:
        key = self._key(step)
        if key in self.raised:
            message = f"{step.event} id {step.id} is still set from {self.raised[key][1].label}"
            raise self._fault("double set", f"{message}; a WaitFlag is missing", step.label)
        clock = self._finished(key[0])
        lane, number = self.cleared.get(key, (0, 0))
        if clock[lane] < number:
            message = f"nothing holds this set of {step.event} id {step.id} until the last one is waited for"
            self.group.hazards.append(self._fault("double set", message, step.label))
        self.raised[key] = clock, step

    def _wait(self, step: Wait) -> None:
        key = self._key(step)
        if key not in self.raised:
            message = f"it waits for {step.event} id {step.id}, which is not set; a SetFlag is missing"
            raise self._fault("deadlock", message, step.label)
        clock, _ = self.raised.pop(key)
        if step.event.destination is Pipe.S:
            self.cleared[key] = self._stall(clock)
        else:
            pipe = key[1]
            self.issued[pipe] += 1
            self.clocks[pipe] = tuple(map(max, self.clocks[pipe], clock))
            self.cleared[key] = self.base + pipe, self.issued[pipe]

    def _barrier(self, step: Barrier) -> None:
        if step.pipe is Pipe.ALL:
            self._stall(tuple(map(max, *(self._finished(pipe) for pipe in range(len(Pipe))))))
        else:
            self.drained[_LANE[step.pipe]] = self.issued[_LANE[step.pipe]]

    def _cross_set(self, step: CrossSet) -> None:
        self._check_id("cross-core flag", step.id, CROSS_CORE_IDS, step.label)
        if not self.peers:
            raise self._fault("unpaired flag", "this launch has no core of the other kind", step.label)
        clock = self._finished(_LANE[step.pipe])
        for peer in self.peers:
            channel = self.channels[self.member, peer, step.id]
            needed = len(channel.waits) + len(channel.pending) - CROSS_CORE_DEPTH
            if needed >= 0 and not _has_passed(clock, channel.waits[needed : needed + 1]):
                message = (
                    f"cross-core flag {step.id} can be set over {CROSS_CORE_DEPTH} times ahead of its waits"
                )
                self.group.overruns.append(self._fault("double set", message, step.label))
            channel.pending.append((clock, step.label))

    def _cross_wait(self, step: CrossWait) -> bool:
        self._check_id("cross-core flag", step.id, CROSS_CORE_IDS, step.label)
        channels = [self.channels[peer, self.member, step.id] for peer in self.peers]
        if not channels or not all(channel.pending for channel in channels):
            return False
        for channel in channels:
            channel.waits.append(self._stall(channel.pending.popleft()[0]))
        return True

    def _finished(self, pipe: int) -> Clock:
        """What is known once the pipe has done all that it was given."""
        clock, lane = self.clocks[pipe], self.base + pipe
        return (*clock[:lane], self.issued[pipe], *clock[lane + 1 :])

    def _stall(self, clock: Clock) -> Mark:
        """The scalar unit issues every instruction, so all pipes wait when it does."""
        self.issued[_ISSUE] += 1
        known = tuple(map(max, clock, self._finished(_ISSUE)))
        self.clocks = [tuple(map(max, own, known)) for own in self.clocks]
        return self.base + _ISSUE, self.issued[_ISSUE]

    def _key(self, step: Set | Wait) -> tuple[int, int, int]:
        self._check_id(step.event, step.id, _HARDWARE_IDS, step.label)
        return _LANE[step.event.source], _LANE[step.event.destination], step.id

    def _check_id(self, flag: object, id: int, ids: int, label: Label) -> None:
        if not 0 <= id < ids:
            raise self._fault("event id", f"{flag} has ids 0 to {ids - 1}, not {id}", label)

    def _fault(self, kind: str, message: str, label: Label) -> KernelError:
        return self.group.fault(kind, message, self.member, label)


def _has_passed(clock: Clock, marks: Sequence[Mark]) -> bool:
    return any(clock[lane] >= number for lane, number in marks)
