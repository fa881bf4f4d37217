"""Composed ops keep their accuracy in kernels, under mixed precision too."""

import math

import numpy as np
import onnx.parser
import pytest

import ascforge as af

SIZES = np.float32([1e-30, 1e-7, 1e-3, 0.2, 0.3, 0.999, 1, 1.001, 3, 5, 9, 11, 30, 88, 5000, 1e20])
POINTS = np.concatenate([SIZES, -SIZES, np.float32([0, np.inf, np.nan])])
CURVES = {
    **{name: getattr(np, name) for name in ("exp2", "expm1", "log1p", "log2", "log10", "sinh", "cosh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_curve_is_accurate_relative_to_each_element(name):
    with np.errstate(all="ignore"):
        expected = CURVES[name](POINTS.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(getattr(af, name)(POINTS).numpy(), expected, rtol=2e-6, atol=1e-38)


@pytest.mark.parametrize("amp", [None, "f16"])
@pytest.mark.parametrize("divisor", [0.1, -3.0, 4.0, 0.0, None])
def test_float_remainders_are_exact(divisor, amp):
    x = np.float32([1, 6, 1e10, -1e10, 5, -0.3, 3e38, 0.05, np.inf])
    y = np.float32([0.1, -0.1, 3, 7, -5, 1e-20, 11, np.inf, 2] if divisor is None else divisor)

    @af.jit(amp=amp)
    def divide(x, y):
        y = y if divisor is None else divisor
        return x % y, af.fmod(x, y), x // y

    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(divide(x, np.asarray(y)), (x % y, np.fmod(x, y), x // y))


def test_log_softmax_keeps_a_tiny_log_probability():
    result = af.log_softmax(np.float32([[0, -30, -25]]), -1).numpy()
    np.testing.assert_allclose(result[0, 0], -(math.exp(-30) + math.exp(-25)), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (af.mish, [6, 15], [5.99993, 15]),
        (lambda x: af.avg_pool(x, 2), [[[60000, 50000]]], [[[55000]]]),
        (af.var, [300, -300], 180000),
        (lambda x: af.round(x, 2), [1000.126], [1000.13]),
        (lambda x: af.clip(x, 0, 5000), [4097.5], [4097.5]),
        (lambda x: af.cast(x, af.DT_INT32, af.CastMode.CAST_ROUND), [4096.5], [4097]),
        (lambda x: af.cumsum(x, 0), [2048, 1, 1], [2048, 2049, 2050]),
    ],
)
def test_mixed_precision_does_not_reach_inside_an_op(function, x, expected):
    for jitted in (af.jit(lambda x: function(x), amp="f16"), af.jit(af.autocast()(lambda x: function(x)))):
        np.testing.assert_allclose(jitted(np.float32(x)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "op", ["ReduceL2", "LpNormalization", "GlobalLpPool", "AveragePool<kernel_shape=[256]>"]
)
def test_mixed_precision_does_not_overflow_inside_an_imported_op(op):
    graph = f"g (float[1,2,256] x) => (float[?,?,?] y) {{ y = {op}(x) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {graph}')
    inputs = {"x": np.linspace(300, 400, 512, dtype=np.float32).reshape(1, 2, 256)}
    wide, narrow = (af.compile(model, amp=amp).run(inputs)["y"] for amp in (None, "f16"))
    np.testing.assert_allclose(narrow, wide, rtol=2e-3)


def test_gradients_at_ties_go_where_pytorch_sends_them():
    x = np.float32([0, 1, 1, 1, 0.5, -2])
    assert af.grad(lambda x: af.clip(x, 0, 1).sum())(x).tolist() == [1, 1, 1, 1, 1, 0]
    assert af.grad(lambda x: af.topk(x, 2)[0].sum())(x).tolist() == [0, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        ("Selu", [0, 1], [1.7580993, 1.050701]),
        ("Elu<alpha=0.5>", [0, 1], [0.5, 1]),
        ("Celu<alpha=-0.5>", [0, -0.5], [1, math.e]),
        ("HardSigmoid<alpha=0.25>", [-2, 0, 2], [0, 0.25, 0]),
        ("HardSwish", [-3, 0, 3], [0, 0.5, 1]),
        *((op, [0, 0], [0, 0]) for op in ("ReduceL1", "ReduceL2", "GlobalLpPool<p=3>")),
        ("LpPool<kernel_shape=[2], strides=[2]>", [0, 0, 3, 4], [0, 0, 0.6, 0.8]),
    ],
)
def test_an_imported_kink_has_pytorchs_gradient(op, x, expected):
    graph = f"g (float[1,1,{len(x)}] x) => (float[?,?,?] y) {{ y = {op}(x) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {graph}')
    inputs = {"x": np.float32([[x]])}
    inputs["grad_y"] = np.ones_like(af.compile(model).run(inputs)["y"])
    np.testing.assert_allclose(af.compile(model, grad=True).run(inputs)["grad_x"].ravel(), expected, 1e-6)
