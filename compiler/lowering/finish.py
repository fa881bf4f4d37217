"""The passes that every section goes through once its instructions are chosen."""

from ascforge.compiler.lowering.allocate import allocate
from ascforge.compiler.lowering.barriers import place_barriers
from ascforge.compiler.lowering.double_buffer import double_buffer
from ascforge.compiler.lowering.synchronise import synchronise
from ascforge.ir.kernel import Section
from ascforge.ir.target import Arch, Target, Unit


def finish_section(section: Section, target: Target, *, depth: int = 2) -> Section:
    """Raises PlanError when the buffers or the flag ids do not fit."""
    section = double_buffer(section, depth)
    section = allocate(section, target)
    if section.unit is Unit.VECTOR and target.arch is Arch.A2:
        section = place_barriers(section)
    return synchronise(section)
