"""Cores that run in step, one NumPy call for each instruction, and what an instruction sees of them."""

import copy
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from ascforge.ir.dtypes import Array, DType, Shape
from ascforge.ir.errors import KernelError
from ascforge.ir.expr import Expr, Symbolic, Var, evaluate
from ascforge.ir.isa.base import Instruction, Scalar, Window, require
from ascforge.ir.isa.data import Data
from ascforge.ir.kernel import Section
from ascforge.ir.target import Arch, Memory
from ascforge.runtime.checks.trace import IN_ORDER_PIPES, Access, ByteRegion, Step, Trace
from ascforge.runtime.sim.global_memory import StoreRecord, TensorBytes
from ascforge.runtime.sim.indices import CoreGroup, DivergenceError, Index, Site, agreed, collapse
from ascforge.runtime.sim.layout import ByteLayout, layout_of
from ascforge.runtime.sim.local_memory import BufferSlot, Cause, LocalMemory, Placement, worse
from ascforge.runtime.sim.signals import Place, RemoteWrite, Signals


class Batch:
    """Implements `ir.isa.base.Core`."""

    def __init__(
        self, section: Section, title: str, tensors: Mapping[str, TensorBytes], arch: Arch, signals: Signals
    ) -> None:
        self.arch = arch
        self.hf32 = False
        self.atomic: tuple[str, DType] | None = None
        self.signals = signals
        self.unit = section.unit
        self.title = title
        self.cores = list(range(section.cores))
        self.tensors = tensors
        self.memory = LocalMemory(Placement(section.buffers), section.cores)
        self.steps: list[Step] = []
        self.env: dict[str, Index] = {}
        self._begin(Site(None, "", ()))

    def restrict(self, rows: Array) -> "Batch":
        part = copy.copy(self)
        part.cores = [self.cores[row] for row in rows]
        part.memory = self.memory.restrict(rows)
        part.steps = [_restrict_step(step, rows) for step in self.steps]
        return part

    @property
    def group(self) -> CoreGroup:
        return CoreGroup(self.title, self.cores, self.env.get("tile"))

    @property
    def trace(self) -> Trace:
        return Trace(self.unit, self.cores, self.steps)

    def execute(self, instruction: Instruction, site: Site) -> None:
        """Nothing changes unless the whole instruction can run, so a batch may be split and try again."""
        self._begin(site)
        instruction.execute(self)
        for commit in self._commits:
            commit()
        if self._reads or self._writes:
            pipe = instruction.pipe
            in_order = pipe in IN_ORDER_PIPES and not self._overtakes
            access = Access(pipe, self._reads, self._writes, site, in_order, self._unit_flag, self._fold)
            self.steps.append(access)

    def arrived(self, id: int) -> list[bool]:
        """For each core, whether this cross-core flag is set."""
        return self.signals.arrived(self.unit, self.cores, id)

    def take(self, id: int) -> None:
        for (name, index, start, layout, dtype), data, cause in self.signals.take(self.unit, self.cores, id):
            slot = self.memory.placement.by_name[name][index]
            self.memory.retire(slot, start, layout)
            self.memory.write(slot, start, layout, dtype, data, cause)

    def _begin(self, site: Site) -> None:
        self._site = site
        self._reads: list[ByteRegion] = []
        self._writes: list[ByteRegion] = []
        self._commits: list[Callable[[], None]] = []
        self._cause: Cause | None = None
        self._overtakes = self._loads = False
        self._unit_flag = 0
        self._fold: str | None = None

    def value(self, expr: Expr) -> int:
        return expr if isinstance(expr, int) else agreed(evaluate(expr, self.env))

    def field(self, name: str, expr: Expr, high: int, low: int = 0) -> int:
        value = self.value(expr)
        if not low <= value <= high:
            raise KernelError("field", f"{name} is {value}, outside its range of {low} to {high}")
        return value

    def scalar(self, scalar: Scalar) -> Array:
        value = evaluate(scalar.value, self.env) if isinstance(scalar.value, Symbolic) else scalar.value
        return np.array(value, ndmin=1).astype(scalar.dtype.numpy)

    def address(self, window: Window) -> int:
        return self._slot(window).start + self.value(window.offset) * window.dtype.size

    def room(self, window: Window) -> int:
        return self._slot(window).end - self.address(window)

    def interlock(self, unit_flag: int) -> None:
        self._unit_flag = unit_flag

    def fold_stores(self, fold: str | None, dtype: DType) -> None:
        self.atomic = (fold, dtype) if fold else None

    def may_overtake(self) -> None:
        self._overtakes = True

    def bind(self, var: Var, values: Array) -> None:
        self.env[var.name] = collapse(values.astype(np.int64))

    def read(
        self, window: Window, shape: Shape, strides: Shape | None = None, *, align: int | None = None
    ) -> Data:
        layout = layout_of(shape, strides, window.dtype.size)
        if not layout.length:
            return Data(np.empty((1, *shape), window.dtype.numpy))
        if window.memory is Memory.GM:
            tensor, starts = self._in_tensor(window, layout, self._reads)
            data, cause = tensor.read(starts, layout, window.dtype)
            self._loads = True
        else:
            slot, start = self._in_slot(window, layout, align, self._reads)
            data, cause = self.memory.read(slot, start, layout, window.dtype)
        if cause is not None:
            self._cause = worse(self._cause, cause)
        return data

    def write(
        self, window: Window, data: Data, strides: Shape | None = None, *, align: int | None = None
    ) -> None:
        layout = layout_of(data.values.shape[1:], strides, window.dtype.size)
        if not layout.length:
            return
        if window.memory is Memory.GM:
            tensor, starts = self._in_tensor(window, layout, self._writes)
            store = StoreRecord(starts, layout, self.group, self._site, self._cause)
            if self.atomic:
                self._fold, dtype = self.atomic
                require(dtype is window.dtype, "dtype", f"atomic stores were enabled for {dtype}")
                self._commits.append(partial(tensor.fold, store, dtype, data, self._fold))
            else:
                self._commits.append(partial(tensor.write, store, window.dtype, data))
        else:
            slot, start = self._in_slot(window, layout, align, self._writes)
            if self._loads and not self._commits:
                self._commits.append(partial(self.memory.retire, slot, start, layout))
            self._commits.append(
                partial(self.memory.write, slot, start, layout, window.dtype, data, self._cause)
            )

    def send(self, window: Window, sub_block: int, data: Data, strides: Shape) -> None:
        layout = layout_of(data.values.shape[1:], strides, window.dtype.size)
        slot, start = self._in_slot(window, layout, None, self._writes)
        self._writes[-1] = self._writes[-1]._replace(sub_block=sub_block)
        index = self.memory.placement.by_name[window.name].index(slot)
        write = RemoteWrite(Place(window.name, index, start, layout, window.dtype), data, self._cause)
        self._commits.append(partial(self.signals.post, self.cores, sub_block, write))

    def _slot(self, window: Window) -> BufferSlot:
        slots = self.memory.placement.by_name[window.name]
        chooser = slots[0].buffer.slot
        if chooser is None:
            return slots[0]
        index = agreed(self.env[chooser.name])
        if not 0 <= index < len(slots):
            raise KernelError("bounds", f"{window.name} has {len(slots)} slots, and slot {index} is picked")
        return slots[index]

    def _in_slot(
        self, window: Window, layout: ByteLayout, align: int | None, log: list[ByteRegion]
    ) -> tuple[BufferSlot, int]:
        slot = self._slot(window)
        offset = self.value(window.offset) * window.dtype.size
        start, align = slot.start + offset, align or slot.alignment
        if start % align:
            message = f"{window.name}[{offset // window.dtype.size}] is at byte {start}"
            raise KernelError("alignment", f"{message} of {window.memory.value}, not a multiple of {align}")
        if offset < 0 or start + layout.reach > slot.end:
            raise _outside(window, offset, layout, slot.end - slot.start)
        log.append(ByteRegion(window.memory, start, layout.length, layout.repeats))
        return slot, start

    def _in_tensor(
        self, window: Window, layout: ByteLayout, log: list[ByteRegion]
    ) -> tuple[TensorBytes, Index]:
        tensor = self.tensors[window.name]
        starts = collapse(evaluate(window.offset, self.env) * window.dtype.size)
        last = len(tensor.data) - layout.reach
        if isinstance(starts, int):
            if not 0 <= starts <= last:
                raise _outside(window, starts, layout, len(tensor.data))
        elif min(listed := starts.tolist()) < 0 or max(listed) > last:
            raise DivergenceError(starts)  # so that the fault is met by the very core that makes it
        if tensor.writable:
            log.append(ByteRegion(Memory.GM, starts, layout.length, layout.repeats, window.name))
        return tensor, starts


def _outside(window: Window, offset: int, layout: ByteLayout, size: int) -> KernelError:
    message = f"it touches bytes {offset} to {offset + layout.reach} of {window.name}, which has {size}"
    return KernelError("bounds", message)


def _restrict_step(step: Step, rows: Array) -> Step:
    if not isinstance(step, Access) or step.pipe in IN_ORDER_PIPES:
        return step
    reads, writes = (
        [r if isinstance(r.start, int) else r._replace(start=r.start[rows]) for r in regions]
        for regions in (step.reads, step.writes)
    )
    return step._replace(reads=reads, writes=writes)
