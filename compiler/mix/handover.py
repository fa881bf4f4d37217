"""The block of a tensor that passes between a cube core and its vector cores for each tile."""

import math
from dataclasses import dataclass

from ascforge.compiler.lowering.cube.operands import Span, Stretch
from ascforge.compiler.lowering.cube.stage import Tile
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.compiler.tiling.blocking import Blocking
from ascforge.compiler.tiling.plan import PlanError
from ascforge.compiler.tiling.product import Image, Product
from ascforge.ir.dtypes import Shape, dense_strides
from ascforge.ir.expr import Expr, round_up
from ascforge.ir.program import GM_ALIGNMENT


@dataclass(frozen=True)
class Side:
    """How the blocks lie along one dimension of the tensor."""

    extent: int
    size: int
    """The most that a block covers."""
    grain: int
    """Blocks start on multiples of this, and end on one or at the tensor's end."""

    @staticmethod
    def tiled(extent: int, size: int) -> "Side":
        return Side(extent, min(size, extent), min(size, extent))


@dataclass(frozen=True)
class Handover:
    """A block is dense in its slot of the ring."""

    sides: tuple[Side, ...]

    @property
    def shape(self) -> Shape:
        return tuple(side.extent for side in self.sides)

    @property
    def strides(self) -> Shape:
        return dense_strides(tuple(side.size for side in self.sides))

    def slot_elements(self, element_bytes: int) -> int:
        """Slots lie on separate cache lines, which cores would otherwise take turns at."""
        return round_up(math.prod(side.size for side in self.sides), GM_ALIGNMENT // element_bytes)

    def origin(self, spans: list[Span]) -> Expr:
        """How far the block's first element is from where the tensor's would be, at the ring's strides."""
        placed = zip(spans, self.sides, self.strides, strict=True)
        # Along a side that one block can cover, all of it is handed over, wherever a tile starts reading.
        return sum(span.start * stride for span, side, stride in placed if side.size < side.extent)


def result_blocks(product: Product, blocking: Blocking) -> Handover:
    """Images, pixels and columns. Only parts of image rows need the two pixel axes apart."""
    columns = Side.tiled(product.groups * product.columns, blocking.columns)
    if product.groups > 1:
        columns = Side(columns.extent, columns.size, math.gcd(columns.size, product.columns))
    if _whole_rows(product, blocking):
        pixels = [Side.tiled(product.height * product.width, blocking.rows)]
    else:
        pixels = [Side.tiled(product.height, 1), Side.tiled(product.width, blocking.width)]
    return Handover((Side.tiled(product.images, 1), *pixels, columns))


def result_spans(product: Product, blocking: Blocking, tile: Tile) -> list[Span]:
    pixels = [tile.down, tile.across]
    if _whole_rows(product, blocking):
        pixels = [Span(tile.down.start * product.width, tile.rows.count)]
    return [Span(tile.image, 1), *pixels, tile.columns]


def operand_blocks(product: Product, blocking: Blocking) -> Handover:
    """What a tile reads of the left operand: every channel of the pixels under it."""
    a, channels = product.a, product.groups * product.channels
    if isinstance(a, Image):
        height, width = a.down.reach(blocking.height), a.across.reach(blocking.width)
        if _whole_rows(product, blocking):
            pixels = [Side(a.down.extent * width, height * width, width)]
        else:
            pixels = [Side(a.down.extent, height, 1), Side(a.across.extent, width, 1)]
    else:
        pixels = [Side.tiled(product.width, blocking.width)]
    blocks = Handover((Side.tiled(product.images, 1), *pixels, Side.tiled(channels, channels)))
    if not _is_dense(product, blocks.shape):
        raise PlanError("the cube reads its operand through a view, and not as the vector cores write it")
    return blocks


def operand_spans(writer: SectionWriter, product: Product, blocking: Blocking, tile: Tile) -> list[Span]:
    a, pixels = product.a, [tile.across]
    if isinstance(a, Image):
        down = Stretch.under(writer, a.down, tile.down, ("y", "top", "bottom"))
        across = Stretch.under(writer, a.across, tile.across, ("x", "left", "right"))
        pixels = [Span(stretch.first, stretch.slide.extent) for stretch in (down, across)]
        if _whole_rows(product, blocking):
            pixels = [Span(down.first * a.across.extent, down.slide.extent * a.across.extent)]
    return [Span(tile.image, 1), *pixels, Span(0, product.groups * product.channels)]


def _whole_rows(product: Product, blocking: Blocking) -> bool:
    return blocking.width >= product.width


def _is_dense(product: Product, shape: Shape) -> bool:
    a, batch = product.a, [axis for axis in product.batch if axis.extent > 1]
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
