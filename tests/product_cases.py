"""Seeded random matmuls and convolutions, as graphs with their inputs."""

import math

import numpy as np
from graph_tools import graph_of

from ascforge.ir.dtypes import FLOATS, DType

ROUNDING = {DType.F32: 2.0**-18, DType.F16: 2.0**-10, DType.BF16: 2.0**-7}


def conv(x, w, *, op="conv", strides=1, dilations=1, pads=0, groups=1):
    """One number stands for every axis."""
    rank = x.rank - 2
    return x.op(
        op,
        w,
        strides=(strides,) * rank if isinstance(strides, int) else strides,
        dilations=(dilations,) * rank if isinstance(dilations, int) else dilations,
        pads=((pads, pads),) * rank if isinstance(pads, int) else pads,
        groups=groups,
    )


def assert_close(actual, expected):
    """Within two roundings of the largest value."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wide = expected.astype(np.float64)
    bound = 2 * ROUNDING[DType.of(expected.dtype)] * np.abs(wide).max(initial=0)
    np.testing.assert_allclose(actual.astype(np.float64), wide, rtol=0, atol=bound)


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick(*FLOATS)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def array(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype.numpy)

    def case(self, function, x, w, bias_shape):
        """The weights are an input or a constant, and a bias may follow."""
        bias = self.pick(None, self.array(*bias_shape))
        inputs = self.pick({"x": x}, {"x": x}, {"x": x, "w": w})

        def model(x, weights=None):
            y = function(x, weights or x.builder.const(w))
            return y if bias is None else y + x.builder.const(bias)

        return graph_of(model, **inputs), inputs


def random_matmul(seed):
    draw = Draw(seed)
    m, k, n = (draw.pick(1, 2, 16, 17, 64, draw.between(1, 80), draw.between(80, 700)) for _ in range(3))
    left, right = draw.pick(((), ()), ((), ()), ((3,), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((), (2,)))
    flip_a, flip_b = draw.pick(False, False, True), draw.pick(False, True)

    def flipped(x, flip):
        return x.move_axis(x.rank - 1, x.rank - 2) if flip else x

    a = draw.array(*left, *((k, m) if flip_a else (m, k)))
    b = draw.array(*right, *((n, k) if flip_b else (k, n)))
    return draw.case(lambda a, b: flipped(a, flip_a).op("matmul", flipped(b, flip_b)), a, b, (n,))


def random_conv(seed, op="conv"):
    draw = Draw(seed)
    rank, groups = draw.pick(1, 2, 2, 2, 2, 3), draw.pick(1, 1, 1, 2, 3)
    channels, outputs = (draw.pick(1, 3, 16, draw.between(1, 40), draw.between(1, 120 // rank)) for _ in "co")
    sizes = [draw.pick(1, 2, 3, 3, 7 - 2 * rank) for _ in range(rank)]
    strides, dilations = (tuple(draw.pick(1, 1, 2, 3) for _ in sizes) for _ in "sd")
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    pads = tuple((draw.pick(0, 0, 1, span // 2), draw.pick(0, 0, 1, span // 2, span)) for span in spans)
    longest = {1: 700, 2: 40, 3: 6}[rank]
    extents = [
        max(span - sum(pair), 1) + draw.pick(0, draw.between(1, 5), draw.between(1, longest))
        for span, pair in zip(spans, pads, strict=True)
    ]
    if op == "conv":
        w = draw.array(groups * outputs, channels, *sizes)
    else:
        w = draw.array(groups * channels, outputs, *sizes)
        extents = [math.ceil(extent / stride) + 1 for extent, stride in zip(extents, strides, strict=True)]
        pads = tuple((draw.pick(0, span // 2, span - 1, -1), draw.pick(0, 1, -1, -2)) for span in spans)
    x = draw.array(draw.pick(1, 1, 2, 3), *extents, groups * channels)
    options = {"op": op, "strides": strides, "dilations": dilations, "pads": pads, "groups": groups}
    return draw.case(
        lambda x, w: conv(x.move_axis(rank + 1, 1), w, **options), x, w, (groups * outputs, *(1,) * rank)
    )


def random_conv_transpose(seed):
    return random_conv(seed, "conv_transpose")


def _random_view(draw, shape):
    """An array, and views that turn it into `shape`: reordered, spaced out, reversed or broadcast."""
    order = draw.pick(np.arange(len(shape)), np.arange(len(shape)), draw.rng.permutation(len(shape)))
    steps = [draw.pick(1, 1, 1, 1, 2, -1, 0) for _ in shape]
    stored = [(n - 1) * abs(step) + 1 + draw.pick(0, 0, 3) for n, step in zip(shape, steps, strict=True)]

    def view(x):
        x = x.transpose(np.argsort(order))
        for axis, (count, step) in enumerate(zip(shape, steps, strict=True)):
            start = 0 if step < 0 else x.shape[axis] - 1 - (count - 1) * step
            x = x.slice(axis, count - 1 if step < 0 else start, count if step else 1, step or 1)
        return x.broadcast(shape)

    return draw.array(*(stored[axis] for axis in order)), view


def random_views(seed):
    draw = Draw(seed)
    batch, rows, depth = draw.pick(1, 3), draw.pick(1, 5, 40), draw.pick(8, 16, 21)
    if seed % 2:
        (x, left), (w, right) = (_random_view(draw, s) for s in ((batch, 2, rows, depth), (2, depth, 32)))
        return draw.case(lambda x, w: left(x).op("matmul", right(w)), x, w, (32,))
    (x, left), (w, right) = (_random_view(draw, s) for s in ((batch, 6, rows, depth), (16, depth, 3, 2)))
    return draw.case(lambda x, w: conv(left(x).move_axis(3, 1), right(w), pads=1), x, w, (16, 1, 1))


CASES = (random_matmul, random_conv, random_conv_transpose, random_views)
