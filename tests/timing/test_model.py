from dataclasses import replace

import pytest
from graph_tools import normal
from kernel_tools import SYNC, KernelBuilder, copy, handoff
from program_tools import compiled

from ascforge.codegen.emit import emit_kernel
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.errors import KernelError
from ascforge.ir.expr import CORE, Var, equal, evaluate, less
from ascforge.ir.graph import Graph, Origin
from ascforge.ir.isa.arrange import Gather
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.cache import SetL2CacheHint
from ascforge.ir.isa.calls import CALLS
from ascforge.ir.isa.copies import DataCopyPad
from ascforge.ir.isa.scalar import ScalarLoop
from ascforge.ir.isa.sync import CrossCoreSetFlag, CrossCoreWaitFlag
from ascforge.ir.isa.vector import Elementwise, HighLevel
from ascforge.ir.kernel import If, Kernel, Loop, Section
from ascforge.ir.program import Role
from ascforge.ir.target import Arch, Memory, Pipe, Unit, find_target
from ascforge.ir.timing import launch_us, model, time_kernel, time_program
from ascforge.ir.timing.accesses import find_accesses
from ascforge.ir.timing.banks import Stream, repeat_cycles
from ascforge.ir.timing.constants import chip_of
from ascforge.ir.timing.unroll import Unroller
from ascforge.ir.timing.vector_rates import vector_cost
from ascforge.ir.traffic import moved_bytes
from ascforge.runtime.diff.check import diff
from ascforge.runtime.sim import run_sim

F16, F32 = DType.F16, DType.F32
STEP = Var("step")


def timed(builder, *bodies, cores=1, **options):
    units = [Unit.VECTOR] if len(bodies) == 1 else [Unit.CUBE, Unit.VECTOR]
    sections = tuple(
        Section(unit, cores << place, builder.buffers, tuple(body))
        for place, (unit, body) in enumerate(zip(units, bodies, strict=True))
    )
    kernel = Kernel("k", sections, tuple(builder.tensors), (), Graph("k", (), {}, {}, {}), (), (), ())
    return time_kernel(kernel, builder.tensors, builder.target, **options)


def cycles(builder, *bodies, **options):
    time = timed(builder, *bodies, **options)
    return (time.estimated_us - time.launch_us) * builder.target.clock_mhz


def softmax(x):
    powers = (x - x.reduce("max", [1])).op("exp")
    return powers / powers.reduce("sum", [1])


def conv(x, w):
    return x.op("conv", w, strides=(1, 1), dilations=(1, 1), pads=((1, 1), (1, 1)), groups=1).op("abs")


PROGRAMS = {
    "broadcast": (lambda x, b: x * b, {"x": TensorType(F32, (701, 9001)), "b": TensorType(F32, (9001,))}),
    "softmax": (softmax, {"x": TensorType(F16, (9000, 1000))}),
    "matmul": (
        lambda a, b: a.op("matmul", b),
        {"a": TensorType(F16, (3000, 4100)), "b": TensorType(F16, (4100, 1808))},
    ),
    "conv": (conv, {"x": TensorType(F16, (16, 64, 90, 90)), "w": normal(64, 64, 3, 3, dtype=F16)}),
}


@pytest.fixture(
    scope="module", params=[(name, t) for name in PROGRAMS for t in ("a2", "950pr")], ids="-".join
)
def program(request):
    name, target = request.param
    function, inputs = PROGRAMS[name]
    return compiled(function, target, **inputs).program


def test_extrapolation_agrees_with_walking_every_trip(program, monkeypatch):
    quick = [time.estimated_us for time in time_program(program)]

    def every_trip(self, flow, loop):
        return self._trips(flow, loop, range(evaluate(loop.count, self.env)))

    monkeypatch.setattr(Unroller, "_rolled", every_trip)
    monkeypatch.setattr(model, "find_cuts", lambda sections: [])
    assert quick == pytest.approx([time.estimated_us for time in time_program(program)], rel=0.03)


def test_sampled_traffic_agrees_with_the_exact_count(program):
    for kernel in program.kernels:
        sampled = sum(a.moved.sum() for section in kernel.sections for a in find_accesses(section))
        assert sampled == pytest.approx(moved_bytes(kernel), rel=0.03)


def test_spans_are_bounded_and_take_turns_on_each_pipe(program):
    for kernel, time, plain in zip(
        program.kernels, time_program(program, spans=40), time_program(program), strict=True
    ):
        assert replace(time, spans=()) == plain
        assert 0 < len(time.spans) <= 40 * len(kernel.sections)
        ends = dict.fromkeys(time.busy_us, 0.0)
        for span in time.spans:
            assert ends[span.pipe] - 1e-9 <= span.start_us < span.end_us <= time.estimated_us
            ends[span.pipe] = span.end_us


