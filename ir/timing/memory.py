"""What the cores share: which bytes come from HBM and which from L2, and what each then costs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ascforge.ir.expr import CORE, variables
from ascforge.ir.program import GlobalTensor
from ascforge.ir.timing.accesses import GlobalCopy
from ascforge.ir.timing.constants import Chip
from ascforge.ir.timing.reuse import miss_ratios

_REREAD = 1.5
"""A tensor that is copied less often than this has only halos to find in L2, and those are recent."""
_SMALL = 1 / 32
"""Below this share of L2, losing a tensor each time that the cache turns over would hardly show."""


@dataclass(frozen=True)
class Sharing:
    us_per_byte: Mapping[GlobalCopy, float]
    """For how long each byte of a copy holds the memory system."""
    floor_us: float
    """No schedule of these copies is faster."""
    hbm_bytes: float


def share_memory(
    accesses: Sequence[GlobalCopy], tensors: Mapping[str, GlobalTensor], resident: frozenset[str], chip: Chip
) -> Sharing:
    """Stores stop in L2. They cost HBM time only if the kernel's own traffic pushes them out again."""
    moved = {access: float(access.moved.sum()) for access in accesses}
    loaded, stored = defaultdict[str, float](float), defaultdict[str, float](float)
    for access, nbytes in moved.items():
        if nbytes and not access.bypasses:
            (stored if access.stores else loaded)[access.tensor] += nbytes
    distinct = {
        name: min(tensors[name].type.nbytes, max(loaded.get(name, 0), stored.get(name, 0)))
        for name in (*loaded, *stored)
    }
    evicted = max(1 - chip.l2_bytes / max(sum(distinct.values()), 1), 0)
    misses = {
        name: 0 if name in stored else distinct[name] / nbytes * (evicted if name in resident else 1)
        for name, nbytes in loaded.items()
    }
    large = (name for name in loaded if name not in stored and distinct[name] > _SMALL * chip.l2_bytes)
    reread = [name for name in large if loaded[name] > _REREAD * distinct[name]]
    if evicted and reread:
        ratios = miss_ratios([access for access in accesses if not access.bypasses], chip.l2_bytes)
        misses |= {name: max(misses[name], ratios.get(name, 0)) for name in reread}

    missed = {a: 0 if a.stores else 1 if a.bypasses else misses.get(a.tensor, 0) for a in accesses}
    fetched = sum(moved[access] * missed[access] for access in accesses)
    written_back = evicted * sum(distinct[name] for name in stored)
    hbm_us = (fetched + chip.write_back_cost * written_back) / chip.hbm_rate
    # Write-backs happen as loads make room, so it is the loads that wait for them.
    miss_cost = hbm_us / fetched if fetched else 0
    costs = {
        access: share * miss_cost * _crowding(access, chip) + (1 - share) / chip.l2_rate
        for access, share in missed.items()
    }
    return Sharing(costs, max(hbm_us, sum(moved.values()) / chip.l2_rate), fetched + written_back)


def _crowding(access: GlobalCopy, chip: Chip) -> float:
    together = access.bypasses and len(access.moved) > 1 and CORE.name not in variables(access.offset)
    return chip.same_address_cost if together else 1
