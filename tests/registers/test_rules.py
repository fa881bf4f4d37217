"""The rules of a vector function, each broken on purpose, and its cost against the vendor's measurements."""

from dataclasses import replace

import calibration_table
import numpy as np
import pytest
from calibration.registers import ROWS, compare_registers
from host_tools import PRELUDE, line_of, needs_compiler, run_source
from kernel_tools import KernelBuilder, ramp

from ascforge.ir.dtypes import DType
from ascforge.ir.errors import KernelError
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.registers import (
    Address,
    Pointer,
    RegCounter,
    RegElementwise,
    Register,
    RegLoad,
    RegMask,
    RegStore,
)
from ascforge.ir.isa.vector_function import HardwareLoop, VectorFunction
from ascforge.ir.kernel_text import format_section
from ascforge.ir.target import Arch

F32 = DType.F32
ALL, PART = (Register(n, DType.BOOL, 64, name) for n, name in enumerate(("all", "part")))
A, B = Register(2, F32, 64, "a"), Register(3, F32, 64, "b")
LEFT = Register(4, DType.U32, 1, "left")


def load(dst, pointer, offset=0, strides=()):
    return RegLoad(dst, (Address(pointer, offset, strides),), None)


def store(pointer, source, offset=0, strides=(), mask=ALL):
    return RegStore(Address(pointer, offset, strides), (source,), mask)


def double(dst, source, mask=ALL):
    return RegElementwise(dst, (source, source), mask, "Add")


def first(count):
    return RegCounter(LEFT, (Scalar(count, DType.U32),), None), RegMask(PART, (LEFT,), None)


def strips(*body):
    return HardwareLoop("strip", 2, body)


def doubling(x, y):
    return [strips(load(A, x, 0, (64,)), double(A, A), store(y, A, 0, (64,)))]


def prepare(body, target="950pr"):
    builder = KernelBuilder(target)
    x, y = Pointer(builder.given(ramp(128)), 128), Pointer(builder.wanted(F32, 128), 128)
    return builder, VectorFunction((RegMask(ALL, (), None), *body(x, y)))


def run(body, target="950pr"):
    builder, function = prepare(body, target)
    return builder.compute(function)


def test_a_loop_runs_and_prints():
    np.testing.assert_array_equal(run(doubling), 2 * ramp(128))
    builder, function = prepare(doubling)
    assert "a = LoadAlign(in0_ub[strip * 64])" in format_section(builder.section(function))


BROKEN = {
    "a load after a store": ("race", lambda x, y: [load(A, x), store(y, A), load(B, y), store(y, B, 64)]),
    "two stores to one place": ("race", lambda x, y: [strips(load(A, x, 0, (64,)), store(y, A, 0, (32,)))]),
    "a store that no register orders": (
        "race",
        lambda x, y: [load(A, x), load(B, x, 64), store(x, B), store(y, A)],
    ),
    "a store past the end": ("bounds", lambda x, y: [load(A, x), store(y, A, 96)]),
    "a load past the end": ("junk", lambda x, y: [strips(load(A, x, 8, (64,)), store(y, A, 0, (64,)))]),
    "a lane outside a mask": (
        "junk",
        lambda x, y: [*first(9), strips(load(A, x, 0, (64,)), double(A, A, PART), store(y, A, 0, (64,)))],
    ),
    "an address off a block": ("alignment", lambda x, y: [load(A, x, 4), store(y, A)]),
    "a register that is never set": ("name", lambda x, y: [store(y, A)]),
    "a value carried round a loop": (
        "name",
        lambda x, y: [load(A, x), strips(double(A, A), store(y, A, 0, (64,)))],
    ),
    "33 registers": ("capacity", lambda x, y: [load(replace(A, number=10 + n), x) for n in range(33)]),
    "a type that the call lacks": (
        "dtype",
        lambda x, y: [load(A, x), RegElementwise(B, (A, A), ALL, "And"), store(y, B)],
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_the_tile_runtime_finds(fault):
    kind, body = BROKEN[fault]
    with pytest.raises(KernelError) as caught:
        run(body)
    assert caught.value.kind == kind


def test_a2_refuses_a_vector_function():
    with pytest.raises(KernelError, match="no vector registers"):
        run(doubling, "a2")


BY_HAND = (
    PRELUDE
    + """
__simd_vf__ inline void twice(__ubuf__ float* y, __ubuf__ float* x) {
    Reg::RegTensor<float> a, b;
    Reg::MaskReg all = Reg::CreateMask<float>();
    Reg::LoadAlign(a, x);
    Reg::StoreAlign(y, a, all);
    Reg::LocalMemBar<Reg::MemType::VEC_STORE, Reg::MemType::VEC_LOAD>();
    Reg::LoadAlign(b, y);
    Reg::Add(b, b, b, all);
    Reg::StoreAlign(y + 64, b, all);
}
extern "C" __global__ __vector__ void k(GM_ADDR x, GM_ADDR y) {
    LocalTensor<float> x_ub(TPosition::VECCALC, 0, 64), y_ub(TPosition::VECCALC, 256, 128);
    DataCopy(x_ub, Global<float>(x), 64);
    PipeBarrier<PIPE_ALL>(); // loaded
    asc_vf_call<twice>((__ubuf__ float*)y_ub.GetPhyAddr(), (__ubuf__ float*)x_ub.GetPhyAddr());
    PipeBarrier<PIPE_ALL>();
    DataCopy(Global<float>(y), y_ub, 128);
}
"""
)


@needs_compiler
def test_the_host_orders_a_store_and_a_load_only_by_a_barrier(tmp_path):
    def launch(source):
        return run_source(tmp_path, source, {"x": ramp(64)}, ramp(128), target="950pr")

    np.testing.assert_array_equal(launch(BY_HAND), np.append(ramp(64), 2 * ramp(64)))
    with pytest.raises(KernelError, match="LocalMemBar") as caught:
        launch(BY_HAND.replace("Reg::LocalMemBar", "// "))
    assert caught.value.kind == "race" and f":{line_of(BY_HAND, 'Reg::Add')}" in caught.value.where
    for kind, old, new in (
        ("race", "PipeBarrier<PIPE_ALL>(); //", "//"),
        ("bounds", "(a, x)", "(a, x + 8)"),
        ("bounds", "(a, x)", "(b, x + 8); Reg::LoadAlign(a, x); Reg::Select(a, b, a, all)"),
    ):
        with pytest.raises(KernelError) as caught:
            launch(BY_HAND.replace(old, new))
        assert caught.value.kind == kind


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.id)
def test_a_rebuilt_example_is_legal_and_not_modelled_too_fast(row):
    for function in row.functions():
        function.check(Arch.A950)
    assert -0.02 <= row.error <= 0.32


def test_the_manual_has_the_current_table():
    assert compare_registers().markdown() in calibration_table.PAGE.read_text(encoding="utf-8")
