"""How many cycles UB's banks need to serve one repeat of a vector call.

Blocks are dealt round the groups. A2 has 16 groups, and its bank within a group changes every 64 KiB.
950 has 8 groups, and its bank changes every 256 bytes. So on both the pattern repeats every 16 blocks.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ascforge.ir.target import BLOCK_BYTES, Arch

_PERIOD = 16
_A2_BANK_BYTES = 2**16


class Stream(NamedTuple):
    """One operand. Strides are in blocks."""

    address: int
    block_stride: int = 1
    repeat_stride: int = 8


def repeat_cycles(arch: Arch, dst: Stream | None, sources: Sequence[Stream], blocks: int = 8) -> float:
    """The mean over a call's repeats, each of which touches `blocks` blocks of every operand."""
    reads = tuple(map(_reduced, dict.fromkeys(sources)))
    return _mean_cycles(arch, dst and _reduced(dst), reads, blocks)


def _reduced(stream: Stream) -> Stream:
    """Drops the address bits that choose no bank, so that the cache of results stays small."""
    address = stream.address // _A2_BANK_BYTES * _A2_BANK_BYTES + stream.address % (_PERIOD * BLOCK_BYTES)
    return Stream(address, stream.block_stride, stream.repeat_stride % _PERIOD)


@lru_cache(maxsize=16384)
def _mean_cycles(arch: Arch, dst: Stream | None, reads: tuple[Stream, ...], blocks: int) -> float:
    streams = (dst, *reads) if dst else reads
    repeats = _PERIOD // math.gcd(_PERIOD, *(stream.repeat_stride for stream in streams))
    total = 0
    for repeat in range(repeats):
        written = _banks(arch, dst, repeat, blocks) if dst else []
        total += _cycles(arch, written, [_banks(arch, source, repeat, blocks) for source in reads])
    return total / repeats


_Bank = tuple[int, int]
"""A group, and a bank within it."""


def _banks(arch: Arch, stream: Stream, repeat: int, blocks: int) -> list[_Bank]:
    first = stream.address // BLOCK_BYTES + repeat * stream.repeat_stride
    numbers = [first + block * stream.block_stride for block in range(blocks if stream.block_stride else 1)]
    if arch is Arch.A2:
        return [(number % 16, stream.address // _A2_BANK_BYTES) for number in numbers]
    return [(number % 8, number // 8 % 2) for number in numbers]


def _cycles(arch: Arch, written: list[_Bank], sources: list[list[_Bank]]) -> int:
    read = [bank for source in sources for bank in source]
    read_groups, write_groups = Counter(group for group, _ in read), Counter(group for group, _ in written)
    # A write that follows a read bank for bank is put off by one repeat, and so meets nothing.
    clashes = any(source != written[: len(source)] and set(source) & set(written) for source in sources)
    if arch is Arch.A2:
        reading = max(read_groups.values(), default=1)
    else:
        reading = max(Counter(read).values(), default=1)
        clashes = clashes or any(read_groups[group] > 1 for group in write_groups)
    return max(reading, *write_groups.values(), 2 if clashes else 1)
