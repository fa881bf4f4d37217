"""Scatter, sort, scan and the gather from a slab, against NumPy."""

import numpy as np
import pytest
from graph_tools import normal
from indexed_tools import calls, integers, ops_of, run
from program_tools import compiled

from ascforge.compiler.frontend.sorting import top_k
from ascforge.ir.dtypes import DType, TensorType, widen
from ascforge.ir.ops.scatter import scatter
from ascforge.ir.timing import time_program

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 3.4028235e38, -3.4028235e38, -np.nan, 1.0]
UFUNCS = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


@pytest.mark.parametrize(
    ("fold", "dtype", "shape", "axis", "count", "target"),
    [
        (None, "F16", (2, 3, 40, 20), 2, 5, "a2"),
        (None, "F32", (50, 3), 0, 300, "950pr"),
        (None, "BOOL", (7, 30), 1, 40, "a2"),
        (None, "I64", (9,), 0, 1, "a2"),
        (None, "F32", (3, 3000), 0, 2, "950pr"),
        ("add", "F32", (20, 70), 0, 600, "a2"),
        ("add", "BF16", (4, 6, 5), 1, 20, "950pr"),
        ("add", "I8", (10,), 0, 50, "a2"),
        ("add", "I64", (6, 2), 0, 9, "a2"),
        ("mul", "F32", (2, 8, 3), 1, 21, "950pr"),
        ("maximum", "F32", (9, 4), 0, 30, "a2"),
        ("minimum", "I32", (9, 4), 0, 30, "950pr"),
        ("maximum", "U32", (5,), 0, 7, "a2"),
    ],
)
def test_a_scatter_folds_its_repeats_or_keeps_the_last(fold, dtype, shape, axis, count, target):
    dtype, extent = DType[dtype], shape[axis]
    x = (normal(*shape) * 40).astype(np.int64 if dtype.is_integer else np.float32).astype(dtype.numpy)
    new = normal(*shape[:axis], count, *shape[axis + 1 :], seed=1) * (1 if fold == "mul" else 40)
    new = new > 0 if dtype is DType.BOOL else new.astype(np.int64 if dtype.is_integer else np.float32)
    new, at = new.astype(dtype.numpy), integers(-extent, extent, count, dtype=np.int64)
    if fold == "maximum" and dtype.is_float:
        new.flat[:3], x.flat[-1] = [np.nan, np.inf, -np.inf], np.nan
    (y,), _ = run(lambda x, at, new: scatter(x, at, new, axis, fold), target, x=x, at=at, new=new)
    expected = np.moveaxis(widen(x).copy(), axis, 0)
    with np.errstate(all="ignore"):
        for index, row in zip(at, np.moveaxis(widen(new), axis, 0), strict=True):
            expected[index] = UFUNCS[fold](expected[index], row) if fold else row
    expected = np.moveaxis(expected, 0, axis).astype(dtype.numpy)
    np.testing.assert_allclose(widen(y), widen(expected), rtol=1e-5, atol=1e-3 * dtype.is_float)


@pytest.mark.parametrize("fold", [None, "add"])
def test_updates_outside_the_axis_can_be_dropped(fold):
    x, new, at = (
        np.full((4, 2), 3, np.float32),
        np.full((5, 2), 2, np.float32),
        np.array([-1, 4, 2, 2**32, -9]),
    )
    (y,), _ = run(lambda x, at, new: scatter(x, at, new, 0, fold, drops=True), x=x, at=at, new=new)
    assert y[:, 0].tolist() == [3, 3, {None: 2, "add": 5}[fold], 3]


def test_a_scatter_reads_its_updates_through_views():
    def write(x, at, qkv):
        return scatter(x, at, qkv.slice(2, 16, 16).reshape((2, 1, 2, 8)).move_axis(2, 1).slice(0, 1, 1), 2)

    x, qkv = normal(1, 2, 9, 8), normal(2, 1, 48)
    (y,), program = run(write, x=x, at=np.array([4]), qkv=qkv)
    x[0, :, 4] = qkv[1, 0, 16:32].reshape(2, 8)
    assert np.array_equal(y, x)
    assert program.kernels[-1].reads == ("at", "qkv")


