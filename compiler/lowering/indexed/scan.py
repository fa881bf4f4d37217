"""Running sums and extremes. In UB the axis runs down the rows, so a shift along it is in whole blocks."""

from ascforge.compiler.lowering.indexed.builder import BoxBuilder, neutral
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, ceil_div, chunks, round_up
from ascforge.ir.isa.arrange import Duplicate, Gather
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.isa.scalar import ScalarLoop
from ascforge.ir.isa.vector import Select
from ascforge.ir.target import REPEAT_BYTES
from ascforge.ir.tile.indexed import Scan

F32, I32 = DType.F32, DType.I32


def select_scan(builder: BoxBuilder, stage: Scan) -> None:
    writer, (outer, along, inner), (source,) = builder.writer, stage.box, stage.sources
    given, (_, extent, row) = stage.result.inputs[0].type, stage.result.shape
    dtype, rows = F32 if given.dtype.is_float else given.dtype, stage.piece
    lanes, transposes = Scan.lanes(given, outer.size, inner.size), Scan.transposes(given)
    size = lanes * rows

    def turned(dst: Window, src: Window, height: int, width: int) -> Window:
        builder.emit(Gather(dst, (src, _transposing(builder, height, width)), size))
        return dst

    values = _Running(builder, "running", stage.fold, dtype, lanes, rows)
    leaders = _Running(builder, "leader", "maximum", I32, lanes, rows) if stage.positions else None
    with writer.loop("piece", chunks(along.count, rows), ceil_div(along.size, rows)) as number:
        piece = along.piece(writer.let, ("first", "terms"), number, rows)
        if transposes:
            shape, strides, pitch = (piece.count, outer.count), (source.outer_stride, extent), rows
        else:
            shape, strides, pitch = (inner.count, piece.count), (source.stride, row), lanes
        x = builder.buffer("x", given.dtype, size)
        first = builder.memory[source.base][source.address(outer.start, piece.start, inner.start)]
        builder.load(x, first, *shape, (strides[0], pitch))
        if dtype is DType.I64:
            y = values.one_by_one(x, piece.count, inner.count)
        else:
            terms = builder.buffer("terms", dtype, size) if leaders else values.terms
            if transposes:
                turned(terms, builder.cast(x, dtype, size), lanes, rows)
            else:
                builder.convert(terms, x, size)
            if leaders:
                builder.convert(values.terms, terms, size)
                _mark_leaders(builder, leaders.terms, terms, values.in_steps(), piece.start, lanes, rows)
            found = (leaders or values).in_steps()
            if transposes:
                y = builder.cast(
                    turned(builder.buffer("y", found.dtype, size), found, rows, lanes),
                    stage.result.dtype,
                    size,
                )
            else:
                y = builder.convert(builder.buffer("y", stage.result.dtype, size), found, size)
        first = builder.memory[stage.result][(outer.start * extent + piece.start) * row + inner.start]
        builder.store(first, y, *shape, (strides[1], pitch))


class _Running:
    """Folds down the rows of one piece after another. It starts afresh where it is made."""

    def __init__(
        self, builder: BoxBuilder, label: str, fold: str, dtype: DType, lanes: int, rows: int
    ) -> None:
        self.builder, self.fold, self.lanes, self.rows = builder, fold, lanes, rows
        self.carry, start, above = (
            builder.buffer("carry", dtype, lanes),
            neutral(fold, dtype),
            lanes * rows // 2,
        )
        if dtype is DType.I64:
            builder.emit(ScalarLoop("copy", self.carry, (start,), lanes))
            return
        builder.emit(Duplicate(self.carry, (start,), lanes))
        with builder.once():
            sides = [
                builder.buffer(label, dtype, above + round_up(lanes * rows, REPEAT_BYTES // dtype.size))
                for _ in range(2)
            ]
            builder.emit(*(Duplicate(side, (start,), above) for side in sides))
        self.terms, self.spare = (side[above] for side in sides)

    def in_steps(self) -> Window:
        """Each step folds in what stands twice as far up. Neutral rows stand above the first of `terms`."""
        builder, lanes, size = self.builder, self.lanes, self.lanes * self.rows
        totals, other = builder.fold(self.fold, self.terms, self.terms, self.carry, lanes), self.spare
        for step in range(self.rows.bit_length() - 1):
            totals, other = builder.fold(self.fold, other, totals, totals[-lanes * 2**step], size), totals
        builder.convert(self.carry, totals[size - lanes], lanes)
        return totals

    def one_by_one(self, terms: Window, rows: Expr, width: Expr) -> Window:
        """A2 has i64 only on the scalar unit."""
        builder, lanes = self.builder, self.lanes
        totals = builder.buffer("y", terms.dtype, lanes * self.rows)
        builder.emit(ScalarLoop(self.fold, totals, (self.carry, terms), width))
        with builder.writer.loop("row", rows - 1) as row:
            above, own = row * lanes, row * lanes + lanes
            builder.emit(ScalarLoop(self.fold, totals[own], (totals[above], terms[own]), width))
        builder.emit(ScalarLoop("copy", self.carry, (totals[(rows - 1) * lanes],), width))
        return totals


def _mark_leaders(
    builder: BoxBuilder, marks: Window, terms: Window, extremes: Window, start: Expr, lanes: int, rows: int
) -> None:
    """The position of each term that is the extreme so far or NaN, and 0 for the rest."""
    size = lanes * rows
    with builder.once():
        table = builder.rows_of_lanes(lanes, size)
    # A2 selects only floats, which moves any bits.
    own = builder.call("Adds", builder.buffer("position", I32, size), table, start, count=size).as_type(F32)
    marks = marks.as_type(F32)
    builder.emit(
        Select(marks, (builder.compare("leads", terms, "EQ", extremes, size), own, Scalar(0, F32)), size)
    )
    if terms.dtype.is_float:
        builder.emit(
            Select(marks, (builder.compare("is number", terms, "EQ", terms, size), marks, own), size)
        )


def _transposing(builder: BoxBuilder, height: int, width: int) -> Window:
    """The byte offsets that `Gather` transposes words by. `height` is a power of two."""
    with builder.once():
        count = height * width
        offsets, column = builder.count_up("offsets", I32, count), builder.buffer("column", I32, count)
        builder.call("ShiftRight", column, offsets, height.bit_length() - 1, count=count)
        builder.call("Muls", column, column, (count - 1) * I32.size, count=count)
        builder.call("Muls", offsets, offsets, width * I32.size, count=count)
        return builder.call("Sub", offsets, offsets, column, count=count).as_type(DType.U32)
