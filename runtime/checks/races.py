"""Finds two accesses to the same bytes, one a write, with no path of flags from one to the other."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ascforge.ir.dtypes import Array
from ascforge.ir.errors import KernelError
from ascforge.ir.target import Memory
from ascforge.runtime.checks.order import ClusterGroup, Stamp
from ascforge.runtime.checks.spans import Pattern, RegionPairs, Spans, are_disjoint, expand, neighbours, reach
from ascforge.runtime.checks.trace import ByteRegion
from ascforge.runtime.checks.unit_flags import check_unit_flags

_SPACE_BYTES = 2**40
"""Memories and allocations are laid end to end, so that one pass checks them all."""


class _RegionUse(NamedTuple):
    group: ClusterGroup
    cluster: int
    stamp: Stamp
    region: ByteRegion
    writes: bool


def check_races(groups: Sequence[ClusterGroup]) -> None:
    for group in groups:
        check_unit_flags(group)
    local, shared = _RegionUses(), _RegionUses()
    written = {
        region.allocation
        for group in groups
        for stamp in group.stamps
        for region in stamp.access.writes
        if region.memory is Memory.GM
    }
    for group in groups:
        for stamp in group.stamps:
            for writes, regions in ((False, stamp.access.reads), (True, stamp.access.writes)):
                for region in regions:
                    if region.memory is not Memory.GM:
                        local.add_local(group, stamp, region, writes)
                    elif region.allocation in written:
                        shared.add_global(group, stamp, region, writes)
    local.check_hulls_first()
    shared.check_rows()


class _RegionUses:
    """Regions in the order in which they ran. A core's own memory is checked once for its whole group."""

    def __init__(self) -> None:
        self.touches: list[_RegionUse] = []
        self.starts: list[int] = []
        self.patterns: list[Pattern] = []
        self.spaces: dict[object, int] = {}

    def add_local(self, group: ClusterGroup, stamp: Stamp, region: ByteRegion, writes: bool) -> None:
        owner = stamp.member if region.sub_block is None else 1 + region.sub_block
        space = (id(group), owner, id(region.memory))
        self.touches.append(_RegionUse(group, 0, stamp, region, writes))
        self.starts.append(self.spaces.setdefault(space, len(self.spaces)) * _SPACE_BYTES + int(region.start))
        self.patterns.append((region.length, region.repeats))

    def add_global(self, group: ClusterGroup, stamp: Stamp, region: ByteRegion, writes: bool) -> None:
        base = self.spaces.setdefault(region.allocation, len(self.spaces)) * _SPACE_BYTES
        cores = len(group.members[stamp.member].cores)
        starts = region.start.tolist() if isinstance(region.start, np.ndarray) else [region.start] * cores
        self.touches += [
            _RegionUse(group, index, stamp, region, writes) for index in range(len(group.clusters))
        ]
        self.starts += [base + starts[rows[stamp.member]] for rows in group.clusters]
        self.patterns += [(region.length, region.repeats)] * len(group.clusters)

    def check_hulls_first(self) -> None:
        """Strided regions are split into rows only where their whole extents would race."""
        if not self.touches:
            return
        starts = np.array(self.starts)
        hulls = Spans(starts, starts + [reach(pattern) for pattern in self.patterns], np.arange(len(starts)))
        doubtful = np.unique(self._unordered(hulls).position)
        if len(doubtful):
            involved = np.searchsorted(doubtful, hulls.starts) < np.searchsorted(doubtful, hulls.ends)
            self._report(self._unordered(expand(starts, self.patterns, np.flatnonzero(involved))))

    def check_rows(self) -> None:
        if self.touches:
            rows = expand(np.array(self.starts), self.patterns, np.arange(len(self.starts)))
            if not are_disjoint(rows):
                self._report(self._unordered(rows))
                if self._folds.any():
                    self._report(self._unordered(rows, atomics_write=False))

    @cached_property
    def _folds(self) -> Array:
        """A number for each kind of atomic store, and 0 for other accesses. Two of a kind need no order."""
        kinds: dict[str | None, int] = {None: 0}
        folds = (t.stamp.access.fold if t.writes else None for t in self.touches)
        return np.array([kinds.setdefault(fold, len(kinds)) for fold in folds])

    @cached_property
    def _columns(self) -> tuple[Array, ...]:
        clocks: dict[tuple[int, ...], int] = {}
        table = [
            (id(group), cluster, lane, number, drained, writes, clocks.setdefault(clock, len(clocks)))
            for group, cluster, (_, _, lane, number, clock, drained), _, writes in self.touches
        ]
        return (*np.array(table).T, np.array(list(clocks)))

    @cached_property
    def _interlocked(self) -> Array:
        """Unit flags order these between M and FIX, as `check_unit_flags` has made sure."""
        return np.array(
            [t.stamp.access.unit_flag and t.region.memory is Memory.L0C for t in self.touches], bool
        )

    def _unordered(self, spans: Spans, *, atomics_write: bool = True) -> RegionPairs:
        """Atomic stores that count as reads are each held against the plain stores around all of them."""
        group, cluster, lane, number, drained, writes, clock, clocks = self._columns
        found, folds = [], self._folds
        for earlier, later, position in neighbours(spans, (writes != 0) & (atomics_write | (folds == 0))):
            together = (group[earlier] == group[later]) & (cluster[earlier] == cluster[later])
            step, other = number[earlier], number[later]
            queued = (lane[earlier] == lane[later]) & ((drained[later] >= step) | (step == other))
            queued |= (lane[earlier] != lane[later]) & self._interlocked[earlier] & self._interlocked[later]
            racing = ~(together & (queued | (clocks[clock[later], lane[earlier]] >= step)))
            racing &= (folds[earlier] == 0) | (folds[earlier] != folds[later])
            found.append((earlier[racing], later[racing], position[racing]))
        return RegionPairs(*(np.concatenate(column) for column in zip(*found, strict=True)))

    def _report(self, races: RegionPairs) -> None:
        if len(races.later):
            first = np.argmin(races.later)
            position = int(races.position[first]) % _SPACE_BYTES
            raise _race(self.touches[races.earlier[first]], self.touches[races.later[first]], position)


def _race(earlier: _RegionUse, later: _RegionUse, position: int) -> KernelError:
    first, second = earlier.stamp.access, later.stamp.access
    other = earlier.group.core_name(earlier.stamp.member, earlier.cluster)
    if other != later.group.core_name(later.stamp.member, later.cluster):
        who, remedy = other, "nothing orders the two cores"
    elif first.pipe is second.pipe:
        who, remedy = first.pipe.value, f"a PipeBarrier<PIPE_{first.pipe.value}> is missing"
    else:
        who, remedy = first.pipe.value, f"a {first.pipe.value}_{second.pipe.value} flag is missing"
    verbs = ["writes" if touch.writes else "reads" for touch in (later, earlier)]
    place = later.region.allocation or later.region.memory.value
    message = (
        f"{second.pipe.value} {verbs[0]} byte {position} of {place}, "
        f"which {who} {verbs[1]} at {first.label}; {remedy}"
    )
    return later.group.fault("race", message, later.stamp.member, second.label, later.cluster)