@pytest.mark.parametrize("target", ["a2", "a3", "950pr"])
def test_the_limit_of_a_vector_kernel_is_what_it_must_fetch(target):
    x = TensorType(F16, (8192, 8192))
    (time,) = time_program(compiled(lambda x, y: x + y, target, x=x, y=x).program)
    assert 1 < time.limit_us - 2 * x.nbytes / chip_of(find_target(target)).hbm_rate <= time.launch_us
    assert time.bound == "memory"
    assert time.share == time.limit_us / time.estimated_us <= 1


@pytest.mark.parametrize(
    ("target", "dtype", "peak"),
    [("a2", F16, 24 * 1850 * 4096), ("a2", F32, 24 * 1850 * 1024), ("950pr", F32, 32 * 1650 * 256)],
)
def test_the_limit_of_a_matmul_is_its_arithmetic(target, dtype, peak, monkeypatch):
    monkeypatch.setattr("ascforge.compiler.pipeline.multiply_in_parts", lambda graph, _: graph)
    x = TensorType(dtype, (2048, 2048))
    (time,) = time_program(compiled(lambda a, b: a.op("matmul", b), target, a=x, b=x).program)
    part = find_target(target)
    assert time.limit_us == pytest.approx(launch_us(part, "cube", part.cube_cores) + 2048**3 / peak)
    assert time.estimated_us > time.limit_us


def test_a_small_kernel_is_bound_by_its_launch():
    (time,) = time_program(compiled(lambda x: x * x, x=TensorType(F32, (64,))).program)
    assert time.bound == "launch"


@pytest.mark.parametrize(("rows", "hits"), [(1024, True), (2**16, False)])
def test_what_a_kernel_wrote_hits_l2_if_it_fits(rows, hits):
    x = TensorType(F32, (rows, 1024))

    def two_ops(x):
        with x.builder.at(Origin("abs", "model.py:2")):
            magnitude = x.op("abs")
        return magnitude.op("exp")

    first, second = time_program(compiled(two_ops, fuse=False, x=x).program)
    assert first.hbm_bytes >= x.nbytes
    assert second.hbm_bytes == 0 if hits else second.hbm_bytes >= x.nbytes


@pytest.mark.parametrize("target", ["a2", "950pr"])
def test_only_a_dependent_call_pays_its_fixed_part(target):
    builder = KernelBuilder(target)
    x, y, z = (builder.buffer(name, F32, 4096) for name in "xyz")
    first = Elementwise(y, (x,), "Abs", 4096)
    alone = cycles(builder, [first])
    assert cycles(builder, [first, Elementwise(z, (x,), "Abs", 4096)]) - alone == pytest.approx(64)
    fixed = vector_cost(first, builder.target.arch).fixed
    assert cycles(builder, [first, Elementwise(z, (y,), "Abs", 4096)]) - alone == pytest.approx(64 + fixed)


def test_pipes_overlap_unless_a_flag_or_a_barrier_orders_them():
    builder = KernelBuilder()
    x, y = (builder.buffer(name, F32, 8192) for name in "xy")
    load, work = copy(x, builder.tensor("g", F32, 8192, Role.INPUT), 8192), Elementwise(y, (y,), "Exp", 8192)
    loading, working = cycles(builder, [load]), cycles(builder, [work])
    assert cycles(builder, [load, work]) == pytest.approx(loading)
    assert cycles(builder, [load, *handoff("MTE2_V"), work]) == pytest.approx(loading + working, abs=10)
    assert cycles(builder, [load, SYNC, work]) == pytest.approx(loading + working, abs=10)


def test_scalar_work_is_paid_by_the_element():
    builder = KernelBuilder()
    x = builder.buffer("x", DType.I32, 1000)
    time = timed(builder, [ScalarLoop("div", x, (x, x), 1000)])
    assert (time.bound, time.busy_us["S"] * 1850) == ("S", pytest.approx(34_000, abs=10))


def test_a_billion_trips_are_not_walked():
    builder = KernelBuilder()
    x = builder.buffer("x", F32, 4096)
    loop = Loop(STEP, 10**9, (Elementwise(x, (x,), "Abs", 4096),))
    assert cycles(builder, [loop]) == pytest.approx(88 * 10**9)


def test_the_busiest_core_is_the_one_that_is_timed():
    builder = KernelBuilder()
    load = copy(builder.buffer("x", F32, 8192), builder.tensor("g", F32, 8192, Role.INPUT), 8192)
    lone = cycles(builder, [Loop(STEP, 9, (load,))])
    assert cycles(builder, [Loop(STEP, CORE * 8 + 1, (load,))], cores=2) == pytest.approx(lone, rel=0.02)


