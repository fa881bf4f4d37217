"""Copies between global memory and a core."""

from dataclasses import dataclass

from ascforge.ir.expr import Expr
from ascforge.ir.isa.base import Call, Instruction, Scalar, Window, call
from ascforge.ir.target import Memory, Pipe

MAX_BURSTS = 4095


@dataclass(frozen=True)
class Transfer(Instruction):
    dst: Window
    src: Window

    @property
    def pipe(self) -> Pipe:
        if self.src.memory is Memory.GM:
            return Pipe.MTE2
        return {Memory.UB: Pipe.MTE3, Memory.L1: Pipe.MTE1, Memory.L0C: Pipe.FIX}[self.src.memory]

    @property
    def reads(self) -> tuple[Window, ...]:
        return (self.src,)

    @property
    def writes(self) -> tuple[Window, ...]:
        return (self.dst,)


@dataclass(frozen=True)
class DataCopy(Transfer):
    """Contiguous elements. The hardware rounds the length down to 32 bytes."""

    count: Expr

    def spell(self) -> Call:
        return call("DataCopy", self.dst, self.src, self.count)


@dataclass(frozen=True)
class DataCopyPad(Transfer):
    """Rows of any length, between global memory and UB. In UB each row starts on a block."""

    rows: Expr
    row_bytes: Expr
    src_gap: Expr = 0
    dst_gap: Expr = 0
    """A gap runs from the end of one row to the next: bytes in global memory, blocks in UB."""
    left_padding: Expr = 0
    """Loads only: zeros before each row, in elements."""

    def spell(self) -> Call:
        shape = call("DataCopyExtParams", self.rows, self.row_bytes, self.src_gap, self.dst_gap, 0)
        if self.dst.memory is Memory.GM:
            return call("DataCopyPad", self.dst, self.src, shape)
        dtype = self.dst.dtype
        padding = () if self.left_padding == 0 else ("true", self.left_padding, 0, Scalar(0, dtype))
        return call(
            "DataCopyPad", self.dst, self.src, shape, call(f"DataCopyPadExtParams<{dtype.ctype}>", *padding)
        )
