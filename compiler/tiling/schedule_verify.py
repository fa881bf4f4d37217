"""The verifier for schedules."""

from ascforge.compiler.tiling.plan import Schedule
from ascforge.ir.errors import VerifyError


def verify_schedule(schedule: Schedule) -> None:
    ready = {node for node in schedule.graph.nodes if not node.inputs}
    for number, plan in enumerate(schedule.plans):
        if not ready.issuperset(plan.reads):
            raise VerifyError(f"plan {number} reads a value that no earlier plan writes")
        if not ready.isdisjoint(plan.writes):
            raise VerifyError(f"plan {number} writes a value that is already there")
        if not set(plan.nodes).issuperset(plan.writes):
            raise VerifyError(f"plan {number} writes a value that it does not compute")
        ready.update(plan.writes)
    for name, node in schedule.graph.outputs.items():
        if node not in ready:
            raise VerifyError(f"no plan writes output {name!r}")
