"""Parameters: graph inputs until any gradient has been taken, and constants from then on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ascforge.compiler.frontend.tracer.dtypes import as_array
from ascforge.compiler.frontend.tracer.fans import FanAxes, infer_fan_axes
from ascforge.compiler.frontend.tracer.initializers import PRELU_SLOPE, DefaultInitializer, Initializer
from ascforge.ir.builder import Builder
from ascforge.ir.constants import Constant, Deferred
from ascforge.ir.conversion import convert
from ascforge.ir.dtypes import Array, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node
from ascforge.ir.value import Value


@dataclass(frozen=True)
class Parameter:
    name: str
    init: Initializer | None
    fan_axes: FanAxes | None


class Parameters:
    """Those of one graph. Declarations that share a name are one parameter."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._inputs: dict[str, Value] = {}

    def declare(self, builder: Builder, node: Node) -> Value:
        """The input for a `param` node."""
        name = node.attrs["parameter"].name
        first = self.nodes.setdefault(name, node)
        if first is node:
            self._inputs[name] = builder.input(name, node.type)
        elif (first.type, first.attrs) != (node.type, node.attrs):
            raise AscforgeError(
                f"{name!r} is declared differently at {first.origin.where}; rename one of the two"
            )
        return self._inputs[name]

    def values(self, graph: Graph, weights: Mapping[str, Any], seed: int) -> dict[str, Constant]:
        """Each parameter from `weights`, or else from its initialiser."""
        values = {}
        for name, node in self.nodes.items():
            with Builder().at(node.origin):
                given = weights[name] if name in weights else _draw(graph, node.attrs["parameter"], seed)
                array = given if isinstance(given, Deferred) else np.array(as_array(given), order="C")
                if array.shape != node.shape:
                    raise AscforgeError(
                        f"{name!r} is {node.type} but its weight is {format_shape(array.shape)}; "
                        "change one of the two"
                    )
                values[name] = convert(name, array, node.dtype.numpy, [])
        return values


def _draw(graph: Graph, parameter: Parameter, seed: int) -> Array:
    node = graph.inputs[parameter.name]
    init = parameter.init or (PRELU_SLOPE if _is_slope(graph, node) else DefaultInitializer())
    axes = parameter.fan_axes or infer_fan_axes(graph, node)
    return init.initialize(parameter.name, node.shape, seed=seed, axes=axes)


def _is_slope(graph: Graph, node: Node) -> bool:
    return any(
        _is_slope(graph, user)
        if user.op in ("cast", "reshape")
        else user.op == "prelu" and user.inputs[1] is node
        for user in graph.users(node)
    )
