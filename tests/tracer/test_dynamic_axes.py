"""A DYNAMIC axis is traced as a run-time size, against NumPy at several lengths."""

import numbers

import numpy as np
import pytest

import ascforge as af
from ascforge import AscforgeError
from ascforge.compiler.frontend.tracer import Function
from ascforge.ir.sizes import dim
from ascforge.runtime.reference import run_graph

Rows = af.Tensor[[af.DYNAMIC, 4, 8], af.DT_FP32]


def whole(x: Rows, y: Rows):
    y[:] = x * 2 + x.shape[0]


def slices(x: Rows, y: Rows):
    for top in af.loop(0, x.shape[0], 4):
        y[top:] = x[top : top + 4] * 2 + x.shape[0]


def clipped_slices(x: Rows, y: Rows):
    rows = x.shape[0]
    for block in af.loop((rows + 3) // 4):
        top, end = block * 4, min((block + 1) * 4, rows)
        y[top:end] = x[top:end] * 2 + rows


def views(x: Rows, y: Rows):
    for top in af.loop(0, x.shape[0], 4):
        valid = af.min(x.shape[0] - top, 4)
        block = af.view(x, [4, 4, 8], [top, 0, 0], valid_shape=[valid, 4, 8])
        flat = af.reshape(block, [4, 32], valid_shape=[valid, 32])
        af.assemble(af.reshape(flat * 2 + x.shape[0], [4, 4, 8]), [top, 0, 0], y)


def free_around_fixed(x: Rows, y: Rows):
    for row in af.loop(x.shape[0]):
        for head in af.loop(4):
            y[row, head] = x[row, head] * 2 + x.shape[0]


def fixed_around_free(x: Rows, y: Rows):
    for head in af.loop(4):
        for top in af.loop(0, x.shape[0], 3):
            af.assemble(af.view(x, [3, 1, 8], [top, head, 0]) * 2 + x.shape[0], [top, head, 0], y)


def merged_axes(x: Rows, y: Rows):
    count = x.shape[0] * 4
    source, result = af.reshape(x, [count, 8]), af.Tensor([count, 8], af.DT_FP32)
    for top in af.loop(0, count, 6):
        af.assemble(af.view(source, [6, 8], [top, 0]) * 2 + x.shape[0], [top, 0], result)
    y[:] = af.reshape(result, x.shape)


@pytest.mark.parametrize(
    "function", [whole, slices, clipped_slices, views, free_around_fixed, fixed_around_free, merged_axes]
)
def test_one_trace_serves_every_length(function):
    graph = Function(function).trace_declared({"x": (dim("N", 1, 50), 4, 8)}, {}).graph
    assert list(graph.inputs) == ["x"]
    for rows in (1, 4, 7, 50):
        x = np.random.default_rng(0).standard_normal((rows, 4, 8), np.float32)
        np.testing.assert_array_equal(run_graph(graph.at({"N": rows}), {"x": x})["y"], x * 2 + rows)


def test_a_jit_function_is_compiled_again_only_past_its_range():
    function, programs = af.jit(slices), []
    for rows in (3, 1, 41, 1500):
        x, y = np.ones((2, rows, 4, 8), np.float32)
        function(x, y)
        np.testing.assert_array_equal(y, x * 2 + rows)
        programs.append(function.compile(x, y))
    assert programs[0] is programs[1] is programs[2] is not programs[3]
    assert function.notes == []


def branches(x: Rows, y: Rows):
    y[:] = x * (3 if (x + 1).shape[0] == 5 else 2)


def halves(x: Rows, y: Rows):
    y[:] = x * ((x + 1).shape[0] / 2)


def squeezes(x: Rows, y: Rows):
    y[:] = x * af.squeeze(x).dim


def test_a_comparison_divides_the_range():
    function, programs = af.jit(branches), {}
    for rows in (2, 5, 9, 4, 6):
        x, y = np.ones((2, rows, 4, 8), np.float32)
        function(x, y)
        np.testing.assert_array_equal(y, x * (3 if rows == 5 else 2))
        programs[rows] = function.compile(x, y)
    assert programs[2] is programs[4] and programs[9] is programs[6]
    assert function.notes[0].startswith("axis x_0 is compiled for parts of its range (test_dynamic_axes.py:")
    with pytest.raises(AscforgeError, match=r"test_dynamic_axes.py:\d+.*x_0 = 1..9.*narrow its range"):
        af.compile(branches, shapes={"x": [(1, 9), 4, 8]})


def test_a_cache_that_each_block_scatters_to_is_written_once():
    @af.jit
    def append(x: af.Tensor[[af.DYNAMIC, 8]], slots: af.Tensor[[af.DYNAMIC, 1], af.DT_INT32], cache, copy):
        for top in af.loop(0, x.shape[0], 4):
            rows, at = af.view(x, [4, 8], [top, 0]), af.view(slots, [4, 1], [top, 0])
            copy.move(af.scatter_update(cache, -2, at, rows * 2))

    rng = np.random.default_rng(0)
    for count in (3, 22):
        x, slots = rng.standard_normal((count, 8), np.float32), rng.integers(0, 12, (count, 1), np.int32)
        cache, copy, expected = np.ones((3, 12, 8), np.float32)
        append(x, slots, cache, copy)
        for at, row in zip(slots[:, 0], x, strict=True):
            expected[at] = row * 2
        np.testing.assert_array_equal([cache, copy], [expected] * 2)
    assert append.notes == []


@pytest.mark.parametrize(
    ("body", "factors", "how"),
    [(halves, {2: 1, 5: 2.5}, "each of its lengths"), (squeezes, {2: 3, 1: 2}, "parts of its range")],
)
def test_a_function_that_needs_the_length_is_compiled_again(body, factors, how):
    function = af.jit(body)
    for rows, factor in factors.items():
        x, y = np.ones((2, rows, 4, 8), np.float32)
        function(x, y)
        np.testing.assert_array_equal(y, x * factor)
    assert function.notes[0].startswith(f"axis x_0 is compiled for {how} (")
    with pytest.raises(AscforgeError, match=r"test_dynamic_axes.py:\d+.*x_0 = 1..9"):
        af.compile(body, shapes={"x": [(1, 9), 4, 8]})


def test_a_length_that_is_asked_for_under_try():
    @af.jit
    def scaled(x: Rows):
        try:
            rows = int(x.shape[0])
        except Exception:
            rows = 0
        return x * rows

    for rows in (2, 3):
        assert (scaled(np.ones((rows, 4, 8), np.float32)) == rows).all()


def test_a_length_passes_for_an_int_as_a_fixed_one_does():
    @af.jit
    def doubled(x: Rows):
        rows = (x + 1).shape[0]
        return x * 2 if isinstance(rows, int) and isinstance(rows, numbers.Integral) else x

    assert (doubled(np.ones((3, 4, 8), np.float32)) == 2).all()
