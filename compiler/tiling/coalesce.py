"""Merges axes that every access walks as one, so that tiles get long rows."""

import math
from dataclasses import replace
from itertools import permutations

from ascforge.ir.affine import Affine
from ascforge.ir.sizes import is_fixed, typical
from ascforge.ir.tile.nest import GroupReduce, Nest, Reduce, Term

_LONGEST_GROUP = 8
"""Each term of a sum takes a `Gather` over the tile."""
_LONGEST_MERGED = 256
_FEW_MATRICES = 64
"""The cores take this many at once, one to a tile."""


def coalesce(nest: Nest) -> Nest:
    """
    y[3136*c + 56*h + w] = x[3136*c + 56*h + w] * slope[c]    ->    y[3136*c + w] = x[3136*c + w] * slope[c]
    """
    extents = dict(nest.extents)
    maps = [dict(affine.terms) for affine in nest.maps()]
    free = [axis for axis in extents if axis not in nest.requested]
    absorbed: set[int] = set()
    for inner, outer in permutations(reversed(free), 2):
        if (
            absorbed.isdisjoint((inner, outer))
            and all(strides.get(outer, 0) == strides.get(inner, 0) * extents[inner] for strides in maps)
            and all((outer in term.over) == (inner in term.over) for term in nest.reductions)
        ):
            extents[inner] *= extents.pop(outer)
            absorbed.add(outer)
    return coalesce(_without(nest, extents)) if absorbed else nest


def merge_short_axes(nest: Nest) -> Nest:
    """Reductions along several short axes would leave a tile one small matrix. This makes each matrix a row.

    t1 = reduce_sum(t0) over i1      ->      t1 = reduce_sum(t0) over i2 / 4 % 4

    Each result is then repeated along the axis that it sums, so the rest of the work is elementwise.
    """
    reduced = frozenset[int]().union(*(term.over for term in nest.reductions))
    if len({term.over for term in nest.reductions}) < 2 or nest.requested:
        return nest
    strides = dict(nest.stores[0].address.terms)
    if not reduced <= strides.keys() or not is_fixed([(strides[x], nest.extents[x]) for x in reduced]):
        return nest
    length = max(strides[axis] * nest.extents[axis] for axis in reduced)
    short = [axis for axis, stride in strides.items() if is_fixed(stride) and stride < length]
    inner = min(short, key=strides.__getitem__)
    if (
        length > _LONGEST_MERGED
        or typical(nest.stores[0].node.type.size) <= _FEW_MATRICES * length
        or math.prod(nest.extents[axis] for axis in short) != length
        or any(nest.extents[axis] > _LONGEST_GROUP for axis in reduced)
        or not all(term.dtype.is_float and term.over <= term.operands[0].axes for term in nest.reductions)
        or any(store.address.stride(inner) != 1 for store in nest.stores)
        or any(load.int4 or (load.operands and load.axes & {*short}) for load in nest.loads)
        or any(at.stride(axis) != at.stride(inner) * strides[axis] for at in nest.maps() for axis in short)
    ):
        return nest

    def grouped(term: Term) -> Term:
        if not isinstance(term, Reduce):
            return term
        over = tuple((strides[axis], nest.extents[axis]) for axis in sorted(term.over))
        return GroupReduce(term.node, term.operands, inner, over)

    others = {axis: extent for axis, extent in nest.extents.items() if axis not in short}
    return _without(nest.map_terms(grouped), {**others, inner: length})


def _without(nest: Nest, extents: dict[int, int]) -> Nest:
    """Drops the absorbed axes, whose strides the inner ones now reach by themselves."""

    def affine(old: Affine) -> Affine:
        return Affine(old.constant, tuple(term for term in old.terms if term[0] in extents))

    def change(term: Term) -> Term:
        return replace(term, over=term.over.intersection(extents)) if isinstance(term, Reduce) else term

    return replace(nest.map_affines(affine).map_terms(change), extents=extents)
