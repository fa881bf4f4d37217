"""Says where in a kernel something happened, and on which core."""

from typing import NamedTuple

from ascforge.ir.isa.base import Instruction
from ascforge.runtime.sim.indices import Index


class Site(NamedTuple):
    instruction: Instruction | None
    comment: str
    """The nearest `Comment` before it, which names the op."""
    loops: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        parts = [f"{name}={index}" for name, index in self.loops]
        parts.append(self.instruction.describe() if self.instruction else "an index")
        return ", ".join(parts) + (f" for {self.comment!r}" if self.comment else "")


class CoreGroup(NamedTuple):
    """The cores of a batch, and the tile that each is on."""

    title: str
    cores: list[int]
    tile: "Index | None"

    def name(self, row: int) -> str:
        core = f"{self.title} {self.cores[row]}"
        if self.tile is None:
            return core
        return f"{core}, tile {self.tile if isinstance(self.tile, int) else self.tile[row]}"
