"""Prints a schedule: each plan's tiles, then its ops."""

from ascforge.compiler.tiling.plan import Schedule
from ascforge.ir.dtypes import format_shape
from ascforge.ir.graph_text import format_node, number_nodes


def format_schedule(schedule: Schedule) -> str:
    numbers = number_nodes(schedule.graph)
    lines = []
    for plan in schedule.plans:
        reads, writes = (", ".join(numbers[node] for node in nodes) for nodes in (plan.reads, plan.writes))
        cores = f"{plan.cores} core{'s' * (plan.cores != 1)}"
        tiles = f"{format_shape(plan.space)} in tiles of {format_shape(plan.tile)}"
        lines.append(f"plan ({reads}) -> ({writes}): {tiles} on {cores}")
        lines += [f"  {format_node(node, numbers)}" for node in plan.nodes]
        lines += [f"  note: {note}" for note in plan.notes]
    return "\n".join(lines)
