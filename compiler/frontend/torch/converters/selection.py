"""Ops whose result has a length that depends on the data. Indexing by a mask is with the other indexing."""

from ascforge.compiler.frontend import selection
from ascforge.compiler.frontend.arrange import stack
from ascforge.compiler.frontend.data_lengths import DataDependentError
from ascforge.compiler.frontend.torch.call import AtenCall, converts, resolve_axis
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value


@converts("nonzero", selects=True)
def nonzero(call: AtenCall, x: Value) -> Value:
    """A scalar has no coordinates, yet is found or not."""
    coordinates = selection.nonzero(x.with_rank(max(x.rank, 1)), call.lengths)
    return stack(coordinates, 1).slice(1, 0, x.rank).cast(DType.I64)


def _unique(call: AtenCall, x: Value, dim: int | None) -> list[Value]:
    """The inverse and the counts are dead code unless the caller has asked for them."""
    find = selection.unique_consecutive if "consecutive" in call.name else selection.unique
    if dim is None or not x.rank:
        values, _, inverse, counts = find(x.reshape([-1]), 0, call.lengths)
        inverse = inverse.reshape(x.shape)
    else:
        values, _, inverse, counts = find(x, resolve_axis(dim, x.rank), call.lengths)
    return [values, inverse.cast(DType.I64), counts.cast(DType.I64)]


@converts("_unique", "_unique2", selects=True)
def unique_elements(call: AtenCall, x: Value) -> list[Value]:
    """They are sorted whether asked for or not, as on torch's own devices."""
    return _unique(call, x, None)


@converts("unique_dim", "unique_dim_consecutive", selects=True)
def unique_slices(call: AtenCall, x: Value, dim: int) -> list[Value]:
    return _unique(call, x, dim)


@converts("unique_consecutive", selects=True)
def unique_consecutive(call: AtenCall, x: Value, inverse: bool, counts: bool, dim: int | None) -> list[Value]:
    if dim == -1:
        raise AscforgeError(f"torch traces wrong shapes for dim=-1; pass dim={max(x.rank - 1, 0)}")
    return _unique(call, x, dim)


def _repeated_positions(call: AtenCall, times: Value, total: int | None) -> Value:
    if total is None and times.constant is not None:
        total = int(times.constant.sum())
    if total is not None:
        return selection.repeated_positions(times, total)
    if call.bound is None:
        raise DataDependentError(
            "nothing limits the length of its result; pass output_size, or state a bound for it, "
            "as with torch._check(y.shape[0] <= 100)",
            [times],
        )
    return selection.repeated_positions_up_to(times, call.bound, call.lengths)


@converts("repeat_interleave.Tensor", takes_constants=False, selects=True)
def repeat_positions(call: AtenCall, times: Value, total: int | None) -> Value:
    return _repeated_positions(call, times, total).cast(times.dtype)


@converts("repeat_interleave.self_Tensor", selects=True)
def repeat_interleave(call: AtenCall, x: Value, times: Value, dim: int | None, total: int | None) -> Value:
    x, axis = (x.reshape([-1]), 0) if dim is None else (x, resolve_axis(dim, x.rank))
    return x.op("gather", _repeated_positions(call, times.broadcast([x.shape[axis]]), total), axis=axis)
