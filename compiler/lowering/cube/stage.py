"""Writes the loops of a `Dot`: over its pieces, the chunks of each sum, and the steps of a chunk."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ascforge.compiler.lowering.cube.operands import (
    FractalBlock,
    ImageBlock,
    JoinedBlock,
    MatrixBlock,
    Route,
    TwoPartBlock,
    padded,
)
from ascforge.compiler.lowering.landing import Landing
from ascforge.compiler.lowering.uses import map_body
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, ceil_div, chunks, equal, less, maximum, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.copies import DataCopy
from ascforge.ir.isa.cube import FRACTAL_ROWS, ORDERED_FRACTALS, UNIT_FLIP, UNIT_KEEP, Fixpipe, Mmad
from ascforge.ir.isa.sync import Flag, PipeBarrier
from ascforge.ir.kernel import Block, Comment
from ascforge.ir.ops.cube import sum_dtype
from ascforge.ir.sizes import lower, upper
from ascforge.ir.target import Arch, Memory, Pipe
from ascforge.ir.tile.dot import Dot, Fractals, Image, JoinedRows, Matrix
from ascforge.ir.tile.program import TileProgram
from ascforge.ir.tile.ranges import Range, unravel

LeftBlock = ImageBlock | MatrixBlock
Places = Mapping[Node, Window]


@dataclass(frozen=True)
class Piece:
    """What L0C holds: a matrix with a row for each of `m` pixels."""

    down: Range
    across: Range
    columns: Range
    m: Expr
    padded_m: Expr


class DotSelector:
    def __init__(
        self,
        writer: SectionWriter,
        dot: Dot,
        program: TileProgram,
        arch: Arch,
        sum_slots: int,
        landing: Landing | None,
    ) -> None:
        self.writer, self.dot, self.arch, self.landing = writer, dot, arch, landing
        blocking, left, columns = dot.blocking, dot.left, dot.columns
        alone = sum(isinstance(stage, Dot) for stage in program.stages) == 1
        self.right_stays = program.keeps_right(dot)
        self.bias_stays = (
            dot.bias is not None
            and alone  # the bias table is too small for several
            and dot.trips[2] == 1
            and program.stands_still(dot.bias.base, dot.bias.offset, columns.start, columns.count)
        )
        # A piece that fills L0C is handed to Fixpipe and back by unit flags, block by block.
        # Every block that is summed then has to be stored.
        self.interlocks = alone and sum_slots == 1 and dot.whole_fractals and not landing

        def buffer(label: str, memory: Memory, dtype: DType, elements: int, family: str | None) -> Window:
            window = writer.buffer(label, memory, dtype, elements)
            if family and not alone:
                writer.needs.families[window.name] = family
            return window

        rows, dtype = round_up(upper(blocking.rows), FRACTAL_ROWS), dot.dtype
        a, b = ("image", "filter") if isinstance(left, Image) else ("left", "right")
        held = left.held(blocking.height, blocking.width, blocking.chunk)
        self.left_l1 = buffer(a, Memory.L1, dtype, held, None if dot.keeps_left else "operands")
        self.left_l0 = buffer(a, Memory.L0A, dtype, rows * blocking.step, "operands")
        held = blocking.columns * left.depth(blocking.chunk)
        self.right_l1 = buffer(b, Memory.L1, dtype, held, None if self.right_stays else "operands")
        self.right_l0 = buffer(b, Memory.L0B, dtype, blocking.columns * blocking.step, "operands")
        self.sums = buffer("sums", Memory.L0C, sum_dtype(dtype), rows * blocking.columns, "sums")
        writer.needs.slots[self.sums.name] = sum_slots
        if dot.bias:
            family = None if self.bias_stays else "bias"
            self.bias_l1 = buffer("bias", Memory.L1, sum_dtype(dtype), blocking.columns, family)
            self.bias_table = buffer("bias", Memory.BT, sum_dtype(dtype), blocking.columns, family)
            writer.needs.slots[self.bias_table.name] = 1  # L0A and L0B leave only one free id of M_MTE1

    def preload(self, places: Places) -> None:
        """Loads what all pieces share."""
        dot = self.dot
        if self.bias_stays:
            self._load_bias(places, dot.columns)
        if self.right_stays:
            self.writer.emit(Comment("The right operand stays in L1."))
            self._right_block(places, dot.columns).to_l1(self._terms(dot.channels))

    def select(self, places: Places) -> None:
        """All pieces. Columns change fastest."""
        dot, writer, blocking = self.dot, self.writer, self.dot.blocking
        cuts = (
            (dot.down, ("piece_y", "piece_height"), blocking.height),
            (dot.across, ("piece_x", "piece_width"), blocking.width),
            (dot.columns, ("piece_column", "piece_n"), blocking.columns),
        )
        if dot.keeps_left:
            self._left_block(places, self._piece((dot.down, dot.across, dot.columns))).to_l1(dot.channels)
        counts = [chunks(whole.count, size) if upper(whole.size - size) > 0 else 1 for whole, _, size in cuts]
        # Only the count of the outermost axis can vary without a division by a variable.
        outer = next((axis for axis, trips in enumerate(dot.trips) if trips != 1), 0)
        with writer.loop("piece", counts[outer] * (dot.pieces // dot.trips[outer]), dot.pieces) as number:
            indices = unravel(number, dot.trips)
            down, across, columns = (
                whole.piece(writer.let, names, index, size)
                for (whole, names, size), index in zip(cuts, indices, strict=True)
            )
            wanted: Expr = 1
            for axis in range(outer + 1, len(cuts)):
                wanted *= 1 if isinstance(counts[axis], int) else less(indices[axis], counts[axis])
            with writer.when(wanted):
                self.store_piece(places, self.sum_piece(places, (down, across, columns)))

    def sum_piece(self, places: Places, ranges: tuple[Range, Range, Range]) -> Piece:
        """Leaves its sums in L0C."""
        dot, writer, size = self.dot, self.writer, self.dot.blocking.chunk
        piece = self._piece(ranges)
        left, right = self._left_block(places, piece), self._right_block(places, piece.columns)
        writer.emit(Comment(str(dot.result.base.origin)))
        if not self.bias_stays:
            self._load_bias(places, piece.columns)
        most = ceil_div(dot.channels.size, size)
        with writer.loop("chunk", 1 if most == 1 else chunks(dot.channels.count, size), most) as chunk:
            channels = dot.channels.piece(writer.let, ("channel", "channels"), chunk, size)
            terms = self._terms(channels)
            if not dot.keeps_left:
                left.to_l1(channels)
            if not self.right_stays:
                right.to_l1(terms)
            self._sum_chunk(piece, left, right, terms)
        return piece

    def store_piece(self, places: Places, piece: Piece) -> None:
        result, n = self.dot.result, self._strips(piece.columns)
        if self.landing:
            self.landing.fill(self.writer, places[result.base], self.sums, piece.m, n, piece.padded_m)
            return
        pixel = piece.down.start * result.row_pitch + piece.across.start * result.pitch
        destination = places[result.base][result.offset + pixel + piece.columns.start]
        unit_flag = UNIT_FLIP if self.interlocks else 0
        self.writer.emit(Fixpipe(destination, self.sums, n, piece.m, piece.padded_m, result.pitch, unit_flag))

    def _piece(self, ranges: tuple[Range, Range, Range]) -> Piece:
        m = self.writer.let("m", ranges[0].count * ranges[1].count)
        return Piece(*ranges, m, self.writer.let("m_padded", padded(m)))

    def _strips(self, columns: Range) -> Expr:
        """The columns in whole strips of 16."""
        return (
            columns.count
            if columns.grain % FRACTAL_ROWS == 0
            else self.writer.let("n_padded", padded(columns.count))
        )

    def _terms(self, channels: Range) -> Range:
        left = self.dot.left
        count = self.writer.let("terms", left.terms(channels.count))
        return Range(channels.start * left.taps, count, left.depth(channels.size))

    def _sum_chunk(self, piece: Piece, left: LeftBlock, right: MatrixBlock, terms: Range) -> None:
        size = self.dot.blocking.step
        most = ceil_div(terms.size, size)
        held = Range(0, terms.count, terms.size, terms.count if isinstance(terms.count, int) else 1)
        with self.writer.loop("k_step", 1 if most == 1 else chunks(terms.count, size), most) as step:
            k = held.piece(self.writer.let, ("k_start", "k"), step, size)
            left.to_l0(terms.count, k)
            right.to_l0(terms.count, k)
            self._multiply(
                piece, terms.start + k.start - self.dot.channels.start * self.dot.left.taps, k.count
            )

    def _is_gemv(self, piece: Piece) -> bool:
        return isinstance(self.dot.left, Matrix) and piece.across.size == 1

    def _left_block(self, places: Places, piece: Piece) -> LeftBlock:
        left, let = self.dot.left, self.writer.let
        route = Route(self.writer, self.arch, places[left.base], self.left_l1, self.left_l0)
        if isinstance(left, Matrix):
            lines = 1 if self._is_gemv(piece) else piece.padded_m
            if left.tail:
                return TwoPartBlock(route, left, piece.across, lines, places[left.tail[1].base])
            return MatrixBlock(route, left, piece.across, lines)
        down, slide_down = left.down.over(let, piece.down, ("y", "top", "bottom"))
        across, slide_across = left.across.over(let, piece.across, ("x", "left", "right"))
        corner = left.offset + down.start * left.row_pitch + across.start * left.pitch
        return ImageBlock(route, left, corner, slide_down, slide_across, piece.m)

    def _right_block(self, places: Places, columns: Range) -> MatrixBlock:
        right = self.dot.right
        table = places[right.pages.table] if right.pages else None
        route = Route(self.writer, self.arch, places[right.base], self.right_l1, self.right_l0, table)
        if isinstance(right, JoinedRows):
            return JoinedBlock(route, right, columns, self._strips(columns))
        if right.tail:
            return TwoPartBlock(route, right, columns, self._strips(columns), places[right.tail[1].base])
        kind = FractalBlock if isinstance(right, Fractals) else MatrixBlock
        return kind(route, right, columns, self._strips(columns))

    def _load_bias(self, places: Places, columns: Range) -> None:
        if bias := self.dot.bias:
            self.writer.emit(
                Comment("Sums start from the bias."),
                DataCopy(self.bias_l1, places[bias.base][bias.offset + columns.start], columns.count),
                DataCopy(self.bias_table, self.bias_l1, columns.count),
            )

    def _multiply(self, piece: Piece, done: Expr, k: Expr) -> None:
        """Adds `k` more terms to the `done` that are in the sums."""
        writer, dot, m, n = self.writer, self.dot, piece.m, piece.columns.count
        if not self._is_gemv(piece) and lower(piece.down.grain * piece.across.grain) < 2:
            m = maximum(m, 2)  # one row would switch `Mmad` to GEMV mode
        first, mmad = equal(done, 0), Mmad(self.sums, self.left_l0, self.right_l0, m, n, k)
        if self.interlocks:
            last = writer.let("last", equal(done + k, dot.left.terms(dot.channels.count)))
            mmad = replace(mmad, unit_flag=UNIT_KEEP + last * (UNIT_FLIP - UNIT_KEEP))
        if first != 1:
            self._order_small_sums(m, n)
        if dot.bias is None:
            writer.emit(replace(mmad, from_zero=first))
            return
        first = writer.let("first", first)
        with writer.when(first):
            writer.emit(replace(mmad, bias=self.bias_table))
        with writer.when(equal(first, 0)):
            writer.emit(mmad)

    def _order_small_sums(self, m: Expr, n: Expr) -> None:
        blocking = self.dot.blocking
        largest = (upper(blocking.rows) // FRACTAL_ROWS) * (blocking.columns // FRACTAL_ROWS)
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
