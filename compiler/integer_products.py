"""Exact products of bytes that have zero points, built on the cube's product of two i8 operands.

A *code* is a byte that stands for `(code - zero) * scale`. All sums are in i32.
"""

from dataclasses import dataclass

from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.value import Value

BYTES = (DType.U8, DType.I8)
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
        if any(self.zero.shape[axis] > 1 for axis in axes):
            raise AscforgeError(
                f"a zero point of shape {list(self.zero.shape)} varies along an axis of "
                f"{list(self.values.shape)} that is summed; dequantise the operands first"
            )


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


def _sum(codes: Value, *axes: int) -> Value:
    return codes.cast(DType.I32).reduce("sum", [axis % codes.rank for axis in axes])
