"""Plans the scatters of whole rows. The cores share out the updates, or with segments the result."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

from ascforge.compiler.tiling.indexed.work import IndexedWork, halvings, padded_bytes
from ascforge.ir import ops
from ascforge.ir.dtypes import Shape
from ascforge.ir.expr import round_up
from ascforge.ir.isa.copies import MAX_BURSTS
from ascforge.ir.ops.scatter import SCATTERS, SEGMENT_FOLDS, around
from ascforge.ir.sizes import upper
from ascforge.ir.target import BLOCK_BYTES, REPEAT_BYTES
from ascforge.ir.tile.indexed import AxisRanges, IndexedStore, RowSource, SegmentFold
from ascforge.ir.timing.constants import Chip

_SHORTEST_PART = 2048
"""The bytes of a row that are worth a core of their own."""


class ScatterWork(IndexedWork):
    ops = tuple(SCATTERS.values())

    @cached_property
    def space(self) -> Shape:
        outer, _, inner = around(self.node.shape, self.node.attrs["axis"])
        return outer, self.node.inputs[1].type.size, inner

    @cached_property
    def sources(self) -> tuple[RowSource, ...]:
        _, indices, updates = self.node.inputs
        return self.source(indices, (1, self.space[1], 1)), self.source(updates, self.space)

    def stage(self, box: AxisRanges, block: Shape) -> IndexedStore:
        node = self.node
        extent, fold = node.shape[node.attrs["axis"]], ops.lookup(node.op).fold
        return IndexedStore(node, self.sources, box, extent, fold, wraps=not node.attrs["drops"])

    def choices(self) -> Sequence[Iterable[int]]:
        outer, count, inner = map(upper, self.space)
        size = self.node.dtype.size
        parts = halvings(inner, BLOCK_BYTES // size)
        long = [part for part in parts if part * size >= _SHORTEST_PART]
        lines = [halvings(min(extent, MAX_BURSTS)) for extent in (outer, count)]
        return *lines, dict.fromkeys((inner, *long, parts[-1]))

    def ub_bytes(self, block: Shape) -> int:
        indices = padded_bytes(block[1], self.node.inputs[1].dtype.size)
        return 2 * (block[0] * block[1] * padded_bytes(block[2], self.node.dtype.size) + indices)

    def cost(self, block: Shape, chip: Chip) -> tuple[float, int]:
        lines, count, width = block
        each = max(chip.scalar_element, lines * chip.row_cycles)
        return count * each, math.prod((lines, count, padded_bytes(width, self.node.dtype.size)))


class SegmentWork(IndexedWork):
    ops = tuple(SEGMENT_FOLDS.values())

    @property
    def space(self) -> Shape:
        return self.node.shape

    def stage(self, box: AxisRanges, block: Shape) -> SegmentFold:
        sources = tuple(
            self.source(x, x.shape if x.type.rank == 3 else (1, x.type.size, 1)) for x in self.node.inputs
        )
        return SegmentFold(self.node, sources, box, ops.lookup(self.node.op).fold or "")

    def choices(self) -> Sequence[Iterable[int]]:
        return [1], [1], halvings(self.space[2], REPEAT_BYTES // 2)

    def ub_bytes(self, block: Shape) -> int:
        """Two slots for an update, for the base and for the result, and two rows of f32."""
        return round_up(block[2], REPEAT_BYTES // 2) * (6 * self.node.dtype.size + 8)

    def cost(self, block: Shape, chip: Chip) -> tuple[float, int]:
        rows, call = self.node.inputs[0].shape[1] / self.space[1] + 1, chip.simple_call
        each = max(2 * (call.fixed + block[2] * 4 / REPEAT_BYTES * call.slope), chip.load_latency / 2)
        return rows * each, int(rows * block[2] * self.node.dtype.size)
