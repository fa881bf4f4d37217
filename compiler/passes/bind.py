"""Turns graph inputs into constants."""

from collections.abc import Mapping

from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.constants import Constant
from ascforge.ir.dtypes import format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node
from ascforge.ir.value import Value


def bind_inputs(graph: Graph, values: Mapping[str, Constant]) -> Graph:
    """Gives the named inputs their values, and folds what then becomes known.

    %0 = input(name='w')      ->      %0 = const(-2.0)
    %1 = neg(%0)
    """
    for name, array in values.items():
        _check(graph, name, array)

    def bind(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node.is_input and node.attrs["name"] in values:
            return builder.const(values[node.attrs["name"]])
        return None

    return rewrite(graph, bind) if values else graph


def _check(graph: Graph, name: str, array: Constant) -> None:
    if name not in graph.inputs:
        known = ", ".join(map(repr, graph.inputs))
        raise AscforgeError(f"there is no input or parameter {name!r}; use one of {known}", graph.name)
    node = graph.inputs[name]
    if (array.dtype, array.shape) != (node.dtype.numpy, node.shape):
        raise AscforgeError(
            f"{name!r} is {node.type} but its value is {array.dtype.name}{format_shape(array.shape)}; "
            "give a value of that dtype and shape",
            node.origin.where,
        )
