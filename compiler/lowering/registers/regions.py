"""Divides the terms of one loop body into *regions*, each of which becomes a vector function.

A region has one layout, which its registers run *along*. One that reduces its rows also holds the terms that
follow from the results, with one value for a row. It walks each row in *passes*, since what needs a row's
maximum cannot share the pass that finds it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from ascforge.compiler.lowering.registers.calls import register_form
from ascforge.compiler.lowering.registers.writer import LANES
from ascforge.compiler.lowering.vector.builder import Layout
from ascforge.ir.tile.map import Tile
from ascforge.ir.tile.nest import Reduce, Term

_MOST_REPEATED_SLOTS = 3
"""Work that a later pass does again. Anything dearer waits in UB, for the next function."""


@dataclass(frozen=True)
class RegisterRegion:
    layout: Layout
    terms: tuple[Term, ...]
    """Operands first."""
    results: tuple[Term, ...]
    """The terms that something outside it reads."""

    @property
    def inputs(self) -> tuple[Term, ...]:
        operands = (operand for term in self.terms for operand in term.operands)
        return tuple(dict.fromkeys(operand for operand in operands if operand not in self.terms))

    @property
    def reduces(self) -> bool:
        return any(isinstance(term, Reduce) for term in self.terms)


def fills_registers(tile: Tile, lanes: int = LANES) -> bool:
    """Whether rows are long enough to be taken one at a time."""
    return 4 * tile.pitch >= 3 * lanes


def reduces_rows(term: Term, tile: Tile) -> bool:
    """Whether registers can fold it: floats, along the tile's columns and not its rows."""
    return (
        isinstance(term, Reduce)
        and term.dtype.is_float
        and tile.spanned(term.over) == [tile.columns]
        and tile.columns in term.operands[0].axes
        and fills_registers(tile)
    )


def passes_of(terms: Sequence[Term]) -> dict[Term, int]:
    """The first pass in which each term is known. A reduction is known after the pass that folds it."""
    known: dict[Term, int] = {}
    for term in terms:
        known[term] = max((known.get(x, 0) for x in term.operands), default=0) + isinstance(term, Reduce)
    return known


def find_regions(
    needs: Mapping[Term, Sequence[Term]],
    roots: Collection[Term],
    fusible: Collection[Term],
    layout_of: Callable[[Term], Layout],
    tile: Tile,
) -> list[RegisterRegion]:
    """In an order in which they can run.

    `needs` has the loop body's terms, operands first, with those that they read. Each term goes in the
    latest region that can hold it, which keeps the fewest values in UB.
    """
    users = defaultdict[Term, list[Term]](list)
    layouts: dict[Term, Layout] = {}
    for term, operands in needs.items():
        for operand in operands:
            users[operand].append(term)
        if term in fusible:
            own, rows = layout_of(term), layout_of(term) | Layout.COLUMNS
            follows = any(layouts.get(x) is rows and layout_of(x) is own for x in operands)
            layouts[term] = rows if follows or isinstance(term, Reduce) else own
    along = [term for term, layout in layouts.items() if layout_of(term) is layout]
    stashed = _too_dear_to_repeat(list(layouts), along, users) if tile.pitch > LANES else set()

    distances: dict[Term, int] = {}
    for term in reversed(list(needs)):
        joined = layouts.get(term) if term not in stashed else None
        steps = (distances[x] + (joined is None or layouts.get(x) is not joined) for x in users[term])
        distances[term] = max(steps, default=0)
    groups = defaultdict[tuple[int, Layout], list[Term]](list)
    for term, layout in layouts.items():
        groups[distances[term], layout].append(term)
    regions = []
    for (_, layout), terms in sorted(groups.items(), key=lambda item: -item[0][0]):
        results = (term for term in terms if term in roots or not {*users[term]} <= {*terms})
        if not any(isinstance(term, Reduce) or layout_of(term) is layout for term in terms):
            layout = layout_of(terms[0])  # the reduction that they follow is in an earlier region
        regions.append(RegisterRegion(layout, tuple(terms), tuple(results)))
    return regions


def _too_dear_to_repeat(
    terms: Sequence[Term], along: Sequence[Term], users: Mapping[Term, Sequence[Term]]
) -> set[Term]:
    known = passes_of(terms)
    behind: dict[Term, set[Term]] = {}
    for term in along:
        behind[term] = {term}.union(*(behind.get(operand, ()) for operand in term.operands))
    wanted: dict[Term, set[int]] = {}
    stashed = set()
    for term in reversed(along):
        wanted[term] = set[int]().union(*(wanted.get(x, {known[term]}) for x in users[term])) or {known[term]}
        slots = sum(form.slots for x in behind[term] if (form := register_form(x)))
        if len(wanted[term]) > 1 and slots > _MOST_REPEATED_SLOTS:
            stashed.add(term)
            wanted[term] = {known[term]}
    return stashed
