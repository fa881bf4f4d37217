"""The graph reference: the untiled graph, one NumPy call for each node."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TypeVar

from ascforge.ir import ops
from ascforge.ir.builder import Builder, expanded
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node, upstream

T = TypeVar("T")


def run_graph(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """`inputs` already have the graph's dtypes and shapes."""
    return {name: array.copy() for name, array in interpret(graph, inputs, evaluate_node).items()}


def interpret(graph: Graph, inputs: Mapping[str, T], rule: Callable[[Node, list[T]], T]) -> dict[str, T]:
    """Applies `rule` to each node in order, keeping a result only until its last use."""
    uses = Counter(operand for node in graph.nodes for operand in node.inputs)
    values = {node: inputs[name] for name, node in graph.inputs.items()}
    for node in graph.nodes:
        if not node.is_input:
            values[node] = rule(node, [values[operand] for operand in node.inputs])
        for operand in node.inputs:
            uses[operand] -= 1
            if not uses[operand] and not graph.is_output(operand):
                del values[operand]
    return {name: values[node] for name, node in graph.outputs.items()}


def evaluate_node(node: Node, operands: list[Array]) -> Array:
    if node.constant is not None:
        return node.constant
    try:
        return ops.lookup(node.op).evaluate(node.type, operands, node.attrs)
    except AscforgeError as error:
        raise AscforgeError(error.message, f"{node.origin.where}: {node.origin.op}") from None


def expansion(node: Node) -> Graph:
    """A composite's parts, from the inputs "0", "1" and so on to the output "result"."""
    builder = Builder()
    with builder.at(node.origin):
        operands = [
            builder.input(str(i), operand.type, stored=False) for i, operand in enumerate(node.inputs)
        ]
        return builder.finish({"result": expanded(node, operands)})


def subgraph(graph: Graph, outputs: Mapping[str, Node]) -> Graph:
    """Only what these nodes are computed from. It takes the same inputs."""
    needed = set(upstream(outputs.values()))
    nodes = [node for node in graph.nodes if node in needed or node.is_input]
    return Graph(graph.name, nodes, graph.inputs, outputs, graph.names)
