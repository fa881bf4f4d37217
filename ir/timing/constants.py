"""Every number of the time model, with where it comes from.

- fitted: by `benchmarks/calibration_table.py --fit`, on the odd published rows alone.
- documented: the cube performance appendix or the best-practice pages of asc-devkit.
- profile: PyPTO's platform files.
- pto-isa: that repository's cost model of A2.
- read off: from the per-pipe times of the named published row.
- assumed: nothing published gives it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ascforge.ir.target import PARTS, Arch, Target, Unit

MIB = 2**20

CONTENTION = 0.6
"""Profile of 910B1: how much of another core's HBM time a load waits for, before HBM is saturated."""

BYPASS_SPARES = 0.5
BYPASS_MOST_SPARED = 128 * MIB
"""Read off add-a2-case6 and add-950-case5, which bypass L2 with 256 MiB and store 128 MiB at no cost."""

# Scalar cycles to issue one statement. Read off add-a2-case2 and matmul-basic-a2-s1.
CALL_ISSUE = 6
FLAG_ISSUE = 2
SCALAR_STATEMENT = 2

HAND_OVER = 200
"""Assumed: cycles for a flag to cross between a cube core and a vector core."""

LEAST_ROW = 1
"""Assumed: a copy starts at most one row in a cycle. No published row is under 128 bytes."""

MMAD_FIXED = 6  # pto-isa
L0_LOAD_FIXED = 30  # read off matmul-api-a2-case1 and matmul-api-950pr-case8
L0A_RATE = 256  # documented, in bytes a cycle like the next two
BIAS_RATE = 32
L0C_RATE = 128
PARTIAL_REPEAT = 16
"""pto-isa: extra cycles of a two-source call whose count is not whole repeats."""


class VectorCost(NamedTuple):
    slope: float
    """Cycles for each repeat, without bank conflicts."""
    fixed: float
    """Cycles to fill the pipeline. Only the first of a run of independent calls pays them."""


@dataclass(frozen=True)
class Chip:
    """Shared rates are in bytes a microsecond, a core's own in bytes a cycle, and the rest in cycles."""

    launch_base_us: float
    core_start_us: float
    """A launch takes the first, and the second for each core that it starts."""
    hbm_rate: float
    l2_rate: float
    l2_bytes: int
    write_back_cost: float
    """How many bytes HBM could have read in the time that it takes to accept one."""
    same_address_rate: float
    """What HBM delivers when all cores ask it for the same bytes at once, past L2."""
    merges_requests: bool
    """Whether such bytes count once, however many cores ask."""
    miss_rates: Mapping[Unit, float]
    load_rate: float
    """What a lone core loads from HBM, and from L2."""
    store_rate: float
    load_latency: float
    store_latency: float
    least_copy: float
    row_cycles: float
    bypass_row_cycles: float
    """What each row of a copy costs beside its bytes, through L2 and past it."""
    line_bytes: int
    straddle_bytes: float
    """What a row pays for each line more than it would touch if it were aligned."""
    l0b_rate: float
    f32_depth: int
    """The terms of each f32 sum that the cube adds in a cycle. 16-bit types add 16."""
    scalar_element: float
    vector: Mapping[str, VectorCost]
    simple_call: VectorCost


def _composite(calls: int, slow_cycles: float, fixed: float) -> VectorCost:
    """A high-level call is a chain of dependent basic ones. Their number is assumed."""
    return VectorCost(calls + slow_cycles, calls * fixed)


def _vector_costs(slow: float, fixed: float) -> dict[str, VectorCost]:
    """`slow` is the slope of `Exp`. Basic calls are from pto-isa, and 950 is assumed to match A2."""
    return {
        "Div": VectorCost(4, 31),
        "Exp": VectorCost(slow, 31),
        "Ln": VectorCost(slow, 33),
        "Sqrt": VectorCost(slow, 39),
        "Select": VectorCost(2, 27),
        "Brcb": VectorCost(1, 18),
        "WholeReduce": VectorCost(7, 46),
        "Gather": VectorCost(8, 31),  # assumed: a block's worth of lanes in each cycle
        "CreateVecIndex": VectorCost(1, 4 * fixed),  # assumed: it doubles a scalar-written seed
        "Tanh": _composite(7, 2 + slow, fixed),
        "Erf": _composite(25, 3, fixed),
        "Sin": _composite(30, 0, fixed),
        "Cos": _composite(30, 0, fixed),
        "Power": _composite(30, 2 * slow, fixed),
    }


