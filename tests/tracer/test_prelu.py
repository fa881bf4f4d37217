"""prelu and tile shapes, as PyPTO's page gives them."""

import re

import ml_dtypes
import numpy as np
import pytest

import ascforge as pypto
from ascforge import AscforgeError
from ascforge.compiler.frontend.tracer import Function, nodes


@pytest.fixture(autouse=True)
def no_tile():
    yield
    pypto.set_vec_tile_shapes()


def expected(x, w):
    return np.where(x >= 0, x, x * w.reshape((-1,) + (1,) * (x.ndim - 2)))


@pytest.mark.parametrize(
    ("values", "weights", "result"),
    [
        ([-2.0, 1.0, -3.0, 0.5], [0.25], [-0.5, 1, -0.75, 0.5]),
        ([[-2.0, 1.0, -3.0], [0.5, -1.0, 2.0]], [0.25, 0.5, 0.1], [[-0.5, 1, -0.3], [0.5, -0.5, 2]]),
    ],
)
def test_the_examples_of_the_page_run_through_a_kernel(values, weights, result, monkeypatch):
    graphs, run = [], nodes._runner
    monkeypatch.setattr(nodes, "_runner", lambda graph, arrays: graphs.append(graph) or run(graph, arrays))
    out = pypto.prelu(pypto.tensor(values, pypto.DT_FP32), pypto.tensor(weights, pypto.DT_FP32))
    np.testing.assert_allclose(out.numpy(), result, rtol=1e-6)
    assert [node.op for node in graphs[0].nodes] == ["input", "input", "prelu"]
    assert "-0.5" in str(out)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(7,), (3, 5), (2, 3, 5), (2, 3, 3, 3)])
def test_the_channel_is_axis_1(shape, dtype):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=shape).astype(dtype), rng.normal(size=shape[1:2] or 1).astype(dtype)
    out = pypto.jit(pypto.prelu)(x, w)
    assert out.dtype == dtype
    np.testing.assert_array_equal(out, expected(x, w))


def test_either_name_of_the_first_parameter_and_the_method():
    x, w = pypto.tensor([-4.0]), pypto.tensor([0.5])
    results = pypto.prelu(self=x, weight=w), pypto.prelu(input=x, weight=w), x.prelu(w)
    assert [float(result) for result in results] == [-2, -2, -2]


@pytest.mark.parametrize(
    ("x", "w", "message"),
    [
        (([2, 4],), ([3],), r"weight has 3 elements but axis 1 of f32\[2,4\] has 4; pass 4 weights"),
        (([2, 4],), ([1],), r"weight has 1 element but axis 1 of f32\[2,4\] has 4"),
        (([4],), ([4],), r"rank-1 input f32\[4\] takes 1; pass 1 weight"),
        (([2, 4],), ([1, 4],), r"has rank 2; pass a rank-1 weight of shape \[4\]"),
        (([1, 2, 3, 4, 5],), ([2],), "has rank 5; reshape it to rank 1 to 4"),
        ((1.0,), ([1],), "has rank 0"),
        (([0, 4],), ([4],), "is empty"),
        (([2, 4], pypto.DT_FP16), ([4],), "differ in dtype"),
        (([2, 4], pypto.DT_INT32), ([4], pypto.DT_INT32), "cast it to one of f32, f16, bf16"),
        (([2, 4], None, "x", pypto.TileOpFormat.TILEOP_NZ), ([4],), "NZ format"),
        (([2, 4],), ([4], None, "w", pypto.TileOpFormat.TILEOP_NZ), "NZ format"),
    ],
)
def test_each_constraint_has_its_refusal(x, w, message):
    with pytest.raises(AscforgeError, match=rf"^test_prelu.py:\d+: prelu: .*{message}"):
        pypto.prelu(pypto.tensor(*x), pypto.tensor(*w))


def tiled(tile, **options):
    @pypto.jit(**options)
    def kernel(x, w):
        pypto.set_vec_tile_shapes(*tile)
        return pypto.prelu(x, w)

    return kernel


def data(*shape):
    rng = np.random.default_rng(0)
    return rng.standard_normal(shape, np.float32), rng.standard_normal(shape[1], np.float32)


@pytest.mark.parametrize("tile", [(192, 128), (45, 1024)])
def test_a_tile_that_the_page_allows_compiles_and_is_right(tile):
    x, w = data(2 * tile[0] + 3, tile[1])
    np.testing.assert_array_equal(tiled(tile)(x, w), expected(x, w))


@pytest.mark.parametrize(
    ("tile", "total"),
    [((46, 1024), "46*1024*4 + 1024/8 + 8192 = 196736"), ((2, 65536), "2*65536*4 + 65536/8 + 8192 = 540672")],
)
def test_a_forbidden_tile_is_refused_with_the_sum_and_a_tile_that_fits(tile, total):
    x, w = data(*tile)
    with pytest.raises(
        AscforgeError, match=rf"test_prelu.py:\d+: prelu: .*{re.escape(total)}.*196608"
    ) as caught:
        tiled(tile)(x, w)
    advised = map(int, re.search(r"set_vec_tile_shapes\((\d+), (\d+)\)", str(caught.value)).groups())
    np.testing.assert_array_equal(tiled(tuple(advised))(x, w), expected(x, w))


def test_the_rule_takes_the_clamped_tile_and_the_targets_ub():
    assert len(tiled((4096, 4096)).compile(*data(8, 64)).kernels) == 1
    assert len(tiled((46, 1024), target="950pr").compile(*data(46, 1024)).kernels) == 1


def test_a_tile_must_cover_the_rank_and_be_positive():
    with pytest.raises(AscforgeError, match=r"the tile \[8\] has 1 entries but this op works on 2 axes"):
        tiled((8,))(*data(4, 4))
    with pytest.raises(AscforgeError, match="give positive lengths"):
        tiled((0, 8))(*data(4, 4))


def test_each_op_records_the_setting_of_its_moment():
    def kernel(x):
        first = pypto.exp(x)
        pypto.set_vec_tile_shapes(2, 64, 4)
        with pypto.options(vec_tile_shapes=[1, 1, 8]):
            second = pypto.abs(first)
        return pypto.sum(pypto.sqrt(second), 1)

    graph = Function(kernel).trace_example([np.zeros((6, 5, 16), np.float32)]).graph
    tiles = {node.origin.op: node.origin.tile for node in graph.nodes if node.inputs}
    assert tiles == {"exp": None, "abs": (1, 1, 8), "sqrt": (2, 5, 4), "sum": (2, 4)}
