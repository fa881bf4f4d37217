"""Builds the tile program of a chain: loop nests and products, each of which feeds the next."""

import math
from dataclasses import dataclass, replace

from ascforge.compiler.tiling.plan import PlanError, Tiling
from ascforge.compiler.tiling.product import Product
from ascforge.compiler.tiling.regions import Region, narrow, row_strides, rows_read
from ascforge.ir.dtypes import Shape, dense_strides
from ascforge.ir.expr import Expr, Var, ceil_div, equal, maximum, minimum, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.kernel import Let
from ascforge.ir.names import Names
from ascforge.ir.sizes import gcd, is_fixed, larger, smaller, upper
from ascforge.ir.tile.dot import Blocking, Dot, Fractals, Image, Rows
from ascforge.ir.tile.map import Map, Tile
from ascforge.ir.tile.nest import Nest
from ascforge.ir.tile.program import POINT, Grid, Read, Stage, TileProgram
from ascforge.ir.tile.ranges import Range, unravel

UNCUT = Tile(None, None, 1, 1, 1)
"""Stands in for the tile of a map until its ranges are known."""
_COLUMN_UNIT = 128
GROUPED = "a grouped convolution makes its channels tile by tile, and all are needed at once"
NEEDED_ELSEWHERE = "the value between them is needed elsewhere too, so it has to be stored"


class IndexWriter:
    """Collects a program's index arithmetic."""

    def __init__(self) -> None:
        self.lets: list[Let | Read] = []
        self.names = Names()
        self.names.reserve(POINT.name)

    def let(self, name: str, value: Expr) -> Expr:
        if isinstance(value, int | Var):
            return value
        self.lets.append(Let(Var(self.names.fresh(name)), value))
        return self.lets[-1].var

    def cut(self, extent: int, size: int, index: Expr, name: str) -> Range:
        """Piece number `index` of an axis. Its size goes by a constant's name."""
        symbol: Expr = size
        if not is_fixed(size):
            symbol = self.let(f"tile_{name}s", size)
        elif 1 < size < upper(extent):
            symbol = Var(self.names.fresh(f"tile_{name}s").upper())
            self.lets.append(Let(symbol, size))
        return Range.whole(extent).piece(self.let, (name, f"{name}s"), index, size, symbol)


@dataclass(frozen=True)
class ProductPart:
    """The part of a product's result that one point of the grid computes. Columns count within the group."""

    image: Expr
    group: Expr
    down: Range
    across: Range
    columns: Range
    stride: int
    """What the start of `across` is a multiple of."""


def chain_program(
    nests: tuple[Nest | None, ...], products: tuple[Product, ...], tiling: Tiling
) -> TileProgram:
    """A nest stands before each product and after the last, or None if there is no vector work there.

    The grid is the tiles of the last product, or of the only nest. Each earlier stage covers what the next
    one reads, so neighbouring points both compute a halo. Maps that `tiling` has no tile for are left uncut.
    """
    index = IndexWriter()
    tiles = list(tiling.tiles or [UNCUT] * len(nests))
    if not products:
        assert nests[0] is not None
        return _over_nest(index, nests[0], tiles[0], tiling)
    last = products[-1]
    covered = (
        Blocking(tiling.block[0], tiling.block[1], last.columns, 0, 0)
        if tiling.block
        else tiling.blockings[-1]
    )
    if not is_fixed(last.tiles(covered)) and row_steps(nests, last) == (1,):
        covered = _balanced_rows(last, covered, tiling.cores)
    points, part = _locate(index, last, covered, tiling.panel)
    backwards: list[Stage] = []
    blocks: dict[Node, Shape] = {}
    result = None
    if nests[-1]:
        region = result_region(last, part)
        backwards.append(narrow(nests[-1], last.node, region, tiles.pop(), index.let))
        result, blocks[last.node] = _as_block(last, part), region.sizes
    for number in reversed(range(len(products))):
        product, nest = products[number], nests[number]
        dot = _dot(product, part, tiling.blockings[number] if tiling.blockings else covered)
        dot = replace(dot, result=result or dot.result)
        if not (nest or number):
            backwards.append(dot)
            continue
        region = operand_region(index, product, part)
        backwards.append(_reading_block(dot, product, part, region))
        reader = narrow(nest, product.a.base, region, tiles.pop(), index.let) if nest else None
        if reader and len(reader.writes) > 1:
            if len(products) > 1 or isinstance(product.a, Image):
                raise PlanError(NEEDED_ELSEWHERE)
            reader = replace(reader, stored_if=equal(part.columns.start, 0))
        blocks[product.a.base] = region.sizes
        if number:
            source = products[number - 1]
            part, origin = _part_behind(index, source, reader or region)
            reader = reader and replace(reader, origins={source.node: origin})
            result = _as_block(source, part)
            blocks[source.node] = (part.down.size * part.across.size, source.columns)
        backwards += [reader] if reader else []
    landed = backwards[0] if tiling.landing_slots else None
    stages = (_shared_out(x, 2) if isinstance(x, Map) and x is not landed else x for x in reversed(backwards))
    body = (*index.lets, *stages)
    return TileProgram(Grid.dealt(points, tiling.cores), body, dict(reversed(blocks.items())))


