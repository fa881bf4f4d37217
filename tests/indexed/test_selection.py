"""NonZero, Compress, Unique and NonMaxSuppression, and what follows them, against onnxruntime."""

import json

import numpy as np
import onnx
import pytest
from graph_tools import normal

import ascforge as af
from ascforge.testing import assert_matches

onnxruntime = pytest.importorskip("onnxruntime")

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] flat = {-1},
    int64[1] far = {-999}, int64[1] five = {5}, int64 col = {2}, float nil = {0}, float iou = {0.3}>"""


def model_of(signature, body):
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 18]> m {signature} {CONSTANTS} {{{body}}}'
    )


def agrees(model, inputs, backend="sim", **options):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    program = af.compile(model, **options)
    outputs = program.run(inputs, backend)
    assert list(outputs) == [info.name for info in model.graph.output]
    for ours, theirs in zip(outputs.values(), session.run(None, inputs), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    return program, outputs


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_nonzero_gives_the_exact_length(share):
    x = (np.random.default_rng(0).random((3, 1, 7)) < share).astype(np.float32)
    x[x > 0] *= np.resize([np.nan, -2, np.inf], int(x.sum()))
    agrees(model_of("(float[3,1,7] x) => (int64[3,N] y)", "y = NonZero(x)"), {"x": x})


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((3, 12), "axis = -1"),
        ((20, 2, 3), "axis = 0, sorted = 0"),
    ],
)
def test_unique(shape, settings):
    """The last has rows too wide for one key, which differ only in a few places."""
    x = np.where(np.random.default_rng(0).random(shape) < 0.85, 0, normal(*shape).round()).astype(np.float32)
    signature = f"(float{list(shape)} x) => (float[] y, int64[N] first, int64[M] inverse, int64[N] counts)"
    agrees(model_of(signature, f"y, first, inverse, counts = Unique<{settings}>(x)"), {"x": x})


def test_a_selection_inside_a_loop():
    body = """y = Scan<num_scan_inputs = 1, body = b(float[1] p, float[5] q) => (float[1] s) {
        m = Greater(q, nil)  r = Compress(q, m)  t = ReduceSum(r)  s = Add(p, t)}>(h, x)"""
    model = model_of("(float[1] h, float[2,5] x) => (float[1] y)", body)
    agrees(model, {"h": normal(1), "x": normal(2, 5)}, "reference")


TAILS = {
    "a gather": "y = Identity(r)",
    "a mean": "y = ReduceMean(r, zero)",
    "a softmax": "y = Softmax<axis = 0>(r)",
    "a product": "t = Transpose(r)  y = MatMul(t, r)",
    "a concat": "n = Neg(r)  y = Concat<axis = 0>(r, x, n)",
    "a flip": "y = Slice(r, flat, far, zero, flat)",
    "a flatten": "y = Reshape(r, flat)",
    "its length": "s = Shape(r)  y = Cast<to = 1>(s)",
    "the best five": "s = Shape<end = 1>(r)  k = Min(s, five)  y, at = TopK<axis = 0, largest = 0>(r, k)",
    "a scatter": 'u = Unsqueeze(i, one)  y = ScatterND<reduction = "add">(x, u, r)',
    "a loop's batch": """y = Scan<num_scan_inputs = 1, body = b(float[N,3] h, float[3] q) => (float[N,3] g) {
        s = Add(h, q)  g = Softmax(s)}>(r, x)""",
    "a second selection": "c = Gather<axis = 1>(r, col)  p = Less(iou, c)  y = Compress<axis = 0>(r, p)",
}


@pytest.mark.parametrize("tail", TAILS)
def test_the_padding_never_reaches_what_follows(tail):
    head = """w = ReduceSum<keepdims = 0>(x, one)  m = Greater(w, nil)  f = NonZero(m)  i = Squeeze(f, zero)
        r = Gather(x, i)  """
    agrees(model_of("(float[20,3] x) => (float[] y)", head + TAILS[tail]), {"x": normal(20, 3)})


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (
            "t = Transpose(r)  y = Reshape(t, flat)",
            "Reshape: it takes a length that depends on the data only as",
        ),
        ("y = Squeeze(r)", r"Squeeze: .* Only the data decides len\(Compress\) at model: node 'r'"),
        ("y = Add(r, x)", r"Add: f32\[len\(Compress\),3\] and f32\[20,3\] do not broadcast. Only the data"),
        ("y = Gather(r, zero)", r"index 0 is out of range .* Only the data decides len\(Compress\)"),
        (
            """h = ReduceSum<keepdims = 0>(x, zero)
            y = Scan<num_scan_inputs = 1, body = b(float[3] p, float[3] q) => (float[3] s) {
                s = Add(p, q)}>(h, r)""",
            "Scan: it takes a length that depends on the data only as its batch",
        ),
        (
            """h = ReduceSum<keepdims = 0>(x, zero)
            y = Scan<num_scan_inputs = 1, body = b(float[3] p, float[3] q) => (float[3] s) {
                t = Mul(r, p)  u = ReduceMean<keepdims = 0>(t, zero)  s = Add(u, q)}>(h, x)""",
            "Scan: it takes a length that depends on the data only as its batch",
        ),
    ],
)
def test_what_cannot_follow_is_refused_by_name(tail, message):
    with pytest.raises(af.AscforgeError, match=message):
        af.compile(
            model_of("(float[20,3] x, bool[20] m) => (float[] y)", "r = Compress<axis = 0>(x, m) " + tail)
        )


def boxes_and_scores(images, classes, count):
    rng = np.random.default_rng(count)
    boxes = rng.random((images, count, 2)).repeat(2, 0).reshape(images, 2, count, 2).transpose(0, 2, 1, 3)
    boxes = (boxes + rng.normal(0, 0.2, boxes.shape)).reshape(images, count, 4).astype(np.float32)
    return {"boxes": boxes, "scores": rng.normal(0, 1, (images, classes, count)).round(1).astype(np.float32)}


@pytest.mark.parametrize(
    ("shape", "most", "rest", "options"),
    [
        ((2, 3, 50), 4, "iou, nil", {}),
        ((1, 1, 150), 2**63 - 1, "iou", {"target": "950pr", "ub_bytes": 13000}),
        ((1, 2, 1), 1, "iou, nil", {}),
        ((1, 2, 30), 7, "nil", {"centred": 1}),
        ((1, 2, 30), 0, "iou", {}),
    ],
)
def test_non_max_suppression(shape, most, rest, options):
    images, classes, count = shape
    options = dict(options)
    model = model_of(
        f"(float[{images},{count},4] boxes, float[{images},{classes},{count}] scores) => (int64[N,3] y)",
        f"most = Constant<value = int64[1] {{{most}}}>() "
        f"y = NonMaxSuppression<center_point_box = {options.pop('centred', 0)}>(boxes, scores, most, {rest})",
    )
    agrees(model, boxes_and_scores(*shape), **options)


def detector():
    """One convolution gives 64 boxes with 3 scores each. The tail is the one that exporters write."""
    model = model_of(
        "(float[1,3,32,32] image) => (float[N,4] boxes, float[N] scores, int64[N] labels)",
        """c = Conv<strides = [4, 4]>(image, w)
        rows = Constant<value_ints = [1, 7, 64]>()  head = Reshape(c, rows)  p = Sigmoid(head)
        sizes = Constant<value_ints = [4, 3]>()  b, s = Split<axis = 1>(p, sizes)
        all = Transpose<perm = [0, 2, 1]>(b)
        picks = NonMaxSuppression<center_point_box = 1>(all, s, five, iou, iou)
        at = Gather<axis = 1>(picks, col)  first = Squeeze(all, zero)  boxes = Gather(first, at)
        scores = GatherND(s, picks)
        column = Slice(picks, one, two, one)  labels = Squeeze(column, one)""",
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(7, 3, 4, 4) * 0.3, "w"))
    return model


@pytest.mark.parametrize(("backend", "target"), [("sim", "950pr"), ("host", "a2")])
def test_a_detector_passes_diff(backend, target):
    assert_matches(detector(), against="onnxruntime", backend=backend, target=target)


def test_expected_outputs_have_their_exact_length_and_a_wrong_length_fails():
    model, inputs = (
        model_of("(float[9] x) => (int64[1,N] y)", "y = NonZero(x)"),
        {"x": np.eye(9, dtype="f")[0]},
    )
    assert_matches(model, inputs, {"y": np.array([[0]])})
    with pytest.raises(AssertionError, match=r"y\.length"):
        assert_matches(model, inputs, {"y": np.array([[0, 0]])})


def test_a_build_folder_says_where_the_length_is(tmp_path):
    program, _ = agrees(detector(), {"image": normal(1, 3, 32, 32)})
    program.save(tmp_path)
    outputs = json.loads((tmp_path / "manifest.json").read_text())["outputs"]
    assert [(x["name"], x["shape"], x.get("lengths")) for x in outputs] == [
        ("boxes", [15, 4], ["boxes.length", None]),
        ("scores", [15], ["boxes.length"]),
        ("labels", [15], ["boxes.length"]),
        ("boxes.length", [], None),
    ]
    assert "if (index == 2 && axis == 0) return 3;" in (tmp_path / "src/tensors.h").read_text()
