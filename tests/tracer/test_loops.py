"""Rolled loops against the same programs under Python's own `range`, and against NumPy."""

import random

import numpy as np
import pytest

import ascforge as af
from ascforge import AscforgeError
from ascforge.compiler.frontend.tracer import Function
from ascforge.ir.graph_text import format_graph
from ascforge.runtime.reference import run_graph


def data(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def run(kernel, x, out_shape=None, **options):
    """The output, and whether a loop was unrolled."""
    y = np.full(out_shape or x.shape, -7, np.float32)
    jitted = af.jit(kernel, **options)
    jitted(x, y)
    return y, any("unrolled" in note for note in jitted.notes)


def by_rows(body, rows=4):
    def kernel(x, y):
        for top in af.loop(0, x.shape[0], rows):
            af.assemble(body(af.view(x, [rows, *x.shape[1:]], [top] + [0] * (x.dim - 1))), [top, 0], y)

    return kernel


@pytest.mark.parametrize("rows", [10, 1_000_001])
def test_the_body_is_recorded_once_for_the_whole_tensor(rows):
    kernel = Function(by_rows(lambda part: af.exp(part) - af.amax(part, 1, True)))
    assert format_graph(kernel.trace_declared({"x": (rows, 8), "y": (rows, 8)}, {}).graph).splitlines() == [
        f"%0: f32[{rows},8] = input(name='x')",
        f"%1: f32[{rows},8] = exp(%0)",
        f"%2: f32[{rows},1] = reduce_max(%0, axes=(1,))",
        f"%3: f32[{rows},8] = sub(%1, %2)",
        "return 'y': %3",
    ]


def test_nested_loops_with_tails_on_both_axes_are_one_kernel():
    @af.jit
    def kernel(x, bias, y):
        for i in af.loop(0, 37, 8):
            for j in af.loop(0, 50, 16):
                y[i : i + 8, j : j + 16] = x[i : i + 8, j : j + 16] * 2 + bias[j : j + 16]

    x, bias, y = data(37, 50), data(50), data(37, 50)
    kernel(x, bias, y)
    np.testing.assert_array_equal(y, x * 2 + bias)
    assert len(kernel.compile(x, bias, y).kernels) == 1


def test_a_loop_over_heads_becomes_batched_matmuls():
    def kernel(x, y):
        for batch in af.loop(2):
            for head in af.loop(3):
                y[batch, head] = af.softmax(x[batch, head] @ x[batch, head].T, -1) @ x[batch, head]

    x = data(2, 3, 16, 8)
    scores = np.exp(x @ x.swapaxes(2, 3))
    y, unrolled = run(kernel, x)
    np.testing.assert_allclose(y, scores / scores.sum(-1, keepdims=True) @ x, atol=1e-5)
    assert not unrolled


def test_a_reduction_within_a_block_sees_only_valid_rows():
    x = data(10, 8)
    y, unrolled = run(by_rows(lambda part: part - af.mean(part, 0, True)), x)
    np.testing.assert_allclose(y, np.concatenate([b - b.mean(0) for b in (x[:4], x[4:8], x[8:])]), atol=1e-6)
    assert not unrolled


@pytest.mark.parametrize("test", [af.cond, bool])
def test_a_branch_divides_the_loop_without_unrolling_it(test):
    def kernel(x, y):
        for i in af.loop(5000):
            if test(af.is_loop_begin(i)):
                y[i] = x[i] + 1
            elif test(af.is_loop_end(i)):
                y[i] = -x[i]
            else:
                y[i] = x[i] * 2

    x = data(5000, 8)
    y, unrolled = run(kernel, x)
    np.testing.assert_array_equal(y, np.concatenate([x[:1] + 1, x[1:-1] * 2, -x[-1:]]))
    assert not unrolled


def test_a_valid_shape_that_repeats_the_tail_keeps_one_kernel():
    @af.jit
    def kernel(x: af.Tensor([af.DYN, 16]), y: af.Tensor([af.DYN, 2, 4])):
        for top in af.loop(0, x.shape[0], 4):
            rows = (x.shape[0] - top).min(4)
            part = af.view(x, [4, 16], [top, 0], valid_shape=[rows, 16])
            half = af.view(part, [4, 8], [0, 8], valid_shape=[rows, 8]) + af.full([4, 8], 1.0, af.DT_FP32)
            af.assemble(af.reshape(half, [4, 2, 4], valid_shape=[rows, 2, 4]), [top, 0, 0], y)

    for count in (3, 10):
        x, y = data(count, 16), data(count, 2, 4)
        kernel(x, y)
        np.testing.assert_array_equal(y.reshape(count, 8), x[:, 8:] + 1)
        assert len(kernel.compile(x, y).kernels) == 1


def carried_name(loop, x, y):
    total = af.zeros(8)
    for i in loop(6):
        total = total + x[i]
        y[i] = total


def carried_without_the_index(loop, x, y):
    scale = x[0]
    for i in loop(6):
        scale = scale * 2
        y[i] = x[i] * scale


def carried_buffer(loop, x, y):
    total = af.tensor([8], af.DT_FP32)
    total[:] = 0
    for i in loop(6):
        total += x[i]
    y[:] = x + total


def reads_the_previous_row(loop, x, y):
    y[0] = x[0]
    for i in loop(1, 6):
        y[i] = y[i - 1] + x[i]


def python_counter(loop, x, y):
    count = 0
    for i in loop(6):
        count = count + 1
        y[i] = x[i] * (3 if count == 5 else 1)


def index_as_a_number(loop, x, y):
    for i in loop(6):
        y[i] = x[i] * i + [1, 2, 3][i % 3]


def backwards(loop, x, y):
    for i in loop(5, -1, -1):
        y[5 - i] = x[i]


def overlapping_writes(loop, x, y):
    for i in loop(5):
        y[i : i + 2] = x[i : i + 2] + x[i]


def two_writes_that_chase_each_other(loop, x, y):
    for i in loop(5):
        y[i] = x[i]
        y[i + 1] = -x[i]


def left_early(loop, x, y):
    for i in loop(6):
        y[i] = x[i]
        break


def collected(loop, x, y):
    y[:] = af.concat([x[i : i + 1] * 2 for i in loop(6)])


def index_used_afterwards(loop, x, y):
    for i in loop(5):
        y[i] = x[i]
    y[i + 1] = x[i]


def triangular(loop, x, y):
    for i in loop(6):
        for j in loop(i + 1):
            y[i, j] = x[i, j]


def in_place(loop, x, y):
    for i in loop(0, 6, 2):
        y[i : i + 2] += x[i : i + 2]


def part_of_the_output(loop, x, y):
    for i in loop(1, 4):
        y[i, :4] = x[i + 2, 4:]
        y[i, 6:] = 0.5


def through_a_scratch_tensor(loop, x, y):
    for i in loop(3):
        scratch = af.tensor([2, 8], af.DT_FP32)
        for j in loop(4):
            scratch[:, 2 * j : 2 * j + 2] = af.exp(x[2 * i : 2 * i + 2, 2 * j : 2 * j + 2])
        y[2 * i :] = scratch


def flattened(loop, x, y):
    source, target = af.reshape(x, [48]), af.reshape(y, [48], inplace=True)
    for i in loop(3):
        for j in loop(4):
            af.assemble(af.view(source, [4], [16 * i + 4 * j]) * 3, [16 * i + 4 * j], target)


def invariant_made_inside(loop, x, y):
    for i in loop(6):
        y[i] = af.exp(x)[i] + af.reshape(x, [48], inplace=True)[8 * i : 8 * i + 8]


def alias_made_inside(loop, x, y):
    for i in loop(6):
        af.assemble(x[i], [8 * i], af.reshape(y, [48], inplace=True))


def gradient_of_each_row(loop, x, y):
    for i in loop(6):
        y[i] = af.grad(lambda row: af.sum(af.softmax(row, 0) * x[0]))(x[i])


DEPENDENT = [
    *(reads_the_previous_row, python_counter, index_as_a_number),
    *(overlapping_writes, two_writes_that_chase_each_other, left_early),
    *(collected, index_used_afterwards, triangular, alias_made_inside),
]
NESTED = [carried_name, carried_without_the_index, carried_buffer, backwards]
INDEPENDENT = [
    in_place,
    part_of_the_output,
    through_a_scratch_tensor,
    flattened,
    invariant_made_inside,
    gradient_of_each_row,
]


@pytest.mark.parametrize("program", DEPENDENT + NESTED + INDEPENDENT)
def test_a_loop_means_what_range_means(program):
    rolled, unrolled = run(lambda x, y: program(af.loop, x, y), data(6, 8))
    plain, _ = run(lambda x, y: program(range, x, y), data(6, 8), backend="reference")
    np.testing.assert_allclose(rolled, plain, rtol=1e-5, atol=1e-6)
    assert unrolled == (program in DEPENDENT)


def test_unrolled_writes_match_numpy():
    x = data(6, 8)
    np.testing.assert_allclose(run(lambda x, y: carried_name(af.loop, x, y), x)[0], x.cumsum(0), atol=1e-6)
    wanted = np.where(np.tri(6, 8), x, -7)
    np.testing.assert_array_equal(run(lambda x, y: triangular(af.loop, x, y), x)[0], wanted)


def test_symbolic_arithmetic():
    n = af.symbolic_scalar(7)
    results = [
        (n + 3) / 4,
        n % 4,
        20 // n,
        n.min(5),
        af.max(n, 9),
        af.ceildiv(n, 2),
        14 / n,
        n / 2.0,
        3.5 / n,
    ]
    assert results == [2, 3, 2, 5, 9, 4, 2, 3.5, 0.5]
    with pytest.raises(AscforgeError, match=r"1 / 7 would be an integer.*write 1\.0 or //"):
        1 / n
    with pytest.raises(AscforgeError, match="divided by zero"):
        n // 0


def test_the_unroll_limit_gives_its_reason():
    def kernel(x, y):
        for i in af.loop(1, 2000):
            y[i] = y[i - 1] + x[i]

    with pytest.raises(
        AscforgeError, match=r"test_loops.py:\d+: loop: .*uses what another writes.*1,999.*1,024"
    ):
        run(kernel, data(2000, 8))


def test_an_error_in_the_body_is_reported_as_itself():
    with pytest.raises(AscforgeError, match="dim 5 is out of range"):
        run(by_rows(lambda part: af.sum(part, 5)), data(8000, 8))


def test_a_block_may_not_overhang_the_output():
    with pytest.raises(AscforgeError, match=r"assemble: f32\[12,8\] at \[0,0\] does not fit in f32\[10,8\]"):
        run(by_rows(lambda part: af.ones(4, 8)), data(10, 8))


STEPS = [
    lambda t, axis: af.tanh(t) + 1,
    lambda t, axis: t - af.amax(t, axis, True),
    lambda t, axis: t * af.sum(t, axis).unsqueeze(axis),
    lambda t, axis: af.softmax(t, axis),
    lambda t, axis: af.transpose(af.sigmoid(af.transpose(t, 0, axis)), 0, axis),
    lambda t, axis: t + af.arange(t.shape[axis] * 1.0).reshape([-1] + [1] * (2 - axis)),
    lambda t, axis: t * af.full(t.shape, 0.5, af.DT_FP32),
    lambda t, axis: t + t[(slice(None),) * axis + (slice(0, 1),)],
    lambda t, axis: t + t @ af.ones(t.shape[2], t.shape[2]) / 4,
    lambda t, axis: t @ t.transpose(1, 2) @ t / 9,
    lambda t, axis: t + af.cast(af.argmax(t, axis, True), af.DT_FP32),
    lambda t, axis: t + af.concat([t, -2 * t], axis).amin(axis, True),
    lambda t, axis: t + af.expand_clone(af.mean(t, axis, True), t.shape),
    lambda t, axis: af.relu(t.unsqueeze(axis)).squeeze(axis),
    lambda t, axis: t + af.index_select(t, axis, [0, 0]).sum(axis, True),
    lambda t, axis: af.max_pool(t, 3, 1, 1),
]


def random_program(rng):
    shape = [rng.randint(2, 7) for _ in range(3)]
    axes = rng.sample(range(3), rng.randint(1, 2))
    block = [rng.randint(1, 3) if axis in axes else extent for axis, extent in enumerate(shape)]
    steps = [(rng.choice(STEPS), rng.randrange(3)) for _ in range(rng.randint(1, 3))]

    def nest(loop, x, y, offsets, axes):
        if axes:
            for offset in loop(0, shape[axes[0]], block[axes[0]]):
                nest(loop, x, y, [*offsets[: axes[0]], offset, *offsets[axes[0] + 1 :]], axes[1:])
            return
        part = af.view(x, block, offsets)
        for step, axis in steps:
            part = step(part, axis)
        af.assemble(part, offsets, y)

    return shape, lambda loop: lambda x, y: nest(loop, x, y, [0, 0, 0], axes)


def check_random_program(seed):
    shape, program = random_program(random.Random(seed))
    x = data(*shape)
    rolled, plain = (Function(program(loop)).trace_example([x, x]) for loop in (af.loop, range))
    results = (run_graph(traced.graph, {"x": x})["y"] for traced in (rolled, plain))
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-5, err_msg=f"seed {seed}")
    return not rolled.notes


