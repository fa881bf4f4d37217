"""The tile program of a `loop` op: its parallel indices and rows on the grid, and its trips in a `For`."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ascforge.compiler.lowering.landing import find_landing
from ascforge.compiler.tiling.blocking import fill_tile
from ascforge.compiler.tiling.chain import IndexWriter
from ascforge.compiler.tiling.estimate import estimate_us
from ascforge.compiler.tiling.loop_stages import StageCutter, Step, VectorStep
from ascforge.compiler.tiling.loop_terms import BodyProduct, BodyTerms, RowsDifferError
from ascforge.compiler.tiling.plan import LAUNCH_WORTH_US, PlanError, Tiling, Work
from ascforge.compiler.tiling.product import BatchAxis, Product
from ascforge.compiler.tiling.search import product_us
from ascforge.compiler.tiling.strided import Strided, resolve
from ascforge.compiler.tiling.tiles import bytes_per_element
from ascforge.ir.dtypes import Shape, TensorType
from ascforge.ir.expr import Binary, Expr, Var, as_expr, binary, ceil_div, less, maximum, minimum, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.loop_nest import LOOKUP_RANGE, TRIP, LoopNest
from ascforge.ir.ops.loops import nest_of
from ascforge.ir.sizes import bind, dim, dims_of, smaller, upper
from ascforge.ir.target import MAX_REPEATS, Arch, Memory, Target
from ascforge.ir.tile.dot import Blocking, Dot, Matrix, Rows
from ascforge.ir.tile.map import Map, Tile, lanes
from ascforge.ir.tile.nest import Load, Nest
from ascforge.ir.tile.program import POINT, For, Grid, Read, Stage, TileProgram
from ascforge.ir.tile.ranges import Range, unravel
from ascforge.ir.timing import launch_us

_TRIP = Var("trip")
_MOST_ROWS = 256
_LEAST_COLUMNS = 256
"""Elementwise work is not shared out in narrower strips than this."""
_WEIGHED = 2


@dataclass(frozen=True, eq=False)
class RolledLoop(Work):
    """`Tiling.block` is the rows and the columns of a point. Columns of 0 are all of them."""

    loop: LoopNest
    cutter: StageCutter

    @staticmethod
    def of(groups: Sequence[Sequence[Node]], writes: Sequence[Node]) -> "RolledLoop":
        """`writes` are results of one loop."""
        loop, views = nest_of(writes[0].attrs), [view for x in writes[0].inputs if (view := resolve(x))]
        assert len(views) == len(writes[0].inputs), "the layout pass copies what cannot be read in place"
        return RolledLoop.over(loop, views, {node.attrs["result"]: node for node in writes})

    @staticmethod
    def over(loop: LoopNest, views: Sequence[Strided], results: Mapping[int, Node]) -> "RolledLoop":
        try:
            terms = BodyTerms(loop, views, results, rows=True)
        except RowsDifferError:
            terms = BodyTerms(loop, views, results, rows=False)
        return RolledLoop(loop, StageCutter(terms))

    @property
    def terms(self) -> BodyTerms:
        return self.cutter.terms

    @cached_property
    def steps(self) -> list[Step]:
        return [step for steps in self.cutter.steps.values() for step in steps]

    @cached_property
    def nests(self) -> dict[VectorStep, Nest]:
        return {step: self.cutter.nest(step) for step in self.steps if isinstance(step, VectorStep)}

    @cached_property
    def products(self) -> list[BodyProduct]:
        return [step for step in self.steps if isinstance(step, BodyProduct)]

    def _extent(self, axis: int | None) -> int:
        return 1 if axis is None else self.terms.pool.extents[axis]

    @cached_property
    def _free_column(self) -> int | None:
        """The axis of columns, if all vector work treats each position along it alone."""
        columns = {step.column for step in self.nests}
        free = all(columns <= nest.parallel for nest in self.nests.values())
        return columns.pop() if free and len(columns) == 1 else None

    @property
    def space(self) -> Shape:
        rows = math.prod(map(upper, (*self.loop.grid.values(), *self.terms.leading)))
        return rows, upper(self.loop.most)

    def tile(self, tiling: Tiling) -> Shape:
        return tiling.block[0], 1

    @property
    def names(self) -> Mapping[Node, str]:
        return self.terms.labels

    # The program

    def program(self, tiling: Tiling) -> TileProgram:
        terms, (height, width), count = self.terms, tiling.block, self.loop.count
        sizes = dict.fromkeys(terms.shared, 1) | ({} if terms.row is None else {terms.row: height})
        sizes |= {self._free_column: width} if width and self._free_column is not None else {}
        lengths = {
            axis: n if self.loop.extents.keys().isdisjoint(dims_of(n)) else upper(n)
            for axis, n in terms.lengths.items()
        }
        grid = (*self.loop.grid.values(), *(ceil_div(lengths[axis], size) for axis, size in sizes.items()))
        numbers = unravel(POINT, grid)
        index = _NestIndices(self.loop, terms.views, numbers[: len(self.loop.grid)])
        ranges: dict[int, Range] = {}
        condition: Expr = 1
        for (axis, size), number in zip(sizes.items(), numbers[len(self.loop.grid) :], strict=True):
            name = {terms.row: "row", self._free_column: "column"}.get(axis, "batch")
            ranges[axis] = self._range(index, axis).piece(index.let, (name, f"{name}s"), number, size)
            if lengths[axis] != terms.lengths[axis] and size < lengths[axis]:
                condition *= less(ranges[axis].start, index.expr("valid", terms.lengths[axis]))
        trips = index.expr("trip_count", count if count == self.loop.most else smaller(count, self.loop.most))
        for axis in terms.lengths:
            if axis not in ranges and not terms.varies_by_trip([axis]):
                ranges[axis] = self._range(index, axis)
        outer = len(index.lets)
        index.enter_trip()
        ranges |= {axis: self._range(index, axis) for axis in terms.lengths if axis not in ranges}
        tiles, blockings = iter(tiling.tiles), iter(tiling.blockings)

        def stage(step: Step, condition: Expr = condition) -> Stage:
            if isinstance(step, BodyProduct):
                return self._dot(step, ranges, next(blockings), condition)
            for guard in step.only_if.guards if step.only_if else ():
                condition *= ranges[min(guard.position.axes)].start
            nest = self.nests[step]
            cut = {
                axis: ranges[axis] for axis in nest.extents if ranges[axis] != Range.whole(nest.extents[axis])
            }
            return Map(nest, next(tiles), cut, condition)

        before, during, after = (list(map(stage, steps)) for steps in self.cutter.steps.values())
        loop = For(_TRIP, trips, self.loop.most, (*index.lets[outer:], *during), self.cutter.carried)
        blocks = {block.node: (height, block.pitch) for block in self.cutter.blocks}
        body = (*index.lets[:outer], *before, loop, *after)
        return TileProgram(Grid.dealt(math.prod(grid), tiling.cores), body, blocks)

    def _range(self, index: "_NestIndices", axis: int) -> Range:
        if axis in self.terms.positions:
            return Range.at(index.expr("offset", self.terms.positions[axis]))
        length, size = self.terms.lengths[axis], self._extent(axis)
        return Range.whole(size) if length == size else Range(0, index.expr("valid", length), size)

    def _matrix(self, load: Load, ranges: Mapping[int, Range], depth: int, other: int | None) -> Matrix:
        address = load.address
        moved = (ranges[axis].start * by for axis, by in address.terms if axis not in (depth, other))
        offset = sum(moved, address.constant)
        for inner, outer in ((depth, other), (other, depth)):
            pitch = address.stride(outer) if self._extent(outer) > 1 else self._extent(inner)
            if (address.stride(inner) == 1 or self._extent(inner) == 1) and pitch > 0:
                return Matrix(load.node, offset, pitch, inner == depth)
        raise PlanError("the cube cannot read an operand of its product, whose elements lie apart")

    def _dot(
        self, x: BodyProduct, ranges: Mapping[int, Range], blocking: Blocking, condition: Expr = 1
    ) -> Dot:
        rows = Range.whole(1) if self.terms.row is None else ranges[self.terms.row]
        if x.ring:
            left = Matrix(x.ring.node, 0 - rows.start * x.ring.pitch, x.ring.pitch, k_contiguous=True)
        else:
            assert isinstance(x.left, Load)
            left = self._matrix(x.left, ranges, x.depth, self.terms.row)
        right = self._matrix(x.right, ranges, x.depth, x.columns)
        result = Rows(x.result.node, 0 - rows.start * x.result.pitch, x.result.pitch)
        return Dot(
            left, right, result, rows, ranges[x.columns], ranges[x.depth], blocking, condition=condition
        )

    # The search

    def rank(self, target: Target, ub_bytes: int, *, thorough: bool) -> list[tuple[float, Tiling]]:
        cores = min(target.cube_cores, target.vector_cores // 2) if self.products else target.vector_cores
        if not cores:
            raise PlanError("a mix kernel takes two vector cores for each cube core")
        blocks = list(self._blocks(cores))
        fitting = [x for block in blocks if (x := self._tiling(block, cores, target, ub_bytes))]
        fitting = fitting or [x for block in blocks[-1:] if (x := self._tiling(block, cores, target, 0))]
        if not fitting:
            raise PlanError("no block of its products fits the cube's buffers")
        ranked = self._fastest(fitting, target)
        if target.arch is Arch.A950 and self.products:
            room = min(ub_bytes, target.ub_bytes)
            for slots in (2, 1):
                landed = (self._tiling(block, cores, target, room, slots) for block in blocks)
                ranked += self._fastest(filter(None, landed), target)
        return sorted(ranked, key=lambda pair: pair[0])

    def _fastest(self, tilings: Iterable[Tiling], target: Target) -> list[tuple[float, Tiling]]:
        timed = []
        for tiling in tilings:
            program = self.program(tiling)
            results = (x.result.node for x in self.products if tiling.landing_slots)
            landed = [block for block in results if find_landing(program, block)]
            if landed or not tiling.landing_slots:
                timed.append(
                    (estimate_us(program, target, landed), replace(tiling, cores=program.grid.cores))
                )
        return sorted(timed, key=lambda pair: pair[0])[:_WEIGHED]

    def unrolled_us(self, target: Target) -> float:
        """An estimate for one trip as launches of its own, in which all the cores can share each product."""
        ranges = {axis: Range.whole(extent) for axis, extent in self.terms.pool.extents.items()}
        rows, total = self._extent(self.terms.row), launch_us(target, "vector", 1) + LAUNCH_WORTH_US
        batch = (BatchAxis(self.space[0] // rows, 1, 1),)
        for x in self.products:
            dot, pitch = self._dot(x, ranges, Blocking(1, rows, 0, 0, 0)), x.result.pitch
            node = replace(
                x.result.node, type=TensorType(x.result.node.dtype, (batch[0].extent, rows, pitch))
            )
            product = Product(node, dot.left, dot.right, None, batch, 1, rows, 1, pitch, dot.channels.size)
            total += product_us(product, target) + LAUNCH_WORTH_US
        return total

    def _blocks(self, cores: int) -> Iterator[Shape]:
        """From large to small. Cutting finer than the cores need only serves to fit."""
        rows, columns = self._extent(self.terms.row), self._extent(self._free_column)
        others = self.space[0] // rows
        counts = {ceil_div(rows, _MOST_ROWS >> n) for n in range(_MOST_ROWS.bit_length())}
        counts |= {max(cores // others, ceil_div(rows, _MOST_ROWS))}
        heights = dict.fromkeys(ceil_div(rows, count) for count in sorted(counts))
        for height in heights:
            yield height, 0
        if not self.products and (strips := min(cores // (others * rows), columns // _LEAST_COLUMNS)) > 1:
            yield 1, round_up(ceil_div(columns, strips), _LEAST_COLUMNS // 2)

    def _ub_bytes(self, tiling: Tiling) -> int:
        """The blocks of one core's rows, and the largest piece with what is computed from it."""
        rings = {x.node for product in self.products for x in (product.ring, product.result) if x}
        kept = {x: 1 for x in self.cutter.blocks if x.node not in rings}
        for product, piece in zip(self.products, tiling.blockings, strict=True):
            if tiling.landing_slots and piece.columns == product.result.pitch:
                kept[product.result] = tiling.landing_slots
        height, width = tiling.block
        rows, nodes = ceil_div(height, 2 if self.products else 1), {x.node for x in kept}
        held = sum(rows * min(x.pitch, width or x.pitch) * x.node.dtype.size * n for x, n in kept.items())
        pieces = [0]
        for nest, tile in zip(self.nests.values(), tiling.tiles, strict=True):
            tiled = (x.node for x in nest.accesses if tile.columns in x.address.axes)
            slots = [(x in nodes, 2 * x.dtype.size) for x in tiled]
            each = sum(size for stays, size in slots if not stays)
            if not tiling.landing_slots:  # the chip that has those also computes in registers
                each += bytes_per_element(nest, tile.rows, tile.columns) - sum(size for _, size in slots)
            pieces.append(tile.height * tile.pitch * each)
        return held + max(pieces)

    def _tiling(
        self, block: Shape, cores: int, target: Target, ub_bytes: int, slots: int = 0
    ) -> Tiling | None:
        """With the largest pieces that fit, and `slots` for each product that can land in UB.

        Without a budget the pieces are the smallest.
        """
        blockings = tuple(filter(None, (self._blocking(x, block[0], target) for x in self.products)))
        if len(blockings) < len(self.products):
            return None
        share = ceil_div(block[0], 2 if self.products else 1)
        step, columns = (
            max(FRACTAL_ROWS, *map(lanes, self.nests.values())),
            block[1] or self._extent(self._free_column),
        )
        heights = dict.fromkeys(
            ceil_div(share, turns) for turns in range(ceil_div(share, MAX_REPEATS), share + 1)
        )
        sizes = [(height, columns) for height in heights if not (slots and share % height)]
        sizes += [
            (1, round_up(columns >> n, step)) for n in range(1, (columns // _LEAST_COLUMNS).bit_length())
        ]
        for height, width in sizes if ub_bytes else sizes[-1:]:
            widths = {x: self._extent(x.column) if self._free_column is None else width for x in self.nests}
            tiles = tuple(Tile(self.terms.row, x.column, height, n, step) for x, n in widths.items())
            tiling = Tiling(cores, tiles, blockings, block, landing_slots=slots)
            if not ub_bytes or self._ub_bytes(tiling) <= ub_bytes:
                return tiling
        return None

    def _blocking(self, x: BodyProduct, rows: int, target: Target) -> Blocking | None:
        """All the rows, and as many columns as leave room in L0C for a second piece."""
        ranges = {axis: Range.whole(extent) for axis, extent in self.terms.pool.extents.items()}
        dot = self._dot(x, ranges, Blocking(1, rows, 0, 0, 0))
        columns, moves = x.result.pitch, x.right.axes - {x.depth, x.columns}
        most = min(target.capacity(Memory.L0C) // 8 // round_up(rows, FRACTAL_ROWS), 256)
        piece = round_up(
            ceil_div(columns, ceil_div(columns, most // FRACTAL_ROWS * FRACTAL_ROWS)), FRACTAL_ROWS
        )
        batch = (BatchAxis(2, 1, 1),) if moves else ()
        alone = Product(
            x.result.node, dot.left, dot.right, None, batch, 1, rows, 1, columns, dot.channels.size
        )
        count = len(self.products)
        return fill_tile(
            alone, 1, rows, piece, target, l1_share=3 / 4 if moves and count < 3 else 1 / (count + 1)
        )


class _NestIndices(IndexWriter):
    """Gives each dim of a nest a variable of the program."""

    def __init__(self, loop: LoopNest, views: Sequence[Strided], numbers: Sequence[Expr]) -> None:
        super().__init__()
        self.names.reserve(_TRIP.name)
        self.loop, self.views = loop, views
        self.values: dict[str, Expr] = {
            x: self.let("index", n) for x, n in zip(loop.grid, numbers, strict=True)
        }
        self._named: dict[Expr, Expr] = {}
        self._define(by_trip=False)

    def enter_trip(self) -> None:
        self.values[TRIP] = _TRIP
        self._define(by_trip=True)

    def _define(self, *, by_trip: bool) -> None:
        for name, place in self.loop.lookups.items():
            if (name in self.loop.by_trip) is by_trip:
                view, var = self.views[place.tensor], Var(self.names.fresh("given"))
                # A trip beyond a point's count reads its entry too, so that has to lie within the table.
                at = (minimum(maximum(x, 0), n - 1) for x, n in zip(place.starts, view.shape, strict=True))
                offset = self.expr(
                    "entry", sum((x * by for x, by in zip(at, view.strides, strict=True)), view.offset)
                )
                self.lets.append(Read(var, view.base, offset, self._assumed[name]))
                self.values[name] = self.let(
                    "loaded", minimum(maximum(var, LOOKUP_RANGE[0]), LOOKUP_RANGE[1])
                )
        for name, formula in self.loop.extents.items():
            if (name in self.loop.by_trip) is by_trip:
                self.values[name] = self.expr("valid", formula)

    @cached_property
    def _assumed(self) -> Mapping[str, int]:
        """Times are modelled for the loaded values that make the most work."""
        loop, formulas = self.loop, (self.loop.count, *self.loop.extents.values())
        steering = [name for name in loop.lookups if name in dims_of(formulas)][:6]
        zeros = dict.fromkeys((*loop.grid, TRIP, *loop.lookups), 0)
        choices = itertools.product((0, LOOKUP_RANGE[1]), repeat=len(steering))
        tried = (zeros | dict(zip(steering, choice, strict=True)) for choice in choices)
        return max(tried, key=lambda values: [upper(x) for x in bind(formulas, values)])

    def expr(self, name: str, size: Expr) -> Expr:
        """The model's own dims stay sizes."""
        dims = dims_of(size)
        if self.values.keys().isdisjoint(dims):
            return size
        known = {
            x.identifier: self.values.get(key, dim(key, x.low, x.high, x.tuned)) for key, x in dims.items()
        }

        def substituted(expr: Expr) -> Expr:
            if isinstance(expr, Binary):
                return binary(expr.op, substituted(expr.left), substituted(expr.right))
            return known.get(expr.name, expr) if isinstance(expr, Var) else expr

        def named(label: str, expr: Expr) -> Expr:
            if (value := substituted(expr)) not in self._named:
                self._named[value] = self.let(label, value)
            return self._named[value]

        return named(name, as_expr(size, lambda part: named(name, part)))  # type: ignore[arg-type]
