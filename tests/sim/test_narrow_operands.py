"""The calls whose sources are narrower than their result: `Cast` from int4, and `MulAddDst`."""

import numpy as np
import pytest
from kernel_tools import SYNC, KernelBuilder, ramp

from ascforge.ir.dtypes import DType
from ascforge.ir.errors import KernelError
from ascforge.ir.isa.arrange import Duplicate
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.vector import CastInt4, MulAddDst, Repeats

PAIRS = np.uint8([0x21, 0x8F, 0x70]).view(np.int8)


def test_the_low_half_of_a_byte_comes_first():
    b = KernelBuilder()
    result = b.compute(CastInt4(b.wanted(DType.F16, 6), (b.given(PAIRS),), "CAST_NONE", 6))
    assert result.tolist() == [1, 2, -1, -8, 0, 7]


@pytest.mark.parametrize(("dtype", "count", "message"), [(DType.F16, 5, "even"), (DType.F32, 6, "to f16")])
def test_int4_is_cast_in_pairs_and_only_to_f16(dtype, count, message):
    b = KernelBuilder()
    with pytest.raises(KernelError, match=message):
        b.compute(CastInt4(b.wanted(dtype, count), (b.given(PAIRS),), "CAST_NONE", count))


def test_products_of_f16_are_added_without_rounding():
    b, values = KernelBuilder(), ramp(128, np.float16) + 1001
    total, x = b.wanted(DType.F32, 128), b.given(values)
    add = MulAddDst(total, (x, x), Repeats(64, 2, (1, 1, 1), (8, 4, 0)))
    result = b.compute(Duplicate(total, (Scalar(0.5, DType.F32),), 128), SYNC, add)
    np.testing.assert_array_equal(result, np.float64(values) * np.tile(values[:64], 2) + 0.5)


def test_they_cannot_be_added_in_place():
    b = KernelBuilder()
    total = b.wanted(DType.F32, 64)
    add = MulAddDst(total, (total.as_type(DType.F16),) * 2, Repeats(64, 1, (1, 1, 1), (8, 4, 4)))
    with pytest.raises(KernelError, match="overlap"):
        b.compute(Duplicate(total, (Scalar(0.0, DType.F32),), 64), SYNC, add)
