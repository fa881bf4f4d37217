"""Times a kernel by playing its busiest core, and a program by following what stays in L2."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ascforge.ir.isa.cache import SetL2CacheHint
from ascforge.ir.kernel import Kernel, Section, instructions
from ascforge.ir.program import GlobalTensor, LoweredProgram
from ascforge.ir.target import Target
from ascforge.ir.timing.accesses import GlobalCopy, find_accesses
from ascforge.ir.timing.constants import HAND_OVER, LAUNCH_US, Chip, chip_of
from ascforge.ir.timing.costs import CostTable
from ascforge.ir.timing.limit import limit_us
from ascforge.ir.timing.memory import Sharing, share_memory
from ascforge.ir.timing.outline import Outline
from ascforge.ir.timing.timeline import PIPES, PipeSpan, Timeline, play_together
from ascforge.ir.timing.unroll import COUPLED_STRIDE, Unroller

_FEWEST_COUPLED_TRIPS = 8
_MEMORY_BOUND = 0.85
"""The share of the busiest pipe's time that the memory system must need to be named as the bound."""


@dataclass(frozen=True)
class KernelTime:
    estimated_us: float
    bound: str
    """A key of `busy_us`, "memory" for the shared HBM and L2, or "launch"."""
    busy_us: Mapping[str, float]
    """For each pipe that works on the busiest core: "MTE2", or in a mix kernel "cube MTE2"."""
    limit_us: float
    hbm_bytes: int
    """What is fetched from HBM or written back to it while the kernel runs."""
    spans: tuple[PipeSpan, ...] = ()

    @property
    def share(self) -> float:
        """Of the limit. It passes 1 where L2 spares HBM a part of the footprint."""
        return self.limit_us / self.estimated_us


@dataclass(frozen=True)
class _TimedCore:
    """The core that stands for a section."""

    number: int
    outline: Outline
    period: int
    lanes: list[str]


def time_kernel(
    kernel: Kernel,
    tensors: Mapping[str, GlobalTensor],
    target: Target,
    resident: frozenset[str] = frozenset(),
    *,
    spans: int = 0,
    chip: Chip | None = None,
) -> KernelTime:
    """`resident` names the tensors that are in L2 at the start.

    Up to `spans` spans are kept for each section. `chip` replaces the target's constants.
    """
    chip = chip or chip_of(target)
    accesses = [find_accesses(section) for section in kernel.sections]
    sharing = share_memory([access for found in accesses for access in found], tensors, resident, chip)
    numbers = _busiest_cores(kernel.sections, accesses)
    cores = [
        _prepare(section, number, found, sharing, chip, target, named=len(kernel.sections) > 1)
        for section, number, found in zip(kernel.sections, numbers, accesses, strict=True)
    ]
    (core_us, *busy), kept = _play_whole(cores, target, spans)
    lanes = [lane for core in cores for lane in core.lanes]
    busy_us = {lane: time for lane, time in zip(lanes, busy, strict=True) if time > 0}
    run_us = max(core_us, sharing.floor_us)
    return KernelTime(
        estimated_us=LAUNCH_US + run_us,
        bound="launch" if run_us < LAUNCH_US else _bound(busy_us, sharing),
        busy_us=busy_us,
        limit_us=limit_us(kernel, tensors, target),
        hbm_bytes=round(sharing.hbm_bytes),
        spans=kept,
    )


def time_program(program: LoweredProgram, *, spans: int = 0) -> list[KernelTime]:
    """L2 starts empty, and then holds the most recently used tensors that fit it whole."""
    capacity = chip_of(program.target).l2_bytes
    cached: dict[str, int] = {}
    times = []
    for kernel in program.kernels:
        times.append(time_kernel(kernel, program.tensors, program.target, frozenset(cached), spans=spans))
        bypassed = _bypassed(kernel)
        for name in kernel.params:
            if name not in bypassed:
                cached.pop(name, None)
                cached[name] = program.tensors[name].type.nbytes
        while sum(cached.values()) > capacity:
            del cached[next(iter(cached))]
    return times


def _bypassed(kernel: Kernel) -> set[str]:
    found = (instruction for section in kernel.sections for instruction in instructions(section.body))
    return {instruction.tensor.name for instruction in found if isinstance(instruction, SetL2CacheHint)}


def _busiest_cores(sections: Sequence[Section], accesses: Sequence[Sequence[GlobalCopy]]) -> list[int]:
    """Those that copy most. In a mix kernel the vector core is one of the cube core's own two."""
    loads = [
        sum((access.moved for access in found), np.zeros(section.cores))
        for section, found in zip(sections, accesses, strict=True)
    ]
    first = int(loads[0].argmax())
    return [first, *(2 * first + int(load[2 * first : 2 * first + 2].argmax()) for load in loads[1:])]


def _prepare(
    section: Section,
    number: int,
    accesses: Sequence[GlobalCopy],
    sharing: Sharing,
    chip: Chip,
    target: Target,
    *,
    named: bool,
) -> _TimedCore:
    """A core gets the part of the shared bandwidth that it has of its section's bytes."""
    own = sum(float(access.moved[number]) for access in accesses)
    rivals = sum(float(access.moved.sum()) for access in accesses) / own if own else 1
    shared = {id(a.instruction): (a, sharing.us_per_byte[a] * rivals * target.clock_mhz) for a in accesses}
    outline = Outline(section.body, CostTable(target.arch, chip, section.buffers, shared))
    period = math.lcm(*(buffer.slots for buffer in section.buffers.values()))
    prefix = f"{section.unit.value} " if named else ""
    return _TimedCore(number, outline, period, [prefix + pipe.value for pipe in PIPES])


def _play_whole(
    cores: Sequence[_TimedCore], target: Target, room: int
) -> tuple[list[float], tuple[PipeSpan, ...]]:
    """The end and each lane's busy time. Coupled loops are played at two lengths and extrapolated."""
    times, dropped, spans = _play(cores, target, room, _FEWEST_COUPLED_TRIPS + COUPLED_STRIDE)
    if dropped:
        shorter = _play(cores, target, 0, _FEWEST_COUPLED_TRIPS)[0]
        times = [t + (t - s) * dropped / COUPLED_STRIDE for t, s in zip(times, shorter, strict=True)]
    return times, spans


def _play(
    cores: Sequence[_TimedCore], target: Target, room: int, coupled_trips: int
) -> tuple[list[float], int, tuple[PipeSpan, ...]]:
    unrollers = [Unroller(core.number, core.period, coupled_trips) for core in cores]
    traces = [unroller.unroll(core.outline.parts) for unroller, core in zip(unrollers, cores, strict=True)]
    timelines = [Timeline(core.outline.flags, core.lanes, target.clock_mhz, room) for core in cores]
    if len(cores) == 1:
        timelines[0].play(traces[0])
    else:
        play_together(timelines, traces, HAND_OVER)
    cycles = [max(line.end for line in timelines), *(busy for line in timelines for busy in line.busy)]
    spans = tuple(span for line in timelines for span in line.spans)
    return [c / target.clock_mhz for c in cycles], max(unroller.dropped for unroller in unrollers), spans


def _bound(busy_us: Mapping[str, float], sharing: Sharing) -> str:
    lane = max(busy_us, key=busy_us.__getitem__)
    return "memory" if sharing.floor_us >= _MEMORY_BOUND * busy_us[lane] else lane
