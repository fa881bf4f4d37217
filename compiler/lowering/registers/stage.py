"""Selects a `Map` on 950. Ahead of each loop body's first op, it turns what it can into vector functions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ascforge.compiler.lowering.registers.calls import register_form
from ascforge.compiler.lowering.registers.loops import RegionWriter, Traversal
from ascforge.compiler.lowering.registers.regions import (
    RegisterRegion,
    fills_registers,
    find_regions,
    reduces_rows,
)
from ascforge.compiler.lowering.registers.rounds import steps_in_registers
from ascforge.compiler.lowering.registers.writer import LANES
from ascforge.compiler.lowering.vector.arrange import expand, fill_window
from ascforge.compiler.lowering.vector.builder import Layout, LoopBody, Operand, UbValue
from ascforge.compiler.lowering.vector.convert import cast
from ascforge.compiler.lowering.vector.folds import fold_of
from ascforge.compiler.lowering.vector.logic import to_bits, to_number
from ascforge.compiler.lowering.vector.stage import PIECE, MapSelector
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.errors import KernelError
from ascforge.ir.expr import round_up
from ascforge.ir.graph import Graph, Node
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.registers import Pointer
from ascforge.ir.isa.vector_function import VectorFunction
from ascforge.ir.ops.reductions import identity
from ascforge.ir.sizes import is_fixed, upper
from ascforge.ir.target import Arch
from ascforge.ir.tile.nest import Apply, Axes, Load, Reduce, Splat, Term
from ascforge.ir.timing.register_rates import function_cycles

_MOST_PAIRED_STRIPS = 8
"""A longer row hides its reductions by itself."""
_PAIRING_GAIN = 0.95


@dataclass(frozen=True, eq=False)
class _Total(Term):
    """What the earlier trips of a looped reduction have folded."""

    over: Axes

    def _axes(self) -> Axes:
        return self.over


class RegisterSelector(MapSelector):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.planned: set[tuple[LoopBody, Term]] = set()
        self.open_reductions = 0

    def _compute(self, term: Term) -> UbValue:
        scope = self.builder.scope
        if not isinstance(term, Load) and (scope, term) not in self.planned:
            self._fuse({**self._stored_from_here(), term: frozenset()})
        made: UbValue | None = scope.cache.get(term)
        return made or super()._compute(term)

    def _select_steps(self, steps: Graph, operands: Sequence[UbValue], in_place: bool) -> Sequence[UbValue]:
        return steps_in_registers(self.builder, steps, operands, in_place)

    def _stored_from_here(self) -> dict[Term, Axes]:
        """Results that share operands should share a function. Each has the axes of its store's own loop."""
        scope, nest = self.builder.scope, self.stage.nest
        if self.open_reductions or not scope.starts:
            return {}
        loops = {x.term: self.stage.looped(x.address.axes - nest.parallel) for x in nest.stores}
        if PIECE in scope.starts:
            return loops
        return {term: frozenset() for term, axes in loops.items() if axes == scope.starts.keys()}

    def _reduce(self, term: Reduce) -> UbValue:
        """A reduction over many tiles folds each into its total in the function that computes the terms."""
        builder, (source,) = self.builder, term.operands
        by_rows = reduces_rows(term, self.tile)
        by_lanes = term.dtype.is_float and not self.tile.spanned(term.over) and register_form(source)
        self.open_reductions += 1
        if not self.stage.looped(term.over) or not (by_rows or by_lanes):
            result = super()._reduce(term)
        else:
            fold = fold_of(term)

            def node(op: str) -> Node:
                return Node(op, (), TensorType(DType.F32, ()), term.node.origin)

            total = builder.new(DType.F32, builder.layout(term.axes), "total")
            neutral = Scalar(identity(fold, DType.F32), DType.F32)
            fill_window(builder, total.window, neutral, builder.count(total.layout))
            earlier = _Total(node(fold), (), term.axes)
            part = (
                Reduce(node(term.node.op), (source,), term.over)
                if by_rows
                else Apply(node("cast"), (source,))
            )
            step = Apply(node(fold), (earlier, part))
            with self._reduction_loops(term):
                self._fuse({step: frozenset()}, {part, step}, {earlier: total, step: total})
            result = cast(builder, total, term.dtype)
        self.open_reductions -= 1
        return result

    # Planning

    def _fuse(
        self,
        wanted: Mapping[Term, Axes],
        added: Collection[Term] = (),
        given: Mapping[Term, UbValue] | None = None,
    ) -> None:
        """`added` terms are not the nest's, and belong to this loop. `given` says where some values lie."""
        needs, roots = self._gather(wanted, added)
        self.planned.update((self.builder.scope, term) for term in needs)
        fusible = {term for term in needs if term in added or self._is_fusible(term)}
        for region in find_regions(needs, roots, fusible, self._layout, self.tile):
            own = tuple(term for term in region.terms if term in added)
            calls = sum(form.calls if (form := register_form(term)) else 2 for term in region.terms)
            if (own or calls > 1) and not self._emit(region, given or {}) and own:
                self._emit(RegisterRegion(region.layout, own, own[-1:]), given or {})

    def _is_fusible(self, term: Term) -> bool:
        if isinstance(term, Reduce):
            return reduces_rows(term, self.tile) and not self.stage.looped(term.over)
        return register_form(term) is not None

    def _layout(self, term: Term) -> Layout:
        return self.builder.layout(term.axes)

    def _gather(
        self, wanted: Mapping[Term, Axes], added: Collection[Term]
    ) -> tuple[dict[Term, list[Term]], set[Term]]:
        """The terms that this loop body has yet to compute, and those of them that `wanted` ends in.

        They come operands first, each with those that it reads.
        """
        scope = self.builder.scope
        needs: dict[Term, list[Term]] = {}
        found: dict[tuple[Term, Axes], list[Term]] = {}

        def below(term: Term, inner: Axes) -> list[Term]:
            """`inner` has the axes of the loops that lie between this body and the term."""
            if isinstance(term, Reduce) and term not in added:
                inner |= self.stage.looped(term.over)
            return list(dict.fromkeys(x for operand in term.operands for x in visit(operand, inner)))

        def visit(term: Term, inner: Axes) -> list[Term]:
            if not inner.isdisjoint(term.axes):
                if (term, inner) not in found:
                    found[term, inner] = below(term, inner)
                return found[term, inner]
            is_here = self._home(term) is scope and not isinstance(term, Splat | _Total)
            if term not in added and (not is_here or term in scope.cache or (scope, term) in self.planned):
                return []
            if term not in needs:
                needs[term] = below(term, frozenset())
            return [term]

        roots = {root for term, inner in wanted.items() for root in visit(term, inner)}
        return needs, roots

    # One function

    def _emit(self, region: RegisterRegion, given: Mapping[Term, UbValue]) -> bool:
        """False if it would take too many registers, which leaves its terms to the calls on tensors."""
        builder = self.builder
        values = {term: given.get(term) or self.value(term) for term in region.inputs}
        lanes = 2 * LANES if self._is_16_bit(region, values.values()) else LANES
        truth = DType.F32 if lanes == LANES else DType.F16
        inputs = {
            term: to_number(builder, value, truth)
            if value.dtype is DType.BOOL and isinstance(value, UbValue)
            else value
            for term, value in values.items()
        }
        spread = {x.layout for x in inputs.values() if isinstance(x, UbValue)} - {
            Layout.SCALAR,
            region.layout,
        }
        has_row_values = any(self._layout(term) is not region.layout for term in region.terms)
        by_rows = has_row_values or bool(spread and fills_registers(self.tile, lanes))
        if not by_rows:
            inputs = {
                term: expand(builder, x, region.layout)
                if isinstance(x, UbValue) and x.layout in spread
                else x
                for term, x in inputs.items()
            }
        known = set(builder.writer.buffers)
        function = None
        for in_place in (True, False) if self._works_in_place else (False,):
            results = {
                term: given.get(term) or self._place(term, region, truth, in_place) for term in region.results
            }
            if function := self._write(region, {**inputs, **results}, lanes, by_rows):
                break
            for name in builder.writer.buffers.keys() - known:
                builder.writer.discard(name)
        if function is None:
            return False
        for node in {term.node.origin: term.node for term in region.terms}.values():
            self._announce(node)
        builder.emit(function)
        for term in region.terms:
            self.unread.subtract(term.operands)
        for term, value in results.items():
            with builder.at(builder.scope, self._label(term.node)):
                value = to_bits(builder, value) if term.dtype is DType.BOOL else value
            builder.scope.cache[term] = value
            self.holders[value.window.name].append(term)
        return True

    def _is_16_bit(self, region: RegisterRegion, inputs: Iterable[Operand]) -> bool:
        forms = [register_form(term) for term in region.terms]
        return all(form and form.is_16_bit for form in forms) and all(x.dtype.size <= 2 for x in inputs)

    def _place(self, term: Term, region: RegisterRegion, truth: DType, in_place: bool) -> UbValue:
        """A new buffer, or the block in UB that the term is stored to, if nothing later reads the old one."""
        builder, layout = self.builder, self._layout(term)
        read_here = [operand for inner in region.terms for operand in inner.operands]
        for store in self.stage.nest.stores if in_place and term.dtype is not DType.BOOL else ():
            block = self.in_ub.get(store.node)
            if (
                store.term is term
                and block
                and not block.strides
                and builder.layout(store.address.axes) is layout
            ):
                place = self.places[store.node]
                loads = (load for load in self.stage.nest.loads if load.node is store.node)
                if all(self.unread[x] == read_here.count(x) for x in (*loads, *self.holders[place.name])):
                    return builder.overwrite(UbValue(place, term.dtype, layout, builder.scope))
        stored = next((store.node for store in self.stage.nest.stores if store.term is term), term.node)
        with builder.at(builder.scope, self._label(stored)):
            return builder.new(truth if term.dtype is DType.BOOL else term.dtype, layout)

    def _write(
        self, region: RegisterRegion, operands: Mapping[Term, Operand], lanes: int, by_rows: bool
    ) -> VectorFunction | None:
        builder, tile = self.builder, self.tile
        layouts = {term: self._layout(term) for term in region.terms}
        layouts |= {
            term: x.layout if isinstance(x, UbValue) else Layout.SCALAR for term, x in operands.items()
        }
        sizes = {x: self._elements(x.layout) for x in operands.values() if isinstance(x, UbValue)}
        if by_rows:
            assert tile.columns is not None
            pitch = builder.pitch(region.layout)
            columns = builder.valid(tile.columns) if region.reduces else pitch
            walk = Traversal(lanes, builder.lines(region.layout), pitch, columns, Layout.COLUMNS)
        else:
            count, padded = builder.size(region.layout), round_up(self._elements(region.layout), lanes)
            walk = Traversal(lanes, 1, count, count, region.layout)
            along = [x for x in sizes if x.layout is region.layout]
            if all(self._room(x) >= padded for x in along):  # which spares the mask
                walk = replace(walk, columns=walk.strips * lanes)
                sizes |= dict.fromkeys(along, padded)
        walks = [walk]
        pairs_up = is_fixed(walk.rows) or upper(walk.rows) % 2 == 0  # a free count is rounded up
        if region.reduces and walk.rows != 1 and pairs_up and walk.pitch <= _MOST_PAIRED_STRIPS * lanes:
            walks.append(replace(walk, together=2))
        pointers = {value: Pointer(value.window, elements) for value, elements in sizes.items()}
        best = None
        for function in (RegionWriter(region, each, operands, layouts, pointers).write() for each in walks):
            try:
                function.check(Arch.A950)
            except KernelError as error:
                if error.kind not in ("capacity", "race"):
                    raise
                break
            if best is None or function_cycles(function) < _PAIRING_GAIN * function_cycles(best):
                best = function
        return best

    def _elements(self, layout: Layout) -> int:
        return upper(self.builder.size(layout))

    def _room(self, value: UbValue) -> int:
        """The elements that are the value's own, padding included."""
        if value.window.name in self.builder.lent or value.window.offset != 0:
            return self._elements(value.layout)
        return self.builder.writer.buffers[value.window.name].slot_bytes // value.dtype.size
