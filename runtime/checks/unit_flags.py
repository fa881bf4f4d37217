"""Plays the unit flags, with which `Mmad` and `Fixpipe` hand L0C to each other block by block."""

from functools import lru_cache

from ascforge.ir.isa.cube import UNIT_FLIP
from ascforge.ir.target import Memory, Pipe
from ascforge.runtime.checks.order import ClusterGroup, Stamp
from ascforge.runtime.checks.spans import Pattern

_BLOCK_BYTES = 512


def check_unit_flags(group: ClusterGroup) -> None:
    """Each call must find its blocks handed over by a call before it in program order."""
    full = 0
    last: Stamp | None = None
    for stamp in group.stamps:
        access = stamp.access
        if not access.unit_flag:
            continue
        blocks = 0
        for region in (*access.reads, *access.writes):
            if region.memory is Memory.L0C:
                blocks |= _blocks(int(region.start), (region.length, region.repeats))
        if stuck := blocks & (full if access.pipe is Pipe.M else ~full):
            other = "no Fixpipe has cleared" if access.pipe is Pipe.M else "no Mmad has set"
            message = f"it waits for the unit flag at byte {_first(stuck)} of L0C, which {other}"
            raise group.fault("deadlock", message, stamp.member, access.label)
        if access.unit_flag == UNIT_FLIP:
            full ^= blocks
        last = stamp
    if last and full:
        message = f"the unit flag at byte {_first(full)} of L0C stays set, so it leaks into the next kernel"
        raise group.fault("unpaired flag", message, last.member, last.access.label)


@lru_cache(maxsize=1024)
def _blocks(start: int, pattern: Pattern) -> int:
    """A bit for each block that a region touches."""
    length, repeats = pattern
    rows = [start]
    for count, stride in repeats:
        rows = [row + index * stride for row in rows for index in range(count)]
    bits = 0
    for row in rows:
        bits |= (2 << (row + length - 1) // _BLOCK_BYTES) - (1 << row // _BLOCK_BYTES)
    return bits


def _first(blocks: int) -> int:
    return ((blocks & -blocks).bit_length() - 1) * _BLOCK_BYTES
