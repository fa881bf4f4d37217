"""What one instruction costs its pipe, given the values of its size arguments."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ascforge.ir.errors import VerifyError
from ascforge.ir.expr import Expr, ceil_div, evaluate, round_up
from ascforge.ir.isa.arrange import Brcb, Copy, CreateVecIndex, Duplicate, Gather, Scatter, WholeReduce
from ascforge.ir.isa.atomic import SetAtomic
from ascforge.ir.isa.base import Instruction, Window
from ascforge.ir.isa.cache import SetL2CacheHint
from ascforge.ir.isa.copies import DataCopy, Transfer
from ascforge.ir.isa.cube import (
    FRACTAL_BYTES,
    FRACTAL_ROWS,
    Fixpipe,
    FixpipeToUb,
    Mmad,
    SetHF32Mode,
    block_elements,
)
from ascforge.ir.isa.cube_loads import Load2D, Load2DV2, Load3D, LoadSquares, Nd2Nz
from ascforge.ir.isa.operands import Repeats
from ascforge.ir.isa.scalar import ReadScalar, ScalarLoop, WriteScalar
from ascforge.ir.isa.sort import MrgSort, Sort32
from ascforge.ir.isa.transpose import TransDataTo5HD
from ascforge.ir.isa.vector import Cast, Compare, Elementwise, HighLevel, MulAddDst, Select, VectorInstruction
from ascforge.ir.isa.vector_function import VectorFunction
from ascforge.ir.kernel import Buffer
from ascforge.ir.ops.sorting import GROUP
from ascforge.ir.target import BLOCK_BYTES, Arch, Memory
from ascforge.ir.timing import constants
from ascforge.ir.timing.accesses import GlobalCopy, divisor, inline, rows_of
from ascforge.ir.timing.banks import Stream, repeat_cycles
from ascforge.ir.timing.constants import Chip
from ascforge.ir.timing.register_rates import function_cycles
from ascforge.ir.timing.vector_rates import (
    LISTED_BLOCKS,
    PARTIAL_REPEAT,
    SORTED_PER_CYCLE,
    TRANSPOSE_CYCLES,
    lanes_of,
    vector_cost,
)


class Cost(NamedTuple):
    sizes: tuple[Expr, ...]
    cycles: Callable[..., tuple[float, float]]
    """From the sizes' values: how long the pipe is held, and how much later the result lands."""


