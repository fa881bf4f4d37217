"""Compositions that the front ends share."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ascforge.compiler.frontend.arrange import (
    align,
    check_table,
    concat,
    counting_dtype,
    index_dtype,
    positions,
    repeat,
    replaced,
)
from ascforge.ir.dtypes import Array, DType, Shape, dense_strides
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import Widths, check_indices
from ascforge.ir.ops.refinements import repeated_product
from ascforge.ir.ops.scatter import within
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.ops.views import window_count
from ascforge.ir.sizes import is_fixed, larger, smaller, upper
from ascforge.ir.value import Value

_LONG_ROW, _FEW_ROWS = 2**16, 24


def arg_extremum(x: Value, kind: str, axis: int, *, last: bool = False, among: Value | None = None) -> Value:
    """Where the max or min lies, in the type of `positions`. NaN wins, as in NumPy.

    With `among`, only the elements where it is true take part.
    """
    extent = x.shape[axis]
    if not extent:
        raise AscforgeError(f"axis {axis} of {x.type} is empty, so it has no {kind}; check the input shapes")
    if among is None and (size := _part_size(x, axis)):
        parts = x.reshape(replaced(x.shape, axis, extent // size, size))
        peaks, starts = (
            parts.reduce(kind, [axis + 1]),
            positions(x, extent // size, counting_dtype(extent)) * size,
        )
        at = arg_extremum(parts, kind, axis + 1, last=last).cast(starts.dtype) + align(
            starts, axis, parts.rank
        )
        return _winner(peaks, kind, axis, at, extent, last, None).reshape(replaced(x.shape, axis, 1))
    return _winner(x, kind, axis, align(positions(x, extent), axis, x.rank), extent, last, among)


def _part_size(x: Value, axis: int) -> int | None:
    """A few long rows are searched in parts, so that every core works and each element is read once."""
    extent = x.shape[axis]
    if not is_fixed(x.shape) or extent < _LONG_ROW or x.type.size > _FEW_ROWS * extent:
        return None
    return next((size for size in range(_LONG_ROW // 16, 512, -1) if extent % size == 0), None)


def _winner(x: Value, kind: str, axis: int, at: Value, extent: int, last: bool, among: Value | None) -> Value:
    rivals = x if among is None else among.select(x, x.dtype.extremes[kind == "min"])
    found = rivals.op("equal", rivals.reduce(kind, [axis]))
    if x.dtype.is_float:
        found = found | rivals.op("isnan")
    if among is not None:
        found = found & among
    candidates = found.select(at, 0 if last else extent - 1)
    return candidates.reduce("max" if last else "min", [axis])


def flat_index(coordinates: Sequence[Value], shape: Shape) -> Value:
    """Row-major positions in `shape`. Negative coordinates count from the end.

    A coordinate out of range gives a position out of range, rather than one in a neighbouring row.
    """
    size = math.prod(shape)
    flat = coordinates[0].builder.const(0, index_dtype(size))
    inside = coordinates[0].builder.const(True)
    for coordinate, extent, stride in zip(coordinates, shape, dense_strides(shape), strict=True):
        common_dtype([coordinate.type], [DType.I32, DType.I64])
        if coordinate.constant is not None:
            check_indices(coordinate.constant, extent)
        at = coordinate.cast(flat.dtype)
        flat = flat + (at < 0).select(at + extent, at) * stride
        if coordinate.constant is None:
            inside = inside & within(coordinate, -extent, extent)
    return flat if inside.constant is not None else inside.select(flat, size)


def integer_power(x: Value, exponent: Value) -> Value:
    """By repeated squaring. A negative power truncates to 0 unless the base is 1 or -1."""
    exponent = exponent.cast(DType.I64) if exponent.dtype.is_unsigned else exponent
    if exponent.constant is not None and exponent.type.size == 1 and 0 < exponent.constant.item() < 64:
        return repeated_product(x, exponent.constant.item()).with_rank(max(x.rank, exponent.rank))
    # Outside 0 to 63 only the bases 0, 1 and -1 give a result that fits, and only parity matters to them.
    parity = exponent.op("fmod", 2).op("abs")
    left = ((exponent < 0) | (exponent > 63)).select(parity + 62, exponent).cast(DType.F32)
    result = x.full(1)
    for bit in (32, 16, 8, 4, 2, 1):
        taken = left >= bit
        left = taken.select(left - bit, left)
        result = result * result * taken.select(x, 1)
    return ((exponent < 0) & x.op("abs").op("not_equal", 1)).select(0, result)


def first_maximum(x: Value, maxima: Value, *, pads: Widths, **window: Shape) -> Value:
    """The row-major position in `x` of the first maximum of each window."""
    last = x.type.size - 1

    def windows(value: Value, fill: float) -> Value:
        return value.pad(((0, 0), (0, 0), *pads), fill).op("window", axes=tuple(range(2, x.rank)), **window)

    taps = windows(x, x.dtype.extremes[0])
    found = taps.op("equal", maxima.reshape(maxima.shape + (1,) * len(pads))) | taps.op("isnan")
    candidates = found.select(windows(positions(x, x.type.size).reshape(x.shape), last), last)
    return candidates.reduce("min", range(x.rank, taps.rank), keepdims=False)


def average_pool(x: Value, counted: Widths, *, pads: Widths, **window: Shape) -> Value:
    """Each window is divided by the number of its taps that lie in `x` or in the `counted` part of `pads`."""
    beyond = tuple((low - a, high - b) for (low, high), (a, b) in zip(pads, counted, strict=True))
    extents = tuple(n + sum(widths) for n, widths in zip(x.shape[2:], counted, strict=True))
    if is_fixed(extents):
        geometry = (window[name] for name in ("sizes", "strides", "dilations"))
        per_axis = list(map(_taps_inside, extents, beyond, *geometry))
        check_table(math.prod(map(len, per_axis)))
        divisors = x.builder.const(functools.reduce(np.multiply.outer, per_axis), DType.F32)
    elif any(map(any, beyond)):
        divisors = x.full(1, (1, 1, *extents)).op("sum_pool", pads=beyond, **window)
    else:
        divisors = x.full(math.prod(window["sizes"]))
    return x.op("mean_pool", divisors, pads=pads, **window)


def _taps_inside(extent: int, pads: tuple[int, int], size: int, stride: int, dilation: int) -> Array:
    """For each window along an axis, or once if all are alike."""
    check_table(count := window_count(extent + sum(pads), size, stride, dilation))
    starts = np.arange(count) * stride - pads[0]
    before_end, before_start = (np.clip(-((starts - at) // dilation), 0, size) for at in (extent, 0))
    inside: Array = before_end - before_start
    return inside[:1] if (inside == inside[0]).all() else inside


def with_overhang(extent: int, pads: tuple[int, int], span: int, stride: int) -> tuple[int, int]:
    """Makes room for the last, partial window of `ceil_mode`, unless it would start in the padding.

    The padding of a free axis is the most that any length needs, which never adds another window.
    """
    low, high = pads
    overhang = -(extent + low + high - span) % stride
    if not is_fixed(overhang):
        return low, larger(high, smaller(high + stride - 1, span - 1))
    return (low, high + overhang) if high + overhang < span else pads


def matmul(a: Value, b: Value) -> Value:
    """As in NumPy: a vector is a matrix for the product, and loses the added axis after it."""
    result = (a.with_rank(2) if a.rank == 1 else a).op(
        "matmul", b.reshape((*b.shape, 1)) if b.rank == 1 else b
    )
    *batch, rows, columns = result.shape
    return result.reshape(batch + [rows] * (a.rank > 1) + [columns] * (b.rank > 1))


def quantize(x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    """round(x / scale) + zero, saturated. Ties go to the even neighbour."""
    steps = (x / scale).widen().op("round")
    return (steps + zero.cast(DType.F32) if zero else steps).cast(dtype)


def dequantize(codes: Value, scale: Value, zero: Value | None = None) -> Value:
    """(codes - zero) * scale, in f32. The scale and the zero point broadcast."""
    steps = codes.cast(DType.F32)
    return (steps - zero.cast(DType.F32) if zero else steps) * scale.cast(DType.F32)


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    causal: bool = False,
    sinks: Value | None = None,
    **scoring: Any,
) -> Value:
    """softmax(q k^T * scale + mask) v, over [..., heads, length, depth]. A query that sees no key gets 0.

    A bool mask is true where a query sees a key. With `causal`, query i sees the keys up to i.
    Fewer heads of keys and values each serve a group of neighbouring heads of queries.
    A sink is the score of one more key, whose value is 0. `scoring` goes to `attention_scores`.
    """
    weights, blind = _softmax_of_seen(
        attention_scores(q, k, mask, causal=causal, **scoring), mask, causal, sinks
    )
    result = weights.cast(v.dtype).op("matmul", _for_each_head(v, q))
    return result if blind is None else blind.select(0, result)


def attention_weights(
    q: Value, k: Value, mask: Value | None = None, *, causal: bool = False, **scoring: Any
) -> Value:
    """What `attention` multiplies the values by, in f32."""
    weights, blind = _softmax_of_seen(attention_scores(q, k, mask, causal=causal, **scoring), mask, causal)
    return weights if blind is None else blind.select(0, weights)


def attention_scores(
    q: Value,
    k: Value,
    mask: Value | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float = 0,
    bias: Value | None = None,
) -> Value:
    """What `attention` takes the softmax of, in f32.

    `softcap` bounds the products by a tanh. `bias` is added like a mask, but is not searched for blind rows.
    """
    keys = _for_each_head(k, q).move_axis(k.rank - 1, k.rank - 2)
    products = q.op("matmul", keys) if q.dtype is DType.F32 else q.op("matmul", keys, dtype=DType.F32)
    scores = products * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if softcap > 0:
        scores = (scores / softcap).op("tanh") * softcap
    if bias is not None:
        scores = scores + bias.widen()
    if mask is not None:
        scores = mask.select(scores, -math.inf) if mask.dtype is DType.BOOL else scores + mask.widen()
    return _causal_mask(scores).select(scores, -math.inf) if causal else scores


def _softmax_of_seen(
    scores: Value, mask: Value | None, causal: bool, sinks: Value | None = None
) -> tuple[Value, Value | None]:
    """Also gives the blind rows, which see no key, if there can be any."""
    last, blind = scores.rank - 1, None
    if mask is not None:
        seen = mask if mask.dtype is DType.BOOL else mask.op("not_equal", -math.inf)
        sighted = (
            (seen & _causal_mask(scores) if causal else seen).with_rank(scores.rank).reduce("max", [last])
        )
        if sighted.constant is None or not sighted.constant.all():
            blind = scores.reduce("max", [last]).op("equal", -math.inf)
    # Such a row's scores are replaced too, or its gradient would be NaN.
    rivals = scores if blind is None else blind.select(0, scores)
    if sinks is not None:
        rivals = concat([rivals, sinks.widen().broadcast((*scores.shape[:-1], 1))], last)
    return rivals.op("softmax", axes=(last,)).slice(last, 0, scores.shape[-1]), blind


def _causal_mask(scores: Value) -> Value:
    queries, keys = scores.shape[-2:]
    line = positions(scores, max(upper(queries), upper(keys)))
    return line.slice(0, 0, keys) <= line.slice(0, 0, queries).reshape((queries, 1))


def _for_each_head(x: Value, q: Value) -> Value:
    if min(x.rank, q.rank) < 3 or not 1 < x.shape[-3] < q.shape[-3]:
        return x
    return repeat(x, x.rank - 3, q.shape[-3] // x.shape[-3], each=True)
