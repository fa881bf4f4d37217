"""Imported ops whose steps do not fit 16 bits, under `--amp`."""

import numpy as np
import pytest
from graph_tools import normal
from onnx_tools import assert_outputs, one_node, parse, run_imported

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
