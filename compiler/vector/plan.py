"""The plan of a vector kernel: a group of nodes, its loop nest and its tile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ascforge.compiler.lowering.finish import finish_section
from ascforge.compiler.lowering.vector.stage import lower_tile
from ascforge.compiler.tiling.coalesce import coalesce
from ascforge.compiler.tiling.inline import inline
from ascforge.compiler.tiling.plan import Plan
from ascforge.compiler.tiling.search import rank_tiles
from ascforge.compiler.tiling.tile import Tile
from ascforge.ir.dtypes import format_shape
from ascforge.ir.graph import Node
from ascforge.ir.isa.base import Window
from ascforge.ir.kernel import Section
from ascforge.ir.program import GlobalTensor
from ascforge.ir.target import Memory, Target
from ascforge.ir.tile.nest import Nest


@dataclass(frozen=True, eq=False, kw_only=True)
class VectorPlan(Plan):
    tiling: Tile
    names: Mapping[Node, str]

    @property
    def layout(self) -> Tile:
        return self.tiling

    def variants(self, target: Target, ub_bytes: int) -> list["VectorPlan"]:
        ranked = rank_tiles(self.tiling.nest, target, ub_bytes, thorough=True)
        return [replace(self, **_describe(tile, time)) for time, tile in ranked]

    def lower(self, tensors: Mapping[Node, GlobalTensor], target: Target) -> tuple[Section, ...]:
        nodes = (*self.reads, *self.writes)
        memory = {node: Window(tensors[node].name, Memory.GM, node.dtype.stored) for node in nodes}
        section = lower_tile(self.tiling, target.arch, memory, self.names)
        return (finish_section(section, target, depth=self.depth),)


def plan_vector(
    nodes: Sequence[Node], writes: Sequence[Node], names: Mapping[Node, str], target: Target
) -> VectorPlan:
    """A first plan, whose UB use is only estimated."""
    nest = coalesce(inline(set(nodes), writes))
    time, tile = rank_tiles(nest, target, target.ub_bytes)[0]
    reads = tuple(dict.fromkeys(load.node for load in nest.loads))
    return VectorPlan(
        nodes=tuple(nodes), reads=reads, writes=tuple(writes), names=names, **_describe(tile, time)
    )


def _describe(tile: Tile, time: float) -> dict[str, Any]:
    """The fields of a plan that follow from its tile."""
    extents = tile.nest.extents
    return {
        "space": tuple(extents.values()) or (1,),
        "tile": tuple(map(tile.size, extents)) or (1,),
        "cores": tile.cores,
        "estimate_us": time,
        "notes": _explain_request(tile.nest, tile),
        "tiling": tile,
    }


def _explain_request(nest: Nest, tile: Tile) -> tuple[str, ...]:
    asked = tuple(nest.requested[axis] for axis in sorted(nest.requested))
    given = tuple(map(tile.size, sorted(nest.requested)))
    if asked == given:
        return ()
    if sum(size > 1 for size in asked) > 2:
        why = "a vector tile spans two axes"
    elif any(size > 1 and axis not in (tile.rows, tile.columns) for axis, size in nest.requested.items()):
        why = "its copies or its buffers do not let a tile span both axes"
    else:
        why = "its inputs, outputs, temporaries and double buffers must fit UB together, in at most 255 rows"
    return (
        f"the requested tile {format_shape(asked)} is processed in pieces of {format_shape(given)}: {why}",
    )
