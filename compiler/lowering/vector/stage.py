"""Lowers a tiled nest. Each term is computed in the outermost loop where it stands still."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ascforge.compiler.lowering.vector import transfers
from ascforge.compiler.lowering.vector.arithmetic import apply
from ascforge.compiler.lowering.vector.arrange import expand, fill_window
from ascforge.compiler.lowering.vector.builder import (
    Bounds,
    Layout,
    LoopBody,
    Operand,
    UbValue,
    VectorBuilder,
    held_as,
    joint_layout,
)
from ascforge.compiler.lowering.vector.convert import cast, to_f32, wrap
from ascforge.compiler.lowering.vector.folds import fold_lanes, fold_rows, fold_windows
from ascforge.compiler.lowering.vector.guards import Box, guarded_box, keep_box
from ascforge.compiler.lowering.vector.logic import to_bits
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.compiler.tiling.tile import Tile
from ascforge.ir import ops
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import CORE, Expr, Var, ceil_div, chunks, less, minimum
from ascforge.ir.graph import Node, Origin
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.kernel import Comment, Let, Section
from ascforge.ir.ops.reductions import identity
from ascforge.ir.target import Arch, Unit
from ascforge.ir.tile.nest import Axes, Choose, Load, Reduce, Splat, Store, Term

Ranges = Mapping[int, tuple[Expr, Expr]]
"""A start and a count for some axes."""


def lower_tile(tile: Tile, arch: Arch, memory: Mapping[Node, Window], names: Mapping[Node, str]) -> Section:
    """`memory` says where each loaded or stored node lies, and `names` what the model calls it."""
    writer = SectionWriter(Unit.VECTOR, tile.cores)
    lowering = NestLowering(VectorBuilder(writer, tile, arch), memory, names)
    with lowering.tiles():
        lowering.stores()
    return writer.finish()


class NestLowering:
    def __init__(
        self, builder: VectorBuilder, memory: Mapping[Node, Window], names: Mapping[Node, str]
    ) -> None:
        self.builder = builder
        self.tile = builder.tile
        self.memory = memory
        self.names = names
        nest = self.tile.nest
        self.uses = Counter(operand for term in nest.terms for operand in term.operands)
        self.uses.update(store.term for store in nest.stores)
        self.announced: dict[LoopBody, Origin] = {}

    @contextmanager
    def tiles(self) -> Iterator[None]:
        """The loop over this core's tiles."""
        builder, writer, root, tile = self.builder, self.builder.writer, self.builder.root, self.tile
        axes = tile.looped(tile.nest.parallel)
        number = Var(writer.names.fresh("tile"))
        ranges: Ranges = {}
        steps = writer.share(tile.count(axes))
        if tile.share:
            (axis,) = axes
            share = builder.constant("core_share", tile.share)
            with writer.into(root.head):
                first = writer.let("first", CORE * share)
                ranges = {axis: (first, writer.let("own", minimum(share, tile.nest.extents[axis] - first)))}
            steps = chunks(ranges[axis][1], tile.size(axis))
        with writer.into(root.body), writer.loop("step", steps) as step:
            scope = root if step == 0 else LoopBody(root)
            scope.head.append(Let(number, CORE * tile.steps + step if ranges else CORE + step * writer.cores))
            self._bind(scope, axes, step if ranges else number, ranges)
            with builder.at(scope):
                yield
            if scope is not root:
                writer.emit(*scope.head, *scope.body, *scope.tail)
        writer.emit(*root.head, *root.body, *root.tail)

    @contextmanager
    def _loop(self, name: str, axes: Axes) -> Iterator[None]:
        """One loop over all the tiles along `axes`."""
        builder, axes = self.builder, self.tile.looped(axes)
        if not axes:
            yield
            return
        with builder.writer.loop(name, self.tile.count(axes)) as trip:
            scope = LoopBody(builder.scope)
            self._bind(scope, axes, trip)
            with builder.at(scope):
                yield
            builder.emit(*scope.head, *scope.body, *scope.tail)

    @contextmanager
    def block(self, ranges: Ranges, lane: Expr) -> Iterator[Expr]:
        """The tiles of one block of a larger nest, which two cores take in turn. `lane` is 0 or 1.

        Yields how many of them this core has had before.
        """
        builder, writer = self.builder, self.builder.writer
        looped = self.tile.looped(self.tile.nest.parallel)
        tiles = self.tile.count(looped)
        with writer.loop("turn", ceil_div(tiles, 2)) as turn:
            scope = LoopBody(builder.root)
            number = writer.let("piece", lane + turn * 2)
            self._bind(scope, looped, number, ranges)
            writer.emit(*scope.head)
            scope.head.clear()
            wanted = less(number, tiles) if tiles % 2 else 1
            for axis, valid in scope.valid.items():
                wanted *= 1 if isinstance(ranges.get(axis, (0, 0))[1], int) else less(0, valid)
            with writer.when(wanted):
                with builder.at(scope):
                    yield turn
                writer.emit(*scope.head, *scope.body, *scope.tail)

    def _bind(self, scope: LoopBody, axes: Axes, number: Expr, ranges: Ranges | None = None) -> None:
        """Makes `scope` the place of tile `number` along `axes`, counted from the starts of `ranges`."""
        builder, tile, ranges = self.builder, self.tile, ranges or {}
        ordered = sorted(axes)
        indices: dict[int, Expr] = dict.fromkeys(ranges, 0)
        for position, axis in enumerate(ordered):
            index = number // tile.count(ordered[position + 1 :])
            indices[axis] = index % tile.trips[axis] if position else index
        with builder.writer.into([]) as lets:
            for axis, index in indices.items():
                name = {tile.rows: "row", tile.columns: "column"}.get(axis, "outer")
                first, count = ranges.get(axis, (0, tile.nest.extents[axis]))
                size = tile.size(axis)
                named_size = builder.constant(f"tile_{name}s", size) if size > 1 and index != 0 else size
                scope.starts[axis] = start = builder.writer.let(name, first + index * named_size)
                if not isinstance(count, int) or count % size:
                    left = count - (start if first == 0 else index * named_size)
                    scope.valid[axis] = builder.writer.let(f"{name}s", minimum(named_size, left))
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
                    with self.builder.at(self.builder.scope, self._label(store.node)):
                        transfers.store(self.builder, store, value, self.memory[store.node])

    def value(self, term: Term) -> Operand:
        if isinstance(term, Splat):
            return Scalar(np.asarray(term.value, term.dtype.numpy).item(), held_as(term.dtype))
        label = self.memory[term.node].name if isinstance(term, Load) else self._label(term.node)
        return self.builder.once(self.builder.scope.home(term.axes), term, lambda: self._compute(term), label)

    def _label(self, node: Node) -> str:
        return self.names.get(node, node.op)

    def _announce(self, node: Node) -> None:
        if self.announced.get(self.builder.scope) is not node.origin:
            self.announced[self.builder.scope] = node.origin
            self.builder.emit(Comment(f"{node.origin.op} ({node.origin.where})"))

    def _compute(self, term: Term) -> UbValue:
        builder = self.builder
        if isinstance(term, Reduce):
            return self._reduce(term)
        operands = [self.value(operand) for operand in term.operands]
        if isinstance(term, Load):
            index = expand(builder, operands[0], joint_layout(*operands)) if operands else None
            return transfers.load(builder, term, self.memory[term.node], index)
        self._announce(term.node)
        if not isinstance(term, Choose):
            return apply(builder, term.node, operands)
        box = guarded_box(builder, term.guards)
        if term.dtype is DType.BOOL:
            inside, outside = (to_f32(builder, operand) for operand in operands)
            return to_bits(builder, keep_box(builder, box, inside, outside, owned=True))
        return keep_box(builder, box, operands[0], operands[1], owned=self._owns(term.operands[0]))

    def _owns(self, term: Term) -> bool:
        """Whether nothing else reads the term's buffer. A cast may hand on its operand's."""
        return self.uses[term] == 1 and term.node.op != "cast" and not isinstance(term, Choose | Reduce)

    def _reduce(self, term: Reduce) -> UbValue:
        """Folds the tiles along the reduced axes into one, elementwise, and then folds that one."""
        builder, (source,) = self.builder, term.operands
        fold = ops.lookup(term.node.op).call
        assert fold is not None
        dtype = held_as(term.dtype) if term.dtype.is_integer else DType.F32
        neutral = Scalar(identity(fold, term.dtype if term.dtype is DType.BOOL else dtype), dtype)
        reduced = builder.layout(term.over)
        layout = builder.layout(source.axes) | reduced
        if dtype.is_integer and reduced:  # integers fold row by row, even when a row is one element
            layout = Layout.FULL
        if self.tile.looped(term.over):
            total = builder.new(dtype, layout, "total")
            fill_window(builder, total.window, neutral, builder.count(layout))
            with self._loop("part", term.over):
                part = self._reducible(term, layout, neutral)
                fold_windows(builder, fold, total.window, total.window, part.window, builder.count(layout))
        else:
            total = self._reducible(term, layout, neutral)
        if layout is Layout.FULL and Layout.ROWS in reduced:
            total = fold_rows(builder, fold, total)
        if dtype.is_integer:
            total = replace(total, layout=total.layout & builder.layout(source.axes))
            return wrap(builder, total, term.dtype) if fold == "add" else total
        if Layout.COLUMNS in reduced or total.layout is reduced is Layout.ROWS:
            total = fold_lanes(
                builder, fold, total, self.tile.width if Layout.COLUMNS in reduced else self.tile.height
            )
        return to_bits(builder, total) if term.dtype is DType.BOOL else cast(builder, total, term.dtype)

    def _reducible(self, term: Reduce, layout: Layout, neutral: Scalar) -> UbValue:
        """The operand in the accumulator's type, with `neutral` beyond the end of a reduced axis."""
        builder, (source,) = self.builder, term.operands
        value = self.value(source)
        self._announce(term.node)
        wide = value if neutral.dtype.is_integer else to_f32(builder, value)
        tails = {axis: Bounds(0, builder.valid(axis)) for axis in self.tile.spanned(term.over)}
        whole = expand(builder, wide, layout)
        return keep_box(builder, Box(tails), whole, neutral, owned=whole is value and self._owns(source))
