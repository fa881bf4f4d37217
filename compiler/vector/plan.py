"""The plan of a vector kernel: a group of nodes, its loop nest and its tile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ascforge.compiler.lowering.allocate import CapacityError
from ascforge.compiler.lowering.finish import finish_section
from ascforge.compiler.tiling.coalesce import coalesce
from ascforge.compiler.tiling.inline import inline
from ascforge.compiler.tiling.plan import Plan, PlanError, placeholders
from ascforge.compiler.tiling.search import rank_tiles
from ascforge.compiler.tiling.terms import Nest
from ascforge.compiler.tiling.tile import Tile
from ascforge.compiler.vector.section import lower_tile
from ascforge.ir.dtypes import format_shape
from ascforge.ir.graph import Node
from ascforge.ir.isa.base import Window
from ascforge.ir.kernel import Section
from ascforge.ir.program import GlobalTensor
from ascforge.ir.target import Memory, Target

_SMALLEST_BUDGET = 64


@dataclass(frozen=True, eq=False)
class VectorPlan(Plan):
    tiling: Tile
    names: Mapping[Node, str]
    estimate_us: float

    def lower(self, tensors: Mapping[Node, GlobalTensor], target: Target) -> tuple[Section, ...]:
        nodes = (*self.reads, *self.writes)
        memory = {node: Window(tensors[node].name, Memory.GM, node.dtype.stored) for node in nodes}
        section = lower_tile(self.tiling, target.arch, memory, self.names)
        return (finish_section(section, target, depth=self.tiling.depth),)

    def settle(self, target: Target) -> "VectorPlan":
        nest = self.tiling.nest
        tried: dict[Tile, PlanError] = {}
        for depth in (2, 1):
            budget = target.ub_bytes * (4 if nest.requested else 3) // 2
            while budget >= _SMALLEST_BUDGET:
                time, tile = rank_tiles(nest, target, budget, thorough=True)[0]
                plan = _with_tile(self, replace(tile, depth=depth), time)
                if plan.tiling not in tried:
                    try:
                        plan.lower(placeholders(plan), target)
                        return plan
                    except PlanError as error:
                        tried[plan.tiling] = error
                failure = tried[plan.tiling]
                if not isinstance(failure, CapacityError):
                    break
                budget = int(budget * min(max(target.ub_bytes / failure.needed, 0.5), 0.9))
        raise failure


def plan_vector(
    nodes: Sequence[Node], writes: Sequence[Node], names: Mapping[Node, str], target: Target
) -> VectorPlan:
    """A first plan, whose UB use is only estimated. `settle` holds it against the allocator."""
    nest = coalesce(inline(set(nodes), writes))
    time, tile = rank_tiles(nest, target, target.ub_bytes)[0]
    reads = tuple(dict.fromkeys(load.node for load in nest.loads))
    return _with_tile(
        VectorPlan(tuple(nodes), reads, tuple(writes), (), (), 0, (), tile, names, time), tile, time
    )


def _with_tile(plan: VectorPlan, tile: Tile, time: float) -> VectorPlan:
    extents = tile.nest.extents
    sizes = tuple(map(tile.size, extents))
    return replace(
        plan,
        space=tuple(extents.values()) or (1,),
        tile=sizes or (1,),
        cores=tile.cores,
        notes=_explain_request(tile.nest, tile),
        tiling=tile,
        estimate_us=time,
    )


def _explain_request(nest: Nest, tile: Tile) -> tuple[str, ...]:
    asked = tuple(nest.requested[axis] for axis in sorted(nest.requested))
    given = tuple(map(tile.size, sorted(nest.requested)))
    if asked == given:
        return ()
    if sum(size > 1 for size in asked) > 2:
        why = "a vector tile spans two axes"
    else:
        why = "its inputs, outputs, temporaries and double buffers must fit UB together, in at most 255 rows"
    return (
        f"the requested tile {format_shape(asked)} is processed in pieces of {format_shape(given)}: {why}",
    )
