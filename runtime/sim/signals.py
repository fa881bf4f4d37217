"""What passes between a cube core and its vector cores: flags, and on 950 results for their UB."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ascforge.ir.dtypes import Array, DType
from ascforge.ir.isa.data import Data
from ascforge.ir.target import Unit
from ascforge.runtime.sim.indices import agreed
from ascforge.runtime.sim.layout import ByteLayout
from ascforge.runtime.sim.local_memory import Cause


class Place(NamedTuple):
    buffer: str
    slot: int
    start: int
    layout: ByteLayout
    dtype: DType


class RemoteWrite(NamedTuple):
    """One write to a vector core's UB. It is put there when a flag that was set after it is taken."""

    place: Place
    data: Data
    cause: Cause | None


class Signals:
    def __init__(self) -> None:
        self.sets: defaultdict[tuple[Unit, int, int], deque[int]] = defaultdict(deque)
        """By receiving unit, vector core and id: for each set, how many writes were posted before it."""
        self.writes: defaultdict[int, deque[RemoteWrite]] = defaultdict(deque)
        self.delivered: defaultdict[int, int] = defaultdict(int)

    def post(self, cube_cores: Sequence[int], sub_block: int, write: RemoteWrite) -> None:
        shape = (len(cube_cores), *write.place.layout.shape)
        data = write.data.map(lambda x: np.broadcast_to(x.copy(), shape))
        for row, core in enumerate(cube_cores):
            own = Data(data.values[row], None if data.junk is None else data.junk[row])
            self.writes[2 * core + sub_block].append(write._replace(data=own))

    def send(self, unit: Unit, cores: Sequence[int], id: int) -> None:
        receiver = Unit.VECTOR if unit is Unit.CUBE else Unit.CUBE
        for end in (end for core in cores for end in _ends(unit, core)):
            self.sets[receiver, end, id].append(self.delivered[end] + len(self.writes[end]))

    def arrived(self, unit: Unit, cores: Sequence[int], id: int) -> list[bool]:
        return [all(self.sets[unit, end, id] for end in _ends(unit, core)) for core in cores]

    def take(self, unit: Unit, cores: Sequence[int], id: int) -> list[RemoteWrite]:
        """Returns what has landed in these cores' UB. Cores that get different places diverge."""
        landed = self._collect(cores, id) if unit is Unit.VECTOR else []
        for end in (end for core in cores for end in _ends(unit, core)):
            self.sets[unit, end, id].popleft()
        return landed

    def _collect(self, cores: Sequence[int], id: int) -> list[RemoteWrite]:
        counts = [max(self.sets[Unit.VECTOR, core, id][0] - self.delivered[core], 0) for core in cores]
        if not any(counts):
            return []
        due = [list(islice(self.writes[core], count)) for core, count in zip(cores, counts, strict=True)]
        kinds: dict[tuple[Place, ...], int] = {}
        agreed(np.array([kinds.setdefault(tuple(p.place for p in own), len(kinds)) for own in due]))
        for core, count in zip(cores, counts, strict=True):
            self.delivered[core] += count
            for _ in range(count):
                self.writes[core].popleft()
        return [_stack(writes) for writes in zip(*due, strict=True)]


def _ends(unit: Unit, core: int) -> tuple[int, ...]:
    return (2 * core, 2 * core + 1) if unit is Unit.CUBE else (core,)


def _stack(writes: Sequence[RemoteWrite]) -> RemoteWrite:
    """One write with a row for each core."""
    values = np.stack([write.data.values for write in writes])
    junk: Array | None = None
    for row, write in enumerate(writes):
        if write.data.junk is not None:
            junk = np.zeros(values.shape, np.bool_) if junk is None else junk
            junk[row] = write.data.junk
    cause = next((write.cause for write in writes if write.cause), None)
    return RemoteWrite(writes[0].place, Data(values, junk), cause)
