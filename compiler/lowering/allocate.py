"""Places buffers by liveness."""

from dataclasses import replace

from ascforge.compiler.lowering.uses import Use, find_uses
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.kernel import Buffer, Section
from ascforge.ir.target import Memory, Target


class CapacityError(PlanError):
    def __init__(self, memory: Memory, needed: int, capacity: int) -> None:
        super().__init__(
            f"its buffers need {needed:,} bytes of {memory.value}, over the {capacity:,} allowed"
        )
        self.needed = needed


def allocate(section: Section, target: Target) -> Section:
    """First fit, largest first. Buffers that nothing touches are dropped."""
    uses = find_uses(section)
    wanted = [buffer for buffer in section.buffers.values() if buffer.name in uses]
    addresses: dict[str, int] = {}
    placed: list[Buffer] = []
    for buffer in sorted(wanted, key=lambda buffer: (not uses[buffer.name].crosses_pipes, -buffer.nbytes)):
        taken = sorted(
            (addresses[other.name], other.nbytes)
            for other in placed
            if other.memory is buffer.memory and _conflict(uses[buffer.name], uses[other.name])
        )
        addresses[buffer.name] = first_fit(taken, buffer.nbytes)
        placed.append(buffer)
    result = replace(section, buffers={b.name: replace(b, address=addresses[b.name]) for b in wanted})
    for memory in dict.fromkeys(buffer.memory for buffer in wanted):
        if result.used_bytes(memory) > target.capacity(memory):
            raise CapacityError(memory, result.used_bytes(memory), target.capacity(memory))
    return result


def first_fit(taken: list[tuple[int, int]], size: int) -> int:
    """The lowest address with `size` free bytes, given sorted (address, size) pairs."""
    address = 0
    for start, length in taken:
        if address + size <= start:
            break
        address = max(address, start + length)
    return address


def _conflict(a: Use, b: Use) -> bool:
    """Only within one pipe does program order mean time order, so only there are bytes reused."""
    if a.crosses_pipes or b.crosses_pipes or a.phases[0].pipe is not b.phases[0].pipe:
        return True
    return a.overlaps(b)
