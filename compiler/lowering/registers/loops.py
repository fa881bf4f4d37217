"""Writes a region as a vector function: a loop over rows, and in it a loop over *strips* for each pass.

A strip is one register's worth of a row. Where every operand lies alike, the whole tile is one row.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ascforge.compiler.lowering.registers.calls import choose, convert, elementwise, select_op
from ascforge.compiler.lowering.registers.regions import RegisterRegion, passes_of
from ascforge.compiler.lowering.registers.writer import FunctionWriter, Held, Interleaved
from ascforge.compiler.lowering.vector.builder import Layout, Operand, UbValue
from ascforge.compiler.lowering.vector.folds import call_of, fold_of
from ascforge.ir import ops
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, ceil_div
from ascforge.ir.graph import Origin
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.registers import (
    Address,
    Pointer,
    RegAccumulate,
    RegCounter,
    RegDuplicate,
    Register,
    RegLoad,
    RegMask,
    RegReduce,
    RegStore,
)
from ascforge.ir.isa.vector_function import HardwareLoop, RegisterStatement, VectorFunction
from ascforge.ir.kernel import Comment
from ascforge.ir.ops.reductions import identity
from ascforge.ir.sizes import is_fixed, upper
from ascforge.ir.tile.nest import Reduce, Term


@dataclass(frozen=True)
class Traversal:
    """How a function walks its operands. `rows`, or the `pitch` of a lone row, may be a run-time size."""

    lanes: int
    rows: int
    pitch: int
    columns: Expr
    """How many of a row's elements take part."""
    along: Layout
    """What an operand varies along if its lanes differ."""
    together: int = 1
    """The rows of one trip. Their calls do not depend on each other, so two can issue at once."""

    @property
    def strips(self) -> int:
        return 1 if upper(self.pitch) <= self.lanes else ceil_div(self.pitch, self.lanes)


