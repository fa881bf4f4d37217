"""Products whose right operand is never stored: it is picked from a stack, or widened strip by strip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ascforge.compiler.tiling.blocking import candidates
from ascforge.compiler.tiling.chain import UNCUT, IndexWriter
from ascforge.compiler.tiling.estimate import estimate_us
from ascforge.compiler.tiling.inline import inline
from ascforge.compiler.tiling.plan import PlanError, Tiling, Work
from ascforge.compiler.tiling.product import Product
from ascforge.compiler.tiling.regions import Region, narrow
from ascforge.compiler.tiling.search import Chain, Ranked, fit_tiles, for_mixing
from ascforge.compiler.tiling.strided import Strided, resolve, resolve_among
from ascforge.ir import ops
from ascforge.ir.dtypes import Shape, dense_strides
from ascforge.ir.expr import Var, less
from ascforge.ir.graph import Node
from ascforge.ir.kernel import Let
from ascforge.ir.sizes import is_fixed, typical
from ascforge.ir.target import Target
from ascforge.ir.tile.dot import Dot, Fractals, Matrix
from ascforge.ir.tile.map import Tile
from ascforge.ir.tile.nest import Nest
from ascforge.ir.tile.program import Grid, Read, Statement, TileProgram
from ascforge.ir.tile.ranges import Range, unravel

ONLY_LEFT = "only the left operand of a product can be made tile by tile"
_MOST_REPEATS = 2
"""Each tile of rows widens the weights anew."""


def with_right_operand(nodes: Sequence[Node], chain: Chain) -> Work:
    """`nodes` compute the right operand of the chain's product."""
    product, *others = chain.products
    if others or not isinstance(product.a, Matrix):
        raise PlanError(ONLY_LEFT)
    if [node.op for node in nodes if not ops.is_view(node)] == ["gather"]:
        return Picking.of(nodes, chain)
    nest = inline(set(nodes), [product.b.base])
    if not any(
        load.int4 or (load.dtype.size < product.dtype.size and load.dtype.size == 1) for load in nest.loads
    ):
        raise PlanError(f"{ONLY_LEFT}, unless the right one is widened from bytes")
    return Widening(chain, nest)


@dataclass(frozen=True, eq=False)
class _AroundChain(Work):
    chain: Chain

    @property
    def product(self) -> Product:
        return self.chain.products[0]

    @property
    def space(self) -> Shape:
        return self.chain.space

    def tile(self, tiling: Tiling) -> Shape:
        return self.chain.tile(tiling)


def _open(program: TileProgram) -> tuple[IndexWriter, Dot]:
    """A writer that goes on from the program's index arithmetic, and its dot."""
    index = IndexWriter()
    for statement in program.body:
        if isinstance(statement, Let):
            index.names.reserve(statement.var.name)
            index.lets.append(statement)
    (dot,) = (stage for stage in program.stages if isinstance(stage, Dot))
    return index, dot


def _body(program: TileProgram, index: IndexWriter, *for_dot: Statement) -> tuple[Statement, ...]:
    stages = (new for old in program.stages for new in (for_dot if isinstance(old, Dot) else [old]))
    return (*index.lets, *stages)


