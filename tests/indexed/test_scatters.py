"""Each way to carry out a scatter, against plain loops, in both backends."""

import numpy as np
import pytest
from graph_tools import graph_of, normal
from host_tools import needs_compiler
from indexed_tools import integers, ops_of, run
from program_tools import compiled

from ascforge.compiler.frontend.scatter import scatter as scatter_rows
from ascforge.compiler.frontend.scatter import scatter_elements
from ascforge.compiler.passes import scatters
from ascforge.compiler.pipeline import compile_graph
from ascforge.driver.backends import launch_all
from ascforge.ir.dtypes import DType, widen
from ascforge.ir.ops.scatter import scatter
from ascforge.ir.target import find_target
from ascforge.runtime.launch import collect_outputs

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def drawn(dtype, shape, seed):
    x = normal(*shape, seed=seed)
    if dtype.is_float:
        x.flat[seed : 3 * 7 : 7] = [np.nan, np.inf, -np.inf]
        return x.astype(dtype.numpy)
    return (
        x > 0
        if dtype is DType.BOOL
        else (x * 2.0 ** (8 * dtype.size - 4)).astype(np.int64).astype(dtype.numpy)
    )


def wild_indices(extent, shape, dtype):
    """Repeated, negative and out of range, and for i64 some that are in range once they are narrowed."""
    at = integers(-extent - 2, extent + 2, *shape, dtype=dtype)
    at.flat[1::5] = 0
    at.flat[:2] = (2**32 + 1, -(2**32)) if dtype is np.int64 else (2**31 - 1, -(2**31))
    return at


def by_loop(x, at, new, axis, how):
    result, new = widen(x).copy(), widen(new)
    with np.errstate(all="ignore"):
        for own in np.ndindex(at.shape):
            if -x.shape[axis] <= at[own] < x.shape[axis]:
                place = (*own[:axis], at[own], *own[axis + 1 :])
                result[place] = UFUNCS[how](result[place], new[own]) if how in UFUNCS else new[own]
    return result.astype(x.dtype)


def assert_close(y, expected):
    if DType.of(y.dtype).is_float:
        np.testing.assert_allclose(
            widen(y), widen(expected), rtol=1e-5 if y.itemsize == 4 else 2**-7, atol=1e-5
        )
    else:
        assert np.array_equal(y, expected)


@pytest.mark.parametrize(
    ("how", "dtype", "shape", "picked", "axis", "target", "way"),
    [
        ("none", "F16", (2, 30, 37), (2, 41, 37), 1, "950pr", "slab_scatter"),
        ("none", "I64", (4100, 5), (150, 5), 0, "950pr", "slab_scatter"),
        ("none", "BOOL", (25, 70), (20, 61), 0, "950pr", "slab_scatter"),
        ("add", "BF16", (9, 130), (33, 130), 0, "950pr", "slab_scatter_add"),
        ("mul", "F32", (300, 12), (300, 90), 1, "950pr", "slab_scatter_mul"),
        ("max", "BF16", (20, 45), (20, 45), 0, "950pr", "slab_scatter_max"),
        ("min", "U32", (20, 45), (20, 45), 0, "950pr", "slab_scatter_min"),
        ("none", "BF16", (70, 8), (70, 3), 1, "a2", "select"),
        ("min", "F32", (3, 5, 41), (2, 4, 41), 0, "a2", "select"),
        ("add", "I8", (6, 50), (5, 50), 0, "a2", "select"),
        ("none", "F32", (40, 9), (30, 8), 0, "a2", "scatter"),
        ("add", "I32", (50,), (70,), 0, "950pr", "scatter_add"),
    ],
)
def test_a_scatter_of_elements(how, dtype, shape, picked, axis, target, way):
    x, new = drawn(DType[dtype], shape, 0), drawn(DType[dtype], picked, 1)
    at = wild_indices(shape[axis], picked, np.int32 if how == "max" else np.int64)

    def write(x, at, new):
        return scatter_elements(x, at, new, axis, how, drops=True)

    (y,), program = run(write, target, cores=2, x=x, at=at, new=new)
    assert_close(y, by_loop(x, at, new, axis, how))
    assert way in ops_of(program)
    assert way != "select" or not any("scatter" in op for op in ops_of(program))


@needs_compiler
def test_a_slab_on_the_host():
    x, new = drawn(DType.F32, (20, 45), 0), drawn(DType.F32, (20, 45), 1)
    inputs = {"x": x, "at": wild_indices(20, new.shape, np.int64), "new": new}
    program = compiled(
        lambda x, at, new: scatter_elements(x, at, new, 0, "max", drops=True), "950pr", **inputs
    ).program
    (y,) = collect_outputs(program, launch_all(program, inputs, "host")).values()
    assert_close(y, by_loop(*inputs.values(), 0, "max"))
    assert "slab_scatter_max" in ops_of(program)


@pytest.mark.parametrize(
    ("how", "dtype", "extent", "count", "zeros", "target", "way"),
    [
        ("add", "F16", 7, 19, True, "a2", "segment_sum"),
        ("add", "BF16", 13, 40, False, "950pr", "segment_sum"),
        ("max", "F32", 13, 5, True, "a2", "segment_max"),
        ("min", "F16", 4, 19, False, "950pr", "segment_min"),
        ("add", "BF16", 3, 7, False, "a2", "select"),
    ],
)
def test_rows_that_no_atomic_store_folds(monkeypatch, how, dtype, extent, count, zeros, target, way):
    monkeypatch.setattr(scatters, "_MANY_ELEMENTS", 0)
    monkeypatch.setattr(scatters, "_MOST_PAIRS", 200)
    x, new = drawn(DType[dtype], (2, extent, 515), 0), drawn(DType[dtype], (2, count, 515), 1)
    at = wild_indices(extent, (count,), np.int64)

    def write(x, at, new):
        return scatter_rows(x.full(0, x.shape) if zeros else x, [at], new, how, axis=1, drops=True)

    (y,), program = run(write, target, x=x, at=at, new=new)
    every = np.broadcast_to(at[:, None], new.shape)
    assert_close(y, by_loop(np.zeros_like(x) if zeros else x, every, new, 1, how))
    assert way in ops_of(program)


def test_scatters_by_the_same_indices_look_for_repeats_once():
    def write(x, y, at, new):
        return scatter(x, at, new, 0), scatter(y, at, new, 0)

    x, at, new = normal(90, 8), integers(0, 90, 100), normal(100, 8, seed=1)
    (first, second), program = run(write, x=x, y=-x, at=at, new=new)
    x[at] = new
    assert np.array_equal(first, x) and np.array_equal(second[at], x[at])
    assert sum(node.op == "reduce_max" for k in program.kernels for node in k.reference.nodes) == 1


def test_a_scatter_of_elements_into_state_writes_only_its_updates():
    inputs = {"x": normal(60, 512), "at": integers(0, 60, 2, 512), "new": normal(2, 512)}
    graph = graph_of(lambda x, at, new: scatter_elements(x, at, new, 0, "add"), **inputs)
    free, kept = (
        compile_graph(graph, find_target("950pr"), state=state).program for state in ({}, {"y": "x"})
    )
    assert "scatter_add" in ops_of(kept) - ops_of(free)
