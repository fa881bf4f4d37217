"""Overlapping windows: finds what a tile can load and compute once, with a halo, for all of its taps.

A *tap axis* is a reduced axis that only shifts one of the tile's own, as `k` does `i` in `x[2*i + k]`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from ascforge.ir.affine import Affine
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Node
from ascforge.ir.sizes import is_fixed
from ascforge.ir.target import MAX_REPEATS
from ascforge.ir.tile.map import Halo, Map, Tile
from ascforge.ir.tile.nest import Apply, Axes, Choose, Load, Nest, Position, Splat, Store, Term

_MOVED = (DType.F16, DType.BF16, DType.F32, DType.I32)
_MOST_DILATION = 12


@dataclass(frozen=True)
class Shift:
    """Position `i` of an axis reads `stride * i + dilation * k` of the halo, for each `k` of `count` taps."""

    axis: int
    count: int
    stride: int
    dilation: int

    def reach(self, positions: int) -> int:
        return (positions - 1) * self.stride + (self.count - 1) * self.dilation + 1


@dataclass(frozen=True, eq=False)
class Tap(Term):
    """A shifted part of what `source` stores. That nest has no tap axes, and the shifted ones are longer."""

    source: Nest
    shifts: Mapping[int, Shift]
    """By the axis that is shifted."""

    @property
    def term(self) -> Term:
        return self.source.stores[0].term

    @property
    def tap_axes(self) -> Axes:
        return frozenset(shift.axis for shift in self.shifts.values())

    def _axes(self) -> Axes:
        return self.term.axes | self.tap_axes

    def tile(self, inner: Tile) -> Tile:
        height, width = (
            self.shifts[axis].reach(size) if axis is not None and axis in self.shifts else size
            for axis, size in ((inner.rows, inner.height), (inner.columns, inner.width))
        )
        return replace(inner, height=height, width=width, halo=Halo.NONE)


_FOUND: WeakKeyDictionary[Nest, dict[object, Nest | None]] = WeakKeyDictionary()


def with_taps(stage: Map, blocks: frozenset[Node]) -> Map:
    """
    t0 = load x[i0 + i1]                          t1 = tap i1 of: t0 = load x[i0]
    t1 = cast(t0)                           ->                    t1 = cast(t0)
    t2 = reduce_sum(t1) over i1                   t2 = reduce_sum(t1) over i1

    Loads of `blocks` stay as they are, and so does a stage whose pieces shrink at run time.
    """
    tile = stage.tile
    if tile.halo is Halo.NONE or stage.thickness:
        return stage
    halves = tuple(x[0] for term in stage.nest.reductions if (x := stage.half_factors(term)))
    known, key = _FOUND.setdefault(stage.nest, {}), (tile.rows, tile.columns, tile.halo, halves, blocks)
    if key not in known:
        known[key] = _as_taps(stage.nest, tile, halves, blocks)
    nest = known[key]
    fits = nest and all(tap.tile(tile).height <= MAX_REPEATS for tap in taps_of(nest))
    return replace(stage, nest=nest) if nest and fits else stage


def taps_of(nest: Nest) -> list[Tap]:
    return [term for term in nest.terms if isinstance(term, Tap)]


def find_shifts(nest: Nest, rows: int | None, columns: int | None, halo: Halo) -> dict[int, Shift]:
    """For each axis that `halo` extends, the nearest taps along it. `BOTH` needs some along the columns."""
    reduced = frozenset[int]().union(*(term.over for term in nest.reductions)) - {rows, columns}
    shifts: dict[int, Shift] = {}
    for axis in (columns, rows) if halo is Halo.BOTH else (rows,):
        found = []
        for load in nest.loads if axis in nest.parallel else ():
            for tap in reduced & load.address.axes - {shift.axis for shift in shifts.values()}:
                by, step, count = load.address.stride(axis), load.address.stride(tap), nest.extents[tap]
                if is_fixed((by, step, count)) and min(by, step) > 0 and not load.operands:
                    found.append(Shift(tap, count, by // math.gcd(by, step), step // math.gcd(by, step)))
        overlapping = [x for x in found if x.stride < x.count and x.dilation <= _MOST_DILATION]
        if axis is not None and overlapping:
            shifts[axis] = min(overlapping, key=lambda shift: (shift.dilation, shift.axis))
        elif not shifts:
            break
    return shifts


def _as_taps(nest: Nest, tile: Tile, halves: tuple[Term, ...], blocks: frozenset[Node]) -> Nest | None:
    shifts = find_shifts(nest, tile.rows, tile.columns, tile.halo)
    tap_axes = {shift.axis for shift in shifts.values()}

    def is_shifted(at: Affine) -> bool:
        pairs = ((at.stride(axis), at.stride(shift.axis), shift) for axis, shift in shifts.items())
        return all(by * shift.dilation == step * shift.stride for by, step, shift in pairs)

    shifted: set[Term] = set()
    for term in nest.terms:
        maps = [guard.position for guard in term.guards] if isinstance(term, Load | Choose) else []
        if isinstance(term, Load):
            maps.append(term.address)
            suits = not (term.operands or term.int4 or term.node in blocks)
        elif isinstance(term, Apply):
            # A cast that widens is left to each tap where that makes a `Gather` or a product shorter.
            narrow = term.operands[0] in halves or (tile.halo is Halo.BOTH and _widens(term))
            suits = not narrow
        else:
            suits = isinstance(term, Choose | Splat) and not isinstance(term, Position)
        if suits and shifted.issuperset(term.operands) and all(map(is_shifted, maps)):
            shifted.add(term)

    def extended(at: Affine) -> Affine:
        strides = {axis: by // shifts[axis].stride if axis in shifts else by for axis, by in at.terms}
        return Affine.of(at.constant, {axis: by for axis, by in strides.items() if axis not in tap_axes})

    extents = {
        x: shifts[x].reach(n) if x in shifts else n for x, n in nest.extents.items() if x not in tap_axes
    }
    new: dict[Term, Term] = {}
    for term in nest.terms:
        if term in shifted and term.dtype in _MOVED and {*tap_axes, *shifts, tile.columns} <= term.axes:
            source = Nest(extents, (Store(term.node, term, Affine()),), {})
            new[term] = Tap(term.node, (), source.map_affines(extended), shifts)
        else:
            new[term] = replace(term, operands=tuple(new[operand] for operand in term.operands))
    found = replace(nest, stores=tuple(replace(store, term=new[store.term]) for store in nest.stores))
    return found if shifts and taps_of(found) else None


def _widens(term: Term) -> bool:
    return term.node.op == "cast" and term.operands[0].dtype in (DType.F16, DType.BF16)
