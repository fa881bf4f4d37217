"""Copies between global memory and a core."""

from dataclasses import dataclass

import numpy as np

from ascforge.ir.dtypes import DType
from ascforge.ir.errors import KernelError
from ascforge.ir.expr import Expr, round_up
from ascforge.ir.isa.base import Core, CppCall, Instruction, Scalar, Window, call, require
from ascforge.ir.isa.data import ALL_JUNK, Data
from ascforge.ir.target import BLOCK_BYTES, Arch, Memory, Pipe

MAX_BURSTS = 4095
MAX_BURST_BYTES = 2**21 - 1
_U16 = 2**16 - 1
_U32 = 2**32 - 1
_LOAD = (Memory.GM, Memory.UB)
_STORE = (Memory.UB, Memory.GM)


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

    def check_path(self, arch: Arch, *paths: tuple[Memory, Memory]) -> None:
        """The call copies one type along one of these (source, destination) paths."""
        src, dst = self.src, self.dst
        route = f"{src.memory.value} to {dst.memory.value}"
        require((src.memory, dst.memory) in paths, "memory", f"this call cannot copy from {route}")
        require(src.dtype is dst.dtype, "dtype", f"a copy cannot turn {src.dtype} into {dst.dtype}")
        require(src.dtype is not DType.BOOL or arch is Arch.A950, "dtype", "A2 cannot copy bool")


@dataclass(frozen=True)
class DataCopy(Transfer):
    """Contiguous elements. The hardware rounds the length down to 32 bytes."""

    count: Expr

    def spell(self) -> CppCall:
        return call("DataCopy", self.dst, self.src, self.count)

    def check(self, arch: Arch) -> None:
        self.check_path(arch, _LOAD, _STORE, (Memory.GM, Memory.L1), (Memory.L1, Memory.BT))

    def execute(self, core: Core) -> None:
        per_block = BLOCK_BYTES // self.src.dtype.size
        blocks = core.field("count", self.count, (_U16 + 1) * per_block - 1) // per_block
        if blocks:
            core.write(self.dst, core.read(self.src, (blocks * per_block,)))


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

    def spell(self) -> CppCall:
        shape = call("DataCopyExtParams", self.rows, self.row_bytes, self.src_gap, self.dst_gap, 0)
        if self.dst.memory is Memory.GM:
            return call("DataCopyPad", self.dst, self.src, shape)
        dtype = self.dst.dtype
        padding = () if self.left_padding == 0 else ("true", self.left_padding, 0, Scalar(0, dtype))
        return call(
            "DataCopyPad", self.dst, self.src, shape, call(f"DataCopyPadExtParams<{dtype.ctype}>", *padding)
        )

    def check(self, arch: Arch) -> None:
        self.check_path(arch, _LOAD, _STORE)
        padded_store = self.dst.memory is Memory.GM and self.left_padding != 0
        require(not padded_store, "field", "a store takes no padding")

    def execute(self, core: Core) -> None:
        size = self.src.dtype.size
        rows = core.field("blockCount", self.rows, MAX_BURSTS)
        row_bytes = core.field("blockLen", self.row_bytes, MAX_BURST_BYTES)
        if not rows or not row_bytes:
            return
        gm_pitch, ub_gap = self._spacing(core, row_bytes)
        if row_bytes % size or (rows > 1 and gm_pitch % size):
            message = f"rows of {row_bytes} bytes, {gm_pitch} apart, split elements of {self.src.dtype}"
            raise KernelError("alignment", message)
        shape, gm_strides = (rows, row_bytes // size), (gm_pitch // size, 1)
        if self.dst.memory is Memory.GM:
            ub_strides = ((round_up(row_bytes, BLOCK_BYTES) + ub_gap) // size, 1)
            core.write(self.dst, core.read(self.src, shape, ub_strides), gm_strides)
        else:
            left = core.field("leftPadding", self.left_padding, BLOCK_BYTES // size)
            self._fill_rows(core, core.read(self.src, shape, gm_strides), left, ub_gap // size)

    def _spacing(self, core: Core, row_bytes: int) -> tuple[int, int]:
        """The pitch of the rows in global memory and their gap in UB, both in bytes."""
        gm_high, ub_high = (_U32, _U32) if core.arch is Arch.A2 else (2**40 - 1, _U16)
        if self.dst.memory is Memory.GM:
            gm_gap = core.field("dstStride", self.dst_gap, gm_high)
            ub_gap = core.field("srcStride", self.src_gap, ub_high)
        else:
            gm_gap = core.field("srcStride", self.src_gap, gm_high, 0 if core.arch is Arch.A2 else -row_bytes)
            ub_gap = core.field("dstStride", self.dst_gap, ub_high)
        return row_bytes + gm_gap, ub_gap * BLOCK_BYTES

    def _fill_rows(self, core: Core, data: Data, left: int, gap: int) -> None:
        """A load always writes whole blocks."""
        cores, rows, length = data.values.shape
        width = round_up(left + length, BLOCK_BYTES // self.dst.dtype.size)
        strides = (width + gap, 1)
        core.write(self.dst[left], data, strides, align=self.dst.dtype.size if left else None)
        tail, tail_shape = self.dst[left + length], (cores, rows, width - left - length)
        if left:
            core.write(self.dst, Data(np.zeros((1, rows, left), data.values.dtype)), strides)
            core.write(tail, Data(np.zeros(tail_shape, data.values.dtype)), strides, align=1)
        elif width > length:
            # Unpadded rows end in copies of their first element, which no result should depend on.
            copies = np.broadcast_to(data.values[..., :1], tail_shape)
            core.write(tail, Data(copies, ALL_JUNK), strides, align=1)
