"""The way of each operand from global memory through L1 to L0."""

from dataclasses import dataclass, replace

from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.ir.expr import Expr, Var, chunks, equal, less, maximum, minimum
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.copies import DataCopy
from ascforge.ir.isa.cube import FRACTAL_ROWS, block_elements
from ascforge.ir.isa.cube_loads import MAX_PITCH, Load2D, Load2DV2, Load3D, LoadSquares, Nd2Nz, Slide
from ascforge.ir.isa.scalar import ReadScalar
from ascforge.ir.sizes import upper
from ascforge.ir.target import Arch, Memory
from ascforge.ir.tile.dot import Image, JoinedRows, Matrix
from ascforge.ir.tile.ranges import Range


@dataclass(frozen=True)
class Route:
    """An operand's three places, and the writer of the copies between them."""

    writer: SectionWriter
    arch: Arch
    gm: Window
    l1: Window
    l0: Window
    table: Window | None = None
    """Of its pages, if it has any."""

    @property
    def block(self) -> int:
        return block_elements(self.gm.dtype)

    @property
    def side(self) -> int:
        """Of the squares that a transposing load works in."""
        return max(self.block, FRACTAL_ROWS)

    def copy_rows(self, dst: Window, src: Window, rows: Expr, columns: Expr, pitch: int, strip: Expr) -> None:
        if upper(pitch) <= MAX_PITCH:
            self.writer.emit(Nd2Nz(dst, src, rows, columns, pitch, strip))
            return
        with self.writer.loop("line", rows) as row:
            self.writer.emit(Nd2Nz(dst[row * self.block], src[row * pitch], 1, columns, 1, strip))


def padded(count: Expr, multiple: int = FRACTAL_ROWS) -> Expr:
    return chunks(count, multiple) * multiple


