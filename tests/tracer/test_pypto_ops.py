"""The ops that only PyPTO's names reach, against NumPy and PyTorch."""

import ml_dtypes
import numpy as np
import pytest

import ascforge as af
from ascforge import AscforgeError
from ascforge.compiler.frontend.tracer import Function
from ascforge.runtime.reference import run_graph

RNG = np.random.default_rng(0)
EDGES = np.float32([0, -0.0, 1, -1, 0.3, -2.5, 1e-30, 3e30, np.inf, -np.inf, np.nan])
X = RNG.standard_normal((4, 8), np.float32)


def computed(function, *arrays):
    """By the reference, which takes no time to compile."""
    graph = Function(function).trace_example(arrays).graph
    outputs = list(run_graph(graph, dict(zip(graph.inputs, arrays, strict=True))).values())
    return outputs[0] if len(outputs) == 1 else outputs


def integers(dtype, count=40):
    info = np.iinfo(dtype)
    drawn = RNG.integers(info.min, info.max, count, dtype)
    return np.concatenate([drawn, np.array([info.min, info.max, 0, 1], dtype)])


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        *(("atan", np.arctan), ("asin", np.arcsin), ("acos", np.arccos), ("cbrt", np.cbrt)),
        *(("atan2", np.arctan2), ("hypot", np.hypot)),
    ],
)
def test_curves(name, oracle):
    operands = np.meshgrid(EDGES, EDGES)[: oracle.nin]
    with np.errstate(all="ignore"):
        wanted = oracle(*operands)
    np.testing.assert_allclose(computed(lambda *x: getattr(af, name)(*x), *operands), wanted, rtol=3e-6)


def test_signs():
    a, b = np.meshgrid(EDGES[:-1], EDGES[:-1])
    assert computed(lambda a, b: af.copysign(a, b), a, b).tobytes() == np.copysign(a, b).tobytes()
    np.testing.assert_array_equal(computed(af.signbit, a), np.signbit(a))


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint8, np.int64])
def test_gcd(dtype):
    a, b = np.meshgrid(integers(dtype) // 6 * 3, integers(dtype) // 6 * 3)
    np.testing.assert_array_equal(computed(af.gcd, a, b), np.gcd(a, b))


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.int64, np.int8, np.uint16, np.uint32]
)
def test_bytes(dtype):
    octets = RNG.integers(0, 256, 4096, np.uint8)
    with np.errstate(all="ignore"):
        x = octets.view(dtype)
        x = np.concatenate([x[x == x], (EDGES[:-1] if "float" in x.dtype.name else EDGES[:4]).astype(dtype)])
    assert computed(af.pack, x).tobytes() == x.tobytes()
    assert computed(lambda b: af.unpack(b, x.dtype), x.view(np.uint8)).tobytes() == x.tobytes()
    assert computed(lambda x: af.view(x, dtype=af.DT_INT8), x).tobytes() == x.tobytes()


@pytest.mark.parametrize("mode", ["FLOOR", "CEIL", "TRUNC", "ROUND", "ODD"])
@pytest.mark.parametrize("source", [np.float32, np.int32])
def test_rounding_to_half(mode, source):
    every = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float64)
    x = np.concatenate([every[:-1], *(every[:-2] + np.diff(every[:-1]) * part for part in (0.25, 0.5, 0.75))])
    x = np.concatenate([x, -x, [7e4, -7e4]]).astype(source)
    below, above = np.searchsorted(every, abs(x), "right") - 1, np.searchsorted(every, abs(x))
    away = {
        "FLOOR": x < 0,
        "CEIL": x > 0,
        "TRUNC": False,
        "ROUND": (abs(x) - every[below] >= every[above] - abs(x)) | (abs(x) > 65520),
        "ODD": below % 2 == 0,
    }[mode]
    rounded = computed(lambda x: af.cast(x, af.DT_FP16, af.CastMode[f"CAST_{mode}"]), x)
    np.testing.assert_array_equal(rounded, np.sign(x) * every[np.where(away, above, below)])


