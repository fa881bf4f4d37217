"""What each instruction computes, traps included, and the arguments that it refuses."""

import numpy as np
import pytest
from kernel_tools import SYNC, KernelBuilder, copy, f32, ramp
from numpy.testing import assert_array_equal

from ascforge.ir.dtypes import DType
from ascforge.ir.errors import KernelError
from ascforge.ir.expr import CORE, Var
from ascforge.ir.isa.arrange import Brcb, Copy, CreateVecIndex, Duplicate, Gather, WholeReduce
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.copies import DataCopy, DataCopyPad
from ascforge.ir.isa.scalar import ReadScalar, ScalarLoop
from ascforge.ir.isa.vector import Cast, Compare, Elementwise, HighLevel, Repeats, Select

F16, F32, I32, U8, U16 = DType.F16, DType.F32, DType.I32, DType.U8, DType.U16


def test_data_copy_rounds_its_length_down():
    b = KernelBuilder()
    x, y = b.input("x", ramp(12)), b.tensor("y", F32, 12)
    ub = b.buffer("ub", F32, 16)
    with pytest.raises(KernelError, match=r"unwritten: element \[8\] of y"):
        b.run(copy(ub, x, 12), SYNC, DataCopy(y, ub, 12))
    with pytest.raises(KernelError, match=r"junk: element \[8\] of y"):
        b.run(DataCopy(ub, x, 12), SYNC, copy(y, ub, 12))


def test_padded_rows_start_on_blocks_and_gaps_run_from_row_ends():
    b = KernelBuilder()
    x, y = b.input("x", ramp(20)), b.tensor("y", F32, 12)
    ub = b.buffer("ub", F32, 64)
    result = b.run(DataCopyPad(ub, x[1], 4, 12, 8, 1), SYNC, DataCopyPad(y, ub, 4, 12, 1, 0))
    assert_array_equal(result, ramp(20).reshape(4, 5)[:, 1:4].ravel())


def test_left_padding_also_zeroes_the_tail_of_the_block():
    b = KernelBuilder()
    x = b.input("x", f32(1, 2, 3))
    result = b.compute(DataCopyPad(b.wanted(F32, 8), x, 1, 12, left_padding=2))
    assert_array_equal(result, [0, 0, 1, 2, 3, 0, 0, 0])


def test_a_load_overwrites_the_rest_of_its_last_block():
    b = KernelBuilder()
    x, out = b.input("x", f32(1, 2, 3)), b.wanted(F32, 8)
    with pytest.raises(KernelError, match=r"junk: element \[3\]"):
        b.compute(Duplicate(out, (Scalar(0.0, F32),), 8), SYNC, copy(out, x, 3))


def test_only_950_repeats_a_row_with_a_negative_gap():
    def repeat(target):
        b = KernelBuilder(target)
        return b.compute(DataCopyPad(b.wanted(F32, 16), b.input("x", ramp(8)), 2, 32, -32))

    assert_array_equal(repeat("950pr"), np.tile(ramp(8), 2))
    with pytest.raises(KernelError, match="field: srcStride is -32"):
        repeat("a2")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int16, np.int32])
def test_arithmetic_rounds_or_wraps_to_its_type(dtype):
    b, values = KernelBuilder(), (ramp(50, np.float64) * 13.7).astype(dtype)
    x = b.given(values)
    with np.errstate(over="ignore"):
        assert_array_equal(b.compute(Elementwise(b.wanted(x.dtype, 50), (x, x), "Mul", 50)), values * values)


def test_a_scalar_may_differ_from_core_to_core():
    b = KernelBuilder()
    y, ub = b.tensor("y", F32, 12), b.buffer("ub", F32, 4)
    body = CreateVecIndex(ub, (Scalar(CORE * 10, F32),), 4), SYNC, copy(y[CORE * 4], ub, 4)
    assert_array_equal(b.run(*body, cores=3), np.add.outer([0, 10, 20], range(4)).ravel())


