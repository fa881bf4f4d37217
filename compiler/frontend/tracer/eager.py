"""Computes a tensor that was made outside any function, by compiling the ops behind it."""

from collections.abc import Callable, Mapping

import numpy as np

from ascforge.compiler.frontend.tracer.nodes import extract
from ascforge.compiler.frontend.tracer.parameters import Parameters
from ascforge.compiler.passes.bind import bind_inputs
from ascforge.compiler.passes.branches import guard_reads
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import Array
from ascforge.ir.graph import Graph, Node
from ascforge.ir.value import Value

Runner = Callable[[Graph, Mapping[str, Array]], Mapping[str, Array]]

_runner: Runner | None = None


def set_runner(runner: Runner) -> None:
    """For the root package, which alone may join the compiler to a runtime."""
    global _runner
    _runner = runner


def evaluate(node: Node) -> Array:
    if node.op in ("data", "const"):
        return np.array(node.data, order="C")
    arrays: dict[str, Array] = {}
    parameters = Parameters()

    def leaf(builder: Builder, source: Node) -> Value:
        if source.op == "param":
            return parameters.declare(builder, source)
        name = f"value {len(arrays)}"
        arrays[name] = np.asarray(source.data)
        return builder.input(name, source.type)

    graph = extract("eager", (), {"output": node}, leaf)
    graph = bind_inputs(guard_reads(graph), parameters.values(graph, {}, 0))
    known = graph.outputs["output"].constant
    assert _runner is not None
    return _runner(graph, arrays)["output"] if known is None else known.copy()