@pytest.mark.parametrize(
    ("ours", "oracle"),
    [
        (lambda x: af.triu(x, 1), lambda x: np.triu(x, 1)),
        (lambda x: (x + 0).tril_(-1), lambda x: np.tril(x, -1)),
        (lambda x: af.gathermask(x, 5), lambda x: x[:, 2::4]),
        (lambda x: af.deinterleave(x, -x)[1], lambda x: np.hstack([x, -x])[:, 1::2]),
        (lambda x: af.concat(af.interleave(x, -x), 1), lambda x: np.stack([x, -x], 2).reshape(4, 16)),
        (lambda x: af.fillpad(af.view(x, [5, 9]), value=7.0), lambda x: np.pad(x, (0, 1), constant_values=7)),
        (lambda x: af.one_hot(af.argmax(x), 8), lambda x: np.eye(8)[x.argmax(1)]),
        (lambda x: af.argsort(x, 0, True), lambda x: np.argsort(-x, 0)),
        (lambda x: (x + 0).axpy_(x, 2.0), lambda x: x * 3),
        (lambda x: af.expand_exp_dif(x, x[:1]), lambda x: np.exp(x - x[:1])),
        (lambda x: af.ceil_div((x * 9).cast(af.DT_INT32), -4), lambda x: np.ceil(np.trunc(x * 9) / -4)),
        (lambda x: af.var(x, 1, 0.0, True), lambda x: x.var(1, keepdims=True)),
        (lambda x: x.where(x > 0, 2.0), lambda x: np.where(x > 0, x, 2)),
        (
            lambda x: af.quantize(x, x[:, 0] * 99, af.DT_INT8, -1),
            lambda x: np.rint(x * (x[:, :1] * 99)).clip(-128, 127),
        ),
        (
            lambda x: af.dequantize(x.cast(af.DT_INT8), x[0], af.DT_FP32, -2, x[1]),
            lambda x: (np.trunc(x) - x[1]) * x[0],
        ),
        (
            lambda x: af.matmul(x, x, af.DT_FP32, b_trans=True, extend_params={"scale": 1 + 2**-10 + 2**-11}),
            lambda x: x @ x.T * (1 + 2**-10),
        ),
    ],
)
def test_in_kernels(ours, oracle):
    np.testing.assert_allclose(af.jit(ours)(X), oracle(X), rtol=1e-5, atol=1e-6)


def test_scatters():
    torch = pytest.importorskip("torch")
    x, at = torch.from_numpy(X), torch.tensor([[3, 0, 3], [1, 2, 0]])
    for ours, wanted in [
        (lambda x, at: af.scatter(x, 0, at, 2.0), x.scatter(0, at, 2.0)),
        (lambda x, at: af.scatter(x, 1, at, x, reduce="add"), x.scatter_add(1, at, x)),
        (
            lambda x, at: af.index_add(x, 1, at[0], x[:, :3], alpha=2),
            x.index_add(1, at[0], x[:, :3], alpha=2),
        ),
        (
            lambda x, at: af.index_put_(x, (at[0], at[1]), x[0, :3], True),
            x.index_put((at[0], at[1]), x[0, :3], True),
        ),
    ]:
        np.testing.assert_allclose(computed(ours, X, at.numpy()), wanted, rtol=1e-6)


def test_atomic_add_sums_over_a_loop():
    def kernel(x, y):
        for i in af.loop(4):
            af.atomic_add(x[i : i + 1], [1, 0], y)

    np.testing.assert_allclose(computed(kernel, X, np.ones((2, 8), np.float32))[1], X.sum(0) + 1, rtol=1e-5)


def test_top_k_of_each_block_rolls():
    def kernel(x, y):
        for i in af.loop(0, 4, 2):
            y[i : i + 2] = af.topk(x[i : i + 2], 8)[0]

    traced = Function(kernel).trace_example([X, X])
    np.testing.assert_array_equal(run_graph(traced.graph, {"x": X})["y"], -np.sort(-X))
    assert not traced.notes


def test_random_tensors_follow_philox():
    """The words are Random123's known answer for a key and a counter of zero."""
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
    np.testing.assert_array_equal(af.uniform([4], [0], [0, 0], [1], af.DT_FP32), words % 2**23 / 2**23)
    drawn = af.normal([99, 101], [5], [0, 7], [1], af.DT_FP32).numpy()
    assert abs(drawn.mean()) < 0.03 and abs(drawn.std() - 1) < 0.03


def test_paged_rows_and_online_softmax():
    def attend(cache, tokens, table):
        rows = af.experimental.gather_in_ub(cache, tokens, table, 2, -2)
        parts = [(af.experimental.online_softmax(half, 0.5), half) for half in (rows[:2], rows[2:])]
        states = [x for (_, top, total), _ in parts for x in (top, total, total)]
        top, total, _ = af.experimental.online_softmax_update(*states)
        return top + af.log(total)

    found = computed(attend, X, np.int32([[0, 3, 2]]), np.int32([[1, 0]]))
    np.testing.assert_allclose(found[0], np.log(np.exp(X[[2, 1, 0]] * 0.5).sum(0)), rtol=1e-5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: af.gcd(x, x), "gcd: f32.* is not supported"),
        (lambda x: af.scatter(x, 0, x, 1.0), "scatter: f32.* is not supported"),
        (lambda x: af.gathermask(x[:, :6], 3), "a multiple of 4"),
        (lambda x: af.unpack(af.pack(x)[:3], af.DT_FP16), "3 bytes"),
        (lambda x: af.index_add(x, 0, af.arange(3), x), "one index for each slice"),
    ],
)
def test_refusals(mistake, message):
    with pytest.raises(AscforgeError, match=message):
        computed(mistake, X)
