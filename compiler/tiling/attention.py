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
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product as combinations
from itertools import repeat
from statistics import fmean
from typing import cast

from ascforge.compiler.lowering.landing import find_landing
from ascforge.compiler.tiling.attention_operands import Parts, Prologue, unstored
from ascforge.compiler.tiling.blocking import fill_tile
from ascforge.compiler.tiling.chain import UNCUT, IndexWriter
from ascforge.compiler.tiling.estimate import estimate_us
from ascforge.compiler.tiling.inline import inline
from ascforge.compiler.tiling.online_softmax import BATCH, DEPTH, KEY, LENGTH, PART, ROW, OnlineSoftmax
from ascforge.compiler.tiling.plan import PlanError, Tiling, Work
from ascforge.compiler.tiling.product import BatchAxis, Product
from ascforge.compiler.tiling.regions import with_coordinates
from ascforge.compiler.tiling.search import best_tile
from ascforge.compiler.tiling.strided import Strided
from ascforge.ir.affine import Affine
from ascforge.ir.dtypes import Shape
from ascforge.ir.expr import Expr, Var, ceil_div, chunks, equal, less, maximum, minimum, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.ops.attention import part_length
from ascforge.ir.sizes import gcd, is_fixed, lower, smaller, typical, upper
from ascforge.ir.target import MAX_REPEATS, Arch, Memory, Target
from ascforge.ir.tile.dot import CUBE_SLOTS, Blocking, Dot, JoinedRows, Matrix, Pages, Rows
from ascforge.ir.tile.map import MAX_GAP_BYTES, Map, Tile, lanes
from ascforge.ir.tile.program import POINT, For, Grid, Read, Statement, TileProgram
from ascforge.ir.tile.ranges import Range, unravel
from ascforge.ir.timing.constants import L0C_RATE, chip_of

_TRIP = Var("key_block")
_ROW_SIZES = (256, 128, 64, 32, 16)
_KEY_SIZES = (1024, 512, 256, 128, 64, 32, 16)
_FEWEST_PAIRED = 4
_WIDTHS = 4
_NARROWEST = 64
"""The softmax has at most that many forms, whose widths are multiples of this."""
_LONGEST_ROW_BYTES = 1024
_L1_SHARES = (3 / 4, 1 / 2)
_FREE_REACH = 4
_MOST_REPEATS = 2
_PROLOGUE_SHARE = 4
"""Each takes one part in this many of UB."""
_WEIGHED = 3
"""How many sizes are tried along each of the two."""


