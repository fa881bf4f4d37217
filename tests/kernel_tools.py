"""Builds and runs small kernels by hand."""

import numpy as np

from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.expr import round_up
from ascforge.ir.graph import Graph, Node, Origin
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.copies import DataCopyPad
from ascforge.ir.isa.sync import Event, PipeBarrier, SetFlag, WaitFlag
from ascforge.ir.kernel import Buffer, Kernel, Section
from ascforge.ir.program import GlobalTensor, LoweredProgram, Role
from ascforge.ir.target import Memory, Pipe, Unit, find_target
from ascforge.runtime.sim import run_sim

SYNC = PipeBarrier(Pipe.ALL)


def event(name):
    return Event(*map(Pipe, name.split("_")))


def handoff(name, index=0):
    return SetFlag(event(name), index), WaitFlag(event(name), index)


def copy(dst, src, count):
    return DataCopyPad(dst, src, 1, count * src.dtype.size)


class KernelBuilder:
    """Collects the tensors and buffers of one kernel."""

    def __init__(self, target="a2"):
        self.target = find_target(target)
        self.tensors, self.inputs, self.buffers = {}, {}, {}
        self.results, self.loads, self.stores = [], [], []

    def tensor(self, name, dtype, size, role=Role.OUTPUT, offset=0):
        self.tensors[name] = GlobalTensor(name, name, TensorType(dtype, (size,)), role, offset)
        return Window(name, Memory.GM, dtype)

    def input(self, name, value):
        self.inputs[name] = value.ravel()
        return self.tensor(name, DType.of(value.dtype), value.size, Role.INPUT)

    def buffer(self, name, dtype, size, memory=Memory.UB, address=None, **fields):
        if address is None:
            ends = [b.address + b.nbytes for b in self.buffers.values() if b.memory is memory]
            address = max(ends, default=0)
        slot_bytes = round_up(size * dtype.size, memory.alignment)
        self.buffers[name] = Buffer(name, memory, dtype, slot_bytes, address, **fields)
        return self.buffers[name].window

    def given(self, value, room=0):
        """A buffer that `compute` loads with `value` first. Any more `room` is junk."""
        source = self.input(f"in{len(self.inputs)}", value)
        window = self.buffer(f"{source.name}_ub", source.dtype, max(value.size, room))
        self.loads.append(copy(window, source, value.size))
        return window

    def wanted(self, dtype, size, room=0):
        """A buffer whose first `size` elements `compute` returns."""
        result = self.tensor(f"out{len(self.stores)}", dtype, size)
        window = self.buffer(f"{result.name}_ub", dtype, max(size, room))
        self.stores.append(copy(result, window, size))
        return window

    def compute(self, *body):
        return self.run(*self.loads, SYNC, *body, SYNC, *self.stores)

    def section(self, *body, cores=1, unit=Unit.VECTOR):
        own = {n: b for n, b in self.buffers.items() if (b.memory is Memory.UB) == (unit is Unit.VECTOR)}
        return Section(unit, cores, own, body)

    def kernel(self, *sections, reads=None, writes=None, scratch=()):
        reads = tuple(self.inputs) if reads is None else reads
        writes = tuple(name for name in self.tensors if name not in reads) if writes is None else writes
        origin = Origin("test", "test")
        results = {n: Node("input", (), self.tensors[n].type, origin) for n in writes if n not in scratch}
        reference = Graph("k", results.values(), {}, results, {})
        return Kernel("k", sections, reads, writes, reference, (origin,), (), ())

    def launch(self, *kernels):
        program = LoweredProgram(self.target, kernels[0].reference, self.tensors, kernels)
        return list(run_sim(program, self.inputs))

    def run(self, *body, cores=1):
        """The kernel's only output."""
        (launch,) = self.launch(self.kernel(self.section(*body, cores=cores)))
        (output,) = launch.outputs.values()
        return output


def f32(*values):
    return np.array(values, np.float32)


def ramp(size, dtype=np.float32):
    return np.arange(size).astype(dtype)
