"""The intervals admit what other rounding gives, and little else."""

import numpy as np
import pytest
from graph_tools import graph_of, normal
from random_graphs import random_graph

from ascforge.compiler.passes.decompose import decompose
from ascforge.ir import ops
from ascforge.ir.dtypes import DType, widen
from ascforge.ir.graph_text import format_graph
from ascforge.runtime.diff.bounds import bound_graph
from ascforge.runtime.diff.random_inputs import KINDS, draw_inputs
from ascforge.runtime.reference import evaluate_node, interpret

APPROXIMATE = ("exp", "log", "sqrt", "erf", "tanh", "sin", "cos", "pow", "div")


def run_sloppily(graph, inputs):
    """As another correct machine might: sums in another order, and functions one f32 step off."""
    rng = np.random.default_rng(0)

    def evaluate(node, operands):
        value = evaluate_node(node, operands)
        if not node.dtype.is_float:
            return value
        wide = [widen(operand) for operand in operands]
        if node.op == "reduce_sum":
            return (
                np.flip(wide[0], node.attrs["axes"])
                .sum(node.attrs["axes"], keepdims=True)
                .astype(value.dtype)
            )
        if node.op in (*APPROXIMATE, "matmul", "conv"):
            precise = np.asarray(
                ops.lookup(node.op).numpy(*(x.astype(np.float64) for x in wide), **node.attrs)
            )
            noise = 1 + rng.uniform(-1, 1, value.shape) * 2.0**-23
            return np.where(precise == value, value, np.asarray(precise * noise).astype(value.dtype))
        return value

    with np.errstate(all="ignore"):
        return interpret(graph, inputs, evaluate)


def assert_admitted(seed):
    graph = decompose(random_graph(seed, max_elements=500, max_steps=12))
    inputs = draw_inputs(graph, seed, KINDS[seed // 2 % len(KINDS)] if seed % 2 else "normal")
    bounds = bound_graph(graph, inputs, flush=seed % 3 == 0)
    for name, array in run_sloppily(graph, inputs).items():
        assert bounds[name].contains(array).all(), f"seed {seed}, {name} of\n{format_graph(graph)}"
        assert bounds[name].contains(bounds[name].value).all(), f"seed {seed}"


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_other_rounding_is_admitted(first):
    for seed in range(first, first + 100):
        assert_admitted(seed)


def test_a_peak_between_the_ends_is_covered():
    inputs = {"x": normal(2000) * 1e6}
    bound = bound_graph(graph_of(lambda x: (x * 1.1).op("sin"), **inputs), inputs)["y"]
    assert bound.contains(np.sin(np.nextafter(inputs["x"] * np.float32(1.1), np.float32(0)))).all()


def test_an_integer_that_may_wrap_may_be_anything():
    inputs = {"x": np.float32([1e8, 10.5])}
    bound = bound_graph(graph_of(lambda x: (x * 1.1).cast(DType.I32).cast(DType.U8), **inputs), inputs)["y"]
    assert (bound.low.tolist(), bound.high.tolist()) == ([0, 11], [255, 11])


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_intervals_stay_narrow_through_a_composition(name):
    inputs = {"x": normal(8, 768)}
    attrs = {"epsilon": 1e-5} if name == "layer_norm" else {}
    bound = bound_graph(graph_of(lambda x: x.op(name, axes=(1,), **attrs), **inputs), inputs)["y"]
    floor = 1 if name == "layer_norm" else 0
    assert (bound.high - bound.low < 1e-3 * np.maximum(np.abs(bound.value), floor)).all()


@pytest.mark.parametrize("name", ["bitwise_and", "bitwise_or"])
def test_bits_of_an_integer_in_doubt_may_be_anything_and_the_others_stay_exact(name):
    inputs = {"x": np.float32([10, 5]), "mask": np.int32([6, 6])}
    graph = graph_of(lambda x, mask: (x * 0.3).cast(DType.I32).op("add", 1).op(name, mask), **inputs)
    bound = bound_graph(graph, inputs)["y"]
    assert (bound.low[0], bound.high[0]) == DType.I32.extremes
    assert bound.low[1] == bound.high[1] == getattr(np, name)(2, 6)
