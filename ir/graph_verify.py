"""The graph IR's verifier."""

from ascforge.ir import ops
from ascforge.ir.errors import AscforgeError, VerifyError
from ascforge.ir.graph import Graph, Node


def verify_graph(graph: Graph) -> None:
    defined: set[Node] = set()
    for node in graph.nodes:
        problem = _problem(graph, node, defined)
        if problem:
            raise VerifyError(f"{node.origin.where}: {node.op}: {problem}")
        defined.add(node)
    for name, node in (*graph.inputs.items(), *graph.outputs.items()):
        if node not in defined:
            raise VerifyError(f"{name!r} is not a node of the graph")


def _problem(graph: Graph, node: Node, defined: set[Node]) -> str | None:
    if node in defined:
        return "it is listed twice"
    if not defined.issuperset(node.inputs):
        return "an operand is not defined before it"
    if node.is_input:
        return None if graph.inputs.get(node.attrs["name"]) is node else "it is not among the graph's inputs"
    if node.is_constant:
        matches = (node.data.dtype, node.data.shape) == (node.dtype.numpy, node.shape)
        return None if matches else f"its value is not a {node.type}"
    if node.op not in ops.REGISTRY:
        return "no schema has this name"
    try:
        inferred = ops.lookup(node.op).infer(*(operand.type for operand in node.inputs), **node.attrs)
    except AscforgeError as error:
        return str(error)
    return None if inferred == node.type else f"it is marked {node.type} but its operands give {inferred}"
