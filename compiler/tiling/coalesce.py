"""Merges axes that every access walks as one, so that tiles get long rows."""

from dataclasses import replace
from itertools import permutations

from ascforge.ir.affine import Affine
from ascforge.ir.tile.nest import Choose, Guard, Guards, Load, Nest, Reduce, Term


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


def _without(nest: Nest, extents: dict[int, int]) -> Nest:
    """Drops the absorbed axes, whose strides the inner ones now reach by themselves."""

    def affine(old: Affine) -> Affine:
        return Affine(old.constant, tuple(term for term in old.terms if term[0] in extents))

    def guards(old: Guards) -> Guards:
        return tuple(Guard(affine(guard.position), guard.extent) for guard in old)

    def change(term: Term) -> Term:
        if isinstance(term, Load):
            return replace(term, address=affine(term.address), guards=guards(term.guards))
        if isinstance(term, Choose):
            return replace(term, guards=guards(term.guards))
        return replace(term, over=term.over.intersection(extents)) if isinstance(term, Reduce) else term

    stores = tuple(replace(store, address=affine(store.address)) for store in nest.map_terms(change).stores)
    return Nest(extents, stores, nest.requested, tuple(map(affine, nest.coordinates)))
