"""Finds the slices that are written into state, so that the rest of it need not be copied."""

import math
from collections.abc import Iterator, Mapping

from ascforge.ir import ops
from ascforge.ir.builder import Builder, expanded, rewrite
from ascforge.ir.dtypes import DType, Shape, dense_strides
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops.scatter import scatter
from ascforge.ir.sizes import gcd
from ascforge.ir.value import Value

_Part = tuple[Node, Shape]
"""A part of a concat, with the position of its first element."""


def scatter_slice_writes(graph: Graph, state: Mapping[str, str]) -> Graph:
    """
    %3 = concat(%cache[:5], %new, %cache[7:])    ->    %3 = scatter(%cache, [5, 6], %new)

    Front ends spell a write at a known position as a concat, which fuses with its neighbours. That is the
    better form anywhere but in state. `state` names, for an output, its input.

    A `scatter_elements` into state likewise becomes a store for each update, whatever else would be quicker.
    """
    bases: dict[Node, Node] = {}
    for output, name in state.items():
        node, found = graph.outputs[output], {}
        while base := _base(node):
            if node.op in ("concat", "scatter_elements"):
                found[node] = base
            node = base
        bases |= found if node is graph.inputs[name] else {}
    new: dict[Node, Value] = {}

    def rule(builder: Builder, node: Node, operands: list[Value]) -> Value:
        if node not in bases:
            return new.setdefault(node, builder.replay(node, operands))
        if node.op != "concat":
            return new.setdefault(node, expanded(node, operands))
        value = new[bases[node]]
        for part, corner in _parts(node):
            if _kept_from(part, corner) is not bases[node]:
                value = _write(value, new[part], corner)
        return new.setdefault(node, value)

    return rewrite(graph, rule) if bases else graph


def _parts(node: Node, corner: Shape = ()) -> Iterator[_Part]:
    corner = corner or (0,) * node.type.rank
    if node.op != "concat":
        yield node, corner
        return
    axis, at = node.attrs["axis"], list(corner)
    for part in node.inputs:
        # A concat that keeps nothing is one new slice, however it was put together.
        inner = list(_parts(part, tuple(at)))
        yield from inner if any(_kept_from(*x) for x in inner) else [(part, tuple(at))]
        at[axis] += part.shape[axis]


def _kept_from(part: Node, corner: Shape) -> Node | None:
    """The tensor in which this part has the same place."""
    unmoved = part.op == "slice" and part.attrs["starts"] == corner and set(part.attrs["steps"]) == {1}
    return part.inputs[0] if unmoved else None


def _base(node: Node) -> Node | None:
    """The value that it keeps all or some of, in place."""
    if node.op in ("reshape", "scatter_elements") or ops.overwrites(node):
        return node.inputs[0]
    sources = (_kept_from(*part) for part in _parts(node)) if node.op == "concat" else ()
    return next((source for source in sources if source and source.type == node.type), None)


def _write(data: Value, box: Value, corner: Shape) -> Value:
    """With one index for each of the longest rows that both the box and the tensor divide into."""
    cut = [axis for axis in range(data.rank) if box.shape[axis] != data.shape[axis]]
    first, last = cut[0], cut[-1]
    run = gcd(corner[last], box.shape[last], data.shape[last])
    starts, counts, extents = ((*x[first:last], x[last] // run) for x in (corner, box.shape, data.shape))
    places = data.builder.const(0, DType.I32)
    for start, count, stride in zip(starts, counts, dense_strides(extents), strict=True):
        places = places.reshape((*places.shape, 1)) + (data.builder.iota(count, DType.I32) + start) * stride
    before, row = data.shape[:first], run * math.prod(data.shape[last + 1 :])
    rows, updates = data.reshape((*before, math.prod(extents), row)), box.reshape((*before, *counts, row))
    return scatter(rows, places, updates, first, unique=True).reshape(data.shape)
