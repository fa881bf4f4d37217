"""The buffers, copies and plain calls that every indexed stage is written in."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

from ascforge.compiler.lowering.vector.transfers import bursts
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, Var, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.arrange import CreateVecIndex
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.isa.calls import cast_modes
from ascforge.ir.isa.copies import DataCopyPad
from ascforge.ir.isa.scalar import ReadScalar
from ascforge.ir.isa.vector import Cast, Compare, Elementwise
from ascforge.ir.kernel import Statement
from ascforge.ir.ops import lookup
from ascforge.ir.ops.reductions import identity
from ascforge.ir.target import BLOCK_BYTES, REPEAT_BYTES, Arch, Memory


class BoxBuilder:
    """`before` and `after` take what runs once, around the loop over the boxes."""

    def __init__(self, writer: SectionWriter, memory: Mapping[Node, Window], arch: Arch) -> None:
        self.writer, self.emit, self.memory, self.arch = writer, writer.emit, memory, arch
        self.before: list[Statement] = []
        self.after: list[Statement] = []

    def buffer(self, label: str, dtype: DType, elements: int) -> Window:
        """Rounded up to whole repeats, which `Compare` always reads."""
        return self.writer.buffer(label, Memory.UB, dtype, round_up(elements, REPEAT_BYTES // dtype.size))

    def load(
        self, dst: Window, src: Window, length: Expr, rows: Expr = 1, pitches: tuple[int, int] = (0, 0)
    ) -> None:
        """`pitches` are those of the rows in global memory and in UB."""
        self.emit(DataCopyPad(dst, src, *bursts(dst.dtype, rows, length, pitches)))

    def store(
        self, dst: Window, src: Window, length: Expr, rows: Expr = 1, pitches: tuple[int, int] = (0, 0)
    ) -> None:
        count, nbytes, gm_gap, ub_gap = bursts(dst.dtype, rows, length, pitches)
        self.emit(DataCopyPad(dst, src, count, nbytes, ub_gap, gm_gap))

    def read(self, name: str, src: Window, index: Expr, assumed: Expr = 0, *, misses: bool = False) -> Var:
        var = Var(self.writer.names.fresh(name))
        self.emit(ReadScalar(var, src, index, assumed, misses))
        return var

    def once(self) -> AbstractContextManager[object]:
        """What is emitted inside runs ahead of the loop over the boxes."""
        return self.writer.into(self.before)

    def call(self, name: str, dst: Window, *sources: "Window | float | Expr", count: Expr) -> Window:
        """An elementwise call. Numbers take the destination's type."""
        operands = tuple(x if isinstance(x, Window) else Scalar(x, dst.dtype) for x in sources)
        self.emit(Elementwise(dst, operands, name, count))
        return dst

    def fold(self, op: str, dst: Window, left: Window, right: Window, count: Expr) -> Window:
        return self.call(lookup(op).call or "", dst, left, right, count=count)

    def convert(self, dst: Window, src: Window, count: int) -> Window:
        """Words of one type are copied by adding 0 to their bits, as A2 has no `Copy` by count."""
        if dst.dtype is src.dtype:
            self.call("Adds", dst.as_type(DType.I32), src.as_type(DType.I32), 0, count=count)
        else:
            self.emit(Cast(dst, (src,), cast_modes(src.dtype, dst.dtype, self.arch)[0], count))
        return dst

    def cast(self, src: Window, dtype: DType, count: int) -> Window:
        """An integer that does not fit saturates."""
        if src.dtype is dtype:
            return src
        return self.convert(self.buffer(f"{src.name.removesuffix('_ub')} {dtype}", dtype, count), src, count)

    def compare(self, label: str, left: Window, mode: str, right: Window | Scalar, count: int) -> Window:
        count = round_up(count, REPEAT_BYTES // left.dtype.size)
        bits = self.buffer(label, DType.U8, count // 8)
        self.emit(Compare(bits, (left, right), mode, count))
        return bits

    def count_up(self, label: str, dtype: DType, count: int, times: int = 1) -> Window:
        """0 up to `count`, so many times over."""
        table = self.buffer(label, dtype, count * times)
        self.emit(CreateVecIndex(table, (Scalar(0, dtype),), count))
        if times > 1:
            with self.writer.loop("row", times - 1) as row:
                self.call("Adds", table[row * count + count], table, 0, count=count)
        return table

    def rows_of_lanes(self, width: int, count: int, lanes: Window | None = None) -> Window:
        """The row of each lane, where rows are `width` long. A2 divides only floats."""
        lanes = lanes or self.count_up("lane", DType.I32, count)
        halves, rows = self.cast(lanes, DType.F32, count), self.buffer("row", DType.I32, count)
        self.call("Adds", halves, halves, 0.5, count=count)
        self.call("Muls", halves, halves, 1 / width, count=count)
        self.emit(Cast(rows, (halves,), "CAST_FLOOR", count))
        return rows


def neutral(fold: str, dtype: DType) -> Scalar:
    return Scalar(-0.0 if fold == "add" and dtype.is_float else identity(fold, dtype), dtype)


def pitch_of(count: int, dtype: DType) -> int:
    """Of rows that each start on a block."""
    return round_up(count, BLOCK_BYTES // dtype.size)
