"""The outputs' check: what it must not let pass, and what it must."""

import numpy as np
import pytest
from graph_tools import graph_of, normal
from random_graphs import random_graph

from ascforge.ir.dtypes import DType
from ascforge.runtime.diff import slabs as slab_module
from ascforge.runtime.diff.check import without_kernels
from ascforge.runtime.diff.outputs import Criteria, Result, Tolerance, check_outputs
from ascforge.runtime.diff.random_inputs import draw_inputs
from ascforge.runtime.diff.slabs import part, slabs
from ascforge.runtime.reference import run_graph

F32 = np.float32


def verdict(function, actual, tolerance=None, **inputs):
    criteria = Criteria.for_inputs(inputs, None, tolerance=tolerance)
    return without_kernels(graph_of(function, **inputs), inputs, {"y": actual}, criteria).against()


def test_a_row_of_large_values_lends_the_others_no_tolerance():
    a, b = normal(8, 64) * F32([[1e6]] + [[1]] * 7), normal(64, 20)
    y = (a.astype(float) @ b).astype(F32)
    assert verdict(lambda a, b: a.op("matmul", b), y, a=a, b=b).passed
    y[5, 3] += 0.01
    assert verdict(lambda a, b: a.op("matmul", b), y, a=a, b=b).failure.mismatch.index == (5, 3)


def test_the_smallest_probability_is_held_to_its_own_size():
    x = normal(4, 50) * 8
    y = np.exp(x.astype(float))
    y = (y / y.sum(1, keepdims=True)).astype(F32)
    assert verdict(lambda x: x.op("softmax", axes=(1,)), y, x=x).passed
    y.flat[y.argmin()] *= 1.01
    assert not verdict(lambda x: x.op("softmax", axes=(1,)), y, x=x).passed


def test_the_tolerance_stays_narrow_through_sixty_layers():
    x, w = normal(4, 32), normal(32, 32) / 6

    def deep(x, w):
        for _ in range(60):
            x = (x + x.op("matmul", w).op("tanh") * 0.3).op("layer_norm", axes=(1,), epsilon=1e-5)
        return x

    y = x.astype(float)
    for _ in range(60):
        y = y + np.tanh(y @ w) * 0.3
        y = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-5)
    assert verdict(deep, y.astype(F32), x=x, w=w).passed
    assert not verdict(deep, y.astype(F32) + F32(0.002), x=x, w=w).passed


def test_terms_that_cancel_are_checked_for_their_scale_with_a_note():
    def nothing(x):
        return (x - x.reduce("mean", [1])).reduce("sum", [1])

    x = normal(20, 50)
    report = verdict(nothing, np.zeros((20, 1), F32), x=x)
    assert report.passed and "only their scale" in report.notes[0]
    assert not verdict(nothing, np.full((20, 1), 0.01, F32), x=x).passed


def test_a_sum_that_may_overflow_is_not_compared_and_its_neighbour_is():
    x = F32([[3e38, 3e38, -3e38], [1, 2, 3]])
    report = verdict(lambda x: x.reduce("sum", [1]), F32([[np.inf], [6]]), x=x)
    assert report.passed and (report.outputs[0].compared, report.outputs[0].elements) == (1, 2)
    assert not verdict(lambda x: x.reduce("sum", [1]), F32([[np.inf], [7]]), x=x).passed


@pytest.mark.parametrize(("x", "y"), [(-1, np.nan), (0, -np.inf)])
def test_an_output_with_nothing_to_compare_fails(x, y):
    assert verdict(lambda x: x.op("log"), F32([y] * 3), x=F32([x] * 3)).failure.check == "coverage"


@pytest.mark.parametrize(
    ("tolerance", "passes"),
    [
        (None, False),
        (Tolerance(rtol=0.02), True),
        (Tolerance(atol=0.5), False),
        (Tolerance(0.006, 0.5), True),
    ],
)
def test_the_users_tolerance(tolerance, passes):
    assert verdict(lambda x: -x, F32([-1.01, -101]), tolerance, x=F32([1, 100])).passed == passes


def test_a_tolerance_of_zero_asks_for_equality():
    assert not verdict(lambda x: -x, np.nextafter(F32([-1]), F32(0)), Tolerance(), x=F32([1])).passed


