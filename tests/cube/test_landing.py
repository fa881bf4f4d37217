"""On 950, results that go from L0C straight into the vector cores' UB."""

from dataclasses import replace

import pytest
from cube_tools import edited
from graph_tools import normal
from host_tools import needs_compiler
from program_tools import checked, compiled

from ascforge.compiler.lowering.assemble import assemble
from ascforge.compiler.tiling.plan import PlanError
from ascforge.driver.program import Program
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import KernelError
from ascforge.ir.isa.cube import FixpipeToUb
from ascforge.ir.isa.sync import CrossCoreSetFlag, CrossCoreWaitFlag
from ascforge.ir.kernel import instructions
from ascforge.ir.program import Role
from ascforge.ir.target import Memory, Pipe, find_target
from ascforge.runtime.diff.check import diff
from ascforge.runtime.host import run_host
from ascforge.runtime.sim import run_sim


def weight(x, *shape):
    return x.builder.const(normal(*shape, dtype=x.dtype))


def layer(columns):
    return lambda x: x.op("matmul", weight(x, x.shape[-1], columns)).op("prelu", weight(x, columns))


def conv(x, outputs, groups=1):
    w = weight(x, outputs, x.shape[1] // groups, 3, 3)
    y = x.op("conv", w, strides=(1, 1), dilations=(1, 1), pads=((1, 1), (1, 1)), groups=groups)
    return y.op("prelu", weight(x, outputs, 1, 1))


def residual(x):
    return conv(x.transpose((0, 3, 1, 2)), x.shape[3], groups=2).transpose((0, 2, 3, 1)) + x


CASES = {
    "tails": (layer(72), normal(1501, 40)),
    "several strips": (layer(300), normal(333, 40, dtype=DType.F16)),
    "bf16": (layer(48), normal(2, 301, 24, dtype=DType.BF16)),
    "only a slice": (lambda x: x.op("matmul", weight(x, 40, 10)), normal(1300, 40)),
    "softmax": (lambda x: x.op("matmul", weight(x, 32, 50)).op("softmax", axes=(1,)), normal(700, 32) / 8),
    "edge transposes": (lambda x: conv(x, 10), normal(5, 3, 13, 24)),
    "grouped residual": (residual, normal(2, 9, 11, 64)),
}


def landings(program):
    found = (i for kernel in program.kernels for i in instructions(kernel.sections[0].body))
    return [instruction for instruction in found if isinstance(instruction, FixpipeToUb)]


def landed_programs(function, x, ub_bytes=None):
    """The model with each design of its one kernel that lands in UB and fits."""
    compilation = compiled(function, "950pr", 4, ub_bytes, x=x)
    target, (plan,) = compilation.program.target, compilation.fused.plans
    for variant in plan.variants(target, target.ub_bytes):
        if variant.tiling.landing_slots:
            try:
                yield assemble(
                    compilation.program.model, replace(compilation.fused, plans=(variant,)), target
                )
            except PlanError:
                continue


@pytest.mark.parametrize("ub_bytes", [None, 65536])
@pytest.mark.parametrize("name", CASES)
def test_every_landed_design_gives_the_result(name, ub_bytes):
    function, x = CASES[name]
    programs = list(landed_programs(function, x, ub_bytes))
    assert programs
    for program in programs:
        report = diff(program, run_sim(program, {"x": x}), {"x": x})
        assert report.passed, report.failure.message


@needs_compiler
@pytest.mark.parametrize("name", ["several strips", "edge transposes"])
def test_the_source_runs_on_the_host(name, tmp_path):
    function, x = CASES[name]
    program = next(landed_programs(function, x))
    Program(program).save(tmp_path)
    report = diff(program, run_host(program, tmp_path, {"x": x}), {"x": x})
    assert report.passed, report.failure.message


def test_the_tuner_picks_it_on_950_only():
    on_950, on_a2 = (compiled(layer(64), target, x=normal(4096, 64)).program for target in ("950pr", "a2"))
    assert landings(on_950)
    assert on_950.arena_bytes(Role.WORKSPACE) == 0
    assert not landings(on_a2)


def fault(kind, change, program=None):
    function, x = CASES["tails"]
    program = program or next(landed_programs(function, x))
    with pytest.raises(KernelError) as error:
        list(run_sim(edited(program, kind, change), {"x": x}))
    return error.value


FULL, FREE = 0, 1
CROSS = CrossCoreSetFlag | CrossCoreWaitFlag


@pytest.mark.parametrize("id", [FULL, FREE])
@pytest.mark.parametrize(
    ("dropped", "kind"),
    [(CrossCoreSetFlag, "deadlock"), (CrossCoreWaitFlag, "unpaired flag"), (CROSS, "race")],
)
def test_cross_core_flags_dropped(id, dropped, kind):
    error = fault(dropped, lambda flag: None if flag.id == id else flag)
    assert error.kind == kind
    if kind == "race":
        assert all(words in str(error) for words in ("of UB", "cube core", "vector core"))
    else:
        assert f"cross-core flag {id}" in error.message


@pytest.mark.parametrize(("right", "wrong"), [(Pipe.FIX, Pipe.M), (Pipe.V, Pipe.MTE2)])
def test_a_flag_set_from_the_wrong_pipe(right, wrong):
    error = fault(CrossCoreSetFlag, lambda flag: replace(flag, after=wrong) if flag.after is right else flag)
    assert error.kind == "race"


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda copy: replace(copy, m=copy.m - 1), "junk"),
        (lambda copy: replace(copy, n=copy.n - 16), "junk"),
        (lambda copy: replace(copy, sub_block=0), "race"),
        (lambda copy: replace(copy, sub_block=2), "field"),
        (lambda copy: replace(copy, dst=copy.dst[1]), "alignment"),
        (lambda copy: replace(copy, dst_pitch=copy.dst_pitch * 4), "bounds"),
    ],
)
def test_a_damaged_fixpipe(change, kind):
    assert fault(FixpipeToUb, change).kind == kind


def test_both_kinds_of_core_must_agree_on_the_buffer():
    program = next(landed_programs(*CASES["tails"]))
    ((cube, vector),) = (kernel.sections for kernel in program.kernels)
    moved = {n: replace(b, address=0) if b.memory is Memory.UB else b for n, b in cube.buffers.items()}
    kernel = replace(program.kernels[0], sections=(replace(cube, buffers=moved), vector))
    error = fault(FixpipeToUb, lambda copy: copy, replace(program, kernels=(kernel,)))
    assert (error.kind, "not laid out as its vector cores'" in error.message) == ("memory", True)


def test_a2_has_no_such_path():
    (copy,) = landings(next(landed_programs(*CASES["tails"])))
    with pytest.raises(KernelError, match="only 950"):
        copy.check(find_target("a2").arch)


def test_a_product_that_is_sliced_away_has_nothing_to_land():
    def model(x, other):
        product = x.op("matmul", x.builder.const(normal(16, 16)))
        return product.op("concat", other, axis=1).slice(1, 16, 16).op("abs")

    checked(model, "950pr", x=normal(16, 16), other=normal(16, 16, seed=1))
