"""What a `loop` op runs: parallel loops around one serial loop, whose body is a graph over blocks.

Indices are dims of the nest's own, so an offset or a count is a `Size` of them.

    for each point of the grid:
        carry0 = first0, ...
        for each trip:
            carry0 = next0, ...    and the writes that happen on each trip
        final0 = carry0, ...       and the other writes

The body's inputs are blocks of the op's operands, and each `carryN` and `finalN`. Its outputs are each
`firstN` and `nextN`, and the blocks that it writes. Together those cover each result exactly once.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Generic, NamedTuple, TypeVar

from ascforge.ir.dtypes import Array, DType, Shape, TensorType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node, Origin, upstream
from ascforge.ir.graph_text import format_node, number_nodes
from ascforge.ir.sizes import bind, dims_of, upper

T = TypeVar("T")

TRIP = "#trip"
"""The serial loop's index. No axis of a model has a name like those of a nest's own dims."""
LOOKUP_RANGE = (-(2**16), 2**30)


@dataclass(frozen=True)
class BlockPlace:
    """Where a block starts in the operand, or the result, with this number."""

    tensor: int
    starts: Shape
    each_trip: bool = False
    """For a write: otherwise it follows the last trip."""


class Carry(NamedTuple):
    """The body's names for a carried value."""

    first: str
    current: str
    next: str
    final: str

    @staticmethod
    def number(n: int) -> "Carry":
        return Carry(f"first{n}", f"carry{n}", f"next{n}", f"final{n}")


@dataclass(frozen=True, eq=False, repr=False)
class LoopNest:
    body: Graph
    grid: Mapping[str, int]
    """The extent of each parallel index."""
    count: int
    most: int
    """What `count` may not exceed. It is the same at all points."""
    carries: int
    reads: Mapping[str, BlockPlace]
    writes: Mapping[str, BlockPlace]
    operands: tuple[Shape, ...]
    """The shapes that its places are made for."""
    results: tuple[TensorType, ...]
    lookups: Mapping[str, BlockPlace] = field(default_factory=dict)
    """The dims that are an element of an integer operand. Each may be placed by earlier ones."""
    extents: Mapping[str, int] = field(default_factory=dict)
    """The dims that say how much of a block is valid. Each is at least 1."""

    @property
    def carried(self) -> list[Carry]:
        return [Carry.number(n) for n in range(self.carries)]

    @cached_property
    def by_trip(self) -> frozenset[str]:
        """The dims that change from trip to trip."""
        names = {TRIP}
        for name, formula in (*self.lookups.items(), *self.extents.items()):
            if not names.isdisjoint(dims_of(formula)):
                names.add(name)
        return frozenset(names)

    @staticmethod
    def owns(formulas: object) -> bool:
        """Whether a loop's own dims are among those of these sizes."""
        return any(name.startswith("#") for name in dims_of(formulas))

    @property
    def most_trips(self) -> int:
        """Of all points together."""
        return math.prod(map(upper, (*self.grid.values(), self.most)))

    def at(self, sizes: Mapping[str, int]) -> "LoopNest":
        """With other values, or other names, for some dims."""
        members = ("grid", "count", "most", "reads", "writes", "operands", "results", "lookups", "extents")
        return replace(self, body=self.body.at(sizes), **{x: bind(getattr(self, x), sizes) for x in members})

    def __str__(self) -> str:
        return f"{self!r}:\n{self._listing}"

    def __repr__(self) -> str:
        """Equal for nests that do the same."""
        return f"nest_{self._digest}"

    @cached_property
    def _digest(self) -> str:
        numbers = [node.splat for node in self.body.nodes if node.is_constant]
        return hashlib.sha256(f"{self._listing}{numbers}{self.results}".encode()).hexdigest()[:16]

    @cached_property
    def _listing(self) -> str:
        def place(kind: str, x: BlockPlace) -> str:
            return f"{kind} {x.tensor} at {format_shape(x.starts)}{' on each trip' * x.each_trip}"

        numbers, loops = number_nodes(self.body), {**self.grid, TRIP: self.count}
        lines = [f"for {', '.join(f'{name} < {extent}' for name, extent in loops.items())}"]
        lines += [
            f"{name} = {place('operand', x)}" for name, x in (*self.lookups.items(), *self.reads.items())
        ]
        lines += [f"at most {self.most} trips"] if self.most != self.count else []
        lines += [f"{name} = {formula}" for name, formula in self.extents.items()]
        lines += [format_node(node, numbers) for node in self.body.nodes]
        for name, node in self.body.outputs.items():
            lines.append(
                f"{place('result', self.writes[name]) if name in self.writes else name} = {numbers[node]}"
            )
        return "\n".join(f"  {line}" for line in lines)


