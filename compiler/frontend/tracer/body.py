"""The record of a loop body: the blocks that it reads and writes, and how they move from trip to trip."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ascforge.compiler.frontend.arrange import replaced
from ascforge.compiler.frontend.tracer.iteration import Iteration
from ascforge.compiler.frontend.tracer.nodes import same_computation
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.compiler.frontend.tracer.vectorise import (
    AxisVectoriser,
    BatchVectoriser,
    CannotVectoriseError,
    Widened,
    uniform_along,
)
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import Array, TensorType
from ascforge.ir.graph import Node, Origin
from ascforge.ir.sizes import whole
from ascforge.ir.value import Value


class AxisSlice(NamedTuple):
    start: SymbolicScalar
    extent: SymbolicScalar


Box = tuple[AxisSlice, ...]


@dataclass(frozen=True)
class Footprint:
    """What a box covers in all the trips of a loop together."""

    box: Box
    axis: int | None = None
    """The axis along which each block follows the last, unless the box stays in place."""
    step: int = 0
    last: int = 0
    """The extent of the last block."""

    def position(self, axis: int) -> Hashable:
        return self.box[axis].start._key


@dataclass(frozen=True)
class BlockWrite:
    tensor: Tensor
    footprint: Footprint
    node: Node
    origin: Origin

    def repeats(self, other: "BlockWrite") -> bool:
        a, b = self.footprint, other.footprint
        return (
            self.tensor is other.tensor
            and a.axis == b.axis
            and all(a.position(axis) == b.position(axis) for axis in range(len(a.box)))
            and same_computation(self.node, other.node)
        )


@dataclass(frozen=True)
class RowScatter:
    """`scatter_update` in each trip. All trips' indices and rows are joined in order, and written at once."""

    indices: BlockWrite
    rows: BlockWrite
    copies: list[Tensor] = field(default_factory=list)
    """The tensors that the destination is then moved to."""

    @property
    def tensors(self) -> list[Tensor]:
        return [self.rows.tensor, *self.copies]


