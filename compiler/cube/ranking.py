"""Ranks blockings by a rough count of cycles."""

from ascforge.compiler.cube.blocking import Blocking, candidates, left_elements, weights_stay
from ascforge.compiler.cube.product import Product
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.target import Arch, Target
from ascforge.ir.timing.constants import LAUNCH_US

# From the vendor's figures for one core. Rates are bytes in a cycle, and reads are taken to hit in L2.
_GM_RATE = 100
_L0A_RATE = 256
_L0B_RATE = {Arch.A2: 128, Arch.A950: 256}
_STORE_RATE = 64
_F32_SLOWDOWN = {Arch.A2: 4, Arch.A950: 16}
_FULL_RATE_BYTES = {Arch.A2: 512, Arch.A950: 128}
_SHORT_ROW_RATE = 0.7
# Assumed: issuing a call with its flags, and a tile's index arithmetic.
_CALL_CYCLES = 30
_TILE_CYCLES = 100


def rank_blockings(product: Product, target: Target) -> list[tuple[float, Blocking]]:
    """Each with its estimated time, the fastest first."""
    timed = [(LAUNCH_US + running_us(product, b, target), b) for b in candidates(product, target)]
    if not timed:
        raise PlanError("no tile of this product fits the cube's buffers")
    return sorted(timed, key=lambda pair: pair[0])


def running_us(product: Product, blocking: Blocking, target: Target) -> float:
    """For ranking only: the busiest pipe of the busiest core, plus what nothing can overlap."""
    size, depth = product.dtype.size, product.depth(product.channels)
    rows, columns = round_up(blocking.rows, FRACTAL_ROWS), blocking.columns
    chunks = ceil_div(product.channels, blocking.chunk)
    steps = chunks * ceil_div(product.depth(blocking.chunk), blocking.step)
    slowdown = _F32_SLOWDOWN[target.arch] if product.dtype is DType.F32 else 1

    left = chunks * left_elements(product, blocking.height, blocking.width, blocking.chunk) * size / _GM_RATE
    right = columns * depth * size / _GM_RATE
    if not product.b.k_contiguous:
        right /= _row_efficiency(columns, product.columns, product.dtype, target.arch)
    fetch = left + (0 if weights_stay(product, columns, blocking.chunk) else right) + chunks * _CALL_CYCLES
    feed = depth * size * (rows / _L0A_RATE + columns / _L0B_RATE[target.arch]) + steps * _CALL_CYCLES
    multiply = rows * columns * depth * slowdown / FRACTAL_ROWS**3 + steps * _CALL_CYCLES
    store = blocking.rows * columns * product.node.dtype.size / _STORE_RATE
    store /= _row_efficiency(columns, product.node.shape[-1], product.node.dtype, target.arch)

    busy = max(fetch, feed, multiply) + _TILE_CYCLES
    trip = max(busy, store) if blocking.overlaps_stores(target) else busy + store
    trips = ceil_div(blocking.tiles(product), target.cube_cores)
    first_operands = (left + right) / chunks + feed / steps
    return (first_operands + (trips - 1) * trip + busy + store) / target.clock_mhz


def _row_efficiency(taken: int, pitch: int, dtype: DType, arch: Arch) -> float:
    """Global memory is slower for parts of rows that do not fill its lines."""
    return 1 if taken == pitch or taken * dtype.size % _FULL_RATE_BYTES[arch] == 0 else _SHORT_ROW_RATE
