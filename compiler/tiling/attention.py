"""Plans attention: which work can join it, and the search over its blocks."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product as combinations
from statistics import fmean

from ascforge.compiler.lowering.landing import find_landing
from ascforge.compiler.tiling.attention_operands import unstored
from ascforge.compiler.tiling.attention_program import AttentionProgram
from ascforge.compiler.tiling.blocking import fill_tile
from ascforge.compiler.tiling.estimate import estimate_us
from ascforge.compiler.tiling.inline import inline
from ascforge.compiler.tiling.online_softmax import DEPTH, KEY, ROW, OnlineSoftmax
from ascforge.compiler.tiling.plan import PlanError, Tiling
from ascforge.compiler.tiling.product import BatchAxis, Product
from ascforge.compiler.tiling.regions import with_coordinates
from ascforge.compiler.tiling.search import best_tile, for_mixing
from ascforge.ir.affine import Affine
from ascforge.ir.dtypes import Shape
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.sizes import typical, upper
from ascforge.ir.target import MAX_REPEATS, Arch, Memory, Target
from ascforge.ir.tile.dot import CUBE_SLOTS, Blocking, Matrix
from ascforge.ir.tile.map import MAX_GAP_BYTES, Map, Tile, lanes
from ascforge.ir.tile.program import Grid, TileProgram
from ascforge.ir.timing.constants import L0C_RATE, chip_of

_ROW_SIZES = (256, 128, 64, 32, 16)
_KEY_SIZES = (1024, 512, 256, 128, 64, 32, 16)
_WEIGHED = 9
"""How many of the largest blocks that fit are estimated."""
_FREE_REACH = 4
"""With a free length, a block of keys is at most this many times the length that is tuned for."""
_LONGEST_ROW_BYTES = 1024
_L1_SHARES = (3 / 4, 1 / 2)
_MOST_REPEATS = 2
_PROLOGUE_SHARE = 4
"""Each takes one part in this many of UB."""


class Attention(AttentionProgram):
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

    def rank(self, target: Target, ub_bytes: int, *, thorough: bool) -> list[tuple[float, Tiling]]:
        cores = for_mixing(target).cube_cores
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
            for x in fitting[: _WEIGHED * (1 + thorough)]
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
            trips = self._all_trips(program, tiling) / typical(program.grid.cores)
            waiting = trips * 2 * held / L0C_RATE / target.clock_mhz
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


def _piece(extent: int, most: int) -> int:
    """Near-equal pieces of at most `most`, in whole fractals if there are several."""
    usual = typical(extent)
    piece = round_up(ceil_div(usual, ceil_div(usual, most)), FRACTAL_ROWS)
    return min(piece, upper(extent))