@dataclass(frozen=True)
class CostTable:
    """Costs the instructions of one section."""

    arch: Arch
    chip: Chip
    buffers: Mapping[str, Buffer]
    global_copies: Mapping[int, tuple[GlobalCopy, float, float]]
    """By `id` of the instruction: the cycles that a byte takes on a lone core, and while the others copy."""

    def cost(self, instruction: Instruction) -> Cost:
        """Leaves out a vector call's fixed part, which depends on the calls before it."""
        if found := self.global_copies.get(id(instruction)):
            return self._global_copy(*found)
        match instruction:
            case VectorInstruction():
                return self._vector(instruction)
            case VectorFunction():
                return Cost(
                    instruction.free_counts, lambda *counts: (function_cycles(instruction, *counts), 0)
                )
            case Mmad():
                return self._mmad(instruction)
            case FixpipeToUb():
                return self._to_ub(instruction)
            case Transfer():
                return self._local_copy(instruction)
            case ScalarLoop():
                return _linear(instruction.count, self.chip.scalar_element)
            case ReadScalar(misses=True):
                return _linear(1, self.chip.load_latency)
            case ReadScalar() | WriteScalar():
                return _linear(1, self.chip.scalar_element / 3)  # an element is two reads and a write
            case SetL2CacheHint() | SetAtomic() | SetHF32Mode():
                return _linear(0, 0)
        raise _unknown(instruction)

    def _global_copy(self, access: GlobalCopy, own: float, shared: float) -> Cost:
        chip, copy = self.chip, access.instruction
        latency = chip.store_latency if access.stores else chip.load_latency
        if isinstance(copy, Fixpipe):
            own = max(own, copy.src.dtype.size / copy.dst.dtype.size / constants.L0C_RATE)
        if access.atomic:
            own, shared = own * constants.ATOMIC_COST, shared * constants.ATOMIC_COST
        per_row = chip.bypass_row_cycles if access.bypasses else chip.row_cycles
        alignment = math.gcd(divisor(access.offset), chip.line_bytes)
        rearranges = isinstance(copy, Nd2Nz | Fixpipe)

        def cycles(rows: int, length: int, pitch: int) -> tuple[float, float]:
            if rows <= 0 or length <= 0:
                return 0, 0
            if rows == 1 or pitch == length:
                nbytes = _run_bytes(rows * length, alignment, chip)
            else:
                nbytes = rows * _run_bytes(length, math.gcd(alignment, pitch), chip)
            bursts = 1 if pitch == length and length % BLOCK_BYTES == 0 and not rearranges else rows
            # Time spent queueing behind other cores hides the latency.
            queued = nbytes * max(shared - own, 0)
            held = nbytes * own + queued + per_row * bursts
            return max(held, bursts * constants.LEAST_ROW, chip.least_copy), max(latency - queued, 0)

        return Cost(rows_of(copy), cycles)

    def _to_ub(self, copy: FixpipeToUb) -> Cost:
        """Its latency is assumed to be that of a store to global memory."""
        chip, per_element = self.chip, copy.src.dtype.size / constants.L0C_RATE

        def cycles(m: int, n: int) -> tuple[float, float]:
            return max(m * (n * per_element + chip.row_cycles), chip.least_copy), chip.store_latency

        return Cost((copy.m, copy.n), cycles)

    def _local_copy(self, copy: Transfer) -> Cost:
        rates = {Memory.L0B: self.chip.l0b_rate, Memory.BT: constants.BIAS_RATE}
        rate, size = rates.get(copy.dst.memory, constants.L0A_RATE), copy.src.dtype.size
        match copy:
            case Load2D():
                nbytes = copy.fractals * FRACTAL_BYTES
            case Load2DV2():
                nbytes = copy.row_fractals * copy.strips * FRACTAL_BYTES
            case LoadSquares():
                nbytes = copy.squares * 2 * FRACTAL_BYTES
            case Load3D():
                nbytes = (copy.rows + (FRACTAL_ROWS - 1)) // FRACTAL_ROWS * copy.columns * FRACTAL_ROWS * size
            case DataCopy():
                nbytes = copy.count * size
            case _:
                raise _unknown(copy)
        return _linear(nbytes, 1 / rate, constants.L0_LOAD_FIXED)

    def _mmad(self, mmad: Mmad) -> Cost:
        block = block_elements(mmad.a.dtype)
        depth = self.chip.f32_depth if mmad.a.dtype.size == 4 else block

        def cycles(m: int, n: int, k: int) -> tuple[float, float]:
            fractals = ceil_div(m, FRACTAL_ROWS) * ceil_div(n, FRACTAL_ROWS)
            return constants.MMAD_FIXED + max(fractals * round_up(k, block) / depth, 0), 0

        return Cost((mmad.m, mmad.n, mmad.k), cycles)

    def _vector(self, call: VectorInstruction) -> Cost:
        slope = vector_cost(call, self.arch).slope
        match call:
            case (
                Elementwise(extent=Repeats() as repeats) | Copy(repeats=repeats) | MulAddDst(repeats=repeats)
            ):
                return self._strided(call, repeats, slope)
            case Sort32():
                return _linear(call.times * GROUP, 1 / SORTED_PER_CYCLE)
            case MrgSort():
                return _linear(call.times * sum(call.lengths), 1 / SORTED_PER_CYCLE)
            case TransDataTo5HD():
                return _linear(call.times, self._transposing(call), LISTED_BLOCKS)
            case Brcb() | WholeReduce():
                return _linear(call.times, slope)
            case Elementwise(extent=count) | Compare(count=count):
                assert not isinstance(count, Repeats)
                slope = self._in_banks(call, slope, ((1, 8),) * 3, 8)
            case Cast() | Select() | Gather() | Scatter() | Duplicate() | CreateVecIndex() | HighLevel():
                count = call.count
            case _:
                raise _unknown(call)
        lanes = lanes_of(call)
        partial = PARTIAL_REPEAT if len(call.reads) == 2 else 0
        return Cost((count,), lambda n: (max(ceil_div(n, lanes), 0) * slope + partial * (n % lanes > 0), 0))

    def _transposing(self, call: TransDataTo5HD) -> float:
        """A repeat moves 16 blocks, and meets in the banks as two repeats of another call would."""
        block = BLOCK_BYTES // call.dst.dtype.size
        dst = Stream(0, call.dst_pitch // block, call.dst_stride)
        source = Stream(0, call.src_pitch // block, call.src_stride)
        return TRANSPOSE_CYCLES * max(
            repeat_cycles(self.arch, dst, []), repeat_cycles(self.arch, None, [source])
        )

    def _strided(self, call: VectorInstruction, repeats: Repeats, slope: float) -> Cost:
        strides = tuple(zip(repeats.block_strides, repeats.repeat_strides, strict=True))

        def cycles(mask: int, times: int) -> tuple[float, float]:
            blocks = max(ceil_div(mask * call.sources[0].dtype.size, BLOCK_BYTES), 1)
            return max(times, 0) * self._in_banks(call, slope, strides, blocks), 0

        return Cost((repeats.mask, repeats.times), cycles)

    def _in_banks(
        self, call: VectorInstruction, slope: float, strides: tuple[tuple[int, int], ...], blocks: int
    ) -> float:
        """The slope with bank conflicts: at the addresses of the first trip, as a mean over the slots."""
        windows = (call.dst, *call.reads[: len(call.sources)])
        buffers = [self.buffers[window.name] for window in windows]
        starts = [(b.address or 0) + _first_offset(w) for b, w in zip(buffers, windows, strict=True)]
        slots = max(buffer.slots for buffer in buffers)
        total = 0.0
        for slot in range(slots):
            dst, *sources = (
                Stream(start + slot % buffer.slots * buffer.slot_bytes, *stride)
                for start, buffer, stride in zip(starts, buffers, strides, strict=False)
            )
            total += repeat_cycles(self.arch, None if isinstance(call, Compare) else dst, sources, blocks)
        if self.arch is Arch.A2 and len(windows) == 3:
            return slope * total / slots  # in pto-isa's fits, conflicts double the time of Add and Div alike
        return max(slope, total / slots)


def _first_offset(window: Window) -> int:
    return evaluate(inline(window.offset, {}), {}) * window.dtype.size


def _linear(size: Expr, slope: float, fixed: float = 0) -> Cost:
    return Cost((size,), lambda n: (fixed + max(n, 0) * slope, 0))


def _run_bytes(length: int, alignment: int, chip: Chip) -> float:
    """What a contiguous run is charged: whole blocks, and the lines that its start makes it straddle."""
    mean_lines = (round_up(length, alignment) - alignment) / chip.line_bytes + 1
    straddled = max(mean_lines - ceil_div(length, chip.line_bytes), 0)
    return round_up(length, BLOCK_BYTES) + straddled * chip.straddle_bytes


def _unknown(instruction: Instruction) -> VerifyError:
    return VerifyError(f"the cost of {type(instruction).__name__} is not known")
