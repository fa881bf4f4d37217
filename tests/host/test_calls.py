"""What the host header's calls compute and refuse. One kernel holds every case, so it is built once."""

import subprocess

import ml_dtypes
import numpy as np
import pytest
from host_tools import PRELUDE, TARGETS, line_of, needs_compiler, run_source

from ascforge.ir.errors import KernelError
from ascforge.ir.isa.calls import CALLS
from ascforge.ir.target import find_target
from ascforge.runtime.host.build import INCLUDE
from ascforge.runtime.host.toolchain import find_compiler

pytestmark = needs_compiler

SIZE = 256
RAMP = np.arange(SIZE, dtype=np.float32)
EDGES = np.resize(
    np.float32([0.5, 1.5, -2.5, -1.2, 2049, 2051, 65519.9, 65520, -1e5, 3e9, 3e-8, 6.1e-5, np.inf, np.nan]),
    SIZE,
)


def through(values, dtype):
    with np.errstate(over="ignore"):
        return values.astype(dtype).astype(np.float32)


def rows(values, width):
    return values.reshape(-1, width)


def half_below(values):
    with np.errstate(over="ignore"):
        near = values.astype(np.float16)
        return np.where(near > values, np.nextafter(near, np.float16(-np.inf)), near).astype(np.float32)


# Each case starts with `x` loaded and `y` zeroed. The result is the start of `y`.
VALUES = {
    "Cast(h, x, RoundMode::CAST_RINT, 256); Cast(y, h, RoundMode::CAST_NONE, 256);": (
        EDGES,
        through(EDGES, np.float16),
    ),
    "Cast(h, x, RoundMode::CAST_FLOOR, 256); Cast(y, h, RoundMode::CAST_NONE, 256);": (
        EDGES,
        half_below(EDGES),
    ),
    "Cast(b, x, RoundMode::CAST_RINT, 256); Cast(y, b, RoundMode::CAST_NONE, 256);": (
        EDGES,
        through(EDGES, ml_dtypes.bfloat16),
    ),
    "for (int n = 0; n < 256; ++n) y.SetValue(n, float(half(x.GetValue(n))));": (
        EDGES,
        through(EDGES, np.float16),
    ),
    "for (int n = 0; n < 256; ++n) y.SetValue(n, ToFloat(ToBfloat16(x.GetValue(n))));": (
        EDGES,
        through(EDGES, ml_dtypes.bfloat16),
    ),
    "SetCtrlSpr<48, 48>(0); Cast(h, x, RoundMode::CAST_RINT, 256); Cast(y, h, RoundMode::CAST_NONE, 256);": (
        EDGES,
        np.nan_to_num(through(EDGES, np.float16), posinf=65504, neginf=-65504),
    ),
    "Cast(i, x, RoundMode::CAST_ROUND, 14); Cast(y, i, RoundMode::CAST_RINT, 14);": (
        EDGES,
        [1, 2, -3, -1, 2049, 2051, 65520, 65520, -1e5, 2**31, 0, 0, 2**31, 0],
    ),
    "Maxs(y, x, 1.0f, 256);": (EDGES, np.maximum(EDGES, 1)),
    "Compares(u, x, 9.0f, CMPMODE::GT, 64); Select(y, u, x, -1.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, 64);": (
        RAMP,
        np.where(RAMP > 9, RAMP, -1)[:64],
    ),
    # Compare skips a last, partial repeat.
    "Compare(y.ReinterpretCast<uint8_t>(), x, x, CMPMODE::EQ, 63);": (RAMP, [0, 0]),
    "Add(y, x, x, 8, 2, BinaryRepeatParams(1, 1, 1, 1, 4, 0));": (
        RAMP,
        [*2 * RAMP[:8], *RAMP[32:40] + RAMP[:8], 0],
    ),
    "Add(y, x, y, 64, 4, BinaryRepeatParams(1, 1, 1, 0, 8, 0));": (RAMP, rows(RAMP, 64).sum(0)),
    "uint64_t mask[] = {0b1010, 0}; Muls(y, x, 2.0f, mask, 1, UnaryRepeatParams());": (RAMP, [0, 2, 0, 6, 0]),
    "Brcb(y, x, 2, BrcbRepeatParams(1, 8));": (RAMP, RAMP[:16].repeat(8)),
    "Copy(y, x, 16, 1, CopyRepeatParams(1, 2, 8, 8));": (RAMP, [*RAMP[:8], *RAMP[16:24], 0]),
    "CreateVecIndex(i, 0, 8); Muls(i, i, 12, 8); Gather(y, x, i.ReinterpretCast<uint32_t>(), 4, 8);": (
        RAMP,
        RAMP[1:25:3],
    ),
    "Cast(h, x, RoundMode::CAST_RINT, 256); Transpose(h, h); Cast(y, h, RoundMode::CAST_NONE, 256);": (
        RAMP,
        rows(RAMP, 16).T.ravel(),
    ),
    "LocalTensor<float> to[16], from[16]; for (int n = 0; n < 16; ++n) to[n] = y[8 * n], from[n] = x[8 * n];"
    " TransDataTo5HD<float>(to, from, TransDataTo5HDParams());": (RAMP, rows(RAMP[:128], 8).T.ravel()),
    "WholeReduceSum(y, x, 5, 4, 1, 1, 8);": (RAMP, rows(RAMP, 64)[:, :5].sum(1)),
    "WholeReduceMax(y, x, 5, 2, 1, 1, 8);": (RAMP, [4, np.int32(4).view(np.float32), 68]),
    "BlockReduceMin(y, x, 2, 64, 1, 1, 8);": (RAMP, RAMP[:128:8]),
    "ReduceSum(y, x, t, 201);": (RAMP, [RAMP[:201].sum(), 0]),
    "ReduceMax(y, x, t, 201, true);": (RAMP, [200, np.int32(200).view(np.float32)]),
    "DataCopy(y, gm, 15);": (RAMP, [*RAMP[:8], 0]),
    "DataCopyPad(y, gm[5], DataCopyExtParams(2, 8, 4, 0, 0), DataCopyPadExtParams<float>(true, 0, 0, 1));": (
        RAMP,
        [5, 6, *[5] * 6, 8, 9, *[8] * 6, 0],
    ),
    "DataCopyPad(y, gm[5], DataCopyExtParams(1, 8, 0, 0, 0), DataCopyPadExtParams<float>(true, 1, 0, 1));": (
        RAMP,
        [1, 5, 6, 1, 1, 1, 1, 1, 0],
    ),
    "ReduceSum(t, x, t, 4); Muls(y, x, t.GetValue(0), 8);": (RAMP, 6 * RAMP[:8]),
    "Adds(y, t, 1.0f, 8);": (RAMP, [np.nan] * 8),
}

