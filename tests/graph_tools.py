"""Small graphs from functions over `Value`s."""

import numpy as np

from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.graph import Origin


def graph_of(function, **inputs):
    """Each input is an array or a TensorType. The outputs are `y`, or `y0`, `y1`... for a tuple."""
    builder = Builder()
    types = {
        name: x if isinstance(x, TensorType) else TensorType(DType.of(x.dtype), x.shape)
        for name, x in inputs.items()
    }
    values = [builder.input(name, type) for name, type in types.items()]
    with builder.at(Origin("block", "model.py:3")):
        result = function(*values)
    if isinstance(result, tuple):
        return builder.finish({f"y{i}": value for i, value in enumerate(result)})
    return builder.finish({"y": result})


def normal(*shape, dtype=DType.F32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype.numpy)


def op_names(graph):
    return [node.op for node in graph.nodes if node.op not in ("input", "const")]
