"""Makes a `loop` op from a body that a front end has built once, on stand-ins for what changes."""

import bisect
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from ascforge.compiler.frontend.size_arithmetic import is_less
from ascforge.ir import ops
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, Shape, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Node, upstream
from ascforge.ir.limits import MAX_TRIPS
from ascforge.ir.loop_nest import LOOKUP_RANGE, TRIP, BlockPlace, Carry, LoopNest
from ascforge.ir.ops import view_chain
from ascforge.ir.ops.reductions import identity
from ascforge.ir.sizes import bind, dim, dims_of, larger, lower, smaller, upper
from ascforge.ir.value import Value

T = TypeVar("T")

_serial_numbers = itertools.count()
_ARITHMETIC: Mapping[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "cast": lambda x: x,
    "reshape": lambda x: x,
}
_READ_IN_PLACE = ("transpose", "broadcast")
"""Views that stay in the body although they never change, since a block is read through them for nothing."""


@dataclass
class CarriedValue:
    """The front end sets `next`, from `current`. What follows the loop reads `final`."""

    first: Value
    current: Value
    final: Value
    next: Value


class LoopBuilder:
    """The body is built with the model's own builder. What never changes stays outside the loop."""

    def __init__(self, builder: Builder, earlier: "LoopBuilder | None" = None) -> None:
        """It may use the lookups of an `earlier` one."""
        self.builder = builder
        self.grid: dict[str, int] = {}
        self.trip: str | None = None
        self.count = self.most = 1
        self.extents: dict[str, int] = {}
        """Unlike their dims, these may be 0."""
        self.lookups: dict[str, tuple[Value, Shape]] = dict(earlier.lookups) if earlier else {}
        self.blocks: dict[Node, tuple[Value, Shape]] = {}
        self.carried: list[CarriedValue] = []
        self.writes: list[tuple[Value, BlockPlace]] = []
        self.own = set(self.lookups)
        """The names of its dims, which no other loop shares until it is finished."""

    def new_dim(self, low: int, high: int) -> tuple[str, int]:
        self.own.add(name := f"#dim{next(_serial_numbers)}")
        return name, dim(name, low, high)

    def owns(self, formulas: object) -> bool:
        return not self.own.isdisjoint(dims_of(formulas))

    def is_loaded(self, formulas: object) -> bool:
        return not self.lookups.keys().isdisjoint(dims_of(bind(formulas, self.extents)))

    def parallel(self, extent: int) -> int:
        """The index of a further loop around the serial one."""
        name, index = self.new_dim(0, upper(extent) - 1)
        self.grid[name] = extent
        return index

    def serial(self, count: int) -> int:
        self.count = self.most = count
        self.trip, index = self.new_dim(0, min(upper(count), MAX_TRIPS) - 1)
        return index

    def lookup(self, table: Value, index: Shape) -> int:
        name = next((name for name, known in self.lookups.items() if known == (table, index)), None)
        name = name or self.new_dim(*LOOKUP_RANGE)[0]
        self.lookups[name] = table, index
        return dim(name, *LOOKUP_RANGE)

    def extent(self, formula: int) -> int:
        """A valid extent, as a length that a shape can have. An empty block is read as one element."""
        formula = bind(formula, self.extents)
        if not self.owns(formula) or lower(formula) == upper(formula):
            return upper(formula) if self.owns(formula) else formula
        same = (
            name
            for name, known in self.extents.items()
            if lower(known - formula) == upper(known - formula) == 0
        )
        name = next(same, None) or self.new_dim(1, upper(formula))[0]
        return dim(name, 1, upper(self.extents.setdefault(name, formula)))

    def stand_in(self, type: TensorType) -> Value:
        attrs = {"name": f"#{next(_serial_numbers)}"}
        return Value(self.builder, Node("input", (), type, self.builder.origin, attrs))

    def block(self, whole: Value, starts: Sequence[int], shape: Sequence[int]) -> Value:
        if (splat := view_chain(whole.node)[0].splat) is not None:
            return self.builder.const(splat, whole.dtype).broadcast(shape)
        type, place = TensorType(whole.dtype, tuple(shape)), (whole, tuple(starts))
        same = (node for node, known in self.blocks.items() if known == place and node.type == type)
        node = next(same, None) or self.stand_in(type).node
        self.blocks[node] = place
        return Value(self.builder, node)

    def pick(self, whole: Value, *index: int | None) -> Value:
        """`whole[index]`, where None takes all of an axis."""
        pairs = list(itertools.zip_longest(index, whole.shape))
        block = self.block(whole, [at or 0 for at, _ in pairs], [n if at is None else 1 for at, n in pairs])
        return block.reshape([n for at, n in pairs if at is None])

    def carry(self, first: Value) -> CarriedValue:
        current = self.stand_in(first.type)
        self.carried.append(CarriedValue(first, current, self.stand_in(first.type), current))
        return self.carried[-1]

    def write(self, result: int, value: Value, starts: Sequence[int], *, each_trip: bool) -> None:
        self.writes.append((value, BlockPlace(result, tuple(starts), each_trip)))

    def put(self, result: int, value: Value, *index: int | None, each_trip: bool) -> None:
        """`result[index] = value`."""
        extents = iter(value.shape)
        shape = [*(next(extents) if at is None else 1 for at in index), *extents]
        starts = [*(at or 0 for at in index), *[0] * (len(shape) - len(index))]
        self.write(result, value.reshape(shape), starts, each_trip=each_trip)

    def scan(
        self,
        first: Sequence[Value],
        body: Callable[[list[Value]], Sequence[Value]],
        places: Callable[[int], int],
    ) -> list[Value]:
        """The final state, and then each further result of `body`, stacked at the place for its number."""
        loaded = self.is_loaded(self.count)
        if not (loaded or 1 < upper(self.count) <= MAX_TRIPS):
            raise AscforgeError(f"it makes {self.count} trip(s)")
        carried = list(map(self.carry, first))
        results = body([carry.current for carry in carried])
        for number, (carry, value) in enumerate(zip(carried, results, strict=False)):
            if value.type != carry.first.type:
                raise AscforgeError(f"a trip changes the shape or the type of {carry.first.type}")
            carry.next = value
            self.put(number, carry.final, each_trip=False)
        stacked = results[len(carried) :]
        if loaded:
            self._limit_count(results)
        if loaded and (stacked or not 0 < self.most < MAX_TRIPS):
            raise AscforgeError("nothing limits its count, or it has a result for each trip")
        for number, value in enumerate(stacked):
            self.put(len(carried) + number, value, places(number), each_trip=True)
        if not all(value.type.size for value in results) or not self._changes():
            raise AscforgeError("a result is empty, or all are known at compile time")
        if self.owns([value.shape for value in stacked]):
            raise AscforgeError("a result's shape changes from trip to trip")
        types = [TensorType(value.dtype, (self.count, *value.shape)) for value in stacked]
        return self.finish([*(carry.first.type for carry in carried), *types])

    def varying(self, nodes: Iterable[Node]) -> set[Node]:
        """Those that differ between points or trips. `nodes` has operands first."""
        found = {*self.blocks, *(x.node for carry in self.carried for x in (carry.current, carry.final))}
        for node in nodes:
            if not found.isdisjoint(node.inputs) or (node.inputs and self.owns((node.shape, node.attrs))):
                found.add(node)
        return found

    def _changes(self) -> bool:
        """Whether anything that it writes depends on the model's inputs."""
        stand_ins = {x.node for carry in self.carried for x in (carry.current, carry.final)}.union(
            self.blocks
        )
        values = [x for carry in self.carried for x in (carry.first, carry.next)]
        values += [x for x, _ in (*self.writes, *self.blocks.values())]
        return any(x.is_input and x not in stand_ins for x in upstream(value.node for value in values))

    def _gathered_at(self, node: Node, varying: Collection[Node]) -> int | None:
        """For a gather from outside the loop: its one position, if that follows from indices and tables."""
        if not (indices := ops.indices_of(node)) or node.op != "gather" or node.inputs[0] in varying:
            return None
        return self._formula(indices, varying) if indices.type.size == 1 and indices in varying else None

    def _formula(self, node: Node, varying: Collection[Node]) -> int | None:
        if node.dtype not in (DType.I32, DType.I64):
            return None
        if not node.inputs:
            return self.lookup(*self.blocks[node]) if node in self.blocks else node.splat
        if ops.lookup(node.op).immediate:
            return cast(int, node.attrs["value"])
        if block := self._as_block(node, varying):
            return self._formula(block.node, varying)
        operands = [self._formula(x, varying) for x in node.inputs] if node.op in _ARITHMETIC else [None]
        return None if None in operands else _ARITHMETIC[node.op](*operands)

    def _as_block(self, node: Node, varying: Collection[Node]) -> Value | None:
        """A loaded position is checked when the model runs."""
        if (at := self._gathered_at(node, varying)) is None:
            return None
        whole, axis = Value(self.builder, node.inputs[0]), node.attrs["axis"]
        reach = bind(at, {self.trip: (0, upper(self.most) - 1)} if self.trip else {})
        if self.is_loaded(at):
            at += is_less(at, 0) * whole.shape[axis]
        elif lower(reach) < 0 or upper(reach) >= lower(whole.shape[axis]):
            return None
        return self.pick(whole, *[None] * axis, at)

    def _limit_count(self, results: Sequence[Value]) -> None:
        """A loaded count cannot go beyond the tensors that the body gathers from by its index."""
        nodes = upstream(x.node for x in results)
        varying, gaps = self.varying(nodes), []
        for node in nodes:
            if (at := self._gathered_at(node, varying)) is not None and not self.is_loaded(at):
                gaps.append(at - node.inputs[0].shape[node.attrs["axis"]])
        self.most = min(map(self.first_trip_beyond, gaps), default=MAX_TRIPS)

    def first_trip_beyond(self, gap: int) -> int:
        """The first on which a size is no longer negative, at the first point. Else `MAX_TRIPS`."""
        return bisect.bisect(range(MAX_TRIPS), False, key=lambda trip: self.on_trip(gap, trip) >= 0)

    def on_trip(self, formula: int, trip: int) -> int:
        """At the first point, and with 0 for all that is loaded."""
        formula = bind(formula, self.extents)
        return upper(
            bind(formula, {x: trip * (x == self.trip) for x in self.own.intersection(dims_of(formula))})
        )

    def finish(self, results: Sequence[TensorType]) -> list[Value]:
        body, operands = Builder("body"), dict[Node, int]()
        reads: dict[str, BlockPlace] = {}
        carried = self.live_carries()

        def place(whole: Node, starts: Shape) -> BlockPlace:
            return BlockPlace(operands.setdefault(whole, len(operands)), starts)

        def read(node: Node, whole: Node, starts: Shape) -> Value:
            name = f"block{len(reads)}"
            reads[name] = place(whole, starts)
            return body.input(name, node.type)

        def invariant(node: Node) -> Value:
            if node.splat is not None:
                return body.const(node.data)
            if node.op in _READ_IN_PLACE:
                return body.replay(node, [value(node.inputs[0])])
            return read(node, node, (0,) * node.type.rank)

        def value(node: Node) -> Value:
            if node not in new:
                with body.at(node.origin):
                    new[node] = (
                        read(node, *_nodes(self.blocks[node])) if node in self.blocks else invariant(node)
                    )
            return new[node]

        new: dict[Node, Value] = {}
        roots = {f"write{n}": written.node for n, (written, _) in enumerate(self.writes)}
        for number, carry in enumerate(carried):
            names = Carry.number(number)
            new[carry.current.node] = body.input(names.current, carry.first.type)
            new[carry.final.node] = body.input(names.final, carry.first.type)
            roots |= {names.first: carry.first.node, names.next: carry.next.node}
        nodes = upstream(roots.values())
        varying = self.varying(nodes)
        picked = {node: block.node for node in nodes if (block := self._as_block(node, varying))}
        for node in nodes:
            if node in varying and node.inputs:
                with body.at(node.origin):
                    if node in picked:
                        new[node] = value(view_chain(picked[node])[0]).reshape(node.shape)
                    else:
                        new[node] = self._unless_empty(body.replay(node, list(map(value, node.inputs))), node)
        graph = body.finish({name: value(node) for name, node in roots.items()})
        lookups, extents = self._needed(
            (graph.dims, [*reads.values(), *(x for _, x in self.writes)], self.count)
        )
        entries = {name: place(table.node, index) for name, (table, index) in lookups.items()}
        nest = LoopNest(
            graph,
            self.grid,
            self.count,
            self.most,
            len(carried),
            reads,
            {f"write{n}": where for n, (_, where) in enumerate(self.writes)},
            tuple(node.shape for node in operands),
            tuple(results),
            entries,
            {name: larger(formula, 1) for name, formula in extents.items()},
        )
        given = [Value(self.builder, node) for node in operands] or [
            self.builder.const(0.0, results[0].dtype)
        ]
        nest, sizes = self._renamed(nest)
        return [
            self.builder.op("loop", *given, nest=nest, result=n, sizes=sizes) for n in range(len(results))
        ]

    def _unless_empty(self, result: Value, node: Node) -> Value:
        """A sum over a block that is empty on this trip must not count the element that stands in for it."""
        lost = dims_of([x.shape for x in node.inputs]).keys() - dims_of(node.shape).keys()
        for formula in (x for name, x in self.extents.items() if name in lost and lower(x) < 1):
            schema = ops.lookup(node.op)
            if schema.kind not in (ops.Kind.REDUCE, ops.Kind.CUBE):
                raise AscforgeError(f"its {node.origin.op} may get an empty block")
            nothing = identity(schema.call or "add", node.dtype)
            result = result.builder.size(smaller(formula, 1), DType.BOOL).select(result, nothing)
        return result

    def _needed(
        self, uses: tuple[Iterable[str], object, int]
    ) -> tuple[dict[str, tuple[Value, Shape]], dict[str, int]]:
        """The lookups and the extents behind some dims and sizes."""
        names = {*uses[0], *dims_of(uses[1:])}
        extents = {name: formula for name, formula in self.extents.items() if name in names}
        names |= dims_of(extents).keys()
        for name, (_, index) in reversed(self.lookups.items()):
            names |= dims_of(index).keys() if name in names else set()
        return {name: place for name, place in self.lookups.items() if name in names}, extents

    def live_carries(self) -> list[CarriedValue]:
        live: list[CarriedValue] = []
        while True:
            values = (*(x for x, _ in self.writes), *(x for carry in live for x in (carry.first, carry.next)))
            needed = set(upstream(x.node for x in values))
            found = [x for x in self.carried if not needed.isdisjoint((x.current.node, x.final.node))]
            if len(found) == len(live):
                return found
            live = found

    def _renamed(self, nest: LoopNest) -> tuple[LoopNest, Mapping[str, int]]:
        """So that loops which do the same are equal. With the model's dims that it uses."""
        members = {"grid": "#i", "lookups": "#read", "extents": "#valid"}
        names = {old: f"{stem}{n}" for x, stem in members.items() for n, old in enumerate(getattr(nest, x))}
        formulas = (nest.grid, nest.count, nest.most, nest.reads, nest.writes, nest.results, nest.lookups)
        used = nest.body.dims | dims_of((formulas, nest.extents, nest.operands))
        sizes = {name: dim(names.get(name, name), x.low, x.high, x.tuned) for name, x in used.items()}
        nest = nest.at(sizes | ({self.trip: dim(TRIP, 0, upper(self.most) - 1)} if self.trip else {}))
        keyed: dict[str, Any] = {x: {names[old]: y for old, y in getattr(nest, x).items()} for x in members}
        return replace(nest, **keyed), {name: size for name, size in sizes.items() if name not in self.own}


def rolled_if_possible(
    builder: Builder, roll: Callable[[], Sequence[T]], unroll: Callable[[], Sequence[T]]
) -> list[T]:
    """The ops of an unrolled loop carry a note that says why."""
    try:
        return list(roll())
    except AscforgeError as error:
        note = f"{builder.origin.where}: the loop is unrolled because {error.message}"
    with builder.at(replace(builder.origin, note=note)):
        return list(unroll())


def _nodes(place: tuple[Value, Shape]) -> tuple[Node, Shape]:
    return place[0].node, place[1]
