"""Linear quantisation to and from 8-bit integers."""

import functools

from ascforge.compiler.frontend.arrange import align, repeat
from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.onnx.converters.linear import matmul
from ascforge.compiler.frontend.onnx.tensors import graph_dtype
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.value import Value

_BYTES = (DType.U8, DType.I8)
_EXACT_TERMS = 256
"""This many products of two differences of bytes add up to less than 2**24, so f32 holds the sum exactly."""


def _spread(call: Call, parameter: Value, x: Value) -> Value:
    """A scale or zero point for the whole tensor, for each position of an axis, or for blocks along it."""
    if parameter.type.size == 1:
        return parameter.reshape(())
    axis, block = call.axis(x.rank), call.attr("block_size")
    if block and parameter.rank == x.rank:
        return repeat(parameter, axis, block, each=True).slice(axis, 0, x.shape[axis])
    if parameter.shape != (x.shape[axis],):
        raise AscforgeError(
            f"{parameter.type} does not suit axis {axis} of {x.type}; give one value per position"
        )
    return align(parameter, axis, x.rank)


def _dtype_attribute(call: Call, name: str, default: DType) -> DType:
    return graph_dtype(call.attr(name)) if call.attr(name) else default


@converts("QuantizeLinear")
def quantize(call: Call) -> Value:
    x, scale, zero = call.operand(0), call.operand(1), call.optional(2)
    dtype = _dtype_attribute(call, "output_dtype", zero.dtype if zero else DType.U8)
    if dtype not in _BYTES:
        raise AscforgeError(f"quantising to {dtype} is not supported; use u8 or i8")
    precision = _dtype_attribute(call, "precision", scale.dtype if scale.dtype.is_float else DType.F32)
    steps = (x.cast(precision) / _spread(call, scale, x).cast(precision)).widen().op("round")
    if zero:
        steps = steps + _spread(call, zero, x).cast(DType.F32)
    return steps.cast(dtype)


@converts("DequantizeLinear")
def dequantize(call: Call) -> Value:
    x, scale = call.as_f32(0), call.operand(1)
    if call.has(2):
        x = x - _spread(call, call.as_f32(2), x)
    return (x * _spread(call, scale.widen(), x)).cast(_dtype_attribute(call, "output_dtype", scale.dtype))


@converts("MatMulInteger")
def matmul_integer(call: Call) -> Value:
    for index in (0, 1):
        common_dtype([call.operand(index).type], _BYTES)
    a, b = call.as_f32(0), call.as_f32(1)
    if call.has(2):
        zero = call.as_f32(2)
        a = a - (align(zero, 0, min(a.rank, 2)) if zero.rank == 1 else zero)
    if call.has(3):
        b = b - call.as_f32(3)
    whole = matmul(a, b).cast(DType.I32)
    depth = a.shape[-1]
    if depth <= _EXACT_TERMS:
        return whole
    parts = []
    for start in range(0, depth, _EXACT_TERMS):
        count = min(_EXACT_TERMS, depth - start)
        part = matmul(a.slice(a.rank - 1, start, count), b.slice(max(b.rank - 2, 0), start, count))
        parts.append(part.cast(DType.I32))
    return functools.reduce(Value.__add__, parts)
