"""The walk over a model: inputs, names, order, functions, branches and folding."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from graph_tools import normal, op_names
from onnx import helper
from onnx_tools import assert_outputs, parse, run_imported, stored_case

from ascforge.compiler.frontend.onnx import (
    declared_inputs,
    import_onnx,
    import_with_parameters,
    supported_ops,
)
from ascforge.compiler.frontend.onnx.contrib import SIGNATURES
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.runtime.reference import run_graph

CASES = json.loads((Path(__file__).parents[1] / "data/cases/index.json").read_text(encoding="utf-8"))
PAIR = parse("g (float[N, 3, ?] a, float[N, 1, 1] b) => (float[N, 3, ?] y) { y = Add(a, b) }")


@pytest.mark.parametrize("name", CASES)
def test_stored_cases(data, name):
    feed, expected = stored_case(data / "cases" / name)
    tolerance = CASES[name]["tolerance"]
    assert_outputs(run_imported(data / "cases" / name / "model.onnx", feed), expected, tolerance, tolerance)


@pytest.mark.parametrize(
    "name",
    ["mtcnn_pnet", "mtcnn_rnet", "mtcnn_onet", "fsrcnn_x2", "face_landmark", "iris_landmark", "gtcrn_simple"],
)
def test_pretrained_models(shared, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    path = shared / "models" / f"{name}.onnx"
    feed = {
        key: normal(*(n if isinstance(n, int) else (3, 37, 21, 19)[i] for i, n in enumerate(axes)))
        for key, (_, axes) in declared_inputs(path).items()
    }
    expected = onnxruntime.InferenceSession(path).run(None, feed)
    for actual, wanted in zip(run_imported(path, feed), expected, strict=True):
        assert_outputs([actual], [wanted], atol=1e-4 * np.abs(wanted).max())


def test_declared_inputs():
    assert declared_inputs(PAIR) == {"a": (DType.F32, ("N", 3, None)), "b": (DType.F32, ("N", 1, 1))}


def test_one_shape_binds_a_named_axis_everywhere():
    assert import_onnx(PAIR, shapes={"a": (5, 3, 2)}).inputs["b"].shape == (5, 1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"'a' \[N,3,\?\], 'b' \[N,1,1\]; pass --shape a=1x3x1 --dim N=1 "),
        ({"dims": {"N": 8}}, "pass --shape a=8x3x1 with"),
        ({"dims": {"n": 8}}, "no free axis named 'n'; use 'N'"),
        ({"shapes": {"x": (1,)}}, "no input named 'x'; use 'a', 'b'"),
        ({"shapes": {"a": (1, 4, 2)}}, r"declared as \[N,3,\?\] but was given \[1,4,2\]"),
        ({"shapes": {"a": (1, 3, 2)}, "dims": {"N": 2}}, "but --dim N=2 makes N 2"),
        ({"shapes": {"a": (10**6, 3, 10**6)}}, "over the limit"),
    ],
)
def test_binding_mistakes_say_what_to_type(options, message):
    with pytest.raises(AscforgeError, match=message):
        import_onnx(PAIR, **options)


def test_an_input_fixed_as_a_constant_leaves_the_graph():
    model = parse("g (float[6] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }")
    graph = import_onnx(model, constants={"s": np.array([2, 3])})
    assert (list(graph.inputs), graph.outputs["y"].shape) == (["x"], (2, 3))


WEIGHTED = parse("""g (float[1, 2] x) => (float[1, 4] y)
    <float[2] w = {1, 2}, float[2] scales = {1, 2}, float half = {0.5},
     float[2] m = {0, 0}, float[2] v = {1, 1}> {
    a = BatchNormalization<epsilon = 0.0>(x, w, w, m, v)  b = Mul(a, half)  y = Resize(b, , scales) }""")


def test_constants_replace_initializers():
    graph = import_onnx(WEIGHTED, constants={"w": np.array([3.0, 5.0])})
    assert run_graph(graph, {"x": np.ones((1, 2), np.float32)})["y"].tolist() == [[3, 3, 5, 5]]
    with pytest.raises(AscforgeError, match=r"'w' has the shape \[3\] but the model's is float32\[2\]"):
        import_onnx(WEIGHTED, constants={"w": np.ones(3)})
    with pytest.raises(AscforgeError, match="no weight or input named 'W'; use 'w', "):
        import_onnx(WEIGHTED, constants={"W": np.ones(2)})


def test_only_trained_weights_become_parameters():
    graph, values = import_with_parameters(WEIGHTED)
    assert list(graph.inputs) == ["x", "w"]
    assert {name: value.tolist() for name, value in values.items()} == {"w": [1, 2]}


def test_nodes_keep_their_origin_and_values_their_names():
    graph = import_onnx(parse("g (float[2] x) => (float[2] y) { [first] t = Celu(x)  y = Abs(t) }"))
    origins = {node.origin for node in graph.nodes if node.inputs}
    assert sorted((origin.op, origin.where) for origin in origins) == [
        ("Abs", "model: node 'y'"),
        ("Celu", "model: node 'first'"),
    ]
    assert sorted(graph.names.values()) == ["t", "x", "y"]


def test_every_missing_op_is_listed_before_any_other_complaint():
    model = parse("""g (float[N] x) => (float[N] y) {
        [one] a = Det(x)  [two] b = Det(a)  [find] c = Multinomial(b)  y = local.Outer(c)
        unused = Bernoulli(x) }
        <domain: "local", opset_import: ["" : 18]> Outer (a) => (b) { [deep] b = other.Warp(a) }""")
    with pytest.raises(AscforgeError) as refusal:
        import_onnx(model)
    assert str(refusal.value).splitlines()[:4] == [
        "model: 3 operators are not supported:",
        "  'Det': 2 nodes, such as 'one'",
        "  'Multinomial': 1 node, 'find'",
        "  'Warp' of domain 'other': 1 node, 'deep'",
    ]


def test_missing_ops_inside_and_after_functions_and_branches_are_listed_together():
    model = parse("""g (float[2] x, bool c) => (float[2] y) {
        a = local.F(x)  b = local.F(a)  d = Multinomial(b)
        e = If(c) <then_branch = t () => (float[2] p) { p = Det(d) },
                   else_branch = f () => (float[2] p) { p = Det(x) }>
        y = Multinomial(e) }
        <domain: "local", opset_import: ["" : 18]> F (a) => (b) { b = Bernoulli(a)  unused = Det(a) }""")
    with pytest.raises(AscforgeError) as refusal:
        import_onnx(model)
    assert str(refusal.value).splitlines()[1:-1] == [
        "  'Bernoulli': 1 node, 'b'",
        "  'Det': 2 nodes, such as 'p'",
        "  'Multinomial': 2 nodes, such as 'd'",
    ]


def test_supported_ops_are_real():
    listed = supported_ops()
    assert (listed["Conv"], listed["Shrink"]) == ("convolution", "function")
    assert [name for name in listed if not onnx.defs.has(name) and name not in SIGNATURES] == []


def test_local_functions_nest_and_take_attributes():
    model = parse("""g (float[4] x) => (float[4] y) { t = local.Twice<slope = 0.5>(x)  y = local.Once(t) }
        <domain: "local", opset_import: ["" : 18]>
        Once <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
        <domain: "local", opset_import: ["local" : 1]>
        Twice <slope> (a) => (b) { t = local.Once<slope: float = @slope>(a)  b = local.Once(t) }""")
    x = np.array([-32, -64, 0, 3], np.float32)
    assert run_imported(model, {"x": x})[0].tolist() == [-1, -2, 0, 3]


def test_a_function_that_calls_itself_is_refused():
    model = parse("""g (float[4] x) => (float[4] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local" : 1]> F (a) => (b) { b = local.F(a) }""")
    with pytest.raises(AscforgeError, match="calls itself"):
        import_onnx(model)


