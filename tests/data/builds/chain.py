"""Residual steps whose values have no names, so that the workspace holds several under one label."""

import ascforge as af


def chain(x: af.Tensor([6, 40], af.DT_FP32)):
    for _ in range(4):
        x = af.softmax(x, -1) + x
    return x
