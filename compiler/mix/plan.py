"""The plan of a mix kernel: one product, with the vector work before it and after it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ascforge.compiler.cube.plan import CubePlan
from ascforge.compiler.lowering.allocate import CapacityError
from ascforge.compiler.lowering.finish import finish_section
from ascforge.compiler.mix.search import rank_designs
from ascforge.compiler.mix.sections import Design, lower_cube_side, lower_vector_side
from ascforge.compiler.tiling.inline import inline
from ascforge.compiler.tiling.plan import Plan, PlanError, placeholders
from ascforge.compiler.tiling.terms import Nest
from ascforge.ir.dtypes import TensorType
from ascforge.ir.graph import Node
from ascforge.ir.kernel import Section
from ascforge.ir.program import GlobalTensor
from ascforge.ir.target import Target

_SMALLEST_BUDGET = 512


@dataclass(frozen=True, eq=False)
class MixPlan(Plan):
    cube: CubePlan
    prologue: Nest | None
    epilogue: Nest | None
    design: Design
    depth: int
    names: Mapping[Node, str]
    estimate_us: float

    @property
    def rings(self) -> dict[Node, TensorType]:
        return {
            half.node: TensorType(half.node.dtype, self.design.ring_shape(half))
            for half in self.design.halves
        }

    def lower(self, tensors: Mapping[Node, GlobalTensor], target: Target) -> tuple[Section, ...]:
        own = {node: tensors[node] for node in (*self.reads, *self.writes, *self.rings)}
        vector = finish_section(
            lower_vector_side(self.design, own, self.names, target), target, depth=self.depth
        )
        cube = lower_cube_side(self.design, own, target)
        return finish_section(cube, target, depth=1), vector

    def settle(self, target: Target) -> "MixPlan":
        for depth in (2, 1):
            budget = target.ub_bytes
            while budget >= _SMALLEST_BUDGET:
                time, design = rank_designs(self.cube.product, self.prologue, self.epilogue, target, budget)[
                    0
                ]
                plan = replace(_with_design(self, time, design), depth=depth)
                try:
                    plan.lower(placeholders(plan), target)
                    return plan
                except PlanError as error:
                    failure = error
                if not isinstance(failure, CapacityError):
                    break
                budget = int(budget * min(target.ub_bytes / failure.needed, 0.75))
        raise failure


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
    plan = MixPlan(
        nodes, reads, tuple(writes), cube.space, (), 0, (), cube, prologue, epilogue, design, 2, names, time
    )
    return _with_design(plan, time, design)


def _with_design(plan: MixPlan, time: float, design: Design) -> MixPlan:
    blocking = design.blocking
    tile = (blocking.rows, blocking.columns, min(blocking.step, plan.space[-1]))
    return replace(plan, tile=tile, cores=design.cores, design=design, estimate_us=time)
