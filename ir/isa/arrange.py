"""Vector instructions that fill, rearrange or reduce."""

from dataclasses import dataclass

from ascforge.ir.expr import Expr
from ascforge.ir.isa.base import Call, call
from ascforge.ir.isa.vector import Repeats, VectorInstruction


@dataclass(frozen=True)
class Duplicate(VectorInstruction):
    """Fills with its one source, a scalar."""

    count: Expr

    def spell(self) -> Call:
        return call("Duplicate", self.dst, *self.sources, self.count)


@dataclass(frozen=True)
class CreateVecIndex(VectorInstruction):
    """Counts up from its one source, a scalar."""

    count: Expr

    def spell(self) -> Call:
        return call("CreateVecIndex", self.dst, *self.sources, self.count)


@dataclass(frozen=True)
class Brcb(VectorInstruction):
    """Each repeat reads 8 elements and fills one block with each."""

    times: Expr
    block_stride: int = 1
    repeat_stride: int = 8

    def spell(self) -> Call:
        strides = call("BrcbRepeatParams", self.block_stride, self.repeat_stride)
        return call("Brcb", self.dst, *self.sources, self.times, strides)


@dataclass(frozen=True)
class Copy(VectorInstruction):
    repeats: Repeats

    def spell(self) -> Call:
        return call("Copy", self.dst, *self.sources, *self.repeats.spell("CopyRepeatParams"))


@dataclass(frozen=True)
class Gather(VectorInstruction):
    """Sources: the data, and u32 byte offsets from its start."""

    count: Expr

    def spell(self) -> Call:
        return call("Gather", self.dst, *self.sources, 0, self.count)


@dataclass(frozen=True)
class WholeReduce(VectorInstruction):
    """Folds the first `mask` lanes of each repeat into one element; the results are dense."""

    fold: str
    """Sum, Max or Min."""
    mask: Expr
    times: Expr
    repeat_stride: int

    def spell(self) -> Call:
        order = () if self.fold == "Sum" else ("ReduceOrder::ORDER_ONLY_VALUE",)
        extent = (self.mask, self.times, 1, 1, self.repeat_stride)
        return call(f"WholeReduce{self.fold}", self.dst, *self.sources, *extent, *order)
