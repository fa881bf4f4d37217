"""Turns a matmul into primitives."""

from ascforge.compiler.integer_products import BYTES
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.expr import round_up
from ascforge.ir.ops.cube import COLUMN_MULTIPLE
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.sizes import is_fixed
from ascforge.ir.value import Value

_LARGE = 2**16
"""Fewer elements are padded in about the time of a launch."""


def multiplies_on_cube(a: TensorType, b: TensorType, dtype: DType) -> bool:
    """With one term to a sum or one column, the cube would only multiply padding."""
    bytes_in_i32 = a.dtype in BYTES and dtype.is_integer and dtype.size <= DType.I32.size
    return (bytes_in_i32 or (a.dtype.is_float and dtype.is_float)) and 1 not in b.shape[-2:]


def lower_matmul(a: Value, b: Value, bias: Value | None, *, dtype: DType | None = None) -> Value:
    dtype = dtype or a.dtype
    if multiplies_on_cube(a.type, b.type, dtype):
        return cube_matmul(a, b, bias, dtype)
    assert bias is None
    rank = max(a.rank, b.rank)
    if dtype.is_integer:
        a, b = a.cast(dtype), b.cast(dtype)
    rows = _for_summing(a.with_rank(rank))
    columns = _for_summing(b.with_rank(rank))
    if b.shape[-1] == 1:
        return (rows * columns.move_axis(rank - 1, rank - 2)).reduce("sum", [rank - 1]).cast(dtype)
    terms = rows.reshape((*rows.shape, 1)) * columns.reshape((*columns.shape[:-2], 1, *b.shape[-2:]))
    return terms.reduce("sum", [rank - 1], keepdims=False).cast(dtype)


def _for_summing(x: Value) -> Value:
    """Bytes wrap to the same result from i32, for which the chips have arithmetic."""
    return x.cast(DType.I32) if x.dtype.size == 1 else x.widen()


def cube_matmul(a: Value, b: Value, bias: Value | None, dtype: DType) -> Value:
    """Pads the columns with zeros, and slices them off the result again."""
    if bias is None and _better_transposed(a, b):
        rows = a.reshape((-1, a.shape[-1])) if b.rank == 2 else a
        product = _flipped(cube_matmul(_flipped(b), _flipped(rows), None, dtype))
        return product.reshape((*a.shape[:-1], b.shape[-1])) if b.rank == 2 else product
    biases = [pad_to_multiple(bias, 0, COLUMN_MULTIPLE)] if bias else []
    if a.dtype is DType.I8:
        rows = pad_to_multiple(_flipped(b), b.rank - 2, COLUMN_MULTIPLE)
        product = a.op("cube_matmul_i8", rows, *biases)
    else:
        product = a.op("cube_matmul", pad_to_multiple(b, b.rank - 1, COLUMN_MULTIPLE), *biases, dtype=dtype)
    return product.slice(product.rank - 1, 0, b.shape[-1]).cast(dtype)


def _better_transposed(a: Value, b: Value) -> bool:
    """Padding a `b` that is no constant copies all of it. A product may have any number of rows."""
    if b.is_constant or not b.dtype.is_float or not is_fixed((a.shape, b.shape)):
        return False
    terms, columns = b.shape[-2:]
    rows = a.type.size // terms if b.rank == 2 else a.shape[-2]
    lighter = rows % COLUMN_MULTIPLE == 0 or 2 * a.type.size <= b.type.size
    large = b.type.size >= _LARGE and 2 * round_up(rows, COLUMN_MULTIPLE) <= terms
    return columns % COLUMN_MULTIPLE != 0 and lighter and large


def _flipped(x: Value) -> Value:
    return x.move_axis(x.rank - 1, x.rank - 2)


def pad_to_multiple(x: Value, axis: int, multiple: int) -> Value:
    return pad_axis(x, axis, 0, -x.shape[axis] % multiple)
