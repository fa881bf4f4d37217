"""Puts the nodes of an ONNX graph in an order in which they can run."""

from collections.abc import Container, Iterable, Sequence

import networkx as nx
import onnx

from ascforge.compiler.frontend.onnx.masked_writes import without_positions
from ascforge.ir.errors import AscforgeError
from ascforge.ir.limits import check_node_count

_NAMES_SHOWN = 8


def node_name(node: onnx.NodeProto) -> str:
    """A node without a name goes by its first result."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def reads(node: onnx.NodeProto) -> list[str]:
    """The values that a node needs, with those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for attribute in node.attribute:
        if attribute.HasField("g"):
            names += outer_reads(attribute.g)
    return names


def outer_reads(graph: onnx.GraphProto) -> list[str]:
    own = {name for node in graph.node for name in node.output}
    own.update(value.name for value in graph.input)
    own.update(tensor.name for tensor in graph.initializer)
    used = [name for node in graph.node for name in reads(node)] + [value.name for value in graph.output]
    return [name for name in used if name not in own]


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], given: Container[str], results: Iterable[str]
) -> list[onnx.NodeProto]:
    """The nodes that `results` depend on, producers first and otherwise in the file's order."""
    check_node_count(len(nodes))
    nodes = without_positions(nodes)
    producers = _producers(nodes, given)
    end = len(nodes)
    dag: nx.DiGraph[int] = nx.DiGraph()
    dag.add_node(end)
    pending = [end]
    while pending:
        user = pending.pop()
        for name in results if user == end else reads(nodes[user]):
            if name in producers:
                if producers[name] not in dag:
                    pending.append(producers[name])
                dag.add_edge(producers[name], user)
            elif name not in given:
                reader = "an output is" if user == end else f"node {node_name(nodes[user])!r} reads"
                raise AscforgeError(f"{reader} {name!r}, which nothing produces; export the model again")
    try:
        return [nodes[index] for index in nx.lexicographical_topological_sort(dag) if index != end]
    except nx.NetworkXUnfeasible:
        raise _cycle(nodes, dag) from None


def needed_in_subgraph(graph: onnx.GraphProto, results: Iterable[str]) -> list[onnx.NodeProto]:
    given = {*outer_reads(graph), *(value.name for value in (*graph.initializer, *graph.input))}
    return needed_nodes(graph.node, given, results)


def _producers(nodes: Sequence[onnx.NodeProto], given: Container[str]) -> dict[str, int]:
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise AscforgeError(
                    f"node {node_name(node)!r} defines {name!r} a second time; give each value its own name"
                )
            producers[name] = index
    return producers


def _cycle(nodes: Sequence[onnx.NodeProto], dag: "nx.DiGraph[int]") -> AscforgeError:
    loop = sorted(edge[0] for edge in nx.find_cycle(dag))
    names = ", ".join(repr(node_name(nodes[index])) for index in loop[:_NAMES_SHOWN])
    more = f" and {len(loop) - _NAMES_SHOWN} more" if len(loop) > _NAMES_SHOWN else ""
    return AscforgeError(
        f"the graph has a cycle through nodes {names}{more}; pass state in as an input and out as an output"
    )