@dataclass(frozen=True)
class MatrixBlock:
    """Some lines of a matrix: rows of the left operand, or columns of the right one."""

    route: Route
    matrix: Matrix
    lines: Range
    padded_lines: Expr
    """1 for a left operand of one row. `Mmad` then works in GEMV mode, and reads it as a plain vector."""

    def to_l1(self, k: Range) -> None:
        route, pitch = self.route, self.matrix.pitch
        outer, inner = (self.lines, k) if self.matrix.k_contiguous else (k, self.lines)
        strip = self.padded_lines if self.matrix.k_contiguous else padded(k.count, route.side)
        source, pages, writer = route.gm[self.matrix.offset + inner.start], self.matrix.pages, route.writer
        if self.padded_lines == 1:
            route.copy_rows(route.l1, source[outer.start * pitch], 1, k.count, 1, 1)
            return
        if pages is None:
            route.copy_rows(route.l1, source[outer.start * pitch], outer.count, inner.count, pitch, strip)
            return
        assert route.table is not None
        first, end = writer.let("first_page", outer.start // pages.size), outer.start + outer.count
        with writer.loop("page", chunks(end, pages.size) - first) as page:
            top = writer.let("page_start", (first + page) * pages.size)
            low = writer.let("page_low", maximum(top, outer.start))
            number = Var(writer.names.fresh("page_number"))
            writer.emit(ReadScalar(number, route.table, pages.offset + (first + page) * pages.step))
            rows = writer.let("page_rows", minimum(top + pages.size, end) - low)
            place = route.l1[(low - outer.start) * route.block]
            route.copy_rows(
                place, source[number * pages.stride + (low - top) * pitch], rows, inner.count, pitch, strip
            )

    def to_l0(self, held: Expr, k: Range) -> None:
        """`k` counts from the start of the `held` terms that are in L1."""
        if self.padded_lines == 1:
            self.route.writer.emit(self._vector(k))
        elif self.matrix.k_contiguous:
            self.route.writer.emit(self._straight(k))
        elif self.route.gm.dtype.size == 1 and self.route.arch is not Arch.A950:
            self._transpose_bytes(held, k)
        else:
            self.route.writer.emit(self._transposed(held, k))

    def _vector(self, k: Range) -> Load2D | Load2DV2:
        route = self.route
        source, fractals = route.l1[k.start], chunks(k.count, FRACTAL_ROWS * route.block)
        if route.arch is Arch.A950:
            return Load2DV2(route.l0, source, 1, fractals, 1, 1)
        return Load2D(route.l0, source, fractals)

    def _straight(self, k: Range) -> Load2D | Load2DV2 | Load3D:
        route, lines = self.route, self.padded_lines
        source, fractals, strips = (
            route.l1[k.start * lines],
            lines // FRACTAL_ROWS,
            chunks(k.count, route.block),
        )
        if route.arch is Arch.A950:
            return Load2DV2(route.l0, source, fractals, strips, fractals, fractals)
        if route.l0.memory is Memory.L0B:
            return Load2D(route.l0, source, fractals * strips)
        # One 3-D load reorders Nz to A2's Zz, where 2-D loads would take a call for each 16 rows.
        terms = strips * route.block
        return Load3D(route.l0, source, Slide(1), Slide(lines), terms, 0, lines, 0, terms)

    def _transposed(self, held: Expr, k: Range) -> Load2DV2 | Load3D:
        route, lines = self.route, self.padded_lines
        if route.arch is Arch.A950:
            fractals = route.side // FRACTAL_ROWS
            sizes = (chunks(k.count, route.side) * fractals, lines // route.block)
            strides = (chunks(held, route.side) * fractals, lines // FRACTAL_ROWS)
            return Load2DV2(route.l0, route.l1[k.start * route.block], *sizes, *strides, transpose=True)
        image = (Slide(1), Slide(padded(held)), lines)
        return Load3D(route.l0, route.l1, *image, k.start, padded(k.count), 0, lines, transpose=True)

    def _transpose_bytes(self, held: Expr, k: Range) -> None:
        """A2's 3-D load cannot, so each strip of L0B takes a call of its own."""
        route, lines, side = self.route, self.padded_lines, self.route.side
        with route.writer.loop("strip", chunks(k.count, side)) as strip:
            source = route.l1[(k.start + strip * side) * side]
            route.writer.emit(
                LoadSquares(route.l0[strip * side * lines], source, lines // side, chunks(held, side))
            )


@dataclass(frozen=True)
class TwoPartBlock(MatrixBlock):
    """Some lines of a matrix with a tail. The strips of both parts follow one another in L1."""

    tail_gm: Window

    def to_l1(self, k: Range) -> None:
        assert self.matrix.tail is not None
        (start, tail), route, writer = self.matrix.tail, self.route, self.route.writer
        head = writer.let("head_terms", maximum(minimum(start - k.start, k.count), 0))
        with writer.when(less(0, head)):
            super().to_l1(Range(k.start, head, k.size))
        rest = replace(route, gm=self.tail_gm, l1=route.l1[head * self.padded_lines])
        with writer.when(less(head, k.count)):
            terms = Range(k.start + head - start, k.count - head, k.size)
            MatrixBlock(rest, tail, self.lines, self.padded_lines).to_l1(terms)


@dataclass(frozen=True)
class FractalBlock(MatrixBlock):
    """Some columns of a packed right operand. Their part of each strip is one plain copy."""

    def to_l1(self, k: Range) -> None:
        rows, across = (self.lines, k) if self.matrix.k_contiguous else (k, self.lines)
        route, pitch, length = self.route, self.matrix.pitch, rows.count * self.route.block
        source = route.gm[
            self.matrix.offset + across.start * (pitch // route.block) + rows.start * route.block
        ]
        if length == pitch:
            route.writer.emit(DataCopy(route.l1, source, across.count * rows.count))
            return
        with route.writer.loop("strip", across.count // route.block) as strip:
            route.writer.emit(DataCopy(route.l1[strip * length], source[strip * pitch], length))


@dataclass(frozen=True)
class JoinedBlock(MatrixBlock):
    """A2: a whole group lies in L1 as `joined` matrices, one after another, each with every so-manyth row."""

    matrix: JoinedRows

    def to_l1(self, k: Range) -> None:
        matrix, joined, writer = self.matrix, self.matrix.joined, self.route.writer
        rows, height = self.lines if matrix.k_contiguous else k, matrix.group // joined
        with writer.when(less(rows.count, matrix.group)):
            super().to_l1(k)
        pages = matrix.pages and replace(matrix.pages, size=matrix.pages.size // joined)
        wide = Matrix(matrix.base, matrix.offset, matrix.pitch * joined, True, pages)
        with writer.when(equal(rows.count, matrix.group)):
            lines = Range(rows.start // joined, height, height)
            MatrixBlock(self.route, wide, lines, height).to_l1(Range.whole(wide.pitch))

    def to_l0(self, held: Expr, k: Range) -> None:
        route, matrix, writer = self.route, self.matrix, self.route.writer
        count, height = self.lines.count if matrix.k_contiguous else held, matrix.group // matrix.joined
        with writer.when(less(count, matrix.group)):
            super().to_l0(held, k)
        with writer.when(equal(count, matrix.group)):
            if not matrix.k_contiguous:
                own = replace(route, l1=route.l1[k.start // height * (height * matrix.pitch)])
                step = replace(k, start=k.start % height)
                MatrixBlock(own, matrix, self.lines, self.padded_lines).to_l0(height, step)
                return
            with (
                writer.loop("strip", k.count // route.block) as strip,
                writer.loop("set", matrix.joined) as n,
            ):
                source = route.l1[(n * matrix.pitch + k.start + strip * route.block) * height]
                place = route.l0[(strip * matrix.group + n * height) * route.block]
                writer.emit(Load2D(place, source, height // FRACTAL_ROWS))


@dataclass(frozen=True)
class ImageBlock:
    """The pixels under one piece. `Nd2Nz` lays them out as the [C1, H, W, C0] that img2col reads."""

    route: Route
    image: Image
    corner: Expr
    down: Slide
    across: Slide
    rows: Expr

    def to_l1(self, channels: Range) -> None:
        route, image = self.route, self.image
        height, width = self.down.extent, self.across.extent
        source, pixels = route.gm[self.corner + channels.start], height * width
        if width == image.across.extent and image.row_pitch == image.across.extent * image.pitch:
            route.copy_rows(route.l1, source, pixels, channels.count, image.pitch, pixels)
            return
        with route.writer.loop("in_row", height) as row:
            row_l1, row_gm = route.l1[row * width * route.block], source[row * image.row_pitch]
            route.copy_rows(row_l1, row_gm, width, channels.count, image.pitch, pixels)

    def to_l0(self, held: Expr, k: Range) -> None:
        route, slides = self.route, (self.down, self.across)
        channels = held // self.image.taps
        stride = chunks(self.rows, FRACTAL_ROWS) if route.arch is Arch.A950 else None
        block = (0, self.rows, k.start, k.count)
        route.writer.emit(
            Load3D(route.l0, route.l1, *slides, channels, *block, dst_stride=stride, fill=self.image.fill)
        )
