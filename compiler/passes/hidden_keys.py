"""Works out which keys a mask is known to hide, so that attention can skip them."""

import math
from dataclasses import dataclass

import numpy as np

from ascforge.ir import ops
from ascforge.ir.dtypes import Array, DType, widen
from ascforge.ir.graph import Node
from ascforge.ir.ops.attention import FAR_BELOW, Band

_ELEMENTS_AT_A_TIME = 2**22


@dataclass(frozen=True)
class Mask:
    """A constant that hides keys wherever it is false, or -inf."""

    band: Band
    """No key outside it is seen."""
    is_band: bool
    """Whether it does nothing within the band, and so need not be read at all."""


def find_masks(node: Node, shape: tuple[int, int], *, additive: bool, finite: bool) -> list[Mask]:
    """The masks that a condition, or something added to the scores, is made of.

    With `finite`, a number far below any score hides a key too, unless that would leave a query blind.
    """
    if _is_known(node):
        mask = _examine(node, shape, additive=additive, finite=finite)
        return [mask] if mask else []
    parts = []
    if node.op in ("broadcast", "cast") or (
        node.op == "reshape" and node.shape[-2:] == node.inputs[0].shape[-2:]
    ):
        if node.dtype.is_float == node.inputs[0].dtype.is_float == additive:
            parts = [(node.inputs[0], additive)]
    elif node.op == ("add" if additive else "logical_and"):
        parts = [(operand, additive) for operand in node.inputs]
    elif additive and node.op == "select" and node.inputs[2].splat == -math.inf:
        parts = [(node.inputs[0], False)]
    found = (mask for part, kind in parts for mask in find_masks(part, shape, additive=kind, finite=False))
    return [Mask(mask.band, is_band=False) for mask in found]


def _is_known(node: Node) -> bool:
    """A constant that is too large to fold is left as the ops that make it."""
    if not node.inputs:
        return node.is_constant
    schema = ops.lookup(node.op)
    keeps_rows = schema.kind is ops.Kind.ELEMENTWISE or node.op == "broadcast"
    keeps_rows |= node.op == "reshape" and node.shape[-2:] == node.inputs[0].shape[-2:]
    return node.type.size > _ELEMENTS_AT_A_TIME and keeps_rows and all(map(_is_known, node.inputs))


def _rows_of(node: Node, rows: slice) -> Array:
    if node.is_constant:
        value = node.constant
        assert value is not None
        return value[..., rows, :] if value.ndim > 1 and value.shape[-2] > 1 else value
    operands = [_rows_of(operand, rows) for operand in node.inputs]
    schema = ops.lookup(node.op)
    if schema.kind is ops.Kind.VIEW:
        return operands[0]
    return schema.evaluate(node.type, operands, node.attrs)


def _examine(node: Node, shape: tuple[int, int], *, additive: bool, finite: bool) -> Mask | None:
    queries, keys = shape
    if node.shape[-2:] != shape or (node.dtype is DType.BOOL) == additive:
        return None
    step = max(_ELEMENTS_AT_A_TIME * queries // node.type.size, 1)
    low, high, untouched, some_blind = keys, -queries, 0, False
    for start in range(0, queries, step):
        part = _rows_of(node, slice(start, start + step))
        part = np.broadcast_to(part, (*part.shape[:-2], min(step, queries - start), keys))
        part = part.reshape(-1, *part.shape[-2:])
        least = FAR_BELOW if finite else -math.inf
        seen = ~(widen(part) <= least) if additive else part
        some_blind |= not seen.any(2).all()
        anywhere = np.asarray(seen.any(0))
        (rows,) = np.nonzero(anywhere.any(1))
        firsts, lasts = anywhere.argmax(1)[rows], keys - 1 - anywhere[:, ::-1].argmax(1)[rows]
        low = int((firsts - rows - start).min(initial=low))
        high = int((lasts - rows - start).max(initial=high))
        untouched += int((widen(part) == 0 if additive else part).all(0).sum())
    if finite and additive and some_blind:
        return _examine(node, shape, additive=True, finite=False)
    band = (low if low > 1 - queries else None, high if high < keys - 1 else None)
    if low > high or band == (None, None):
        return None
    query = np.arange(queries)
    inside = np.maximum(np.minimum(query + high + 1, keys) - np.maximum(query + low, 0), 0).sum()
    return Mask(band, is_band=untouched == inside)
