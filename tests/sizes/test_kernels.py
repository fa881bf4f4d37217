"""One build for a range of sizes, against NumPy and PyTorch at sizes that leave tails."""

import numpy as np
import pytest
from graph_tools import graph_of, normal

from ascforge.compiler.pipeline import compile_graph
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.sizes import bind, dim
from ascforge.ir.target import find_target
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.sim import run_sim

N, S, P = dim("N", 1, 5), dim("S", 1, 300), dim("P", 0, 40)
H, W = dim("H", 5, 70), dim("W", 5, 90)
WEIGHTS, FILTERS = normal(48, 80) / 7, normal(20, 3, 3, 3) / 5


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def convolve(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3)
    )
    return np.einsum("nchwij,ocij->nohw", windows, w)


def conv(x, w, stride=1):
    return x.op(
        "conv", x.builder.const(w), strides=(stride,) * 2, dilations=(1, 1), pads=((1, 1), (1, 1)), groups=1
    )


def same_conv(x):
    """TensorFlow's padding at a stride of 2, which is one pixel less before an even axis."""
    totals = [(n + 1) // 2 * 2 + 1 - n for n in x.shape[2:]]
    pads = tuple((total // 2, total - total // 2) for total in totals)
    return x.op("conv", x.builder.const(FILTERS), strides=(2, 2), dilations=(1, 1), pads=pads, groups=1)


def pool(x):
    return x.op("max_pool", sizes=(2, 2), strides=(2, 2), dilations=(1, 1), pads=((0, 0), (0, 0)))


def pooled(x):
    h, w = x.shape[2] // 2, x.shape[3] // 2
    return x[..., : 2 * h, : 2 * w].reshape(*x.shape[:2], h, 2, w, 2).max((3, 5))


def dense(x):
    return x.op("matmul", x.builder.const(WEIGHTS))


CASES = {
    "broadcast": ([(N, S, 24), (S, 1)], lambda x, y: x * y + 1, lambda x, y: x * y + 1),
    "softmax": ([(N, 3, S)], lambda x: x.op("softmax", axes=(2,)), lambda x: softmax(x, 2)),
    "mean": ([(N, S, 7)], lambda x: x.reduce("mean", [0, 1]), lambda x: x.mean((0, 1), keepdims=True)),
    "transpose": ([(H, W)], lambda x: x.transpose([1, 0]) + 1, lambda x: x.T + 1),
    "concat": (
        [(N, P, 16), (N, S, 16)],
        lambda past, new: past.op("concat", new, axis=1),
        lambda past, new: np.concatenate([past, new], 1),
    ),
    "last_row": (
        [(N, S, 9)],
        lambda x: x.slice(1, x.shape[1] - 1, 1) * x.shape[1],
        lambda x: x[:, -1:] * x.shape[1],
    ),
    "empty": (
        [(N, P)],
        lambda x: x.builder.op("concat", x.reduce("sum", [1]), x, axis=1),
        lambda x: np.concatenate([x.sum(1, keepdims=True), x], 1),
    ),
    "positions": (
        [(N, S)],
        lambda x: x + x.builder.iota(x.shape[1], DType.F32),
        lambda x: x + np.arange(x.shape[1]),
    ),
    "dense": ([(N, S, 48)], lambda x: dense(x).op("relu"), lambda x: np.maximum(x @ WEIGHTS, 0)),
    "free_depth": ([(H, W), (W, S)], lambda a, b: a.op("matmul", b), np.matmul),
    "conv": (
        [(2, 3, H, W)],
        lambda x: pool(conv(x, FILTERS).op("relu")),
        lambda x: pooled(np.maximum(convolve(x, FILTERS), 0)),
    ),
    "strided": (
        [(N, 3, H, 16)],
        lambda x: conv(x, FILTERS, 2),
        lambda x: convolve(x, FILTERS)[..., ::2, ::2],
    ),
    "same_padding": (
        [(1, 3, H, W)],
        same_conv,
        lambda x: convolve(x, FILTERS)[..., 1 - x.shape[2] % 2 :: 2, 1 - x.shape[3] % 2 :: 2],
    ),
}
SIZES = [
    {"N": 1, "S": 1, "P": 0, "H": 5, "W": 5},
    {"N": 5, "S": 300, "P": 40, "H": 70, "W": 90},
    {"N": 1, "S": 17, "P": 1, "H": 7, "W": 89},
    {"N": 3, "S": 43, "P": 13, "H": 67, "W": 5},
    {"N": 1, "S": 257, "P": 0, "H": 33, "W": 17},
]


@pytest.mark.parametrize(("name", "target"), [(name, ("a2", "950pr")[i % 2]) for i, name in enumerate(CASES)])
@pytest.mark.usefixtures("short_search")
def test_one_build_serves_every_size(name, target):
    shapes, function, oracle = CASES[name]
    graph = graph_of(function, **{f"x{i}": TensorType(DType.F32, shape) for i, shape in enumerate(shapes)})
    variants = compile_graph(graph, find_target(target)).variants
    for sizes in SIZES:
        inputs = {f"x{i}": normal(*shape, seed=i) for i, shape in enumerate(bind(shapes, sizes))}
        program = variants.at(sizes)
        found = collect_outputs(program, run_sim(program, inputs))["y"]
        np.testing.assert_allclose(found, oracle(*inputs.values()), rtol=1e-4, atol=1e-4)