BRANCHES = """y = If(c) <then_branch = t () => (float[2] a) { a = Neg(x) },
                         else_branch = e () => (float[2] b) { b = %s }>"""


def test_a_known_condition_never_converts_the_other_branch():
    model = parse("g (float[2] x) => (float[2] y) <bool c = {1}> { %s }" % (BRANCHES % "Det(x)"))
    assert op_names(import_onnx(model)) == ["neg"]


def test_a_run_time_condition_selects():
    model = parse("g (float[2] x, bool c) => (float[2] y) { %s }" % (BRANCHES % "Add(x, x)"))
    results = [run_imported(model, {"x": np.ones(2, np.float32), "c": np.array(c)})[0] for c in (True, False)]
    assert np.array(results).tolist() == [[-1, -1], [2, 2]]


def test_constants_of_other_types_fold_away():
    model = parse("""g (float[N, 9] x) => (float[N, 9] y) <int16[1] k = {2}, double[1] tiny = {1e-300}> {
        n = Shape<start = 1>(x)  d = Cast<to = 11>(n)  r = Sqrt(d)  a = Mul(r, tiny)  b = Div(a, tiny)
        f = CastLike(b, x)  t = Mul(x, f)  y = Pow(t, k) }""")
    x = normal(2, 9)
    assert_outputs(run_imported(model, {"x": x}), [(x * 3) ** 2], rtol=1e-6)


def test_an_op_whose_shape_depends_on_data_folds_on_constants():
    model = parse("""g (float[4] x) => (float[1, 2] y) <bool[4] keep = {0, 1, 0, 1}> {
        i = NonZero(keep)  y = Gather(x, i) }""")
    assert run_imported(model, {"x": np.arange(4, dtype=np.float32)})[0].tolist() == [[1, 3]]


def test_a_long_chain_in_reverse_order_needs_no_recursion():
    nodes = [helper.make_node("Sin", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(10_000))]
    first, last = (helper.make_tensor_value_info(f"v{i}", onnx.TensorProto.FLOAT, [2]) for i in (0, 10_000))
    graph = import_onnx(helper.make_model(helper.make_graph(nodes, "chain", [first], [last])))
    assert len(graph.nodes) == 10_001


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, ghost)", "node 'y' reads 'ghost', which nothing produces"),
        ("z = Abs(x)", "an output is 'y', which nothing produces"),
        ("y = Abs(x)  y = Neg(x)", "defines 'y' a second time"),
        ("y = Add(x, y)", "cycle through nodes 'y'"),
    ],
)
def test_broken_wiring(body, message):
    with pytest.raises(AscforgeError, match=message):
        import_onnx(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))
