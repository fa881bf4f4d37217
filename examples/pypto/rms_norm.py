"""RMSNorm with a residual, which is an output too.

ascforge diff examples/pypto/rms_norm.py --shape x=300x512
"""

import pypto

ROWS, HIDDEN = 16, 512
Tokens = pypto.Tensor[[pypto.DYNAMIC, HIDDEN]]


@pypto.frontend.jit
def add_rms_norm(
    x: Tokens, residual: Tokens, gamma: pypto.Tensor[[HIDDEN]], y: Tokens, total: Tokens, epsilon=1e-6
):
    pypto.set_vec_tile_shapes(4, HIDDEN)
    scale = pypto.cast(pypto.reshape(gamma, [1, HIDDEN]), pypto.DT_FP32)
    tokens = x.shape[0]
    for top in pypto.loop(0, tokens, ROWS):
        valid = [pypto.min(tokens - top, ROWS), HIDDEN]
        a, b = (pypto.view(t, [ROWS, HIDDEN], [top, 0], valid_shape=valid) for t in (x, residual))
        summed = pypto.cast(a, pypto.DT_FP32) + pypto.cast(b, pypto.DT_FP32)
        mean_square = pypto.sum(summed * summed, -1, keepdim=True) / HIDDEN
        normed = summed / pypto.sqrt(mean_square + epsilon) * scale
        pypto.assemble(pypto.cast(normed, x.dtype), [top, 0], y)
        pypto.assemble(pypto.cast(summed, x.dtype), [top, 0], total)
