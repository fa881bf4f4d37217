"""Top-k, sorting, and the order of whole rows."""

from ascforge.compiler.frontend.arrange import align, counting_dtype, positions
from ascforge.ir.dtypes import NUMBERS, DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.sizes import upper
from ascforge.ir.value import Value


def top_k(x: Value, axis: int, k: int, *, largest: bool) -> list[Value]:
    """The k best along an axis, in order, and their positions. Of equal elements the earlier comes first."""
    common_dtype([x.type], NUMBERS)
    if not 0 <= k <= x.shape[axis]:
        raise AscforgeError(f"k is {k} but axis {axis} of {x.type} has {x.shape[axis]}; ask for at most that")
    rows, last = x.move_axis(axis, x.rank - 1), x.rank - 1
    found = rows.op("argsort", axes=(last,), k=k, descending=largest)
    values = rows.op("gather_elements", found, axis=last)
    return [result.move_axis(last, axis) for result in (values, found.cast(DType.I64))]


def argsort(x: Value) -> Value:
    """The stable, rising order along the last axis, in i32."""
    keys = x.cast(DType.U8) if x.dtype is DType.BOOL else x
    return keys.op("argsort", axes=(x.rank - 1,), k=x.shape[-1], descending=False)


def run_starts(x: Value, axis: int) -> Value:
    """Whether each element is the first along an axis, or differs from the one before it."""
    before = pad_axis(x, axis, 1, 0).slice(axis, 0, x.shape[axis])
    return x.op("not_equal", before) | align(positions(x, x.shape[axis]) < 1, axis, x.rank)


def row_order(rows: Value) -> Value:
    """The stable, lexicographic order of a matrix's rows.

    Each round sorts all the columns at once, and replaces their elements by ranks. Neighbouring ranks are
    then the digits of one key, so the rounds grow with the logarithm of the width.
    """
    count, keys = rows.shape[0], rows.transpose((1, 0))
    radix = max(upper(count), 2)
    dtype = counting_dtype(radix**2)
    most_digits = max(n for n in range(2, 25) if counting_dtype(radix**n) is dtype and radix**n < 2**63)
    while (width := int(keys.shape[0])) > 1:
        order = argsort(keys)
        rising = run_starts(keys.op("gather_elements", order, axis=1), 1).cast(DType.I32)
        places = argsort(order.cast(counting_dtype(count)))
        ranks = (rising.op("cumsum", axes=(1,)) - 1).op("gather_elements", places, axis=1).cast(dtype)
        digits = min(width, most_digits)
        groups = pad_axis(ranks, 0, 0, -width % digits).reshape((-(-width // digits), digits, count))
        weights = rows.builder.const([[radix**n] for n in reversed(range(digits))], dtype)
        keys = (groups * weights).reduce("sum", [1], keepdims=False)
    return argsort(keys.reshape([count]))
