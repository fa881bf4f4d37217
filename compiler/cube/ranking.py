"""Ranks blockings by a rough count of cycles, from the pipeline model's constants."""

import math
from dataclasses import dataclass

from ascforge.compiler.tiling.blocking import Blocking, candidates, neighbours, weights_stay
from ascforge.compiler.tiling.plan import PlanError
from ascforge.compiler.tiling.product import Fractals, Image, Matrix, Product
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.target import BLOCK_BYTES, Target
from ascforge.ir.timing.constants import L0_LOAD_FIXED, L0A_RATE, LAUNCH_US, MMAD_FIXED, Chip, chip_of

_REFINED = 3
"""How many of the best tiles are also tried with other chunks, steps and orders."""
_STEP_ISSUE = 45
"""The scalar cycles of one step: three calls, their flags and their index arithmetic."""


def rank_blockings(product: Product, target: Target) -> list[tuple[float, Blocking]]:
    """Each with its estimated time, the fastest first."""
    times = {blocking: running_us(product, blocking, target) for blocking in candidates(product, target)}
    if not times:
        raise PlanError("no tile of this product fits the cube's buffers")
    for blocking in sorted(times, key=times.__getitem__)[:_REFINED]:
        times |= {b: running_us(product, b, target) for b in neighbours(product, blocking, target)}
    return [(LAUNCH_US + times[blocking], blocking) for blocking in sorted(times, key=times.__getitem__)]


def running_us(product: Product, blocking: Blocking, target: Target) -> float:
    """For ranking only: the busiest pipe of the busiest core, plus what nothing can overlap."""
    chip, size, depth = chip_of(target), product.dtype.size, product.depth(product.channels)
    rows, columns, tiles = round_up(blocking.rows, FRACTAL_ROWS), blocking.columns, blocking.tiles(product)
    trips = ceil_div(tiles, target.cube_cores)
    chunks = ceil_div(product.channels, blocking.chunk)
    steps = chunks * ceil_div(product.depth(blocking.chunk), blocking.step)

    bus = _Bus(chip, tiles / trips * target.clock_mhz)
    left, right = _fetch_cycles(product, blocking, bus)
    fetch = left + (0 if weights_stay(product, columns, blocking.chunk) else right)
    feed = depth * size * (rows / L0A_RATE + columns / chip.l0b_rate) + steps * 2 * L0_LOAD_FIXED
    terms = chip.f32_depth if product.dtype is DType.F32 else FRACTAL_ROWS
    multiply = rows * columns * depth / FRACTAL_ROWS**2 / terms + steps * MMAD_FIXED
    result = product.node
    store = bus.store(blocking.rows, columns * result.dtype.size, result.shape[-1] * result.dtype.size)

    # A chunk's last step may be too short to hide the loads of the step after it.
    last = ((product.depth(blocking.chunk) - 1) % blocking.step + 1) / blocking.step
    stalls = chunks * max(min(feed, multiply) - last * max(feed, multiply), 0) / steps
    # Two slots of L1 keep two chunks under way, and each has to land and be used before it is refilled.
    work = max(max(feed, multiply) + stalls, steps * _STEP_ISSUE)
    busy = max(fetch, work, (fetch + work + chunks * chip.load_latency) / 2)
    if blocking.overlaps_stores(target):
        trip = max(busy, store)
    elif blocking.interlocks(product, target):
        trip = max(busy, work + store - 2 * multiply / steps)
    else:
        trip = max(busy, work + store + chip.store_latency)
    first = chip.load_latency + min(feed, multiply) / steps + (left + right + work) / chunks
    whole = first + busy * (chunks - 1) / chunks + (trips - 1) * trip + store + chip.store_latency
    return whole / target.clock_mhz


@dataclass(frozen=True)
class _Bus:
    """Prices a copy of `rows` of `length` bytes, `pitch` apart, while the other cores copy too."""

    chip: Chip
    cycles_per_us: float
    """Of all the working cores together."""

    def load(self, rows: int, length: int, pitch: int, missed: float) -> float:
        """`missed` is the share that comes from HBM."""
        shared = missed / self.chip.hbm_rate + (1 - missed) / self.chip.l2_rate
        return self._copy(rows, length, pitch, max(1 / self.chip.load_rate, shared * self.cycles_per_us))

    def store(self, rows: int, length: int, pitch: int) -> float:
        per_byte = max(1 / self.chip.store_rate, self.cycles_per_us / self.chip.l2_rate)
        return self._copy(rows, length, pitch, per_byte)

    def _copy(self, rows: int, length: int, pitch: int, per_byte: float) -> float:
        line, nbytes = self.chip.line_bytes, float(length)
        if length < pitch:
            alignment = math.gcd(length, pitch, line)
            straddled = (length - alignment) / line + 1 - ceil_div(length, line)
            nbytes = round_up(length, BLOCK_BYTES) + max(straddled, 0) * self.chip.straddle_bytes
        return rows * max(nbytes * per_byte + self.chip.row_cycles, 1)


def _fetch_cycles(product: Product, blocking: Blocking, bus: _Bus) -> tuple[float, float]:
    """For one tile's left and right operands. What an earlier kernel wrote is taken to be in L2."""
    a, b, size, (down, across, deep) = product.a, product.b, product.dtype.size, blocking.grid(product)
    chunk = min(blocking.chunk, product.channels)

    def matrix(operand: Matrix, lines: int, terms: int, readers: int) -> float:
        missed, pitch = 0 if operand.base.inputs else 1 / readers, operand.pitch * size
        if isinstance(operand, Fractals):
            strip = bus.load(1, lines * BLOCK_BYTES, pitch, missed)
            return terms * size // BLOCK_BYTES * max(strip, bus.chip.least_copy)
        rows, length = (lines, terms) if operand.k_contiguous else (terms, lines)
        return bus.load(rows, length * size, pitch, missed)

    if isinstance(a, Image):
        pixels = a.down.reach(blocking.height) * a.across.reach(blocking.width)
        left = matrix(Matrix(a.base, a.offset, a.pitch, k_contiguous=True), pixels, chunk, deep)
    else:
        left = matrix(a, blocking.width, chunk, deep)
    sharing = math.prod(axis.extent for axis in product.batch if not axis.b_stride)
    right = matrix(b, blocking.columns, product.depth(chunk), down * across * sharing)
    return left * product.channels / chunk, right * product.channels / chunk