FAULTS = {
    "Add(y[1], x, x, 8);": "alignment",
    "Add(y, x, x, 257);": "bounds",
    "Add(y, x, x, 64, 5, BinaryRepeatParams());": "bounds",
    "Add(y, x, x, 65, 1, BinaryRepeatParams());": "field",
    "Add(x[8], x, x, 64);": "overlap",
    "Add(x[64], x, y, 64, 2, BinaryRepeatParams());": "overlap",
    "Cast(y, y.ReinterpretCast<half>(), RoundMode::CAST_NONE, 64);": "overlap",
    "Cast(b, x, RoundMode::CAST_NONE, 8);": "dtype",
    "Erf(y, x, u[512], 8);": "capacity",
    "Tanh(x, x, u, 8);": "overlap",
    "Gather(y, x, i.ReinterpretCast<uint32_t>(), 1, 8);": "bounds",
    "DataCopy(y, gm[250], 8);": "bounds",
    "DataCopy(gm, y, 8);": "bounds",
    "DataCopy(y, GlobalTensor<float>(), 8);": "bounds",
    "DataCopyPad(y, gm, DataCopyExtParams(4096, 4, 0, 0, 0), DataCopyPadExtParams<float>());": "field",
    "DataCopyPad(y, gm, DataCopyExtParams(1, 6, 0, 0, 0), DataCopyPadExtParams<float>());": "field",
    "TBuf<> more; pipe.InitBuffer(more, 256 * 1024);": "capacity",
    "TBuf<TPosition::A1> l1; pipe.InitBuffer(l1, 32); DataCopy(l1.Get<float>(), gm, 8);": "memory",
    "DataCopy(y, gm, 8); DataCopy(y, gm, 8);": "race",
    "DataCopy(Global<float>(output)[96], y, 8);"
    " for (int n = 0; n < 99; n += 3) Global<float>(output).SetValue(n, 1);": "race",
    "WaitFlag<HardEvent::V_MTE3>(1);": "deadlock",
    "CrossCoreWaitFlag(1);": "deadlock",
    "SetFlag<HardEvent::V_MTE3>(1);": "unpaired flag",
    "Abs(y, x, 8); *static_cast<volatile int*>(nullptr) = 1;": "crash",
}
SPIN = "Abs(y, x, 16); for (volatile int n = 0;;) n = 1;"
BUSY = "while (gm.GetSize() == 0) PipeBarrier<PIPE_V>();"
EMPTY = "Abs(y, x, 0);"
UNEQUAL = "Compare(y.ReinterpretCast<uint8_t>(), x, x, CMPMODE::NE, 64);"
RESERVED = (
    "TBuf<> rest; pipe.InitBuffer(rest, 180 * 1024); Select(y, u, x, x, SELMODE::VSEL_TENSOR_TENSOR_MODE, 8);"
)
FLUSHING = ["Sqrt(y, x, 64);", "Duplicate(t, 1.0f, 64); PipeBarrier<PIPE_V>(); Div(y, x, t, 64);"]
FORMULAS = {f"{name}(y, x, u, 256);": name for name in ("Tanh", "Erf", "Sin", "Cos")}
POWER = "Power(y, x, x[128], u, 128);"
CASES = [*FORMULAS, POWER, *VALUES, *FAULTS, *FLUSHING, SPIN, BUSY, EMPTY, UNEQUAL, RESERVED]

