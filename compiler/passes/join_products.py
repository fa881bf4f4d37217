"""Joins the products that share their left operand, so that they share a launch and its loads."""

from collections.abc import Hashable, Iterator

import networkx as nx
import numpy as np

from ascforge.compiler.passes.quantised import find_quantised
from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops.cube import PACKED_RANK
from ascforge.ir.value import Value

_ONE_TILE = 256
"""Columns that one tile spans, so that the work on each part can still join the kernel."""
_STRIPS = (64, 32, 16)
"""The columns that each of two products has in turn, where their results meet element by element."""


def join_products(graph: Graph) -> Graph:
    """
    %1 = cube_matmul(%0, wq)          %1 = cube_matmul(%0, concat(wq, wk, wv))
    %2 = cube_matmul(%0, wk)    ->    %2, %3, %4 = slice(%1), slice(%1), slice(%1)
    %3 = cube_matmul(%0, wv)

    Only constant weights are joined, which costs nothing at run time. A gate and its partner are interleaved,
    so that each tile holds the same columns of both.
    """
    siblings: dict[Hashable, list[Node]] = {}
    for node in graph.nodes:
        if ops.schema_of(node).kind is ops.Kind.CUBE and _is_joinable(graph, node):
            axis, shape = _column_axis(node), node.inputs[1].shape
            key = (node.op, node.inputs[0], repr(node.attrs), shape[:axis], shape[axis + 1 :])
            quantised = find_quantised(node.inputs[1].data)
            siblings.setdefault((key, quantised and quantised.form), []).append(node)
    strips = {group[0]: _strip(graph, group) for group in siblings.values() if len(group) > 1}
    groups = {x[0]: x for x in siblings.values() if len(x) > 1 and (strips[x[0]] or _gains(graph, x))}
    parts: dict[Node, Value] = {}

    def join(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if group := groups.get(node):
            with builder.at(node.origin.absorbing(after=[other.origin for other in group[1:]])):
                constants = _joined_constants(builder, graph, group, strips[node])
                joined = operands[0].op(node.op, *constants, **node.attrs)
            by_strips = joined
            if strips[node]:
                by_strips = joined.reshape((*node.shape[:-1], node.shape[-1] // strips[node], -1))
            start = 0
            for member in group:
                with builder.at(member.origin):
                    width = strips[node] or member.shape[-1]
                    parts[member] = by_strips.slice(by_strips.rank - 1, start, width).reshape(member.shape)
                start += width
        return parts.get(node)

    return rewrite(graph, join) if groups else graph


def _is_joinable(graph: Graph, node: Node) -> bool:
    """A weight that something else reads would be stored twice."""
    weights = node.inputs[1]
    shared = len(graph.users(weights)) > 1 or node.attrs.get("groups", 1) > 1
    return all(x.is_constant for x in node.inputs[1:]) and not shared and weights.splat is None


def _column_axis(node: Node) -> int:
    """Of the weights."""
    rank = node.inputs[1].type.rank
    if node.op == "cube_conv" and rank != PACKED_RANK:
        return 0
    return rank - 1 if node.op == "cube_matmul" else rank - 2


def _strip(graph: Graph, group: list[Node]) -> int:
    """The width to interleave two wide matmuls in, or 0 if their results do not meet."""
    first, second, *others = group
    if others or first.op == "cube_conv" or first.shape != second.shape or 2 * first.shape[-1] <= _ONE_TILE:
        return 0
    if _elementwise_after(graph, first).isdisjoint(_elementwise_after(graph, second)):
        return 0
    return next((width for width in _STRIPS if first.shape[-1] % width == 0), 0)


def _elementwise_after(graph: Graph, product: Node) -> set[Node]:
    def keeps_places(_: Node, user: Node) -> bool:
        in_order = user.op == "reshape" or ops.lookup(user.op).kind is ops.Kind.ELEMENTWISE
        return in_order and user.shape[-1:] == product.shape[-1:]

    return nx.descendants(nx.subgraph_view(graph.dag, filter_edge=keeps_places), product)


def _gains(graph: Graph, group: list[Node]) -> bool:
    """Two wide products that each have work to fuse are better off apart."""
    if sum(node.shape[-1] for node in group) <= _ONE_TILE or (len(group) > 2 and group[0].op != "cube_conv"):
        return True
    return all(ops.lookup(reader.op).on_cube for node in group for reader in _readers(graph, node))


def _readers(graph: Graph, node: Node) -> Iterator[Node]:
    for user in graph.users(node):
        yield from _readers(graph, user) if ops.is_view(user) else [user]


def _joined(parts: list[Value], axis: int, strip: int) -> Value:
    if not strip:
        return parts[0].op("concat", *parts[1:], axis=axis)
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    strips = [part.reshape((*before, -1, strip, *after)) for part in parts]
    return _joined(strips, axis + 1, 0).reshape((*before, -1, *after))


def _joined_constants(builder: Builder, graph: Graph, group: list[Node], strip: int) -> list[Value]:
    """The weights, and the bias if any of them has one."""
    weights = [builder.const(node.inputs[1].data) for node in group]
    joined = [_joined(weights, _column_axis(group[0]), strip)]
    if given := [node.inputs[2] for node in group if len(node.inputs) > 2]:
        zeros = given[0].dtype.numpy
        biases = [
            builder.const(x.inputs[2].data if x.inputs[2:] else np.zeros(x.shape[-1], zeros)) for x in group
        ]
        joined.append(_joined(biases, 0, strip))
    for value, operands in zip(joined, ([node.inputs[1] for node in group], given), strict=False):
        if names := [graph.names[node] for node in operands if node in graph.names]:
            builder.label(value, " + ".join(names))
    return joined
