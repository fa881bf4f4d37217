"""A cube core and its two vector cores, written by hand: y = |a @ w|, a block of 16 rows at a time."""

import numpy as np
import pytest
from host_tools import PRELUDE, line_of, needs_compiler, run_source

from ascforge.ir.errors import KernelError

pytestmark = needs_compiler

BLOCKS, STEPS = 2, 3
RNG = np.random.default_rng(0)
A = RNG.integers(-4, 5, (BLOCKS * STEPS * 16, 16)).astype(np.float16)
W = RNG.integers(-4, 5, (16, 16)).astype(np.float16)
EXPECTED = np.abs(A.astype(np.float32) @ W.astype(np.float32))

THROUGH_GM = (
    PRELUDE
    + """
extern "C" __global__ __mix__(1, 2) void k(GM_ADDR a, GM_ADDR w, GM_ADDR y, GM_ADDR ring) {
    LocalTensor<float> half_ub(TPosition::VECCALC, 0, 128);
    if ASCEND_IS_AIC {
        LocalTensor<half> a1(TPosition::A1, 0, 256), b1(TPosition::B1, 512, 256);
        LocalTensor<half> a2(TPosition::A2, 0, 256), b2(TPosition::B2, 0, 256);
        LocalTensor<float> c(TPosition::CO1, 0, 256);
        for (int step = 0; step < 3; ++step) {
            const int64_t first = (GetBlockIdx() * 3 + step) * 256;
            DataCopy(a1, Global<half>(a)[first], Nd2NzParams(1, 16, 16, 0, 16, 16, 1, 0));
            DataCopy(b1, Global<half>(w), 256);
            PipeBarrier<PIPE_ALL>();
            LoadData(a2, a1, LoadData2DParams(0, 1, 1, 0, 0, false, 0));
            LoadDataWithTranspose(b2, b1, LoadData2dTransposeParams(0, 1, 1, 0, 0));
            PipeBarrier<PIPE_ALL>();
            Mmad(c, a2, b2, MmadParams(16, 16, 16, 0, false, true));
            PipeBarrier<PIPE_ALL>();
            if (step > 0) CrossCoreWaitFlag(1);
            Fixpipe(Global<float>(ring)[GetBlockIdx() * 256], c, FixpipeParamsV220(16, 16, 16, 16, false));
            CrossCoreSetFlag<2, PIPE_FIX>(0);
            PipeBarrier<PIPE_ALL>();
        }
    }
    if ASCEND_IS_AIV {
        for (int step = 0; step < 3; ++step) {
            CrossCoreWaitFlag(0);
            DataCopy(half_ub, Global<float>(ring)[GetBlockIdx() * 128], 128);
            PipeBarrier<PIPE_ALL>();
            Abs(half_ub, half_ub, 128);
            PipeBarrier<PIPE_ALL>();
            const int64_t first = (GetBlockIdx() / 2 * 3 + step) * 256 + GetSubBlockIdx() * 128;
            DataCopy(Global<float>(y)[first], half_ub, 128);
            if (step < 2) CrossCoreSetFlag<2, PIPE_MTE3>(1);
            PipeBarrier<PIPE_ALL>();
        }
    }
}
"""
)
THROUGH_UB = (
    THROUGH_GM.replace(
        "using namespace AscendC;",
        "using namespace AscendC; constexpr FixpipeConfig TO_UB(CO2Layout::ROW_MAJOR, true);",
    )
    .replace("DataCopy(half_ub, Global<float>(ring)[GetBlockIdx() * 128], 128);", "")
    .replace(
        "Fixpipe(Global<float>(ring)[GetBlockIdx() * 256], c, FixpipeParamsV220(16, 16, 16, 16, false));",
        "FixpipeParamsArch3510<> p(16, 16, 16, 16); p.dualDstCtl = 1;"
        " Fixpipe<float, float, TO_UB>(half_ub, c, p);",
    )
)
ROUTES = [(THROUGH_GM, "a2"), (THROUGH_GM, "950pr"), (THROUGH_UB, "950pr")]
NAMES = ["a2", "950 through GM", "950 through UB"]


def run(folder, source, target):
    return run_source(
        folder, source, {"a": A, "w": W}, EXPECTED, target=target, unit="mix", blocks=BLOCKS, scratch=2048
    )


@pytest.mark.parametrize(("source", "target"), ROUTES, ids=NAMES)
def test_the_cores_hand_blocks_over(tmp_path, source, target):
    np.testing.assert_array_equal(run(tmp_path, source, target), EXPECTED)


@pytest.mark.parametrize(("source", "target"), ROUTES, ids=NAMES)
def test_without_the_flag_back_they_race(tmp_path, source, target):
    source = source.replace("step > 0", "false").replace("step < 2", "false")
    with pytest.raises(KernelError, match=r"race: .*nothing orders the two cores"):
        run(tmp_path, source, target)


def test_cores_that_wait_for_each_other_are_a_deadlock(tmp_path):
    source = THROUGH_GM.replace("step > 0", "true")
    with pytest.raises(KernelError) as caught:
        run(tmp_path, source, "a2")
    assert caught.value.kind == "deadlock"
    assert caught.value.where == f"kernel k, cube core 0, kernels/k.cpp:{line_of(source, 'WaitFlag(1)')}"


def test_a_flag_counts_to_fifteen(tmp_path):
    sets = "for (int i = 0; i < 16; ++i) CrossCoreSetFlag<2, PIPE_FIX>(2);"
    waits = "for (int i = 0; i < 16; ++i) CrossCoreWaitFlag(2);"
    source = THROUGH_GM.replace("IS_AIC {", "IS_AIC {" + sets).replace("IS_AIV {", "IS_AIV {" + waits)
    with pytest.raises(KernelError, match="over 15 times"):
        run(tmp_path, source, "a2")
