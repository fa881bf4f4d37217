"""The passes that every section goes through once its instructions are chosen."""

from ascforge.compiler.lowering.allocate import allocate
from ascforge.compiler.lowering.barriers import place_barriers
from ascforge.compiler.lowering.dependences import find_pools
from ascforge.compiler.lowering.slots import give_slots
from ascforge.compiler.lowering.synchronise import synchronise
from ascforge.compiler.lowering.writer import Needs
from ascforge.ir.kernel import Section
from ascforge.ir.target import Arch, Target, Unit


def finish_section(
    section: Section, target: Target, *, depth: int = 2, needs: Needs | None = None
) -> Section:
    """Raises PlanError when the buffers or the flag ids do not fit."""
    needs = needs or Needs()
    pools = find_pools(section, needs, depth)
    section = give_slots(section, pools, needs)
    section = allocate(section, pools, needs, target)
    if section.unit is Unit.VECTOR and target.arch is Arch.A2:
        section = place_barriers(section)
    return synchronise(section, pools, needs)