@dataclass(frozen=True, eq=False)
class Attention(Work):
    op: OnlineSoftmax
    sources: Sequence[Parts] = ()
    """Of the queries, the keys and the values, unless those are the op's own operands."""
    prologues: Sequence[Prologue] = ()

    @staticmethod
    def of(groups: Sequence[Sequence[Node]], writes: Sequence[Node]) -> "Attention":
        """The first group ends in the op. A second one is vector work on its result."""
        node = groups[0][-1]
        if len(groups) == 1:
            return Attention(OnlineSoftmax(node))
        if node.attrs.get("parts", 1) > 1:
            raise PlanError("the parts of the keys are on different cores")
        nest = with_coordinates(inline({*groups[1], node}, writes), node, node.shape)
        axes = [
            x.terms[0][0] for x in nest.coordinates if len(x.terms) == 1 and x == Affine.axis(x.terms[0][0])
        ]
        walks_once = [nest.extents[axis] for axis in axes] == [n for n in node.shape if n != 1]
        walks_once &= len(nest.coordinates) == node.type.rank
        if not walks_once or nest.parallel != set(axes) or len(nest.extents) > len(axes) or nest.guards:
            raise PlanError("the vector work does not take attention's result element by element")
        gaps = (upper(x.address.stride(axis)) * x.node.dtype.size for x in nest.stores for axis in axes)
        if any(store.address.stride(axes[-1]) != 1 for store in nest.stores) or max(gaps) > MAX_GAP_BYTES:
            raise PlanError("the vector work would store attention's rows across, and not along")
        return Attention(OnlineSoftmax(node, nest))

    def taking_in(self, nodes: Sequence[Node]) -> "Attention":
        """`nodes` lead up to its operands."""
        return Attention(self.op, *unstored(nodes, self.op))

    @property
    def space(self) -> Shape:
        return math.prod(self.op.batch) * self.op.queries, self.op.keys

    def tile(self, tiling: Tiling) -> Shape:
        return tiling.block

    @property
    def names(self) -> Mapping[Node, str]:
        return {node: name for name, node in self.op.blocks.items()}

    # The program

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

    # The search

    def rank(self, target: Target, ub_bytes: int, *, thorough: bool) -> list[tuple[float, Tiling]]:
        cores = min(target.cube_cores, target.vector_cores // 2)
        heights = dict.fromkeys(_piece(self.op.queries, most) for most in _ROW_SIZES)
        # Narrower forms serve a short length, while a block that is too narrow takes a further trip.
        share = min(upper(self._share), round_up(_FREE_REACH * typical(self._share), FRACTAL_ROWS))
        widths = dict.fromkeys(_piece(share, most) for most in _KEY_SIZES)
        blocks = sorted(combinations(heights, widths), key=lambda block: -math.prod(block))
        if self.prologues and not (blocks := [x for x in blocks if self._repeats(x[0]) <= _MOST_REPEATS]):
            raise PlanError("so many queries would compute the keys again and again")
        each = ub_bytes // _PROLOGUE_SHARE
        ub_bytes -= each * len(self.prologues)
        fitting = [x for block in blocks if (x := self._tiling(block, cores, target, ub_bytes))]
        if not fitting:
            fitting = [x for block in blocks[-1:] if (x := self._tiling(block, cores, target, None))]
        if not fitting:
            raise PlanError("no block of this attention fits the cube's buffers")
        tilings = (
            self._with_prologues(x, target, each) if self.prologues else self._with_joined_rows(x, target)
            for x in fitting[: _WEIGHED**2 * (1 + thorough)]
        )
        ranked = [timed for tiling in tilings for timed in self._timed(tiling, target, ub_bytes)]
        return sorted(ranked, key=lambda pair: pair[0])

    def _repeats(self, height: int) -> float:
        """How often each key is computed."""
        matrices = typical(math.prod(self.op.batch) * ceil_div(self.op.queries, height))
        return matrices / min(x.shape[0] * x.shape[2] for x in self.prologues)

    def _with_prologues(self, tiling: Tiling, target: Target, ub_bytes: int) -> Tiling:
        program = self.program(tiling)
        stages = (program.users(x.result)[0] for x in self.prologues)
        tiles = (best_tile(program, x, target, ub_bytes) for x in stages if isinstance(x, Map))
        return replace(tiling, tiles=(*tiling.tiles, *tiles))

    def _with_joined_rows(self, tiling: Tiling, target: Target) -> Tiling:
        """For few queries, where copying the keys takes the time, and only if their order does not matter."""
        op, (first, second) = self.op, tiling.blockings
        _, k, v = self._matrices([0] * len(op.batch))
        masks = [view for view in op.views[3:] if view not in (op.extra("lengths"), op.extra("table"))]
        unordered = op.band == (None, None) and all(view.shape[-1:] in ((), (1,)) for view in masks)
        depths = op.views[0].shape[-1], op.depth
        dense = k.k_contiguous and (k.pitch, v.pitch) == depths and math.gcd(*depths) % FRACTAL_ROWS == 0
        if target.arch is not Arch.A2 or tiling.block[0] > FRACTAL_ROWS or not (unordered and dense):
            return tiling
        most, page = min(first.columns, second.chunk), k.pages.size if k.pages else 0
        if k.tail or first.chunk < k.pitch or second.columns < v.pitch:
            return tiling
        for joined in (4, 2):
            short = joined * k.pitch * k.base.dtype.size <= _LONGEST_ROW_BYTES
            height = most // joined // FRACTAL_ROWS * FRACTAL_ROWS
            if short and height and page % joined == 0:
                step = next(n for n in range(second.step, 0, -FRACTAL_ROWS) if height % n == 0)
                group = joined * height
                blockings = replace(first, columns=group), replace(second, chunk=group, step=step)
                return replace(tiling, blockings=blockings, joined=joined)
        return tiling

    def _timed(self, tiling: Tiling, target: Target, ub_bytes: int) -> Iterator[tuple[float, Tiling]]:
        """On fewer cores too, and on 950 with the products landing in UB."""
        program = self.program(tiling)
        grids = {program.grid, Grid.dealt(program.grid.points, ceil_div(program.grid.cores, 2))}
        for grid in sorted(grids, key=lambda grid: -grid.cores):
            time = estimate_us(replace(program, grid=grid), target)
            yield max(time, self._ring_us(program, tiling, target, ())), replace(tiling, cores=grid.cores)
        if target.arch is Arch.A950:
            for slots in (2, 1):
                yield from self._landed(replace(tiling, landing_slots=slots), target, ub_bytes)

    def _landed(self, tiling: Tiling, target: Target, ub_bytes: int) -> Iterator[tuple[float, Tiling]]:
        """With the tallest pieces that leave room for the blocks. One slot makes the two units take turns."""

        def cut(height: int) -> Tiling:
            return replace(
                tiling, tiles=(*(replace(x, height=height) for x in tiling.tiles[:2]), *tiling.tiles[2:])
            )

        program, half = self.program(cut(tiling.tiles[0].height)), ceil_div(tiling.block[0], 2)
        landed = [x for x in (self.op.blocks["scores"], self.op.blocks["part"]) if find_landing(program, x)]
        held = sum(upper(math.prod(program.blocks[x])) * x.dtype.size // 2 for x in landed)
        room = min(ub_bytes, target.ub_bytes) - held * tiling.landing_slots
        heights = (h for h in range(min(half, MAX_REPEATS), 0, -1) if half % h == 0)
        height = next((h for h in heights if self._ub_bytes(tiling.block, h, landed) <= room), 0)
        if landed and height:
            program = self.program(cut(height))
            time = max(estimate_us(program, target, landed), self._ring_us(program, tiling, target, landed))
            waiting = (
                2
                * held
                / L0C_RATE
                * self._all_trips(program, tiling)
                / typical(program.grid.cores)
                / target.clock_mhz
            )
            yield time + waiting * (tiling.landing_slots == 1), cut(height)

    def _all_trips(self, program: TileProgram, tiling: Tiling) -> float:
        return typical(program.grid.points) * fmean(self._trip_counts(tiling))

    def _ring_us(
        self, program: TileProgram, tiling: Tiling, target: Target, landed: Collection[Node]
    ) -> float:
        """L2's time for the keys, the values and the blocks that cross units.

        It bounds 950's faster cores.
        """
        if target.arch is not Arch.A950:
            return 0
        crossing = (self.op.blocks[name] for name in ("scores", "weights", "part"))
        nbytes = sum(2 * math.prod(program.blocks[x]) * x.dtype.size for x in crossing if x not in landed)
        keys = program.blocks[self.op.blocks["scores"]][1]
        nbytes += sum(keys * view.shape[-1] * view.base.dtype.size for view in self.op.views[1:3])
        nbytes += sum(2 * keys * x.row * x.result.dtype.size for x in self.prologues)
        return self._all_trips(program, tiling) * typical(nbytes) / chip_of(target).l2_rate

    def _ub_bytes(self, block: Shape, height: int, landed: Collection[Node] = ()) -> int:
        """The sums of one core's rows, and a piece: its copies in two slots, and what is computed from
        them."""
        copied = [self.op.blocks["scores"], self.op.blocks["weights"]]
        copied += [x for x in self.op.node.inputs[3:] if x.type.rank > 1 and 1 not in x.shape[-2:]]
        narrow = sum(node.dtype.size < 4 for node in copied if node is not self.op.blocks["weights"])
        each = 2 * sum(node.dtype.size for node in copied if node not in landed) + 4 * narrow
        each += 0 if landed and self.op.band == (None, None) else 4  # registers hold an unmasked chain
        sums = ceil_div(block[0], 2) * self.op.depth * 4 * self._carries(block[1])
        return sums + height * max(block[1], self.op.depth) * each

    def _tiling(self, block: Shape, cores: int, target: Target, ub_bytes: int | None) -> Tiling | None:
        """With the tallest pieces that fit. Without a budget they have one row."""
        rows, width = block
        half = ceil_div(rows, 2)
        heights = (ceil_div(half, turns) for turns in range(ceil_div(half, MAX_REPEATS), half + 1))
        height = next(
            (h for h in heights if h == 1 or (ub_bytes and self._ub_bytes(block, h) <= ub_bytes)), 1
        )
        if ub_bytes and self._ub_bytes(block, height) > ub_bytes:
            return None
        blockings = next(filter(None, (self._blockings(block, target, share) for share in _L1_SHARES)), None)
        if blockings is None:
            return None
        step = max(map(lanes, (self.op.softmax(FRACTAL_ROWS), self.op.update, self.op.results[True][0])))
        step = max(step, FRACTAL_ROWS)
        taller = height
        whole = rows % (2 * height) == height % step == round_up(self.op.depth, FRACTAL_ROWS) % step == 0
        if whole and self._carries(width):
            most = max(height * width // self.op.depth, height)
            taller = next(h for h in range(most // height * height, 0, -height) if half % h == 0)
        tiles = (Tile(ROW, KEY, height, width, step), Tile(ROW, DEPTH, taller, self.op.depth, step))
        return Tiling(cores, tiles, blockings, block)

    def _blockings(self, block: Shape, target: Target, l1_share: float) -> tuple[Blocking, ...] | None:
        """The two dots take turns in the same slots of L1, but a left operand that stays has its own."""
        (rows, width), (q, k, v) = block, self._matrices([0] * len(self.op.batch))
        dots = (
            (q, k, width, self.op.views[0].shape[-1]),
            (Matrix(self.op.blocks["weights"], 0, width, k_contiguous=True), v, self.op.depth, width),
        )
        most = min(target.capacity(Memory.L0C) // 8 // round_up(rows, FRACTAL_ROWS), 256)
        blockings, own, shared = [], 0, 0
        for a, b, columns, terms in dots:
            # All the rows, and as many columns as leave room in L0C for a second piece.
            strips = round_up(columns, FRACTAL_ROWS)
            piece = _piece(strips, most // FRACTAL_ROWS * FRACTAL_ROWS)
            head = b.tail[0] if b.tail and 2 * b.tail[0] > terms else terms  # its chunks then start on lines
            alone = Product(self.op.node, a, b, None, (BatchAxis(2, 1, 1),), 1, rows, 1, strips, head)
            if not (blocking := fill_tile(alone, 1, rows, piece, target, l1_share)):
                return None
            blockings.append(blocking)
            left, stays = a.held(1, rows, blocking.chunk), piece < columns and terms <= blocking.chunk
            own, shared = own + left * stays, max(shared, piece * blocking.chunk + left * (not stays))
        fits = CUBE_SLOTS * (own + shared) * q.base.dtype.size <= target.capacity(Memory.L1)
        return tuple(blockings) if fits else None


def _in_runs(tiling: Tiling) -> bool:
    """The update takes several of the softmax's pieces at once, since a short piece cannot hide its load."""
    return tiling.tiles[0].height != tiling.tiles[1].height


def _piece(extent: int, most: int) -> int:
    """Near-equal pieces of at most `most`, in whole fractals if there are several."""
    usual = typical(extent)
    piece = round_up(ceil_div(usual, ceil_div(usual, most)), FRACTAL_ROWS)
    return min(piece, upper(extent))


def _matrix(view: Strided, numbers: Sequence[Expr], *, k_contiguous: bool) -> Matrix:
    pitch = view.strides[-2] if view.shape[-2] != 1 else view.shape[-1]
    return Matrix(view.base, _offset(view, numbers), pitch, k_contiguous)


def _offset(view: Strided, numbers: Sequence[Expr]) -> Expr:
    """Of the matrix at these places on the leading axes, which may broadcast."""
    placed = zip(numbers, view.strides, view.shape, strict=False)
    return sum((number * stride for number, stride, extent in placed if extent != 1), view.offset)
