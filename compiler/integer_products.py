"""Exact products of bytes that have zero points, built on the cube's product of two i8 operands.

A *code* is a byte that stands for `(code - zero) * scale`. All sums are in i32.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ascforge.ir import ops
from ascforge.ir.dtypes import Array, DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import Widths
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.sizes import upper
from ascforge.ir.value import Value

BYTES = (DType.U8, DType.I8)
MOST_TERMS = (2**31 - 1) // 255**2
"""i32 holds the sum of this many products of two differences of bytes."""
_UNSIGNED_MIDDLE = 128


@dataclass(frozen=True)
class Codes:
    """i8 codes and their i32 zero point, which has their rank and broadcasts over them."""

    values: Value
    zero: Value

    @staticmethod
    def of(values: Value, zero: Value | None = None) -> "Codes":
        """u8 codes and their zero point are both lowered by 128, which leaves their difference as it is."""
        dtype = common_dtype([values.type], BYTES)
        zero = zero.cast(DType.I32) if zero else values.builder.const(0, DType.I32)
        zero = (zero.reshape(()) if zero.type.size == 1 else zero).with_rank(values.rank)
        if dtype is DType.I8:
            return Codes(values, zero)
        return Codes((values.cast(DType.I32) - _UNSIGNED_MIDDLE).cast(DType.I8), zero - _UNSIGNED_MIDDLE)

    @staticmethod
    def behind(x: Value) -> "Codes | None":
        """The bytes that wider integers were cast from, and anything that was then taken from them."""
        if x.is_constant:
            return (dtype := byte_type(np.asarray(x.node.data))) and Codes.of(x.cast(dtype))
        if not x.operands:
            return None
        source, *others = x.operands
        if x.node.op == "cast":
            return Codes.of(source) if source.dtype in BYTES else None
        is_view = ops.is_view(x.node)
        found = Codes.behind(source) if is_view or (x.node.op == "sub" and source.shape == x.shape) else None
        if found and is_view and found.zero.type.size == 1:
            return Codes(x.builder.replay(x.node, [found.values]), found.zero.reshape((1,) * x.rank))
        if found and others and x.dtype is DType.I32:
            return Codes(found.values, found.zero + others[0])
        return None

    def is_uniform(self, *axes: int) -> bool:
        """Whether the zero point is the same all along these axes."""
        return all(self.zero.shape[axis] == 1 for axis in axes)

    @property
    def is_centred(self) -> bool:
        return self.zero.constant is not None and not self.zero.constant.any()

    def transposed(self) -> "Codes":
        """With the last two axes swapped."""
        return Codes(*(x.move_axis(x.rank - 1, x.rank - 2) for x in (self.values, self.zero)))

    def with_axis(self, axis: int) -> "Codes":
        """With a new axis of length 1."""
        return Codes(*(x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in (self.values, self.zero)))

    def check_summed(self, *axes: int) -> None:
        if not self.is_uniform(*axes):
            raise AscforgeError(
                f"a zero point of shape {list(self.zero.shape)} varies along an axis of "
                f"{list(self.values.shape)} that is summed; dequantise the operands first"
            )


def byte_type(whole: Array) -> DType | None:
    """The one that holds these integers, i8 if both do."""
    low, high = whole.min(), whole.max()
    return next((x for x in (DType.I8, DType.U8) if x.extremes[0] <= low and high <= x.extremes[1]), None)


def integer_matmul(a: Codes, b: Codes, bias: Value | None = None) -> Value:
    """(a - za) @ (b - zb) + bias, as a @ b + (bias - za * sum(b - zb)) - zb * sum(a).

    Where the weights and `za` are constant, the bracket folds, and the cube starts its sums from it.
    A vector is a matrix for the product, as in NumPy.
    """
    kept = (a.values.rank > 1, b.values.rank > 1)
    a, b = a if kept[0] else a.with_axis(0), b if kept[1] else b.with_axis(1)
    total = a.values.op("matmul", b.values, dtype=DType.I32)
    a.check_summed(-1)
    b.check_summed(-2)
    if not a.is_centred:
        offsets = (0 - a.zero) * (_sum(b.values, -2) - b.zero * b.values.shape[-2])
        bias = bias + offsets if bias else offsets
    total = total + bias if bias else total
    if not b.is_centred:
        total = total - b.zero * _sum(a.values, -1)
    *batch, rows, columns = total.shape
    return total.reshape(batch + [rows] * kept[0] + [columns] * kept[1])


def matmul_of_widened(a: Value, b: Value, dtype: DType) -> Value | None:
    """A product of integers that were bytes, worked out on those. i32 wraps alike either way."""
    exact = dtype is DType.I32 or (dtype is DType.I64 and upper(a.shape[-1]) <= MOST_TERMS)
    if not exact or a.dtype is not dtype or not (left := Codes.behind(a)) or not (right := Codes.behind(b)):
        return None
    return integer_matmul(left, right).cast(dtype) if left.is_uniform(-1) and right.is_uniform(-2) else None


def integer_conv(x: Codes, w: Codes, bias: Value | None, *, pads: Widths, groups: int, **steps: Any) -> Value:
    """As `integer_matmul`. The image is padded with its zero point, so every window needs the same bias.

    The sums of the windows, for weights with a zero point, are a convolution with ones.
    """
    image, weights = _padded(x, pads), w.values
    attrs = {**steps, "pads": ((0, 0),) * len(pads), "groups": groups, "dtype": DType.I32}
    total = image.op("conv", weights, **attrs)
    w.check_summed(*range(1, weights.rank))
    by_channel = (-1, *(1 for _ in pads))
    if bias and bias.shape != total.shape[1:2]:
        raise AscforgeError(f"bias {bias.type} does not suit the result {total.type}; give one per channel")
    if not x.is_centred:
        sums = _sum(weights, *range(1, weights.rank)) - w.zero * math.prod(weights.shape[1:])
        offsets = ((0 - x.zero) * sums).reshape([-1])
        bias = bias + offsets if bias else offsets
    total = total + bias.reshape(by_channel) if bias else total
    if w.is_centred:
        return total
    sums = image.op("conv", weights.full(1, (groups, *weights.shape[1:])), **attrs)
    if groups > 1:
        batch, outputs, *positions = total.shape
        sums = sums.reshape((batch, groups, 1, *positions))
        sums = sums.broadcast((batch, groups, outputs // groups, *positions)).reshape(total.shape)
    return total - w.zero.reshape(by_channel) * sums


def _padded(x: Codes, pads: Widths) -> Value:
    if x.zero.type.size > 1:
        raise AscforgeError(f"the image has {x.zero.type.size} zero points; give it one")
    widths, zero = ((0, 0), (0, 0), *pads), x.zero.reshape(()).cast(DType.I8)
    if zero.constant is not None:
        return x.values.pad(widths, int(zero.constant))
    if not any(map(any, pads)):
        return x.values
    inside = zero.builder.const(True, DType.BOOL).broadcast(x.values.shape[2:]).pad(pads)
    return inside.select(x.values.pad(widths), zero)


def _sum(codes: Value, *axes: int) -> Value:
    return codes.cast(DType.I32).reduce("sum", [axis % codes.rank for axis in axes])
