"""Gives a plan its final form: its likeliest variants are lowered, and the pipeline model times them."""

from contextlib import suppress
from dataclasses import dataclass, replace

from ascforge.compiler.lowering.allocate import CapacityError
from ascforge.compiler.lowering.launch import bypass_l2, lower_kernel
from ascforge.compiler.tiling.plan import Plan, PlanError
from ascforge.ir.graph import Node
from ascforge.ir.kernel import Kernel
from ascforge.ir.program import GlobalTensor, Role
from ascforge.ir.target import Memory, Target
from ascforge.ir.timing import time_kernel
from ascforge.ir.timing.constants import LAUNCH_US

_SMALLEST_BUDGET = 64
_MOST_VARIANTS = 24
_THOROUGH = 4
"""The effort from which a third buffer and passing L2 by are tried too."""
_US_PER_VARIANT = 1.5
"""One more variant is timed for each stretch that a kernel runs, so effort goes where the time is."""


@dataclass(frozen=True)
class Trial:
    plan: Plan
    kernel: Kernel
    us: float


def tune(plan: Plan, target: Target, read_last: frozenset[Node]) -> Trial:
    """Raises PlanError if nothing fits. `read_last` holds the inputs that no other kernel reads."""
    best, budget = _first_that_fits(plan, target)
    effort = min(int((best.us - LAUNCH_US) / _US_PER_VARIANT), _MOST_VARIANTS)
    if effort >= _THOROUGH and read_last:
        tensors = _placeholders(best.plan)
        hinted = bypass_l2(best.kernel, {tensors[node].name for node in read_last})
        best = _faster(best, _timed(replace(best.plan, uncached=read_last), hinted, target))
    tried = {best.plan.layout}
    pending = list(best.plan.variants(target, budget)) if effort else []
    while pending and len(tried) <= effort:
        variant = pending.pop(0)
        if variant.layout not in tried:
            tried.add(variant.layout)
            try:
                best = _faster(best, _try(variant, target))
            except PlanError as error:
                if isinstance(error, CapacityError) and error.memory is Memory.UB:
                    budget = int(budget / error.excess)
                    pending = list(best.plan.variants(target, budget))
    if effort >= _THOROUGH and best.plan.depth == 2:
        with suppress(PlanError):
            best = _faster(best, _try(replace(best.plan, depth=3), target))
    return best


def quick_us(plan: Plan, target: Target) -> float:
    """The modelled time of the likeliest variant alone."""
    return _first_that_fits(plan, target)[0].us


def _first_that_fits(plan: Plan, target: Target) -> tuple[Trial, int]:
    """UB use is only estimated, so the budget starts too high and falls by what the allocator reports."""
    failures: dict[tuple[object, ...], PlanError] = {}
    for depth in (2, 1):
        budget = target.ub_bytes * 3 // 2
        while budget >= _SMALLEST_BUDGET:
            first = replace(plan.variants(target, budget)[0], depth=depth)
            key = (depth, first.layout)
            if key not in failures:
                try:
                    return _try(first, target), budget
                except PlanError as error:
                    failures[key] = error
            failure = failures[key]
            if not (isinstance(failure, CapacityError) and failure.memory is Memory.UB):
                break
            budget = int(budget * min(max(1 / failure.excess, 0.5), 0.9))
    raise failure


def _faster(best: Trial, other: Trial) -> Trial:
    return other if other.us < best.us else best


def _try(plan: Plan, target: Target) -> Trial:
    return _timed(plan, lower_kernel("trial", plan, _placeholders(plan), target), target)


def _timed(plan: Plan, kernel: Kernel, target: Target) -> Trial:
    """What an earlier kernel wrote is taken to be in L2."""
    tensors = _placeholders(plan)
    resident = frozenset(tensors[node].name for node in plan.reads if node.inputs)
    by_name = {tensor.name: tensor for tensor in tensors.values()}
    return Trial(plan, kernel, time_kernel(kernel, by_name, target, resident).estimated_us)


def _placeholders(plan: Plan) -> dict[Node, GlobalTensor]:
    """Stand-ins for a plan's tensors, which the program has not named yet."""
    types = {node: node.type for node in (*plan.reads, *plan.writes)} | dict(plan.rings)
    return {
        node: GlobalTensor(f"t{number}", "", type, Role.WORKSPACE)
        for number, (node, type) in enumerate(types.items())
    }