KERNEL = """
extern "C" __global__ __vector__ void k(GM_ADDR which, __gm__ float* input, GM_ADDR output) {
    TPipe pipe;
    TBuf<> ub;
    pipe.InitBuffer(ub, 7 * 1024);
    auto x = ub.GetWithOffset<float>(256, 0), y = ub.GetWithOffset<float>(256, 1024);
    auto t = ub.GetWithOffset<float>(256, 2048);
    auto h = ub.GetWithOffset<half>(256, 3072);
    auto b = ub.GetWithOffset<bfloat16_t>(256, 4096);
    auto i = ub.GetWithOffset<int32_t>(256, 5120);
    auto u = ub.GetWithOffset<uint8_t>(1024, 6144);
    auto gm = Global<float>(reinterpret_cast<GM_ADDR>(input));
    DataCopy(x, gm, 256);
    Duplicate(y, 0.0f, 256);
    PipeBarrier<PIPE_ALL>();
    switch (Global<int32_t>(which).GetValue(0)) {
CASES
    }
    PipeBarrier<PIPE_ALL>();
    DataCopy(Global<float>(output), y, 256);
}
"""
SOURCE = PRELUDE + KERNEL.replace(
    "CASES", "\n".join(f"case {n}: {{ {c} }} break;" for n, c in enumerate(CASES))
)


def run(folder, case, x=RAMP, target="a2"):
    return run_source(folder, SOURCE, {"which": np.int32([CASES.index(case)]), "x": x}, x, target=target)


def assert_fault(folder, case, kind, target="a2"):
    with pytest.raises(KernelError) as caught:
        run(folder, case, target=target)
    assert caught.value.kind == kind, caught.value
    assert f"kernel k, core 0, kernels/k.cpp:{line_of(SOURCE, f'{{ {case} }}')}" in caught.value.where


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", VALUES, ids=range(len(VALUES)))
def test_values(tmp_path, case, target):
    x, expected = VALUES[case]
    np.testing.assert_array_equal(run(tmp_path, case, x, target)[: len(expected)], np.float32(expected))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", FORMULAS, ids=FORMULAS.values())