@dataclass(frozen=True, eq=False)
class Picking(_AroundChain):
    """The cube reads the entry of the stack that an index names. Offsets count within the gather's result."""

    stack: Strided
    indices: Strided

    @staticmethod
    def of(nodes: Sequence[Node], chain: Chain) -> "Picking":
        (product,) = chain.products
        gather, view = product.b.base, resolve(product.node.inputs[1])
        stack, indices = (resolve_among(operand, nodes) for operand in gather.inputs)
        if not (view and stack and indices) or stack.strides != dense_strides(stack.shape):
            raise PlanError(
                "the gather reads its stack or its indices through a view that the cube cannot follow"
            )
        entry = math.prod(stack.shape[1:])
        within = (
            (extent - 1) * stride
            for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True))
            if axis >= len(view.shape) - 2 or stride % entry
        )
        if gather.attrs["axis"] or min(view.strides) < 0 or view.offset % entry + sum(within) >= entry:
            raise PlanError("a matrix of the product does not lie within one entry that the gather picks")
        in_stack = replace(product, b=replace(product.b, base=stack.base))
        return Picking(replace(chain, products=(in_stack,)), stack, indices)

    def program(self, tiling: Tiling) -> TileProgram:
        program, stack, indices = self.chain.program(tiling), self.stack, self.indices
        (index, dot), entry = _open(program), math.prod(stack.shape[1:])
        picked = Var(index.names.fresh("picked"))
        steps = zip(unravel(dot.right.offset // entry, indices.shape), indices.strides, strict=True)
        index.lets.append(Read(picked, indices.base, sum((at * by for at, by in steps), indices.offset), 0))
        start = index.let("matrix", (picked + less(picked, 0) * stack.shape[0]) * entry + stack.offset)
        right = replace(dot.right, offset=start + dot.right.offset % entry)
        return replace(program, body=_body(program, index, replace(dot, right=right)))

    def rank(self, target: Target, ub_bytes: int, *, thorough: bool) -> Ranked:
        return self.chain.rank(target, ub_bytes, thorough=thorough)


@dataclass(frozen=True, eq=False)
class Widening(_AroundChain):
    """The vector cores make all the terms of a tile's columns, and hand them over through a ring."""

    nest: Nest

    def program(self, tiling: Tiling) -> TileProgram:
        tiles, before = list(tiling.tiles), int(self.chain.nests[0] is not None)
        tile: Tile = tiles.pop(before) if tiles else UNCUT
        program = self.chain.program(replace(tiling, tiles=tuple(tiles)))
        (index, dot), b = _open(program), self.product.b
        region = self._region(dot)
        if b.k_contiguous:
            right = replace(b, offset=0 - dot.columns.start * dot.channels.size, pitch=dot.channels.size)
        else:
            right = replace(b, offset=0 - dot.columns.start, pitch=dot.columns.size)
        stages = narrow(self.nest, b.base, region, tile, index.let), replace(dot, right=right)
        blocks = {b.base: region.sizes, **program.blocks}
        return replace(program, body=_body(program, index, *stages), blocks=blocks)

    def _region(self, dot: Dot) -> Region:
        """Of [matrices, columns, K], or of [the rows of all matrices, columns]. It takes one part of K."""
        product, b, offset = self.product, self.product.b, dot.right.offset
        terms, columns = product.channels, product.columns
        matrix = b.pitch * (columns if b.k_contiguous else terms)
        strides = [axis.b_stride % matrix for axis in product.batch]
        if b.k_contiguous:
            dense = b.pitch % terms == 0 and all(x % terms == 0 and x < b.pitch for x in strides)
        else:
            dense = b.pitch == columns and not any(strides)
        dense = dense and not isinstance(b, Fractals)
        if not (is_fixed(matrix) and dense and b.offset == 0 and b.base.type.size % matrix == 0):
            raise PlanError(
                "the product reads its operand through a view, and not as the vector work stores it"
            )
        if not b.k_contiguous:
            part = Range(offset // matrix * terms, terms, terms, terms)
            return Region(
                (b.base.type.size // columns, columns), (part, dot.columns), (terms, dot.columns.size)
            )
        part = Range(offset % b.pitch // terms * terms, terms, terms, terms)
        shape = (b.base.type.size // matrix, columns, b.pitch)
        return Region(shape, (Range.at(offset // matrix), dot.columns, part), (1, dot.columns.size, terms))

    def rank(self, target: Target, ub_bytes: int, *, thorough: bool) -> Ranked:
        """For each width of a strip, the most rows. A narrow strip starts the cube sooner."""
        target, product = for_mixing(target), self.product
        tallest = {x.columns: x for x in reversed(list(candidates(product.outline, target)))}
        ranked: Ranked = []
        failure = PlanError("so many rows would widen the weights again and again")
        for blocking in tallest.values():
            if typical(product.grid(blocking)[1]) > _MOST_REPEATS:
                continue
            cores = Grid.dealt(typical(product.tiles(blocking)), target.cube_cores).cores
            for count in dict.fromkeys((cores, max(cores * 2 // 3, 1), max(cores // 3, 1))):
                tiling = Tiling(count, blockings=(blocking,))
                try:
                    tiling = replace(tiling, tiles=fit_tiles(self.program(tiling), target, ub_bytes))
                    ranked.append((estimate_us(self.program(tiling), target), tiling))
                except PlanError as error:
                    failure = error
        if not ranked:
            raise failure
        return sorted(ranked, key=lambda timed: timed[0])
