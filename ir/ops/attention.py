"""Attention as one op, which a kernel computes block by block with an online softmax.

The batch axes of the operands broadcast. Keys and values are both [..., keys, depth].
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ascforge.ir.dtypes import FLOATS, DType, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.expr import ceil_div
from ascforge.ir.ops.schema import Amp, common_dtype, composite
from ascforge.ir.value import Value

LEAST_PEAK = float(np.finfo(np.float32).min)
"""What a row's greatest score is taken to be at least, so that subtracting it from -inf gives no NaN."""
FAR_BELOW = -1e30
"""Exporters add the type's least number in place of -inf. Beside any real score its weight is 0 as well."""
STATISTICS = 2
"""A part of the keys gives its greatest score and its sum of weights after its sums of values."""

Band: TypeAlias = tuple[int | None, int | None]
"""The least and the greatest `key - query` at which a key is seen. None sets no bound."""
Blind: TypeAlias = Literal["nan", "zero", "guarded"]
"""What a query that sees no key gets. "guarded" also gives 0 where a score is NaN or infinite."""


class ScoreStep(NamedTuple):
    """An elementwise op on the way from the products to the softmax.

    Operand 0 is the products. The op's extra operands follow, and then the results of the earlier steps.
    """

    op: str
    operands: tuple[int, ...]
    attrs: tuple[tuple[str, Any], ...] = ()


def apply_steps(values: Sequence[Value], steps: Sequence[ScoreStep]) -> Value:
    """The scores, in f32."""
    known = list(values)
    for op, operands, attrs in steps:
        known.append(values[0].builder.op(op, *(known[number] for number in operands), **dict(attrs)))
    return (known[-1] if steps else known[0]).widen()


def normalise(sums: Value, total: Value, blind: Blind) -> Value:
    """Divides the weighted sums of the values by the sum of the weights."""
    if blind == "zero":
        # Weights of 0 leave NaN in the sums if a value is not finite. Dividing by 0 would spoil the gradient.
        unseen = total.op("equal", 0)
        return unseen.select(0, sums / unseen.select(1, total))
    return sums / total if blind == "nan" else (total > 0).select(sums / total, 0)


def part_length(keys: int, parts: int) -> int:
    return ceil_div(keys, 16 * parts) * 16


def _multiplies(q: TensorType, k: TensorType, v: TensorType, *extras: TensorType, **attrs: Any) -> int:
    """Only for the keys within the band, and with every length at its greatest."""
    (low, high), table = attrs.get("band", (None, None)), attrs.get("table")
    keys, batches = k.shape[-2], [x.shape[:-2] for x in (q, k, v)]
    if table is not None:
        keys, batches = keys * extras[table].shape[1], batches[:1]
    query = np.arange(q.shape[-2]) // attrs.get("group", 1)
    query += 0 if attrs.get("lengths") is None else keys - q.shape[-2] // attrs.get("group", 1)
    first = np.zeros_like(query) if low is None else np.maximum(query + low, 0)
    end = keys if high is None else np.minimum(query + high + 1, keys)
    pairs = int(np.maximum(end - first, 0).sum()) * math.prod(np.broadcast_shapes(*batches))
    return pairs * (q.shape[-1] + v.shape[-1])


@composite(Amp.KEEP_INPUT, tiled_whole=True, gathers=True, multiplies=_multiplies)
def flash_attention(
    q: Value,
    k: Value,
    v: Value,
    *extras: Value,
    products: DType,
    steps: tuple[ScoreStep, ...],
    blind: Blind,
    dtype: DType,
    band: Band = (None, None),
    lengths: int | None = None,
    table: int | None = None,
    parts: int = 1,
    group: int = 1,
) -> Value:
    """softmax(steps(q k^T)) v, with q k^T rounded to `products`.

    `lengths` and `table` are places among the `extras`. The first says how many keys there are; the band then
    counts as if the last query stood at the last key. With the second, [batch, pages], the first axis of the
    keys and the values counts pages. With several `parts`, each share of the keys gives f32 sums and
    `STATISTICS` of its own, along a new axis before that of the queries. For the band, each `group` of
    neighbouring rows counts as one query.
    """
    count = None if lengths is None else extras[lengths]
    if table is not None:
        k, v = (_gather_pages(x, extras[table], count) for x in (k, v))
    queries, keys = q.shape[-2] // group, k.shape[-2]
    key = q.builder.iota(keys, DType.I32)
    if count is not None:
        count = count.op("maximum", 0).op("minimum", q.builder.size(keys, count.dtype)).cast(DType.I32)
        k, v = ((key.reshape((keys, 1)) < count).select(x, 0) for x in (k, v))
    scores = apply_steps(
        [q.op("matmul", k.move_axis(k.rank - 1, k.rank - 2), dtype=products), *extras], steps
    )
    query = (
        q.builder.iota(queries, DType.I32).reshape((queries, 1)).broadcast((queries, group)).reshape((-1, 1))
    )
    if count is not None:
        scores, query = (
            (key < count).select(scores, -math.inf),
            query + (count - q.builder.size(queries, DType.I32)),
        )
    if band[0] is not None:
        scores = (key >= query + q.builder.size(band[0], DType.I32)).select(scores, -math.inf)
    if band[1] is not None:
        scores = (key <= query + q.builder.size(band[1], DType.I32)).select(scores, -math.inf)
    if parts == 1:
        sums, _, total = _weigh(scores, v)
        return normalise(sums, total, blind).cast(dtype)
    last = scores.rank - 1
    scores = _in_parts(scores, last, parts, -math.inf).move_axis(last, last - 1)
    sums, *statistics = _weigh(scores, _in_parts(v, last - 1, parts, 0))
    return sums.op("concat", *(x.broadcast((*sums.shape[:-1], 1)) for x in statistics), axis=last + 1)