def test_brcb_and_a_zero_block_stride_broadcast_a_column():
    b = KernelBuilder()
    x, column = b.given(ramp(8 * 24)), b.given(ramp(8) + 1)
    blocks, out = b.buffer("blocks", F32, 64), b.wanted(F32, 8 * 24)
    scale = Elementwise(out, (x, blocks), "Mul", Repeats(24, 8, (1, 1, 0), (3, 3, 1)))
    assert_array_equal(
        b.compute(Brcb(blocks, (column,), 1), scale), ramp(8 * 24) * np.repeat(ramp(8) + 1, 24)
    )


def test_a_strided_destination_leaves_the_blocks_between_and_masked_lanes():
    b = KernelBuilder()
    x, out = b.given(ramp(16)), b.wanted(F32, 24)
    result = b.compute(
        Duplicate(out, (Scalar(-1.0, F32),), 24), Copy(out, (x,), Repeats(11, 1, (2, 1), (8, 8)))
    )
    assert_array_equal(result, [*range(8), *[-1] * 8, 8, 9, 10, *[-1] * 5])


def test_repeats_may_accumulate_into_the_second_source():
    b = KernelBuilder()
    x, total = b.given(ramp(40)), b.wanted(F32, 8)
    chain = Repeats(8, 5, (1, 1, 1), (0, 1, 0))
    start = Duplicate(total, (Scalar(1.0, F32),), 8)
    result = b.compute(start, Elementwise(total, (x, total), "Add", chain))
    assert_array_equal(result, ramp(40).reshape(5, 8).sum(0) + 1)
    with pytest.raises(KernelError, match="overlap"):
        b.compute(start, Elementwise(total, (x, total), "Div", chain))


def test_rows_may_fold_their_halves_in_place():
    b = KernelBuilder()
    x, out = b.given(ramp(32)), b.wanted(F32, 2)
    fold = Elementwise(x, (x, x[8]), "Add", Repeats(8, 2, (1, 1, 1), (2, 2, 2)))
    assert_array_equal(b.compute(fold, WholeReduce(out, (x,), "Sum", 8, 2, 2)), [120, 376])


def test_compare_packs_its_bits_lowest_first():
    b, values = KernelBuilder(), np.zeros(64, np.float32)
    values[[0, 9, 63]] = 1
    result = b.compute(Compare(b.wanted(U8, 8), (b.given(values), Scalar(0.0, F32)), "GT", 64))
    assert_array_equal(result, [1, 2, 0, 0, 0, 0, 0, 128])


def test_compare_skips_a_partial_repeat():
    b = KernelBuilder()
    with pytest.raises(KernelError, match=r"junk: element \[8\]"):
        b.compute(Compare(b.wanted(U8, 9), (b.given(ramp(72)), Scalar(0.0, F32)), "GT", 72))


@pytest.mark.parametrize(("target", "bits"), [("a2", 0), ("950pr", 255)])
def test_not_equal_is_false_for_nan_on_a2(target, bits):
    b = KernelBuilder(target)
    x = b.given(np.full(64, np.nan, np.float32))
    assert_array_equal(b.compute(Compare(b.wanted(U8, 8), (x, x), "NE", 64)), [bits] * 8)


def test_padding_bits_do_not_spoil_the_real_ones_beside_them():
    def select(count):
        b = KernelBuilder()
        x, out = b.given(f32(-1, 2, 7), room=64), b.wanted(F32, count, room=64)
        low, high = b.buffer("low", U8, 8), b.buffer("high", U8, 8)
        return b.compute(
            Compare(low, (x, Scalar(0.0, F32)), "GT", 64),
            Compare(high, (x, Scalar(5.0, F32)), "GT", 64),
            Elementwise(high.as_type(U16), (high.as_type(U16),), "Not", 4),
            Elementwise(low.as_type(U16), (low.as_type(U16), high.as_type(U16)), "And", 4),
            Select(out, (low, x, Scalar(9.0, F32)), 64),
        )

    assert_array_equal(select(3), [9, 2, 9])
    with pytest.raises(KernelError, match=r"junk: element \[3\]"):
        select(4)


