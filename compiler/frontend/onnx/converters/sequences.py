"""Sequences. Their lengths are known at import, so only their tensors reach the graph."""

import numpy as np

from ascforge.compiler.frontend.arrange import concat, pick, stack
from ascforge.compiler.frontend.onnx.call import Call, TensorList, converts
from ascforge.compiler.frontend.onnx.converters.shapes import split_axis
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.ir.limits import check_node_count
from ascforge.ir.value import Value


@converts("SequenceConstruct", "SequenceEmpty")
def construct(call: Call) -> TensorList:
    return TensorList(tuple(call.operands()))


@converts("SequenceLength")
def length(call: Call) -> Array:
    return np.array(len(call.sequence()), np.int64)


def _position(call: Call, last: int) -> int:
    """A negative position counts from the end, and the default is `last`."""
    count = len(call.sequence())
    (position,) = call.ints("position", [last])
    if not -count <= position <= last:
        raise AscforgeError(f"position {position} is outside a sequence of {count}; check the input shapes")
    return position + count if position < 0 else position


@converts("SequenceAt")
def at(call: Call) -> Value:
    return call.sequence()[_position(call, len(call.sequence()) - 1)]


@converts("SequenceInsert")
def insert(call: Call) -> TensorList:
    values = call.sequence()
    position = _position(call, len(values))
    return TensorList((*values[:position], call.operand(1), *values[position:]))


@converts("SequenceErase")
def erase(call: Call) -> TensorList:
    values = call.sequence()
    position = _position(call, len(values) - 1)
    return TensorList(values[:position] + values[position + 1 :])


@converts("SplitToSequence")
def split(call: Call) -> TensorList:
    x, given = call.operand(), call.static("split")
    axis = call.axis(x.rank)
    if given is not None and given.ndim:
        return TensorList(tuple(split_axis(x, axis, call.ints("split"))))
    extent, (size,) = x.shape[axis], call.ints("split", [1])
    if size < 1:
        raise AscforgeError(f"{x.type} cannot be split into parts of {size}; give a positive size")
    check_node_count(extent // size)
    if given is None and not call.attr("keepdims"):
        return TensorList(tuple(pick(x, axis, index) for index in range(extent)))
    return TensorList(tuple(x.slice(axis, at, min(size, extent - at)) for at in range(0, extent, size)))


@converts("ConcatFromSequence")
def join(call: Call) -> Value:
    values = call.sequence()
    if not values:
        raise AscforgeError("the sequence is empty, so the result has no shape; check the input shapes")
    if call.attr("new_axis"):
        return stack(values, call.axis(values[0].rank + 1))
    return concat(values, call.axis(values[0].rank))