Rule = Callable[[Node, list[T]], T]
Piece = tuple[Shape, Shape, T]
"""A block's start, its shape and its value."""


class NestRunner(Generic[T]):
    """Runs a nest trip by trip, on whatever `rule` takes for values: arrays, intervals or a graph's nodes."""

    def __init__(
        self,
        nest: LoopNest,
        operands: Sequence[tuple[Node, T]],
        rule: Rule[T],
        numbers: Callable[[T], Array],
        origin: Origin,
    ) -> None:
        """`numbers` gives the elements of an operand that is looked up."""
        self.nest, self.operands, self.rule, self.numbers, self.origin = nest, operands, rule, numbers, origin
        self._bodies: dict[Shape, Graph] = {}
        self._needed: dict[tuple[str, ...], list[int]] = {}

    def result(self, number: int) -> T:
        writes = {name: place for name, place in self.nest.writes.items() if place.tensor == number}
        pieces = [piece for point in points(self.nest.grid) for piece in self._point(point, writes)]
        return join_pieces(pieces, partial(self._concat, self.nest.results[number].dtype))[2]

    def check(self) -> None:
        """Holds each block that a loaded value places against its tensor, and computes nothing."""
        for point in points(self.nest.grid) if self.nest.lookups else ():
            for env in (outer := self.settle(point), *self.trips(outer)):
                self._check_blocks(env)

    def first_work(self) -> tuple[int, int]:
        """At the first point: how many elements its first trip reads, and a measure of all that it does.

        Raises as `check` does, but looks at two trips only.
        """
        outer = self.settle(dict.fromkeys(self.nest.grid, 0))
        count = self._count(outer)
        sizes = [self._check_blocks(self.settle({**outer, TRIP: n})) for n in {0, count - 1} if count > 0]
        return sum(sizes[:1]), self._check_blocks(outer) + sum(sizes) + count * self._most_elements

    @cached_property
    def _most_elements(self) -> int:
        return 2 * sum(upper(node.type.size) for node in self.nest.body.inputs.values())

    def _check_blocks(self, env: Mapping[str, int]) -> int:
        """Those of a trip, or else those that all trips share. Gives their elements."""
        total = 0
        for place, shape in self._blocks[TRIP in env]:
            self.checked(place, shape := bind(shape, env), env)
            total += math.prod(shape)
        return total

    @cached_property
    def _blocks(self) -> Mapping[bool, list[tuple[BlockPlace, Shape]]]:
        """By whether they change with the trip."""
        blocks = [(place, self.nest.body.inputs[name].shape) for name, place in self.nest.reads.items()]
        still = [block for block in blocks if self.nest.by_trip.isdisjoint(dims_of(block))]
        return {False: still, True: [block for block in blocks if block not in still]}

    def _point(self, point: Mapping[str, int], writes: Mapping[str, BlockPlace]) -> Iterator[Piece[T]]:
        nest, env = self.nest, self.settle(point)
        firsts, currents, nexts, finals = ([x[role] for x in nest.carried] for role in range(4))
        during, after = ([x for x in writes if writes[x].each_trip is each] for each in (True, False))
        state = [value for _, value in self._evaluate(firsts, env, {})]
        for trip in self.trips(env):
            made = self._evaluate([*nexts, *during], trip, dict(zip(currents, state, strict=True)))
            state = [value for _, value in made[: len(state)]]
            yield from (
                (bind(writes[x].starts, trip), *y) for x, y in zip(during, made[len(state) :], strict=True)
            )
        made = self._evaluate(after, env, dict(zip(finals, state, strict=True)))
        yield from ((bind(writes[x].starts, env), *y) for x, y in zip(after, made, strict=True))

    def trips(self, env: Mapping[str, int]) -> Iterator[dict[str, int]]:
        """The dims' values on each trip of a point."""
        return (self.settle({**env, TRIP: trip}) for trip in range(self._count(env)))

    def _count(self, env: Mapping[str, int]) -> int:
        if (count := bind(self.nest.count, env)) > self.nest.most:
            raise AscforgeError(
                f"it makes {count} trips, but its tensors end after {self.nest.most}; correct the lengths"
            )
        return count

    def settle(self, indices: Mapping[str, int]) -> dict[str, int]:
        """Adds the dims that follow from these."""
        nest, env = self.nest, dict(indices)
        wanted = nest.by_trip.__contains__ if TRIP in env else lambda name: name not in nest.by_trip
        for name in filter(wanted, nest.lookups):
            place, (low, high) = nest.lookups[name], LOOKUP_RANGE
            at = self.checked(place, (1,) * len(place.starts), env)
            env[name] = int(self.numbers(self.operands[place.tensor][1])[at])
            if not low <= env[name] <= high:
                raise AscforgeError(f"a count or an offset is {env[name]}; keep it from {low} to {high}")
        return env | {name: bind(nest.extents[name], env) for name in filter(wanted, nest.extents)}

    def checked(self, place: BlockPlace, shape: Shape, env: Mapping[str, int]) -> Shape:
        """The start of a block that is read."""
        starts, whole = bind(place.starts, env), self.operands[place.tensor][0].type
        if any(not 0 <= at <= n - extent for at, extent, n in zip(starts, shape, whole.shape, strict=True)):
            raise AscforgeError(
                f"a block of {format_shape(shape)} at {format_shape(starts)} reaches outside {whole}; "
                "correct the lengths or the table that place it"
            )
        return starts

    def _evaluate(
        self, outputs: Sequence[str], env: Mapping[str, int], given: Mapping[str, T]
    ) -> list[tuple[Shape, T]]:
        sizes = {name: env[name] for name in self.nest.body.dims if name in env}
        if (key := tuple(sizes.values())) not in self._bodies:
            self._bodies[key] = self.nest.body.at(sizes)
        body, values = self._bodies[key], dict[Node, T]()
        for node in map(body.nodes.__getitem__, self._positions(outputs)):
            if not node.is_input:
                values[node] = self.rule(node, [values[operand] for operand in node.inputs])
            elif place := self.nest.reads.get(node.attrs["name"]):
                values[node] = self._slice(place, node.type, env)
            else:
                values[node] = given[node.attrs["name"]]
        return [(body.outputs[name].shape, values[body.outputs[name]]) for name in outputs]

    def _positions(self, outputs: Sequence[str]) -> list[int]:
        if (key := tuple(outputs)) not in self._needed:
            needed = set(upstream(self.nest.body.outputs[name] for name in outputs))
            self._needed[key] = [n for n, node in enumerate(self.nest.body.nodes) if node in needed]
        return self._needed[key]

    def _slice(self, place: BlockPlace, type: TensorType, env: Mapping[str, int]) -> T:
        node, value = self.operands[place.tensor]
        attrs = {
            "starts": self.checked(place, type.shape, env),
            "steps": (1,) * type.rank,
            "shape": type.shape,
        }
        return self.rule(Node("slice", (node,), type, self.origin, attrs), [value])

    def _concat(self, dtype: DType, pieces: Sequence[Piece[T]], axis: int, shape: Shape) -> T:
        parts = tuple(Node("input", (), TensorType(dtype, own), self.origin) for _, own, _ in pieces)
        joined = Node("concat", parts, TensorType(dtype, shape), self.origin, {"axis": axis})
        return self.rule(joined, [value for _, _, value in pieces])


