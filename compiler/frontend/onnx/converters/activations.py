"""Activations, the softmax family and dropout."""

from ascforge.compiler.frontend.arrange import align, positions
from ascforge.compiler.frontend.compositions import arg_extremum
from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.onnx.converters.elementwise import in_f32
from ascforge.ir.dtypes import Shape, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value


@converts("Mish", "Relu", "Sigmoid", "Softplus", "Tanh")
def plain(call: Call) -> Value:
    return call.operand().op(call.node.op_type.lower())


@converts("PRelu")
def prelu(call: Call) -> Value:
    x, slope = call.operands()
    per_channel = x.rank > 1 and slope.shape == (x.shape[1],)
    if call.opset < 7 and per_channel:
        slope = align(slope, 1, x.rank)
    pairs = zip(reversed(slope.shape), reversed(x.shape), strict=False)
    if slope.rank > x.rank or any(length not in (1, extent) for length, extent in pairs):
        remedy = "counting from the last axis, make its lengths equal to the input's or 1"
        if x.rank > 1:
            channels = format_shape((x.shape[1],) + (1,) * (x.rank - 2))
            remedy = (
                f"it is matched from the last axis, so for one slope per channel reshape it to {channels}"
            )
        raise AscforgeError(
            f"slope {format_shape(slope.shape)} does not broadcast to input {format_shape(x.shape)}; {remedy}"
        )
    return x.op("prelu", slope)


@converts("LeakyRelu")
def leaky_relu(call: Call) -> Value:
    return in_f32(call.operand(), lambda x: x.op("prelu", call.attr("alpha")))


@converts("Elu", "Celu")
def elu(call: Call) -> Value:
    alpha = call.attr("alpha")
    return call.operand().op("elu", alpha=alpha, width=alpha if call.node.op_type == "Celu" else 1)


@converts("Selu")
def selu(call: Call) -> Value:
    return in_f32(
        call.operand(), lambda x: x.op("elu", alpha=call.attr("alpha"), width=1) * call.attr("gamma")
    )


@converts("Gelu")
def gelu(call: Call) -> Value:
    return call.operand().op("gelu", approximate=call.choice("approximate", "none", "tanh") == "tanh")


@converts("HardSigmoid")
def hard_sigmoid(call: Call) -> Value:
    return call.operand().op("hard_sigmoid", alpha=call.attr("alpha"), beta=call.attr("beta"))


@converts("HardSwish")
def hard_swish(call: Call) -> Value:
    return in_f32(call.operand(), lambda x: x * x.op("hard_sigmoid", alpha=1 / 6, beta=0.5))


def _softmax_axes(call: Call) -> Shape:
    """Before opset 13 the axis named and all later ones count as one."""
    rank = call.operand().rank
    axis = call.axis(rank)
    return tuple(range(axis, rank)) if call.opset < 13 else (axis,)


@converts("Softmax")
def softmax(call: Call) -> Value:
    return call.operand().op("softmax", axes=_softmax_axes(call))


@converts("LogSoftmax")
def log_softmax(call: Call) -> Value:
    return call.operand().op("log_softmax", axes=_softmax_axes(call))


@converts("Hardmax")
def hardmax(call: Call) -> Value:
    x, axes = call.operand(), _softmax_axes(call)
    axis = axes[0]
    rows = x.reshape((*x.shape[:axis], -1, *x.shape[axes[-1] + 1 :]))
    everywhere = align(positions(x, rows.shape[axis]), axis, rows.rank)
    return arg_extremum(rows, "max", axis).op("equal", everywhere).cast(x.dtype).reshape(x.shape)


@converts("Dropout")
def dropout(call: Call) -> list[Value]:
    x, training = call.operand(), call.static("training_mode")
    if training is not None and training.any():
        ratio = call.static("ratio")
        if ratio is None or ratio.any():
            raise AscforgeError("random dropout is not supported; export the model in inference mode")
    kept = call.builder.const(True).broadcast(x.shape)
    return [x, kept.cast(x.dtype) if call.opset < 10 else kept]
