"""Reductions, running totals, and the positions of extremes."""

import math
from collections.abc import Callable

from ascforge.compiler.frontend.arrange import flip
from ascforge.compiler.frontend.compositions import arg_extremum
from ascforge.compiler.frontend.onnx.call import Call, converts, resolve_axes
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.value import Value


def _log_sum_exp(x: Value, axes: Shape) -> Value:
    peak = x.reduce("max", axes)
    shift = (peak.op("abs") < math.inf).select(peak, 0)
    return (x - shift).op("exp").reduce("sum", axes).op("log") + shift


Reduction = Callable[[Value, Shape], Value]

_PRIMITIVE = {
    "ReduceMax": "max",
    "ReduceMean": "mean",
    "ReduceMin": "min",
    "ReduceProd": "prod",
    "ReduceSum": "sum",
}
_IN_OWN_KIND: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: x.op("abs").reduce("sum", axes),
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("sum", axes),
}
_IN_FLOATS: dict[str, Reduction] = {
    "ReduceL2": lambda x, axes: x.op("reduce_norm", axes=tuple(sorted(axes)), order=2),
    "ReduceLogSum": lambda x, axes: x.reduce("sum", axes).op("log"),
    "ReduceLogSumExp": _log_sum_exp,
}


@converts(*_PRIMITIVE, *_IN_OWN_KIND, *_IN_FLOATS)
def reduce(call: Call) -> Value:
    x, name = call.operand(), call.node.op_type
    axes = resolve_axes(list(dict.fromkeys(call.ints("axes", ()))), x.rank)
    if not axes and not call.attr("noop_with_empty_axes"):
        axes = tuple(range(x.rank))
    if name in _PRIMITIVE:
        result = x.reduce(_PRIMITIVE[name], axes)
    else:
        result = (_IN_OWN_KIND | _IN_FLOATS)[name](x.widen(), axes).cast(x.dtype)
    return _keep_dims(call, result, axes)


def mean(call: Call) -> Value:
    x = call.operand()
    axes = resolve_axes(call.ints("axes") or range(x.rank), x.rank)
    return _keep_dims(call, x.reduce("mean", axes), axes)


def _keep_dims(call: Call, result: Value, axes: Shape) -> Value:
    if call.attr("keepdims"):
        return result
    return result.reshape([n for axis, n in enumerate(result.shape) if axis not in axes])


@converts("ArgMax", "ArgMin")
def arg_reduce(call: Call) -> Value:
    x = call.operand()
    axis, kind = call.axis(x.rank), call.node.op_type.removeprefix("Arg").lower()
    found = arg_extremum(x, kind, axis, last=bool(call.attr("select_last_index")))
    return _keep_dims(call, found.cast(DType.I64), (axis,))


@converts("CumSum", "CumProd")
def cumulative(call: Call) -> Value:
    x = call.operand()
    axis, op = call.axis(x.rank), call.node.op_type.lower()
    terms = flip(x, axis) if call.attr("reverse") else x
    if call.attr("exclusive"):
        terms = pad_axis(terms, axis, 1, 0, 0 if op == "cumsum" else 1).slice(axis, 0, x.shape[axis])
    totals = terms.op(op, axes=(axis,))
    return flip(totals, axis) if call.attr("reverse") else totals