class RegionWriter:
    """`operands` has the region's inputs and results, where truth values are numbers."""

    def __init__(
        self,
        region: RegisterRegion,
        traversal: Traversal,
        operands: Mapping[Term, Operand],
        layouts: Mapping[Term, Layout],
        pointers: Mapping[UbValue, Pointer],
    ) -> None:
        self.region, self.walk = region, traversal
        self.operands, self.layouts, self.pointers = operands, layouts, pointers
        self.writer = FunctionWriter(traversal.lanes)
        self.strips = traversal.strips
        self.is_ragged = traversal.columns != self.strips * traversal.lanes
        self.known = passes_of(region.terms)
        self.reads = Counter(operand for term in region.terms for operand in term.operands)
        self.values: dict[Term, Held] = {}
        self.row_block = self.writer.body
        self.rows, self.row_strides = range(1), tuple[int, ...]()
        """The rows of the first trip, and how far each trip moves them if there is a loop."""
        self.row_mask = self.writer.all
        self.announced: Origin | None = None
        self.has_comments = len({term.node.origin for term in region.terms}) > 1

    def write(self) -> VectorFunction:
        writer, walk = self.writer, self.walk
        if self.is_ragged and self.strips == 1:
            self.row_mask = self._count_down(writer.prologue, writer.prologue)
        trips, spare = (
            divmod(walk.rows, walk.together)
            if is_fixed(walk.rows)
            else (ceil_div(walk.rows, walk.together), 0)
        )
        if walk.together > 1:
            writer.body.append(Comment("Two rows at a time, so that one issues while the other waits."))
        if trips != 1:
            body: list[RegisterStatement] = []
            self._write_rows(body, range(walk.together), (walk.together,))
            writer.body.append(HardwareLoop("pair" if walk.together > 1 else "row", trips, tuple(body)))
        else:
            self._write_rows(writer.body, range(walk.together), ())
        if spare:
            self._write_rows(writer.body, range(walk.rows - spare, walk.rows), ())
        return writer.finish()

    def _is_along(self, term: Term) -> bool:
        return self.walk.along in self.layouts[term]

    def _write_rows(self, block: list[RegisterStatement], rows: range, strides: tuple[int, ...]) -> None:
        self.row_block, self.rows, self.row_strides = block, rows, strides
        self.values = {x: held for x, held in self.values.items() if self._stands_still(x)}
        with self.writer.into(block, self.writer.all):
            for number in range(max(self.known.values()) + 1):
                folds = [
                    x for x in self.region.terms if isinstance(x, Reduce) and self.known[x] == number + 1
                ]
                results = [x for x in self.region.results if self._is_along(x) and self.known[x] == number]
                if folds or results:
                    self._write_pass(folds, results)
            results = [x for x in self.region.results if not self._is_along(x)]
            for term, held in [(term, self._value(term)) for term in results]:
                self._store(term, held)

    def _write_pass(self, folds: Sequence[Term], results: Sequence[Term]) -> None:
        writer = self.writer
        totals = {term: self._start_total(term) for term in folds} if self.strips != 1 else {}
        with self._strip_loop():
            for term in folds:
                source = self._value(term.operands[0])
                self._announce(term)
                part = writer.in_register(convert(writer, source, DType.F32))
                if self.strips == 1:
                    totals[term] = (
                        choose(writer, (writer.mask,), part, _neutral(term)) if self.is_ragged else part
                    )
                    continue
                for total, more in zip(totals[term], part, strict=True):
                    writer.block.append(
                        RegAccumulate(
                            total, (total, more), writer.mask, call_of(fold_of(term)), self.is_ragged
                        )
                    )
            for term, held in [(term, self._value(term)) for term in results]:
                self._store(term, held)
        for term in folds:
            writer.label = _label(term)
            total_lanes = writer.call(
                partial(RegReduce, name=call_of(fold_of(term))), DType.F32, totals[term]
            )
            if self.reads[term]:
                total_lanes = writer.call(RegDuplicate, DType.F32, total_lanes)
            self.values[term] = convert(writer, total_lanes, term.dtype)

    def _start_total(self, term: Term) -> Interleaved:
        totals = tuple(self.writer.new(DType.F32, _label(term), row) for row in range(len(self.rows)))
        self.writer.block += [RegDuplicate(total, (_neutral(term),), None) for total in totals]
        return totals

    @contextmanager
    def _strip_loop(self) -> Iterator[None]:
        """A row of one strip needs none, and its values stay in their registers from pass to pass."""
        writer = self.writer
        if self.strips == 1:
            with writer.into(self.row_block, self.row_mask):
                yield
            return
        body: list[RegisterStatement] = []
        self.announced = None
        with writer.into(body, self._count_down(self.row_block, body) if self.is_ragged else writer.all):
            yield
        self.row_block.append(HardwareLoop("strip", self.strips, tuple(body)))
        self.values = {term: held for term, held in self.values.items() if not self._is_along(term)}

    def _count_down(self, before: list[RegisterStatement], inside: list[RegisterStatement]) -> Register:
        left, mask = self.writer.new(DType.U32, "left", lanes=1), self.writer.new(DType.BOOL, "strip")
        before.append(RegCounter(left, (Scalar(self.walk.columns, DType.U32),), None))
        inside.append(RegMask(mask, (left,), None))
        return mask

    def _stands_still(self, term: Term) -> bool:
        return term not in self.known and not self._is_along(term) and not self._differs_by_row(term)

    def _differs_by_row(self, term: Term) -> bool:
        return self.walk.rows != 1 and Layout.ROWS in self.layouts[term]

    def _value(self, term: Term) -> Held:
        """Made in the outermost block where it stands still, which is written ahead of the open loops."""
        if term not in self.values:
            writer = self.writer
            if self._is_along(term):
                block, mask = writer.block, writer.mask
            else:
                block, mask = writer.prologue if self._stands_still(term) else self.row_block, writer.all
            with writer.into(block, mask):
                self.values[term] = self._compute(term) if term in self.known else self._load(term)
        return self.values[term]

    def _compute(self, term: Term) -> Held:
        first = term.operands[0]
        fused = (
            (ops.lookup(term.node.op).call, term.dtype) == ("Exp", DType.F32)
            and first in self.known
            and ops.lookup(first.node.op).call == "Sub"
            and self.reads[first] == 1
            and first not in self.region.results
        )
        operands = [self._value(operand) for operand in (first if fused else term).operands]
        self._announce(term)
        if fused:
            return elementwise(self.writer, "ExpSub", *map(self.writer.in_register, operands))
        return select_op(self.writer, term.node.op, term.dtype, operands)

    def _announce(self, term: Term) -> None:
        result = self.operands.get(term)
        self.writer.label = (
            f"new {result.label}" if isinstance(result, UbValue) and self._is_loaded(result) else _label(term)
        )
        if self.has_comments and self._is_along(term) and self.announced is not term.node.origin:
            self.announced = term.node.origin
            self.writer.block.append(Comment(str(term.node.origin)))

    def _is_loaded(self, value: UbValue) -> bool:
        return any(self.operands[term] == value for term in self.region.inputs)

    def _load(self, term: Term) -> Held:
        writer, operand = self.writer, self.operands[term]
        if isinstance(operand, Scalar):
            return operand
        writer.label = operand.label
        addresses = self._addresses(term)
        registers = tuple(writer.new(operand.dtype, row=row) for row in range(len(addresses)))
        for register, address in zip(registers, addresses, strict=True):
            writer.block.append(RegLoad(register, (address,), None, not self._is_along(term)))
        return convert(writer, registers, DType.BOOL) if term.dtype is DType.BOOL else registers

    def _store(self, term: Term, held: Held) -> None:
        writer = self.writer
        registers = writer.in_register(convert(writer, held, self.operands[term].dtype))
        for address, register in zip(self._addresses(term), registers, strict=True):
            writer.block.append(RegStore(address, (register,), writer.mask, not self._is_along(term)))

    def _addresses(self, term: Term) -> list[Address]:
        operand = self.operands[term]
        assert isinstance(operand, UbValue)
        if self._stands_still(term) and term not in self.region.results:
            return [Address(self.pointers[operand])]
        step = (self.walk.pitch if self._is_along(term) else 1) if self._differs_by_row(term) else 0
        strides = tuple(step * stride for stride in self.row_strides)
        if self._is_along(term) and self.strips != 1:
            strides += (self.walk.lanes,)
        return [Address(self.pointers[operand], row * step, strides) for row in (self.rows if step else [0])]


def _neutral(term: Term) -> Scalar:
    return Scalar(identity(fold_of(term), DType.F32), DType.F32)


def _label(term: Term) -> str:
    if isinstance(term, Reduce):
        return term.node.op.replace("reduce", "row")
    return f"as {term.dtype.short}" if term.node.op == "cast" else term.node.op
