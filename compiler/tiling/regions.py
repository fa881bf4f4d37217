"""Which part of a loop nest lies under one block of a tensor that it loads or stores."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from ascforge.compiler.tiling.coalesce import coalesce
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.affine import Affine, divide, flatten
from ascforge.ir.dtypes import Shape, dense_strides
from ascforge.ir.expr import Expr, ceil_div, chunks, less, minimum
from ascforge.ir.graph import Node
from ascforge.ir.tile.map import Map, Tile
from ascforge.ir.tile.nest import Load, Nest, Term
from ascforge.ir.tile.ranges import Namer, Range

_MISMATCH = "the vector work does not walk the product's result in the order of its tiles"
_PLACED: WeakKeyDictionary[Nest, dict[tuple[Node, Shape], Nest]] = WeakKeyDictionary()
"""Every blocking asks for the same few. They go with their nest, since they hold on to a model's weights."""


@dataclass(frozen=True)
class Region:
    """A block of a tensor that is seen as having `shape`. The block is dense."""

    shape: Shape
    ranges: tuple[Range, ...]
    """Each starts on a multiple of its `stride`, and ends on one or at the end of its axis."""
    strides: Shape

    @property
    def sizes(self) -> Shape:
        return tuple(part.size for part in self.ranges)

    @property
    def origin(self) -> Expr:
        """Where the block would start if the whole tensor had the block's strides."""
        return sum(x.start * stride for x, stride in zip(self.ranges, dense_strides(self.sizes), strict=True))


def narrow(nest: Nest, node: Node, region: Region, tile: Tile, let: Namer) -> Map:
    """The map under a region of `node`, which `nest` loads or stores at one address.

    It is not coalesced yet.
    """
    nest = with_coordinates(nest, node, region.shape)
    ranges: dict[int, Range] = {}
    condition: Expr = 1
    for number, part in enumerate(region.ranges):
        for axis, stride, within, size in _cuts(nest, number, region):
            start = let("first", (part.start % within if within else part.start) // stride)
            count: Expr = chunks(part.count, stride) if size > 1 else 1
            if nest.extents[axis] * stride < (within or region.shape[number]):  # as for padded columns
                count = minimum(count, nest.extents[axis] - start)
                condition *= less(start, nest.extents[axis])
            ranges[axis] = Range(start, let("count", count), size)
    if not nest.parallel.issuperset(ranges):
        raise PlanError("a reduction runs across the product's tiles")
    address = flatten(nest.coordinates, region.sizes)

    def readdress(term: Term) -> Term:
        return replace(term, address=address) if isinstance(term, Load) and term.node is node else term

    moved = nest.map_terms(readdress)
    stores = tuple(replace(store, address=address) if store.node is node else store for store in moved.stores)
    return Map(Nest(nest.extents, stores, {}), tile, ranges, condition)


def row_strides(nest: Nest, node: Node, shape: Shape) -> list[int]:
    """The strides of the nest's axes along the second dimension of `shape`."""
    return [stride for _, stride in with_coordinates(nest, node, shape).coordinates[1].terms]


def with_coordinates(nest: Nest, node: Node, shape: Shape) -> Nest:
    known = _PLACED.setdefault(nest, {})
    if (node, shape) not in known:
        known[node, shape] = _place(nest, node, shape)
    return known[node, shape]


def _place(nest: Nest, node: Node, shape: Shape) -> Nest:
    """The nest coalesced, but not across the dimensions of `shape`, with its position along each."""
    loads = [load for load in nest.loads if load.node is node]
    addresses = [load.address for load in loads] or [x.address for x in nest.stores if x.node is node]
    if len(addresses) != 1 or any(load.guards or load.operands for load in loads):
        raise PlanError("the vector work needs more of the product's result than one tile")
    coordinates, rest = [], addresses[0]
    for extent in reversed(shape[1:]):
        parts = divide(rest, extent, nest.extents)
        if parts is None:
            raise PlanError(_MISMATCH)
        rest = parts[0]
        coordinates.append(parts[1])
    return coalesce(replace(nest, requested={}, coordinates=(rest, *reversed(coordinates))))


def _cuts(nest: Nest, number: int, region: Region) -> list[tuple[int, int, int | None, int]]:
    """The axes that one dimension of the region cuts short.

    Going inwards, a block lies at one place on each axis until it spans several on one. Each axis comes with
    its stride, that of the next axis out if there is one, and the most of it that a block covers.
    """
    size, grain = region.ranges[number].size, region.strides[number]
    if size == region.shape[number]:
        return []
    coordinate = nest.coordinates[number]
    terms = sorted(coordinate.terms, key=lambda term: -term[1])
    cuts: list[tuple[int, int, int | None, int]] = []
    for position, (axis, stride) in enumerate(terms):
        inner = Affine.of(0, dict(terms[position + 1 :])).bounds(nest.extents)
        if coordinate.constant or inner[0] < 0 or inner[1] >= stride:
            break
        within = cuts[-1][1] if cuts else None
        if grain % stride == 0:
            return [*cuts, (axis, stride, within, min(ceil_div(size, stride), nest.extents[axis]))]
        if grain != size or stride % size:
            break
        cuts.append((axis, stride, within, 1))
    raise PlanError(_MISMATCH)
