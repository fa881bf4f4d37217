"""Places buffers by liveness."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations

from ascforge.compiler.lowering.dependences import Pool
from ascforge.compiler.lowering.uses import Use, find_uses
from ascforge.compiler.lowering.writer import Needs
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.expr import round_up
from ascforge.ir.kernel import Buffer, Section, instructions
from ascforge.ir.target import REPEAT_BYTES, Memory, Target

_BANK_CYCLE = 512
"""UB's banks come round again after this many bytes, on both architectures."""


class CapacityError(PlanError):
    def __init__(self, memory: Memory, needed: int, capacity: int) -> None:
        super().__init__(
            f"its buffers need {needed:,} bytes of {memory.value}, over the {capacity:,} allowed"
        )
        self.memory = memory
        self.excess = needed / capacity


def allocate(section: Section, pools: Sequence[Pool], needs: Needs, target: Target) -> Section:
    """First fit, largest first. Buffers that nothing touches are dropped.

    Keeping operands off each other's UB banks leaves gaps, so it is given up if space is short.
    """
    uses = find_uses(section, needs)
    hosts = {name: name for name in section.buffers if name in uses} | _overlays(section, pools)
    wanted = {name: section.buffers[name] for name in hosts.values()}
    for name, host in hosts.items():
        if section.buffers[name].slot_bytes > wanted[host].slot_bytes:
            wanted[host] = replace(wanted[host], slot_bytes=section.buffers[name].slot_bytes)
    try:
        rivals = _read_together(section, hosts, wanted)
        placed = _place([_whole_bank_cycles(buffer) for buffer in wanted.values()], uses, rivals, target)
    except CapacityError:
        placed = _place(list(wanted.values()), uses, {}, target)
    buffers = {
        name: replace(section.buffers[name], address=placed[host].address, slot_bytes=placed[host].slot_bytes)
        for name, host in hosts.items()
    }
    return replace(section, buffers=buffers)


def _overlays(section: Section, pools: Sequence[Pool]) -> dict[str, str]:
    """The flags of a pool keep its groups apart in time, so they can lie on the same bytes, slot for slot."""
    hosts = {}
    for pool in pools:
        by_rank: dict[tuple[Memory, int], str] = {}
        for group in pool.groups:
            ranks: Counter[Memory] = Counter()
            buffers = (section.buffers[name] for name in group if name in section.buffers)
            for buffer in sorted(buffers, key=lambda buffer: -buffer.slot_bytes):
                hosts[buffer.name] = by_rank.setdefault((buffer.memory, ranks[buffer.memory]), buffer.name)
                ranks[buffer.memory] += 1
    return hosts


def _place(
    wanted: list[Buffer], uses: Mapping[str, Use], rivals: Mapping[str, list[str]], target: Target
) -> dict[str, Buffer]:
    placed: dict[str, Buffer] = {}
    ends: dict[Memory, int] = {}
    for buffer in sorted(wanted, key=lambda buffer: (not uses[buffer.name].crosses_pipes, -buffer.nbytes)):
        taken = sorted(
            (other.address or 0, other.nbytes)
            for other in placed.values()
            if other.memory is buffer.memory and _conflict(uses[buffer.name], uses[other.name])
        )
        start, step = 0, 1
        if buffer.name in rivals:
            start, step = _other_half([placed[name] for name in rivals[buffer.name] if name in placed])
        address = first_fit(taken, buffer.nbytes, start, step)
        placed[buffer.name] = replace(buffer, address=address)
        ends[buffer.memory] = max(ends.get(buffer.memory, 0), address + buffer.nbytes)
    for memory, end in ends.items():
        if end > target.capacity(memory):
            raise CapacityError(memory, end, target.capacity(memory))
    return placed


def first_fit(taken: list[tuple[int, int]], size: int, start: int = 0, step: int = 1) -> int:
    """The lowest `start + n * step` with `size` free bytes, given sorted (address, size) pairs."""
    address = start
    for other, length in taken:
        if address + size <= other:
            break
        address = max(address, start + round_up(other + length - start, step))
    return address


def _is_streamed(buffer: Buffer) -> bool:
    return buffer.memory is Memory.UB and buffer.slot_bytes >= 2 * _BANK_CYCLE


def _whole_bank_cycles(buffer: Buffer) -> Buffer:
    """So that every slot starts on the same banks."""
    pad = _is_streamed(buffer) and buffer.slots > 1
    return replace(buffer, slot_bytes=round_up(buffer.slot_bytes, _BANK_CYCLE)) if pad else buffer


def _read_together(
    section: Section, hosts: Mapping[str, str], wanted: Mapping[str, Buffer]
) -> dict[str, list[str]]:
    """For each large UB buffer, those that some vector call reads beside it."""
    rivals: dict[str, list[str]] = {name: [] for name, buffer in wanted.items() if _is_streamed(buffer)}
    for instruction in instructions(section.body):
        names = dict.fromkeys(hosts[x.name] for x in instruction.reads if hosts.get(x.name) in rivals)
        for first, second in permutations(names, 2):
            rivals[first].append(second)
    return rivals


def _other_half(rivals: list[Buffer]) -> tuple[int, int]:
    """A start and a step. Two sources share no bank when they lie one repeat apart in the cycle."""
    if not rivals:
        return 0, REPEAT_BYTES
    in_first_half = sum((rival.address or 0) % _BANK_CYCLE < REPEAT_BYTES for rival in rivals)
    return REPEAT_BYTES if 2 * in_first_half > len(rivals) else 0, _BANK_CYCLE


def _conflict(a: Use, b: Use) -> bool:
    """Only within one pipe does program order mean time order, so only there are bytes reused."""
    if a.crosses_pipes or b.crosses_pipes or a.phases[0].pipe is not b.phases[0].pipe:
        return True
    return a.overlaps(b)