@dataclass(eq=False)
class RolledBody(Iteration):
    writes: list[BlockWrite] = field(default_factory=list)
    scatters: list[RowScatter] = field(default_factory=list)
    """Both take effect when the loop ends."""
    _blocks: dict[Node, Widened] = field(default_factory=dict)
    _tails: set[tuple[int, int]] = field(default_factory=set)
    """The full and the last extent of each read whose last block is short."""
    _claims: list[tuple[Node, int, int]] = field(default_factory=list)
    _tracks: defaultdict[int, set[Hashable]] = field(default_factory=lambda: defaultdict(set))
    _tracked: list[Tensor] = field(default_factory=list)

    def footprint(self, box: Box) -> Footprint:
        outer = frozenset(loop for span in box for x in span for loop in x._loops) - {self}
        values = [(span.start._across(self), span.extent._across(self)) for span in box]
        first = tuple(AxisSlice(*(SymbolicScalar._varying(x[0], outer) for x in pair)) for pair in values)
        moving = [axis for axis, pair in enumerate(values) if any(map(self._moves, pair))]
        if not moving:
            return Footprint(first)
        axis = moving[0]
        run = self._run_of(*values[axis]) if len(moving) == 1 else None
        if run is None:
            for span in box:
                span.extent._size()  # divides the loop where the extents change, which may be enough
            self.unroll("its blocks do not follow one another along one axis")
        covered = AxisSlice(*(SymbolicScalar._varying(x, outer) for x in run[:2]))
        return Footprint((*first[:axis], covered, *first[axis + 1 :]), axis, *run[2:])

    def _moves(self, values: Array) -> bool:
        return bool((values != values[:1]).any())

    def _run_of(self, starts: Array, extents: Array) -> tuple[Array, Array, int, int] | None:
        """If each block follows the last: their start, their total extent, the step and the last extent."""
        steps = np.diff(starts, axis=0)
        step, last = whole(steps.flat[0]), whole(extents[-1:].min())
        if (steps != step).any() or (extents[:-1] != step).any() or (extents > step).any() or last < 1:
            return None
        return starts[0], extents.sum(axis=0), step, last

    def track(self, tensor: Tensor, footprint: Footprint) -> None:
        """Iterations are independent if each tensor that they write is always used at the same blocks."""
        place = (
            None
            if footprint.axis is None
            else (id(tensor), footprint.axis, footprint.step, footprint.position(footprint.axis))
        )
        self._tracks[tensor._aliases[0].id].add(place)
        self._tracked.append(tensor)  # which keeps its id from being reused

    def scatter(self, tensor: Tensor, indices: Value, rows: Value) -> None:
        joined = Footprint((), axis=0)
        at, values = (BlockWrite(tensor, joined, x.node, x.builder.origin) for x in (indices, rows))
        self.scatters.append(RowScatter(at, values))

    def scatter_to(self, tensor: Tensor) -> RowScatter | None:
        return next((x for x in self.scatters if x.rows.tensor is tensor), None)

    @property
    def _results(self) -> list[BlockWrite]:
        return [*self.writes, *(part for x in self.scatters for part in (x.indices, x.rows))]

    def has_written(self, tensor: Tensor) -> bool:
        return any(write.tensor._aliases is tensor._aliases for write in self.writes)

    def block(self, source: Value, footprint: Footprint) -> Value:
        """Stands for the block of `source` that an iteration reads."""
        if footprint.axis is None:
            return source
        type = TensorType(source.dtype, replaced(source.shape, footprint.axis, footprint.step))
        node = Node("block", (source.node,), type, source.builder.origin, {"axis": footprint.axis})
        self._blocks[node] = Widened(source, footprint.axis)
        if footprint.last != footprint.step:
            self._tails.add((footprint.step, footprint.last))
        return Value(source.builder, node)

    def settle(self, node: Node, axis: int, extent: SymbolicScalar) -> int:
        """A valid extent as one number. One that only repeats a block's short tail means the whole block."""
        if extent._loops == {self} and extent._values.dtype != object:
            extents = extent._across(self).ravel()
            full, last = node.shape[axis], int(extents[-1])
            if (full, last) in self._tails and (extents[:-1] == full).all():
                self._claims.append((node, axis, int(extents.sum())))
                return full
        return extent._size()

    def forbid_tail(self, reason: str) -> None:
        if self._tails:
            self.cut([self.trips - 1], reason)

    def check_repeats(self, first: "RolledBody") -> None:
        """Unrolls the loop unless this run of the body wrote what the first did, from independent blocks."""
        if not first._results:
            self.unroll("it writes no blocks")
        own, copies = self._results, [[list(map(id, x.copies)) for x in y.scatters] for y in (self, first)]
        same = len(own) == len(first._results) and all(map(BlockWrite.repeats, own, first._results))
        if not same or copies[0] != copies[1]:
            self.unroll("its iterations differ")
        scattered = Counter(key for x in self.scatters for key in {y._aliases[0].id for y in x.tensors})
        if any(len(self._tracks[write.tensor._aliases[0].id]) > 1 for write in self.writes) or any(
            count > 1 or self._tracks[key] for key, count in scattered.items()
        ):
            self.unroll("one iteration uses what another writes")

    def vectorise(self, builder: Builder) -> list[Value]:
        """In all iterations together: the value of each write, then the indices and rows of each scatter."""
        with suppress(CannotVectoriseError):
            return self._widen(builder)
        self.forbid_tail("its last block is short")
        try:
            return self._batch(builder)
        except CannotVectoriseError as error:
            self.unroll(f"{error} cannot be applied to all blocks at once")

    def _widen(self, builder: Builder) -> list[Value]:
        vectoriser = AxisVectoriser(builder, self._blocks)
        for node, claimed, total in self._claims:
            vectoriser.vectorise(node)
            found = vectoriser.varying.get(node)
            if not found or found.axis != claimed or found.value.shape[claimed] != total:
                raise CannotVectoriseError
        values = []
        for write in self._results:
            node, axis = write.node, write.footprint.axis
            assert axis is not None
            vectoriser.vectorise(node)
            found = vectoriser.varying.get(node)
            if found and found.axis == axis:
                values.append(found.value)
            elif not found and (same := uniform_along(Value(builder, node), axis - node.type.rank)):
                with builder.at(write.origin):
                    values.append(same.broadcast(replaced(node.shape, axis, node.shape[axis] * self.trips)))
            else:
                raise CannotVectoriseError
        return values

    def _batch(self, builder: Builder) -> list[Value]:
        vectoriser = BatchVectoriser(builder, self._blocks, self.trips)
        values = []
        for write in self._results:
            node, axis = write.node, write.footprint.axis
            assert axis is not None
            vectoriser.vectorise(node)
            with builder.at(write.origin):
                values.append(
                    vectoriser.every_trip(node).move_axis(0, axis).reshape(replaced(node.shape, axis, -1))
                )
        return values
