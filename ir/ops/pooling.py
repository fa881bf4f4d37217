"""Pooling over the trailing axes of [N, C, ...]: a reduction over sliding windows."""

import math
from typing import Any

import numpy as np

from ascforge.ir.dtypes import FLOATS, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.adjoints import overlap_add
from ascforge.ir.ops.moves import Widths, unpad
from ascforge.ir.ops.schema import Amp, Saves, common_dtype, composite
from ascforge.ir.value import Value


def _pool(
    x: Value, kind: str, fill: float, sizes: Shape, strides: Shape, dilations: Shape, pads: Widths
) -> Value:
    if not len(sizes) == len(strides) == len(dilations) == len(pads) == x.rank - 2:
        raise AscforgeError(
            f"a window of {list(sizes)} does not suit {x.type}; "
            "give a size, stride, dilation and padding for each axis after the first two"
        )
    windows = x.pad(((0, 0), (0, 0), *pads), fill).op(
        "window", axes=tuple(range(2, x.rank)), sizes=sizes, strides=strides, dilations=dilations
    )
    return windows.reduce(kind, range(x.rank, windows.rank), keepdims=False)


def _max_pool_gradient(
    g: Value, y: Value, x: Value, *, sizes: Shape, strides: Shape, dilations: Shape, pads: Widths
) -> list[Value]:
    """All of it goes to each window's first maximum, as in PyTorch."""
    widths = ((0, 0), (0, 0), *pads)
    window = {"axes": tuple(range(2, x.rank)), "sizes": sizes, "strides": strides, "dilations": dilations}
    padded = x.pad(widths, -math.inf)
    per_window = y.shape + (1,) * len(sizes)
    tap = g.builder.const(np.arange(math.prod(sizes), dtype=np.float32).reshape(sizes))
    candidates = (padded.op("window", **window) < y.reshape(per_window)).select(math.inf, tap)
    first = candidates.reduce("min", range(x.rank, candidates.rank))
    routed = first.op("equal", tap).select(g.reshape(per_window), 0)
    return [unpad(overlap_add(routed, padded.shape, **window), widths)]


@composite(Amp.KEEP_INPUT, Saves.BOTH, gradient=_max_pool_gradient)
def max_pool(x: Value, *, sizes: Shape, strides: Shape, dilations: Shape, pads: Widths) -> Value:
    return _pool(x, "max", x.dtype.extremes[0], sizes, strides, dilations, pads)


@composite(Amp.KEEP_INPUT, Saves.NOTHING)
def sum_pool(x: Value, *, sizes: Shape, strides: Shape, dilations: Shape, pads: Widths) -> Value:
    return _pool(x, "sum", 0, sizes, strides, dilations, pads)


@composite(Amp.KEEP_INPUT)
def mean_pool(x: Value, counts: Value, **window: Any) -> Value:
    """Each window's sum over its entry of `counts`. A mean can fit its type where the sum does not."""
    common_dtype([x.type], FLOATS)
    return (x.widen().op("sum_pool", **window) / counts.widen()).cast(x.dtype)