def test_random_bodies_roll_to_the_same_values():
    assert sum(map(check_random_program, range(150))) > 120


def scatters_in_two_loops(x, at, cache):
    for i in af.loop(2):
        for j in af.loop(3):
            af.scatter_update(cache, -2, at[i, j : j + 1], x[i, j : j + 1])


def reads_before_it_scatters(x, at, cache):
    for j in af.loop(3):
        af.scatter_update(cache, -2, at[0, j : j + 1], x[0, j : j + 1] + cache[:1])


def scatters_twice(x, at, cache):
    for j in af.loop(3):
        af.scatter_update(cache, -2, at[0, j : j + 1], x[0, j : j + 1])
        af.scatter_update(cache, -2, at[1, j : j + 1], x[1, j : j + 1])


@pytest.mark.parametrize(
    ("function", "rolls"),
    [(scatters_in_two_loops, True), (reads_before_it_scatters, False), (scatters_twice, False)],
)
def test_scatters_in_a_loop_keep_their_order(function, rolls, monkeypatch):
    x, at = np.arange(48, dtype=np.float32).reshape(2, 3, 8), np.int32([[0, 1, 2], [2, 0, 3]])
    inputs = {"x": x, "at": at, "cache": np.ones((4, 8), np.float32)}
    traced = Function(function).trace_example(list(inputs.values()))
    assert rolls == (not traced.notes)
    monkeypatch.setattr(af, "loop", range)
    monkeypatch.setattr(af, "scatter_update", lambda cache, _, at, rows: cache.__setitem__(at, rows))
    function(x, at, expected := inputs["cache"].copy())
    np.testing.assert_array_equal(run_graph(traced.graph, inputs)["cache"], expected)
