"""The plan of a mix kernel: one product, with the vector work before it and after it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ascforge.compiler.cube.plan import CubePlan
from ascforge.compiler.mix.search import rank_designs
from ascforge.compiler.mix.sections import Design, lower_design
from ascforge.compiler.tiling.inline import inline
from ascforge.compiler.tiling.plan import Plan
from ascforge.ir.dtypes import TensorType
from ascforge.ir.graph import Node
from ascforge.ir.kernel import Section
from ascforge.ir.program import GlobalTensor
from ascforge.ir.target import Target
from ascforge.ir.tile.nest import Nest


@dataclass(frozen=True, eq=False, kw_only=True)
class MixPlan(Plan):
    prologue: Nest | None
    epilogue: Nest | None
    design: Design
    names: Mapping[Node, str]

    @property
    def rings(self) -> dict[Node, TensorType]:
        return {
            half.node: TensorType(half.node.dtype, self.design.ring_shape(half))
            for half in self.design.halves
            if not half.landing
        }

    def lower(self, tensors: Mapping[Node, GlobalTensor], target: Target) -> tuple[Section, ...]:
        own = {node: tensors[node] for node in (*self.reads, *self.writes, *self.rings)}
        return lower_design(self.design, own, self.names, target, self.depth)

    @property
    def layout(self) -> Hashable:
        tiles = (half.tile for half in self.design.halves)
        shapes = ((tile.rows, tile.columns, tile.height, tile.width) for tile in tiles)
        return self.design.blocking, self.design.landing and self.design.landing.slots, *shapes

    def variants(self, target: Target, ub_bytes: int) -> list["MixPlan"]:
        ranked = rank_designs(
            self.design.product, self.prologue, self.epilogue, target, ub_bytes, thorough=True
        )
        return [replace(self, **_describe(design, time)) for time, design in ranked]


def plan_mix(
    cube: CubePlan,
    before: Sequence[Node],
    after: Sequence[Node],
    writes: Sequence[Node],
    names: Mapping[Node, str],
    target: Target,
) -> MixPlan:
    """`before` computes the left operand, and `after` computes `writes` from the result."""
    product = cube.product
    prologue = inline(set(before), [product.a.base]) if before else None
    epilogue = inline({*after, product.node}, writes) if after else None
    time, design = rank_designs(product, prologue, epilogue, target, target.ub_bytes)[0]
    loaded = [[load.node for load in nest.loads] if nest else [] for nest in (prologue, epilogue)]
    handed = {half.node for half in design.halves}
    reads = tuple(node for node in dict.fromkeys((*loaded[0], *cube.reads, *loaded[1])) if node not in handed)
    nodes = tuple(dict.fromkeys((*before, *cube.nodes, *after)))
    return MixPlan(
        nodes=nodes,
        reads=reads,
        writes=tuple(writes),
        space=cube.space,
        prologue=prologue,
        epilogue=epilogue,
        names=names,
        **_describe(design, time),
    )


def _describe(design: Design, time: float) -> dict[str, Any]:
    """The fields of a plan that follow from its design."""
    tile = design.blocking.shape(design.product)
    return {"tile": tile, "cores": design.cores, "estimate_us": time, "design": design}
