"""Gives slots to the buffers that pass between pipes inside a loop, so that trips overlap."""

from dataclasses import replace

from ascforge.compiler.lowering.uses import Path, find_uses, insert, with_paths
from ascforge.ir.expr import Var
from ascforge.ir.kernel import Let, Loop, Section


def double_buffer(section: Section, depth: int) -> Section:
    """
    for step:                       for step:
        x_ub = load(...)      ->        step_slot = step % 2
        y_ub = Exp(x_ub)                x_ub[step_slot] = load(...) ...
    """
    if depth == 1:
        return section
    loops = {path: statement for path, statement in with_paths(section.body) if isinstance(statement, Loop)}
    buffers = dict(section.buffers)
    lets: dict[Path, list[Let]] = {}
    for name, use in find_uses(section).items():
        if use.crosses_pipes and use.loop is not None:
            trip = loops[use.loop].var
            slot = Var(f"{trip.name}_slot")
            lets[(*use.loop, 0)] = [Let(slot, trip % depth)]
            buffers[name] = replace(buffers[name], slots=depth, slot=slot)
    return replace(section, buffers=buffers, body=insert(section.body, lets, {}))
