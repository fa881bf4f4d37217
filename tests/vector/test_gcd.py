"""Euclid's loops, on the pairs that take the most steps and on those that end at once."""

from itertools import pairwise

import numpy as np
import pytest
from host_tools import needs_compiler

import ascforge as af
from ascforge.ir.dtypes import DType


def hard_pairs(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    pell = [0, 1]
    while (following := 2 * pell[-1] + pell[-2]) <= high:
        pell.append(following)
    sums = [x + y for x, y in pairwise(pell) if x + y <= high]
    ends = [*pell[-3:], *sums[-2:], 2 * pell[-3], 2 * pell[-4], 3 * pell[-4], 3 * pell[-5]]
    numbers = [*ends, high, high - 1, high // 3, 0, 1, 3, 6]
    numbers = np.array([*numbers, low, *(-x for x in numbers[::2] if low)], dtype)
    rng = np.random.default_rng(0)
    drawn = rng.integers(low, high, (2, 501), dtype) >> rng.integers(0, 8 * numbers.itemsize, (2, 501), dtype)
    return np.concatenate([np.reshape(np.meshgrid(numbers, numbers), (2, -1)), drawn // 6 * 3], 1)


@pytest.mark.parametrize(
    ("dtype", "target", "backend"),
    [
        *((dtype, "a2", "sim") for dtype in (np.uint8, np.int32, np.uint32)),
        *((dtype, "950pr", "sim") for dtype in (np.int16, np.int64)),
        pytest.param(np.int32, "950pr", "host", marks=needs_compiler),
    ],
)
def test_gcd_is_exact_in_one_kernel(dtype, target, backend):
    a, b = hard_pairs(dtype)
    type = af.Tensor(a.shape, DType.of(a.dtype))

    @af.jit
    def divisor(a: type, b: type):
        return af.gcd(a, b)

    program = af.compile(divisor, target, cores=2)
    np.testing.assert_array_equal(program.run({"a": a, "b": b}, backend)["output"], np.gcd(a, b))
    assert len(program.kernels) == 1
