"""Activations, the softmax family and dropout."""

import functools
import inspect
import math
from collections.abc import Callable

from ascforge.compiler.frontend.arrange import align, positions
from ascforge.compiler.frontend.compositions import arg_extremum
from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.onnx.converters.elementwise import in_f32
from ascforge.ir.dtypes import Shape, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value

_BY_NAME: dict[str, Callable[..., Value]] = {
    "Affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "Clip": lambda x, low=-math.inf, high=math.inf: x.op("clip", low, high),
    "Elu": lambda x, alpha=1.0: x.op("elu", alpha=alpha, width=1),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: x.op("hard_sigmoid", alpha=alpha, beta=beta),
    "HardSwish": lambda x: x * x.op("hard_sigmoid", alpha=1 / 6, beta=0.5),
    "LeakyRelu": lambda x, alpha=0.01: x.op("prelu", alpha),
    "Relu": lambda x: x.op("relu"),
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: (x * beta).op("tanh") * alpha,
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: x.op("elu", alpha=alpha, width=1) * gamma,
    "Sigmoid": lambda x: x.op("sigmoid"),
    "Softplus": lambda x: x.op("softplus"),
    "Softsign": lambda x: x / (x.op("abs") + 1),
    "Tanh": lambda x: x.op("tanh"),
    "ThresholdedRelu": lambda x, alpha=1.0: (x > alpha).select(x, 0),
}
"""The activations that another op can name in an attribute, with their settings and ONNX's defaults."""


def named_activation(name: str, setting: Callable[[str, float], float]) -> functools.partial[Value]:
    """`setting` gives each of its settings in turn, from that one's name and default."""
    function = next((found for known, found in _BY_NAME.items() if known.lower() == name.lower()), None)
    if function is None:
        raise AscforgeError(f"activation {name!r} is not supported; use one of {', '.join(_BY_NAME)}")
    _, *parameters = inspect.signature(function).parameters.values()
    return functools.partial(function, **{p.name: setting(p.name, p.default) for p in parameters})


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


@converts("Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Selu", "Softsign", "ThresholdedRelu")
def by_name(call: Call) -> Value:
    return in_f32(call.operand(), named_activation(call.node.op_type, call.attr))


@converts("Celu")
def celu(call: Call) -> Value:
    return call.operand().op("elu", alpha=call.attr("alpha"), width=call.attr("alpha"))


@converts("Gelu")
def gelu(call: Call) -> Value:
    return call.operand().op("gelu", approximate=call.choice("approximate", "none", "tanh") == "tanh")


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
