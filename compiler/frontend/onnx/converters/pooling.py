"""Pools, and the folding of windows back into an image."""

import math
from typing import Any

from ascforge.compiler.frontend import compositions
from ascforge.compiler.frontend.arrange import positions
from ascforge.compiler.frontend.compositions import first_maximum, with_overhang
from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.onnx.converters.elementwise import in_f32
from ascforge.compiler.frontend.onnx.windows import SlidingWindow, read_window
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.adjoints import overlap_add
from ascforge.ir.ops.moves import unpad
from ascforge.ir.ops.views import window_count
from ascforge.ir.value import Value


def _geometry(call: Call, x: Value) -> tuple[SlidingWindow, dict[str, Any]]:
    """The window, and the attributes of the graph's pooling ops."""
    window = read_window(call, x, call.ints("kernel_shape"))
    pads = window.padding(x.shape[2:])
    if call.attr("ceil_mode"):
        pads = tuple(map(with_overhang, x.shape[2:], pads, window.spans, window.strides))
    return window, {
        "sizes": window.sizes,
        "strides": window.strides,
        "dilations": window.dilations,
        "pads": pads,
    }


@converts("MaxPool")
def max_pool(call: Call) -> list[Value]:
    x = call.operand()
    _, attrs = _geometry(call, x)
    result = x.op("max_pool", **attrs)
    if not call.wants(1):
        return [result]
    where = first_maximum(x, result, **attrs).cast(DType.I64)
    if call.choice("storage_order", 0, 1):
        flipped = (0, 1, *range(x.rank - 1, 1, -1))
        column_major = positions(x, x.type.size, DType.I64).reshape([x.shape[axis] for axis in flipped])
        where = column_major.transpose(flipped).reshape([-1]).op("gather", where, axis=0)
    return [result, where]


@converts("AveragePool")
def average_pool(call: Call) -> Value:
    def average(x: Value) -> Value:
        window, attrs = _geometry(call, x)
        include_pad = bool(call.attr("count_include_pad"))
        if include_pad and max(window.dilations) > 1 and attrs["pads"] != window.padding(x.shape[2:]):
            # Without dilation PyTorch, where such models come from, settles it: the overhang does not count.
            raise AscforgeError(
                "ONNX and onnxruntime disagree on the divisor of a dilated window that ceil_mode lets "
                "overhang; set count_include_pad or ceil_mode to 0, or pad explicitly"
            )
        counted = window.padding(x.shape[2:]) if include_pad else ((0, 0),) * (x.rank - 2)
        return compositions.average_pool(x, counted, **attrs)

    return in_f32(call.operand(), average)


@converts("LpPool")
def lp_pool(call: Call) -> Value:
    def norm(x: Value) -> Value:
        powers = x.op("abs").op("pow", call.attr("p"))
        total = powers.op("sum_pool", **_geometry(call, x)[1])
        # `relu` changes no value here, but gives a window of zeros the gradient 0, as in PyTorch.
        return total.op("relu").op("pow", 1 / call.attr("p"))

    return in_f32(call.operand(), norm)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call) -> Value:
    x = call.operand()
    return x.reduce("max" if call.node.op_type == "GlobalMaxPool" else "mean", range(2, x.rank))


@converts("GlobalLpPool")
def global_lp_pool(call: Call) -> Value:
    x = call.operand()
    return x.op("reduce_norm", axes=tuple(range(2, x.rank)), order=call.attr("p"))


@converts("Col2Im")
def fold_columns(call: Call) -> Value:
    """The adjoint of sliding a window: each tap is added to the element that it would be read from."""
    x, extents, sizes = call.operand(), call.ints("image_shape"), call.ints("block_shape")
    batch, rows, _ = x.shape
    image = x.full(0, (batch, rows // math.prod(sizes), *extents))
    window = read_window(call, image, sizes)
    widths = ((0, 0), (0, 0), *window.pads)
    padded = (*image.shape[:2], *(n + sum(pads) for n, pads in zip(extents, window.pads, strict=True)))
    counts = map(window_count, padded[2:], sizes, window.strides, window.dilations)
    axes = tuple(range(2, image.rank))
    taps = x.move_axis(2, 1).reshape((batch, -1, image.shape[1], *sizes)).move_axis(2, 1)
    taps = taps.reshape((*image.shape[:2], *counts, *sizes))
    total = overlap_add(
        taps, padded, axes=axes, sizes=sizes, strides=window.strides, dilations=window.dilations
    )
    return unpad(total, widths)
