"""grad, value_and_grad, stop_gradient and autocast, as users call them."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import ascforge as af
from ascforge import AscforgeError
from ascforge.compiler.frontend.tracer import Function

EXAMPLES = Path(__file__).parents[2] / "examples"


def f32(*values):
    return np.array(values, np.float32)


def test_prelu_takes_the_slope_at_zero():
    dx, dw = af.grad(lambda x, w: af.sum(af.prelu(x, w)), argnums=(0, 1))(f32(-2, 0, 3), f32(0.25))
    assert (dx.tolist(), dw.tolist()) == ([0.25, 0.25, 1], [-2])


def test_ceil_gives_zeros_and_adds_no_node():
    assert af.grad(lambda x: af.sum(af.ceil(x)))(f32(-1.2, 3)).tolist() == [0, 0]
    gradient = af.grad(lambda x: af.sum(x * af.ceil(x)))
    assert gradient(f32(-1.2, 2.5)).tolist() == [-1, 3]
    assert {node.op for node in gradient.trace_example([f32(1, 2)]).graph.nodes} <= {
        "input",
        "ceil",
        "const",
        "mul",
    }


def test_the_backward_pass_of_a_scaled_prelu_takes_two_kernels_at_most():
    x, row = np.ones((64, 256), np.float32), np.ones(256, np.float32)
    gradient = af.grad(lambda x, s, b, w, g: af.sum(af.prelu(x * s + b, w) * g), argnums=(0, 1, 2, 3))
    assert len(gradient.compile(x, row, row, row, x).kernels) <= 2


def test_value_aux_and_nested_arguments():
    def loss(weights, x):
        scaled = x * weights["w"][0]
        return af.sum(scaled + af.stop_gradient(weights["b"]) * weights["b"]), scaled

    (value, aux), gradients = af.value_and_grad(loss, has_aux=True)(
        {"w": [f32(2, 3)], "b": f32(5, 6)}, f32(1, -1)
    )
    assert (float(value), aux.tolist()) == (60, [2, -3])
    assert (gradients["w"][0].tolist(), gradients["b"].tolist()) == ([1, -1], [5, 6])


def test_only_the_chosen_argument_counts_when_a_tensor_is_passed_twice():
    twice = af.jit(lambda x: af.grad(lambda a, b: af.sum(a * b * x))(x, x))
    assert twice(f32(2, 3)).tolist() == [4, 9]


def test_a_second_derivative_of_a_python_float():
    assert af.grad(af.grad(lambda x: x * x * x))(2.0) == 12


def test_the_gradient_of_a_rolled_loop():
    def loss(x):
        y = af.tensor(x.shape, x.dtype)
        for top in af.loop(0, 5, 2):
            y[top:] = x[top : top + 2] * x[top : top + 2]
        return af.sum(y)

    assert af.grad(loss)(f32(1, 2, 3, 4, 5)).tolist() == [2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    ("gradient", "argument", "message"),
    [
        (af.grad(lambda x: x), f32(1, 2), r"returns f32\[2\]; return one float"),
        (af.grad(af.sum), np.arange(3), r"i64\[3\] has no gradient"),
        (af.grad(af.sum, argnums=4), f32(1), "argnums is 4 but there are 1"),
        (af.grad(af.sum, has_aux=True), f32(1), "returns no pair"),
    ],
)
def test_refusals(gradient, argument, message):
    with pytest.raises(AscforgeError, match=rf"test_grad.py:\d+: grad: .*{message}"):
        gradient(argument)


def test_autocast_follows_each_policy():
    def model(x, w, index):
        with af.autocast(af.DT_BF16):
            product = x @ x.T
            inside = product, af.prelu(product, w), af.ceil(x), af.softmax(product, 1), index + 1
            with af.autocast(None):
                return *inside, x + x

    arguments = np.ones((4, 8), np.float32), np.ones(4, np.float32), np.arange(3, dtype=np.int32)
    dtypes = [str(node.dtype) for node in Function(model).trace_example(arguments).graph.outputs.values()]
    assert dtypes == ["bf16", "bf16", "f32", "f32", "i32", "f32"]


def test_autocast_around_a_call_compiles_it_anew():
    model, x = af.jit(lambda x: (x * x, af.matmul(x, x, af.DT_FP32))), np.ones((16, 16), np.float32)
    with af.autocast(af.DT_FP16):
        assert [y.dtype for y in model(x)] == [np.float16, np.float32]
    assert [y.dtype for y in model(x)] == [np.float32, np.float32]


def test_autocast_gives_gradients_in_the_type_of_the_argument():
    @af.autocast(af.DT_FP16)
    def loss(w, x):
        return af.mean(af.relu(x @ w))

    w, x = np.random.default_rng(0).uniform(0.1, 1, (2, 16, 16)).astype(np.float32)
    gradient = af.grad(loss)(w, x)
    assert gradient.dtype == np.float32
    np.testing.assert_allclose(gradient, x.T @ np.ones((16, 16)) / 256, rtol=2e-3)


def test_training_follows_pytorch_for_50_steps():
    torch = pytest.importorskip("torch")
    nn, example = torch.nn.functional, runpy.run_path(str(EXAMPLES / "train_prelu_net.py"))
    weights = {
        name: torch.tensor(array, requires_grad=True) for name, array in example["initial_weights"]().items()
    }
    optimiser, levels = torch.optim.SGD(weights.values(), example["RATE"]), example["LEVELS"]
    losses = []
    for images, targets in example["batches"](50):
        x = nn.prelu(nn.conv2d(torch.tensor(images), weights["conv1"], padding=1), weights["slope1"])
        x = nn.avg_pool2d(x + (torch.ceil(x * levels) / levels - x).detach(), 2)
        x = nn.prelu(nn.conv2d(x, weights["conv2"], padding=1), weights["slope2"])
        loss = nn.cross_entropy(x.mean((2, 3)) @ weights["dense"] + weights["bias"], torch.tensor(targets))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    ours = list(example["train"](50))
    np.testing.assert_allclose(ours, losses, rtol=1e-3)
    assert ours[-1] < ours[0] / 2


def test_atan2_has_no_kink_on_the_axes():
    y, x = f32(0, 0, 2, -2, 0), f32(4, -4, 0, 0, 0)
    dy, dx = af.grad(lambda y, x: af.sum(af.atan2(y, x)), argnums=(0, 1))(y, x)
    np.testing.assert_allclose([dy, dx], [[0.25, -0.25, 0, 0, 0], [0, 0, -0.5, 0.5, 0]], atol=1e-6)
