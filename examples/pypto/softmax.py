"""Softmax over the last axis, written out in f32 for any float input.

ascforge diff examples/pypto/softmax.py --shape x=100x8x64
"""

import pypto

BATCH = 4


@pypto.frontend.jit
def softmax(x: pypto.Tensor[[pypto.DYNAMIC, ...]], y: pypto.Tensor[[pypto.DYNAMIC, ...]]):
    pypto.set_vec_tile_shapes(BATCH, *x.shape[1:])
    for first in pypto.loop(0, x.shape[0], BATCH):
        scores = pypto.cast(x[first : first + BATCH], pypto.DT_FP32)
        weights = pypto.exp(scores - pypto.amax(scores, -1, keepdim=True))
        y[first:, ...] = pypto.cast(weights / pypto.sum(weights, -1, keepdim=True), x.dtype)
