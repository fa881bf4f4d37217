"""Ops that select by the data. But for TopK, the length of the result depends on it too."""

import numpy as np

from ascforge.compiler.frontend import selection
from ascforge.compiler.frontend.arrange import stack, take
from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.sorting import top_k
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.sizes import smaller
from ascforge.ir.value import Value


@converts("TopK")
def top_k_(call: Call) -> list[Value]:
    x, (k,) = call.operand(), call.ints("k" if call.opset < 10 else "K")
    return top_k(x, call.axis(x.rank), k, largest=bool(call.attr("largest", 1)))


@converts("NonZero")
def nonzero(call: Call) -> Value:
    x = call.operand()
    return stack(selection.nonzero(x.with_rank(max(x.rank, 1)), call.lengths), 0).cast(DType.I64)


def _along_axis(call: Call) -> tuple[Value, int]:
    """Without an axis, the operand is flattened."""
    x = call.operand()
    return (x.reshape([-1]), 0) if call.attr("axis") is None else (x, call.axis(x.rank))


@converts("Compress")
def compress(call: Call) -> Value:
    (x, axis), condition = _along_axis(call), call.operand(1)
    if condition.rank != 1:
        raise AscforgeError(f"the condition is {condition.type}; pass a vector")
    extent = smaller(condition.shape[0], x.shape[axis])
    condition = condition.slice(0, 0, extent)
    if condition.constant is not None:
        return take(x, axis, np.flatnonzero(condition.constant))
    return selection.compress(x.slice(axis, 0, extent), condition, axis, call.lengths)


@converts("Unique")
def unique(call: Call) -> list[Value]:
    x, axis = _along_axis(call)
    found = selection.unique(x, axis, call.lengths)
    values, *numbers = found if call.choice("sorted", 1, 0) else selection.by_first_occurrence(found, axis)
    return [values, *(vector.cast(DType.I64) for vector in numbers)]


@converts("NonMaxSuppression")
def non_max_suppression(call: Call) -> Value:
    overlap, least = (call.as_f32(index).reshape(()) if call.has(index) else None for index in (3, 4))
    return selection.non_max_suppression(
        call.operand(0),
        call.operand(1),
        call.lengths,
        most=int(call.known(2).item()) if call.has(2) else 0,
        overlap=overlap or call.builder.const(np.float32(0)),
        least_score=least,
        centred=bool(call.choice("center_point_box", 0, 1)),
    )
