"""Walks the nest of a `Map`. Each term is computed in the outermost loop where it stands still."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from ascforge.compiler.lowering.vector import transfers
from ascforge.compiler.lowering.vector.arithmetic import apply, apply_steps
from ascforge.compiler.lowering.vector.arrange import copy, copy_window, expand, fill_window, in_blocks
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
from ascforge.compiler.lowering.vector.folds import (
    add_products,
    fold_groups,
    fold_lanes,
    fold_of,
    fold_rows,
    fold_windows,
    on_other_banks,
)
from ascforge.compiler.lowering.vector.guards import Box, clear_tail, guarded_box, keep_band, keep_box
from ascforge.compiler.lowering.vector.halos import enter_halo, is_filter, load_filter, take_tap
from ascforge.compiler.lowering.vector.logic import to_bits
from ascforge.compiler.lowering.vector.rounds import apply_rounds
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.compiler.tiling.halo import Tap, taps_of, with_taps
from ascforge.ir import ops
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, ceil_div, chunks, less
from ascforge.ir.graph import Graph, Node, Origin
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.kernel import Comment
from ascforge.ir.ops.reductions import identity
from ascforge.ir.sizes import Size
from ascforge.ir.target import Arch
from ascforge.ir.tile.map import Map
from ascforge.ir.tile.nest import Apply, Axes, Choose, GroupReduce, Load, Position, Reduce, Splat, Store, Term
from ascforge.ir.tile.ranges import unravel

PIECE = -1
"""An axis that only the loop over pieces binds. It keeps what reads a block inside that loop."""


@dataclass(frozen=True)
class UbBlock:
    """A block whose pieces lie in UB, `elements` apart. Without `strides`, each lies as the tile does."""

    elements: int
    strides: transfers.Strides | None


def _casts_to_float(term: Term) -> bool:
    return isinstance(term, Apply) and term.node.op == "cast" and term.dtype.is_float


class MapSelector:
    """What stands still throughout the kernel is left in `builder.root`, for the caller to put first."""

    def __init__(
        self,
        writer: SectionWriter,
        stage: Map,
        blocks: Collection[Node],
        arch: Arch,
        names: Mapping[Node, str],
    ) -> None:
        stage = with_taps(stage, frozenset(blocks))
        self.builder = VectorBuilder(writer, stage, arch)
        self.stage, self.tile, self.blocks, self.names = stage, stage.tile, blocks, names
        nest = stage.nest
        self.uses = Counter(operand for term in nest.terms for operand in term.operands)
        self.uses.update(store.term for store in nest.stores)
        self.announced: dict[LoopBody, Origin] = {}
        self.from_blocks: set[Term] = set()
        for term in nest.terms:
            if (isinstance(term, Load) and term.node in blocks) or not self.from_blocks.isdisjoint(
                term.operands
            ):
                self.from_blocks.add(term)
        widened = Counter(x.operands[0] for x in nest.terms if _casts_to_float(x))
        widened.update(store.term for store in nest.stores)
        self.stay_floats = {x for x in nest.loads if widened[x] == self.uses[x]}
        """The loads that need not become i32 if they are bytes."""
        self.unread = self.uses.copy()
        self.holders: defaultdict[str, list[Term]] = defaultdict(list)
        """For each buffer, the terms whose value it has held."""
        self.places: dict[Node, Window] = {}
        self.in_ub: Mapping[Node, UbBlock] = {}

    def select(
        self,
        places: Mapping[Node, Window],
        in_ub: Mapping[Node, UbBlock],
        member: Expr,
        team: int,
        *,
        only_once: bool = False,
    ) -> None:
        """The pieces, which `team` cores take in turn. This one is number `member` among them.

        With `only_once` there is no outer loop, so the loads of a single piece can join those of the root.
        """
        builder, writer, stage = self.builder, self.builder.writer, self.stage
        axes = stage.looped(stage.nest.parallel)
        turns: Expr = ceil_div(stage.pieces, team)
        counted = team == 1 and len(axes) == 1
        if counted:
            turns = chunks(stage.range(min(axes)).count, stage.step(min(axes)))
        with writer.loop("turn", turns, ceil_div(stage.pieces, team)) as turn:
            scope = builder.root if only_once and turn == 0 else LoopBody(builder.root)
            number = writer.let("piece", member * turns + turn if stage.in_runs else member + turn * team)
            self._bind(scope, axes, number, (*stage.ranges, *axes))
            scope.starts[PIECE] = 0
            self.in_ub = in_ub
            self.places = {**places, **{x: places[x][turn * block.elements] for x, block in in_ub.items()}}
            builder.lent.update(places[node].name for node in in_ub)
            if scope is builder.root:
                self._stores()
                return
            wanted = less(number, stage.pieces) if stage.pieces % team else 1
            with self._body(scope, wanted, () if counted else axes):
                self._stores()

    @contextmanager
    def _loop(self, name: str, axes: Axes) -> Iterator[None]:
        """One loop over all the tiles along `axes`."""
        builder, axes = self.builder, self.stage.looped(axes)
        if not axes:
            yield
            return
        with builder.writer.loop(name, self.stage.count(axes)) as trip:
            scope = LoopBody(builder.scope)
            self._bind(scope, axes, trip, axes)
            with self._body(scope, 1, axes):
                yield

    @contextmanager
    def _reduction_loops(self, term: Reduce) -> Iterator[None]:
        """The taps that share a halo go innermost."""
        taps = term.over & frozenset[int]().union(*(tap.tap_axes for tap in taps_of(self.stage.nest)))
        with self._loop("part", term.over - taps), self._loop("tap", taps):
            yield

    @contextmanager
    def _body(self, scope: LoopBody, wanted: Expr, axes: Iterable[int]) -> Iterator[None]:
        """One tile's work, unless it lies beyond the end of a range along `axes`."""
        writer = self.builder.writer
        writer.emit(*scope.head)
        scope.head.clear()
        for axis in sorted(axes):
            whole = self.stage.range(axis)
            wanted *= 1 if whole.count == whole.size else less(0, scope.valid[axis])
        with writer.when(wanted):
            with self.builder.at(scope):
                yield
            writer.emit(*scope.head, *scope.body, *scope.tail)

    def _bind(self, scope: LoopBody, looped: Axes, number: Expr, axes: Iterable[int]) -> None:
        """Puts `scope` at tile `number` along `looped`, and at the first tile along the other `axes`."""
        builder, stage, tile = self.builder, self.stage, self.tile
        ordered = sorted(looped)
        indices = dict(
            zip(ordered, unravel(number, tuple(stage.trips[axis] for axis in ordered)), strict=True)
        )
        with builder.writer.into([]) as lets:
            for axis in sorted(set(axes)):
                name = {tile.rows: "row", tile.columns: "column"}.get(axis, "outer")
                size, whole = stage.step(axis), stage.range(axis)
                symbol = builder.constant(f"piece_{name}s", size) if size != 1 and axis in looped else size
                part = whole.piece(builder.writer.let, (name, f"{name}s"), indices.get(axis, 0), size, symbol)
                scope.starts[axis], scope.valid[axis] = part.start, part.count
        scope.head += lets

    def _stores(self) -> None:
        builder, nest = self.builder, self.stage.nest
        by_loop: dict[Axes, list[Store]] = {}
        for store in nest.stores:
            if store.node not in self.in_ub:
                by_loop.setdefault(self.stage.looped(store.address.axes - nest.parallel), []).append(store)
        for axes, stores in by_loop.items():
            with self._loop("piece", axes):
                for store in stores:
                    value = self.value(store.term)
                    with builder.at(builder.scope, self._label(store.node)):
                        wanted = 1 if store.node in self.blocks else self.stage.stored_if
                        transfers.store(builder, store, value, self._window(store), wanted)
        self._keep([store for store in nest.stores if store.node in self.in_ub])

    def _keep(self, stores: list[Store]) -> None:
        """Stores to blocks in UB. Every value is made first, as it may read what another store replaces."""
        builder, values = self.builder, []
        for store in stores:
            value = expand(builder, self.value(store.term), builder.layout(store.address.axes))
            elsewhere = value.window.name in builder.lent and value.window != self.places[store.node]
            values.append(copy(builder, value) if elsewhere else value)
        for store, value in zip(stores, values, strict=True):
            if value.window != self.places[store.node]:
                copy_window(builder, self.places[store.node], value.window, builder.count(value.layout))

    def _window(self, access: Load | Store) -> Window:
        """Where the access's address counts from."""
        place = self.places[access.node]
        if access.node not in self.blocks:
            return place
        if access.node in self.stage.origins:
            return place[0 - self.stage.origins[access.node]]
        return place[0 - sum(self.stage.range(axis).start * stride for axis, stride in access.address.terms)]

    def value(self, term: Term) -> Operand:
        if isinstance(term, Position):
            return self.builder.once(self.builder.scope.home(term.axes), term, lambda: self._position(term))
        if isinstance(term, Splat) and isinstance(term.value, Size):
            return expand(self.builder, Scalar(term.value, term.dtype), Layout.SCALAR)
        if isinstance(term, Splat):
            return Scalar(np.asarray(term.value, term.dtype.numpy).item(), held_as(term.dtype))
        label = self.places[term.node].name if isinstance(term, Load) else self._label(term.node)
        value = self.builder.once(self._home(term), term, lambda: self._compute(term), label)
        self.holders[value.window.name].append(term)
        return value

    def _position(self, term: Position) -> UbValue:
        builder = self.builder
        value, number = builder.new(term.dtype, Layout.SCALAR, "index"), builder.scope.start(term.axis)
        fill_window(builder, value.window, Scalar(number, term.dtype), builder.count(Layout.SCALAR))
        return value

    def _home(self, term: Term) -> LoopBody:
        return self.builder.scope.home(term.axes | {PIECE} if term in self.from_blocks else term.axes)

    @property
    def _works_in_place(self) -> bool:
        """Whether results overwrite their operands, as they do where blocks leave little of UB.

        That needs a count of each term's reads, and so no inner loop.
        """
        holds_blocks = any(block.strides is None for block in self.in_ub.values())
        return holds_blocks and self.stage.trips.keys() <= self.stage.nest.parallel

    def _spent(self, term: Term, operands: list[Operand]) -> list[UbValue]:
        """The operands that this term is the last to read.

        What is stored gets a buffer with slots of its own.
        """
        self.unread.subtract(term.operands)
        stored = {store.node: store.term for store in self.stage.nest.stores}
        if not self._works_in_place or any(
            x is term and node not in self.in_ub for node, x in stored.items()
        ):
            return []
        kept = {
            self.places[x].name for x, block in self.in_ub.items() if not block.strides and x not in stored
        }
        return [
            value
            for value in operands
            if isinstance(value, UbValue)
            and value.scope is self.builder.scope
            and value.window.name not in kept
            and not any(self.unread[holder] for holder in self.holders[value.window.name])
        ]

    def _label(self, node: Node) -> str:
        return self.names.get(node, node.op)

    def _announce(self, node: Node) -> None:
        if self.announced.get(self.builder.scope) is not node.origin:
            self.announced[self.builder.scope] = node.origin
            self.builder.emit(Comment(str(node.origin)))

    def _compute(self, term: Term) -> UbValue:
        builder = self.builder
        if isinstance(term, Reduce):
            return self._reduce(term)
        if isinstance(term, Tap):
            home = builder.scope.home(term.term.axes)
            return take_tap(builder, term, builder.once(home, (term, "halo"), lambda: self._halo(term)))
        operands = [self.value(operand) for operand in term.operands]
        if isinstance(term, Load):
            if block := self.in_ub.get(term.node):
                return transfers.borrow(builder, term, self.places[term.node], block.elements, block.strides)
            if term.node not in self.blocks and is_filter(self.stage, term, builder.arch):
                return load_filter(builder, self.stage, term, self._window(term))
            self.unread.subtract(term.operands)
            index = expand(builder, operands[0], joint_layout(*operands)) if operands else None
            value = transfers.load(builder, term, self._window(term), index)
            return value if term in self.stay_floats else cast(builder, value, held_as(term.dtype))
        self._announce(term.node)
        spent = self._spent(term, operands)
        if isinstance(term, GroupReduce):
            total = expand(builder, to_f32(builder, operands[0]), builder.layout(term.axes))
            for stride, length in term.over:
                total = fold_groups(builder, fold_of(term), total, stride, length)
            return cast(builder, total, term.dtype)
        if rounds := ops.lookup(term.node.op).rounds:
            return apply_rounds(builder, rounds(**term.node.attrs), operands, self._select_steps)
        if not isinstance(term, Choose):
            return apply(builder, term.node, operands, spent)
        if any(builder.layout(guard.position.axes) is Layout.FULL for guard in term.guards):
            whole = expand(builder, operands[0], Layout.FULL)
            result = builder.overwrite(whole) if whole in spent else copy(builder, whole)
            for guard in term.guards:
                keep_band(builder, guard, result, operands[1])
            return result
        box = guarded_box(builder, term.guards)
        if term.dtype is DType.BOOL:
            inside, outside = (to_f32(builder, operand) for operand in operands)
            return to_bits(builder, keep_box(builder, box, inside, outside, owned=True))
        return keep_box(builder, box, operands[0], operands[1], owned=self._owns(term.operands[0]))

    def _halo(self, tap: Tap) -> UbValue:
        """By a selector of its own, since all that is made for it has the larger tile's shape."""
        builder = self.builder
        stage = Map(tap.source, tap.tile(self.tile))
        inner = type(self)(builder.writer, stage, (), builder.arch, self.names)
        inner.places = self.places
        enter_halo(inner.builder, builder, tap)
        return expand(inner.builder, inner.value(tap.term), builder.layout(tap.axes))

    def _select_steps(self, steps: Graph, operands: Sequence[UbValue], in_place: bool) -> Sequence[UbValue]:
        return apply_steps(self.builder, steps, operands, in_place)

    def _owns(self, term: Term) -> bool:
        """Whether nothing else reads the term's buffer. A cast may hand on its operand's."""
        if isinstance(term, Load) and term.node in self.in_ub and self.in_ub[term.node].strides is None:
            return False
        return self.uses[term] == 1 and term.node.op != "cast" and not isinstance(term, Choose | Reduce | Tap)

    def _reduce(self, term: Reduce) -> UbValue:
        """Folds the tiles along the reduced axes into one, elementwise, and then folds that one."""
        builder, (source,) = self.builder, term.operands
        fold = fold_of(term)
        dtype = held_as(term.dtype) if term.dtype.is_integer else DType.F32
        neutral = Scalar(identity(fold, term.dtype if term.dtype is DType.BOOL else dtype), dtype)
        reduced = builder.layout(term.over)
        layout = builder.layout(source.axes) | reduced
        if dtype.is_integer and reduced:  # integers fold row by row, even when a row is one element
            layout = Layout.FULL
        if self.stage.looped(term.over):
            total = builder.new(dtype, layout, "total")
            fill_window(builder, total.window, neutral, builder.count(layout))
            with self._reduction_loops(term):
                self._fold_part(term, fold, total, neutral)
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

    def _fold_part(self, term: Reduce, fold: str, total: UbValue, neutral: Scalar) -> None:
        builder = self.builder
        if builder.arch is Arch.A2 and (factors := self.stage.half_factors(term)):
            # The short calls go first, where they need no barriers of their own.
            self._start_tile(factors[0])
            line = on_other_banks(builder, expand(builder, self.value(factors[1]), Layout.COLUMNS))
            tile = expand(builder, self.value(factors[0]), Layout.FULL)
            self._announce(term.node)
            add_products(builder, total, tile, line)
        else:
            part = self._reducible(term, total.layout, neutral)
            fold_windows(builder, fold, total.window, total.window, part.window, builder.count(total.layout))

    def _start_tile(self, term: Term) -> None:
        """The loads under a tile's arithmetic, and the f16 numbers for its rows, ready to broadcast."""
        if isinstance(term, Load):
            self.value(term)
        for operand in reversed(term.operands) if isinstance(term, Apply) else ():
            layout = self.builder.layout(operand.axes)
            if layout is Layout.FULL:
                self._start_tile(operand)
            elif layout is Layout.ROWS and operand.dtype is DType.F16:
                in_blocks(self.builder, expand(self.builder, self.value(operand), layout))

    def _reducible(self, term: Reduce, layout: Layout, neutral: Scalar) -> UbValue:
        """The operand in the accumulator's type, with `neutral` beyond the end of a reduced axis."""
        builder, (source,) = self.builder, term.operands
        value = self.value(source)
        self._announce(term.node)
        wide = value if neutral.dtype.is_integer else to_f32(builder, value)
        tails = {axis: Bounds(0, builder.valid(axis)) for axis in self.tile.spanned(term.over)}
        whole = expand(builder, wide, layout)
        self.unread[source] -= 1
        own = whole.scope is builder.scope and whole.window.name not in builder.lent
        if self._works_in_place and own and layout is Layout.FULL and list(tails) == [self.tile.columns]:
            clear_tail(builder, whole, tails[min(tails)].high, neutral)
            return whole
        return keep_box(builder, Box(tails), whole, neutral, owned=whole is value and self._owns(source))
