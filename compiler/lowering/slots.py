"""Gives slots to the buffers that pass between pipes again and again, so that their turns overlap."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ascforge.compiler.lowering.dependences import Pool
from ascforge.compiler.lowering.uses import Path, Use, find_uses, insert, with_paths
from ascforge.compiler.lowering.writer import Needs
from ascforge.ir.expr import Expr, Var
from ascforge.ir.kernel import Let, Loop, Section
from ascforge.ir.names import Names


def give_slots(section: Section, pools: Sequence[Pool], needs: Needs) -> Section:
    """
    for step:                       for step:
        x_ub = load(...)      ->        step_slot = step % 2
        y_ub = Exp(x_ub)                x_ub[step_slot] = load(...) ...

    A pool's slots keep their rotation from one run of an inner loop to the next, and from group to group.
    """
    uses = find_uses(section, needs)
    loops = {path: statement for path, statement in with_paths(section.body) if isinstance(statement, Loop)}
    buffers, names = dict(section.buffers), Names()
    chosen: dict[Path, dict[Expr, Var]] = {}
    for pool in pools:
        for group in pool.groups:
            if pool.slots == 1 or buffers[group[0]].slot:
                continue
            use = uses[group[0]]
            slot = (
                _turn(use, [uses[other[0]] for other in pool.groups], loops, needs, pool.slots) % pool.slots
            )
            known = chosen.setdefault(use.loop or (), {})
            if slot not in known:
                known[slot] = Var(names.fresh(loops[use.loop].var.name if use.loop else "fixed", "_slot"))
            buffers |= {name: replace(buffers[name], slots=pool.slots, slot=known[slot]) for name in group}
    lets = {(*path, 0): [Let(var, slot) for slot, var in known.items()] for path, known in chosen.items()}
    return replace(section, buffers=buffers, body=insert(section.body, lets, {}))


def _turn(use: Use, pool: Sequence[Use], loops: Mapping[Path, Loop], needs: Needs, slots: int) -> Expr:
    """Modulo `slots`, how many turns the pool has had when `use` starts one, if no loop ends early."""

    def around(other: Use) -> list[Path]:
        return [other.home[:depth] for depth in range(1, len(other.home) + 1) if other.home[:depth] in loops]

    def turns(other: Use, outside: Sequence[Path]) -> int:
        inner = (loops[path] for path in around(other) if path not in outside)
        return math.prod(
            loop.count if isinstance(loop.count, int) else needs.most_trips.get(loop.var.name, 0)
            for loop in inner
        )

    ours = around(use)
    turn: Expr = 0
    for depth, path in enumerate(ours, 1):
        each_trip = sum(turns(other, ours[:depth]) for other in pool if path in around(other))
        turn += loops[path].var * (each_trip % slots)
    return turn + sum(turns(other, ours) for other in pool if other.start < use.start) % slots
