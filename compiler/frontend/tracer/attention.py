"""Scaled dot-product attention."""

from ascforge.compiler.frontend import compositions
from ascforge.compiler.frontend.tracer.operation import (
    TensorLike,
    apply,
    as_tensor,
    as_tensors,
    is_number,
    operation,
)
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.ir.dtypes import FLOATS, DType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.value import Value


@operation
def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    mask: TensorLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    lengths: TensorLike | None = None,
    block_table: TensorLike | None = None,
) -> Tensor:
    """softmax(q k^T * scale + mask) v, over [batch, heads, length, depth]. A query that sees no key gets 0.

    Fewer heads of keys and values each serve a group of neighbouring heads of queries. A bool mask is true
    where a query sees a key. With `causal`, query i sees the keys up to i.

    `lengths` says how many keys each row of the batch has, and the rest are never read. With `block_table`,
    [batch, pages], the keys and values are [pages, heads, page length, depth]. With either, `causal` puts the
    last query at a row's last key.
    """
    if scale is not None and not is_number(scale):
        raise AscforgeError(f"scale is {scale!r}; give a number, or multiply the queries by a tensor")
    given = {"mask": mask, "lengths": lengths, "table": block_table}
    optional = {name: as_tensor(x) for name, x in given.items() if x is not None}

    def build(q: Value, k: Value, v: Value, *others: Value) -> Value:
        mask, lengths, table = map(dict(zip(optional, others, strict=True)).get, given)
        _check_shapes(q, k, v, mask, table)
        factor = max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)
        if lengths is None and table is None:
            return compositions.attention(q, k, v, mask, causal=bool(causal), scale=factor)
        if lengths is None and table is not None:
            lengths = q.builder.const([table.shape[-1] * k.shape[-2]] * q.shape[0], DType.I32)
        assert lengths is not None
        attrs = {"paged": table is not None, "causal": bool(causal), "scale": factor}
        return q.op("cached_attention", k, v, lengths, *filter(None, (table, mask)), **attrs)

    return apply(build, *as_tensors(q, k, v), *optional.values(), tiled=False)


def _check_shapes(q: Value, k: Value, v: Value, mask: Value | None, table: Value | None) -> None:
    common_dtype([q.type, k.type, v.type], FLOATS)
    if min(q.rank, k.rank, v.rank) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise AscforgeError(
            f"queries {q.type}, keys {k.type} and values {v.type} do not suit one another; "
            "give queries and keys the same depth, and keys and values the same length"
        )
    for x in (k, v):
        if min(q.rank, x.rank) > 2 and (not x.shape[-3] or q.shape[-3] % x.shape[-3]):
            raise AscforgeError(f"{q.shape[-3]} heads of queries cannot share {x.shape[-3]}; pass a multiple")
    if table is not None and table.rank != 2:
        raise AscforgeError(f"block_table is {table.type}; pass [batch, pages]")
    scores = (*q.shape[:-1], k.shape[-2] * (table.shape[1] if table else 1))
    if mask is not None:
        fits = all(n in (1, full) for n, full in zip(mask.shape[::-1], scores[::-1], strict=False))
        if not fits or mask.rank > len(scores) or mask.dtype.is_integer:
            raise AscforgeError(
                f"the mask is {mask.type}; pass bools or floats that broadcast to {format_shape(scores)}"
            )
