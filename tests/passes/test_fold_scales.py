import numpy as np
import pytest
from graph_tools import graph_of, normal, op_names
from product_cases import assert_close, conv

from ascforge.compiler.passes.fold_scales import fold_scales
from ascforge.ir.dtypes import DType
from ascforge.ir.graph_text import format_graph
from ascforge.runtime.reference import run_graph

X = normal(2, 4, 5, 5)


def convolved(x):
    return conv(x, x.builder.const(normal(6, 4, 3, 3), x.dtype))


def batch_norm(y, shape=(6, 1, 1)):
    mean, scale, shift = (y.builder.const(normal(*shape, seed=seed), y.dtype) for seed in range(3))
    return (y - mean) / 1.5 * scale + shift


def test_text(golden):
    graph = fold_scales(graph_of(lambda x: batch_norm(convolved(x)), x=X))
    golden("passes/fold_scales.txt", format_graph(graph) + "\n")


@pytest.mark.parametrize(
    "model",
    [
        lambda x: batch_norm(convolved(x)),
        lambda x: batch_norm(conv(x, x.builder.const(normal(6, 2, 3, 3)), groups=2)),
        lambda x: batch_norm(conv(x, x.builder.const(normal(4, 3, 2, 2)), op="conv_transpose", groups=2)),
        lambda x: batch_norm(x.op("matmul", x.builder.const(normal(5, 7))), (7,)),
    ],
)
def test_a_batch_norm_becomes_one_add(model):
    graph = graph_of(model, x=X)
    folded = fold_scales(graph)
    assert op_names(folded) == [op_names(graph)[0], "add"]
    assert_close(run_graph(folded, {"x": X})["y"], run_graph(graph, {"x": X})["y"])


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (lambda x: ((y := convolved(x)) * 2, y), DType.F32),
        (lambda x: (y := convolved(x)) * 2 + y.op("exp"), DType.F32),
        (lambda x: convolved(x) * x.builder.const(normal(3)), DType.F32),
        (lambda x: convolved(x) * x.builder.const(normal(2, 1, 6, 1, 1)), DType.F32),
        (lambda x: 2 / convolved(x), DType.F32),
        (lambda x: convolved(x) / 0, DType.F32),
        (lambda x: convolved(x) * np.inf, DType.F32),
        (lambda x: conv(x, x) * 2, DType.F32),
        (lambda x: convolved(x) * 60000, DType.F16),
        (lambda x: convolved(x) * 1e-6, DType.F16),
    ],
)
def test_leaves_what_would_change(model, dtype):
    graph = graph_of(model, x=X.astype(dtype.numpy))
    assert format_graph(fold_scales(graph)) == format_graph(graph)
