"""What a launch takes and how fast a core loads. The model uses these, and so can a quick estimate."""

from ascforge.ir.target import Target, Unit
from ascforge.ir.timing.constants import CONTENTION, Chip, chip_of

CORES_PER_BLOCK = {"vector": 1, "cube": 1, "mix": 3}


def launch_us(target: Target, kind: str, blocks: float, chip: Chip | None = None) -> float:
    """The time before a kernel's cores are at work. `kind` is its `Kernel.unit`."""
    chip = chip or chip_of(target)
    return chip.launch_base_us + chip.core_start_us * CORES_PER_BLOCK[kind] * blocks


def core_load_rate(
    target: Target,
    unit: Unit,
    cores: float,
    missed: float = 1.0,
    chip: Chip | None = None,
    slowdown: float = 1.0,
) -> float:
    """The bytes that one core loads in a microsecond, while `cores` of them load alike.

    The share `missed` comes from HBM and the rest from L2. `slowdown` divides HBM's rate.
    """
    chip = chip or chip_of(target)
    alone = (missed / chip.miss_rates[unit] + (1 - missed) / chip.load_rate) / target.clock_mhz
    in_hbm, in_l2 = missed * slowdown / chip.hbm_rate, (1 - missed) / chip.l2_rate
    return 1 / max(alone + CONTENTION * (cores - 1) * in_hbm, cores * (in_hbm + in_l2))