def test_short_and_unaligned_rows_cost_more():
    builder = KernelBuilder()
    x, g = builder.buffer("x", F32, 8192), builder.tensor("g", F32, 2**20, Role.INPUT)
    loads = [
        DataCopyPad(x, g, *rows) for rows in [(1, 32768), (64, 512, 512), (64, 512, 508), (8192, 4, 508)]
    ]
    costs = [cycles(builder, [load]) for load in loads]
    assert costs == sorted(set(costs))


@pytest.mark.parametrize("trips", [12, 1000])
def test_a_ring_lets_the_two_sections_overlap(trips):
    builder = KernelBuilder()
    x, g = builder.buffer("x", F32, 2**15), builder.tensor("g", F32, 2**15, Role.INPUT)
    produce, consume = copy(x, g, 2**15), [Elementwise(x, (x, x), "Div", 2**15)] * 2

    def ring(slots):
        wait = If(less(slots - 1, STEP), (CrossCoreWaitFlag(1),))
        cube = Loop(STEP, trips, (wait, produce, CrossCoreSetFlag(Pipe.MTE2, 0)))
        vector = Loop(STEP, trips, (CrossCoreWaitFlag(0), *consume, CrossCoreSetFlag(Pipe.V, 1)))
        return timed(builder, [cube], [vector])

    serial, overlapped = ring(1), ring(2)
    both = serial.busy_us["cube MTE2"] + serial.busy_us["vector V"]
    assert overlapped.bound == "vector V"
    assert overlapped.busy_us["vector V"] < overlapped.estimated_us - overlapped.launch_us < 0.75 * both
    assert serial.estimated_us - serial.launch_us > both


def exchange(builder, trips, lag=0, every=1):
    """Flags both ways. The vector core is `lag` trips behind, and has more to do on one trip in `every`."""
    x, g = builder.buffers["x"].window, Window("g", Memory.GM, F32)
    wait = If(less(1, STEP), (CrossCoreWaitFlag(1),))
    cube = Loop(STEP, trips, (wait, copy(x, g, 2**12), CrossCoreSetFlag(Pipe.MTE2, 0)))
    rare = If(equal((STEP - lag) % every, every - 1), (Elementwise(x, (x,), "Exp", 2**15),))
    work = (CrossCoreWaitFlag(0), Elementwise(x, (x,), "Abs", 2**12), rare, CrossCoreSetFlag(Pipe.V, 1))
    return cube, Loop(STEP, trips + lag, (If(less(lag - 1, STEP), work),))


@pytest.mark.parametrize(
    "loops",
    [
        [{"trips": 43, "lag": 1}],
        [{"trips": 31, "lag": 2}],
        [{"trips": 640, "lag": 1, "every": 32}],
        [{"trips": 700, "every": 7}],
        [{"trips": 500, "every": 5}, {"trips": 60}],
    ],
    ids=str,
)
def test_pipelined_loops_are_extrapolated_as_they_play(loops, monkeypatch):
    builder = KernelBuilder()
    builder.buffer("x", F32, 2**15), builder.tensor("g", F32, 2**15, Role.INPUT)
    bodies = list(zip(*(exchange(builder, **loop) for loop in loops), strict=True))
    quick = cycles(builder, *bodies)
    monkeypatch.setattr(model, "find_cuts", lambda sections: [])
    assert quick == pytest.approx(cycles(builder, *bodies), rel=0.01)


