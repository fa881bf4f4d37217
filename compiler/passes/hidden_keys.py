"""Works out which keys a mask is known to hide, so that attention can skip them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ascforge.ir import ops
from ascforge.ir.affine import Affine, Index, Misfit, broadcast_index, flatten, unreshape
from ascforge.ir.dtypes import Array, DType, widen
from ascforge.ir.graph import Node
from ascforge.ir.ops.attention import FAR_BELOW, Band
from ascforge.ir.sizes import is_fixed, larger, lower, smaller, upper

_ELEMENTS_AT_A_TIME = 2**22
_COMPARISONS = {"greater_equal": (1, 0), "greater": (1, 1), "less_equal": (-1, 0), "less": (-1, 1)}
"""Each holds where `(left - right) * sign` is at least `gap`."""
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}
_EXACT = {DType.F32: 2**24, DType.I32: 2**31, DType.I64: 2**63}


@dataclass(frozen=True)
class Mask:
    """Something known that hides keys wherever it is false, or -inf."""

    band: Band
    """No key outside it is seen. Its ends may be run-time sizes."""
    is_band: bool
    """Whether it does nothing within the band, and so need not be read at all."""


def find_masks(
    node: Node, shape: tuple[int, int], *, additive: bool, finite: bool, inverted: bool = False
) -> list[Mask]:
    """The masks that a condition, or something added to the scores, is made of.

    With `finite`, a number far below any score hides a key too, unless that would leave a query blind.
    An `inverted` condition hides a key where it is true.
    """
    if _is_known(node):
        mask = _examine(node, shape, additive=additive, finite=finite, inverted=inverted)
        return [mask] if mask else []
    if node.op == "invert" and node.dtype is DType.BOOL:
        return find_masks(node.inputs[0], shape, additive=False, finite=False, inverted=not inverted)
    if node.op in ("broadcast", "cast") or keeps_matrices(node):
        if node.dtype.is_float == node.inputs[0].dtype.is_float == additive:
            exact = node.op != "cast" or node.dtype.size >= node.inputs[0].dtype.size
            options = {"additive": additive, "finite": finite and exact, "inverted": inverted}
            found = find_masks(node.inputs[0], shape, **options)
            return [replace(mask, is_band=mask.is_band and exact) for mask in found]
    elif node.op == ("add" if additive else "logical_or" if inverted else "logical_and"):
        options = {"additive": additive, "finite": False, "inverted": inverted}
        sides = [find_masks(operand, shape, **options) for operand in node.inputs]
        whole = all(any(mask.is_band for mask in side) for side in sides)
        bands = [mask.band for side in sides for mask in side]
        return [Mask(intersect(bands), whole)] if bands else []
    elif additive and node.op == "select":
        return _of_select(node, shape, finite)
    elif node.op == "slice" and set(node.attrs["steps"]) == {1} and node.shape[-2:] == shape:
        return _of_slice(node, shape, additive=additive, finite=finite, inverted=inverted)
    elif node.op in _COMPARISONS:
        return _of_comparison(node, shape, inverted)
    return []


def find_limit(node: Node, keys: int) -> tuple[Node, int] | None:
    """For a mask such as `arange(keys) <= positions`: those positions, and a number to add to them.

    Each key from the greatest sum on is hidden from all queries, as the unused part of a static cache is.
    """
    if node.shape[-1:] != (keys,):
        return None
    if node.op == "select" and node.inputs[2].splat == -math.inf:
        return find_limit(node.inputs[0], keys)
    if node.op in ("broadcast", "reshape", "logical_and"):
        return next(filter(None, (find_limit(operand, keys) for operand in node.inputs)), None)
    if node.op not in _COMPARISONS:
        return None
    sign, gap = _COMPARISONS[node.op]
    bound, place = node.inputs[::sign]
    if bound.dtype not in (DType.I32, DType.I64) or bound.shape[-1:] not in ((), (1,)) or bound.is_constant:
        return None
    index = tuple(Affine.axis(axis) if extent != 1 else Affine() for axis, extent in enumerate(place.shape))
    found = _as_affine(place, index, dict(enumerate(place.shape)))
    return (bound, 1 - gap) if found == index[-1] else None


def intersect(bands: Sequence[Band]) -> Band:
    lows, highs = ([x for band in bands if (x := band[end]) is not None] for end in (0, 1))
    return reduce(larger, lows) if lows else None, reduce(smaller, highs) if highs else None


def keeps_matrices(node: Node) -> bool:
    """Whether it is a reshape of the batch axes alone."""
    return node.op == "reshape" and (1, 1, *node.shape)[-2:] == (1, 1, *node.inputs[0].shape)[-2:]


def _hides(number: float | None, mask: Mask, shape: tuple[int, int], finite: bool) -> bool:
    """Whether adding `number` outside the mask's band hides the keys there."""
    low, high = mask.band
    first_sees = high is None or lower(high) >= 0
    last_sees = low is None or lower(shape[1] - shape[0] - low) >= 0
    filled = low is None or high is None or lower(high - low) >= 0
    far = number is not None and number <= FAR_BELOW
    return number == -math.inf or (finite and far and mask.is_band and first_sees and last_sees and filled)


def _of_select(node: Node, shape: tuple[int, int], finite: bool) -> list[Mask]:
    condition, *sides = node.inputs
    return [
        replace(mask, is_band=mask.is_band and sides[inverted].splat == 0)
        for inverted in (False, True)
        for mask in find_masks(condition, shape, additive=False, finite=False, inverted=inverted)
        if _hides(sides[not inverted].splat, mask, shape, finite and sides[inverted].splat == 0)
    ]


