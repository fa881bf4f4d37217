"""Arithmetic, comparisons and logic."""

import functools
import math
from collections.abc import Callable

from ascforge.compiler.frontend.angles import acos, asin, atan
from ascforge.compiler.frontend.arrange import align
from ascforge.compiler.frontend.compositions import integer_power
from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.ir.dtypes import FLOATS, DType
from ascforge.ir.ops.neural import log_sum_exp_shifted
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.value import Value

_SAME_NAME = (
    *("Abs", "Acosh", "Asinh", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Expm1", "Floor", "IsNaN"),
    *("Log1p", "Neg", "Reciprocal", "Round", "Sign", "Sin", "Sinh", "Sqrt", "Tan"),
)
_UNARY = {name: name.lower() for name in _SAME_NAME} | {"BitwiseNot": "invert", "Not": "invert"}
_BINARY = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Div": "div",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "mul",
    "Or": "logical_or",
    "Sub": "sub",
    "Xor": "not_equal",
}


def in_f32(x: Value, function: Callable[[Value], Value]) -> Value:
    """Applies a function of several steps to floats, rounding a 16-bit result only once."""
    common_dtype([x.type], FLOATS)
    return function(x.widen()).cast(x.dtype)


@converts(*_UNARY)
def unary(call: Call) -> Value:
    return call.operand().op(_UNARY[call.node.op_type])


@converts("Acos", "Asin", "Atan")
def inverse_angle(call: Call) -> Value:
    return in_f32(call.operand(), {"Acos": acos, "Asin": asin, "Atan": atan}[call.node.op_type])


@converts("Log")
def log(call: Call) -> Value:
    """The tail of a spelled-out log-softmax gets the accuracy that LogSoftmax itself has."""
    x = call.operand()
    if x.node.op == "reduce_sum" and x.operands[0].node.op == "exp":
        shifted, axes = x.operands[0].operands[0], x.node.attrs["axes"]
        if shifted.node.op == "sub":
            data, peak = shifted.node.inputs
            if peak.op == "reduce_max" and peak.inputs == (data,) and peak.attrs["axes"] == axes:
                return in_f32(shifted, lambda wide: log_sum_exp_shifted(wide, axes))
    return x.op("log")


def _aligned(call: Call, x: Value, y: Value) -> Value:
    """Before opset 7 a node could name the axis at which its second operand starts."""
    if call.attr("broadcast") and call.attr("axis") is not None:
        return align(y, call.axis(x.rank), x.rank)
    return y


@converts(*_BINARY)
def binary(call: Call) -> Value:
    x, y = call.operands()
    return x.op(_BINARY[call.node.op_type], _aligned(call, x, y))


@converts("BitShift")
def shift(call: Call) -> Value:
    x, amount = call.operands()
    return x.op(f"bitwise_{call.choice('direction', 'LEFT', 'RIGHT').lower()}_shift", amount)


@converts("Max", "Min")
def extremum(call: Call) -> Value:
    name = "maximum" if call.node.op_type == "Max" else "minimum"
    return functools.reduce(lambda x, y: x.op(name, y), call.operands())


@converts("Sum", "Mean")
def total(call: Call) -> Value:
    terms = call.operands()
    dtype = common_dtype([term.type for term in terms], FLOATS)
    result = functools.reduce(Value.__add__, map(Value.widen, terms))
    return (result / len(terms) if call.node.op_type == "Mean" else result).cast(dtype)


@converts("Pow")
def power(call: Call) -> Value:
    x, exponent = call.operand(), call.tensor(1)
    y = _aligned(call, x, exponent if isinstance(exponent, Value) else call.as_f32(1))
    if x.dtype.is_float:
        return (
            x.op("pow", y)
            if y.dtype is x.dtype
            else in_f32(x, lambda wide: wide.op("pow", y.cast(DType.F32)))
        )
    if not y.dtype.is_float:
        return integer_power(x, y)
    whole, exact = y.op("equal", y.op("floor")), integer_power(x, y.cast(DType.I32))
    if whole.constant is not None and whole.constant.all():
        return exact
    return whole.select(exact, x.cast(DType.F32).op("pow", y.widen()).cast(x.dtype))


@converts("Mod")
def mod(call: Call) -> Value:
    x, y = call.operands()
    return x.op("fmod" if call.choice("fmod", 0, 1) else "remainder", y)


@converts("Where")
def where(call: Call) -> Value:
    condition, if_true, if_false = call.operands()
    return condition.select(if_true, if_false)


@converts("Clip")
def clip(call: Call) -> Value:
    x = call.operand()
    if call.opset < 11:
        return x.op("clip", call.attr("min"), call.attr("max"))
    ends = enumerate(x.dtype.extremes, 1)
    return x.op("clip", *(call.operand(index).reshape(()) if call.has(index) else end for index, end in ends))


@converts("IsInf")
def is_inf(call: Call) -> Value:
    x = call.operand()
    common_dtype([x.type], FLOATS)
    positive, negative = call.attr("detect_positive"), call.attr("detect_negative")
    if positive and negative:
        return x.op("abs").op("equal", math.inf)
    if positive or negative:
        return x.op("equal", math.inf if positive else -math.inf)
    return call.builder.const(False).broadcast(x.shape)
