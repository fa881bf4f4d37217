"""Convolution and its transpose."""

from typing import Any

from ascforge.compiler.frontend.arrange import align
from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.onnx.qdq import conv_of_codes
from ascforge.compiler.frontend.onnx.windows import SlidingWindow, read_window
from ascforge.ir.dtypes import Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import Widths
from ascforge.ir.value import Value


@converts("Conv", "ConvTranspose")
def conv(call: Call) -> Value:
    x, weight = call.operand(0), call.operand(1)
    attrs = geometry(call, x, weight)
    if call.node.op_type == "ConvTranspose":
        result = x.op("conv_transpose", weight, **attrs)
    else:
        result = conv_of_codes(call, attrs) or x.op("conv", weight, **attrs)
    return with_bias(result, call.optional(2))


def geometry(call: Call, x: Value, weight: Value) -> dict[str, Any]:
    """The node's attributes, as the graph's convolutions take them."""
    taps = weight.shape[2:]
    if call.ints("kernel_shape", taps) != taps:
        raise AscforgeError(
            f"kernel_shape {list(call.ints('kernel_shape'))} differs from weight {weight.type}; "
            "make them agree"
        )
    window = read_window(call, x, taps)
    transposed = call.node.op_type == "ConvTranspose"
    pads = _cropping(call, window, x.shape[2:]) if transposed else window.padding(x.shape[2:])
    return {
        "strides": window.strides,
        "dilations": window.dilations,
        "pads": pads,
        "groups": call.attr("group"),
    }


def with_bias(result: Value, bias: Value | None) -> Value:
    if bias is None:
        return result
    if bias.shape != result.shape[1:2]:
        raise AscforgeError(f"bias {bias.type} does not suit the result {result.type}; give one per channel")
    return result + align(bias, 1, result.rank)


def _cropping(call: Call, window: SlidingWindow, extents: Shape) -> Widths:
    """How much of the full transposed convolution is cut from each end."""
    extra = call.ints("output_padding", ()) or (0,) * len(extents)
    wanted = call.ints("output_shape", ())[-len(extents) :]
    if not wanted and window.auto_pad.startswith("SAME"):
        wanted = tuple(extent * stride for extent, stride in zip(extents, window.strides, strict=True))
    pads = list(window.pads)
    for axis, length in enumerate(wanted):
        surplus = (extents[axis] - 1) * window.strides[axis] + window.spans[axis] + extra[axis] - length
        pads[axis] = window.split(surplus) if surplus >= 0 else (0, surplus)
    return tuple((low, high - more) for (low, high), more in zip(pads, extra, strict=True))