@pytest.mark.parametrize(("name", "settles", "yields"), [("And", 0, 0xFFFF), ("Or", 0xFFFF, 0)])
def test_a_defined_bit_can_settle_a_junk_one(name, settles, yields):
    def combine(known):
        b = KernelBuilder()
        operands = b.given(np.array([known], np.uint16)), b.buffer("unset", U16, 1)
        return b.compute(Elementwise(b.wanted(U16, 1), operands, name, 1))

    assert combine(settles) == [settles]
    with pytest.raises(KernelError, match="junk"):
        combine(yields)


def test_select_is_as_defined_as_the_side_that_each_core_takes():
    def select(masks):
        b = KernelBuilder()
        m, y = b.input("m", np.array(masks, np.uint8)), b.tensor("y", F32, 16)
        bits, half = b.buffer("bits", U8, 1), b.buffer("half", F32, 8)
        return b.run(
            copy(bits, m[CORE], 1),
            Duplicate(half, (Scalar(3.0, F32),), 4),
            SYNC,
            Select(half, (bits, half, Scalar(0.0, F32)), 8),
            SYNC,
            copy(y[CORE * 8], half, 8),
            cores=2,
        )

    assert_array_equal(np.flatnonzero(select([0b0011, 0b1000])), [0, 1, 11])
    with pytest.raises(KernelError, match=r"core 1, .*junk: element \[13\]"):
        select([0b0011, 0b100000])


def cast(values, dtype, mode, target="a2"):
    b = KernelBuilder(target)
    return b.compute(Cast(b.wanted(dtype, values.size), (b.given(values),), f"CAST_{mode}", values.size))


@pytest.mark.parametrize(
    ("mode", "whole", "steps"),
    [
        ("RINT", [2, -2, 4, 0], [0, 0, 2, 0]),
        ("ROUND", [3, -3, 4, 0], [1, 1, 2, 0]),
        ("FLOOR", [2, -3, 3, -1], [0, 1, 1, 0]),
        ("CEIL", [3, -2, 4, 0], [1, 0, 2, 1]),
        ("TRUNC", [2, -2, 3, 0], [0, 0, 1, 0]),
    ],
)
def test_cast_round_modes(mode, whole, steps):
    assert_array_equal(cast(f32(2.5, -2.5, 3.5, -0.25), I32, mode), whole)
    signs = f32(1, -1, 1, 1)
    for dtype, ulp in ((F16, 2.0**-10), (DType.BF16, 2.0**-7)):
        narrowed = cast(signs * (1 + f32(0.5, 0.5, 1.5, 0.25) * ulp), dtype, mode)
        assert_array_equal(narrowed.astype(np.float32), signs * (1 + f32(*steps) * ulp))


def test_cast_to_odd_and_past_the_largest_half():
    assert_array_equal(cast(f32(2048, 2049, 2051), F16, "ODD"), [2048, 2050, 2050])
    assert_array_equal(cast(f32(1e6, np.inf), F16, "TRUNC"), [65504, np.inf])


def test_casts_to_integers_saturate():
    assert_array_equal(
        cast(f32(3e9, -3e9, np.nan, np.inf), I32, "TRUNC"), [2**31 - 1, -(2**31), 0, 2**31 - 1]
    )
    assert_array_equal(cast(np.array([70000, -70000, 5], np.int32), DType.I16, "NONE"), [32767, -32768, 5])
    assert_array_equal(cast(np.array([300, -4], np.float16), U8, "RINT"), [255, 0])


@pytest.mark.parametrize(("target", "negative"), [("a2", False), ("950pr", True)])
def test_rounding_loses_negative_zero_on_a2(target, negative):
    assert np.signbit(cast(f32(-0.0), F32, "CEIL", target)[0]) == negative


