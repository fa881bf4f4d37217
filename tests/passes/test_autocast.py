import numpy as np
import pytest
from graph_tools import graph_of, normal, op_names
from random_graphs import random_graph

from ascforge.compiler.passes.autocast import apply_amp, autocast
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph_text import format_graph
from ascforge.runtime.reference import run_graph

F16, BF16, F32 = DType.F16, DType.BF16, DType.F32


def working_dtypes(function, **inputs):
    graph = autocast(graph_of(function, **inputs), F16)
    return {node.op: node.dtype for node in graph.nodes if node.inputs and node.op != "cast"}


def block(x, w, slope):
    return x.op("matmul", w).op("prelu", slope).op("softmax", axes=(1,)).op("ceil")


def test_golden():
    graph = graph_of(block, x=normal(2, 3), w=normal(3, 4), slope=normal(4))
    assert format_graph(autocast(graph, F16)).splitlines()[3:] == [
        "%3: f16[2,3] = cast(%0, dtype=f16)",
        "%4: f16[3,4] = cast(%1, dtype=f16)",
        "%5: f16[2,4] = matmul(%3, %4)",
        "%6: f16[4] = cast(%2, dtype=f16)",
        "%7: f16[2,4] = prelu(%5, %6)",
        "%8: f32[2,4] = cast(%7, dtype=f32)",
        "%9: f32[2,4] = softmax(%8, axes=(1,))",
        "%10: f32[2,4] = ceil(%9)",
        "return 'y': %10",
    ]


def test_a_slope_follows_its_input_both_ways():
    assert working_dtypes(lambda x, w: x.op("prelu", w * w), x=normal(3), w=normal(3))["prelu"] is F32
    assert working_dtypes(lambda x, w: (x * x).op("prelu", w), x=normal(3), w=normal(3))["prelu"] is F16


def test_integers_are_never_cast():
    graph = graph_of(lambda x, n: x.op("gather", n * 2 + 1, axis=0), x=normal(9), n=np.int32([1]))
    assert op_names(autocast(graph, F16)) == ["mul", "add", "gather"]


def test_paired_casts_cancel():
    graph = graph_of(lambda x: (x.cast(F32) * 2).cast(F16), x=normal(3, dtype=F16))
    assert op_names(autocast(graph, F16)) == ["mul"]
    graph = graph_of(lambda x: (x * 2, (x * 2).op("relu")), x=normal(3))
    assert op_names(autocast(graph, F16)) == ["cast", "mul", "cast", "relu", "cast"]


@pytest.mark.parametrize("constant", [-3e38, 1e-12])
def test_an_op_stays_wide_for_a_constant_that_f16_cannot_hold(constant):
    assert working_dtypes(lambda x: (1 - x) * constant, x=normal(3)) == {"sub": F16, "mul": F32}


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_sums_and_products_accumulate_in_f32(dtype):
    x = np.ones((1, 8192), np.float32)
    graph = graph_of(lambda x: (x.reduce("sum", [1]), x.op("matmul", x.transpose([1, 0]))), x=x)
    assert [y.item() for y in run_graph(autocast(graph, dtype), {"x": x}).values()] == [8192, 8192]


@pytest.mark.parametrize(("dtype", "share"), [(F16, 2e-3), (BF16, 2e-2)])
def test_values_stay_close(dtype, share):
    inputs = {"x": normal(8, 64), "w": normal(64, 8)}
    graph = graph_of(lambda x, w: x.op("matmul", w).op("gelu", approximate=False), **inputs)
    exact, mixed = run_graph(graph, inputs)["y"], run_graph(autocast(graph, dtype), inputs)["y"]
    assert 0 < np.abs(mixed - exact).max() < share * np.abs(exact).max()


def test_any_graph_keeps_its_input_and_output_types():
    def signature(graph):
        return [(name, node.type) for name, node in (*graph.inputs.items(), *graph.outputs.items())]

    for graph in map(random_graph, range(150)):
        assert signature(autocast(graph, F16)) == signature(autocast(graph, BF16)) == signature(graph)


def test_one_op_takes_numbers_and_mixed_floats():
    def mixed(x, h):
        return apply_amp(x.builder, "add", [x, h], {}, BF16), apply_amp(x.builder, "pow", [h, 0.1], {}, BF16)

    graph = graph_of(mixed, x=normal(3), h=normal(3, dtype=F16))
    assert [node.dtype for node in graph.outputs.values()] == [BF16, F32]


def test_only_16_bit_floats_are_accepted():
    with pytest.raises(AscforgeError, match="cannot work in i8; choose f16 or bf16"):
        autocast(graph_of(lambda x: -x, x=normal(3)), DType.I8)
