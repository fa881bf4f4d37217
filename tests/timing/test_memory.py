"""Launches, the rates of the shared memories, and who pays for what L2 holds."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from program_tools import compiled

from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.cache import SetL2CacheHint
from ascforge.ir.program import GlobalTensor, Role
from ascforge.ir.target import PARTS, Memory, Unit, find_target
from ascforge.ir.timing import core_load_rate, launch_us, time_kernel, time_program
from ascforge.ir.timing.constants import MIB, chip_of
from ascforge.ir.timing.l2 import L2Contents

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from calibration.streams import stream

A2 = find_target("a2")


def f16(*shape):
    return TensorType(DType.F16, shape)


def test_a_launch_takes_longer_the_more_cores_it_starts():
    assert stream(A2, "cast", ["f16"], "f32", 1031, 1).time().estimated_us < 1.6
    assert 6 < stream(A2, "cast", ["f16"], "f32", 1031, 48).time().estimated_us < 7
    assert launch_us(A2, "cube", 24) < launch_us(A2, "vector", 48) < launch_us(A2, "mix", 24)


@pytest.mark.parametrize(("cores", "gb_per_s"), [(1, 101), (8, 69), (40, 42), (48, 34)])
def test_a_cores_rate_follows_the_profile_of_910b1(cores, gb_per_s):
    assert core_load_rate(A2, Unit.VECTOR, cores) == pytest.approx(1000 * gb_per_s, rel=0.15)
    assert core_load_rate(A2, Unit.VECTOR, cores, missed=0) > 1000 * gb_per_s


@pytest.mark.parametrize("target", ["a2", "950pr"])
@pytest.mark.parametrize("operands", [1, 2])
@pytest.mark.parametrize("mib", [16, 64, 128, 512])
def test_bypass_gains_no_more_than_in_the_published_add(target, operands, mib):
    part = find_target(target)
    built = stream(part, "add" if operands == 2 else "cast", ["f16"] * operands, "f16", mib * MIB // 2, 48)
    (section,) = built.kernel.sections
    hints = [SetL2CacheHint(Window(name, Memory.GM, DType.F16)) for name in built.kernel.reads]
    kernel = replace(built.kernel, sections=(replace(section, body=(*hints, *section.body)),))
    plain, bypassing = built.time().estimated_us, time_kernel(kernel, built.tensors, part).estimated_us
    nbytes = (operands + 1) * mib * MIB
    if nbytes <= chip_of(part).l2_bytes:
        assert bypassing >= plain
    else:
        assert bypassing >= 0.67 * plain and nbytes / bypassing <= 1.5 * chip_of(part).hbm_rate


def test_later_kernels_pay_for_the_results_that_earlier_ones_left():
    x = f16(2**24)

    def apart(*inputs):
        return tuple(value.op("abs") for value in inputs)

    times = time_program(compiled(apart, fuse=False, **{f"x{number}": x for number in range(12)}).program)
    assert times[0].hbm_bytes == x.nbytes and times[-1].hbm_bytes == 2 * x.nbytes
    assert times[-1].estimated_us > 1.5 * times[0].estimated_us
    assert sum(time.hbm_bytes for time in times) == 24 * x.nbytes - chip_of(A2).l2_bytes / 2
    assert all(time.share <= 1 for time in times)


@pytest.mark.parametrize(("offset", "written_back"), [(0, 0), (400, 400)])
def test_workspace_that_is_overwritten_in_l2_is_not_written_back(offset, written_back):
    places = {"first": 0, "second": offset}
    tensors = {name: GlobalTensor(name, name, f16(200), Role.WORKSPACE, at) for name, at in places.items()}
    l2 = L2Contents(1000, tensors | {"w": GlobalTensor("w", "w", f16(300), Role.WEIGHT)})
    assert [l2.admit({name: 400}, {name: 400}) for name in places] == [0, 0]
    assert l2.admit({"w": 600}, {}) == written_back
    assert [l2.share_of(name) for name in ("first", "second", "w")] == [0, 1, 1]


WORK = {
    "tiny": (lambda x: x.op("abs"), f16(1031)),
    "fits L2": (lambda x: x.op("abs"), f16(4096, 4096)),
    "overflows L2": (lambda x: x.op("abs"), f16(8192, 16384)),
    "a slice": (lambda x: x.slice(0, 0, 8).op("abs"), f16(65536, 4096)),
    "mostly stores": (lambda x: x + x.builder.const(np.ones((8192, 1), np.float16)), f16(1, 16384)),
    "thin product": (lambda x: x.slice(0, 0, 16).op("matmul", x), f16(2048, 2048)),
}


@pytest.mark.parametrize("part", ["Ascend910B4-1", "Ascend950DT_9581"])
@pytest.mark.parametrize("name", WORK)
def test_no_kernel_beats_its_limit(name, part):
    function, x = WORK[name]
    assert all(0 < time.share <= 1 for time in time_program(compiled(function, part, x=x).program))


@pytest.mark.parametrize("part", PARTS)
def test_a_long_stream_runs_at_its_parts_own_bandwidth(part):
    target = PARTS[part]
    time = stream(target, "add", ["f32"] * 2, "f32", 2**29, target.vector_cores).time()
    assert 0.8 < time.hbm_bytes / time.estimated_us / chip_of(target).hbm_rate < 1
    assert 0.9 < time.share <= 1