@pytest.mark.parametrize(
    ("dtype", "rows", "extent", "k", "target", "ub_bytes", "largest"),
    [
        ("F32", 5, 1, 1, "a2", None, True),
        ("F32", 70, 45, 7, "950pr", None, True),
        ("F16", 3, 700, 700, "a2", None, False),
        ("BF16", 2, 5000, 50, "950pr", None, True),
        ("F32", 2, 1500, 1499, "a2", 16384, False),
        ("F32", 1, 1100, 900, "950pr", 16384, True),
        ("I32", 2, 200, 30, "a2", None, True),
        ("U32", 1, 40, 40, "950pr", None, False),
        ("I64", 2, 50, 20, "a2", None, False),
        ("I8", 3, 300, 5, "a2", None, True),
    ],
)
def test_top_k_is_stable_and_ranks_nan_highest(dtype, rows, extent, k, target, ub_bytes, largest):
    dtype, rng = DType[dtype], np.random.default_rng(extent)
    if dtype.is_float:
        pool = np.concatenate([SPECIAL, rng.standard_normal(max(extent // 8, 1))])
    else:
        low, high = dtype.extremes
        pool = np.array([low, high, high - 1, low + 1, 0, 1, *rng.integers(low, high, 9)], dtype.numpy)
    with np.errstate(over="ignore"):
        x = rng.choice(pool, (rows, extent)).astype(dtype.numpy)
    (values, found), program = run(lambda x: tuple(top_k(x, 1, k, largest=largest)), target, ub_bytes, x=x)
    for row, got in zip(widen(x).tolist(), found, strict=True):
        keys = [(1, 0) if item != item else (0, item) for item in row]
        assert got.tolist() == sorted(range(extent), key=keys.__getitem__, reverse=largest)[:k]
    assert values.tobytes() == np.take_along_axis(x, found, 1).tobytes()
    assert ("merge_long_runs" in ops_of(program)) == bool(ub_bytes)
    assert "Sort32" in calls(program)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "target"),
    [
        ("F32", (19, 700), 1, "a2"),
        ("F16", (3, 50, 37), 1, "950pr"),
        ("BF16", (300, 2), 0, "a2"),
        ("F32", (1, 9001), 1, "950pr"),
        ("I32", (40, 5, 3), 1, "a2"),
        ("I64", (2, 70), 1, "a2"),
        ("I64", (9, 5), 0, "950pr"),
        ("U8", (4, 33), 1, "a2"),
    ],
)
def test_cumsum(dtype, shape, axis, target):
    dtype = DType[dtype]
    x = (
        normal(*shape, dtype=dtype)
        if dtype.is_float
        else integers(*dtype.extremes, *shape, dtype=dtype.numpy)
    )
    (y,), _ = run(lambda x: x.op("cumsum", axes=(axis,)), target, x=x)
    if dtype.is_float:
        exact = np.cumsum(x.astype(np.float64), axis)
        np.testing.assert_allclose(widen(y), exact, rtol=2**-8 * (dtype.size == 2), atol=1e-4)
    else:
        assert np.array_equal(y, np.cumsum(x, axis, x.dtype))


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "fold", "target"),
    [
        ("F32", (19, 70), 1, "minimum", "a2"),
        ("BF16", (3, 50, 37), 1, "maximum", "950pr"),
        ("I32", (90, 5), 0, "minimum", "a2"),
        ("F16", (1, 2100), 1, "maximum", "950pr"),
        ("U32", (2, 9), 1, "maximum", "a2"),
        ("BOOL", (40, 5, 3), 1, "minimum", "a2"),
    ],
)
def test_running_extremes_and_their_positions_are_those_of_pytorch(dtype, shape, axis, fold, target):
    torch, dtype, rng = pytest.importorskip("torch"), DType[dtype], np.random.default_rng(0)
    if dtype.is_float:
        x = np.round(normal(*shape) * 4)
        x.flat[rng.choice(x.size, 6)] = [np.nan, np.nan, np.nan, np.inf, -np.inf, -0.0]
    else:
        x = rng.choice(np.array([*dtype.extremes, 0, 1, 7, 8], np.int64), shape)
    x, name = x.astype(dtype.numpy), f"cum{fold[:3]}"
    found, _ = run(lambda x: (x.op(name, axes=(axis,)), x.op("cumarg", axes=(axis,), fold=fold)), target, x=x)
    for ours, theirs in zip(
        found, getattr(torch, name)(torch.tensor(x.astype(np.float64)), axis), strict=True
    ):
        np.testing.assert_array_equal(ours.astype(np.float64), theirs)


def test_a_running_sum_keeps_what_comes_before_an_infinity_and_the_sign_of_zero():
    x = np.array([[-0.0, -0.0, 1, np.inf, 1, -np.inf, 1]], np.float32)
    (y,), _ = run(lambda x: x.op("cumsum", axes=(1,)), x=x)
    np.testing.assert_array_equal(y, [[0, 0, 1, np.inf, np.inf, np.nan, np.nan]])
    assert np.signbit(y[0, :2]).all()


@pytest.mark.parametrize(
    ("dtype", "shape", "picked", "axis", "target"),
    [
        ("F32", (70, 90), (70, 61), 1, "a2"),
        ("F16", (3, 50, 7), (2, 400, 7), 1, "950pr"),
        ("F32", (900, 45), (100, 45), 0, "a2"),
        ("BF16", (4096, 19), (230, 19), 0, "950pr"),
        ("I32", (4200, 9), (500, 9), 0, "a2"),
        ("U8", (300,), (5000,), 0, "950pr"),
        ("F16", (1001, 19), (1001, 3), 1, "950pr"),
        ("F32", (301, 9, 3), (301, 2, 3), 1, "a2"),
    ],
)
def test_gather_elements_picks_from_a_slab(dtype, shape, picked, axis, target):
    x = integers(0, 200, *shape).astype(DType[dtype].numpy)
    at = integers(-shape[axis], shape[axis], *picked, dtype=np.int64)
    (y,), program = run(lambda x, at: x.op("gather_elements", at, axis=axis), target, x=x, at=at)
    assert np.array_equal(y, np.take_along_axis(x[: picked[0]] if axis else x, at, axis))
    assert "slab_gather" in ops_of(program)


@pytest.mark.parametrize("inner", [(), (3,)])
def test_a_gather_of_short_runs_picks_from_a_slab(inner):
    x, at = normal(130, 21, *inner), integers(-21, 21, 5, 9)
    (y,), program = run(lambda x, at: x.op("gather", at, axis=1), x=x, at=at)
    assert np.array_equal(y, x[:, at])
    assert "slab_gather" in ops_of(program)


def test_the_time_of_a_scatter_follows_its_updates_and_not_its_base():
    def kernel_us(rows, count):
        types = {"x": (DType.F32, (rows, 64)), "at": (DType.I32, (count,)), "new": (DType.F32, (count, 64))}
        inputs = {name: TensorType(*type) for name, type in types.items()}
        program = compiled(lambda x, at, new: scatter(x, at, new, 0, "add"), **inputs).program
        return time_program(program)[-1].estimated_us

    assert kernel_us(100_000, 64) == pytest.approx(kernel_us(100, 64), rel=0.2)
    assert kernel_us(100, 64_000) > 5 * kernel_us(100, 64)