_A2 = Chip(
    launch_base_us=1.0,  # fitted
    core_start_us=0.11,  # fitted
    hbm_rate=1.48e6,  # fitted
    l2_rate=5.36e6,  # fitted
    l2_bytes=192 * MIB,  # profile
    write_back_cost=1.66,  # fitted
    same_address_rate=0.62e6,  # read off copy-l1-a2a3-s6
    merges_requests=False,
    miss_rates={Unit.VECTOR: 55, Unit.CUBE: 78},  # profile of 910B1; pto-isa
    load_rate=110,  # profile
    store_rate=64,  # profile
    load_latency=267,  # fitted
    store_latency=220,  # read off add-a2-case1
    least_copy=21,  # read off copy-ub-a2a3-s1
    row_cycles=1.87,  # fitted
    bypass_row_cycles=4.38,  # fitted
    line_bytes=512,  # documented
    straddle_bytes=537,  # fitted
    l0b_rate=128,  # documented
    f32_depth=4,  # documented
    scalar_element=34,  # read off add-a2-case0
    vector=_vector_costs(slow=2, fixed=24),
    simple_call=VectorCost(1, 24),  # pto-isa, and read off add-ub-bank-s4
)

_950 = Chip(
    launch_base_us=1.2,  # read off empty-simt-950-1
    core_start_us=0.015,  # read off empty-simt-950-64
    hbm_rate=1.63e6,  # fitted
    l2_rate=5.62e6,  # fitted
    l2_bytes=128 * MIB,  # profile
    write_back_cost=_A2.write_back_cost,
    same_address_rate=0.023e6,  # read off copy-l1-950-s6
    merges_requests=True,
    miss_rates=dict.fromkeys(Unit, 100),  # assumed to be the rate from L2
    load_rate=100,  # profile
    store_rate=128,  # profile
    load_latency=596,  # fitted
    store_latency=_A2.store_latency,  # assumed
    least_copy=39,  # read off copy-ub-950-s1
    row_cycles=0.21,  # fitted
    bypass_row_cycles=0.08,  # fitted
    line_bytes=128,  # documented
    straddle_bytes=21,  # fitted
    l0b_rate=256,  # documented
    f32_depth=1,  # documented
    scalar_element=30,  # read off add-950-case0
    vector=_vector_costs(slow=4, fixed=31),  # documented: Exp takes 64 bytes a cycle
    simple_call=VectorCost(1, 31),  # read off add-950-case1
)


def _like_950(hbm_tb_per_s: float) -> Chip:
    """From the part's profile, against the 1.64 TB/s in that of the part that was measured."""
    return replace(_950, hbm_rate=_950.hbm_rate * hbm_tb_per_s / 1.64)


CHIPS = {part: _A2 if target.arch is Arch.A2 else _950 for part, target in PARTS.items()} | {
    "Ascend910B2": replace(_A2, hbm_rate=1.48e6, core_start_us=0.045),  # fitted
    "Ascend910B4": replace(_A2, hbm_rate=_A2.hbm_rate / 2),  # pto-isa
    "Ascend910B4-1": replace(_A2, hbm_rate=1.2e6, l2_bytes=96 * MIB),  # fitted
    "Ascend950PR_9579": _like_950(1.43),
    "Ascend950DT_9572": _like_950(3.7),
    "Ascend950DT_9582": _like_950(3.2),
    "Ascend950DT_9581": _like_950(4.2),
}
"""By part. One without figures of its own has those of the measured part of its architecture."""


def chip_of(target: Target) -> Chip:
    return CHIPS[target.part]
