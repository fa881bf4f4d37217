"""Pooling over the trailing axes of [N, C, ...]: a reduction over sliding windows."""

from ascforge.ir.dtypes import Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import Widths
from ascforge.ir.ops.schema import Amp, composite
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


@composite(Amp.KEEP_INPUT)
def max_pool(x: Value, *, sizes: Shape, strides: Shape, dilations: Shape, pads: Widths) -> Value:
    return _pool(x, "max", x.dtype.extremes[0], sizes, strides, dilations, pads)


@composite(Amp.KEEP_INPUT)
def sum_pool(x: Value, *, sizes: Shape, strides: Shape, dilations: Shape, pads: Widths) -> Value:
    """An average pool is this, divided by the count that its front end prescribes."""
    return _pool(x, "sum", 0, sizes, strides, dilations, pads)
