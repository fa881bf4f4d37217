"""Turns a group of nodes into one loop nest, by carrying each result's index back to the loads.

A vector op can share a map with its consumer whenever the index at which the consumer needs it is affine,
whatever the two ops are.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ascforge.compiler.tiling.axes import AxisPool, SplitNeeded
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir import ops
from ascforge.ir.affine import Affine, Index, broadcast_index, flatten
from ascforge.ir.dtypes import dense_strides, format_shape
from ascforge.ir.graph import Node
from ascforge.ir.sizes import lower, upper, whole
from ascforge.ir.tile.nest import (
    Apply,
    Choose,
    Guard,
    Guards,
    Load,
    Nest,
    Reduce,
    Splat,
    Store,
    Term,
)

_MAX_TERMS = 400
_MAX_CHOICES = 32
"""Each part of a pad or concat takes a pass over the whole tile, and masks that stay in UB."""


class NotAffineError(PlanError):
    """`node` has to be in global memory, where a reshape of it is only an address."""

    def __init__(self, reason: str, node: Node) -> None:
        super().__init__(reason)
        self.node = node


def inline(nodes: Collection[Node], writes: Sequence[Node], *, by_parts: bool = False) -> Nest:
    """Computes `nodes`, loads any other operand, and stores `writes`, given in graph order.

    With `by_parts`, a concat whose parts are computed from one another gets a store for each.
    """
    pool = AxisPool()
    while True:
        try:
            return Inliner(nodes, pool).nest(writes, by_parts)
        except SplitNeeded:
            pool.restart()


class Inliner:
    def __init__(self, nodes: Collection[Node], pool: AxisPool) -> None:
        self.nodes = nodes
        self.pool = pool
        self.requested: dict[int, int] = {}
        self.visited: dict[Node, dict[tuple[Index, Guards], Term]] = {}
        self.terms: dict[tuple[Any, ...], Term] = {}

    def nest(self, writes: Sequence[Node], by_parts: bool) -> Nest:
        # A reduction over part of an axis needs that axis split, so the other results follow it.
        ordered = sorted(writes, key=self._reduces_a_reshape)
        stores = {
            node: self._part_stores(node) if by_parts and self._parts_feed(node) else [self._store(node)]
            for node in reversed(ordered)
        }
        if sum(isinstance(term, Choose) for term in self.terms.values()) > _MAX_CHOICES:
            raise PlanError(f"one kernel would join over {_MAX_CHOICES} parts of pads and concats")
        return Nest(self.pool.extents, tuple(x for node in writes for x in stores[node]), self.requested)

    def _reduces_a_reshape(self, node: Node) -> bool:
        reduces = node in self.nodes and ops.lookup(node.op).kind is ops.Kind.REDUCE
        return reduces and node.inputs[0].op == "reshape"

    def _parts_feed(self, node: Node) -> bool:
        if node.op != "concat" or len({part.shape for part in node.inputs}) > 1:
            return False
        parts = [part for part in node.inputs if part in self.nodes]
        return any(x is not part and x in parts for part in parts for x in self._same_walk(part))

    def _part_stores(self, node: Node) -> list[Store]:
        """Under a concat's guards, each part would compute the earlier ones again."""
        index, axis = self._walk(node.inputs[0]), node.attrs["axis"]
        step = node.inputs[0].shape[axis] * dense_strides(node.shape)[axis]
        return [
            Store(node, self.term(part, index, ()), flatten(index, node.shape) + number * step)
            for number, part in enumerate(node.inputs)
        ]

    def _store(self, node: Node) -> Store:
        index = self._walk(node)
        return Store(node, self.term(node, index, ()), flatten(index, node.shape))

    def _walk(self, node: Node) -> Index:
        """Where all of a value, or of what it is made from, was already needed. Failing that, new axes."""
        walks = (walk for source in self._same_walk(node) for walk in self.visited.get(source, ()))
        for index, guards in walks:
            if not guards and self._covers_once(flatten(index, node.shape), node.type.size):
                return index
        return tuple(self.pool.index(node.shape, tuple(range(node.type.rank)), frozenset()).values())

    def _same_walk(self, node: Node) -> Iterator[Node]:
        """The node, then those that it reads element by element, the nearest first."""
        found = [node]
        for value in found:
            yield value
            if value in self.nodes and ops.lookup(value.op).kind is ops.Kind.ELEMENTWISE:
                found += [x for x in dict.fromkeys(value.inputs) if x.shape == node.shape and x not in found]

    def _covers_once(self, address: Affine, size: int) -> bool:
        covered = 1
        for axis, stride in sorted(address.terms, key=lambda term: upper(term[1])):
            if stride != covered:
                return False
            covered *= self.pool.extents[axis]
        return covered == size and address.constant == 0

    def term(self, node: Node, index: Index, guards: Guards) -> Term:
        known = self.visited.setdefault(node, {})
        found = known.get((index, guards)) if known else None
        if found is None:
            found = known[index, guards] = self._build(node, index, guards)
        return found

    def _build(self, node: Node, index: Index, guards: Guards) -> Term:
        source, place = self._through_views(node, index)
        if isinstance(place, Affine):
            return self._load(source, place, guards)
        if source is not node:
            return self.term(source, place, guards)
        kind = ops.lookup(node.op).kind
        if ops.lookup(node.op).immediate:
            return self._make(Splat, node, (), node.attrs["value"])
        if kind is ops.Kind.ELEMENTWISE:
            return self._apply(node, index, guards)
        if ops.lookup(node.op).on_cube:  # among `nodes` so that a reshape of it splits the axes along its own
            return self._load(node, flatten(index, node.shape), guards)
        if kind is ops.Kind.REDUCE:
            return self._reduce(node, index, guards)
        moves = {"pad": self._pad, "concat": self._concat, "gather": self._gather, "unpack_int4": self._int4}
        return moves[node.op](node, index, guards)

    def _through_views(self, node: Node, index: Index) -> tuple[Node, Index | Affine]:
        """The node under any views, with an index if it is computed here and an address if not."""
        while node in self.nodes:
            schema = ops.lookup(node.op)
            if schema.kind is not ops.Kind.VIEW:
                return node, index
            (source,) = node.inputs
            if schema.source_index:
                index = schema.source_index(index, source.shape, **node.attrs)
            elif source not in self.nodes:
                return source, flatten(index, node.shape)
            elif (found := self.pool.unreshape(index, node.shape, source.shape)) is not None:
                index = found
            else:
                shapes = f"{format_shape(source.shape)} to {format_shape(node.shape)}"
                raise NotAffineError(
                    f"their index maps do not agree across the reshape from {shapes}", source
                )
            node = source
        return node, flatten(index, node.shape)

    def _make(self, kind: type[Term], node: Node, operands: tuple[Term, ...], *fields: Any) -> Term:
        key = (kind, node, operands, fields)
        if key not in self.terms:
            if len(self.terms) == _MAX_TERMS:
                raise PlanError(f"one kernel would have over {_MAX_TERMS} steps")
            self.terms[key] = kind(node, operands, *fields)
        return self.terms[key]

    def _load(self, node: Node, address: Affine, guards: Guards) -> Term:
        if (splat := node.splat) is not None:
            return self._make(Splat, node, (), splat)
        return self._make(Load, node, (), address, tuple(g for g in guards if g.position.axes & address.axes))

    def _apply(self, node: Node, index: Index, guards: Guards) -> Term:
        self._request_tile(node, index)
        operands = tuple(
            self.term(x, index if x.shape == node.shape else broadcast_index(index, x.shape), guards)
            for x in node.inputs
        )
        return operands[0] if node.op == "copy" else self._make(Apply, node, operands)

    def _request_tile(self, node: Node, index: Index) -> None:
        tile = node.origin.tile
        if tile is None or len(tile) != len(index):
            return
        for size, at in zip(tile, index, strict=True):
            if len(at.terms) == 1:
                axis = at.terms[0][0]
                size = min(size, upper(self.pool.extents[axis]))
                if self.requested.setdefault(axis, size) != size:
                    raise PlanError("they were given different tile shapes")

    def _reduce(self, node: Node, index: Index, guards: Guards) -> Term:
        (source,) = node.inputs
        kept = [at for position, at in enumerate(index) if position not in node.attrs["axes"]]
        needed = frozenset().union(*(at.axes for at in kept))
        guards = tuple(guard for guard in guards if guard.position.axes & needed)
        busy = needed.union(*(guard.position.axes for guard in guards))
        reduced = self.pool.index(source.shape, node.attrs["axes"], busy)
        inner = tuple(reduced.get(position, at) for position, at in enumerate(index))
        over = frozenset().union(*(at.axes for at in reduced.values()))
        return self._make(Reduce, node, (self.term(source, inner, guards),), over)

    def _pad(self, node: Node, index: Index, guards: Guards) -> Term:
        fill = self._make(Splat, node, (), node.attrs["value"])
        starts = [low for low, _ in node.attrs["widths"]]
        return self._place(node, node.inputs[0], starts, index, guards, fill) or fill

    def _concat(self, node: Node, index: Index, guards: Guards) -> Term:
        axis = node.attrs["axis"]
        result: Term | None = None
        starts = [0] * len(index)
        for part in node.inputs:
            result = self._place(node, part, starts, index, guards, result) or result
            starts[axis] += part.shape[axis]
        return result or self._make(Splat, node, (), 0)

    def _place(
        self, node: Node, part: Node, starts: list[int], index: Index, guards: Guards, rest: Term | None
    ) -> Term | None:
        """`part` where it lies within `node`, and `rest` around it. None if the index never reaches it."""
        inner = tuple(at + -start for at, start in zip(index, starts, strict=True))
        new = []
        for at, extent, joined in zip(inner, part.shape, node.shape, strict=True):
            low, high = at.bounds(self.pool.extents)
            if upper(high) < 0 or lower(low - extent) >= 0:
                return None
            if extent != joined and (lower(low) < 0 or upper(high - extent) >= 0):
                new.append(Guard(at, extent))
        inside = self.term(part, inner, (*guards, *new))
        return self._make(Choose, node, (inside, rest), tuple(new)) if new and rest else inside

    def _gather(self, node: Node, index: Index, guards: Guards) -> Term:
        """The data is read in place, at an address that the index moves along one dense axis."""
        data, indices = node.inputs
        axis = node.attrs["axis"]
        end = axis + indices.type.rank
        base = data.inputs[0] if data.op == "reshape" and data in self.nodes else data
        if base in self.nodes:
            raise NotAffineError("a gather reads its data from global memory", base)
        address = flatten((*index[:axis], Affine(), *index[end:]), data.shape)
        position = self.term(indices, index[axis:end], guards)
        stride = dense_strides(data.shape)[axis]
        if isinstance(position, Splat):
            return self._load(base, address + whole(position.value) % data.shape[axis] * stride, guards)
        return self._make(Load, base, (position,), address, guards, stride, data.shape[axis])

    def _int4(self, node: Node, index: Index, guards: Guards) -> Term:
        """A load of the bytes, which moves along their rows by half a byte at a time."""
        (source,) = node.inputs
        row = self.term(source, (*index[:-1], Affine()), guards)
        if guards or not isinstance(row, Load) or not self._has_dense_rows(source):
            raise NotAffineError(
                "pairs of int4 are read from global memory, in whole rows", node if guards else source
            )
        address = row.address * 2 + index[-1]
        odd = [(self.pool.extents[axis] % 2, by) for axis, by in address.terms if by % 2 or by < 0]
        if odd != [(0, 1)] or address.constant % 2:
            raise NotAffineError("a row of int4 would start within a byte", node)
        return self._make(Load, row.node, row.operands, address, (), 2 * row.stride, row.wrap, True)

    def _has_dense_rows(self, node: Node) -> bool:
        """Whether the elements along its last axis follow one another in what it is loaded from."""
        while node in self.nodes and node.op == "as_stored":
            node = node.inputs[0]
        return node not in self.nodes or (
            node.op == "gather" and node.attrs["axis"] < node.inputs[0].type.rank - 1
        )
