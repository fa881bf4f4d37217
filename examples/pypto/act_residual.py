"""prelu and a residual add, over blocks of rows with a short last block.

ascforge diff examples/pypto/act_residual.py --shape x=1009x256
"""

import pypto

ROWS = 32


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.SIM})
def act_residual(
    x: pypto.Tensor([pypto.DYNAMIC, 256], pypto.DT_FP32),
    slope: pypto.Tensor([256], pypto.DT_FP32),
    y: pypto.Tensor([pypto.DYNAMIC, 256], pypto.DT_FP32),
):
    pypto.set_vec_tile_shapes(16, 256)
    n = x.shape[0]
    for i in pypto.loop((n + ROWS - 1) // ROWS):
        top = i * ROWS
        part = pypto.view(x, [ROWS, 256], [top, 0], valid_shape=[(n - top).min(ROWS), 256])
        pypto.assemble(pypto.prelu(part, slope) + part, [top, 0], y)
