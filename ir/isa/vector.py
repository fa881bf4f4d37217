"""Vector instructions that compute element by element."""

from dataclasses import dataclass

from ascforge.ir.expr import Expr
from ascforge.ir.isa.base import Argument, Call, Instruction, Scalar, Window, call
from ascforge.ir.target import Pipe


@dataclass(frozen=True)
class Repeats:
    """The strided form of a call. Strides are in blocks, the destination's first."""

    mask: Expr
    times: Expr
    block_strides: tuple[int, ...]
    repeat_strides: tuple[int, ...]

    def spell(self, struct: str) -> tuple[Argument, ...]:
        return self.mask, self.times, call(struct, *self.block_strides, *self.repeat_strides)


@dataclass(frozen=True)
class VectorInstruction(Instruction):
    dst: Window
    sources: tuple[Window | Scalar, ...]

    @property
    def pipe(self) -> Pipe:
        return Pipe.V

    @property
    def reads(self) -> tuple[Window, ...]:
        return tuple(source for source in self.sources if isinstance(source, Window))

    @property
    def writes(self) -> tuple[Window, ...]:
        return (self.dst,)


@dataclass(frozen=True)
class Elementwise(VectorInstruction):
    """A unary, binary or scalar call from `CALLS`."""

    name: str
    extent: "Expr | Repeats"

    def spell(self) -> Call:
        if not isinstance(self.extent, Repeats):
            return call(self.name, self.dst, *self.sources, self.extent)
        struct = "BinaryRepeatParams" if len(self.reads) == 2 else "UnaryRepeatParams"
        return call(self.name, self.dst, *self.sources, *self.extent.spell(struct))


@dataclass(frozen=True)
class HighLevel(VectorInstruction):
    """A call from `CALLS` that needs scratch, given as a whole u8 buffer. No operand may overlap another."""

    name: str
    scratch: Window
    count: Expr

    @property
    def writes(self) -> tuple[Window, ...]:
        return self.dst, self.scratch

    def spell(self) -> Call:
        return call(self.name, self.dst, *self.sources, self.scratch, self.count)


@dataclass(frozen=True)
class Compare(VectorInstruction):
    """Writes one bit for each element into a u8 window. The second source may be a scalar."""

    mode: str
    count: Expr

    def spell(self) -> Call:
        name = "Compares" if isinstance(self.sources[1], Scalar) else "Compare"
        return call(name, self.dst, *self.sources, f"CMPMODE::{self.mode}", self.count)


@dataclass(frozen=True)
class Select(VectorInstruction):
    """Sources: the u8 bits, the choice for a 1 bit, and the choice for a 0 bit, which may be a scalar."""

    count: Expr

    def spell(self) -> Call:
        other = "SCALAR" if isinstance(self.sources[2], Scalar) else "TENSOR"
        return call("Select", self.dst, *self.sources, f"SELMODE::VSEL_TENSOR_{other}_MODE", self.count)


@dataclass(frozen=True)
class Cast(VectorInstruction):
    mode: str
    count: Expr

    def spell(self) -> Call:
        return call("Cast", self.dst, *self.sources, f"RoundMode::{self.mode}", self.count)
