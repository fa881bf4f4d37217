"""A dense layer: matmul on the cube, then bias and prelu in f32.

ascforge diff examples/pypto/matmul_bias_prelu.py --shape x=200x96
"""

import pypto

ROWS, FEATURES, UNITS = 64, 96, 128


@pypto.frontend.jit
def dense(
    x: pypto.Tensor[[pypto.DYNAMIC, FEATURES]],
    weight: pypto.Tensor[[UNITS, FEATURES]],
    bias: pypto.Tensor[[UNITS]],
    slope: pypto.Tensor[[UNITS]],
    y: pypto.Tensor[[pypto.DYNAMIC, UNITS]],
):
    pypto.set_cube_tile_shapes([64, 64], [96, 96], [128, 128])
    pypto.set_vec_tile_shapes(32, UNITS)
    bias, slope = pypto.cast(bias, pypto.DT_FP32), pypto.cast(slope, pypto.DT_FP32)
    for top in pypto.loop(0, x.shape[0], ROWS):
        rows = pypto.view(x, [ROWS, FEATURES], [top, 0])
        product = pypto.matmul(rows, weight, pypto.DT_FP32, b_trans=True)
        pypto.assemble(pypto.cast(pypto.prelu(product + bias, slope), x.dtype), [top, 0], y)
