"""A hand-scheduled kernel with the tensors and the target that it needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.graph import Graph, Node, Origin
from ascforge.ir.isa.base import Window
from ascforge.ir.kernel import Kernel, Section
from ascforge.ir.program import GlobalTensor, Role
from ascforge.ir.target import KIB, Memory, Target
from ascforge.ir.timing import KernelTime, time_kernel
from ascforge.ir.timing.constants import Chip


@dataclass(frozen=True)
class Rebuilt:
    """The kernel's reference graph only names its results, so its `limit_us` leaves out cube arithmetic."""

    kernel: Kernel
    tensors: Mapping[str, GlobalTensor]
    target: Target

    def time(self, chip: Chip | None = None) -> KernelTime:
        return time_kernel(self.kernel, self.tensors, self.target, chip=chip)


class _WholeL1(Target):
    def capacity(self, memory: Memory) -> int:
        return 512 * KIB if memory is Memory.L1 else super().capacity(memory)


def with_whole_memories(target: Target) -> Target:
    """The published kernels also use the bytes of UB and L1 that the compiler leaves to the library."""
    return replace(_WholeL1(**vars(target)), ub_bytes=target.arch.physical_ub_bytes)


class Tensors:
    """Declares a kernel's parameters."""

    def __init__(self) -> None:
        self.declared: dict[str, GlobalTensor] = {}

    def input(self, name: str, dtype: DType, *shape: int) -> Window:
        return self._declare(name, TensorType(dtype, shape), Role.INPUT)

    def output(self, name: str, dtype: DType, *shape: int) -> Window:
        return self._declare(name, TensorType(dtype, shape), Role.OUTPUT)

    def _declare(self, name: str, type: TensorType, role: Role) -> Window:
        self.declared[name] = GlobalTensor(name, name, type, role)
        return Window(name, Memory.GM, type.dtype)

    def launch(self, name: str, target: Target, sections: Sequence[Section]) -> Rebuilt:
        reads, writes = (
            tuple(tensor.name for tensor in self.declared.values() if tensor.role is role)
            for role in (Role.INPUT, Role.OUTPUT)
        )
        results = {key: Node("input", (), self.declared[key].type, Origin(name, name)) for key in writes}
        reference = Graph(name, results.values(), {}, results, {})
        kernel = Kernel(name, tuple(sections), reads, writes, reference, (), (), ())
        return Rebuilt(kernel, self.declared, target)