def points(extents: Mapping[str, int]) -> Iterator[dict[str, int]]:
    return (dict(zip(extents, at, strict=True)) for at in itertools.product(*map(range, extents.values())))


def join_pieces(
    pieces: Collection[Piece[T]], concat: Callable[[Sequence[Piece[T]], int, Shape], T], axis: int = 0
) -> Piece[T]:
    """Raises ValueError unless they lie side by side in one box."""
    if len(pieces) == 1:
        return next(iter(pieces))
    rows = itertools.groupby(sorted(pieces, key=lambda piece: piece[0]), lambda piece: piece[0][: axis + 1])
    if not pieces or axis == len(next(iter(pieces))[0]):
        raise ValueError("no block, or two in one place")
    parts = [join_pieces(list(row), concat, axis + 1) for _, row in rows]
    (starts, shape, _), end = parts[0], parts[0][0][axis]
    for own_starts, own_shape, _ in parts:
        if (own_starts, own_shape) != (_with(starts, axis, end), _with(shape, axis, own_shape[axis])):
            raise ValueError("the blocks overlap or leave gaps")
        end += own_shape[axis]
    shape = _with(shape, axis, end - starts[axis])
    return (starts, shape, concat(parts, axis, shape)) if len(parts) > 1 else parts[0]


def _with(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])
