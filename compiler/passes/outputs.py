"""Gives each output a node of its own for a kernel to write."""

import numpy as np

from ascforge.ir.dtypes import TensorType
from ascforge.ir.graph import Graph, Node, Origin, upstream


def separate_outputs(graph: Graph) -> Graph:
    """
    return 'a': %input, 'b': reshape(%1)    ->    %3 = copy(%input); return 'a': %3, 'b': %1

    Outputs are dense, so a last reshape is dropped: its operand has the same bytes.
    """
    nodes, outputs, names = list(graph.nodes), {}, dict(graph.names)
    taken: set[Node] = set()
    for name, node in graph.outputs.items():
        if node.op == "reshape" and node.inputs[0].inputs and not graph.is_output(node.inputs[0]):
            node = node.inputs[0]
        if not node.type.size and node.inputs:  # empty, whatever its run-time sizes
            empty = np.zeros(0, node.dtype.numpy)
            node = Node("const", (), TensorType(node.dtype, empty.shape), node.origin, {"value": empty})
            nodes.append(node)
        if node.type.size and (node in taken or not node.inputs):
            node = Node("copy", (node,), node.type, Origin("Identity", f"output {name!r}"))
            nodes.append(node)
        taken.add(node)
        outputs[name], names[node] = node, name
    live = {*upstream(outputs.values()), *graph.inputs.values()}
    return Graph(graph.name, (node for node in nodes if node in live), graph.inputs, outputs, names)
