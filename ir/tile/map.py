"""The vector cores' stage: part of a loop nest, cut into two-dimensional pieces."""

import enum
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, ceil_div, round_up
from ascforge.ir.graph import Node
from ascforge.ir.sizes import is_fixed, upper
from ascforge.ir.target import BLOCK_BYTES, Unit
from ascforge.ir.tile.nest import Apply, Axes, Load, Nest, Reduce, Store, Term
from ascforge.ir.tile.ranges import Range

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
    return 2 * BLOCK_BYTES if any(load.int4 for load in nest.loads) else BLOCK_BYTES // min(4, *sizes)


class Halo(enum.Enum):
    """Along which of its axes a piece loads the reach of overlapping windows at once, and not tap by tap."""

    NONE = ""
    ROWS = "rows"
    BOTH = "rows and columns"


@dataclass(frozen=True)
class Tile:
    """The shape of a piece. Along every axis but two it is one element thick."""

    rows: int | None
    columns: int | None
    """The axes that it spans. Columns are adjacent in UB."""
    height: int
    width: int
    lanes: int
    halo: Halo = Halo.NONE

    @property
    def pitch(self) -> int:
        return round_up(self.width, self.lanes)

    @property
    def outer(self) -> int | None:
        """The axis along which a piece can shrink and still lie in UB as before."""
        return self.columns if self.rows is None else self.rows

    def size(self, axis: int | None) -> int:
        if axis is None:
            return 1
        return self.height if axis == self.rows else self.width if axis == self.columns else 1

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
        if (
            len(axes) == 2
            and strides[axes[1]] != 1
            and not load.guards
            and is_fixed(strides)
            and min(strides.values()) > 0
        ):
            span = sum((self.size(axis) - 1) * stride for axis, stride in strides.items())
            if span < 2 * self.height * self.width:
                return axes
        fixed = (axis for axis in reversed(axes) if is_fixed(strides[axis]))
        near = [axis for axis in fixed if 0 < abs(strides[axis]) <= _MAX_RUN_STRIDE]
        return sorted(near, key=lambda axis: abs(strides[axis]))[:1]

    def interleaves(self, store: Store) -> bool:
        """Whether a store has each column's rows side by side, and so needs a `Gather` for its one burst."""
        strides = store.address.stride(self.rows), store.address.stride(self.columns)
        return self.height > 1 and strides == (1, self.height)

    def is_direct(self, load: Load) -> bool:
        """Whether the copy lands in the tile's own layout, with no `Gather` to rearrange it."""
        last = self.spanned(load.axes)[-1:]
        return self.run(load) == last and all(load.address.stride(axis) == 1 for axis in last)


@dataclass(frozen=True, eq=False)
class Map:
    """Runs the nest over `ranges`, and over the whole of its other axes.

    Unless it has an origin, a block's address counts each axis from the start of its range. A reduction stays
    within the ranges too. All loads of a block come before any store to it.
    """

    nest: Nest
    tile: Tile
    ranges: Mapping[int, Range] = field(default_factory=dict)
    condition: Expr = 1
    """It is skipped where this is 0, as where a range is empty."""
    origins: Mapping[Node, Expr] = field(default_factory=dict)
    """For the blocks that it addresses as if they were whole tensors: the address at which each starts."""
    stored_if: Expr = 1
    """Of the points that repeat one another's work, the one where this holds stores to global memory."""

    in_runs: bool = False
    """Two cores each take a run of neighbouring pieces, in place of every other one."""
    narrower: tuple["Map", ...] = ()
    """The same work in narrower pieces. Of it and these, the one whose condition holds runs."""
    thickness: int | None = None
    """A run-time size that pieces are cut to along the tile's outer axis, if they do not take all of it."""

    unit: ClassVar[Unit] = Unit.VECTOR

    @property
    def reads(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(load.node for load in self.nest.loads))

    @property
    def writes(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(store.node for store in self.nest.stores))

    def range(self, axis: int) -> Range:
        return self.ranges.get(axis) or Range.whole(self.nest.extents[axis])

    def step(self, axis: int | None) -> int:
        """From one piece to the next."""
        return self.thickness if self.thickness and axis == self.tile.outer else self.tile.size(axis)

    @cached_property
    def trips(self) -> dict[int, int]:
        """How many pieces lie along each axis that has more than one."""
        sizes = {**self.nest.extents, **{axis: part.size for axis, part in self.ranges.items()}}
        counts = {axis: ceil_div(size, self.step(axis)) for axis, size in sizes.items()}
        return {axis: count for axis, count in counts.items() if upper(count) > 1}

    def looped(self, axes: Iterable[int]) -> Axes:
        return frozenset(axis for axis in axes if axis in self.trips)

    def count(self, axes: Iterable[int]) -> int:
        return math.prod(self.trips.get(axis, 1) for axis in axes)

    @property
    def pieces(self) -> int:
        """Those that cores can share out. Each may be a whole row of tiles that a reduction runs along."""
        return self.count(self.nest.parallel)

    def half_factors(self, term: Reduce) -> tuple[Term, Term] | None:
        """The f16 tile and the f16 line whose products a sum adds up trip by trip, as one call can."""
        (product,), tile = term.operands, self.tile
        if (term.node.op, product.node.op) != ("reduce_sum", "mul") or not isinstance(product, Apply):
            return None
        factors = [x.operands[0] for x in product.operands if isinstance(x, Apply) and x.node.op == "cast"]
        factors.sort(key=lambda x: -len(tile.spanned(x.axes)))
        shapes = [(x.dtype, tile.spanned(x.axes)) for x in factors]
        parts = ((self.range(axis), tile.size(axis)) for axis in tile.spanned(term.over))
        fits = shapes == [(DType.F16, [tile.rows, tile.columns]), (DType.F16, [tile.columns])]
        whole = all(part.grain % size == 0 for part, size in parts)
        return (factors[0], factors[1]) if fits and whole and self.looped(term.over) else None

    def expressions(self) -> Iterator[Expr]:
        yield from (self.condition, self.stored_if, *self.origins.values())
        yield from (x for other in self.narrower for x in other.expressions())
        for part in self.ranges.values():
            yield from (part.start, part.count)
