"""A nest cut into two-dimensional tiles. Along every other axis a tile is one element thick."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.target import BLOCK_BYTES
from ascforge.ir.tile.nest import Axes, Load, Nest

MAX_GAP_BYTES = 2**32 - 1
"""Between two rows of one copy, in global memory."""
_MAX_RUN_STRIDE = 8
"""Up to this stride, copying the elements in between costs less than a burst for each."""


def lanes(nest: Nest) -> int:
    """What rows are padded to, in elements, so that those of every dtype start on a block."""
    nodes = (*(term.node for term in nest.terms), *(store.node for store in nest.stores))
    # A truth value that stays in UB is a bit, which has no rows of its own.
    in_memory = {load.node for load in nest.loads} | {store.node for store in nest.stores}
    sizes = (node.dtype.size for node in nodes if node.dtype is not DType.BOOL or node in in_memory)
    return BLOCK_BYTES // min(4, *sizes)


@dataclass(frozen=True)
class Tile:
    nest: Nest
    rows: int | None
    columns: int | None
    """The two axes that a tile spans. Columns are adjacent in UB."""
    height: int
    width: int
    lanes: int
    max_cores: int
    share: int | None = None
    """If set, each core takes one run of this length along the one axis that cores share, and tiles it.
    Otherwise the tiles are dealt out in turn."""

    @property
    def pitch(self) -> int:
        return round_up(self.width, self.lanes)

    def size(self, axis: int | None) -> int:
        if axis is None:
            return 1
        return self.height if axis == self.rows else self.width if axis == self.columns else 1

    @cached_property
    def trips(self) -> dict[int, int]:
        """How many tiles lie along each axis that has more than one."""
        counts = {axis: ceil_div(extent, self.size(axis)) for axis, extent in self.nest.extents.items()}
        return {axis: count for axis, count in counts.items() if count > 1}

    def looped(self, axes: Iterable[int]) -> Axes:
        return frozenset(axis for axis in axes if axis in self.trips)

    def count(self, axes: Iterable[int]) -> int:
        return math.prod(self.trips.get(axis, 1) for axis in axes)

    @property
    def cores(self) -> int:
        if self.share:
            return ceil_div(self.nest.extents[min(self.looped(self.nest.parallel))], self.share)
        return min(self.max_cores, self.count(self.nest.parallel))

    @property
    def steps(self) -> int:
        """The tiles of the busiest core."""
        if self.share:
            return ceil_div(self.share, self.size(min(self.looped(self.nest.parallel))))
        return ceil_div(self.count(self.nest.parallel), self.cores)

    def spanned(self, axes: Axes) -> list[int]:
        """Those of the tile's axes that are among `axes`, the outer one first."""
        return [axis for axis in (self.rows, self.columns) if axis is not None and axis in axes]

    def elements(self, axes: Axes) -> int:
        """What a value that varies along `axes` takes in UB."""
        if self.columns in axes:
            return self.pitch * (self.height if self.rows in axes else 1)
        return round_up(self.height if self.rows in axes else 1, self.lanes)

    def run(self, load: Load) -> list[int]:
        """The axes that one burst of a load covers. The rest take a burst or a call for each element."""
        indexed = load.operands[0].axes if load.operands else frozenset()
        axes = [axis for axis in self.spanned(load.axes) if axis not in indexed]
        strides = {axis: load.address.stride(axis) for axis in axes}
        if len(axes) == 2 and strides[axes[1]] != 1 and not load.guards and min(strides.values()) > 0:
            span = sum((self.size(axis) - 1) * stride for axis, stride in strides.items())
            if span < 2 * self.height * self.width:
                return axes
        near = [axis for axis in reversed(axes) if 0 < abs(strides[axis]) <= _MAX_RUN_STRIDE]
        return sorted(near, key=lambda axis: abs(strides[axis]))[:1]

    def is_direct(self, load: Load) -> bool:
        """Whether the copy lands in the tile's own layout, with no `Gather` to rearrange it."""
        last = self.spanned(load.axes)[-1:]
        return self.run(load) == last and all(load.address.stride(axis) == 1 for axis in last)
