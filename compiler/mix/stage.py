"""A loop nest narrowed to one block of a cube kernel: its prologue or its epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from ascforge.compiler.lowering.cube.operands import Span
from ascforge.compiler.mix.handover import Handover, Side
from ascforge.compiler.tiling.coalesce import coalesce
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.affine import Affine, divide, flatten
from ascforge.ir.dtypes import Shape
from ascforge.ir.expr import Expr, ceil_div, chunks, minimum
from ascforge.ir.graph import Node
from ascforge.ir.tile.nest import Load, Nest, Term

_BLOCK = -1
"""An axis of length 1 that only the ring's address has. It keeps the ring's loads inside the block."""
_PLACED: WeakKeyDictionary[Nest, dict[tuple[Node, Shape], Nest]] = WeakKeyDictionary()
"""Every blocking asks for the same few. They go with their nest, since they hold on to a model's weights."""


@dataclass(frozen=True)
class _Cut:
    """An axis along which a block is less than the whole nest."""

    axis: int
    side: int
    stride: int
    within: int | None
    """The stride of the next axis out, if this side has one."""
    size: int


@dataclass(frozen=True)
class Stage:
    nest: Nest
    """Its extents are those of one block, and the handed-over tensor is addressed as the ring."""
    blocks: Handover
    cuts: tuple[_Cut, ...]

    def ranges(self, spans: Sequence[Span]) -> dict[int, Span]:
        """A block's part of each axis that it cuts. A count may come out at zero or less."""
        ranges = {_BLOCK: Span(0, 1)}
        for cut in self.cuts:
            span, side, whole = spans[cut.side], self.blocks.sides[cut.side], self.nest.whole[cut.axis]
            start = (span.start % cut.within if cut.within else span.start) // cut.stride
            count: Expr = chunks(span.count, cut.stride) if cut.size > 1 else 1
            # The nest may stop short, as it does for padded columns.
            if whole * cut.stride < (cut.within or side.extent):
                count = minimum(count, whole - start)
            ranges[cut.axis] = Span(start, count)
        return ranges


def narrow(nest: Nest, node: Node, blocks: Handover) -> Stage:
    """`nest` loads or stores `node`, at one address, and is not coalesced yet."""
    nest = _with_coordinates(nest, node, blocks.shape)
    cuts = tuple(cut for side in enumerate(blocks.sides) for cut in _cuts(nest, *side))
    if not nest.parallel.issuperset(cut.axis for cut in cuts):
        raise PlanError("a reduction runs across the cube's tiles")
    ring = flatten(nest.coordinates, [side.size for side in blocks.sides])

    def readdress(term: Term) -> Term:
        if isinstance(term, Load) and term.node is node:
            return replace(term, address=ring + Affine.axis(_BLOCK))
        return term

    moved = nest.map_terms(readdress)
    stores = tuple(replace(store, address=ring) if store.node is node else store for store in moved.stores)
    extents = {**nest.extents, **{cut.axis: cut.size for cut in cuts}, _BLOCK: 1}
    return Stage(Nest(extents, stores, {}, whole=nest.extents), blocks, cuts)


def row_strides(nest: Nest, node: Node, shape: Shape) -> list[int]:
    """The strides of the nest's axes along the second dimension of `shape`."""
    return [stride for _, stride in _with_coordinates(nest, node, shape).coordinates[1].terms]


def _with_coordinates(nest: Nest, node: Node, shape: Shape) -> Nest:
    known = _PLACED.setdefault(nest, {})
    if (node, shape) not in known:
        known[node, shape] = _place(nest, node, shape)
    return known[node, shape]


def _place(nest: Nest, node: Node, shape: Shape) -> Nest:
    """The nest coalesced, but not across the dimensions of `shape`, with its position along each."""
    loads = [load for load in nest.loads if load.node is node]
    addresses = [load.address for load in loads] or [store.address for store in nest.stores]
    if len(addresses) != 1 or any(load.guards or load.operands for load in loads):
        raise PlanError("the vector work needs more of the cube's result than one tile's worth")
    coordinates, rest = [], addresses[0]
    for extent in reversed(shape[1:]):
        parts = divide(rest, extent, nest.extents)
        if parts is None:
            raise PlanError("their index maps do not agree with the cube's tiles")
        rest = parts[0]
        coordinates.append(parts[1])
    return coalesce(replace(nest, requested={}, coordinates=(rest, *reversed(coordinates))))


def _cuts(nest: Nest, number: int, side: Side) -> list[_Cut]:
    """Going inwards, a block lies at one place on each axis until it spans several on one."""
    if side.size == side.extent:
        return []
    coordinate = nest.coordinates[number]
    terms = sorted(coordinate.terms, key=lambda term: -term[1])
    cuts: list[_Cut] = []
    for position, (axis, stride) in enumerate(terms):
        inner = Affine.of(0, dict(terms[position + 1 :])).bounds(nest.extents)
        if coordinate.constant or inner[0] < 0 or inner[1] >= stride:
            break
        within = cuts[-1].stride if cuts else None
        if side.grain % stride == 0:
            return [
                *cuts,
                _Cut(axis, number, stride, within, min(ceil_div(side.size, stride), nest.extents[axis])),
            ]
        if side.grain != side.size or stride % side.size:
            break
        cuts.append(_Cut(axis, number, stride, within, 1))
    raise PlanError("their index maps do not agree with the cube's tiles")
