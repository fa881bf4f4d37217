"""Turns the nodes behind some tensors into a graph, or into their values.

While tracing, a node may also be one of these, none of which reaches a graph:
`data` (an array), `param` (a parameter), `unwritten` (a declared tensor), `block` (a loop's read) and
`dropped` (what a nest leaves in a variable that nothing has read so far).
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ascforge.compiler.frontend.tracer.parameters import Parameters
from ascforge.compiler.passes.bind import bind_inputs
from ascforge.compiler.passes.branches import guard_reads
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import Array
from ascforge.ir.graph import Graph, Node, upstream
from ascforge.ir.value import Value

Leaf = Callable[[Builder, Node], Value]
Runner = Callable[[Graph, Mapping[str, Array]], Mapping[str, Array]]

_runner: Runner | None = None


def same_computation(first: Node, second: Node) -> bool:
    stack, seen = [(first, second)], set()
    while stack:
        a, b = pair = stack.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if (a.op, a.type, len(a.inputs)) != (b.op, b.type, len(b.inputs)) or _attrs(a) != _attrs(b):
            return False
        stack.extend(zip(a.inputs, b.inputs, strict=True))
    return True


def _attrs(node: Node) -> dict[str, object]:
    return {"value": np.asarray(node.data).tobytes()} if node.op in ("const", "data") else dict(node.attrs)


def extract(name: str, inputs: Iterable[Node], outputs: Mapping[str, Node], leaf: Leaf) -> Graph:
    """`leaf` says what a `data`, `param` or `unwritten` node becomes."""
    builder = Builder(name)
    new: dict[Node, Value] = {}
    for node in upstream([*inputs, *outputs.values()]):
        operands = [new[operand] for operand in node.inputs]
        with builder.at(node.origin):
            if node.op in ("data", "param", "unwritten"):
                new[node] = leaf(builder, node)
            elif node.op == "copy":  # it only marked the argument of a gradient
                new[node] = operands[0]
            else:
                new[node] = builder.replay(node, operands)
    return builder.finish({label: new[node] for label, node in outputs.items()})


def set_runner(runner: Runner) -> None:
    """For the driver, which alone may join the compiler to a runtime."""
    global _runner
    _runner = runner


def evaluate(node: Node) -> Array:
    """Computes a tensor that was made outside any function, by compiling the ops behind it."""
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
