"""About what register code costs for each term of a nest, for the quick estimate that ranks tiles."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from ascforge.compiler.lowering.registers.calls import RegisterForm, register_form
from ascforge.compiler.lowering.registers.regions import fills_registers, reduces_rows
from ascforge.compiler.lowering.registers.writer import LANES
from ascforge.ir.expr import ceil_div
from ascforge.ir.tile.map import Tile
from ascforge.ir.tile.nest import Nest, Reduce, Term
from ascforge.ir.timing.register_rates import FUNCTION_FIXED, REDUCTION_TRIP, SLOTS, chain_slowdown


class _Chains(NamedTuple):
    """What does not depend on the tile."""

    forms: dict[Term, RegisterForm]
    """Of the terms that are not a lone call."""
    last: set[Term]
    """Those whose values leave the registers."""
    slowdown: float


_CHAINS: WeakKeyDictionary[Nest, _Chains] = WeakKeyDictionary()


def _find_chains(nest: Nest) -> _Chains:
    forms = {term: form for term in nest.terms if (form := register_form(term))}
    lengths: dict[Term, int] = {}
    linked, last = set[Term](), {store.term for store in nest.stores}
    for term in nest.terms:
        if term in forms:
            lengths[term] = forms[term].chain + max(lengths.get(operand, 0) for operand in term.operands)
        if term not in forms and not isinstance(term, Reduce):
            last.update(term.operands)
        elif fused := [operand for operand in term.operands if operand in forms]:
            linked.update(fused, [term])
    forms = {term: form for term, form in forms.items() if term in linked or form.calls > 1}
    return _Chains(forms, last, chain_slowdown(max(lengths.values(), default=0)))


def register_cycles(nest: Nest, tile: Tile) -> dict[Term, float]:
    """For one tile. The terms that it leaves out are calls on tensors."""
    if nest not in _CHAINS:
        _CHAINS[nest] = _find_chains(nest)
    forms, last, slowdown = _CHAINS[nest]

    def registers(term: Term, lanes: int) -> float:
        if tile.columns not in term.axes or not nest.reductions or not fills_registers(tile):
            return ceil_div(tile.elements(term.axes), lanes)
        return tile.elements(term.axes) // tile.pitch * ceil_div(tile.pitch, lanes)

    cycles = {
        term: registers(term, LANES * (1 + form.is_16_bit)) * form.slots / SLOTS * slowdown
        + FUNCTION_FIXED * (term in last)
        for term, form in forms.items()
    }
    for term in nest.reductions:
        if reduces_rows(term, tile):
            rows = tile.height if tile.rows in term.axes else 1
            cycles[term] = registers(term.operands[0], LANES) + ceil_div(rows, 2) * REDUCTION_TRIP / 2
    return cycles
