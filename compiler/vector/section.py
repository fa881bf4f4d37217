"""Lowers a tiled nest. Each term is computed in the outermost loop where it stands still."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.compiler.tiling.terms import Axes, Choose, Load, Reduce, Splat, Store, Term
from ascforge.compiler.tiling.tile import Tile
from ascforge.compiler.vector import transfers
from ascforge.compiler.vector.arithmetic import apply
from ascforge.compiler.vector.arrange import expand, fill_window
from ascforge.compiler.vector.bench import (
    Bench,
    Layout,
    Operand,
    Resident,
    Scope,
    Span,
    held_as,
    joint_layout,
)
from ascforge.compiler.vector.convert import cast, to_f32, wrap
from ascforge.compiler.vector.folds import fold_lanes, fold_rows, fold_windows
from ascforge.compiler.vector.guards import Box, guarded_box, keep_box
from ascforge.compiler.vector.logic import to_bits
from ascforge.ir import ops
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import CORE, Expr, Var, ceil_div, chunks, less, minimum
from ascforge.ir.graph import Node, Origin
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.kernel import Comment, Let, Section
from ascforge.ir.ops.reductions import identity
from ascforge.ir.target import Arch, Unit

Ranges = Mapping[int, tuple[Expr, Expr]]
"""A start and a count for some axes."""


def lower_tile(tile: Tile, arch: Arch, memory: Mapping[Node, Window], names: Mapping[Node, str]) -> Section:
    """`memory` says where each loaded or stored node lies, and `names` what the model calls it."""
    writer = SectionWriter(Unit.VECTOR, tile.cores)
    lowering = NestLowering(Bench(writer, tile, arch), memory, names)
    with lowering.tiles():
        lowering.stores()
    return writer.finish()


class NestLowering:
    def __init__(self, bench: Bench, memory: Mapping[Node, Window], names: Mapping[Node, str]) -> None:
        self.bench = bench
        self.tile = bench.tile
        self.memory = memory
        self.names = names
        nest = self.tile.nest
        self.uses = Counter(operand for term in nest.terms for operand in term.operands)
        self.uses.update(store.term for store in nest.stores)
        self.announced: dict[Scope, Origin] = {}

    @contextmanager
    def tiles(self) -> Iterator[None]:
        """The loop over this core's tiles."""
        bench, writer, root, tile = self.bench, self.bench.writer, self.bench.root, self.tile
        axes = tile.looped(tile.nest.parallel)
        number = Var(writer.names.fresh("tile"))
        ranges: Ranges = {}
        steps = writer.share(tile.count(axes))
        if tile.share:
            (axis,) = axes
            share = bench.constant("core_share", tile.share)
            with writer.into(root.head):
                first = writer.let("first", CORE * share)
                ranges = {axis: (first, writer.let("own", minimum(share, tile.nest.extents[axis] - first)))}
            steps = chunks(ranges[axis][1], tile.size(axis))
        with writer.into(root.body), writer.loop("step", steps) as step:
            scope = root if step == 0 else Scope(root)
            scope.head.append(Let(number, CORE * tile.steps + step if ranges else CORE + step * writer.cores))
            self._bind(scope, axes, step if ranges else number, ranges)
            with bench.at(scope):
                yield
            if scope is not root:
                writer.emit(*scope.head, *scope.body, *scope.tail)
        writer.emit(*root.head, *root.body, *root.tail)

    @contextmanager
    def _loop(self, name: str, axes: Axes) -> Iterator[None]:
        """One loop over all the tiles along `axes`."""
        bench, axes = self.bench, self.tile.looped(axes)
        if not axes:
            yield
            return
        with bench.writer.loop(name, self.tile.count(axes)) as trip:
            scope = Scope(bench.scope)
            self._bind(scope, axes, trip)
            with bench.at(scope):
                yield
            bench.emit(*scope.head, *scope.body, *scope.tail)

    @contextmanager
    def block(self, ranges: Ranges, lane: Expr) -> Iterator[Expr]:
        """The tiles of one block of a larger nest, which two cores take in turn. `lane` is 0 or 1.

        Yields how many of them this core has had before.
        """
        bench, writer = self.bench, self.bench.writer
        looped = self.tile.looped(self.tile.nest.parallel)
        tiles = self.tile.count(looped)
        with writer.loop("turn", ceil_div(tiles, 2)) as turn:
            scope = Scope(bench.root)
            number = writer.let("piece", lane + turn * 2)
            self._bind(scope, looped, number, ranges)
            writer.emit(*scope.head)
            scope.head.clear()
            wanted = less(number, tiles) if tiles % 2 else 1
            for axis, valid in scope.valid.items():
                wanted *= 1 if isinstance(ranges.get(axis, (0, 0))[1], int) else less(0, valid)
            with writer.when(wanted):
                with bench.at(scope):
                    yield turn
                writer.emit(*scope.head, *scope.body, *scope.tail)

    def _bind(self, scope: Scope, axes: Axes, number: Expr, ranges: Ranges | None = None) -> None:
        """Makes `scope` the place of tile `number` along `axes`, counted from the starts of `ranges`."""
        bench, tile, ranges = self.bench, self.tile, ranges or {}
        ordered = sorted(axes)
        indices: dict[int, Expr] = dict.fromkeys(ranges, 0)
        for position, axis in enumerate(ordered):
            index = number // tile.count(ordered[position + 1 :])
            indices[axis] = index % tile.trips[axis] if position else index
        with bench.writer.into([]) as lets:
            for axis, index in indices.items():
                name = {tile.rows: "row", tile.columns: "column"}.get(axis, "outer")
                first, count = ranges.get(axis, (0, tile.nest.extents[axis]))
                size = tile.size(axis)
                named_size = bench.constant(f"tile_{name}s", size) if size > 1 and index != 0 else size
                scope.starts[axis] = start = bench.writer.let(name, first + index * named_size)
                if not isinstance(count, int) or count % size:
                    left = count - (start if first == 0 else index * named_size)
                    scope.valid[axis] = bench.writer.let(f"{name}s", minimum(named_size, left))
        scope.head += lets

    def stores(self) -> None:
        by_loop: dict[Axes, list[Store]] = {}
        for store in self.tile.nest.stores:
            by_loop.setdefault(self.tile.looped(store.address.axes - self.tile.nest.parallel), []).append(
                store
            )
        for axes, stores in by_loop.items():
            with self._loop("piece", axes):
                for store in stores:
                    value = self.value(store.term)
                    with self.bench.at(self.bench.scope, self._label(store.node)):
                        transfers.store(self.bench, store, value, self.memory[store.node])

    def value(self, term: Term) -> Operand:
        if isinstance(term, Splat):
            return Scalar(np.asarray(term.value, term.dtype.numpy).item(), held_as(term.dtype))
        label = self.memory[term.node].name if isinstance(term, Load) else self._label(term.node)
        return self.bench.once(self.bench.scope.home(term.axes), term, lambda: self._compute(term), label)

    def _label(self, node: Node) -> str:
        return self.names.get(node, node.op)

    def _announce(self, node: Node) -> None:
        if self.announced.get(self.bench.scope) is not node.origin:
            self.announced[self.bench.scope] = node.origin
            self.bench.emit(Comment(f"{node.origin.op} ({node.origin.where})"))

    def _compute(self, term: Term) -> Resident:
        bench = self.bench
        if isinstance(term, Reduce):
            return self._reduce(term)
        operands = [self.value(operand) for operand in term.operands]
        if isinstance(term, Load):
            index = expand(bench, operands[0], joint_layout(*operands)) if operands else None
            return transfers.load(bench, term, self.memory[term.node], index)
        self._announce(term.node)
        if not isinstance(term, Choose):
            return apply(bench, term.node, operands)
        box = guarded_box(bench, term.guards)
        if term.dtype is DType.BOOL:
            inside, outside = (to_f32(bench, operand) for operand in operands)
            return to_bits(bench, keep_box(bench, box, inside, outside, owned=True))
        return keep_box(bench, box, operands[0], operands[1], owned=self._owns(term.operands[0]))

    def _owns(self, term: Term) -> bool:
        """Whether nothing else reads the term's buffer. A cast may hand on its operand's."""
        return self.uses[term] == 1 and term.node.op != "cast" and not isinstance(term, Choose | Reduce)

    def _reduce(self, term: Reduce) -> Resident:
        """Folds the tiles along the reduced axes into one, elementwise, and then folds that one."""
        bench, (source,) = self.bench, term.operands
        fold = ops.lookup(term.node.op).call
        assert fold is not None
        dtype = held_as(term.dtype) if term.dtype.is_integer else DType.F32
        neutral = Scalar(identity(fold, term.dtype if term.dtype is DType.BOOL else dtype), dtype)
        reduced = bench.layout(term.over)
        layout = bench.layout(source.axes) | reduced
        if dtype.is_integer and reduced:  # integers fold row by row, even when a row is one element
            layout = Layout.FULL
        if self.tile.looped(term.over):
            total = bench.new(dtype, layout, "total")
            fill_window(bench, total.window, neutral, bench.count(layout))
            with self._loop("part", term.over):
                part = self._reducible(term, layout, neutral)
                fold_windows(bench, fold, total.window, total.window, part.window, bench.count(layout))
        else:
            total = self._reducible(term, layout, neutral)
        if layout is Layout.FULL and Layout.ROWS in reduced:
            total = fold_rows(bench, fold, total)
        if dtype.is_integer:
            total = replace(total, layout=total.layout & bench.layout(source.axes))
            return wrap(bench, total, term.dtype) if fold == "add" else total
        if Layout.COLUMNS in reduced or total.layout is reduced is Layout.ROWS:
            total = fold_lanes(
                bench, fold, total, self.tile.width if Layout.COLUMNS in reduced else self.tile.height
            )
        return to_bits(bench, total) if term.dtype is DType.BOOL else cast(bench, total, term.dtype)

    def _reducible(self, term: Reduce, layout: Layout, neutral: Scalar) -> Resident:
        """The operand in the accumulator's type, with `neutral` beyond the end of a reduced axis."""
        bench, (source,) = self.bench, term.operands
        value = self.value(source)
        self._announce(term.node)
        wide = value if neutral.dtype.is_integer else to_f32(bench, value)
        tails = {axis: Span(0, bench.valid(axis)) for axis in self.tile.spanned(term.over)}
        whole = expand(bench, wide, layout)
        return keep_box(bench, Box(tails), whole, neutral, owned=whole is value and self._owns(source))
