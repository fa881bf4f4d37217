"""SwiGLU on a packed input: the left half of each row gates the right half.

ascforge diff examples/pypto/swiglu.py --shape x=200x1024
"""

import pypto

ROWS, HIDDEN = 32, 512


@pypto.frontend.jit
def swiglu(x: pypto.Tensor[[pypto.DYNAMIC, 2 * HIDDEN]], y: pypto.Tensor[[pypto.DYNAMIC, HIDDEN]]):
    pypto.set_vec_tile_shapes(8, HIDDEN)
    for block in pypto.loop(pypto.ceildiv(x.shape[0], ROWS)):
        top = block * ROWS
        gate = pypto.cast(pypto.view(x, [ROWS, HIDDEN], [top, 0]), pypto.DT_FP32)
        up = pypto.cast(pypto.view(x, [ROWS, HIDDEN], [top, HIDDEN]), pypto.DT_FP32)
        pypto.assemble(pypto.cast(gate * pypto.sigmoid(gate) * up, x.dtype), [top, 0], y)
