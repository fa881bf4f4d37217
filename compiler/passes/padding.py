"""Gives a fixed shape to the values whose length depends on the data.

Each is padded to its bound. The padding may hold anything, so an op that would carry it into the true
elements, or use it as an index, has it replaced first.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import astuple
from functools import reduce
from itertools import accumulate
from typing import Any

from ascforge.ir import ops
from ascforge.ir.affine import reshape_groups
from ascforge.ir.builder import Builder, expanded, rewrite
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops.loops import nest_of
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.ops.reductions import identity
from ascforge.ir.ops.scatter import places
from ascforge.ir.sizes import Atom, Dim, Size, dim, dims_of, larger, map_sizes, upper
from ascforge.ir.value import Value

_COMPOUNDS = {"//": "floor_div", "min": "minimum", "max": "maximum"}


def pad_to_bounds(graph: Graph, lengths: Collection[str]) -> Graph:
    """
    %2: f32[n] = gather(%0, %1: i64[n])          %3: i64[8] = select(iota < %count, %1, 0)
    return 'y': %2                         ->    %4: f32[8] = gather(%0, %3)
                                                 return 'y': select(iota < %count, %4, 0), 'y.length': %count

    For each dim in `lengths`, the graph has an output of that name with its value.
    """
    padder = _Padder(Builder(graph.name), lengths)

    def hides_lengths(node: Node) -> bool:
        composite = ops.schema_of(node).kind is ops.Kind.COMPOSITE
        return composite and node.op != "gather_elements" and padder.touches(node)

    while any(map(hides_lengths, graph.nodes)):
        graph = rewrite(
            graph, lambda _, node, operands: expanded(node, operands) if hides_lengths(node) else None
        )
    builder, new = padder.builder, dict[Node, Value]()
    counted = {graph.outputs[name]: name for name in lengths}
    for node in graph.nodes:
        with builder.at(node.origin):
            new[node] = padder.replay(node, [new[operand] for operand in node.inputs])
        if node in counted:
            padder.counts[counted[node]] = new[node]
        if node in graph.names and not (graph.is_output(node) and padder.varies(node.shape)):
            builder.label(new[node], graph.names[node])

    outputs: dict[str, Value] = {}
    axes: dict[int, list[tuple[str, int]]] = {}
    for name, node in ((name, node) for name, node in graph.outputs.items() if name not in lengths):
        with builder.at(node.origin):
            outputs[name] = builder.label(
                padder.masked(new[node], node.shape, range(node.type.rank), 0), name
            )
        for axis in filter(lambda axis: padder.varies(node.shape[axis]), range(node.type.rank)):
            axes.setdefault(node.shape[axis], []).append((name, axis))
    for length, own in axes.items():
        name = f"{own[0][0]}.length"
        while name in outputs or name in graph.inputs:
            name += "_"
        with builder.at(graph.outputs[own[0][0]].origin):
            outputs[name] = padder.value(length).cast(DType.I64).op("length_of", of=tuple(own))
    return builder.finish(outputs)


class _Padder:
    def __init__(self, builder: Builder, lengths: Collection[str]) -> None:
        self.builder, self.lengths = builder, set(lengths)
        self.counts: dict[str, Value] = {}
        self.rules: dict[str, Callable[..., Value]] = {
            "size": lambda node, like: self.value(node.attrs["value"]).cast(node.dtype),
            "reshape": self._reshape,
            "slice": self._slice,
            "pad": self._pad,
            "concat": self._concat,
            "matmul": self._matmul,
            "argsort": self._argsort,
            "loop": self._loop,
        }

    def varies(self, sizes: object) -> bool:
        return not self.lengths.isdisjoint(dims_of(sizes))

    def touches(self, node: Node) -> bool:
        return bool(node.inputs) and self.varies([node.attrs, *(x.shape for x in (node, *node.inputs))])

    def value(self, size: int) -> Value:
        """As an i32 scalar."""
        if not isinstance(size, Size) or not self.varies(size):
            return self.builder.const(size, DType.I32)

        def atom_value(atom: Atom) -> Value:
            if isinstance(atom, Dim):
                return self.counts.get(atom.name) or self.builder.size(dim(*astuple(atom)), DType.I32)
            return self.value(atom.left).op(_COMPOUNDS[atom.op], self.value(atom.right))

        first, *rest = (
            reduce(
                Value.__mul__, [*map(atom_value, atoms), *([self.value(by)] if by != 1 or not atoms else [])]
            )
            for atoms, by in size.ordered()
        )
        return sum(rest, first)

    def room(self, extent: Any) -> Any:
        return upper(extent) if self.varies(extent) else extent

    def masked(self, x: Value, shape: Shape, axes: Iterable[int], fill: float) -> Value:
        """With `fill` as the padding along these axes. `shape` is the true one."""
        for axis in axes:
            if self.varies(shape[axis]):
                inside = self.builder.iota(x.shape[axis], DType.I32) < self.value(shape[axis])
                x = inside.reshape((-1, *(1,) * (x.rank - axis - 1))).select(x, fill)
        return x

    def replay(self, node: Node, operands: list[Value]) -> Value:
        if not self.touches(node):
            return self.builder.replay(node, operands)
        schema = ops.lookup(node.op)
        if node.op in self.rules:
            return self.rules[node.op](node, *operands)
        if schema.indices:
            return self._indexed(node, *operands)
        if schema.kind is ops.Kind.REDUCE:
            fill = identity(schema.call or "", node.dtype)
            operands = [self.masked(operands[0], node.inputs[0].shape, node.attrs["axes"], fill)]
        elif schema.kind is ops.Kind.CUBE:
            self._require(not self.varies([node.inputs[0].shape[1:], node.inputs[1].shape]), "as its batch")
        return self._plain(node, *operands)

    def _plain(self, node: Node, *operands: Value, **changed: Any) -> Value:
        attrs = map_sizes(dict(node.attrs), self.room) | changed
        return self.builder.op(node.op, *operands, **attrs)

    def _require(self, holds: bool, where: str) -> None:
        if not holds:
            raise AscforgeError(
                f"it takes a length that depends on the data only {where}; "
                "cut the model before it, or select after it"
            )

    def _reshape(self, node: Node, x: Value) -> Value:
        self._require(not self._mixes(node), "as the outermost of the axes that it merges or splits")
        return self._plain(node, x)

    def _loop(self, node: Node, *operands: Value) -> Value:
        """Nothing in its body is masked, and it makes every trip that the bound allows."""
        nest = nest_of(node.attrs)
        walks = self.varies([nest.count, nest.reads, nest.writes, nest.lookups, nest.extents])
        self._require(not walks and not any(map(self._mixes, nest.body.nodes)), "as its batch")
        return self._plain(node, *operands)

    def _mixes(self, node: Node) -> bool:
        """Whether the op, run as it is at the bound, could give other true elements."""
        if not self.touches(node):
            return False
        schema, shape = ops.lookup(node.op), node.inputs[0].shape
        if schema.kind is ops.Kind.COMPOSITE:
            builder = Builder()
            operands = [builder.input(str(n), x.type, stored=False) for n, x in enumerate(node.inputs)]
            return any(map(self._mixes, builder.finish({"": expanded(node, operands)}).nodes))
        if schema.kind is ops.Kind.REDUCE:
            return self.varies([shape[axis] for axis in node.attrs["axes"]])
        match node.op:
            case "reshape":
                sides = (zip((shape, node.shape), x, strict=True) for x in reshape_groups(shape, node.shape))
                return self.varies([own[axis] for side in sides for own, axes in side for axis in axes[1:]])
            case "slice":
                return self.varies(node.attrs["starts"])
            case "concat":
                return self.varies(node.shape[node.attrs["axis"]])
            case "matmul":
                return self.varies(shape[-1])
            case "transpose" | "broadcast":
                return False
            case "size":
                return self.varies(node.attrs["value"])
        return schema.kind is not ops.Kind.ELEMENTWISE

    def _pick(self, x: Value, axis: int, at: Value) -> Value:
        return x.op("gather", at.op("clip", 0, x.shape[axis] - 1), axis=axis)

    def _slice(self, node: Node, x: Value) -> Value:
        for axis, (start, step) in enumerate(zip(node.attrs["starts"], node.attrs["steps"], strict=True)):
            count = self.room(node.shape[axis])
            if self.varies(start):
                x = self._pick(x, axis, self.builder.iota(count, DType.I32) * step + self.value(start))
            else:
                x = x.slice(axis, start, count, step)
        return x

    def _pad(self, node: Node, x: Value) -> Value:
        widths, fill = node.attrs["widths"], node.attrs["value"]
        self._require(not self.varies([low for low, _ in widths]), "with a fixed padding before it")
        x = self.masked(x, node.inputs[0].shape, [axis for axis, pair in enumerate(widths) if pair[1]], fill)
        for axis, (low, _) in enumerate(widths):
            room = self.room(node.shape[axis])
            x = pad_axis(x, axis, low, larger(room - low - x.shape[axis], 0), fill).slice(axis, 0, room)
        return x

    def _concat(self, node: Node, *parts: Value) -> Value:
        """The true elements move up, over the padding of the parts before them."""
        axis, joined = node.attrs["axis"], self._plain(node, *parts)
        lengths, room = [x.shape[axis] for x in node.inputs[:-1]], self.room(node.shape[axis])
        if not self.varies(lengths):
            return joined
        at = places = self.builder.iota(room, DType.I32)
        for end, length, part in zip(accumulate(lengths), lengths, parts, strict=False):
            at = (places < self.value(end)).select(at, at + self.value(part.shape[axis] - length))
        return self._pick(joined, axis, at)

    def _matmul(self, node: Node, a: Value, b: Value) -> Value:
        left, right = (x.shape for x in node.inputs)
        return self._plain(
            node, self.masked(a, left, [a.rank - 1], 0), self.masked(b, right, [b.rank - 2], 0)
        )

    def _argsort(self, node: Node, x: Value) -> Value:
        low, high = x.dtype.extremes
        last = low if node.attrs["descending"] else math.nan if x.dtype.is_float else high
        return self._plain(node, self.masked(x, node.inputs[0].shape, node.attrs["axes"], last))

    def _indexed(self, node: Node, data: Value, indices: Value, *updates: Value) -> Value:
        extent, shape = node.inputs[0].shape[node.attrs["axis"]], node.inputs[1].shape
        drops, every = bool(node.attrs.get("drops")), range(indices.rank)
        if self.varies(extent) and not drops:
            indices = (indices < 0).select(indices + self.value(extent).cast(indices.dtype), indices)
        if not updates or not self.varies(shape):
            return self._plain(node, data, self.masked(indices, shape, every, 0), *updates)
        at = places(indices, self.room(extent), drops=drops)
        return self._plain(node, data, self.masked(at, shape, every, -1), *updates, drops=True)
