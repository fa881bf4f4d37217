"""Which part of a loop nest lies under one block of a tensor that it loads or stores."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from weakref import WeakKeyDictionary

from ascforge.compiler.tiling.coalesce import coalesce
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.affine import Affine, Index, divide, flatten
from ascforge.ir.dtypes import Shape, dense_strides
from ascforge.ir.expr import Expr, ceil_div, chunks, less, maximum, minimum
from ascforge.ir.graph import Node
from ascforge.ir.sizes import capped, gcd, larger, lower, smaller, upper
from ascforge.ir.tile.map import Map, Tile
from ascforge.ir.tile.nest import Load, Nest, Term
from ascforge.ir.tile.ranges import Namer, Range

_MISMATCH = "the vector work does not walk the product's result in the order of its tiles"
_SEVERAL_TILES = "one element of the vector work needs several tiles of the product"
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
            count: Expr = chunks(part.count, stride) if size != 1 else 1
            if (
                lower(nest.extents[axis] * stride - (within or region.shape[number])) < 0
            ):  # as for padded columns
                count = minimum(count, nest.extents[axis] - start)
                condition *= less(start, nest.extents[axis])
            grain = gcd(region.strides[number] // stride, nest.extents[axis]) if size != 1 else 1
            ranges[axis] = Range(start, let("count", count), size, grain)
    if not nest.parallel.issuperset(ranges):
        raise PlanError("a reduction runs across the product's tiles")
    if any(x.int4 and x.address.stride(a) * part.grain % 2 for x in nest.loads for a, part in ranges.items()):
        raise PlanError("a tile would start within a byte of int4")
    rank = len(region.shape)
    leading, columns = nest.coordinates[: rank - 1], nest.coordinates[rank - 1 :]
    if len(columns) > 1 and region.sizes[-1] != region.shape[-1] and not _in_one_step(nest, columns):
        raise PlanError(_SEVERAL_TILES)
    addresses = iter([flatten([*leading, column], region.sizes) for column in columns])

    def readdress(term: Term) -> Term:
        return (
            replace(term, address=next(addresses)) if isinstance(term, Load) and term.node is node else term
        )

    moved = nest.map_terms(readdress)
    stores = tuple(replace(x, address=next(addresses)) if x.node is node else x for x in moved.stores)
    return Map(Nest(nest.extents, stores, {}), tile, ranges, condition)


def _in_one_step(nest: Nest, columns: Index) -> bool:
    """Whether these columns differ by constants, and lie under one step of their outermost axis."""
    if len({column.terms for column in columns}) > 1 or not columns[0].terms:
        return False
    outer, stride = max(columns[0].terms, key=lambda term: term[1])
    bounds = [(column + Affine.of(0, {outer: -stride})).bounds(nest.extents) for column in columns]
    return all(0 <= low <= high < stride for low, high in bounds)


def rows_read(stage: Map, node: Node, shape: Shape, let: Namer) -> tuple[Expr, Range]:
    """Which image of `node` a map reads, and which rows of it.

    `shape` is [images, rows, elements of a row].
    """
    (images, rows, unit), loads = shape, [load for load in stage.nest.loads if load.node is node]
    if (
        stage.condition != 1
        or any(x.operands or x.address.terms != loads[0].address.terms for x in loads)
        or not loads
    ):
        raise PlanError("the vector work between the products does not read the first one row by row")
    whole = {axis: by for axis, by in loads[0].address.terms if images != 1 and by % (rows * unit) == 0}
    image = sum(stage.range(axis).start * (by // (rows * unit)) for axis, by in whole.items())
    moving = {axis: by for axis, by in loads[0].address.terms if axis in stage.ranges and axis not in whole}
    reaches = [_reach(stage, load, {*whole, *moving}) for load in loads]
    low, high = reduce(smaller, (low for low, _ in reaches)), reduce(larger, (high for _, high in reaches))
    # Under guards that hold for every image alike, what is read of the first and the last shows it for all.
    everywhere = math.prod(stage.nest.extents[axis] for axis in whole) == images and all(
        load.guards and all(guard.position.axes.isdisjoint(whole) for guard in load.guards) for load in loads
    )
    within = (
        lower(low) >= 0 and upper(Affine.of(high, moving).bounds(stage.nest.extents)[1] - rows * unit) < 0
    )
    if any(stage.range(axis).size != 1 for axis in whole) or not (within or everywhere or images == 1):
        raise PlanError("one tile of the second product needs several images of the first")
    if any(lower(by) < 0 for by in (*whole.values(), *moving.values())):
        raise PlanError("the vector work between the products reverses their rows")
    parts = [(stage.range(axis), by) for axis, by in moving.items()]
    step = gcd(*(by * part.grain for part, by in parts))
    span = high - low + sum(by * (part.size - 1) for part, by in parts)
    size = ((low % unit if step % unit == 0 else unit - 1) + span) // unit + 1
    if lower(size - rows) >= 0:
        return let("source_image", image), Range.whole(rows)
    beyond = high + 1 - sum(moving.values())
    lowest = low + sum(part.start * by for part, by in parts)
    end = chunks(maximum(beyond + sum((part.start + part.count) * by for part, by in parts), 0), unit)
    grain = gcd(step // unit, low // unit, ceil_div(beyond, unit), rows) if step % unit == 0 else 1
    first = let("source_row", minimum(maximum(lowest, 0) // unit, rows - grain))
    count = let("source_rows", maximum(minimum(end, rows) - first, grain))
    return let("source_image", image), Range(first, count, larger(size, grain), grain)


def _reach(stage: Map, load: Load, fixed: set[int]) -> tuple[int, int]:
    """The least and the greatest address with the `fixed` axes at 0.

    A guard on the others cuts them short.
    """
    rest = Affine.of(
        load.address.constant, {axis: by for axis, by in load.address.terms if axis not in fixed}
    )
    low = high = 0
    for guard in load.guards:
        position = guard.position
        factor = rest.stride(position.terms[0][0]) // position.terms[0][1]
        if lower(factor) > 0 and all(rest.stride(axis) == by * factor for axis, by in position.terms):
            least, most = position.bounds(stage.nest.extents)
            low, high = low + factor * larger(least, 0), high + factor * smaller(most, guard.extent - 1)
            rest += position * -factor
    least, most = rest.bounds(stage.nest.extents)
    return low + least, high + most


def row_strides(nest: Nest, node: Node, shape: Shape) -> list[int]:
    """The strides of the nest's axes along the second dimension of `shape`, whichever way they run."""
    terms = with_coordinates(nest, node, shape).coordinates[1].terms
    return [-stride if upper(stride) < 0 else stride for _, stride in terms]


