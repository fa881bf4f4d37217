"""Runs a kernel's statements. All cores of a section start as one batch, which splits where they differ."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ascforge.ir.dtypes import Array
from ascforge.ir.errors import KernelError
from ascforge.ir.expr import CORE, Expr, evaluate
from ascforge.ir.isa.base import Instruction
from ascforge.ir.isa.sync import CrossCoreSetFlag, CrossCoreWaitFlag, Flag, PipeBarrier, SetFlag, WaitFlag
from ascforge.ir.kernel import Block, Comment, If, Kernel, Let, Loop, Statement
from ascforge.ir.target import Arch
from ascforge.runtime.checks.trace import Barrier, CrossSet, CrossWait, Set, Trace, Wait
from ascforge.runtime.sim.batch import Batch
from ascforge.runtime.sim.global_memory import TensorBytes
from ascforge.runtime.sim.indices import DivergenceError, Index, Site, agreed, collapse, restrict
from ascforge.runtime.sim.signals import Signals


def without_flags(kernel: Kernel) -> Kernel:
    """For a kernel whose order is known to be sound. Within a core, calls run in program order anyway."""

    def stripped(block: Block) -> Block:
        kept = (statement for statement in block if not isinstance(statement, Flag | PipeBarrier))
        return tuple(replace(s, body=stripped(s.body)) if isinstance(s, Loop | If) else s for s in kept)

    return replace(kernel, sections=tuple(replace(s, body=stripped(s.body)) for s in kernel.sections))


def run_kernel(kernel: Kernel, tensors: Mapping[str, TensorBytes], arch: Arch) -> list[Trace]:
    """Runs until every core has ended or none can go on. The checker tells which from the traces."""
    signals = Signals()
    ready: deque[_Thread] = deque()
    for section in kernel.sections:
        title = f"{section.unit.value} core" if len(kernel.sections) > 1 else "core"
        frame = _Frame(section.body, {CORE.name: collapse(np.arange(section.cores))}, ())
        ready.append(_Thread(Batch(section, title, tensors, arch, signals), [frame]))
    traces: list[Trace] = []
    waiting: list[_Thread] = []
    while ready:
        thread = ready.popleft()
        try:
            thread.run()
        except DivergenceError as divergence:
            ready.extendleft(reversed(thread.split(divergence.values)))
        except KernelError as error:
            error.where = f"kernel {kernel.name}, {thread.batch.group.name(0)}, {thread.site}"
            raise
        else:
            if thread.frames:
                waiting.append(thread)
            else:
                traces.append(thread.batch.trace)
        if not ready:
            ready.extend(thread for thread in waiting if thread.is_signalled())
            waiting = [thread for thread in waiting if thread not in ready]
    return traces + [thread.stuck_trace() for thread in waiting]


@dataclass
class _Frame:
    block: Block
    env: dict[str, Index]
    loops: tuple[tuple[str, int], ...]
    loop: Loop | None = None
    position: int = 0


@dataclass(eq=False)
class _Thread:
    """A batch and its place in the kernel. A step that raises `DivergenceError` has changed neither."""

    batch: Batch
    frames: list[_Frame]
    comment: str = ""
    blocked_on: CrossWait | None = None

    @property
    def site(self) -> Site:
        frame = self.frames[-1]
        statement = frame.block[frame.position] if frame.position < len(frame.block) else None
        return Site(statement if isinstance(statement, Instruction) else None, self.comment, frame.loops)

    def run(self) -> None:
        """Stops at the end, or at a cross-core wait that it cannot pass yet."""
        while self.frames:
            frame = self.frames[-1]
            self.batch.env = frame.env
            if frame.position == len(frame.block):
                self._leave(frame)
            elif self._step(frame.block[frame.position], frame):
                frame.position += 1
            else:
                return

    def split(self, values: Array) -> list["_Thread"]:
        parts = []
        for value in dict.fromkeys(values.tolist()):
            rows = np.flatnonzero(values == value)
            frames = [
                replace(frame, env={name: restrict(index, rows) for name, index in frame.env.items()})
                for frame in self.frames
            ]
            parts.append(_Thread(self.batch.restrict(rows), frames, self.comment))
        return parts

    def is_signalled(self) -> bool:
        return self.blocked_on is not None and any(self.batch.arrived(self.blocked_on.id))

    def stuck_trace(self) -> Trace:
        assert self.blocked_on is not None
        return replace(self.batch.trace, steps=[*self.batch.steps, self.blocked_on])

    def _step(self, statement: Statement, frame: _Frame) -> bool:
        if isinstance(statement, Let):
            frame.env[statement.var.name] = collapse(evaluate(statement.value, frame.env))
        elif isinstance(statement, Comment):
            self.comment = statement.text
        elif isinstance(statement, If):
            if agreed(evaluate(statement.condition, frame.env) != 0):
                self.frames.append(_Frame(statement.body, dict(frame.env), frame.loops))
        elif isinstance(statement, Loop):
            if trip := _trip(statement, 0, frame):
                self.frames.append(trip)
        else:
            return self._issue(statement, Site(statement, self.comment, frame.loops))
        return True

    def _leave(self, frame: _Frame) -> None:
        if frame.loop and (trip := _trip(frame.loop, frame.loops[-1][1] + 1, self.frames[-2])):
            self.frames[-1] = trip
        else:
            self.frames.pop()

    def _issue(self, instruction: Instruction, site: Site) -> bool:
        batch, kind = self.batch, type(instruction)
        if kind not in _SYNCHRONISING:
            batch.execute(instruction, site)
        elif isinstance(instruction, Flag):
            batch.steps.append(
                (Set if kind is SetFlag else Wait)(instruction.event, self._id(instruction), site)
            )
        elif isinstance(instruction, PipeBarrier):
            batch.steps.append(Barrier(instruction.on, site))
        elif isinstance(instruction, CrossCoreSetFlag):
            step = CrossSet(instruction.after, batch.value(instruction.id), site)
            batch.signals.send(batch.unit, batch.cores, step.id)
            batch.steps.append(step)
        elif isinstance(instruction, CrossCoreWaitFlag):
            return self._cross_wait(instruction.id, site)
        return True

    def _id(self, flag: Flag) -> int:
        index, ids = self.batch.value(flag.index), flag.event.spare_ids
        if not 0 <= index < ids:
            raise KernelError(
                "event id", f"AllocEventID gives {ids} ids for {flag.event}, so none is number {index}"
            )
        return index

    def _cross_wait(self, id: Expr, site: Site) -> bool:
        step = CrossWait(self.batch.value(id), site)
        arrived = self.batch.arrived(step.id)
        if all(arrived):
            self.batch.take(step.id)
            self.batch.steps.append(step)
            self.blocked_on = None
            return True
        if self.blocked_on is not None:  # every other batch has had its turn, so the rest are not coming yet
            raise DivergenceError(np.array(arrived))
        self.blocked_on = step
        return False


_SYNCHRONISING = {SetFlag, WaitFlag, PipeBarrier, CrossCoreSetFlag, CrossCoreWaitFlag}


def _trip(loop: Loop, index: int, outer: _Frame) -> _Frame | None:
    """Cores whose counts differ stay together for the trips that they share."""
    if not agreed(index < evaluate(loop.count, outer.env)):
        return None
    name = loop.var.name
    return _Frame(loop.body, {**outer.env, name: index}, (*outer.loops, (name, index)), loop)
