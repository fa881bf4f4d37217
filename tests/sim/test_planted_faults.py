"""Plants each kind of fault in kernels that the compiler really lowered. The runtime must name it."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from graph_tools import graph_of, normal

from ascforge.compiler.pipeline import compile_graph
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import KernelError
from ascforge.ir.expr import Var, chunks, equal, less
from ascforge.ir.isa.copies import DataCopy, DataCopyPad
from ascforge.ir.isa.sync import CrossCoreSetFlag, CrossCoreWaitFlag, Flag, PipeBarrier, SetFlag, WaitFlag
from ascforge.ir.isa.vector import Elementwise, Repeats
from ascforge.ir.kernel import If, Let, Loop, instructions, walk
from ascforge.ir.target import Memory, Pipe, find_target
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.reference import run_graph
from ascforge.runtime.sim import run_sim

MODELS = {
    "vector": (lambda x, y: x.op("prelu", y) + x * y, {"x": normal(30011), "y": normal(30011, seed=1)}),
    "rows": (lambda x: x.op("softmax", axes=(1,)), {"x": normal(301, 37)}),
    "scalar": (lambda x: x.op("div", 7), {"x": (normal(9001) * 100).astype(np.int32)}),
    "cube": (lambda x: x.op("matmul", x.builder.const(normal(700, 32))), {"x": normal(2100, 700)}),
    "mix": (lambda x: x.op("matmul", x.builder.const(normal(32, 64))).op("exp"), {"x": normal(300, 32) / 8}),
    "small cube": (lambda x: x.op("matmul", x.builder.const(normal(1000, 16))), {"x": normal(16, 1000)}),
}
EVENTS = {
    "vector": ["MTE2_V", "V_MTE2", "V_MTE3", "MTE3_V"],
    "scalar": ["V_S", "S_V"],
    "cube": ["MTE2_MTE1", "MTE1_MTE2", "MTE1_M", "M_MTE1", "M_FIX", "FIX_M"],
}
FLAGS = [(model, event) for model, events in EVENTS.items() for event in events]
TILE = Var("tile")


@cache
def lowered(model):
    function, inputs = MODELS[model]
    # Few cores and little UB make loops. Whether a cube op takes an epilogue depends on its modelled time.
    target = find_target("a2") if model == "mix" else find_target("a2").limited(2, 16384)
    return compile_graph(graph_of(function, **inputs), target).program


def section_of(model):
    (section,) = lowered(model).kernels[0].sections
    return section


def rewritten(block, rule):
    """`rule` gives a statement's replacement, or None to drop it."""
    inner = (replace(s, body=rewritten(s.body, rule)) if isinstance(s, Loop | If) else s for s in block)
    return tuple(new for statement in inner if (new := rule(statement)) is not None)


def fault(model, rule=lambda statement: statement, **changes):
    program = lowered(model)
    (kernel,) = program.kernels
    planted = tuple(replace(s, body=rewritten(s.body, rule), **changes) for s in kernel.sections)
    assert planted != kernel.sections
    kernel = replace(kernel, sections=planted)
    with pytest.raises(KernelError) as error:
        list(run_sim(replace(program, kernels=(kernel,)), MODELS[model][1]))
    assert f"kernel {kernel.name}" in str(error.value)
    return error.value


def editing(kind, change, when=lambda statement: True):
    return lambda statement: (
        change(statement) if isinstance(statement, kind) and when(statement) else statement
    )


def dropping(kind, event):
    return editing(kind, lambda flag: None, lambda flag: str(flag.event) == event)


def is_store(copy):
    return copy.dst.memory is Memory.GM


def is_load(copy):
    return copy.src.memory is Memory.GM


