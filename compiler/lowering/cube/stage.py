"""Writes the instructions that compute one tile of a product and store it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ascforge.compiler.cube.slots import Slots, next_turn
from ascforge.compiler.lowering.cube.operands import (
    FractalBlock,
    ImageBlock,
    MatrixBlock,
    Route,
    Span,
    Stretch,
    VectorBlock,
    padded,
)
from ascforge.compiler.lowering.finish import finish_section
from ascforge.compiler.lowering.uses import map_body
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.compiler.tiling.blocking import Blocking, left_elements, weights_stay
from ascforge.compiler.tiling.product import Fractals, Image, Matrix, Product
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, ceil_div, chunks, equal, less, maximum, minimum, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.copies import DataCopy
from ascforge.ir.isa.cube import FRACTAL_ROWS, ORDERED_FRACTALS, UNIT_FLIP, UNIT_KEEP, Fixpipe, Mmad
from ascforge.ir.isa.sync import Flag, PipeBarrier
from ascforge.ir.kernel import Block, Comment, Section
from ascforge.ir.program import GlobalTensor
from ascforge.ir.target import Memory, Pipe, Target

LeftBlock = ImageBlock | MatrixBlock | VectorBlock


@dataclass(frozen=True)
class Tile:
    """A block of the result seen as a matrix, with one row for each pixel of each image."""

    rows: Span
    columns: Span
    padded_rows: Expr
    image: Expr
    group: Expr
    down: Span
    across: Span


class TileWriter:
    """Call `preload` once, then `locate`, `compute` and `store` for each tile of a core, then `finish`."""

    def __init__(
        self,
        writer: SectionWriter,
        product: Product,
        blocking: Blocking,
        tensors: Mapping[Node, GlobalTensor],
        target: Target,
        *,
        in_pieces: bool = False,
    ) -> None:
        """`in_pieces` says that the caller takes the sums out of L0C itself, and maybe not all of them."""
        self.writer, self.product, self.blocking = writer, product, blocking
        self.target, self.slots = target, Slots(writer)
        rows, columns = round_up(blocking.rows, FRACTAL_ROWS), blocking.columns

        def route(base: Node, side: str, l0: Memory, held: int, lines: int) -> Route:
            l1_window = writer.buffer(side, Memory.L1, product.dtype, held)
            l0_window = writer.buffer(side, l0, product.dtype, lines * blocking.step)
            return Route(writer, target.arch, global_window(tensors[base]), l1_window, l0_window)

        left, right = ("image", "filter") if isinstance(product.a, Image) else ("left", "right")
        left_held = left_elements(product, blocking.height, blocking.width, blocking.chunk)
        self.left = route(product.a.base, left, Memory.L0A, left_held, rows)
        self.right = route(
            product.b.base, right, Memory.L0B, columns * product.depth(blocking.chunk), columns
        )
        self.sums = writer.buffer("sums", Memory.L0C, DType.F32, rows * columns)
        self.bias: Route | None = None
        if product.bias:
            l1, table = (
                writer.buffer("bias", memory, DType.F32, columns) for memory in (Memory.L1, Memory.BT)
            )
            self.bias = Route(writer, target.arch, global_window(tensors[product.bias]), l1, table)
        self.weights_stay = weights_stay(product, columns, blocking.chunk)
        self.interlocks = blocking.interlocks(product, target) and not in_pieces
        self.bias_stays = product.groups * product.columns == columns

    def preload(self) -> None:
        """Loads what all tiles share."""
        columns = Span(0, self.product.columns)
        if self.bias_stays:
            self._load_bias(columns)
        if self.weights_stay:
            self.writer.emit(Comment("The right operand stays in L1."))
            self._right_block(0, 0, columns).to_l1(Span(0, self.product.depth(self.product.channels)))

    def locate(self, tile: Expr) -> Tile:
        """Within a panel, tiles follow the order of the result: columns change fastest, images slowest."""
        product, blocking, let = self.product, self.blocking, self.writer.let
        down, across, deep = blocking.grid(product)
        rows, strips = (product.images, down, across), (product.groups, deep)
        if blocking.panel:
            row, column = self._in_panel(tile, math.prod(rows), math.prod(strips))
            image, band, part, group, strip = *unravel(row, rows), *unravel(column, strips)
        else:
            image, band, part, group, strip = unravel(tile, (*rows, *strips))
        image, group = let("image", image), let("group", group)
        is_conv = isinstance(product.a, Image)
        y = self._piece(("out_y", "height"), band, blocking.height, product.height)
        x = self._piece(("out_x", "width") if is_conv else ("row", "m"), part, blocking.width, product.width)
        columns = self._piece(("column", "n"), strip, blocking.columns, product.columns)
        count = let("m", y.count * x.count)
        return Tile(
            Span((image * product.height + y.start) * product.width + x.start, count),
            Span(group * product.columns + columns.start, columns.count),
            let("m_padded", padded(count)),
            image,
            group,
            y,
            x,
        )

    def compute(self, tile: Tile, turn: Expr) -> None:
        """Leaves the tile's sums in L0C. `turn` counts the tiles of this core."""
        product, blocking, writer = self.product, self.blocking, self.writer
        a_offset, b_offset = self._batch_offsets(tile.image)
        left = self._left_block(a_offset, tile)
        right = self._right_block(b_offset, tile.group, tile.columns)
        writer.emit(Comment(f"{product.node.origin.op} ({product.node.origin.where})"))
        if blocking.overlaps_stores(self.target):
            self.slots.alternate("tile", turn, self.sums)
        if self.bias and not self.bias_stays:
            # The bias table keeps one slot: L0A and L0B leave only one free id of M_MTE1.
            self.slots.alternate("tile", turn, self.bias.l1)
            self._load_bias(tile.columns)
        count = ceil_div(product.channels, blocking.chunk)
        with writer.loop("chunk", count) as chunk:
            turn = next_turn(turn, count, chunk)
            self.slots.alternate("chunk", turn, self.left.l1, *([] if self.weights_stay else [self.right.l1]))
            channels = self._piece(("channel", "channels"), chunk, blocking.chunk, product.channels)
            terms = Span(channels.start * product.taps, writer.let("terms", self._terms(channels.count)))
            left.to_l1(channels)
            if not self.weights_stay:
                right.to_l1(terms)
            self._sum_chunk(tile, left, right, terms, turn)

    def store(self, tile: Tile, destination: Window, pitch: Expr) -> None:
        """`destination` is where the tile's first element goes."""
        n, m = tile.columns.count, tile.rows.count
        unit_flag = UNIT_FLIP if self.interlocks else 0
        self.writer.emit(Fixpipe(destination, self.sums, n, m, tile.padded_rows, pitch, unit_flag))

    def finish(self) -> Section:
        """The section with its addresses and flags. Unit flags stand in for those between M and FIX."""
        section = finish_section(self.writer.finish(), self.target, depth=1)
        return replace(section, body=without_fixpipe_flags(section.body)) if self.interlocks else section

    def _in_panel(self, tile: Expr, rows: int, strips: int) -> tuple[Expr, Expr]:
        """A tile's row and strip in the grid. The last panel may be narrower."""
        size, let = self.blocking.panel, self.writer.let
        first, within = let("panel", tile // (rows * size) * size), let("in_panel", tile % (rows * size))
        width = let("strips", maximum(minimum(strips - first, size), 1)) if strips % size else size
        return within // width, first + within % width

    def _piece(self, names: tuple[str, str], index: Expr, size: int, extent: Expr) -> Span:
        if isinstance(extent, int) and extent <= size:
            return Span(0, extent)
        start = self.writer.let(names[0], index * size)
        if isinstance(extent, int) and extent % size == 0:
            return Span(start, size)
        return Span(start, self.writer.let(names[1], minimum(extent - start, size)))

    def _terms(self, channels: Expr) -> Expr:
        if isinstance(self.product.a, Matrix):
            return channels
        return padded(channels, self.left.block) * self.product.taps

    def _sum_chunk(self, tile: Tile, left: LeftBlock, right: MatrixBlock, terms: Span, turn: Expr) -> None:
        size = self.blocking.step
        most = ceil_div(self.product.depth(self.blocking.chunk), size)
        with self.writer.loop("k_step", 1 if most == 1 else chunks(terms.count, size)) as step:
            self.slots.alternate("k_step", next_turn(turn, most, step), self.left.l0, self.right.l0)
            k = Span(0, terms.count) if most == 1 else self._piece(("k_start", "k"), step, size, terms.count)
            left.to_l0(terms.count, k)
            right.to_l0(terms.count, k)
            self._multiply(tile, Span(terms.start + k.start, k.count))

    def _batch_offsets(self, image: Expr) -> tuple[Expr, Expr]:
        a: Expr = 0
        b: Expr = 0
        batch = self.product.batch
        for axis, index in zip(batch, unravel(image, tuple(axis.extent for axis in batch)), strict=True):
            a, b = a + index * axis.a_stride, b + index * axis.b_stride
        return a, b

    def _left_block(self, offset: Expr, tile: Tile) -> LeftBlock:
        a = self.product.a
        offset = offset + a.offset
        if isinstance(a, Matrix):
            if self.product.is_gemv:
                return VectorBlock(self.left, offset)
            return MatrixBlock(self.left, a, offset, tile.across, tile.padded_rows)
        down = Stretch.under(self.writer, a.down, tile.down, ("y", "top", "bottom"))
        across = Stretch.under(self.writer, a.across, tile.across, ("x", "left", "right"))
        offset = offset + tile.group * self.product.channels
        return ImageBlock(self.left, a, offset, down, across, tile.rows.count)

    def _right_block(self, offset: Expr, group: Expr, columns: Span) -> MatrixBlock:
        product, b = self.product, self.product.b
        if not isinstance(b, Fractals):
            return MatrixBlock(self.right, b, offset + b.offset, columns, columns.count)
        first = group * product.columns
        within = Span(columns.start - first, columns.count)
        return FractalBlock(self.right, b, first * product.depth(product.channels), within, columns.count)

    def _load_bias(self, columns: Span) -> None:
        if self.bias:
            self.writer.emit(
                Comment("Sums start from the bias."),
                DataCopy(self.bias.l1, self.bias.gm[columns.start], columns.count),
                DataCopy(self.bias.l0, self.bias.l1, columns.count),
            )

    def _multiply(self, tile: Tile, k: Span) -> None:
        writer, m, n = self.writer, tile.rows.count, tile.columns.count
        first, mmad = equal(k.start, 0), Mmad(self.sums, self.left.l0, self.right.l0, m, n, k.count)
        if self.interlocks:
            last = writer.let("last", equal(k.start + k.count, self.product.depth(self.product.channels)))
            mmad = replace(mmad, unit_flag=UNIT_KEEP + last * (UNIT_FLIP - UNIT_KEEP))
        if first != 1:
            self._order_small_sums(m, n)
        if self.bias is None:
            writer.emit(replace(mmad, from_zero=first))
            return
        first = writer.let("first", first)
        with writer.when(first):
            writer.emit(replace(mmad, bias=self.bias.l0))
        with writer.when(equal(first, 0)):
            writer.emit(mmad)

    def _order_small_sums(self, m: Expr, n: Expr) -> None:
        largest = (self.blocking.rows // FRACTAL_ROWS) * (self.blocking.columns // FRACTAL_ROWS)
        fractals = largest if largest < ORDERED_FRACTALS else (m // FRACTAL_ROWS) * (n // FRACTAL_ROWS)
        with self.writer.when(less(fractals, ORDERED_FRACTALS)):
            self.writer.emit(PipeBarrier(Pipe.M))


def without_fixpipe_flags(block: Block) -> Block:
    """For a section in which unit flags order `Mmad` and `Fixpipe`."""
    return tuple(
        map_body(statement, without_fixpipe_flags)
        for statement in block
        if not (
            isinstance(statement, Flag) and Pipe.FIX in (statement.event.source, statement.event.destination)
        )
    )


def global_window(tensor: GlobalTensor) -> Window:
    return Window(tensor.name, Memory.GM, tensor.type.dtype)


def unravel(number: Expr, extents: tuple[int, ...]) -> list[Expr]:
    """The row-major index of a number that is below the product of `extents`."""
    index: list[Expr] = []
    below = 1
    for axis in reversed(range(len(extents))):
        outermost = extents[axis] > 1 and all(extent == 1 for extent in extents[:axis])
        index.append(number // below if outermost else number // below % extents[axis])
        below *= extents[axis]
    return index[::-1]