def row_steps(nests: tuple[Nest | None, ...], last: Product) -> Shape:
    """How many rows of the last product a step along each axis of the neighbouring nests passes."""
    (before, after), strides = nests[-2:], {1}
    if before and not isinstance(last.a, Image):
        strides.update(row_strides(before, last.a.base, (last.images, last.width, last.channels)))
    if after:
        shape = (last.images, last.height * last.width, last.node.shape[-1])
        strides.update(row_strides(after, last.node, shape))
    return tuple(sorted(strides, key=upper))


def _part_behind(index: IndexWriter, product: Product, reader: Map | Region) -> tuple[ProductPart, Expr]:
    """The whole rows of a result that a map or the next product reads, and where they start in it."""
    is_conv = isinstance(product.a, Image)
    rows, unit = (
        (product.height, product.width * product.columns) if is_conv else (product.width, product.columns)
    )
    if product.groups > 1:
        raise PlanError(GROUPED)
    if isinstance(reader, Map):
        image, needed = rows_read(reader, product.node, (product.images, rows, unit), index.let)
    else:
        image, needed = _rows_under(reader, product, unit // product.columns)
    whole = Range.whole(product.width if is_conv else 1)
    down, across = (needed, whole) if is_conv else (whole, needed)
    part = ProductPart(image, 0, down, across, Range.whole(product.columns), across.grain)
    return part, (image * rows + needed.start) * unit


def _rows_under(region: Region, product: Product, width: int) -> tuple[Expr, Range]:
    """Of a result in rows of `width` pixels, where the next product's operand is that result itself."""
    images, pixels, *rest = region.shape
    whole_rows = region.strides[1] % width == 0 and pixels % width == 0
    if rest != [product.columns] or not whole_rows or product.images not in (1, images):
        raise PlanError("the second product does not read the first one's result in whole rows")
    image, part = region.ranges[0].start, region.ranges[1]
    start = part.start + (image * pixels if product.images == 1 else 0)
    grain = gcd(part.grain, region.strides[1], pixels) // width or 1
    return 0 if product.images == 1 else image, Range(
        start // width, part.count // width, part.size // width, grain
    )


def _balanced(extent: int, most: int, unit: int, others: int, cores: int) -> int:
    """With run-time sizes, pieces shrink until they fill the cores' last round. Each makes `others` points.

    A core takes time to start, so the best count grows as the root of the work. A line stands in for that.
    """
    if is_fixed((extent, others)) or most % unit or most == unit:
        return most
    fewest = ceil_div(extent, most) * others
    points = smaller(round_up(fewest, cores), 2 * fewest + cores // 6)
    pieces = larger(points // others, 1)
    return smaller(round_up(larger(ceil_div(extent, pieces), 1), unit), most)


def _balanced_rows(product: Product, piece: Blocking, cores: int) -> Blocking:
    if product.height == 1:
        others = product.tiles(replace(piece, width=product.width))
        return replace(piece, width=_balanced(product.width, piece.width, FRACTAL_ROWS, others, cores))
    others = product.tiles(replace(piece, height=product.height))
    return replace(piece, height=_balanced(product.height, piece.height, 1, others, cores))


def _shared_out(stage: Map, team: int) -> Map:
    """So that vector calls cover no more than the sizes of this launch need."""
    tile, axis = stage.tile, stage.tile.outer
    if axis not in stage.nest.parallel or axis is None or is_fixed(extent := stage.range(axis).size):
        return stage
    others, unit = stage.count(stage.nest.parallel - {axis}), 1 if axis == tile.rows else tile.lanes
    thickness = _balanced(extent, tile.size(axis), unit, others, team)
    return replace(stage, thickness=extent if team == 1 and upper(extent) <= tile.size(axis) else thickness)


def _over_nest(index: IndexWriter, nest: Nest, tile: Tile, tiling: Tiling) -> TileProgram:
    sizes = {
        axis: tile.size(axis) for axis in sorted(nest.parallel) if tile.size(axis) < upper(nest.extents[axis])
    }
    shares = dict(zip(sizes, tiling.block, strict=False))
    sizes |= shares
    for axis in shares or sizes.keys() & {tile.outer}:
        others = math.prod(ceil_div(nest.extents[x], size) for x, size in sizes.items() if x != axis)
        unit = gcd(sizes[axis], _COLUMN_UNIT) if axis == tile.columns else 1
        sizes[axis] = _balanced(nest.extents[axis], sizes[axis], unit, others, tiling.cores)
    trips = tuple(ceil_div(nest.extents[axis], size) for axis, size in sizes.items())
    ranges = {}
    for (axis, size), position in zip(sizes.items(), unravel(POINT, trips), strict=True):
        name = "share" if tiling.block else {tile.rows: "row", tile.columns: "column"}.get(axis, "outer")
        ranges[axis] = index.cut(nest.extents[axis], size, position, name)
    points = math.prod(trips)
    return TileProgram(
        Grid.dealt(points, tiling.cores), (*index.lets, _shared_out(Map(nest, tile, ranges), 1))
    )


def _locate(index: IndexWriter, product: Product, blocking: Blocking, panel: int) -> tuple[int, ProductPart]:
    """Within a panel, tiles follow the order of the result: columns change fastest, images slowest."""
    let, (down, across, deep) = index.let, product.grid(blocking)
    rows, strips = (product.images, down, across), (product.groups, deep)
    if panel:
        each = math.prod(rows) * panel
        first, within = let("panel", POINT // each * panel), let("in_panel", POINT % each)
        left = math.prod(strips) - first
        width = let("strips", maximum(minimum(left, panel), 1)) if math.prod(strips) % panel else panel
        numbers = [*unravel(within // width, rows), *unravel(first + within % width, strips)]
    else:
        numbers = unravel(POINT, (*rows, *strips))
    image, band, run, group, strip = numbers
    across_names = ("out_x", "width") if isinstance(product.a, Image) else ("row", "m")
    return product.tiles(blocking), ProductPart(
        let("image", image),
        let("group", group),
        Range.whole(product.height).piece(
            let, ("out_y", "height"), band, blocking.height, let("tile_height", blocking.height)
        ),
        Range.whole(product.width).piece(
            let, across_names, run, blocking.width, let("tile_width", blocking.width)
        ),
        Range.whole(product.columns).piece(let, ("column", "n"), strip, blocking.columns),
        product.width if upper(product.width - blocking.width) <= 0 else blocking.width,
    )


def _dot(product: Product, part: ProductPart, blocking: Blocking) -> Dot:
    """With all its operands and its result in global memory."""
    a, b, first_column = product.a, product.b, part.group * product.columns
    a_offset, b_offset = a.offset + part.group * product.channels, b.offset
    positions = unravel(part.image, tuple(axis.extent for axis in product.batch))
    for axis, position in zip(product.batch, positions, strict=True):
        a_offset, b_offset = a_offset + position * axis.a_stride, b_offset + position * axis.b_stride
    b_offset += first_column * (product.depth(product.channels) if isinstance(b, Fractals) else b.pitch)
    pitch = product.node.shape[-1]
    result_offset = part.image * (product.height * product.width * pitch) + first_column
    return Dot(
        replace(a, offset=a_offset),
        replace(b, offset=b_offset),
        Rows(product.node, result_offset, pitch, product.width * pitch),
        part.across,
        part.columns,
        Range.whole(product.channels),
        blocking,
        part.down,
        Rows(product.bias, first_column) if product.bias else None,
    )


def _as_block(product: Product, part: ProductPart) -> Rows:
    pitch, row_pitch = part.columns.size, part.across.size * part.columns.size
    origin = part.down.start * row_pitch + part.across.start * pitch + part.columns.start
    return Rows(product.node, 0 - origin, pitch, row_pitch)


def _reading_block(dot: Dot, product: Product, part: ProductPart, region: Region) -> Dot:
    within_image = replace(region, ranges=(Range.at(0), *region.ranges[1:]))
    left = replace(dot.left, offset=part.group * product.channels - within_image.origin)
    if isinstance(left, Image) and len(region.shape) == 4:
        left = replace(left, row_pitch=dense_strides(region.sizes)[1])
    return replace(dot, left=left)


def _scaled(part: Range, factor: int) -> Range:
    return Range(part.start * factor, part.count * factor, part.size * factor, part.grain * factor)


def result_region(product: Product, part: ProductPart) -> Region:
    """Images, pixels and columns. Only parts of image rows need the two pixel axes apart."""
    columns = replace(part.columns, start=part.group * product.columns + part.columns.start)
    grain = gcd(columns.size, product.columns) if product.groups > 1 else columns.size
    extents, pixels = [product.height, product.width], [part.down, part.across]
    if part.across.size == product.width:
        extents, pixels = [product.height * product.width], [_scaled(part.down, product.width)]
    return Region(
        (product.images, *extents, product.groups * product.columns),
        (Range.at(part.image), *pixels, columns),
        (1, *(x.size for x in pixels), grain),
    )


def operand_region(index: IndexWriter, product: Product, part: ProductPart) -> Region:
    """What a part reads of the left operand: every channel of the pixels under it."""
    a, channels = product.a, product.groups * product.channels
    extents, pixels, strides = [product.width], [part.across], [part.stride]
    if isinstance(a, Image):
        axes = (
            (a.down, part.down, ("top", "above", "below")),
            (a.across, part.across, ("left", "start", "end")),
        )
        pixels = [axis.over(index.let, positions, names)[0] for axis, positions, names in axes]
        extents, strides = [a.down.extent, a.across.extent], [1, 1]
        # Along an axis that one block can cover, all of it is handed over, wherever the part starts reading.
        pixels = [Range.whole(n) if x.size == n else x for x, n in zip(pixels, extents, strict=True)]
        if part.across.size == product.width:
            extents, pixels, strides = [math.prod(extents)], [_scaled(pixels[0], extents[1])], extents[1:]
    shape = (product.images, *extents, channels)
    if not _is_dense(product, shape):
        raise PlanError("the product reads its operand through a view, and not as the vector work stores it")
    return Region(shape, (Range.at(part.image), *pixels, Range.whole(channels)), (1, *strides, channels))


def _is_dense(product: Product, shape: Shape) -> bool:
    a, batch = product.a, [axis for axis in product.batch if axis.extent != 1]
    strides = dense_strides((*(axis.extent for axis in batch), math.prod(shape[1:])))
    if isinstance(a, Image):
        rows_follow = a.down.extent == 1 or a.row_pitch == a.across.extent * shape[-1]
    else:
        rows_follow = a.k_contiguous
    return (
        rows_follow
        and (a.offset, a.pitch, a.base.type.size) == (0, shape[-1], math.prod(shape))
        and all(axis.a_stride == stride for axis, stride in zip(batch, strides, strict=False))
    )