@pytest.mark.parametrize("model", MODELS)
def test_the_kernels_are_sound_as_lowered(model):
    program, inputs = lowered(model), MODELS[model][1]
    actual = collect_outputs(program, run_sim(program, inputs))["y"]
    expected = run_graph(program.model, inputs)["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("model", "event"), FLAGS)
def test_a_flag_dropped(model, event):
    assert fault(model, dropping(Flag, event)).kind == "race"


@pytest.mark.parametrize(("model", "event"), FLAGS)
def test_half_of_a_flag_dropped(model, event):
    without_set, without_wait = (fault(model, dropping(kind, event)) for kind in (SetFlag, WaitFlag))
    assert without_set.kind == "deadlock"
    assert without_wait.kind in ("double set", "unpaired flag")
    assert event in without_set.message
    assert event in without_wait.message


@pytest.mark.parametrize(
    ("dropped", "kind"),
    [
        (CrossCoreSetFlag, "deadlock"),
        (CrossCoreWaitFlag, "unpaired flag"),
        (CrossCoreSetFlag | CrossCoreWaitFlag, "race"),
    ],
)
def test_cross_core_flags_dropped(dropped, kind):
    assert fault("mix", editing(dropped, lambda flag: None)).kind == kind


def test_the_barrier_between_small_mmads_dropped():
    error = fault(
        "small cube", editing(PipeBarrier, lambda barrier: None, lambda barrier: barrier.on is Pipe.M)
    )
    assert (error.kind, "PipeBarrier<PIPE_M>" in error.message) == ("race", True)


@pytest.mark.parametrize("side", [is_load, is_store])
def test_a_tail_rounded_up(side):
    rule = editing(DataCopyPad, lambda copy: replace(copy, row_bytes=chunks(copy.row_bytes, 32) * 32), side)
    assert fault("vector", rule).kind == "bounds"


@pytest.mark.parametrize(("side", "kind"), [(is_load, "junk"), (is_store, "unwritten")])
def test_a_tail_rounded_down(side, kind):
    error = fault(
        "vector", editing(DataCopyPad, lambda copy: DataCopy(copy.dst, copy.src, copy.row_bytes // 4), side)
    )
    assert (error.kind, "element [30008]" in error.message) == (kind, True)


@pytest.mark.parametrize(("side", "kind"), [(is_load, "junk"), (is_store, "unwritten")])
def test_the_end_of_each_row_left_out(side, kind):
    def shorten(copy):
        gm_gap, ub_gap = ("src_gap", "dst_gap") if side is is_load else ("dst_gap", "src_gap")
        gaps = {gm_gap: getattr(copy, gm_gap) + 20, ub_gap: getattr(copy, ub_gap) + 1}
        return replace(copy, row_bytes=copy.row_bytes - 20, **gaps)

    assert fault("rows", editing(DataCopyPad, shorten, side)).kind == kind


def test_two_live_buffers_overlapped():
    section = section_of("vector")
    loads = [i.dst.name for i in instructions(section.body) if isinstance(i, DataCopyPad) and is_load(i)]
    first, second = (section.buffers[name] for name in loads)
    error = fault("vector", buffers={**section.buffers, second.name: replace(second, address=first.address)})
    assert error.kind == "overlap"
    assert first.name in error.message
    assert second.name in error.message


@pytest.mark.parametrize(("shift", "kind"), [(4, "alignment"), (16384, "capacity")])
def test_a_buffer_misplaced(shift, kind):
    buffers = {
        name: replace(b, address=b.address + shift) for name, b in section_of("vector").buffers.items()
    }
    assert fault("vector", buffers=buffers).kind == kind


def test_a_misaligned_operand():
    error = fault("vector", editing(Elementwise, lambda call: replace(call, dst=call.dst[1])))
    assert error.kind == "alignment"
    assert "core 0" in error.where
    assert "block" in error.where


def test_an_overflowing_field():
    too_many_rows = editing(DataCopyPad, lambda copy: replace(copy, rows=4096))
    assert "field: blockCount is 4096" in str(fault("rows", too_many_rows))
    too_many_repeats = editing(
        Elementwise,
        lambda call: replace(call, extent=replace(call.extent, times=256)),
        lambda call: isinstance(call.extent, Repeats),
    )
    assert "field: repeatTime is 256" in str(fault("rows", too_many_repeats))


def test_a_type_that_the_chip_lacks():
    def as_bf16(call):
        return replace(
            call, dst=call.dst.as_type(DType.BF16), sources=tuple(s.as_type(DType.BF16) for s in call.reads)
        )

    assert fault("vector", editing(Elementwise, as_bf16, lambda call: len(call.reads) == 2)).kind == "dtype"


def test_a_tile_skipped():
    assert (
        fault("vector", editing(DataCopyPad, lambda copy: If(1 - equal(TILE, 5), (copy,)), is_store)).kind
        == "unwritten"
    )


def test_two_cores_writing_the_same_bytes():
    assert any(isinstance(s, Let) and s.var == TILE for s in walk(section_of("vector").body))
    same_tile = editing(
        Let, lambda let: Let(TILE, let.value - less(let.value, 2) * let.value), lambda let: let.var == TILE
    )
    error = fault("vector", same_tile)
    assert error.kind == "race"
    assert "core 0" in str(error)
    assert "core 1" in str(error)
