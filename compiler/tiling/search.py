"""The search over the tilings of a chain."""

import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Generic, TypeVar

from ascforge.compiler.lowering.landing import find_landing
from ascforge.compiler.tiling.blocking import candidates, fill_tile, neighbours, panels, piece_of
from ascforge.compiler.tiling.chain import GROUPED, chain_program, row_steps
from ascforge.compiler.tiling.coalesce import coalesce, merge_short_axes
from ascforge.compiler.tiling.estimate import estimate_us, map_cycles
from ascforge.compiler.tiling.inline import inline
from ascforge.compiler.tiling.plan import PlanError, Tiling, Work
from ascforge.compiler.tiling.product import Product, describe
from ascforge.compiler.tiling.tiles import as_tuned, even_share, propose_tiles
from ascforge.ir import ops
from ascforge.ir.dtypes import Shape
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.graph import Node
from ascforge.ir.sizes import is_fixed, larger, typical, upper
from ascforge.ir.target import Arch, Target
from ascforge.ir.tile.dot import Blocking, Dot, Image
from ascforge.ir.tile.map import Map, Tile
from ascforge.ir.tile.nest import Nest
from ascforge.ir.tile.program import Grid, TileProgram
from ascforge.ir.timing import launch_us

T = TypeVar("T")
Ranked = list[tuple[float, Tiling]]

_REFINED = 3
"""How many of a product's best tiles are also tried with other chunks, steps and orders."""
_WEIGHED, _WEIGHED_THOROUGHLY = 3, 6
"""How many of the blockings that the cube likes best are weighed together with their vector work."""
_FEW_ROWS = 16
"""A tile of fewer rows wastes the cube, but in a small product it brings in more vector cores."""
_SHARES = (1, 2 / 3, 1 / 2, 1 / 3, 1 / 4, 1 / 6, 1 / 12, 0)
"""Of the cores, that a chain of products is tried on."""
_BLOCK_ELEMENTS = 2**17
"""Within this, the rings of all cores stay in L2."""
_LEAST_ROOM = 1 / 4
"""The share of UB that landed blocks must leave for the work on them."""


@dataclass(frozen=True)
class _Outlined(Generic[T]):
    """A key that is equal for things of one outline, as a network's repeated layers are.

    The caches outlive a compilation, so they keep no nest: one would hold on to a model's weights.
    """

    outline: Hashable
    subject: weakref.ref[T] = field(compare=False)


def _outlined(nest: Nest) -> _Outlined[Nest]:
    return _Outlined(nest.outline, weakref.ref(nest))


