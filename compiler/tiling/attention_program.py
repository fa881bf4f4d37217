"""The tile program of attention: a loop over blocks of keys, with an online softmax between two products.

for each block of keys, carrying peak, total and sums:
    scores              = dot queries, keys
    weights, peak, ...  = map scores
    part                = dot weights, values
    sums, total         = map sums * rescale + part, ...
store sums / total

If one block holds all the keys, there is no loop and the part is the sums.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import cast

from ascforge.compiler.tiling.attention_operands import Parts, Prologue
from ascforge.compiler.tiling.chain import UNCUT, IndexWriter
from ascforge.compiler.tiling.online_softmax import BATCH, DEPTH, KEY, LENGTH, PART, ROW, OnlineSoftmax
from ascforge.compiler.tiling.plan import Tiling, Work
from ascforge.compiler.tiling.strided import Strided
from ascforge.ir.dtypes import Shape
from ascforge.ir.expr import Expr, Var, ceil_div, chunks, equal, less, maximum, minimum, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.ops.attention import part_length
from ascforge.ir.sizes import gcd, is_fixed, lower, smaller, typical, upper
from ascforge.ir.tile.dot import Dot, JoinedRows, Matrix, Pages, Rows
from ascforge.ir.tile.map import Map
from ascforge.ir.tile.program import POINT, For, Grid, Read, Statement, TileProgram
from ascforge.ir.tile.ranges import Range, unravel

_TRIP = Var("key_block")
_FEWEST_PAIRED = 4
_WIDTHS = 4
_NARROWEST = 64
"""The softmax has at most that many forms, whose widths are multiples of this."""


@dataclass(frozen=True, eq=False)
class AttentionProgram(Work):
    """All of attention's work but the choice of a tiling."""

    op: OnlineSoftmax
    sources: Sequence[Parts] = ()
    """Of the queries, the keys and the values, unless those are the op's own operands."""
    prologues: Sequence[Prologue] = ()

    @property
    def space(self) -> Shape:
        return math.prod(self.op.batch) * self.op.queries, self.op.keys

    def tile(self, tiling: Tiling) -> Shape:
        return tiling.block

    @property
    def names(self) -> Mapping[Node, str]:
        return {node: name for name, node in self.op.blocks.items()}

    def _keys_seen(self, rows: Range, length: Expr, part: Expr, size: int) -> tuple[Expr, Expr]:
        """The first key that some rows may see, which starts a block, and how many keys follow it."""
        low, high = self.op.band
        first: Expr = 0 if low is None else maximum(rows.start // self.op.group + low, 0) // size * size
        end = length
        if high is not None:
            diagonal = maximum(self._queries_end(rows, length) + high, 0)
            end = minimum(diagonal if self.op.parts > 1 else chunks(diagonal, size) * size, end)
        if self.op.parts > 1:
            first, end = part * self._share, minimum((part + 1) * self._share, end)
        return first, maximum(end - first, 0) if first != 0 else end

    def _trips(self, block: Expr, tiling: Tiling) -> Expr:
        """For one block of rows, when every key is there."""
        rows = Range.whole(self.op.queries).piece(lambda _, x: x, ("", ""), block, tiling.block[0])
        return chunks(self._keys_seen(rows, self.op.keys, 0, tiling.block[1])[1], tiling.block[1])

    def _trip_counts(self, tiling: Tiling) -> list[int]:
        """For each block of rows, at the sizes that are tuned for."""
        blocks = range(ceil_div(typical(self.op.queries), tiling.block[0]))
        return [cast(int, typical(self._trips(block, tiling))) for block in blocks]

    def _pairs_rows(self, counts: Sequence[int]) -> bool:
        """Each block of rows has to have a trip, since its last one stores its result."""
        low, high = self.op.band
        causal = low is None and high is not None and lower(high) >= 0 and self.op.group == 1
        all_see = is_fixed(self._sizes) or causal
        uneven = len(counts) >= _FEWEST_PAIRED and 0 < min(counts) < max(counts)
        return self.op.extra("lengths") is None and self.op.parts == 1 and all_see and uneven

    def _most_trips(self, tiling: Tiling, counts: Sequence[int], paired: bool) -> int:
        """Of one point."""
        (height, width), (low, high) = tiling.block, self.op.band
        if is_fixed(self._sizes) and self.op.parts == 1:
            others = (counts[-1 - n] * (paired and 2 * n + 1 != len(counts)) for n in range(len(counts)))
            return max(*map(operator.add, counts, others), 1)
        most = ceil_div(self._share, width)
        if paired and high is not None:
            seen = round_up(self.op.queries, height) + height + 2 * high
            return smaller((seen + 2 * (width - gcd(height, width, high))) // width, 2 * most)
        return most if low is None or high is None else smaller(most, (height + high - low) // width + 2)

    def _carries(self, width: int) -> bool:
        """Otherwise each block of rows has exactly one block of keys."""
        low, high = self.op.band
        all_see = (low is None or lower(self.op.keys - self.op.queries - low) >= 0) and lower(high or 0) >= 0
        one_block = lower(self.op.keys) > 0 and upper(self.op.keys) <= width and self.op.parts == 1
        return not (one_block and all_see and self.op.extra("lengths") is None)

    @property
    def _sizes(self) -> object:
        return self.op.queries, self.op.keys, self.op.band

    @property
    def _share(self) -> int:
        """The keys of one part."""
        return part_length(self.op.keys, self.op.parts) if self.op.parts > 1 else self.op.keys

    def program(self, tiling: Tiling) -> TileProgram:
        """Under a causal mask, a point takes a short row of blocks and a long one, so that all are equal."""
        index, (height, width), lengths = IndexWriter(), tiling.block, self.op.extra("lengths")
        counts, row_blocks = self._trip_counts(tiling), ceil_div(self.op.queries, height)
        paired = self._pairs_rows(counts)
        most = self._most_trips(tiling, counts, paired)
        grid = (*self.op.batch, self.op.parts, ceil_div(row_blocks, 2) if paired else row_blocks)
        names = [*("head" if axis else "batch" for axis in range(len(self.op.batch))), "part", "row_block"]
        *numbers, part, block = map(index.let, names, unravel(POINT, grid))
        length: Expr = self.op.keys
        if lengths:
            given = Var("given_length")
            index.lets.append(Read(given, lengths.base, _offset(lengths, numbers), self.op.keys))
            length = index.let("length", maximum(minimum(given, self.op.keys), 0))
        trip: Expr = _TRIP if most != 1 else 0
        if paired:
            other = index.let("other_block", row_blocks - 1 - block)
            shorter = index.let("first_trips", self._trips(block, tiling))
            count = index.let("key_blocks", shorter + self._trips(other, tiling) * less(block, other))
            outer = len(index.lets)
            second = index.let("second", less(shorter - 1, _TRIP))
            block = index.let("own_block", block + second * (other - block))
            trip = index.let("trip", _TRIP - second * shorter)
        rows = index.cut(self.op.queries, height, block, "row")
        rows = Range(rows.start, rows.count, height, gcd(rows.grain, height))
        first, seen = map(index.let, ("first_key", "seen"), self._keys_seen(rows, length, part, width))
        if not paired:
            count, outer = index.let("key_blocks", chunks(seen, width)), len(index.lets)
        keys = Range(index.let("key", first + trip * width), width, width, width)
        if lengths or not self._blocks_are_whole(width):
            keys = Range(keys.start, index.let("keys", minimum(seen - trip * width, width)), width)
        ranges = {ROW: rows, KEY: keys, LENGTH: Range.at(length), PART: Range.at(part)}
        ranges |= {BATCH + axis: Range.at(number) for axis, number in enumerate(numbers)}
        stages = self._stages(index, tiling, ranges, numbers, self._up_to_diagonal(index, rows, keys, length))
        final = self._final(tiling, ranges)
        even = min(counts) == most if is_fixed(self._sizes) else self.op.band == (None, None)
        uniform = not lengths and self.op.parts == 1 and not paired and even
        loop = For(_TRIP, most if uniform else count, most, (*index.lets[outer:], *stages), self.op.carried)
        body: tuple[Statement, ...] = (loop, final) if self._carries(width) else (*loop.body, final)
        if paired:
            last = replace(final, condition=equal(trip + 1, chunks(seen, width)))
            body = (replace(loop, body=(*loop.body, last), restarts=equal(trip, 0)),)
        shapes = {self.op.blocks[name]: shape for name, shape in self.op.block_shapes(height, width).items()}
        shapes |= {x.result: (width, x.row) for x in self.prologues}
        blocks = {x: shape for x, shape in shapes.items() if any(x in stage.writes for stage in stages)}
        return TileProgram(Grid.dealt(math.prod(grid), tiling.cores), (*index.lets[:outer], *body), blocks)

    def _up_to_diagonal(self, index: IndexWriter, rows: Range, keys: Range, length: Expr) -> Range:
        """The cube leaves out the keys that none of the rows sees.

        The softmax masks what lies in their place.
        """
        if (high := self.op.band[1]) is None:
            return keys
        ahead = self._queries_end(rows, length) + high - keys.start
        return Range(keys.start, index.let("live_keys", minimum(keys.count, ahead)), keys.size)

    def _queries_end(self, rows: Range, length: Expr) -> Expr:
        """The position after that of the last of these rows."""
        shift = 0 if self.op.extra("lengths") is None else length - self.op.queries // self.op.group
        return chunks(rows.start + rows.count, self.op.group) + shift

    def _blocks_are_whole(self, width: int) -> bool:
        ends_on_diagonal = self.op.parts > 1 and self.op.band[1] is not None
        return self.op.keys % width == self._share % width == 0 and not ends_on_diagonal

    def _matrices(self, numbers: Sequence[Expr]) -> tuple[Matrix, Matrix, Matrix]:
        """The queries, the keys and the values of one head."""
        table, matrices = self.op.extra("table"), []
        for position, (view, *tail) in enumerate(self.sources or zip(self.op.views[:3])):
            matrix = _matrix(view, numbers, k_contiguous=position < 2)
            if tail:
                matrix = replace(matrix, tail=(view.shape[-1], _matrix(tail[0], numbers, k_contiguous=True)))
            if view.strides[-1] != 1 and view.shape[-1] != 1:
                matrix = replace(matrix, pitch=view.strides[-1], k_contiguous=False)
            if table and position:
                pages = Pages(
                    table.base, _offset(table, numbers[:1]), table.strides[1], view.shape[-2], view.strides[0]
                )
                matrix = replace(matrix, offset=_offset(view, [0, *numbers[1:]]), pages=pages)
            matrices.append(matrix)
        return matrices[0], matrices[1], matrices[2]

    def _stages(
        self,
        index: IndexWriter,
        tiling: Tiling,
        ranges: Mapping[int, Range],
        numbers: Sequence[Expr],
        keys: Range,
    ) -> list[Dot | Map]:
        (q, k, v), rows, blocks = self._matrices(numbers), ranges[ROW], self.op.blocks
        ahead: list[list[Map]] = [[], []]
        for prologue, tile in zip(self.prologues, tiling.tiles[2:] or repeat(UNCUT), strict=False):
            is_values = k.base is not prologue.result
            ahead[is_values].append(prologue.stage(v if is_values else k, keys, tile, index.let))
            k, v = (
                prologue.in_block(x, keys, view.offset) if x.base is prologue.result else x
                for x, view in zip((k, v), self.op.views[1:3], strict=True)
            )
        if tiling.joined > 1:
            k, v = (
                JoinedRows(**vars(x), joined=tiling.joined, group=tiling.blockings[0].columns) for x in (k, v)
            )
        shapes = self.op.block_shapes(rows.size, keys.size)
        pitch, part_pitch = shapes["scores"][1], shapes["part"][1]
        origin = 0 - rows.start * pitch - keys.start
        scores = Rows(blocks["scores"], origin, pitch)
        weights = Matrix(blocks["weights"], origin, pitch, k_contiguous=True)
        part = Rows(blocks["part"], 0 - rows.start * part_pitch, part_pitch)
        carries = self._carries(keys.size)
        softmax = self.op.softmax(pitch, carries=carries)
        tile, in_runs = tiling.tiles[0], _in_runs(tiling)
        whole = Map(softmax, tile, {x: ranges[x] for x in softmax.extents}, in_runs=in_runs)
        return [
            *ahead[0],
            Dot(q, k, scores, rows, keys, Range.whole(self.op.views[0].shape[-1]), tiling.blockings[0]),
            whole if tiling.landing_slots else self._narrowed(whole, keys.count),
            *ahead[1],
            Dot(weights, v, part, rows, Range.whole(self.op.depth), keys, tiling.blockings[1]),
            *[Map(self.op.update, tiling.tiles[1], {ROW: rows}, in_runs=in_runs)] * carries,
        ]

    def _narrowed(self, softmax: Map, live: Expr) -> Map:
        """A block on the diagonal, or at the end of a free length, takes the narrowest pieces that hold the
        `live` keys."""
        keys, rows = softmax.ranges[KEY], softmax.ranges[ROW]
        step = round_up(ceil_div(keys.size, _WIDTHS), _NARROWEST)
        on_diagonal = self.op.band[1] is not None and rows.size <= step
        if step >= keys.size or rows.size < FRACTAL_ROWS or (is_fixed(self.op.keys) and not on_diagonal):
            return softmax
        forms = []
        for width in (keys.size, *reversed(range(step, keys.size, step))):
            part = Range(keys.start, width if keys.count == keys.size else minimum(keys.count, width), width)
            tile, ranges = replace(softmax.tile, width=width), {**softmax.ranges, KEY: part}
            condition = equal(chunks(live, step), ceil_div(width, step))
            forms.append(replace(softmax, tile=tile, ranges=ranges, condition=condition))
        return replace(forms[0], narrower=tuple(forms[1:]))

    def _final(self, tiling: Tiling, ranges: Mapping[int, Range]) -> Map:
        nest, axes = self.op.results[self._carries(tiling.block[1])]
        tile = replace(tiling.tiles[1], rows=axes[ROW], columns=axes[DEPTH], height=tiling.tiles[0].height)
        own_ranges = {own: ranges[axis] for axis, own in axes.items() if axis != DEPTH}
        return Map(nest, tile, own_ranges, in_runs=_in_runs(tiling))


def _in_runs(tiling: Tiling) -> bool:
    """The update takes several of the softmax's pieces at once, since a short piece cannot hide its load."""
    return tiling.tiles[0].height != tiling.tiles[1].height


def _matrix(view: Strided, numbers: Sequence[Expr], *, k_contiguous: bool) -> Matrix:
    pitch = view.strides[-2] if view.shape[-2] != 1 else view.shape[-1]
    return Matrix(view.base, _offset(view, numbers), pitch, k_contiguous)


def _offset(view: Strided, numbers: Sequence[Expr]) -> Expr:
    """Of the matrix at these places on the leading axes, which may broadcast."""
    placed = zip(numbers, view.strides, view.shape, strict=False)
    return sum((number * stride for number, stride, extent in placed if extent != 1), view.offset)