def test_a_high_level_call_has_the_tile_runtimes_formula(tmp_path, case, target):
    x = np.float32([*np.geomspace(1e-9, 2e7, 250) * (-1) ** RAMP[:250], 0, -0.0, 1e-40, 3.8, np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = CALLS[FORMULAS[case]].numpy(x, arch=find_target(target).arch)
    # Only Tanh calls `exp`, whose last bit differs between libraries.
    np.testing.assert_allclose(run(tmp_path, case, x, target), expected, 0, 2e-7 * case.startswith("Tanh"))


@pytest.mark.parametrize("target", TARGETS)
def test_power_has_the_tile_runtimes_special_cases(tmp_path, target):
    values = np.float32([0, -0.0, 1, -1, 3, -2, 0.5, -0.5, np.inf, -np.inf, np.nan])
    x, y = (np.resize(grid, 128) for grid in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = CALLS["Power"].numpy(x, y, arch=find_target(target).arch)
    np.testing.assert_allclose(run(tmp_path, POWER, np.hstack([x, y]), target)[:128], expected, 1e-6)


@pytest.mark.parametrize("case", FAULTS, ids=range(len(FAULTS)))
def test_a_fault_names_its_line(tmp_path, case):
    assert_fault(tmp_path, case, FAULTS[case])


@pytest.mark.parametrize("case", [SPIN, BUSY], ids=["silent", "busy"])
def test_an_endless_loop_is_stopped(tmp_path, case):
    assert_fault(tmp_path, case, "endless loop")


def test_a_count_of_zero_is_for_a2_only(tmp_path):
    assert not run(tmp_path, EMPTY).any()
    assert_fault(tmp_path, EMPTY, "field", "950pr")


def test_nan_is_unequal_on_950_only(tmp_path):
    nans = np.full(SIZE, np.nan, np.float32)
    assert [run(tmp_path, UNEQUAL, nans, target).view(np.uint8)[0] for target in TARGETS] == [0, 255]


@pytest.mark.parametrize("case", FLUSHING, ids=["Sqrt", "Div"])
def test_subnormals_are_flushed_on_950_only(tmp_path, case):
    tiny = np.full(SIZE, 1e-40, np.float32)
    assert [run(tmp_path, case, tiny, target)[0] > 0 for target in TARGETS] == [True, False]


def test_select_needs_the_reserved_ub_on_a2(tmp_path):
    assert_fault(tmp_path, RESERVED, "capacity")
    np.testing.assert_array_equal(run(tmp_path, RESERVED, target="950pr")[:8], RAMP[:8])


@pytest.mark.parametrize(
    ("statement", "compiles_on"),
    [
        ("Add(f, f, f, 8)", (2201, 3510)),
        ("Add(b, b, b, 8)", (3510,)),
        ("Add(l, l, l, 8)", (3510,)),
        ("Add(l, l, l, 8, 1, BinaryRepeatParams())", ()),
        ("Add(f, f, h, 8)", ()),
        ("Exp(b, b, 8)", ()),
        ("Muls(h, h, 2.0f, 8)", (3510,)),
        ("Duplicate(f, 0, 8)", ()),
        ("Prelu(f, f, f, 8)", (3510,)),
        ("Cast(b, h, RoundMode::CAST_RINT, 8)", (3510,)),
        ("Cast(l, h, RoundMode::CAST_RINT, 8)", ()),
        ("DataCopyPad(f, g, DataCopyExtParams(1, 4, 0, 0, 0))", ()),
        ("DataCopyPad(g, f, DataCopyExtParams(1, 4, 0, 0))", ()),
        ("LoadData(h, h, LoadData2DParamsV2())", (3510,)),
        ("Mmad(h, h, h, MmadParams())", ()),
        ("MmadParams p; p.disableGemv = true", (3510,)),
        ("PipeBarrier<PIPE_S>()", ()),
        ("SetFlag<HardEvent::V_FIX>(0)", ()),
    ],
)
def test_what_a_chip_lacks_does_not_compile(statement, compiles_on):
    tensors = "LocalTensor<float> f, LocalTensor<half> h, LocalTensor<bfloat16_t> b, LocalTensor<int64_t> l"
    source = f"{PRELUDE}void k({tensors}, GlobalTensor<float> g) {{ {statement}; }}"
    for arch in (2201, 3510):
        command = [*find_compiler().command, "-std=c++17", f"-I{INCLUDE}", f"-D__NPU_ARCH__={arch}"]
        done = subprocess.run(
            [*command, "-fsyntax-only", "-xc++", "-"], input=source.encode(), capture_output=True
        )
        assert (done.returncode == 0) == (arch in compiles_on), done.stderr.decode()
