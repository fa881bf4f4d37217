"""Views, copies, padding, and tensors of one repeated value."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ascforge.compiler.frontend import arrange
from ascforge.compiler.frontend.scatter import paste, scatter, scatter_flat
from ascforge.compiler.frontend.torch.call import AtenCall, converts, pull_back, resolve_axis, resolve_dims
from ascforge.compiler.frontend.torch.symbols import compare
from ascforge.compiler.frontend.torch.tensors import TensorMeta
from ascforge.ir.dtypes import Array, DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import Widths, check_indices
from ascforge.ir.sizes import Size, advice_to_lengthen, format_dims, is_fixed, smaller, upper
from ascforge.ir.value import Operand, Value

_PAD_MODES = {"reflection": "reflect", "replication": "edge"}
_PADS = [f"{mode}_pad{rank}d" for mode in _PAD_MODES for rank in (1, 2, 3)]


@converts(
    *("_reshape_alias", "_to_copy", "_unsafe_view", "alias", "clone", "contiguous", "detach", "expand"),
    *("expand_as", "flatten", "lift_fresh", "lift_fresh_copy", "reshape", "type_as", "unflatten"),
    *("unsqueeze", "to", "view.default", "view_as", "view_copy.default", "broadcast_to"),
    *("prims.clone", "prims.collapse", "prims.collapse_view", "prims.convert_element_type", "prims.reshape"),
    *("prims.copy_strided", "prims.device_put", "prims.split_dim", "prims.squeeze", "prims.view_of"),
)
def same_elements(call: AtenCall, x: Value) -> Value:
    """The result's type says it all."""
    return x


@converts("squeeze")
def squeeze(call: AtenCall, x: Value) -> Value:
    """torch traces as if a free axis were never 1 long, and the rank cannot follow it."""
    for axis in resolve_dims(call.metas[1] if len(call.metas) > 1 else None, x.rank):
        compare(operator.eq, x.shape[axis], 1)
    return x


@converts("copy", "fill", "full", "full_like", "prims.fill", "prims.full", "prims.full_like")
def fill(call: AtenCall, _: object, source: Operand) -> Value:
    return call.promoted(source)


@converts("new_full")
def new_full(call: AtenCall, _: Value, size: Shape, number: Operand) -> Value:
    return call.promoted(number)


@converts("scalar_tensor", "prims.scalar_tensor")
def scalar_tensor(call: AtenCall, number: Operand) -> Value:
    return call.promoted(number)


@converts(
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided", "zero"),
    *("new_zeros", "zeros", "zeros_like", "new_ones", "ones", "ones_like", "_efficientzerotensor"),
    *("prims.empty_permuted", "prims.empty_strided"),
)
def zeros_or_ones(call: AtenCall) -> Value:
    return call.promoted(int("ones" in call.name))


@converts("arange", takes_constants=False)
def arange(call: AtenCall) -> Value:
    """Its overloads take an end, a start too, or also a step."""
    given = [x for x in call.metas[:3] if isinstance(x, int | float | Size)]
    start, _end, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    return _counting(call, start, step)


@converts("prims.iota", takes_constants=False)
def iota(call: AtenCall, count: int, start: int, step: int) -> Value:
    return _counting(call, start, step)


def _counting(call: AtenCall, start: Any, step: Any) -> Value:
    if isinstance(step, int) and not isinstance(start, float):
        return arrange.whole_range(call.builder, start, start + call.shape[0] * step, step, call.dtype)
    return call.builder.iota(call.shape[0], DType.F32).op("mul", step).op("add", start)


@converts("prims.broadcast_in_dim")
def broadcast_in_dim(call: AtenCall, x: Value, shape: Shape, axes: Sequence[int]) -> Value:
    extents = dict(zip(axes, x.shape, strict=True))
    return x.reshape([extents.get(axis, 1) for axis in range(len(shape))])


@converts("permute", "prims.transpose")
def permute(call: AtenCall, x: Value, dims: Sequence[int]) -> Value:
    return x.transpose([dim % x.rank for dim in dims])


