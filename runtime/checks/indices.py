"""Holds run-time indices against their axes. A kernel does not: it reads anything, or skips a store."""

from collections.abc import Mapping

from ascforge.ir import ops
from ascforge.ir.builder import expanded, rewrite
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops.loops import is_loop, run_of, tables_of, with_tables
from ascforge.ir.ops.moves import check_indices
from ascforge.runtime.reference import run_graph, subgraph


def check_gathers(graph: Graph, inputs: Mapping[str, Array]) -> None:
    """Evaluates only what the indices are computed from, which is seldom more than an input."""
    while any(map(_hides_gathers, graph.nodes)):
        graph = rewrite(
            graph, lambda _, node, operands: expanded(node, operands) if _hides_gathers(node) else None
        )
    for loop in {run_of(node): node for node in graph.nodes if tables_of(node)}.values():
        try:
            tables = tables_of(loop)
            with_tables(loop, dict(zip(tables, _evaluate(graph, tables, inputs), strict=True))).check()
        except AscforgeError as error:
            raise AscforgeError(error.message, f"{loop.origin.where}: {loop.origin.op}") from None
    gathers = [node for node in graph.nodes if (at := ops.indices_of(node)) and not at.is_constant]
    gathers = [node for node in gathers if not node.attrs.get("drops")]
    for gather, indices in zip(
        gathers, _evaluate(graph, [x.inputs[1] for x in gathers], inputs), strict=True
    ):
        try:
            check_indices(indices, gather.inputs[0].shape[gather.attrs["axis"]])
        except AscforgeError as error:
            message = _in_users_terms(graph, gather, inputs) or error.message
            raise AscforgeError(message, f"{gather.origin.where}: {gather.origin.op}") from None


def _hides_gathers(node: Node) -> bool:
    if is_loop(node):
        return any(ops.indices_of(x) or _hides_gathers(x) for x in node.attrs["nest"].body.nodes)
    return ops.schema_of(node).gathers


def _in_users_terms(graph: Graph, gather: Node, inputs: Mapping[str, Array]) -> str | None:
    """For an op that turns coordinates into flat positions, which would mean nothing to the user."""
    data, indices = (_as_given(operand, gather) for operand in gather.inputs[:2])
    if indices is gather.inputs[1]:
        return None
    (values,) = _evaluate(graph, [indices], inputs)
    return (
        f"an index into {data.type} is out of range, as they run from {values.min()} to {values.max()}; "
        "keep each within its axis"
    )


def _as_given(node: Node, gather: Node) -> Node:
    """The operand as it was before the user's op that `gather` is a part of."""
    while node.origin == gather.origin and (unknown := [x for x in node.inputs if not x.is_constant]):
        node = unknown[0]
    return node


def _evaluate(graph: Graph, results: list[Node], inputs: Mapping[str, Array]) -> list[Array]:
    outputs = {str(number): node for number, node in enumerate(results)}
    return list(run_graph(subgraph(graph, outputs), inputs).values())
