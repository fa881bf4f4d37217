"""The substitutes for what a chip lacks, the staged loads, and the passes over a section."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from graph_tools import graph_of, normal
from program_tools import checked, compiled

from ascforge.compiler.lowering.assemble import assemble
from ascforge.compiler.lowering.finish import finish_section
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.compiler.pipeline import compile_graph
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.dtypes import GRAPH_DTYPES, INTEGERS, DType, TensorType
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.copies import DataCopyPad
from ascforge.ir.isa.scalar import ScalarLoop
from ascforge.ir.isa.vector import Elementwise
from ascforge.ir.kernel import instructions
from ascforge.ir.kernel_text import format_kernel
from ascforge.ir.target import Memory, Unit, find_target
from ascforge.runtime.diff.check import diff
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.sim import run_sim

both_chips = pytest.mark.parametrize("target", ["a2", "950pr"])


def edges(dtype):
    if dtype.is_integer:
        low, high = dtype.extremes
        return np.array([low, low + 1, low // 2, 0, 1, 2, 7, high // 2, high - 1, high], dtype.numpy)
    return np.array([0.0, -0.0, 0.5, -0.5, -1.5, 2.5, 300, -300, 6e4, np.inf, -np.inf, np.nan]).astype(
        dtype.numpy
    )


@both_chips
@pytest.mark.parametrize("source", GRAPH_DTYPES, ids=str)
def test_every_cast(source, target):
    checked(lambda x: tuple(x.cast(dtype) for dtype in GRAPH_DTYPES), target, x=edges(source))


@both_chips
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_ops_are_exact_at_the_extremes(dtype, target):
    names = ["add", "sub", "mul", "div", "maximum", "prelu", "less", "greater_equal", "not_equal"]

    def every(x, y):
        return *(x.op(name, y) for name in names), x.op("abs"), -x, ~x, x.op("sign"), (x < y).select(x, y)

    checked(every, target, x=edges(dtype)[:, None], y=edges(dtype)[None, :])


@both_chips
def test_rounding_keeps_the_sign_of_zero(target):
    x = np.array([-0.5, -0.0, 0.0, 0.25], np.float32)
    program = compiled(lambda x: x.op("ceil"), target, x=x).program
    assert np.signbit(collect_outputs(program, run_sim(program, {"x": x}))["y"]).tolist() == [1, 1, 0, 0]


def test_scalar_loops_are_only_for_what_the_vector_unit_lacks():
    def scalar_loops(target, dtype):
        (kernel,) = compiled(lambda x: x * x + x, target, x=TensorType(dtype, (100,))).program.kernels
        return sum(isinstance(i, ScalarLoop) for i in instructions(kernel.sections[0].body))

    assert scalar_loops("a2", DType.I64) == 1
    assert (
        scalar_loops("950pr", DType.I64) == scalar_loops("a2", DType.I32) == scalar_loops("a2", DType.I8) == 0
    )


@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16, DType.I64, DType.U8, DType.BOOL], ids=str)
@pytest.mark.parametrize("perm", list(itertools.permutations(range(3))), ids=str)
def test_every_transpose_of_a_reversed_slice(perm, dtype):
    x = (normal(5, 37, 70) * 50 % 100 // 2).astype(dtype.numpy)
    checked(lambda x: x.slice(2, 68, 23, -3).transpose(perm), cores=3, ub_bytes=8192, x=x)


@both_chips
@pytest.mark.parametrize("dtype", [DType.F16, DType.I32, DType.I64], ids=str)
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (0, 1, 2)], ids=str)
def test_reductions_leave_out_the_padding(axes, dtype, target):
    x = (-1 - abs(normal(3, 13, 301)) * 3).astype(dtype.numpy)
    checked(lambda x: (x.reduce("max", axes), x.reduce("sum", axes)), target, 2, 8192, x=x)


@pytest.mark.parametrize("axis", range(3))
def test_a_gather_takes_negative_indices_on_any_axis(axis):
    checked(lambda x, i: x.op("gather", i, axis=axis), x=normal(9, 10, 11), i=np.array([[8, -9], [0, -1]]))


def test_slots_addresses_and_flags(golden):
    x, w = TensorType(DType.F32, (1000, 100)), TensorType(DType.F32, (100,))
    (kernel,) = compiled(lambda x, w: x.op("prelu", w).op("exp"), cores=2, x=x, w=w).program.kernels
    golden("lowering/prelu_exp.txt", format_kernel(kernel) + "\n")


def chain_of_temporaries(count):
    writer = SectionWriter(Unit.VECTOR, 1)
    windows = [writer.buffer("t", Memory.UB, DType.F32, 1024) for _ in range(count + 2)]
    memory = Window("x", Memory.GM, DType.F32)
    with writer.loop("step", 4):
        writer.emit(DataCopyPad(windows[0], memory, 1, 4096))
        writer.emit(*(Elementwise(b, (a,), "Abs", 1024) for a, b in itertools.pairwise(windows)))
        writer.emit(DataCopyPad(memory, windows[-1], 1, 4096))
    return writer.finish()


def test_dead_temporaries_give_up_their_bytes():
    section = finish_section(chain_of_temporaries(20), find_target("a2"))
    assert section.used_bytes(Memory.UB) == (2 + 2 + 2) * 4096


def test_the_allocator_says_what_it_needs():
    with pytest.raises(PlanError, match="need 24,576 bytes of UB, over the 16,384 allowed"):
        finish_section(chain_of_temporaries(20), find_target("a2").limited(ub_bytes=16384))


def test_a_gather_along_short_runs_copies_whole_rows_if_no_slab_takes_it():
    x, i = np.arange(24000).reshape(40, 10, 30, 2), np.array([[29, -30, 3], [0, -1, 7]] * 4)
    program = checked(lambda x, i: x.op("gather", i, axis=2), x=x, i=i)
    (gather,) = (node for k in program.kernels for node in k.reference.nodes if node.op == "gather")
    assert gather.attrs["axis"] == 0


def test_an_empty_input_is_never_read():
    def empties(x, y):
        return x.reduce("sum", (1,)), x.pad([(0, 0), (1, 1), (0, 0)], 3) + y

    checked(empties, x=normal(2, 0, 4), y=normal(4))


@pytest.mark.parametrize("shape", [(100_003,), (1001, 50)], ids=str)
def test_cores_can_split_the_axis_before_they_tile_it(shape):
    x, target = normal(*shape), find_target("a2").limited(5, 16384)
    stages = compile_graph(
        graph_of(lambda x: x.op("prelu", x.builder.const(normal(*shape[1:]))), x=x), target
    )
    plan = next(v for v in stages.fused.plans[0].variants(target, target.ub_bytes // 2) if v.tiling.block)
    program = assemble(stages.program.model, replace(stages.fused, plans=(plan,)), target)
    assert diff(program, run_sim(program, {"x": x}), {"x": x}).passed


def test_a_widened_gather_still_feeds_the_cube():
    inputs = {"x": normal(100, 64), "i": np.array([[5, 0, 9], [63, 1, 7]]), "w": normal(3, 2)}
    checked(lambda x, i, w: x.op("gather", i, axis=1).op("matmul", w), **inputs)


def test_a2_adds_compares_and_selects_i64_by_words():
    ends = [-(2**63), -(2**32) - 1, -(2**32), -(2**31) - 1, -1, 0, 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1]
    x, y = np.array(ends).reshape(-1, 1), np.array(ends)

    def ops(x, y, larger, smaller):
        for other in (y, 7, -(2**31)):
            yield from (x + other, x - other, other - x, larger(x, other), smaller(x, other))
            yield from (x < other, x <= other, x > other, x >= other)

    def model(x, y):
        return (
            *ops(x, y, lambda a, b: a.op("maximum", b), lambda a, b: a.op("minimum", b)),
            x.op("equal", y),
        )

    program = compiled(model, "a2", x=x, y=y).program
    got = collect_outputs(program, run_sim(program, {"x": x, "y": y}))
    for ours, wanted in zip(got.values(), (*ops(x, y, np.maximum, np.minimum), x == y), strict=True):
        np.testing.assert_array_equal(ours, wanted)
    calls = (call for kernel in program.kernels for call in instructions(kernel.sections[0].body))
    assert {call.op for call in calls if isinstance(call, ScalarLoop)} <= {"copy"}
