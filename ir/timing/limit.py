"""The yardstick for a kernel's time: what no tiling, buffering or block count can beat in the model."""

import math

from ascforge.ir.graph import Graph, Node
from ascforge.ir.kernel import Kernel
from ascforge.ir.ops.cube import multiplies_of
from ascforge.ir.ops.schema import Kind, lookup
from ascforge.ir.target import PARTS, Target
from ascforge.ir.timing.constants import Chip
from ascforge.ir.timing.memory import MemoryTraffic
from ascforge.ir.timing.rates import CORES_PER_BLOCK, launch_us


def limit_us(kernel: Kernel, traffic: MemoryTraffic, target: Target, chip: Chip) -> float:
    """The launch, plus the longest of cube arithmetic, the cores' copying and the shared memories' time.

    More blocks share the first two and take longer to launch, so it takes the best count on the whole part.
    """
    part, cores = PARTS[target.part], CORES_PER_BLOCK[kernel.unit]
    arithmetic = sum(share * _cube_cycles(node, chip) for node, share in _needed(kernel.reference).items())
    copying = traffic.distinct / (cores * (chip.load_rate + chip.store_rate))
    one_block = max(arithmetic, copying) / target.clock_mhz
    shared = max(traffic.compulsory_us, traffic.distinct / chip.l2_rate)
    most = part.vector_cores if kernel.unit == "vector" else part.cube_cores
    balanced = math.sqrt(one_block / (cores * chip.core_start_us))
    blocks = max(min(balanced, one_block / shared if shared else most, most), 1)
    return launch_us(target, kernel.unit, blocks, chip) + max(one_block / blocks, shared)


def _needed(graph: Graph) -> dict[Node, float]:
    """The share of each op's result that the outputs depend on. A chain need not work out the rest."""
    shares: dict[Node, float] = {}
    for node in reversed([node for node in graph.nodes if node.inputs]):
        viewed, read = 0.0, float(graph.is_output(node))
        for user in graph.users(node):
            if lookup(user.op).kind is Kind.VIEW:  # slices of one result seldom overlap
                viewed += shares[user] * min(user.type.size / max(node.type.size, 1), 1)
            else:
                read = max(read, shares[user] * _under_windows(user, node))
        shares[node] = min(max(viewed, read), 1)
    return shares


def _under_windows(user: Node, operand: Node) -> float:
    """The share of `operand` that `user` reads: all, unless it is a convolution that strides over some."""
    if lookup(user.op).kind is not Kind.CUBE or "strides" not in user.attrs or operand is not user.inputs[0]:
        return 1
    axes = zip(user.shape[1:3], user.inputs[1].shape[2:4], operand.shape[1:3], strict=True)
    return math.prod(min(positions * window / extent, 1) for positions, window, extent in axes)


def _cube_cycles(node: Node, chip: Chip) -> float:
    if not (multiplies := multiplies_of(node)):
        return 0
    size = node.inputs[0].dtype.size
    return multiplies / (16 * 16 * (chip.f32_depth if size == 4 else 32 // size))
