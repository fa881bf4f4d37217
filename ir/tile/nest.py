"""A loop nest: what a `Map` computes, as terms over numbered axes.

Views have gone by now. They live on only in the affine address of each load and store.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ascforge.ir.affine import Affine
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Node

Axes = frozenset[int]


@dataclass(frozen=True)
class Guard:
    """Holds where `0 <= position < extent`: inside the unpadded tensor, or one part of a concat."""

    position: Affine
    extent: int


Guards = tuple[Guard, ...]


@dataclass(frozen=True, eq=False)
class Term:
    """One value for each point of its `axes`. Equal terms are one object."""

    node: Node
    operands: tuple["Term", ...]

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @cached_property
    def axes(self) -> Axes:
        return self._axes()

    def _axes(self) -> Axes:
        return frozenset().union(*(operand.axes for operand in self.operands))


@dataclass(frozen=True, eq=False)
class Splat(Term):
    """A number, which may be a run-time size."""

    value: float


@dataclass(frozen=True, eq=False)
class Position(Splat):
    """The number of the one position that a map covers along `axis`. `value` only says what that is."""

    axis: int

    def _axes(self) -> Axes:
        return frozenset([self.axis])


@dataclass(frozen=True, eq=False)
class Load(Term):
    """Reads `node`, from global memory or as a block, where the guards hold, and is junk elsewhere.

    A gather has one operand, its index, which adds `index * stride` to the address.
    """

    address: Affine
    guards: Guards = ()
    stride: int = 0
    wrap: int = 0
    """What a negative index has added to it."""
    int4: bool = False
    """Whether each byte holds two elements. The address counts those, and a tile's rows run along them."""

    def _axes(self) -> Axes:
        return super()._axes().union(self.address.axes, *(guard.position.axes for guard in self.guards))


@dataclass(frozen=True, eq=False)
class Apply(Term):
    """The node's elementwise op."""


@dataclass(frozen=True, eq=False)
class Choose(Term):
    """The first operand where all guards hold, and the second elsewhere."""

    guards: Guards

    def _axes(self) -> Axes:
        return super()._axes().union(*(guard.position.axes for guard in self.guards))


@dataclass(frozen=True, eq=False)
class Reduce(Term):
    """The node's reduction. Other terms may use the axes that it runs over for themselves."""

    over: Axes

    def _axes(self) -> Axes:
        return super()._axes() - self.over


def operands_first(roots: Iterable[Term]) -> tuple[Term, ...]:
    """These terms and all that they are computed from."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for operand in term.operands:
                visit(operand)
            seen[term] = None

    for root in roots:
        visit(root)
    return tuple(seen)


@dataclass(frozen=True, eq=False)
class GroupReduce(Term):
    """The node's reduction over groups of positions along `axis`. Each position gets its group's result.

    That axis was merged from shorter ones, and a row of a tile holds all of it.
    """

    axis: int
    over: tuple[tuple[int, int], ...]
    """The stride and the length of each of those that it reduces."""


@dataclass(frozen=True)
class Store:
    node: Node
    term: Term
    address: Affine


@dataclass(frozen=True, eq=False)
class Nest:
    extents: Mapping[int, int]
    stores: tuple[Store, ...]
    requested: Mapping[int, int]
    """The tile that the user set, for the axes that have one."""
    coordinates: tuple[Affine, ...] = ()
    """Further functions of the axes, which have to stay affine when axes are merged."""

    def map_terms(self, change: Callable[[Term], Term]) -> "Nest":
        """`change` gets each term with its operands already changed."""
        new: dict[Term, Term] = {}
        for term in self.terms:
            new[term] = change(replace(term, operands=tuple(new[operand] for operand in term.operands)))
        return replace(self, stores=tuple(replace(store, term=new[store.term]) for store in self.stores))

    def map_affines(self, change: Callable[[Affine], Affine]) -> "Nest":
        """Changes every address, guard and coordinate."""

        def in_term(term: Term) -> Term:
            if isinstance(term, Load | Choose):
                term = replace(term, guards=tuple(Guard(change(x.position), x.extent) for x in term.guards))
            return replace(term, address=change(term.address)) if isinstance(term, Load) else term

        stores = tuple(replace(x, address=change(x.address)) for x in self.map_terms(in_term).stores)
        return replace(self, stores=stores, coordinates=tuple(map(change, self.coordinates)))

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        return operands_first(store.term for store in self.stores)

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(term for term in self.terms if isinstance(term, Load))

    @property
    def accesses(self) -> tuple[Load | Store, ...]:
        return (*self.loads, *self.stores)

    @cached_property
    def reductions(self) -> tuple[Reduce, ...]:
        return tuple(term for term in self.terms if isinstance(term, Reduce))

    @cached_property
    def parallel(self) -> Axes:
        """The axes that cores can share out: every store has them, and nothing reduces them."""
        everywhere = frozenset.intersection(*(store.address.axes for store in self.stores))
        return everywhere.difference(self.grouped, *(term.over for term in self.reductions))

    @cached_property
    def grouped(self) -> Axes:
        return frozenset(term.axis for term in self.terms if isinstance(term, GroupReduce))

    @cached_property
    def guards(self) -> Guards:
        return tuple(guard for term in self.terms if isinstance(term, Load | Choose) for guard in term.guards)

    @cached_property
    def outline(self) -> tuple[object, ...]:
        """Equal for nests that tile alike: they differ at most in their tensors, constants and offsets."""
        number = {term: position for position, term in enumerate(self.terms)}
        return (
            tuple(self.extents.items()),
            tuple(self.requested.items()),
            tuple(affine.terms for affine in self.maps()),
            tuple(term.over for term in self.reductions),
            tuple((bool(load.node.inputs), load.node.type.nbytes, load.int4) for load in self.loads),
            tuple(len(term.guards) for term in self.terms if isinstance(term, Load | Choose)),
            tuple((number[store.term], store.node.dtype) for store in self.stores),
            tuple(
                (type(term), term.dtype, term.operands and term.node.op, *map(number.get, term.operands))
                for term in self.terms
            ),
        )

    def maps(self) -> Iterator[Affine]:
        yield from (access.address for access in self.accesses)
        yield from (guard.position for guard in self.guards)
        yield from self.coordinates
