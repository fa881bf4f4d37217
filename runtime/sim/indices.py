"""The indices of a batch of cores, which may agree or differ, and how a fault names their place."""

from typing import NamedTuple, TypeAlias

from ascforge.ir.dtypes import Array
from ascforge.ir.isa.base import Instruction

Index: TypeAlias = "int | Array"
"""One value for all the cores of a batch, or one for each."""


class DivergenceError(Exception):
    """The cores of a batch disagree on something that shapes their next step."""

    def __init__(self, values: Array) -> None:
        self.values = values


def collapse(index: Index) -> Index:
    """An int wherever the cores agree."""
    if isinstance(index, int):
        return index
    values: list[int] = index.tolist()
    return values[0] if values.count(values[0]) == len(values) else index


def agreed(index: Index) -> int:
    index = collapse(index)
    if not isinstance(index, int):
        raise DivergenceError(index)
    return index


def restrict(index: Index, rows: Array) -> Index:
    return index if isinstance(index, int) else collapse(index[rows])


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
