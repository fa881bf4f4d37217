"""Rows of a few elements, which a tile holds as its columns."""

import numpy as np
import pytest
from host_tools import needs_compiler

import ascforge as af


@pytest.mark.parametrize(
    ("width", "dtype", "target", "backend"),
    [
        (2, af.DT_FP16, "950pr", "sim"),
        (7, af.DT_BF16, "a2", "sim"),
        pytest.param(3, af.DT_FP32, "a2", "host", marks=needs_compiler),
    ],
)
def test_narrow_rows_are_taken_apart_and_put_together(width, dtype, target, backend):
    @af.jit
    def centred(x: af.Tensor([30011, width], dtype)):
        return x - x.amax(1, True), x.amax(1)

    x = np.random.default_rng(0).integers(-60, 60, (30011, width)).astype(dtype.numpy)
    program = af.compile(centred, target, cores=3)
    y, peaks = program.run({"x": x}, backend).values()
    assert [max(kernel.tile) > 255 for kernel in program.kernels] == [True]
    assert (y == x - x.max(1, keepdims=True)).all() and (peaks == x.max(1)).all()


def test_swapped_pairs_fuse_with_what_reads_them():
    @af.jit
    def turned(x: af.Tensor([3, 5, 40], af.DT_FP32), sin: af.Tensor([5, 40], af.DT_FP32)):
        return af.concat([-x[..., 1::2, None], x[..., ::2, None]], -1).reshape(x.shape) * sin

    x, sin = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((3, 5, 40), (5, 40)))
    x[0, 0, 7] = np.inf
    program = af.compile(turned)
    wanted = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin
    np.testing.assert_array_equal(program.run({"x": x, "sin": sin})["output"], wanted)
    assert [kernel.footprint_bytes < 2.5 * x.nbytes for kernel in program.kernels] == [True]


@pytest.mark.parametrize(
    ("shape", "dtype", "target", "backend"),
    [
        ((701, 4, 4), af.DT_FP32, "950pr", "sim"),
        ((67, 5, 3), af.DT_FP32, "a2", "sim"),
        ((3, 37, 3, 2, 7), af.DT_FP16, "950pr", "sim"),
        pytest.param((301, 3, 3), af.DT_FP32, "a2", "host", marks=needs_compiler),
    ],
)
def test_small_matrices_are_each_a_row_of_a_tile(shape, dtype, target, backend):
    across = max(len(shape) - 3, 1)

    @af.jit
    def balanced(x: af.Tensor(shape, dtype)):
        x = x - x.amin(-1, True) + 1
        return x / x.sum(across, True) - x.amax(-1, True)

    x = np.random.default_rng(0).integers(-20, 20, shape).astype(dtype.numpy)
    x.flat[-1] = np.inf
    program = af.compile(balanced, target, cores=3)
    y = x - x.min(-1, keepdims=True) + 1
    with np.errstate(invalid="ignore"):
        wanted = y / y.sum(across, keepdims=True) - y.max(-1, keepdims=True)
    np.testing.assert_array_equal(program.run({"x": x}, backend)["output"], wanted)
    assert [kernel.tile[-1] for kernel in program.kernels] == [np.prod(shape[across:])]
