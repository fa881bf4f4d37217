"""Two products that are added become one."""

import numpy as np
import pytest
from graph_tools import graph_of, normal
from program_tools import checked

from ascforge.compiler.passes import sum_products as module
from ascforge.ir.target import find_target
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.sim import run_sim

INPUTS = {"a": normal(2, 90, 5), "b": normal(2, 5, 37), "c": normal(2, 90, 3), "d": normal(2, 3, 37)}


def both(a, b, c, d):
    return a.op("matmul", b) + c.op("matmul", d)


def halves(a, b, c, d):
    product = a.op("matmul", b)
    return product.slice(1, 45, 45) + product.slice(1, 0, 45)


def kept(a, b, c, d):
    product = a.op("matmul", b)
    return (product + c.op("matmul", d)) * product


def terms(function):
    graph = module.sum_products(graph_of(function, **INPUTS), find_target("a2"))
    return [node.inputs[0].shape[-1] for node in graph.nodes if node.op == "matmul"]


@pytest.mark.parametrize(("function", "summed", "target"), [(both, 8, "a2"), (halves, 10, "950pr")])
def test_the_terms_of_both_are_one_sum(function, summed, target, monkeypatch):
    monkeypatch.setattr(module, "launch_us", lambda *_: 0)
    assert terms(function) == [summed]
    program, (a, b, c, d) = checked(function, target, **INPUTS), INPUTS.values()
    (found,) = collect_outputs(program, run_sim(program, INPUTS)).values()
    expected = a @ b + c @ d if function is both else (a[:, :45] + a[:, 45:]) @ b
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_small_products_and_those_that_are_needed_elsewhere_stay_apart(monkeypatch):
    assert terms(both) == [5, 3]
    monkeypatch.setattr(module, "launch_us", lambda *_: 0)
    assert terms(kept) == [5, 3]
