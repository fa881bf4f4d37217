"""Cuts the terms of a loop's body into stages.

Products stand as early as their operands allow, with vector work between them. A map has one axis of columns,
so work on rows of another length is another map. A term is computed by the first map that needs it, which
leaves it in a block for later ones.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache

from ascforge.compiler.tiling.loop_terms import BlockLayout, BodyProduct, BodyTerms, CarriedBlock, When
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.graph import Node
from ascforge.ir.sizes import is_fixed
from ascforge.ir.tile.nest import Choose, Load, Nest, Reduce, Splat, Store, Term, operands_first
from ascforge.ir.tile.program import stays_in_ub


@dataclass(eq=False)
class VectorStep:
    """A map that has no ranges and no tile yet."""

    column: int | None
    only_if: Choose | None = None
    """It runs where this takes its first operand."""
    stores: list[Store] = field(default_factory=list)
    own: dict[Term, Term] = field(default_factory=dict)
    """Each term of the body that it uses, as it has it."""


Step = VectorStep | BodyProduct


class StageCutter:
    def __init__(self, terms: BodyTerms) -> None:
        self.terms = terms
        self.steps: dict[When, list[Step]] = {when: [] for when in When}
        self.blocks: list[BlockLayout] = []
        self.carried: dict[Node, float | None] = {}
        self._made_by = {product.result.node: product for product in terms.products.values()}
        self._carries: dict[Term, CarriedBlock] = {
            x: carry for carry in terms.carried.values() for x in (carry.current, carry.final)
        }
        self._when, self._depth = cache(self._find_when), cache(self._find_depth)
        stores: dict[When, list[Store]] = {when: [] for when in When}
        for store, each_trip in terms.writes:
            stores[When.EACH_TRIP if each_trip else When.AFTER].append(store)
        guarded = self._seldom_changed()
        for carry in terms.carried.values():
            self.blocks.append(carry.layout)
            number = carry.first.value if isinstance(carry.first, Splat) else None
            self.carried[carry.layout.node] = number if is_fixed(number) else None
            if self.carried[carry.layout.node] is None:
                stores[When.BEFORE].append(carry.layout.store(carry.first))
            if carry not in guarded:
                stores[When.EACH_TRIP].append(carry.layout.store(carry.next))
        for when in When:
            self._cut(when, stores[when], guarded if when is When.EACH_TRIP else ())

    def _seldom_changed(self) -> list[CarriedBlock]:
        """Those that a trip replaces under a condition, and otherwise does not look at."""
        roots = [x for carry in self.terms.carried.values() for x in (carry.first, carry.next)]
        roots += [*(x.term for x, _ in self.terms.writes), *(x.left for x in self.terms.products.values())]
        uses = Counter([*roots, *(operand for term in operands_first(roots) for operand in term.operands)])
        return [
            carry
            for carry in self.terms.carried.values()
            if isinstance(carry.next, Choose) and carry.next.operands[1] is carry.current
            if uses[carry.current] == uses[carry.next] == 1
            if all(guard.position.axes <= self.terms.positions.keys() for guard in carry.next.guards)
        ]

    def _find_when(self, term: Term) -> When:
        """The earliest that it can be computed."""
        if carry := self._carries.get(term):
            return When.EACH_TRIP if term is carry.current else When.AFTER
        operands = term.operands
        if isinstance(term, Load) and (product := self._made_by.get(term.node)):
            operands = (product.left, product.right)
        axes = term.axes | term.over if isinstance(term, Reduce) else term.axes
        return max([When(self.terms.varies_by_trip(axes)), *map(self._when, operands)])

    def _find_depth(self, term: Term, when: When) -> int:
        """How many products of this phase lie on the way to it."""
        if isinstance(term, Load) and (product := self._made_by.get(term.node)):
            return self._depth(product.left, when) + 1 if self._when(term) is when else 0
        return max((self._depth(operand, when) for operand in term.operands), default=0)

    def _cut(self, when: When, stores: list[Store], guarded: Iterable[CarriedBlock]) -> None:
        self._current = self.steps[when]
        self._home: dict[Term, VectorStep] = {}
        """The map that has each computed term, and the old value of each carried block that it replaces."""
        self._handed: dict[Term, Load] = {}
        products = [x for x in self.terms.products.values() if self._when(x.result.load) is when]
        stores = [*(x.ring.store(x.left) for x in products if x.ring), *stores]
        lefts = [product.left for product in products]
        deepest = max((self._depth(term, when) for term in (*lefts, *(x.term for x in stores))), default=0)
        for depth in range(deepest + 1):
            ready = [store for store in stores if self._depth(store.term, when) == depth]
            columns = list(dict.fromkeys(map(self._column, ready)))
            for store in sorted(
                ready, key=lambda x: (self._column(x) is None, columns.index(self._column(x)))
            ):
                self._add(store, self._open(store.term, self._column(store)))
            for product in products:
                if self._depth(product.left, when) == depth:
                    self._current.append(product)
                    self.blocks += filter(None, (product.ring, product.result))
        for carry in guarded:
            assert isinstance(carry.next, Choose)
            self._make_foreign_sums(carry.next, carry.layout.column)
            self._current.append(step := VectorStep(carry.layout.column, carry.next))
            self._add(carry.layout.store(carry.next.operands[0]), step)

    def _column(self, store: Store) -> int | None:
        return self.terms.column_of(store.address.axes)

    def _add(self, store: Store, step: VectorStep) -> None:
        step.stores.append(replace(store, term=self._fetch(store.term, step)))
        self._home |= {x: step for x, carry in self._carries.items() if carry.layout.node is store.node}

    def _open(self, term: Term, column: int | None) -> VectorStep:
        """The last map, or a new one, in which `term` can be computed."""
        self._make_foreign_sums(term, column)
        last = self._current[-1] if self._current else None
        if not isinstance(last, VectorStep) or last.only_if or len({last.column, column} - {None}) > 1:
            self._current.append(last := VectorStep(column))
        last.column = column if last.column is None else last.column
        return last

    def _make_foreign_sums(self, root: Term, column: int | None) -> None:
        """Reductions along other columns come first, in maps of their own."""
        for term in operands_first([root]):
            if isinstance(term, Reduce) and term.over != {column} and term not in self._home:
                if not stays_in_ub(term.dtype):
                    raise PlanError(f"a block of {term.dtype} cannot stay in UB")
                self._fetch(term, self._open(term, min(term.over)))

    def _fetch(self, term: Term, step: VectorStep) -> Term:
        if term not in step.own:
            if self._home.get(term, step) is not step:
                step.own[term] = self._hand_on(term)
            else:
                step.own[term] = replace(term, operands=tuple(self._fetch(x, step) for x in term.operands))
                if term.operands and stays_in_ub(term.dtype) and not step.only_if:
                    self._home[term] = step
        return step.own[term]

    def _hand_on(self, term: Term) -> Load:
        if term not in self._handed:
            block = self.terms.new_block(term.node.op, term.node, term.dtype, self.terms.column_of(term.axes))
            self.blocks.append(block)
            self._home[term].stores.append(block.store(self._fetch(term, self._home[term])))
            self._handed[term] = block.load
        return self._handed[term]

    def nest(self, step: VectorStep) -> Nest:
        stores = tuple(step.stores)
        used = Nest({}, stores, {})
        axes = {self.terms.row, step.column}.union(
            *(x.axes for x in used.maps()), *(x.axes for x in used.terms)
        )
        return Nest({axis: n for axis, n in self.terms.pool.extents.items() if axis in axes}, stores, {})
