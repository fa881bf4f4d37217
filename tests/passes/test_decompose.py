import numpy as np
import pytest
from graph_tools import graph_of, normal, op_names
from product_cases import CASES, assert_close, conv

from ascforge.compiler.passes.decompose import MAX_CONCAT_PARTS, decompose
from ascforge.ir import ops
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Origin
from ascforge.ir.graph_text import format_graph
from ascforge.ir.graph_verify import verify_graph
from ascforge.runtime.reference import run_graph


def decomposed(model, **inputs):
    """The result is held against the original before it is returned."""
    graph = graph_of(model, **inputs)
    result = decompose(graph)
    verify_graph(result)
    actual, expected = run_graph(result, inputs)["y"], run_graph(graph, inputs)["y"]
    (assert_close if expected.dtype.kind not in "iu" else np.testing.assert_array_equal)(actual, expected)
    return result


def test_text(golden):
    def dense(x):
        return (x.op("matmul", x.builder.const(normal(8, 10))) + x.builder.const(normal(10))).op("relu")

    golden("passes/decompose.txt", format_graph(decomposed(dense, x=normal(4, 8))) + "\n")


def test_nested_compositions_keep_their_origin_and_name():
    builder, origin = Builder(), Origin("LayerNormalization", "model.onnx: node 'norm'")
    x = builder.input("x", TensorType(DType.F16, (4, 8)))
    with builder.at(origin):
        y = builder.label(x.op("layer_norm", axes=(1,), epsilon=1e-5), "normed")
    graph = decompose(builder.finish({"y": y}))
    assert all(ops.lookup(op).expand is None for op in op_names(graph))
    assert {node.origin for node in graph.nodes if node.inputs} == {origin}
    assert graph.names[graph.outputs["y"]] == "normed"


def test_a_long_concat_becomes_a_tree():
    graph = decomposed(lambda x: x.op("concat", *(x + i for i in range(70)), axis=1), x=normal(2, 3))
    assert max(len(node.inputs) for node in graph.nodes) == MAX_CONCAT_PARTS


@pytest.mark.parametrize("case", CASES)
def test_random_products(case):
    for seed in range(60):
        graph, inputs = case(seed)
        result = decompose(graph)
        verify_graph(result)
        assert not {"matmul", "conv", "conv_transpose"} & set(op_names(result))
        assert_close(run_graph(result, inputs)["y"], run_graph(graph, inputs)["y"])


@pytest.mark.parametrize(
    ("x", "w", "options", "primitive"),
    [
        ((1, 4, 9, 9), (8, 4, 3, 3), {}, "cube_conv"),
        ((1, 4, 9, 9), (8, 2, 3, 3), {"groups": 2}, "cube_conv"),
        ((1, 4, 5, 5, 5), (8, 4, 3, 3, 3), {}, "cube_conv"),
        ((1, 3, 64, 64), (8, 3, 16, 16), {"strides": 8}, "cube_conv"),
        ((1, 3, 64, 64), (8, 3, 16, 16), {"strides": 16}, "cube_matmul"),
        ((1, 4, 9, 9), (8, 4, 1, 1), {"pads": 3}, "cube_conv"),
        ((1, 4, 9, 9), (8, 4, 1, 1), {}, "cube_matmul"),
        ((5, 4, 3, 3), (8, 4, 3, 3), {}, "cube_matmul"),
        ((1, 2, 900), (8, 2, 400), {"strides": 160}, "cube_matmul"),
        ((1, 2, 900), (8, 2, 2), {"dilations": 512}, "cube_matmul"),
        ((1, 4, 9, 9), (4, 1, 3, 3), {"groups": 4}, "reduce_sum"),
        ((1, 4, 9, 9), (8, 1, 3, 3), {"groups": 4}, "reduce_sum"),
    ],
)
def test_convolutions_reach_the_primitive_that_suits(x, w, options, primitive):
    graph = decomposed(lambda x: conv(x, x.builder.const(normal(*w)), **options), x=normal(*x))
    assert [op for op in op_names(graph) if op in ("cube_conv", "cube_matmul", "reduce_sum")] == [primitive]


def test_groups_do_not_see_each_others_infinities():
    x = normal(1, 4, 6, 6)
    x[0, 0] = np.inf
    graph = decompose(graph_of(lambda x: conv(x, x.builder.const(normal(4, 2, 3, 3)), groups=2), x=x))
    assert np.isfinite(run_graph(graph, {"x": x})["y"][:, 2:]).all()


def test_zero_padding_joins_the_convolution():
    def model(x, fill):
        return conv(x.pad([(0, 0), (0, 0), (0, 1), (1, 0)], fill), x.builder.const(normal(16, 4, 3, 3)))

    assert "pad" not in op_names(decomposed(lambda x: model(x, 0), x=normal(1, 4, 6, 6)))
    assert "pad" in op_names(decomposed(lambda x: model(x, 1), x=normal(1, 4, 6, 6)))


def test_a_bias_is_absorbed_only_from_a_sole_per_column_add():
    def product(x):
        return x.op("matmul", x.builder.const(normal(8, 16)))

    x = normal(16, 8)
    assert "add" not in op_names(decomposed(lambda x: x.builder.const(normal(16)) + product(x), x=x))
    assert "add" in op_names(decomposed(lambda x: product(x) + x.builder.const(normal(16, 1)), x=x))
    assert "add" in op_names(decomposed(lambda x: ((y := product(x)) + 1) * y, x=x))


@pytest.mark.parametrize(("dtype", "result"), [(np.int8, None), (np.uint8, DType.I32), (np.int64, None)])
def test_integer_matmul_is_exact(dtype, result):
    a, b = ((normal(*shape) * 100).astype(np.int64).astype(dtype) for shape in ((2, 5, 40), (40, 3)))
    used = op_names(decomposed(lambda a, b: a.op("matmul", b, dtype=result), a=a, b=b))
    assert [op for op in used if op.startswith("cube")] == ["cube_matmul_i8"] * (a.itemsize == 1)


def test_an_empty_sum_is_zero():
    assert op_names(decomposed(lambda a, b: a.op("matmul", b), a=normal(3, 0), b=normal(0, 4))) == []


def test_the_cube_refuses_ragged_columns():
    with pytest.raises(AscforgeError, match=r"10 columns in 1 group.* not multiples of 16; pad the weights"):
        graph_of(lambda a, b: a.op("cube_matmul", b, dtype=DType.F32), a=normal(4, 8), b=normal(8, 10))
