"""Imported ops whose steps do not fit 16 bits, under `--amp`."""

import numpy as np
import onnxruntime
import pytest
from graph_tools import normal
from onnx_tools import assert_outputs, one_node, parse, run_imported

import ascforge as af
from ascforge.compiler.frontend.onnx import import_onnx
from ascforge.compiler.passes.autocast import autocast
from ascforge.ir.dtypes import DType
from ascforge.runtime.reference import run_graph

LARGE = np.abs(normal(2, 4, 7, 6)) * 1e4
BYTES = np.random.default_rng(0).integers(0, 256, (40, 40), np.uint8)
MANY = np.arange(3001)


def run_mixed(model, feed, dtype=DType.F16):
    return list(run_graph(autocast(import_onnx(model), dtype), feed).values())


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
@pytest.mark.parametrize(
    ("op_type", "operands", "options"),
    [
        ("LRN", [LARGE], {"size": 3}),
        ("LpPool", [LARGE], {"kernel_shape": [2, 2]}),
        ("LpNormalization", [LARGE], {}),
        ("MeanVarianceNormalization", [LARGE], {}),
        ("ReduceL1", [LARGE], {}),
        ("ReduceLogSum", [LARGE], {}),
        ("ReduceLogSumExp", [np.zeros(70_000, np.float32)], {}),
        ("ReduceSumSquare", [LARGE], {}),
        ("DequantizeLinear", [np.int32([100_001]), np.float32(1e-3)], {}),
        ("DynamicQuantizeLinear", [LARGE], {"outputs": 3}),
        ("QuantizeLinear", [LARGE, np.float32(99)], {}),
        ("MatMulInteger", [BYTES, BYTES], {}),
        ("ConvInteger", [BYTES[None, None], BYTES[None, None, :3, :3]], {}),
        ("TopK", [normal(3001), [3]], {"outputs": 2}),
        ("GridSample", [LARGE, normal(2, 3, 3, 2)], {}),
        ("OneHot", [np.array([-2]), [3001], [0, 1]], {}),
        ("ScatterElements", [np.zeros(2, np.int64), MANY // 2050, MANY], {}),
    ],
)
def test_an_op_gives_its_f32_result(op_type, operands, options, dtype):
    model, feed = one_node(op_type, *operands, **options)
    assert_outputs(run_mixed(model, feed, dtype), run_imported(model, feed))


def test_a_spelled_out_norm_does_not_overflow():
    model = parse("""g (float[2, 4, 7, 6] x) => (float[2, 4, 7, 6] y)
        <float two = {2}, float epsilon = {1e-6}, int64[1] last = {-1}> {
        s = Pow(x, two)  m = ReduceMean(s, last)  v = Add(m, epsilon)  r = Sqrt(v)  y = Div(x, r) }""")
    assert_outputs(run_mixed(model, {"x": LARGE}), run_imported(model, {"x": LARGE}), rtol=2e-3)


def test_rotary_angles_keep_their_positions():
    model = parse("""g (int64[1, 3001] at) => (float[2, 3001] y) <float[2, 1] speeds = {1, 0.1}> {
        p = Cast<to = 1>(at)  angles = MatMul(speeds, p)  y = Sin(angles) }""")
    feed = {"at": MANY[None]}
    assert_outputs(run_mixed(model, feed), run_imported(model, feed))


def test_a_product_after_a_wide_op_is_narrow_again():
    model = parse("""g (float[1, 2, 2] x) => (float[1, 2, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
        n = LRN<size = 1>(x)  p = MatMul(n, w)  y = Tanh(p) }""")
    dtypes = {node.op: node.dtype for node in autocast(import_onnx(model), DType.F16).nodes}
    assert (dtypes["div"], dtypes["matmul"], dtypes["tanh"]) == (DType.F32, DType.F16, DType.F16)


def test_mean_variance_norm_of_f16_neither_overflows_nor_cancels():
    x = np.float16([1000, 1001]).reshape(2, 1, 1, 1)
    assert run_imported(*one_node("MeanVarianceNormalization", x))[0].ravel().tolist() == [-1, 1]


LEFT_PADDED = np.tri(4, dtype=bool) & (np.arange(4) >= 1)
ROWS = np.float32([[0, 0, 0, 0], [1, -2, 3, 1], [2, 2, -1, 0.5], [0.5, 1, 1, -3]])
PUSHED_OUT_OF_RANGE = {
    "a mask that is selected": "b = Where(m, zero, lowest) s = Add(x, b) p = Softmax(s) y = MatMul(p, x)",
    "a mask that is multiplied": """f = Cast<to=1>(m) g = Sub(one, f) b = Mul(g, lowest) t = Transpose(b)
        u = Transpose<perm=[1, 0]>(t) s = Add(x, u) p = Softmax(s) y = MatMul(p, x)""",
    "masked scores that are scaled": "s = Where(m, x, lowest) h = Div(s, big) y = Softmax(h)",
    "factors that each fit": "a = Mul(x, big) b = Mul(a, big) d = Div(b, big) y = Div(d, big)",
    "small factors": "a = Mul(x, tiny) b = Mul(a, tiny) c = Abs(b) d = Div(c, tiny) y = Div(d, tiny)",
    "a large product": "a = Mul(x, big) b = MatMul(a, a) c = Div(b, big) y = Div(c, big)",
    "an epsilon that is added": "a = Abs(x) s = ReduceMax<axes=[1]>(a) d = Add(s, epsilon) y = Div(x, d)",
    "an epsilon as a floor": "a = Abs(x) d = Max(a, epsilon) r = Sqrt(d) i = Reciprocal(r) y = Mul(x, i)",
}


def with_constants(nodes):
    return parse(
        f"""g (float[4, 4] x, bool[4, 4] m) => (float[4, 4] y) <float zero = {{0}}, float one = {{1}},
        float lowest = {{-3.4028235e38}}, float big = {{1000}}, float tiny = {{1e-4}},
        float epsilon = {{1e-12}}> {{ {nodes} }}""",
        opset=17,
    )


@pytest.mark.parametrize("amp", ["f16", "bf16"])
@pytest.mark.parametrize("case", PUSHED_OUT_OF_RANGE)
def test_a_value_that_constants_push_out_of_range_is_not_narrowed(case, amp):
    model, inputs = with_constants(PUSHED_OUT_OF_RANGE[case]), {"x": ROWS, "m": LEFT_PADDED}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(af.compile(model, amp=amp).run(inputs)["y"], expected, rtol=0.03, atol=0.03)


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Where(m, x, lowest) p = Softmax(s)",
        "a = Abs(x) d = Add(a, epsilon) p = Div(x, d)",
        "a = Mul(x, big) s = Sigmoid(a) p = Mul(x, s)",
        "a = Mul(x, big) b = Mul(a, big) p = Tanh(b)",
    ],
)
def test_a_value_that_is_back_in_range_is_narrowed_again(nodes):
    graph = autocast(import_onnx(with_constants(f"{nodes} y = MatMul(p, x)")), DType.F16)
    assert [node.dtype for node in graph.nodes if node.op == "matmul"] == [DType.F16]


def test_the_autocast_context_follows_a_mask_too():
    @af.jit
    @af.autocast()
    def attend(x, visible):
        return af.softmax(x + af.where(visible, 0.0, -3e38), -1)

    np.testing.assert_allclose(attend(ROWS, LEFT_PADDED)[0], 0.25)
