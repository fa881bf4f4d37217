"""The hardware's rules for atomic stores, `Scatter` and sorting, in both backends."""

from dataclasses import replace

import numpy as np
import pytest
from host_tools import PRELUDE, needs_compiler, run_source
from kernel_tools import SYNC, KernelBuilder, copy

from ascforge.ir.dtypes import DType
from ascforge.ir.errors import KernelError
from ascforge.ir.expr import CORE, equal
from ascforge.ir.isa.arrange import Scatter
from ascforge.ir.isa.atomic import SetAtomic
from ascforge.ir.isa.sort import MrgSort, Sort32
from ascforge.ir.kernel import If

F32 = DType.F32


def three_cores(*steps):
    """Each stores the same eight numbers over what an earlier kernel has stored."""
    builder = KernelBuilder()
    x, y = builder.given(np.arange(8, dtype=np.float32)), builder.tensor("y", F32, 8)
    body = [copy(y, x, 8) if step == "store" else step for step in steps]
    body = [If(equal(CORE, 0), (copy(y, x, 8), SYNC)) if step == "clear" else step for step in body]
    first = builder.kernel(builder.section(*builder.loads, SYNC, copy(y, x, 8)))
    second = replace(builder.kernel(builder.section(*builder.loads, SYNC, *body, cores=3)), updates=("y",))
    return builder.launch(first, second)[-1].outputs["y"]


def test_atomic_stores_of_one_kind_need_no_order():
    assert three_cores(SetAtomic("add", F32), "store", "store").tolist() == list(range(0, 56, 7))


@pytest.mark.parametrize(
    ("steps", "kind"),
    [
        ((SetAtomic("add", F32), SetAtomic(None, F32), "store"), "race"),
        (("clear", SetAtomic("add", F32), "store"), "race"),
        ((SetAtomic("add", F32), "store", SYNC, SetAtomic("maximum", F32), "store"), "race"),
        ((SetAtomic("add", DType.I32), "store"), "dtype"),
        ((SetAtomic("add", DType.I64),), "dtype"),
    ],
)
def test_what_atomic_stores_do_not_excuse(steps, kind):
    with pytest.raises(KernelError) as fault:
        three_cores(*steps)
    assert fault.value.kind == kind


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda dst, x: Sort32(dst[8], (x, x.as_type(DType.U32)), 1), "alignment"),
        (lambda dst, x: Sort32(x, (x, x.as_type(DType.U32)), 1), "overlap"),
        (lambda dst, x: Sort32(dst, (x, x), 1), "dtype"),
        (lambda dst, x: MrgSort(dst, (x, x[8]), (4, 4)), "field"),
        (lambda dst, x: MrgSort(dst, (x, x[2]), (1, 1), 2), "field"),
        (lambda dst, x: MrgSort(dst, (x, x), (4096, 0)), "field"),
        (lambda dst, x: MrgSort(x, (x, x[2]), (1, 1)), "overlap"),
    ],
)
def test_a_sort_that_breaks_a_rule(call, kind):
    builder = KernelBuilder()
    x = builder.given(np.arange(64, dtype=np.float32))
    with pytest.raises(KernelError) as fault:
        builder.compute(call(builder.wanted(F32, 4, room=128), x))
    assert fault.value.kind == kind


@pytest.mark.parametrize(
    ("target", "offsets", "kind"),
    [
        ("950pr", [8, 0, 8], "overlap"),
        ("950pr", [2], "alignment"),
        ("950pr", [32], "bounds"),
        ("a2", [0], "dtype"),
    ],
)
def test_a_scatter_call_that_breaks_a_rule(target, offsets, kind):
    builder = KernelBuilder(target)
    sources = builder.given(np.ones(8, np.float32)), builder.given(np.array(offsets, np.uint32))
    with pytest.raises(KernelError) as fault:
        builder.compute(Scatter(builder.wanted(F32, 8), sources, len(offsets)))
    assert fault.value.kind == kind


@needs_compiler
def test_the_host_finds_a_plain_store_among_atomic_ones(tmp_path):
    source = """extern "C" __global__ __vector__ void k(GM_ADDR x, GM_ADDR y) {
        LocalTensor<float> ub(TPosition::VECCALC, 0, 8);
        DataCopy(ub, Global<float>(x), 8);
        PipeBarrier<PIPE_ALL>();
        if (GetBlockIdx() > 0) SetAtomicAdd<float>();
        DataCopy(Global<float>(y), ub, 8);
    }"""
    x = np.ones(8, np.float32)
    with pytest.raises(KernelError, match="nothing orders the two cores"):
        run_source(tmp_path, PRELUDE + source, {"x": x}, x, blocks=3)
