"""`ascforge.onnx_backend`."""

import numpy as np
import onnx.backend.base
import pytest
from graph_tools import normal
from onnx import helper
from onnx_tools import parse

from ascforge import onnx_backend
from ascforge.ir.errors import AscforgeError

MODEL = parse("""g (float[N, 6] x, float low, int64[2] shape) => (float[?, ?] y, float[N, 6] clipped) {
    clipped = Clip(x, low)  y = Reshape(clipped, shape) }""")


def test_it_is_a_standard_backend():
    assert issubclass(onnx_backend.Backend, onnx.backend.base.Backend)
    assert onnx_backend.supports_device("CPU")
    with pytest.raises(AscforgeError, match="device 'CUDA' is not supported"):
        onnx_backend.prepare(MODEL, "CUDA")


def test_only_shapes_cause_a_new_compilation(monkeypatch):
    compiled, compile_traced = [], onnx_backend.compile_traced

    def record(graph, target):
        compiled.append(list(graph.inputs))
        return compile_traced(graph, target)

    monkeypatch.setattr(onnx_backend, "compile_traced", record)
    prepared = onnx_backend.prepare(MODEL)
    for seed, (batch, shape) in enumerate([(2, [3, 4]), (2, [3, 4]), (2, [4, 3]), (1, [-1, 2])]):
        x, low = normal(batch, 6, seed=seed), np.float32(seed / 10)
        outputs = prepared.run([x, low, np.array(shape)])
        np.testing.assert_array_equal(outputs[0], np.maximum(x, low).reshape(shape))
        np.testing.assert_array_equal(outputs["clipped"], np.maximum(x, low))
    assert compiled == [["x", "low"]] * 3


@pytest.mark.parametrize("inputs", [[normal(1, 6)], {"x": normal(1, 6)}, normal(1, 6)])
def test_missing_inputs_are_named(inputs):
    with pytest.raises(AscforgeError, match=r"pass \['x', 'low', 'shape'\]"):
        onnx_backend.run_model(MODEL, inputs)


def test_run_node_follows_the_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), np.float32)
    assert onnx_backend.run_node(node, [x])[0].max() == 1 / 4
    assert onnx_backend.run_node(node, [x], opset_version=11, target="950pr")[0].max() == 1 / 8


def test_prepare_refuses_a_file_name_and_an_unknown_target():
    with pytest.raises(AscforgeError, match="the model is a str"):
        onnx_backend.prepare("model.onnx")
    with pytest.raises(AscforgeError, match="unknown target 'a9'"):
        onnx_backend.prepare(parse("g (float[2] x) => (float[2] y) { y = Abs(x) }"), target="a9")


@pytest.mark.parametrize(
    ("graph", "opset", "compatible"),
    [
        ("g (float[N] x) => (float[N] y) { y = Abs(x) }", 18, True),
        ("g (float[4] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }", 18, True),
        ("g (float[N, N] x) => (float y) { y = Det(x) }", 18, False),
        ("g (float[N] x) => (float[N] y) { y = Abs(x) }", 1, False),
        ("g (double[N] x) => (double[N] y) { y = Abs(x) }", 18, False),
        ("g (float[2] x) => (double[2] y) { y = Cast<to = 11>(x) }", 18, False),
    ],
)
def test_is_compatible(graph, opset, compatible):
    assert onnx_backend.Backend.is_compatible(parse(graph, opset)) is compatible
    assert not onnx_backend.Backend.is_compatible(parse(graph, opset), "CUDA")


@pytest.mark.parametrize(
    ("x", "message"), [([[1.0], [2.0, 3.0]], "differ in length"), (None, "not a tensor")]
)
def test_an_input_that_is_no_array_is_refused(x, message):
    with pytest.raises(AscforgeError, match=message):
        onnx_backend.run_model(MODEL, [x, np.float32(0), np.array([2, 3])])
    with pytest.raises(AscforgeError, match=message):
        onnx_backend.run_node(helper.make_node("Abs", ["x"], ["y"]), [x])


def test_a_shape_that_no_input_can_settle_is_refused():
    """The sum is too large to be folded, so no further try would know more."""
    ramp = ",".join(map(str, range(4100)))
    model = parse(f"""g (float[2] x) => (y) <int64[4100] r = {{{ramp}}}, int64[1] one = {{1}}> {{
        column = Unsqueeze(r, one)  square = Add(column, r)  least = ReduceMin<keepdims = 0>(square)
        shape = Sub(least, one)  y = Reshape(x, shape) }}""")
    with pytest.raises(AscforgeError, match="Reshape"):
        onnx_backend.run_model(model, [np.float32([1, 2])])
