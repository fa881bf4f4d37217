"""Gradients on the graph reference, against PyTorch."""

import numpy as np
import pytest
from gradient_cases import CASES, IDS, assert_gradients_match, case_graph
from graph_tools import graph_of, normal, op_names
from random_graphs import random_graph

from ascforge.compiler.passes.autodiff import backward, differentiate
from ascforge.compiler.passes.decompose import decompose
from ascforge.ir import ops
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph_text import format_graph
from ascforge.ir.ops import Saves
from ascforge.runtime.diff.random_inputs import draw_inputs
from ascforge.runtime.reference import run_graph

F32 = np.float32


def gradients_of_sum(function, **inputs):
    graph = differentiate(graph_of(function, **inputs))
    outputs = run_graph(graph, {**inputs, "grad_y": np.ones(graph.outputs["y"].shape, F32)})
    return [outputs[f"grad_{name}"].tolist() for name in inputs]


def test_golden():
    graph = differentiate(graph_of(lambda x, b: (x + b).op("exp"), x=normal(2, 3), b=normal(3)))
    assert format_graph(graph).splitlines()[2:] == [
        "%2: f32[2,3] = add(%0, %1)",
        "%3: f32[2,3] = exp(%2)",
        "%4: f32[2,3] = input(name='grad_y')",
        "%5: f32[2,3] = mul(%4, %3)",
        "%6: f32[1,3] = reduce_sum(%5, axes=(0,))",
        "%7: f32[3] = reshape(%6, shape=(3,))",
        "return 'y': %3, 'grad_x': %5, 'grad_b': %7",
    ]
    assert {node.origin.where for node in graph.nodes if node.inputs} == {"model.py:3"}


def test_every_differentiable_op_has_a_case():
    assert set(IDS) == {name for name, schema in ops.REGISTRY.items() if schema.has_gradient}


@pytest.mark.parametrize("case", CASES, ids=IDS)
def test_op_matches_pytorch(case):
    assert_gradients_match(case_graph(case), run_graph)


@pytest.mark.parametrize("case", CASES, ids=IDS)
def test_op_matches_pytorch_at_ties_and_kinks(case):
    assert_gradients_match(case_graph(case), run_graph, prepare=np.round)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_graphs_match_pytorch(first):
    for seed in range(first, first + 50):
        graph = random_graph(seed, dtypes=[DType.F32], max_elements=2000)
        if any(node.dtype.is_float for node in graph.outputs.values()):
            assert_gradients_match(graph, run_graph)


@pytest.mark.parametrize("case", CASES, ids=IDS)
def test_a_gradient_reads_what_its_schema_saves(case):
    node = case_graph(case).outputs["y"]
    builder = Builder()
    operands = [builder.input(str(i), operand.type) for i, operand in enumerate(node.inputs)]
    y = builder.op(node.op, *operands, **node.attrs)
    shares = backward([y], [builder.input("g", y.type)], [x for x in operands if x.dtype.is_float])
    nodes = builder.finish({str(i): share for i, share in enumerate(shares)}).nodes
    read = {operand for user in nodes if user is not y.node for operand in user.inputs}
    saves = ops.lookup(node.op).saves
    assert any(x.node in read for x in operands) == (saves in (Saves.INPUTS, Saves.BOTH))
    assert (y.node in read) == (saves in (Saves.OUTPUT, Saves.BOTH))


def test_prelu_takes_the_slope_at_zero():
    gradients = gradients_of_sum(lambda x, w: x.op("prelu", w), x=F32([-2, 0, 3]), w=F32([0.25]))
    assert gradients == [[0.25, 0.25, 1], [-2]]


@pytest.mark.parametrize("name", ["ceil", "floor", "round", "trunc", "sign", "stop_gradient"])
def test_an_op_without_a_gradient_adds_no_node(name):
    x = F32([-1.25, 2.5])
    assert gradients_of_sum(lambda x: x.op(name), x=x) == [[0, 0]]
    assert op_names(differentiate(graph_of(lambda x: x * x.op(name), x=x))) == [name, "mul", "mul"]
    assert ops.lookup(name).saves is Saves.NOTHING


def test_stop_gradient_makes_a_quantiser_trainable_and_then_vanishes():
    def quantise(x):
        return x + (x.op("ceil") - x).op("stop_gradient")

    assert gradients_of_sum(quantise, x=F32([0.5, -3])) == [[1, 1]]
    assert op_names(decompose(graph_of(quantise, x=normal(2)))) == ["ceil", "sub", "add"]


def test_the_seed_of_a_sum_never_becomes_a_tensor():
    def gradient(x):
        loss = ((x * 3).op("tanh") * 2).reduce("mean", [0, 1])
        return backward([loss], [loss.full(1, loss.shape)], [x])[0]

    graph = graph_of(gradient, x=normal(40, 50))
    assert max(node.type.size for node in graph.nodes if node.op == "const") == 1


def test_a_gradient_can_be_differentiated():
    def slope(x):
        y = x * x * x
        return backward([y], [y.full(1)], [x])[0]

    assert gradients_of_sum(slope, x=F32([2, -1])) == [[12, -6]]


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(3000):
            x = x + 1
        return x

    assert gradients_of_sum(chain, x=F32([5])) == [[1]]


def test_integers_get_no_gradient():
    types = {"x": TensorType(DType.F16, (3,)), "n": TensorType(DType.I32, (3,))}
    graph = differentiate(graph_of(lambda x, n: (x * n.cast(DType.F16), n + 1), **types))
    assert (list(graph.inputs), list(graph.outputs)) == (["x", "n", "grad_y0"], ["y0", "y1", "grad_x"])
    assert run_graph(graph, draw_inputs(graph, 0))["grad_x"].dtype == np.float16


def test_refusals():
    with pytest.raises(AscforgeError, match="no float output"):
        differentiate(graph_of(lambda x: x > 0, x=normal(2)))
    with pytest.raises(AscforgeError, match="needs the name 'grad_y', which is taken"):
        differentiate(graph_of(lambda x, grad_y: x * grad_y, x=normal(2), grad_y=normal(2)))
