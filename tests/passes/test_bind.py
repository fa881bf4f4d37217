import numpy as np
import pytest
from graph_tools import graph_of, normal, op_names

from ascforge.compiler.passes.bind import bind_inputs
from ascforge.ir.errors import AscforgeError
from ascforge.runtime.reference import run_graph

X, W = normal(2, 3), normal(3)
GRAPH = graph_of(lambda x, w: x * -w, x=X, w=W)


def test_a_bound_input_is_folded():
    bound = bind_inputs(GRAPH, {"w": W})
    assert (list(bound.inputs), op_names(bound)) == (["x"], ["mul"])
    np.testing.assert_array_equal(run_graph(bound, {"x": X})["y"], X * -W)


def test_refusals():
    with pytest.raises(AscforgeError, match="no input or parameter 'v'; use one of 'x', 'w'"):
        bind_inputs(GRAPH, {"v": W})
    with pytest.raises(AscforgeError, match=r"'w' is f32\[3\] but its value is float32\[2,3\]"):
        bind_inputs(GRAPH, {"w": X})