def _of_slice(
    node: Node, shape: tuple[int, int], *, additive: bool, finite: bool, inverted: bool
) -> list[Mask]:
    """The corner of a mask that was made for the longest sequence."""
    whole, (*_, query, key) = node.inputs[0], node.attrs["starts"]
    masks = []
    for mask in find_masks(
        whole, (whole.shape[-2], whole.shape[-1]), additive=additive, finite=finite, inverted=inverted
    ):
        low, high = (None if end is None else end + query - key for end in mask.band)
        moved = Mask(_tightest((low, high), shape), mask.is_band)
        masks += [moved] if not (additive and finite) or _hides(FAR_BELOW, moved, shape, finite) else []
    return masks


def _of_comparison(node: Node, shape: tuple[int, int], inverted: bool) -> list[Mask]:
    """Of two numbers that are computed from the positions and from sizes."""
    if (1, 1, *node.shape)[-2:] != shape:
        return []
    index = tuple(Affine.axis(axis) if extent != 1 else Affine() for axis, extent in enumerate(node.shape))
    extents = dict(enumerate(node.shape))
    left, right = (_as_affine(x, broadcast_index(index, x.shape), extents) for x in node.inputs)
    if left is None or right is None:
        return []
    sign, gap = _COMPARISONS[node.op]
    margin = (left + right * -1) * sign + -gap  # the key is seen where this is not negative
    margin = margin * -1 + -1 if inverted else margin
    ahead = index[-1] + (index[-2] * -1 if shape[0] != 1 else 0)
    if lower(margin.bounds(extents)[0]) >= 0:
        return [Mask((None, None), is_band=True)]
    if margin.terms == ahead.terms:
        return [Mask(_tightest((-margin.constant, None), shape), is_band=True)]
    if margin.terms == (ahead * -1).terms:
        return [Mask(_tightest((None, margin.constant), shape), is_band=True)]
    return []


def _tightest(band: Band, shape: tuple[int, int]) -> Band:
    """Without the ends that hide nothing."""
    (low, high), (queries, keys) = band, shape
    return (
        None if low is None or upper(low + queries) <= 1 else low,
        None if high is None or upper(keys - high) <= 1 else high,
    )


def _as_affine(node: Node, index: Index, extents: Mapping[int, int]) -> Affine | None:
    """An element's value, if that is a whole number that moves in even steps and that its type holds."""
    found = _traced(node, index, extents)
    if found is None:
        return None
    low, high = found.bounds(extents)
    return (
        found if -_EXACT.get(node.dtype, 0) < lower(low) and upper(high) < _EXACT.get(node.dtype, 0) else None
    )


def _traced(node: Node, index: Index, extents: Mapping[int, int]) -> Affine | None:
    if node.is_constant:
        return _progression(node, index)
    if node.op == "size":
        return Affine(node.attrs["value"])
    if node.op == "reshape":
        found = unreshape(index, node.shape, node.inputs[0].shape, extents)
        return None if isinstance(found, Misfit) else _as_affine(node.inputs[0], found, extents)
    if source_index := ops.schema_of(node).source_index:
        return _as_affine(node.inputs[0], source_index(index, node.inputs[0].shape, **node.attrs), extents)
    if node.op not in _SIGNS:
        return None
    total = Affine()
    for operand, sign in zip(node.inputs, _SIGNS[node.op], strict=True):
        if (term := _as_affine(operand, broadcast_index(index, operand.shape), extents)) is None:
            return None
        total += term * sign
    return total


def _progression(node: Node, index: Index) -> Affine | None:
    if node.splat is not None:
        return Affine(int(node.splat)) if float(node.splat).is_integer() else None
    if node.type.size not in node.shape or node.dtype not in _EXACT:
        return None
    numbers = np.ravel(node.data).astype(np.float64)
    first, step = numbers[0], numbers[1] - numbers[0]
    even = first.is_integer() and step.is_integer() and (np.diff(numbers) == step).all()
    return flatten(index, node.shape) * int(step) + int(first) if even else None


def _is_known(node: Node) -> bool:
    """A constant that is too large to fold is left as the ops that make it."""
    if not node.inputs:
        return node.is_constant
    schema = ops.lookup(node.op)
    keeps_rows = schema.kind is ops.Kind.ELEMENTWISE or node.op == "broadcast" or keeps_matrices(node)
    large = is_fixed(node.shape) and node.type.size > _ELEMENTS_AT_A_TIME
    return large and keeps_rows and all(map(_is_known, node.inputs))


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


def _examine(
    node: Node, shape: tuple[int, int], *, additive: bool, finite: bool, inverted: bool = False
) -> Mask | None:
    queries, keys = shape
    if node.splat is not None and node.splat == (0 if additive else not inverted):
        return Mask((None, None), is_band=True)
    if node.shape[-2:] != shape or (node.dtype is DType.BOOL) == additive:
        return None
    step = max(_ELEMENTS_AT_A_TIME * queries // node.type.size, 1)
    low, high, untouched, some_blind = keys, -queries, 0, False
    for start in range(0, queries, step):
        part = _rows_of(node, slice(start, start + step))
        part = np.broadcast_to(part, (*part.shape[:-2], min(step, queries - start), keys))
        part = part.reshape(-1, *part.shape[-2:])
        part = ~part if inverted else part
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