@pytest.mark.parametrize(
    ("points", "keys", "blocks"), [(16, 16, 16), (90, 12, 5), (150, 32, 150), (400, 7, 97)]
)
def test_a_flattened_causal_loop(points, keys, blocks, monkeypatch):
    builder = KernelBuilder()
    x, g = builder.buffer("x", F32, 2**14), builder.tensor("g", F32, 2**14, Role.INPUT)

    def due(step, *work):
        return If(less(step % keys * blocks, (step // keys + CORE) % blocks * keys + 1), work)

    load, wait = due(STEP, copy(x, g, 2**14)), If(less(1, STEP), (CrossCoreWaitFlag(1),))
    cube = Loop(STEP, points * keys, (wait, load, CrossCoreSetFlag(Pipe.MTE2, 0)))
    work = due(STEP - 1, Elementwise(x, (x,), "Exp", 2**14))
    behind = If(less(0, STEP), (CrossCoreWaitFlag(0), work, CrossCoreSetFlag(Pipe.V, 1)))
    bodies = [cube], [Loop(STEP, points * keys + 1, (behind,))]
    (access,) = find_accesses(Section(Unit.CUBE, 1, builder.buffers, (cube,)))
    loads = sum(evaluate(load.condition, {"step": step, CORE.name: 0}) for step in range(points * keys))
    assert access.moved.sum() == pytest.approx(loads * 2**16, rel=0.05)
    quick = cycles(builder, *bodies)
    monkeypatch.setattr(model, "find_cuts", lambda sections: [])
    assert quick == pytest.approx(cycles(builder, *bodies), rel=0.03)


def test_an_inner_loop_that_grows_with_the_outer_one():
    builder = KernelBuilder()
    x = builder.buffer("x", F32, 4096)
    inner = Loop(Var("key"), STEP + 1, (Elementwise(x, (x,), "Abs", 4096),))
    assert cycles(builder, [Loop(STEP, 200, (inner,))]) == pytest.approx(88 * 200 * 201 / 2, rel=0.02)


@pytest.mark.parametrize(
    ("target", "name", "dtype", "per_cycle"),
    [
        ("a2", "Abs", F16, 128),
        ("a2", "Exp", F16, 32),
        ("a2", "Sqrt", F32, 32),
        ("a2", "Gather", F16, 5),
        ("a2", "Gather", F32, 5),
        ("950pr", "Ln", F16, 16),
        ("950pr", "Abs", F32, 64),
        ("950pr", "Abs", DType.I32, 32),
        ("950pr", "Gather", F32, 32),
    ],
)
def test_vector_calls_run_at_their_documented_rates(target, name, dtype, per_cycle):
    builder = KernelBuilder(target)
    x, y, offsets = (builder.buffer(*pair, 8192) for pair in [("x", dtype), ("y", dtype), ("at", DType.U32)])

    def call(count):
        return Gather(y, (x, offsets), count) if name == "Gather" else Elementwise(y, (x,), name, count)

    assert cycles(builder, [call(8192)]) - cycles(builder, [call(4096)]) == pytest.approx(4096 / per_cycle)


@pytest.mark.parametrize("arch", Arch)
@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if call.scratch])
def test_a_high_level_call_costs_more_than_a_division(name, arch):
    x, scratch = Window("x", Memory.UB, F32), Window("scratch", Memory.UB, DType.U8)
    division = vector_cost(Elementwise(x, (x, x), "Div", 64), arch)
    assert vector_cost(HighLevel(x, (x,), name, scratch, 64), arch).slope > 2 * division.slope


@pytest.mark.parametrize(
    ("arch", "dst", "sources", "expected"),
    [
        (Arch.A2, Stream(0x20000), [Stream(0), Stream(0x10100)], 1),
        (Arch.A2, Stream(0x20000), [Stream(0), Stream(0x10000)], 2),
        (Arch.A2, Stream(0x4000), [Stream(0)], 1),
        (Arch.A2, Stream(0x4020), [Stream(0)], 2),
        (Arch.A2, Stream(0x20000, 16, 1), [Stream(0)], 8),
        (Arch.A2, Stream(0x20000, 8, 1), [Stream(0)], 4),
        (Arch.A2, Stream(0x20000, 17, 1), [Stream(0)], 1),
        (Arch.A950, Stream(0x4000), [Stream(0)], 1),
        (Arch.A950, Stream(0x4000, 8, 1), [Stream(0)], 8),
    ],
)
def test_bank_conflicts(arch, dst, sources, expected):
    assert repeat_cycles(arch, dst, sources) == expected


def test_a_cache_hint_is_emitted_and_changes_no_value():
    inputs = {"x": normal(300)}
    program = compiled(lambda x: x * x, **inputs).program
    (kernel,), hint = program.kernels, SetL2CacheHint(Window(program.kernels[0].reads[0], Memory.GM, F32))
    (section,) = kernel.sections
    kernel = replace(kernel, sections=(replace(section, body=(hint, *section.body)),))
    program = replace(program, kernels=(kernel,))
    source = emit_kernel(kernel, program)
    assert ".SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);" in source
    assert diff(program, run_sim(program, inputs), inputs).passed
    assert time_kernel(kernel, program.tensors, program.target, frozenset(kernel.reads)).hbm_bytes >= 1200


@pytest.mark.parametrize(
    ("window", "message"),
    [(Window("x", Memory.UB, F32), "not in global memory"), (Window("x", Memory.GM, F32, 8), "whole tensor")],
)
def test_a_cache_hint_takes_a_whole_global_tensor(window, message):
    with pytest.raises(KernelError, match=message):
        SetL2CacheHint(window).check(find_target("a2").arch)
