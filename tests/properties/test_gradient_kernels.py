"""Gradients and mixed precision through generated kernels."""

import shutil

import pytest
from gradient_cases import CASES, IDS, assert_gradients_match, case_graph
from graph_tools import graph_of
from random_graphs import random_graph

from ascforge.compiler.passes.autodiff import differentiate
from ascforge.compiler.pipeline import compile_graph
from ascforge.driver.program import compile_traced
from ascforge.ir.dtypes import DType, TensorType
from ascforge.runtime.diff.check import diff
from ascforge.runtime.diff.random_inputs import draw_inputs
from ascforge.runtime.sim import run_sim


def kernels_on(backend, target="a2"):
    return lambda graph, inputs: compile_traced(graph, target).run(inputs, backend)


def scaled_prelu(shape, per_channel):
    weights = dict.fromkeys(("s", "b", "w"), TensorType(DType.F32, per_channel))
    return graph_of(lambda x, s, b, w: (x * s + b).op("prelu", w), x=TensorType(DType.F32, shape), **weights)


@pytest.mark.parametrize("case", CASES, ids=IDS)
def test_op_matches_pytorch(case):
    assert_gradients_match(case_graph(case), kernels_on("sim"))


@pytest.mark.parametrize("seed", range(20))
def test_random_graph_matches_pytorch(seed):
    graph = random_graph(seed, dtypes=[DType.F32], max_elements=2000, max_steps=5)
    if not any(node.dtype.is_float for node in graph.outputs.values()):
        pytest.skip("the graph has no float output")
    assert_gradients_match(graph, kernels_on("sim", ("a2", "950pr")[seed % 2]))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_emitted_source_matches_pytorch():
    assert_gradients_match(scaled_prelu((3, 5, 7, 9), (5, 1, 1)), kernels_on("host"))
    assert_gradients_match(case_graph(CASES[IDS.index("conv")]), kernels_on("host"))


@pytest.mark.parametrize(
    "shape", [(8, 64, 56, 56), (64, 4, 112, 112), (1, 3, 509, 509), (300, 100), (4096, 768), (4099, 300)]
)
def test_the_backward_pass_of_a_scaled_prelu_is_fused(shape):
    shapes = shape, (shape[1], *(1 for _ in shape[2:]))
    assert len(compile_traced(differentiate(scaled_prelu(*shapes))).kernels) <= 2


def footprint(program):
    return sum(program.tensors[name].type.nbytes for kernel in program.kernels for name in kernel.params)


@pytest.mark.usefixtures("short_search")
def test_mixed_precision_passes_diff_and_cuts_the_footprint(face_landmark):
    wide = face_landmark._lowered
    graph, target, inputs = wide.model, wide.target, draw_inputs(wide.model, 0)
    for dtype in (DType.F16, DType.BF16):
        narrow = compile_graph(graph, target, amp=dtype).program
        assert diff(narrow, run_sim(narrow, inputs), inputs).failure is None
        assert footprint(narrow) <= 0.6 * footprint(wide)