class TestRestart:
    """The first two elements are ties, and the norm spreads them over the whole output."""

    x = F32([25, 35, 10, 21, -42, 64, 7, -13])

    def passes(self, stored, used=None):
        graph = graph_of(lambda x: (x * 0.1).op("round").op("layer_norm", axes=(0,), epsilon=1e-5), x=self.x)
        used = F32(stored) if used is None else F32(used)
        results = {"y": Result((used - used.mean()) / np.sqrt(used.var() + F32(1e-5)))}

        def find(node, value):
            return F32(stored) if node.op == "round" else None

        return check_outputs(graph, {"x": self.x}, results, None, Criteria(), find).passed

    def test_a_stored_tie_may_spread(self):
        assert self.passes([3, 3, 1, 2, -4, 6, 1, -1])

    def test_a_stored_value_that_is_no_tie_is_not_taken_over(self):
        assert not self.passes([3, 3, 1, 3, -4, 6, 1, -1])

    def test_a_tie_that_is_settled_excuses_nothing_later(self):
        assert not self.passes([3, 3, 1, 2, -4, 6, 1, -1], used=[2, 3, 1, 2, -4, 6, 1, -1])


def test_slabs_give_what_the_whole_graph_gives(monkeypatch):
    monkeypatch.setattr(slab_module, "SLAB_ELEMENTS", 16)
    monkeypatch.setattr(slab_module, "_WHOLE_ELEMENTS", 64)
    cut = 0
    for seed in range(150):
        graph = random_graph(seed, max_elements=500, max_steps=8)
        inputs = draw_inputs(graph, seed, "zeros" if seed % 10 == 0 else "normal")
        whole = run_graph(graph, inputs)
        joined = {name: np.zeros_like(array) for name, array in whole.items()}
        for slab in slabs(graph, inputs):
            cut += any(slab.regions.values())
            for name, array in run_graph(slab.graph, slab.inputs).items():
                part(joined[name], slab.regions[name])[...] = array
        assert without_kernels(graph, inputs, joined).against(whole).passed, seed
    assert cut > 300


def test_a_wrong_element_of_a_late_slab_is_named(monkeypatch):
    monkeypatch.setattr(slab_module, "SLAB_ELEMENTS", 16)
    monkeypatch.setattr(slab_module, "_WHOLE_ELEMENTS", 64)
    x = normal(2, 40, 8, dtype=DType.F16)
    y = -x
    y[1, 3, 2] = y[0, 37, 5] = 9
    mismatch = verdict(lambda x: -x, y, x=x).failure.mismatch
    assert (mismatch.index, mismatch.wrong, mismatch.expected) == ((0, 37, 5), 2, -x[0, 37, 5])


def test_the_json_report_counts_the_elements_that_rounding_explains():
    x = F32([1e-6, 1, 2])
    y = np.expm1(x.astype(float)).astype(F32)
    (output,) = verdict(lambda x: x.op("exp") - 1, y, x=x).to_json()["outputs"]
    assert (output["passed"], output["forgiven"], output["sensitive"]) == (True, 1, False)


def passes_when_off(name, x, by, bare=False):
    inputs = {"x": F32([x])}
    graph = graph_of(lambda x: x.op(name), **inputs)
    results = {"y": Result(run_graph(graph, inputs)["y"] + F32(by))}
    return check_outputs(graph, inputs, results, None, Criteria.for_inputs(inputs, None, bare=bare)).passed


def test_a_sine_is_allowed_the_error_of_its_range_reduction_only_at_large_angles():
    far, near = 312689, 355  # both lie next to a multiple of pi
    assert passes_when_off("sin", far, 2e-7)
    assert not passes_when_off("sin", far, 1e-5)
    assert not passes_when_off("sin", near, 2e-7)


def test_tanh_may_cancel_near_zero_only_where_the_call_is_bare():
    assert passes_when_off("tanh", 1e-5, 3e-8, bare=True)
    assert not passes_when_off("tanh", 1e-5, 1e-6, bare=True)
    assert not passes_when_off("tanh", 1e-5, 3e-8)
