"""The yardstick for a kernel's time. It is fixed: nothing in it is fitted or depends on the schedule."""

from collections.abc import Mapping

from ascforge.ir.graph import Node
from ascforge.ir.kernel import Kernel
from ascforge.ir.program import GlobalTensor
from ascforge.ir.target import PARTS, Arch, Target
from ascforge.ir.timing.constants import CHIPS, HBM_SCALES
from ascforge.ir.traffic import footprint_bytes

_LAUNCH_US = 5.0
_BYTES_PER_US = {Arch.A2: 1.53e6, Arch.A950: 1.63e6}


def limit_us(kernel: Kernel, tensors: Mapping[str, GlobalTensor], target: Target) -> float:
    """The launch, plus the larger of cube arithmetic over peak and footprint over bandwidth.

    Peak is that of the whole part. 950DT has faster memory than its architecture's figure.
    """
    cycles = sum(_cube_cycles(node, target.arch) for node in kernel.reference.nodes)
    arithmetic = cycles / (PARTS[target.part].cube_cores * target.clock_mhz)
    rate = _BYTES_PER_US[target.arch] * max(HBM_SCALES.get(target.part, 1.0), 1.0)
    return _LAUNCH_US + max(arithmetic, footprint_bytes(kernel, tensors) / rate)


def _cube_cycles(node: Node, arch: Arch) -> float:
    if node.op == "cube_matmul":
        terms = node.inputs[0].shape[-1]
    elif node.op == "cube_conv":
        image, filters = node.inputs[:2]
        terms = image.shape[3] // node.attrs["groups"] * filters.shape[2] * filters.shape[3]
    else:
        return 0
    depth = CHIPS[arch].f32_depth if node.inputs[0].dtype.size == 4 else 16
    return node.type.size * terms / (16 * 16 * depth)
