"""Reduces a graph to the primitives that get tiled."""

from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.graph import Graph, Node
from ascforge.ir.value import Value

MAX_CONCAT_PARTS = 8


def decompose(graph: Graph) -> Graph:
    """Expands every composition.

    %1 = relu(%0)   ->   %1 = const(0.0)
                         %2 = maximum(%0, %1)
    """
    while any(map(_is_compound, graph.nodes)):
        graph = rewrite(graph, _expand)
    return graph


def _is_compound(node: Node) -> bool:
    if node.op == "concat":
        return len(node.inputs) > MAX_CONCAT_PARTS
    return bool(node.inputs) and ops.lookup(node.op).expand is not None


def _expand(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
    if not _is_compound(node):
        return None
    if node.op == "concat":
        return _concat_tree(operands, node.attrs["axis"])
    expand = ops.lookup(node.op).expand
    assert expand is not None
    return expand(*operands, **node.attrs)


def _concat_tree(parts: list[Value], axis: int) -> Value:
    while len(parts) > 1:
        groups = (parts[i : i + MAX_CONCAT_PARTS] for i in range(0, len(parts), MAX_CONCAT_PARTS))
        parts = [first.op("concat", *rest, axis=axis) for first, *rest in groups]
    return parts[0]