def with_coordinates(nest: Nest, node: Node, shape: Shape) -> Nest:
    known = _PLACED.setdefault(nest, {})
    if (node, shape) not in known:
        known[node, shape] = _place(nest, node, shape)
    return known[node, shape]


def _place(nest: Nest, node: Node, shape: Shape) -> Nest:
    """The nest coalesced, but not across the dimensions of `shape`, with its position along each.

    Several loads of `node` may differ in their columns. Then a last coordinate follows for each.
    """
    loads = [load for load in nest.loads if load.node is node]
    addresses = [load.address for load in loads] or [x.address for x in nest.stores if x.node is node]
    positions = [_position(address, shape, nest) for address in addresses]
    if len({position[:-1] for position in positions}) != 1 or any(x.guards or x.operands for x in loads):
        raise PlanError(_SEVERAL_TILES)
    coordinates = (*positions[0][:-1], *(position[-1] for position in positions))
    return coalesce(replace(nest, requested={}, coordinates=coordinates))


def _position(address: Affine, shape: Shape, nest: Nest) -> Index:
    coordinates = []
    for extent in reversed(shape[1:]):
        parts = divide(address, extent, nest.extents)
        if parts is None:
            raise PlanError(_MISMATCH)
        address = parts[0]
        coordinates.append(parts[1])
    return (address, *reversed(coordinates))


def _cuts(nest: Nest, number: int, region: Region) -> list[tuple[int, int, int | None, int]]:
    """The axes that one dimension of the region cuts short.

    Going inwards, a block lies at one place on each axis until it spans several on one. Each axis comes with
    its stride, that of the next axis out if there is one, and the most of it that a block covers.
    """
    size, grain = region.ranges[number].size, region.strides[number]
    if size == region.shape[number]:
        return []
    coordinate = nest.coordinates[number]
    side_by_side = number == len(region.shape) - 1 and len(nest.coordinates) > len(region.shape)
    if side_by_side:
        coordinate = min(nest.coordinates[number:], key=lambda column: column.constant)
    terms = sorted(coordinate.terms, key=lambda term: -upper(term[1]))
    cuts: list[tuple[int, int, int | None, int]] = []
    for position, (axis, stride) in enumerate(terms):
        inner = Affine.of(0, dict(terms[position + 1 :])).bounds(nest.extents)
        if coordinate.constant or lower(inner[0]) < 0 or upper(inner[1] - stride) >= 0:
            break
        within = cuts[-1][1] if cuts else None
        if grain % stride == 0:
            return [*cuts, (axis, stride, within, capped(ceil_div(size, stride), nest.extents[axis]))]
        if grain != size or stride % size or side_by_side:
            break
        cuts.append((axis, stride, within, 1))
    raise PlanError(_MISMATCH)
