"""Times a kernel by playing its busiest core, and a program by following what stays in L2."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ascforge.ir.kernel import Kernel, Section
from ascforge.ir.program import GlobalTensor, LoweredProgram
from ascforge.ir.target import Target
from ascforge.ir.timing.accesses import GlobalCopy, find_accesses
from ascforge.ir.timing.constants import HAND_OVER, Chip, chip_of
from ascforge.ir.timing.costs import CostTable
from ascforge.ir.timing.l2 import L2Contents
from ascforge.ir.timing.limit import limit_us
from ascforge.ir.timing.memory import MemoryTraffic, route_copies
from ascforge.ir.timing.outline import ControlFlow, Outline
from ascforge.ir.timing.rates import core_load_rate, launch_us
from ascforge.ir.timing.timeline import PIPES, PipeSpan, Timeline, play_together
from ascforge.ir.timing.unroll import Unroller, find_cuts
from ascforge.ir.traffic import with_assumed_values

_MEMORY_BOUND = 0.85
"""The share of the busiest pipe's time that the memory system must need to be named as the bound."""


@dataclass(frozen=True)
class KernelTime:
    estimated_us: float
    launch_us: float
    """The part of the estimate that passes before the cores start work."""
    work_bound: str
    """What limits the rest: a key of `busy_us`, or "memory" for the shared HBM and L2."""
    busy_us: Mapping[str, float]
    """For each pipe that works on the busiest core: "MTE2", or in a mix kernel "cube MTE2"."""
    limit_us: float
    hbm_bytes: int
    """What is fetched from HBM or written back to it while the kernel runs."""
    spans: tuple[PipeSpan, ...] = ()

    @property
    def bound(self) -> str:
        """`work_bound`, or "launch" if that takes longer than the work."""
        return "launch" if self.estimated_us < 2 * self.launch_us else self.work_bound

    @property
    def share(self) -> float:
        """Of the limit, and so at most 1."""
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
    return _time(kernel, target, chip, L2Contents(chip.l2_bytes, tensors, resident), spans)


def time_program(program: LoweredProgram, *, spans: int = 0) -> list[KernelTime]:
    """L2 starts empty. Each kernel finds what earlier ones left there, and pays for what it pushes out."""
    chip = chip_of(program.target)
    l2 = L2Contents(chip.l2_bytes, program.tensors)
    return [_time(kernel, program.target, chip, l2, spans) for kernel in program.kernels]


def _time(kernel: Kernel, target: Target, chip: Chip, l2: L2Contents, spans: int) -> KernelTime:
    kernel = with_assumed_values(kernel)
    accesses = [find_accesses(section) for section in kernel.sections]
    traffic = route_copies([access for found in accesses for access in found], kernel.reads, l2, chip)
    numbers = _busiest_cores(kernel.sections, accesses)
    cores = [
        _prepare(section, number, found, traffic, chip, target, named=len(kernel.sections) > 1)
        for section, number, found in zip(kernel.sections, numbers, accesses, strict=True)
    ]
    (core_us, *busy), kept = _play_whole(cores, target, spans)
    lanes = [lane for core in cores for lane in core.lanes]
    busy_us = {lane: time for lane, time in zip(lanes, busy, strict=True) if time > 0}
    start_us, run_us = launch_us(target, kernel.unit, kernel.blocks, chip), max(core_us, traffic.floor_us)
    return KernelTime(
        estimated_us=start_us + run_us,
        launch_us=start_us,
        work_bound=_bound(busy_us, traffic),
        busy_us=busy_us,
        limit_us=limit_us(kernel, traffic, target, chip),
        hbm_bytes=round(traffic.hbm_bytes),
        spans=kept,
    )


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
    traffic: MemoryTraffic,
    chip: Chip,
    target: Target,
    *,
    named: bool,
) -> _TimedCore:
    """A core gets the part of the shared bandwidth that it has of its section's bytes."""
    own = sum(float(access.moved[number]) for access in accesses)
    rivals = sum(float(access.moved.sum()) for access in accesses) / own if own else 1
    copies = {}
    for access in accesses:
        if access.stores:
            alone = chip.store_rate * target.clock_mhz
            shared = min(alone, chip.l2_rate / rivals)
        else:
            missed, slowdown = traffic.missed[access], traffic.slowdown(access, chip)
            alone = core_load_rate(target, section.unit, 1, missed, chip)
            shared = core_load_rate(target, section.unit, rivals, missed, chip, slowdown)
        copies[id(access.instruction)] = access, target.clock_mhz / alone, target.clock_mhz / shared
    outline = Outline(section.body, CostTable(target.arch, chip, section.buffers, copies))
    period = math.lcm(*(buffer.slots for buffer in section.buffers.values()))
    prefix = f"{section.unit.value} " if named else ""
    return _TimedCore(number, outline, period, [prefix + pipe.value for pipe in PIPES])


def _play_whole(
    cores: Sequence[_TimedCore], target: Target, room: int
) -> tuple[list[float], tuple[PipeSpan, ...]]:
    """The end and each lane's busy time. Long coupled loops are played at two lengths and extrapolated."""
    cuts = find_cuts([(core.number, core.outline.parts) for core in cores])
    dropped = {loop: cut.trips for cut in cuts for loop in cut.loops}
    played, spans = _play(cores, target, room, dropped)
    times = played
    for loops, trips, stride in cuts:
        shorter, _ = _play(cores, target, 0, dropped | dict.fromkeys(loops, trips + stride))
        gains = (more - fewer for more, fewer in zip(played, shorter, strict=True))
        times = [time + gain * trips / stride for time, gain in zip(times, gains, strict=True)]
    return times, spans


def _play(
    cores: Sequence[_TimedCore], target: Target, room: int, dropped: Mapping[ControlFlow, int]
) -> tuple[list[float], tuple[PipeSpan, ...]]:
    traces = [Unroller(core.number, core.period, dropped).unroll(core.outline.parts) for core in cores]
    timelines = [Timeline(core.outline.flags, core.lanes, target.clock_mhz, room) for core in cores]
    if len(cores) == 1:
        timelines[0].play(traces[0])
    else:
        play_together(timelines, traces, HAND_OVER)
    cycles = [max(line.end for line in timelines), *(busy for line in timelines for busy in line.busy)]
    spans = tuple(span for line in timelines for span in line.spans)
    return [c / target.clock_mhz for c in cycles], spans


def _bound(busy_us: Mapping[str, float], traffic: MemoryTraffic) -> str:
    lane = max(busy_us, key=busy_us.__getitem__, default="S")
    return "memory" if traffic.floor_us > _MEMORY_BOUND * busy_us.get(lane, 0) else lane