@converts("transpose.int")
def transpose(call: AtenCall, x: Value, first: int, second: int) -> Value:
    a, b = (resolve_axis(dim, x.rank) for dim in (first, second))
    return x.transpose([{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@converts("flip", "prims.rev")
def flip(call: AtenCall, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = arrange.flip(x, dim % x.rank)
    return x


@converts("roll")
def roll(call: AtenCall, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    x = x if dims else x.reshape([-1])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis, extent = dim % x.rank, x.shape[dim]
        wrapped = shift % extent
        x = arrange.concat(
            [x.slice(axis, extent - wrapped, wrapped), x.slice(axis, 0, extent - wrapped)], axis
        )
    return x


@converts("repeat")
def repeat(call: AtenCall, x: Value, times: Sequence[int]) -> Value:
    x = x.with_rank(len(times))
    for axis, count in enumerate(times):
        x = arrange.repeat(x, axis, count, each=False)
    return x


@converts("slice.Tensor")
def slice_(call: AtenCall, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    """torch traces `x[-2:]` as if a free axis were at least 2 long."""
    (first, count), traced = arrange.slice_range(x.shape[dim], start, end, step), call.shape[dim]
    if not is_fixed(count) and upper(first + (traced - 1) * step - x.shape[dim]) >= 0:
        raise AscforgeError(
            f"torch traced it for {traced} elements, which {format_dims(count)} may not leave; "
            f"{advice_to_lengthen(traced - count)}, and compile shorter lengths apart"
        )
    return x.slice(dim % x.rank, first, traced, step)


@converts("select.int")
def select(call: AtenCall, x: Value, dim: int, index: int | Value) -> Value:
    if not isinstance(index, Value):
        if is_fixed(index):
            check_indices(np.array([index]), x.shape[dim])
        return arrange.pick(x, dim % x.rank, index + x.shape[dim] if index < 0 else index)
    return x.op("gather", call.promoted(index, DType.I64), axis=dim % x.rank)


@converts("split.Tensor", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(call: AtenCall, x: Value, _: object, dim: int) -> list[Value]:
    ends = itertools.accumulate((meta.shape[dim] for meta in call.results if meta), initial=0)
    return [x.slice(dim % x.rank, start, end - start) for start, end in itertools.pairwise(ends)]


@converts("unbind.int")
def unbind(call: AtenCall, x: Value, dim: int) -> list[Value]:
    return [x.slice(dim % x.rank, index, 1) for index in range(x.shape[dim])]


@converts("cat", "prims.cat")
def cat(call: AtenCall, parts: Sequence[Value], dim: int) -> Value:
    return arrange.concat([call.promoted(x) for x in parts if x.type.size], dim % len(call.shape))


@converts("stack")
def stack(call: AtenCall, parts: Sequence[Value], dim: int) -> Value:
    return arrange.stack([call.promoted(x) for x in parts], dim % len(call.shape))


@converts("slice_scatter")
def slice_scatter(
    call: AtenCall, x: Value, part: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    axis, part = dim % x.rank, call.promoted(part)
    first, count = arrange.slice_range(x.shape[dim], start, end, step)
    if not count:
        return x
    if step == 1:
        return paste(x, part, (0,) * axis + (first,))
    taken = arrange.whole_range(call.builder, first, first + count * step, step, DType.I64)
    return scatter(x, [taken], part, axis=axis)


@converts("select_scatter")
def select_scatter(call: AtenCall, x: Value, part: Value, dim: int, index: int | Value) -> Value:
    axis = dim % x.rank
    row = call.promoted(part).reshape(arrange.replaced(x.shape, axis, 1))
    if isinstance(index, Value):
        return scatter(x, [call.promoted(index, DType.I64).reshape([1])], row, axis=axis)
    return paste(x, row, (0,) * axis + (index % x.shape[axis],))


@converts("select_backward")
def select_backward(call: AtenCall, gradient: Value, _: Shape, dim: int, index: int | Value) -> Value | None:
    if not isinstance(index, Value):
        return None
    return select_scatter(call, gradient.full(0, call.shape), gradient, dim, index)


@converts("unfold", "unfold_copy")
def unfold(call: AtenCall, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return x
    return x.op("window", axes=(dim % x.rank,), sizes=(size,), strides=(step,), dilations=(1,))


@converts("diagonal", "diagonal_copy")
def diagonal(call: AtenCall, x: Value, offset: int, first: int, second: int) -> Value:
    pair = [first % x.rank, second % x.rank]
    others, columns = [axis for axis in range(x.rank) if axis not in pair], x.shape[second]
    flat = x.transpose(others + pair).reshape((*call.shape[:-1], -1))
    return flat.slice(len(others), offset if offset > 0 else -offset * columns, call.shape[-1], columns + 1)


def _addresses(shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    arrange.check_table(math.prod(shape))
    steps = [np.arange(extent) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(np.ix_(*steps), np.array(offset)).ravel()


def _strided_positions(meta: TensorMeta, size: Shape, strides: Shape, offset: int | None) -> Array:
    """Where, in the flattened tensor, the elements lie that a view of its memory has."""
    own = _addresses(meta.shape, meta.strides, meta.offset)
    wanted = _addresses(size, strides, meta.offset if offset is None else offset)
    order = np.argsort(own, kind="stable")
    found: Array = order[np.searchsorted(own, wanted, sorter=order).clip(max=own.size - 1)]
    if not np.array_equal(own[found], wanted):
        raise AscforgeError("as_strided reaches memory outside its operand; apply it to the whole tensor")
    return found


@converts("as_strided", "as_strided_copy", "prims.as_strided")
def as_strided(call: AtenCall, x: Value, size: Shape, strides: Shape, offset: int | None) -> Value:
    meta: TensorMeta = call.metas[0]
    own, wanted = (
        [(extent, stride) for extent, stride in zip(*layout, strict=True) if upper(extent) > 1]
        for layout in ((meta.shape, meta.strides), (size, strides))
    )
    if offset in (None, meta.offset) and Counter(own) == Counter(set(wanted)):  # only the axes' order changes
        return x.reshape([extent for extent, _ in own]).transpose([own.index(axis) for axis in wanted])
    return arrange.take(x.reshape([-1]), 0, _strided_positions(meta, size, strides, offset))


@converts("as_strided_scatter", "prims.as_strided_scatter")
def as_strided_scatter(
    call: AtenCall, x: Value, part: Value, size: Shape, strides: Shape, offset: int | None
) -> Value:
    targets = call.builder.const(_strided_positions(call.metas[0], size, strides, offset))
    return scatter_flat(x, x.rank, targets, call.promoted(part))


def _cropped(x: Value, pad: Sequence[int]) -> tuple[Value, Widths]:
    """torch lists the widths from the last axis backwards, and a negative one crops."""
    widths = [(0, 0)] * (x.rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return arrange.cropped(x, tuple(widths))


@converts("constant_pad_nd")
def constant_pad(call: AtenCall, x: Value, pad: Sequence[int], number: Operand) -> Value:
    (inside, widths), fill = _cropped(x, pad), call.promoted(number)
    return arrange.pad_with(inside, widths, fill) if inside.type.size else fill


@converts(*_PADS)
def pad_from_inside(call: AtenCall, x: Value, pad: Sequence[int]) -> Value:
    """It crops last, since what is cropped at one end may be mirrored at the other."""
    mode = _PAD_MODES[call.name.partition("_")[0]]
    for axis, (low, high) in enumerate(_cropped(x, pad)[1]):
        if low or high:
            x = arrange.pad_from_inside(x, axis, low, high, mode)
    return _cropped(x, [smaller(width, 0) for width in pad])[0]


@converts(*(f"{name}_backward" for name in _PADS))
def pad_backward(call: AtenCall, gradient: Value, x: Value, pad: Sequence[int]) -> list[Value]:
    return pull_back(lambda x: pad_from_inside(call, x, pad), gradient, x.type)
