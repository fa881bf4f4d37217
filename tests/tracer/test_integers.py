"""int16, uint16, uint32 and the bitwise ops, in kernels against NumPy."""

import shutil

import numpy as np
import pytest

import ascforge as af

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
STORED_ONLY = [np.int16, np.uint16, np.uint32]
CASES = pytest.mark.parametrize(
    ("dtype", "target"), [(np.int16, "950pr"), (np.uint16, "a2"), (np.uint32, "a2")]
)


def drawn(dtype, seed, shape=(5, 37)):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)
    x.flat[seed : seed + 4] = low, high, 1, high // 2 + 1
    return x


def assert_same(function, twin, *arrays, **options):
    for actual, expected in zip(af.jit(function, **options)(*arrays), twin(*arrays), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def bits(x, y, n):
    shifts = [f(x, by) for f in (af.bitwise_left_shift, af.bitwise_right_shift) for by in (n, 3, 70)]
    return af.bitwise_and(x, y), af.bitwise_or(x, 5), af.bitwise_xor(x, y), af.invert(x), *shifts


def numpy_bits(x, y, n):
    return x & y, x | 5, x ^ y, ~x, x << n, x << 3, x << 70, x >> n, x >> 3, x >> 70


@pytest.mark.parametrize(("dtype", "target"), [(np.int8, "a2"), (np.uint32, "950pr"), (np.int64, "a2")])
def test_bitwise_ops(dtype, target):
    amounts = (np.arange(37) * 2 - 3).astype(dtype)
    assert_same(bits, numpy_bits, drawn(dtype, 0), drawn(dtype, 1, (5, 1)), amounts, target=target)


@CASES
def test_arithmetic(dtype, target):
    def shared(x, y):
        return x + y, x - y, x * y, x // y, x % y, x < y, x >= 9, x == y, abs(x), -x

    def ours(x, y):
        return *shared(x, y), af.maximum(x, y), af.where(x > y, x, 7), af.amax(x, 1), af.sum(x, 0)

    def theirs(x, y):
        return *shared(x, y), np.maximum(x, y), np.where(x > y, x, 7), x.max(1), x.sum(0, dtype)

    assert_same(ours, theirs, drawn(dtype, 0), drawn(dtype, 1) | 1, target=target)


@CASES
def test_moves_and_casts(dtype, target):
    others = [np.float32, np.float16, np.int64, np.int32, np.int8, np.bool_, *STORED_ONLY]
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max

    def ours(x, wide, real):
        moved = af.concat([x[:, ::2], x[:, :3]], 1), x.transpose(0, 1)
        return *moved, *(x.cast(other) for other in others), wide.cast(dtype), real.cast(dtype)

    def theirs(x, wide, real):
        clamped = np.nan_to_num(real.astype(np.float64)).clip(low, high).astype(dtype)
        return np.hstack([x[:, ::2], x[:, :3]]), x.T, *map(x.astype, others), wide.astype(dtype), clamped

    real = np.float32([-1e10, -40000, -1.5, 0.9, 32768, 65536, 3e9, 5e9, np.inf, np.nan])
    assert_same(ours, theirs, drawn(dtype, 0), drawn(np.int64, 1), real, target=target)


@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="needs a C++ compiler")
def test_bitwise_ops_on_the_host():
    dtype = np.uint16

    def ours(x, n):
        return (af.bitwise_xor(af.bitwise_right_shift(x, n), af.bitwise_left_shift(x, n)) * 77 + 40000,)

    amounts = np.arange(37).astype(dtype)
    assert_same(
        ours, lambda x, n: [((x >> n) ^ (x << n)) * 77 + 40000], drawn(dtype, 0), amounts, backend="host"
    )