@dataclass(frozen=True, eq=False)
class Chain(Work):
    nests: tuple[Nest | None, ...]
    """The vector work before each product, and after the last."""
    products: tuple[Product, ...] = ()

    @staticmethod
    def of(groups: Sequence[Sequence[Node]], writes: Sequence[Node]) -> "Chain":
        """Each group is one stage, and ends in its product if it has one."""
        products: list[Product] = []
        vector_ops: list[Sequence[Node]] = [()]
        for group in groups:
            if ops.lookup(group[-1].op).kind is ops.Kind.CUBE:
                products.append(describe(group[-1]))
                vector_ops.append(())
            else:
                vector_ops[-1] = group
        if not products:
            nest = inline(set(vector_ops[0]), writes, by_parts=True)
            return Chain((merge_short_axes(coalesce(nest)),))
        # A product counts among the nodes that follow it, so that a reshape splits their axes along its own.
        sources = [(), *((product.node,) for product in products)]
        early = [node for node in writes if node in vector_ops[0]]
        late = [node for node in writes if node not in early]
        stores = [[*early, products[0].a.base], *([product.a.base] for product in products[1:]), late]
        stages = zip(vector_ops, sources, stores, strict=True)
        nests = (inline({*nodes, *source}, stored) if nodes else None for nodes, source, stored in stages)
        return Chain(tuple(nests), tuple(products))

    @property
    def space(self) -> Shape:
        if self.products:
            last = self.products[-1]
            return last.images * last.height * last.width, last.node.shape[-1], last.depth(last.channels)
        assert self.nests[0] is not None
        return tuple(self.nests[0].extents.values()) or (1,)

    @cached_property
    def _coalesced(self) -> list[Nest | None]:
        return [nest and coalesce(nest) for nest in self.nests]

    def tile(self, tiling: Tiling) -> Shape:
        """With a product, M, N and K of an `Mmad`."""
        if self.products:
            last, piece = self.products[-1], tiling.blockings[-1]
            return upper(piece.rows), piece.columns, min(piece.step, upper(last.depth(last.channels)))
        assert self.nests[0] is not None
        return tuple(map(tiling.tiles[0].size, self.nests[0].extents)) or (1,)

    def program(self, tiling: Tiling) -> TileProgram:
        return chain_program(self.nests, self.products, tiling)

    def rank(self, target: Target, ub_bytes: int, *, thorough: bool) -> Ranked:
        if not self.products:
            assert self.nests[0] is not None
            return _rank_tiles(_outlined(self.nests[0]), target, ub_bytes, thorough)
        if len(self.products) > 1:
            return _sorted(self._by_rows(target, ub_bytes, thorough))
        if not any(self.nests):
            return _rank_blockings(self.products[0].outline, target)
        try:
            return _sorted(self._mixed(target, ub_bytes, thorough))
        except PlanError:
            if not (self.nests[-1] and self.nests[-1].reductions):
                raise
            return _sorted(self._by_rows(target, ub_bytes, thorough))  # a norm needs rows wider than a tile

    def _mixed(self, target: Target, ub_bytes: int, thorough: bool) -> Iterator[tuple[float, Tiling]]:
        """A `thorough` search also varies the cube's chunks, and on 950 lets the result land in UB."""
        target, product = for_mixing(target), self.products[-1].outline
        for tiling, program in islice(self._agreed(target), _WEIGHED_THOROUGHLY if thorough else _WEIGHED):
            tiling = replace(tiling, tiles=fit_tiles(program, target, ub_bytes))
            if thorough:
                nearby = _nearby(product, replace(tiling, tiles=()), target)
                best = min(nearby, key=lambda other: _alone_us(product, other, target))
                tiling = replace(tiling, blockings=best.blockings, panel=best.panel)
            yield estimate_us(self.program(tiling), target), tiling
            if thorough and target.arch is Arch.A950 and self.nests[-1]:
                yield from self._landed(tiling, target, ub_bytes)

    def _by_rows(self, target: Target, ub_bytes: int, thorough: bool) -> Ranked:
        """Each point takes some rows of the last product, with all their columns.

        Fewer points repeat less.
        """
        last, most = self.products[-1], (for_mixing(target) if any(self.nests) else target).cube_cores
        if last.groups > 1:
            raise PlanError(GROUPED)
        ranked: Ranked = []
        failure = PlanError("no rows of the product suit the other work")
        for block in self._row_blocks(most):
            if len(ranked) > 1 + thorough and ranked[-1][0] > ranked[-2][0]:
                break
            try:
                tiling = Tiling(most, block=block)
                dots = [stage for stage in self.program(tiling).stages if isinstance(stage, Dot)]
                pieces = (
                    piece_of(x, dot, target, len(dots)) for x, dot in zip(self.products, dots, strict=True)
                )
                tiling = replace(tiling, blockings=tuple(pieces))
                program = self.program(tiling)
            except PlanError as error:
                failure = error
                continue
            tiling = replace(tiling, cores=program.grid.cores, tiles=fit_tiles(program, target, ub_bytes))
            ranked.append((estimate_us(self.program(tiling), target), tiling))
        if not ranked:
            raise failure
        return ranked

    def _row_blocks(self, cores: int) -> list[Shape]:
        """Heights and widths that end on whole steps of the vector work, the smallest first."""
        last, strides = self.products[-1], row_steps(self.nests, self.products[-1])
        pixels = typical(last.height * last.width)
        widest = max(upper(product.node.shape[-1]) for product in self.products)
        most = max(_BLOCK_ELEMENTS // widest, _FEW_ROWS)
        counts = {
            min(ceil_div(pixels, ceil_div(max(int(cores * share), 1), typical(last.images))), most)
            for share in _SHARES
        }
        if isinstance(last.a, Image):
            heights = sorted({ceil_div(count, typical(last.width)) for count in counts})
            return [(larger(height * typical(last.width) // last.width, 1), last.width) for height in heights]
        if not is_fixed(strides):
            raise PlanError("the vector work cuts the product's rows at a run-time size")
        if not is_fixed(last.width) and strides == (1,):
            return [
                (1, rows)
                for rows in sorted({min(round_up(n, _FEW_ROWS), 2 ** n.bit_length()) for n in counts})
            ]
        agreed = {rows for count in counts for rows in _agreeing(count, strides) if rows > 1}
        steps = [stride for stride in strides if stride < pixels]
        whole = sorted(rows for rows in agreed if rows % max(steps, default=1) == 0) or sorted(agreed)
        return [(1, min(rows, upper(last.width))) for rows in whole] or [(1, upper(last.width))]

    def _agreed(self, target: Target) -> Iterator[tuple[Tiling, TileProgram]]:
        """The blockings under which the vector work can be cut too, each with its maps still uncut."""
        found, failure = False, PlanError("no tile suits both the product and the vector work")
        product, vector_us = self.products[-1].outline, [_lone_core_us(x, target) for x in self._coalesced]
        for _, tiling in _sorted(_sketch(product, x, target, *vector_us) for x in self._blockings(target)):
            try:
                yield tiling, self.program(tiling)
                found = True
            except PlanError as error:
                failure = error
        if not found:
            raise failure

    def _blockings(self, target: Target) -> list[Blocking]:
        """The cube's own candidates, and their neighbours that end on whole steps of the vector work."""
        return _agreeing_blockings(
            self.products[-1].outline, row_steps(self.nests, self.products[-1]), target
        )

    def _landed(self, tiling: Tiling, target: Target, ub_bytes: int) -> Iterator[tuple[float, Tiling]]:
        """The same tiling without the last ring, if UB has room for the blocks beside the work on them."""
        program, block, blocking = self.program(tiling), self.products[-1].node, tiling.blockings[-1]
        budget = ub_bytes // len(tiling.tiles)
        for slots in range(min(2, upper(program.grid.steps)), 0, -1):
            room = budget - slots * upper(blocking.rows) * blocking.columns * block.dtype.size // 2
            if room < budget * _LEAST_ROOM:
                continue
            reader = program.users(block)[-1]
            assert isinstance(reader, Map)
            tiles = tiling.tiles[:-1]
            cut = self.program(replace(tiling, tiles=(*tiles, best_tile(program, reader, target, room))))
            if landing := find_landing(cut, block):
                landed = replace(tiling, tiles=(*tiles, landing.tile), landing_slots=slots)
                yield estimate_us(self.program(landed), target, [block]), landed
                return


def for_mixing(target: Target) -> Target:
    if target.vector_cores < 2:
        raise PlanError("a mix kernel takes two vector cores for each cube core")
    return replace(target, cube_cores=min(target.cube_cores, target.vector_cores // 2))


def product_us(product: Product, target: Target) -> float:
    """The estimate for a kernel that does nothing else."""
    return _rank_blockings(product.outline, target)[0][0]


def fit_tiles(program: TileProgram, target: Target, ub_bytes: int) -> tuple[Tile, ...]:
    """The likeliest piece for each map of a mix program, which all get the same share of UB."""
    maps = [stage for stage in program.stages if isinstance(stage, Map)]
    return tuple(best_tile(program, stage, target, ub_bytes // len(maps)) for stage in maps)


def _lone_core_us(nest: Nest | None, target: Target) -> float:
    if nest is None:
        return 0
    ((time, _),) = _rank_tiles(_outlined(nest), replace(target, vector_cores=1), target.ub_bytes, False)
    return time - launch_us(target, "vector", 1)


def best_tile(program: TileProgram, stage: Map, target: Target, ub_bytes: int) -> Tile:
    sizes = {axis: stage.range(axis).size for axis in stage.nest.extents}
    block_nodes = tuple(node in program.blocks for node in stage.reads)
    key = (stage.nest.outline, *sizes.items(), *stage.ranges, block_nodes, program.grid)
    return _best_outlined_tile(
        _Outlined(key, weakref.ref(stage)), _Outlined((), weakref.ref(program)), target, ub_bytes
    )


@lru_cache(maxsize=2048)
def _best_outlined_tile(
    key: _Outlined[Map], within: _Outlined[TileProgram], target: Target, ub_bytes: int
) -> Tile:
    stage, program = key.subject(), within.subject()
    assert stage is not None and program is not None
    block = replace(stage.nest, extents={axis: stage.range(axis).size for axis in stage.nest.extents})
    tiles = propose_tiles(block, program.team(stage.unit), ub_bytes, thorough=False)
    return min(tiles, key=lambda tile: map_cycles(program, replace(stage, tile=tile), target))


def _sorted(timed: Iterable[tuple[float, Tiling]]) -> Ranked:
    return sorted(timed, key=lambda pair: pair[0])


@lru_cache(maxsize=512)
def _rank_tiles(key: _Outlined[Nest], target: Target, ub_bytes: int, thorough: bool) -> Ranked:
    given = key.subject()
    assert given is not None
    nest = as_tuned(given)

    def on(cores: int) -> Ranked:
        tilings = []
        for tile in propose_tiles(nest, cores, ub_bytes, thorough=thorough):
            tilings.append(Tiling(cores, (tile,)))
            if thorough and (share := even_share(nest, tile, cores)):
                tilings.append(Tiling(cores, (tile,), block=(share,)))
        programs = ((chain_program((nest,), (), tiling), tiling) for tiling in tilings)
        return _sorted(
            (estimate_us(x, target), replace(tiling, cores=x.grid.cores)) for x, tiling in programs
        )

    if thorough:
        ((_, likeliest),) = _rank_tiles(key, target, ub_bytes, False)
        counts = _near(likeliest.cores, target.vector_cores)
        return _sorted(dict.fromkeys(timed for cores in counts for timed in on(cores)))
    # A launch takes longer the more cores it starts, so they are cut down for as long as that gains.
    ranked = on(target.vector_cores)
    while (cores := ranked[0][1].cores) > 1 and (fewer := on(cores * 3 // 5))[0][0] < ranked[0][0]:
        ranked = fewer
    return ranked[:1]


def _near(cores: int, most: int) -> list[int]:
    return list(dict.fromkeys((cores, min(ceil_div(cores * 3, 2), most), ceil_div(cores * 3, 4), most)))


def _fewer_cores(points: int, most: int) -> Iterator[Grid]:
    """The grid on fewer and fewer cores."""
    while most:
        yield (grid := Grid.dealt(points, most))
        most = grid.cores * 3 // 4


def _tiling(product: Product, blocking: Blocking, target: Target) -> Tiling:
    cores = Grid.dealt(typical(product.tiles(blocking)), target.cube_cores).cores
    return Tiling(cores, blockings=(blocking,), panel=panels(product, blocking, target)[0])


@lru_cache(maxsize=8192)
def _alone_us(product: Product, tiling: Tiling, target: Target) -> float:
    product, tiling = typical((product, tiling))
    return estimate_us(chain_program((None, None), (product,), tiling), target)


def _nearby(product: Product, tiling: Tiling, target: Target) -> list[Tiling]:
    """The same tile in other orders, and with other chunks and steps."""
    (blocking,) = tiling.blockings
    orders = (replace(tiling, panel=panel) for panel in panels(product, blocking, target))
    return [
        *orders,
        *(replace(tiling, blockings=(other,)) for other in neighbours(product, blocking, target)),
    ]


def _sketch(
    product: Product, blocking: Blocking, target: Target, prologue_us: float = 0, epilogue_us: float = 0
) -> tuple[float, Tiling]:
    """The best count of cores for a blocking and a rough time, given one vector core's times for all its
    work.

    A prologue is repeated for each strip of columns.
    """
    tiling, points = _tiling(product, blocking, target), typical(product.tiles(blocking))
    running = _alone_us(product, tiling, target) - launch_us(target, "cube", tiling.cores)
    vector = (prologue_us * typical(product.grid(blocking)[2]) * product.groups + epilogue_us) / points / 2
    faster, slower = sorted((running / ceil_div(points, tiling.cores), vector))
    kind = "mix" if vector else "cube"
    grids = _fewer_cores(points, tiling.cores)
    time, cores = min((launch_us(target, kind, x.cores) + slower * x.steps + faster, x.cores) for x in grids)
    return time, replace(tiling, cores=cores)


@lru_cache(maxsize=512)
def _rank_blockings(product: Product, target: Target) -> Ranked:
    tilings = [_tiling(product, blocking, target) for blocking in candidates(product, target)]
    if not tilings:
        raise PlanError("no tile of this product fits the cube's buffers")
    tilings += [_sketch(product, tiling.blockings[0], target)[1] for tiling in tilings]
    for best in sorted(dict.fromkeys(tilings), key=lambda tiling: _alone_us(product, tiling, target))[
        :_REFINED
    ]:
        tilings += _nearby(product, best, target)
    return _sorted((_alone_us(product, tiling, target), tiling) for tiling in dict.fromkeys(tilings))


@lru_cache(maxsize=512)
def _agreeing_blockings(product: Product, strides: Shape, target: Target) -> list[Blocking]:
    shapes = {(b.height, b.width, b.columns): None for b in candidates(product, target)}
    if not is_fixed((product.width, strides)):
        return list(candidates(product, target))
    sizes = [(height * width, columns) for height, width, columns in shapes]
    if typical(product.images * product.height * product.width) < _FEW_ROWS * target.cube_cores:
        sizes += [(rows, columns) for rows in (_FEW_ROWS // 2, _FEW_ROWS // 4) for _, columns in sizes]
    for count, columns in dict.fromkeys(sizes):
        for rows in _agreeing(count, strides):
            size = (rows // product.width, product.width) if rows >= product.width else (1, rows)
            shapes.update(dict.fromkeys([(*size, columns), (*size, upper(product.columns))]))
    found = (fill_tile(product, *shape, target) for shape in shapes if shape[0] <= upper(product.height))
    return list(filter(None, found))


def _agreeing(rows: int, strides: Shape) -> Iterator[int]:
    """Counts near `rows` that are a multiple or a divisor of each stride."""
    for stride in strides:
        if stride <= 2 * rows:
            yield max(rows // stride, 1) * stride
            yield ceil_div(rows, stride) * stride
        else:
            yield next(count for count in range(rows, 0, -1) if stride % count == 0)
