"""Hints to the L2 cache."""

from dataclasses import dataclass

from ascforge.ir.isa.base import Instruction, Text, Window, require
from ascforge.ir.target import Arch, Memory, Pipe


@dataclass(frozen=True)
class SetL2CacheHint(Instruction):
    """Later loads from a global tensor pass L2 by, which leaves the cache to what will be used again."""

    tensor: Window

    @property
    def pipe(self) -> Pipe:
        return Pipe.S

    def spell(self) -> Text:
        return Text("{}.SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE)", (self.tensor,))

    def describe(self) -> str:
        return f"SetL2CacheHint({self.tensor.name})"

    def check(self, arch: Arch) -> None:
        require(self.tensor.memory is Memory.GM, "memory", f"{self.tensor.name} is not in global memory")
        # Indexing a GlobalTensor makes a temporary, and the hint would be lost with it.
        require(self.tensor.offset == 0, "field", "a cache hint is for a whole tensor, not for an offset")