def _in_parts(x: Value, axis: int, parts: int, fill: float) -> Value:
    """Splits an axis in two, with `fill` beyond its end."""
    last = x.builder.size(x.shape[axis] - 1, DType.I32)
    places = x.builder.iota(parts * part_length(x.shape[axis], parts), DType.I32).reshape((parts, -1))
    inside = (places <= last).reshape((*places.shape, *(1 for _ in x.shape[axis + 1 :])))
    return inside.select(x.op("gather", places.op("minimum", last), axis=axis), fill)


def _weigh(scores: Value, v: Value) -> tuple[Value, Value, Value]:
    last = [scores.rank - 1]
    peak = scores.reduce("max", last).op("maximum", LEAST_PEAK)
    weights = (scores - peak).op("exp")
    return weights.cast(v.dtype).op("matmul", v, dtype=DType.F32), peak, weights.reduce("sum", last)


def _gather_pages(cache: Value, table: Value, lengths: Value | None) -> Value:
    """The entries of the table beyond a row's length may be anything."""
    batch, pages = table.shape
    if lengths is not None:
        firsts = table.builder.iota(pages, lengths.dtype) * cache.shape[-2]
        table = (firsts < lengths.reshape((-1, 1))).select(table, 0)
    paged = cache.op("gather", table, axis=0).move_axis(1, cache.rank - 2)
    return paged.reshape((batch, *cache.shape[1:-2], -1, cache.shape[-1]))


@composite(Amp.PROMOTE, gathers=True)
def cached_attention(
    q: Value, k: Value, v: Value, lengths: Value, *others: Value, paged: bool, causal: bool, scale: float
) -> Value:
    """Attention over the first `lengths` keys of each row of a batch, as [batch, heads, length, depth].

    If `paged`, the first of the `others` is a table of each row's pages. The next, if any, is a mask.
    """
    common_dtype([q.type, k.type, v.type], FLOATS)
    table, masks = (others[0], others[1:]) if paged else (None, others)
    _check_cache(q, k, v, lengths, table)
    batch, heads, queries, _ = q.shape
    grouped = (k.shape[1], heads // k.shape[1])
    extras = [lengths.reshape((batch, 1, 1, 1, 1)), q.builder.const(scale, DType.F32)]
    for mask in masks:
        outer, own, *inner = mask.with_rank(4).shape
        extras += [mask.reshape((outer, *(grouped if own != 1 else (1, 1)), *inner))]
        extras += [q.builder.const(-math.inf, DType.F32)]
    extras += [table] if table else []
    scaled = len(extras) + 1
    steps = [ScoreStep("mul", (0, 2))]
    if masks and masks[0].dtype is DType.BOOL:
        steps += [ScoreStep("select", (3, scaled, 4))]
    elif masks:
        steps += [ScoreStep("cast", (3,), (("dtype", DType.F32),)), ScoreStep("add", (scaled, scaled + 1))]
    result = q.reshape((batch, *grouped, queries, -1)).op(
        "flash_attention",
        *(x.reshape((*x.shape[:2], 1, *x.shape[2:])) for x in (k, v)),
        *extras,
        products=DType.F32,
        steps=tuple(steps),
        blind="zero",
        dtype=q.dtype,
        band=(None, 0 if causal and queries != 1 else None),
        lengths=0,
        table=len(extras) - 1 if table else None,
    )
    return result.reshape((batch, heads, queries, -1))


def _check_cache(q: Value, k: Value, v: Value, lengths: Value, table: Value | None) -> None:
    layout = "[pages, heads, page length, depth]" if table else "[batch, heads, length, depth]"
    if (q.rank, k.rank, v.rank) != (4, 4, 4) or k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:
        raise AscforgeError(
            f"queries {q.type}, keys {k.type} and values {v.type} do not suit one another; "
            f"pass [batch, heads, length, depth], and {layout} twice"
        )
    batch, heads = q.shape[:2]
    if not k.shape[1] or heads % k.shape[1]:
        raise AscforgeError(f"{heads} heads of queries cannot share {k.shape[1]} of keys; pass a multiple")
    if table is None and k.shape[0] != batch:
        raise AscforgeError(f"keys {k.type} do not suit a batch of {batch}; pass {layout}, or a block_table")
    for name, given, shape in (("lengths", lengths, "[batch]"), ("block_table", table, "[batch, pages]")):
        if given and (given.rank, given.shape[:1]) != (shape.count(",") + 1, (batch,)):
            raise AscforgeError(f"{name} is {given.type}, and the batch is {batch}; pass {shape}")
        if given:
            common_dtype([given.type], [DType.I32, DType.I64])
