"""The graph reference: the untiled graph, one NumPy call for each node."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TypeVar

from ascforge.ir import ops
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node

T = TypeVar("T")


def run_graph(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """`inputs` already have the graph's dtypes and shapes."""
    return {name: array.copy() for name, array in interpret(graph, inputs, evaluate_node).items()}


def interpret(graph: Graph, inputs: Mapping[str, T], rule: Callable[[Node, list[T]], T]) -> dict[str, T]:
    """Applies `rule` to each node in order, keeping a result only until its last use."""
    uses = Counter(operand for node in graph.nodes for operand in node.inputs)
    values = {node: inputs[name] for name, node in graph.inputs.items()}
    for node in graph.nodes:
        if node.op != "input":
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
