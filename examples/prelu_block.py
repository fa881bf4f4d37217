"""A bias, a PReLU and a residual sum, which become one kernel.

ascforge inspect examples/prelu_block.py --kernel 0
"""

import ascforge as af


@af.jit
def block(
    x: af.Tensor([8, 64, 56, 56], af.DT_FP16),
    bias: af.Tensor([64, 1, 1], af.DT_FP16),
    slope: af.Tensor([64], af.DT_FP16),
):
    return af.prelu(x + bias, slope) + x
