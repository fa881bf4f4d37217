"""Plays a trace on one core's pipes. Each works in order, on what the scalar unit has issued."""

import enum
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ascforge.ir.isa.base import Instruction
from ascforge.ir.target import Pipe

PIPES = (Pipe.S, Pipe.V, Pipe.M, Pipe.MTE1, Pipe.MTE2, Pipe.MTE3, Pipe.FIX)

# A core's state is one list, so that a steady loop can be skipped by moving all of it. For each pipe
# it holds when the pipe is free, when its last result lands and its busy cycles; then each flag's time.
_LANDED, _BUSY, FIRST_FLAG = len(PIPES), 2 * len(PIPES), 3 * len(PIPES)
_MOST_PLAYS = 4
_STEADY = 0.01


class StepKind(enum.Enum):
    WORK = enum.auto()
    SET = enum.auto()
    WAIT = enum.auto()
    BARRIER = enum.auto()
    BARRIER_ALL = enum.auto()
    SIGNAL = enum.auto()
    AWAIT = enum.auto()
    """These two cross between a cube core and its vector cores."""


class PipeStep(NamedTuple):
    kind: StepKind
    pipe: int
    issue: float
    """Scalar cycles since the step before."""
    cycles: float = 0
    latency: float = 0
    flag: int = 0
    """For work, the pipe whose last call it follows block by block, if unit flags join the two."""
    source: tuple[Instruction, str] | None = None
    """The instruction, and the comment that it stands under."""


@dataclass(frozen=True)
class Repeat:
    body: "Steps"
    times: int


Steps: TypeAlias = Sequence[PipeStep | Repeat]


@dataclass(frozen=True)
class PipeSpan:
    """A stretch of work on one pipe. Times count from the end of the launch."""

    pipe: str
    start_us: float
    end_us: float
    text: str
    op: str


class Timeline:
    """`lanes` names the pipes. Up to `room` spans are kept."""

    def __init__(self, flags: int, lanes: Sequence[str], clock_mhz: float, room: int) -> None:
        self.state = [0.0] * (FIRST_FLAG + flags)
        self.lanes, self.clock_mhz, self.room = lanes, clock_mhz, room
        self.signals: defaultdict[int, deque[float]] = defaultdict(deque)
        self.spans: list[PipeSpan] = []
        self.interlocked = [0.0] * len(PIPES)
        """The cycles of each pipe's last call with a unit flag."""

    @property
    def end(self) -> float:
        return max(self.state[:_BUSY])

    @property
    def busy(self) -> list[float]:
        return self.state[_BUSY:FIRST_FLAG]

    def play(self, trace: Iterable[PipeStep | Repeat]) -> None:
        state, work, wait, set_flag = self.state, StepKind.WORK, StepKind.WAIT, StepKind.SET
        for step in trace:
            if isinstance(step, Repeat):
                self._repeat(step)
                continue
            kind, pipe, issue, cycles, latency, flag, source = step
            state[0] += issue
            state[_BUSY] += issue
            now = state[pipe] if state[pipe] > state[0] else state[0]
            if kind is work:
                if flag:  # it neither starts before the other call starts, nor ends before it ends
                    now = max(now, state[flag] - min(cycles, self.interlocked[flag]))
                    self.interlocked[pipe] = cycles
                state[pipe] = now + cycles
                state[_BUSY + pipe] += cycles
                if now + cycles + latency > state[_LANDED + pipe]:
                    state[_LANDED + pipe] = now + cycles + latency
                if self.room and source:
                    self._record(pipe, now, now + cycles, source[0].describe(), source[1])
            elif kind is wait:
                state[pipe] = now if now > state[flag] else state[flag]
            elif kind is set_flag:
                state[flag] = now if now > state[_LANDED + pipe] else state[_LANDED + pipe]
            elif kind is StepKind.BARRIER:
                state[pipe] = max(now, state[_LANDED + pipe])
            elif kind is StepKind.BARRIER_ALL:
                state[0] = self.end
            elif kind is StepKind.SIGNAL:
                self.signals[flag].append(max(now, state[_LANDED + pipe]))

    def _repeat(self, repeat: Repeat) -> None:
        """Plays the body until its pace is steady, then moves every clock on at its own pace."""
        state, pace, left = self.state, 0.0, repeat.times
        while left:
            before = state.copy()
            self.play(repeat.body)
            left -= 1
            gains = [after - start for after, start in zip(state, before, strict=True)]
            last_pace, pace = pace, max(gains)
            if abs(pace - last_pace) <= _STEADY * pace or repeat.times - left == _MOST_PLAYS:
                break
        if not left:
            return
        for pipe in range(1, len(PIPES)) if self.room else ():
            if gains[_BUSY + pipe]:
                self._record(pipe, state[pipe], state[pipe] + left * gains[pipe], "further trips", "")
        state[:] = [value + left * gain for value, gain in zip(state, gains, strict=True)]

    def _record(self, pipe: int, start: float, end: float, text: str, op: str) -> None:
        if self.room and end > start:
            self.room -= 1
            self.spans.append(
                PipeSpan(self.lanes[pipe], start / self.clock_mhz, end / self.clock_mhz, text, op)
            )


def play_together(timelines: Sequence[Timeline], traces: Sequence[Steps], hand_over: float) -> None:
    """Each core runs until it needs a signal that the other has not sent. No `Repeat` holds an await."""
    queues = [deque(trace) for trace in traces]
    while any(queues):
        moved = [
            _advance(timeline, queue, other, hand_over)
            for timeline, queue, other in zip(timelines, queues, reversed(timelines), strict=True)
        ]
        if not any(moved):  # the signal was in a trip that was left out
            next(queue for queue in queues if queue).popleft()


def _advance(timeline: Timeline, queue: deque[PipeStep | Repeat], other: Timeline, hand_over: float) -> bool:
    length, ready = len(queue), list[PipeStep | Repeat]()
    while queue:
        step = queue[0]
        if isinstance(step, PipeStep) and step.kind is StepKind.AWAIT:
            if not other.signals[step.flag]:
                break
            timeline.play(ready)
            ready.clear()
            timeline.state[0] = max(timeline.state[0], other.signals[step.flag].popleft() + hand_over)
        ready.append(queue.popleft())
    timeline.play(ready)
    return len(queue) < length
