"""Reductions, running totals, and the positions of extremes."""

import math
from collections.abc import Callable

from ascforge.compiler.frontend.onnx.arrange import align, flip, pad_axis, positions
from ascforge.compiler.frontend.onnx.call import Call, converts, resolve_axes
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value


def product(x: Value, axes: Shape) -> Value:
    """Multiplies the two halves of each axis until one element is left."""
    for axis in axes:
        while (extent := x.shape[axis]) != 1:
            half = max((extent + 1) // 2, 1)
            x = pad_axis(x, axis, 0, 2 * half - extent, 1)
            x = x.slice(axis, 0, half) * x.slice(axis, half, half)
    return x


def _log_sum_exp(x: Value, axes: Shape) -> Value:
    peak = x.reduce("max", axes)
    shift = (peak.op("abs") < math.inf).select(peak, 0)
    return (x - shift).op("exp").reduce("sum", axes).op("log") + shift


Reduction = Callable[[Value, Shape], Value]

_PRIMITIVE = {"ReduceMax": "max", "ReduceMean": "mean", "ReduceMin": "min", "ReduceSum": "sum"}
_IN_OWN_KIND: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: x.op("abs").reduce("sum", axes),
    "ReduceProd": product,
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("sum", axes),
}
_IN_FLOATS: dict[str, Reduction] = {
    "ReduceL2": lambda x, axes: (x * x).reduce("sum", axes).op("sqrt"),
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


def _keep_dims(call: Call, result: Value, axes: Shape) -> Value:
    if call.attr("keepdims"):
        return result
    return result.reshape([n for axis, n in enumerate(result.shape) if axis not in axes])


def arg_extremum(x: Value, kind: str, axis: int, *, last: bool = False) -> Value:
    """Where the max or min lies, in the type of `positions`. NaN wins, as in NumPy."""
    extent = x.shape[axis]
    if not extent:
        raise AscforgeError(f"axis {axis} of {x.type} is empty, so it has no {kind}; check the input shapes")
    found = x.op("equal", x.reduce(kind, [axis]))
    if x.dtype.is_float:
        found = found | x.op("isnan")
    candidates = found.select(align(positions(x, extent), axis, x.rank), 0 if last else extent - 1)
    return candidates.reduce("max" if last else "min", [axis])


@converts("ArgMax", "ArgMin")
def arg_reduce(call: Call) -> Value:
    x = call.operand()
    axis, kind = call.axis(x.rank), call.node.op_type.removeprefix("Arg").lower()
    found = arg_extremum(x, kind, axis, last=bool(call.attr("select_last_index")))
    return _keep_dims(call, found.cast(DType.I64), (axis,))


@converts("CumSum", "CumProd")
def cumulative(call: Call) -> Value:
    """Each step folds in the totals from twice as far back, so n elements take log2(n) steps."""
    x = call.operand()
    axis = call.axis(x.rank)
    fold, neutral = ("add", 0) if call.node.op_type == "CumSum" else ("mul", 1)

    def delayed(totals: Value, distance: int) -> Value:
        return pad_axis(totals, axis, distance, 0, neutral).slice(axis, 0, x.shape[axis])

    totals = flip(x.widen(), axis) if call.attr("reverse") else x.widen()
    if call.attr("exclusive"):
        totals = delayed(totals, 1)
    for step in range(max(x.shape[axis] - 1, 0).bit_length()):
        totals = totals.op(fold, delayed(totals, 2**step))
    return (flip(totals, axis) if call.attr("reverse") else totals).cast(x.dtype)