@pytest.mark.parametrize(("target", "kept"), [("a2", True), ("950pr", False)])
def test_950_flushes_subnormals_in_division(target, kept):
    b = KernelBuilder(target)
    x, y = b.given(f32(1e-40, 1e-30)), b.given(f32(1e-10, 1e10))
    assert_array_equal(b.compute(Elementwise(b.wanted(F32, 2), (x, y), "Div", 2)) != 0, [kept] * 2)


def test_sums_are_pairwise_in_the_operand_type():
    b = KernelBuilder()
    x = b.given(np.array([2048, 1, 1, 1, 4], np.float16))
    # (2048 + 1) + (1 + 1) + 4 loses one 1; a running sum would lose three.
    assert_array_equal(b.compute(WholeReduce(b.wanted(F16, 1), (x,), "Sum", 5, 1, 8)), [2054])


def test_a_reduction_is_junk_if_one_lane_is():
    def largest(mask):
        b = KernelBuilder()
        return b.compute(WholeReduce(b.wanted(F32, 1), (b.given(f32(1, 5, 2)),), "Max", mask, 1, 8))

    assert largest(3) == [5]
    with pytest.raises(KernelError, match="junk"):
        largest(4)


def gather(*offsets):
    b = KernelBuilder()
    x, where = b.given(ramp(5), room=16), b.given(np.array(offsets, np.uint32))
    return b.compute(Gather(b.wanted(F32, len(offsets)), (x, where), len(offsets)))


def test_gather_takes_byte_offsets():
    assert_array_equal(gather(16, 4, 4), [4, 1, 1])


@pytest.mark.parametrize(("offset", "kind"), [(2, "alignment"), (40, "junk"), (64, "bounds")])
def test_gather_refuses(offset, kind):
    with pytest.raises(KernelError) as error:
        gather(0, offset)
    assert error.value.kind == kind


def test_a2_gathers_at_most_255_repeats_in_a_call():
    assert len(gather(*[4] * (256 * 64 - 1))) == 256 * 64 - 1
    with pytest.raises(KernelError, match="the count in repeats is 256"):
        gather(*[4] * (256 * 64))


def test_high_level_calls_spoil_their_scratch_and_need_enough_of_it():
    b = KernelBuilder()
    x, out, scratch = b.given(ramp(8)), b.wanted(F32, 8), b.buffer("scratch", U8, 256)
    np.testing.assert_allclose(b.compute(HighLevel(out, (x,), "Tanh", scratch, 8)), np.tanh(ramp(8)), 1e-6)
    with pytest.raises(KernelError, match="capacity: scratch has 256 bytes of the 768"):
        b.compute(HighLevel(out, (x,), "Erf", scratch, 8))
    with pytest.raises(KernelError, match="overlap"):
        b.compute(HighLevel(x, (x,), "Tanh", scratch, 8))
    kept = scratch.as_type(F32)
    with pytest.raises(KernelError, match="junk"):
        b.compute(
            Elementwise(kept, (x,), "Abs", 8),
            HighLevel(out, (x,), "Tanh", scratch, 8),
            Elementwise(out, (kept,), "Abs", 8),
        )


def test_scalar_division_truncates_and_never_traps():
    b, low = KernelBuilder(), -(2**63)
    x, y = b.given(np.array([7, -7, 1, low])), b.given(np.array([2, 2, 0, -1]))
    assert_array_equal(b.compute(ScalarLoop("div", b.wanted(DType.I64, 4), (x, y), 4)), [3, -3, 0, low])


def test_an_index_read_from_data_picks_each_cores_row():
    def lookup(*rows):
        b = KernelBuilder()
        table, ids = b.input("table", ramp(40)), b.input("ids", np.array(rows, np.int32))
        y, index, ub, row = (
            b.tensor("y", F32, 24),
            b.buffer("index", I32, 1),
            b.buffer("ub", F32, 8),
            Var("row"),
        )
        fetch = copy(index, ids[CORE], 1), SYNC, ReadScalar(row, index, 0), copy(ub, table[row * 8], 8)
        return b.run(*fetch, SYNC, copy(y[CORE * 8], ub, 8), cores=3)

    assert_array_equal(lookup(4, 0, 3), ramp(40).reshape(5, 8)[[4, 0, 3]].ravel())
    with pytest.raises(KernelError, match=r"core 1, .*bounds: it touches bytes 160 to 192 of table"):
        lookup(4, 5, 3)


