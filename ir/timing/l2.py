"""What L2 holds: from one kernel to the next, and within a kernel whose tensors do not all fit.

Both take the cache to drop what was used longest ago.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ascforge.ir.dtypes import Array
from ascforge.ir.expr import CORE, Binary, Expr, evaluate, variables
from ascforge.ir.program import GlobalTensor, Role
from ascforge.ir.timing.accesses import GlobalCopy

_MOST_TOUCHES = 8192
"""Of one copy. Only the start of a longer kernel is replayed."""
_PANELS_IN_CACHE = 16


class _Held(NamedTuple):
    nbytes: float
    dirty: float


class L2Contents:
    """The bytes of each tensor that earlier kernels left in L2, oldest first. `resident` ones start whole."""

    def __init__(
        self, capacity: int, tensors: Mapping[str, GlobalTensor], resident: Iterable[str] = ()
    ) -> None:
        self.capacity, self.tensors = capacity, tensors
        self._held = {name: _Held(tensors[name].type.nbytes, 0) for name in resident}
        self._total = sum(held.nbytes for held in self._held.values())
        self._workspace: dict[str, None] = {}
        """The workspace tensors that kernels have written and that may still be held."""

    def share_of(self, name: str) -> float:
        return min(self._held[name].nbytes / self.tensors[name].type.nbytes, 1) if name in self._held else 0

    def admit(self, used: Mapping[str, float], dirty: Mapping[str, float]) -> float:
        """Makes room for the bytes that a kernel uses, of which it leaves `dirty` to be written back.

        Returns the dirty bytes of earlier kernels that this pushes out.
        """
        for name in dirty:
            self._overwrite(name, used[name])
        kept = min(self.capacity / max(sum(used.values()), 1), 1)
        own, flushed = {}, 0.0
        for name, nbytes in used.items():
            before = self._held.pop(name, _Held(0, 0))
            flushed += before.dirty * (1 - kept)
            left = before.dirty * kept + dirty.get(name, 0)
            own[name] = _Held(max(max(nbytes, before.nbytes) * kept, left), left)
            self._total += own[name].nbytes - before.nbytes
        while self._held and (excess := self._total - self.capacity) >= 1:
            flushed += self._drop(next(iter(self._held)), excess)
        self._held |= own
        self._workspace |= {name: None for name in dirty if self.tensors[name].role is Role.WORKSPACE}
        return flushed

    def _overwrite(self, name: str, nbytes: float) -> None:
        """Workspace tensors share addresses, and bytes that are overwritten in L2 are never written back."""
        new = self.tensors[name]
        if new.role is not Role.WORKSPACE:
            return
        self._workspace = {other: None for other in self._workspace if other in self._held and other != name}
        for other in self._workspace:
            old = self.tensors[other]
            overlap = min(old.offset + old.type.nbytes, new.offset + nbytes) - max(old.offset, new.offset)
            if overlap > 0:
                self._drop(other, overlap)

    def _drop(self, name: str, nbytes: float) -> float:
        """Returns how many of the dropped bytes were dirty."""
        held = self._held[name]
        self._total -= min(nbytes, held.nbytes)
        if nbytes >= held.nbytes:
            return self._held.pop(name).dirty
        dirty = held.dirty * nbytes / held.nbytes
        self._held[name] = _Held(held.nbytes - nbytes, held.dirty - dirty)
        return dirty


class _PanelUse(NamedTuple):
    when: float
    """As a share of the kernel's run."""
    tensor: str
    offset: int
    nbytes: float


def miss_ratios(accesses: Sequence[GlobalCopy], capacity: int) -> dict[str, float]:
    """For each tensor, the share of its copied bytes that L2 does not hold.

    The cores are taken to run in step. The unit is a panel: all that one copy fetches while its inner
    loops walk steadily forward.
    """
    traced = [_touches(access, capacity) for access in accesses if access.moved.any()]
    horizon = min(reach for _, reach in traced)
    cache: OrderedDict[tuple[str, int], float] = OrderedDict()
    touched, missed = Counter[str](), Counter[str]()
    held = 0.0
    for _, tensor, offset, nbytes in sorted(t for touches, _ in traced for t in touches if t.when < horizon):
        touched[tensor] += round(nbytes)
        if (tensor, offset) in cache:
            cache.move_to_end((tensor, offset))
            continue
        missed[tensor] += round(nbytes)
        cache[tensor, offset] = nbytes
        held += nbytes
        while held > capacity:
            held -= cache.popitem(last=False)[1]
    return {tensor: missed[tensor] / total for tensor, total in touched.items() if total}


def _touches(access: GlobalCopy, capacity: int) -> tuple[list[_PanelUse], float]:
    """The copy's panels, and the share of the run that they cover."""
    loops = [level for level in access.nest if level.name]
    busiest = {CORE.name: int(access.moved.argmax())} | {level.name: 0 for level in loops}
    counts = [max(int(evaluate(level.trips, busiest)), 1) for level in loops]
    panel = float(access.moved.max()) / math.prod(counts)
    while len(loops) > 1 and _advances(access.offset, loops[-1].name):
        if panel * counts[-1] > capacity / _PANELS_IN_CACHE:
            break
        loops.pop()
        panel *= counts.pop()
    cores, trips = len(access.moved), math.prod(counts)
    number = np.arange(min(trips, _MOST_TOUCHES // cores))[:, None]
    env: dict[str, Array | int] = {**busiest, CORE.name: np.arange(cores)}
    runs = np.ones((len(number), cores), np.bool_)
    for depth, level in enumerate(loops):
        env[level.name] = number // math.prod(counts[depth + 1 :]) % counts[depth]
        runs &= env[level.name] < evaluate(level.trips, env)
    times, offsets = (
        np.broadcast_to(values, runs.shape)[runs].tolist()
        for values in (number / trips, evaluate(access.offset, env))
    )
    touches = [_PanelUse(when, access.tensor, at, panel) for when, at in zip(times, offsets, strict=True)]
    return touches, len(number) / trips


def _advances(offset: Expr, name: str) -> bool:
    """Whether each trip of this loop reads new bytes. A quotient or a remainder comes back to old ones."""
    if name not in variables(offset):
        return False
    if not isinstance(offset, Binary):
        return True
    sides = (side for side in (offset.left, offset.right) if name in variables(side))
    return offset.op not in "/%" and all(_advances(side, name) for side in sides)
