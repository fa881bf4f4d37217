"""Loops whose count is a run-time size. The trip is a size too, and no such loop can be divided."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from ascforge.compiler.frontend.arrange import range_length
from ascforge.compiler.frontend.tracer.body import RolledBody
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar
from ascforge.compiler.frontend.tracer.size_facts import Counts, bounds_above, least, never_negative, slope_of
from ascforge.ir.dtypes import Array
from ascforge.ir.graph import Node
from ascforge.ir.sizes import bind, dim, dims_of, upper


@dataclass(frozen=True)
class FreeRange:
    """As much of `range` as a loop needs."""

    start: int
    step: int
    count: int

    @staticmethod
    def of(start: int, stop: int, step: int) -> "FreeRange":
        return FreeRange(start, step, range_length(start, stop, step))

    def __getitem__(self, place: int) -> int:
        return self.start + self.step * (place if place >= 0 else self.count + place)

    def __len__(self) -> int:
        return int(self.count)


@dataclass(eq=False)
class FreeBody(RolledBody):
    indices: FreeRange  # type: ignore[assignment]

    @property
    def trips(self) -> int:
        return self.indices.count

    @property
    def counts(self) -> Counts:
        return {self._name: self.trips}

    @property
    def _name(self) -> str:
        return f"#{self.depth}"

    @property
    def _trip(self) -> int:
        return dim(self._name, 0, max(upper(self.trips) - 1, 1))

    def index_values(self) -> Array:
        return np.array([self.indices.start + self.indices.step * self._trip], object)

    def cut(self, trips: Sequence[int], reason: str) -> NoReturn:
        self.unroll(reason)

    def _moves(self, values: Array) -> bool:
        return self._name in dims_of(values.ravel().tolist())

    def _run_of(self, starts: Array, extents: Array) -> tuple[Array, Array, int, int] | None:
        """All blocks are whole, or else each ends no later than one and the same place."""
        runs = [self._one_run(*pair) for pair in zip(starts.flat, extents.flat, strict=True)]
        if not all(runs) or len({run[2:] for run in runs if run}) > 1:
            return None
        firsts, totals, (step, *_), (last, *_) = zip(*filter(None, runs), strict=True)
        first, total = (np.array(x, object).reshape(starts.shape[1:]) for x in (firsts, totals))
        return first, total, step, last

    def _one_run(self, start: int, extent: int) -> tuple[int, int, int, int] | None:
        step, bounds = slope_of(start, self._name), bounds_above(extent)
        limits = [start + bound for bound in bounds if bound != step]
        if step is None or step not in bounds or len(limits) > 1 or self._name in dims_of(limits):
            return None
        first = bind(start, {self._name: 0})
        total = step * self.trips
        if limits and not never_negative(extent - 1, self.counts):
            return None
        covered = least(limits[0] - first, total, {}) if limits else total
        return first, covered, step, covered - total + step

    def settle(self, node: Node, axis: int, extent: SymbolicScalar) -> int:
        """As for a fixed count: an extent that only repeats a block's short tail means the whole block."""
        full = node.shape[axis]
        varies = extent._loops == {self} and self._moves(extent._values)
        if varies and (run := self._one_run(full * self._trip, extent._values.item())):
            self._claims.append((node, axis, run[1]))
            return full
        return extent._size()