def test_a_zero_count_does_nothing_on_a2_only():
    def run(target):
        b = KernelBuilder(target)
        out = b.wanted(F32, 8)
        return b.compute(Duplicate(out, (Scalar(1.0, F32),), 8), Duplicate(out, (Scalar(2.0, F32),), 0))

    assert_array_equal(run("a2"), [1] * 8)
    with pytest.raises(KernelError, match="field: count is 0"):
        run("950pr")


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("alignment", lambda x, y, gm: Elementwise(y, (x[1],), "Abs", 8)),
        ("alignment", lambda x, y, gm: DataCopyPad(y, gm, 1, 6)),
        ("bounds", lambda x, y, gm: Elementwise(y, (x,), "Abs", 129)),
        ("bounds", lambda x, y, gm: Elementwise(y, (x[-8],), "Abs", 8)),
        ("bounds", lambda x, y, gm: DataCopyPad(y, gm[1], 1, 512)),
        ("field", lambda x, y, gm: Elementwise(y, (x,), "Abs", Repeats(8, 256, (1, 1), (0, 0)))),
        ("field", lambda x, y, gm: Elementwise(y, (x,), "Abs", Repeats(65, 1, (1, 1), (8, 8)))),
        ("field", lambda x, y, gm: Elementwise(y, (x,), "Abs", Repeats(8, 1, (1, 1), (8, 256)))),
        ("field", lambda x, y, gm: Elementwise(y, (x,), "Abs", Repeats(8, 1, (0, 1), (8, 8)))),
        ("field", lambda x, y, gm: DataCopyPad(y, gm, 4096, 4)),
        ("field", lambda x, y, gm: DataCopyPad(y, gm, 1, 4, left_padding=9)),
        (
            "field",
            lambda x, y, gm: Elementwise(y.as_type(I32), (x.as_type(I32), Scalar(33, I32)), "ShiftRight", 8),
        ),
        ("overlap", lambda x, y, gm: Elementwise(x[8], (x,), "Abs", 16)),
        ("overlap", lambda x, y, gm: Elementwise(x[8], (x,), "Abs", Repeats(8, 2, (1, 1), (1, 1)))),
        ("overlap", lambda x, y, gm: Cast(x, (x.as_type(F16),), "CAST_NONE", 16)),
        ("overlap", lambda x, y, gm: Brcb(x, (x,), 1)),
        ("overlap", lambda x, y, gm: WholeReduce(x[8], (x,), "Sum", 8, 2, 1)),
        ("dtype", lambda x, y, gm: Elementwise(y, (x, x), "Prelu", 8)),
        ("dtype", lambda x, y, gm: Elementwise(y, (x, Scalar(1, I32)), "Adds", 8)),
        (
            "dtype",
            lambda x, y, gm: Elementwise(y.as_type(DType.BF16), (x.as_type(DType.BF16),) * 2, "Add", 8),
        ),
        ("dtype", lambda x, y, gm: Compare(y.as_type(U8), (x.as_type(I32),) * 2, "LT", 64)),
        ("dtype", lambda x, y, gm: Cast(y.as_type(DType.BF16), (x,), "CAST_NONE", 8)),
        ("dtype", lambda x, y, gm: DataCopy(y.as_type(F16), gm, 16)),
        ("operands", lambda x, y, gm: Elementwise(y, (x, Scalar(1.0, F32)), "Add", 8)),
        ("memory", lambda x, y, gm: Elementwise(y, (gm,), "Abs", 8)),
    ],
)
def test_refusals(kind, make):
    b = KernelBuilder()
    x, y = b.given(ramp(128)), b.wanted(F32, 128)
    with pytest.raises(KernelError) as error:
        b.compute(make(x, y, b.loads[0].src))
    assert error.value.kind == kind
