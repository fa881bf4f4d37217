"""Flags and barriers."""

from dataclasses import dataclass

from ascforge.ir.expr import Expr
from ascforge.ir.isa.base import CppCall, Instruction, Text, call, require
from ascforge.ir.target import EVENT_IDS, Arch, Pipe

CROSS_CORE_IDS = 11
"""Ids 11 to 14 belong to `SyncAll`."""
CROSS_CORE_DEPTH = 15
"""How many sets of one id may be waiting for their waits."""


@dataclass(frozen=True)
class Event:
    source: Pipe
    destination: Pipe

    def __str__(self) -> str:
        return f"{self.source.value}_{self.destination.value}"

    @property
    def ids(self) -> str:
        """The array in which a kernel keeps this event's ids from `AllocEventID`."""
        return str(self).lower()

    @property
    def spare_ids(self) -> int:
        """How many ids `AllocEventID` can give. A `TPipe` holds three of M_MTE1 itself."""
        return EVENT_IDS - 3 if (self.source, self.destination) == (Pipe.M, Pipe.MTE1) else EVENT_IDS


@dataclass(frozen=True)
class Flag(Instruction):
    event: Event
    index: Expr
    """Which of the event's allocated ids."""

    def spell(self) -> CppCall:
        name = f"{type(self).__name__}<HardEvent::{self.event}>"
        return call(name, Text("{}[{}]", (self.event.ids, self.index)))

    def check(self, arch: Arch) -> None:
        require(Pipe.ALL not in (self.event.source, self.event.destination), "field", "no event names ALL")


@dataclass(frozen=True)
class SetFlag(Flag):
    @property
    def pipe(self) -> Pipe:
        return self.event.source


@dataclass(frozen=True)
class WaitFlag(Flag):
    @property
    def pipe(self) -> Pipe:
        return self.event.destination


@dataclass(frozen=True)
class PipeBarrier(Instruction):
    on: Pipe

    @property
    def pipe(self) -> Pipe:
        return self.on

    def spell(self) -> CppCall:
        return call(f"PipeBarrier<PIPE_{self.on.value}>")

    def check(self, arch: Arch) -> None:
        require(self.on is not Pipe.S, "field", "there is no barrier on the scalar pipe")


@dataclass(frozen=True)
class CrossCoreSetFlag(Instruction):
    """Mode 2: a cube core signals both of its vector cores, or one of those signals it."""

    after: Pipe
    id: Expr

    @property
    def pipe(self) -> Pipe:
        return self.after

    def spell(self) -> CppCall:
        return call(f"CrossCoreSetFlag<2, PIPE_{self.after.value}>", self.id)

    def check(self, arch: Arch) -> None:
        require(
            self.after not in (Pipe.S, Pipe.ALL), "field", f"{self.after.value} cannot signal another core"
        )


@dataclass(frozen=True)
class CrossCoreWaitFlag(Instruction):
    """Holds back every later instruction. A cube core waits for both of its vector cores."""

    id: Expr

    @property
    def pipe(self) -> Pipe:
        return Pipe.S

    def spell(self) -> CppCall:
        return call("CrossCoreWaitFlag", self.id)
