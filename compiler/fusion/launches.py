"""Lets short kernels that cannot be fused share a launch, in which they run one after another.

No barrier spans the chip. So a part may read what an earlier part wrote only if both run on one core, or on
one cube core and its two vector cores.
"""

from collections.abc import Sequence
from dataclasses import replace

import networkx as nx

from ascforge.compiler.tiling.plan import Plan, Schedule
from ascforge.ir.expr import ceil_div
from ascforge.ir.graph import Node
from ascforge.ir.sizes import typical
from ascforge.ir.target import Target
from ascforge.ir.timing import launch_us

_SHORT_US = 20
"""Beside a longer kernel a launch hardly shows."""
_MOST_PARTS = 8
_MOST_NODES = 192
_MOST_TENSORS = 48
"""Within these a kernel's source can still be read."""
_HOST_US = 1
"""What a launch is taken to cost beyond its modelled time."""
_LOOKAHEAD = 32
"""A kernel that runs early keeps its results in the workspace for longer."""


def share_launches(schedule: Schedule, target: Target) -> Schedule:
    """
    vector: rotate q
    vector: write keys      ->    vector: rotate q; write keys; write values
    vector: write values
    """
    numbers = {plan: number for number, plan in enumerate(schedule.plans)}
    order, waiting = _dependences(schedule), list(schedule.plans)
    launches: list[list[Plan]] = []
    while waiting:
        launch = [waiting.pop(0)]
        for plan in waiting[:_LOOKAHEAD]:
            earlier = order.pred[plan]
            if set(earlier) <= set(launch) and _suits([*launch, plan], order, target):
                launch.append(plan)
                waiting.remove(plan)
        order.remove_nodes_from(launch)
        launches.append(launch)
    homes = {numbers[plan]: number for number, launch in enumerate(launches) for plan in launch}
    refusals = (replace(x, kernels=(homes[x.kernels[0]], homes[x.kernels[1]])) for x in schedule.refusals)
    return replace(
        schedule,
        plans=tuple(plan for launch in launches for plan in launch),
        refusals=tuple(refusals),
        shared=frozenset(plan for launch in launches for plan in launch[1:]),
    )


def _dependences(schedule: Schedule) -> "nx.DiGraph[Plan]":
    """An edge is `in_place` if either end writes over a value, which takes a launch between them."""
    order: nx.DiGraph[Plan] = nx.DiGraph()
    reused = set(map(schedule.owner, schedule.overwrites))
    writer: dict[Node, Plan] = {}
    readers: dict[Node, list[Plan]] = {}
    for plan in schedule.plans:
        order.add_node(plan)
        reads, writes = (set(map(schedule.owner, nodes)) for nodes in (plan.reads, plan.writes))
        for node in sorted(reads | writes, key=reused.__contains__):
            earlier = [writer.get(node), *(readers.pop(node, ()) if node in writes else ())]
            order.add_edges_from(((x, plan) for x in earlier if x), in_place=node in reused)
            readers.setdefault(node, []).append(plan)
        writer |= dict.fromkeys(writes, plan)
    return order


def _suits(parts: Sequence[Plan], order: "nx.DiGraph[Plan]", target: Target) -> bool:
    """Whether the last of the parts can join the others, and gains by it."""
    *others, last = parts
    if any(part.estimate_us > _SHORT_US for part in parts):
        return False
    tensors = {node for part in parts for node in (*part.reads, *part.writes)}
    nodes = sum(len(part.nodes) for part in parts)
    if len(parts) > _MOST_PARTS or nodes > _MOST_NODES or len(tensors) > _MOST_TENSORS:
        return False
    kind, blocks = _launch(parts)
    most = max(_blocks(part, kind, part.program.grid.cores) for part in parts)
    if kind == "mix" and most > min(target.cube_cores, target.vector_cores // 2):
        return False
    for source, edge in order.pred[last].items():
        if edge["in_place"] or any(_blocks(x, kind, x.program.grid.cores) > 1 for x in (source, last)):
            return False
    apart = launch_us(target, *_launch(others)) + launch_us(target, *_launch([last]))
    return launch_us(target, kind, blocks) < apart + _HOST_US


def _launch(parts: Sequence[Plan]) -> tuple[str, int]:
    """Its kind, and its blocks at the sizes that are tuned for."""
    kind, *others = {part.program.kind for part in parts}
    kind = "mix" if others else kind
    return kind, max(_blocks(part, kind, typical(part.program.grid.started)) for part in parts)


def _blocks(part: Plan, kind: str, cores: int) -> int:
    """That many of its cores, in a launch of this kind."""
    return ceil_div(cores, 2 if (part.program.kind, kind) == ("vector", "mix") else 1)
