"""Plans the ops of two kernels as one, whichever units they run on."""

from collections.abc import Collection, Iterable

from ascforge.compiler.cube.plan import CubePlan
from ascforge.compiler.mix.plan import plan_mix
from ascforge.compiler.tiling.plan import Plan, PlanError, Schedule
from ascforge.compiler.vector.plan import plan_vector
from ascforge.ir.graph import Node
from ascforge.ir.target import Target

_MAX_NODES = 64
"""Keeps a kernel readable, and the time to compile a long chain linear."""
_STREAMED_BYTES = 2**20


class Merger:
    """Works on members: the nodes that have a plan of their own in the unfused schedule."""

    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.graph = schedule.graph
        self.target = target
        self.position = {node: number for number, node in enumerate(self.graph.nodes)}
        self.singles = {plan.writes[0]: plan for plan in schedule.plans}
        self.readers: dict[Node, list[Node]] = {}
        for node, plan in self.singles.items():
            for read in plan.reads:
                self.readers.setdefault(read, []).append(node)

    def plan(self, members: Collection[Node]) -> Plan:
        """Raises PlanError with the reason if they cannot be one kernel."""
        cubes = [plan for node in members if isinstance(plan := self.singles[node], CubePlan)]
        if len(cubes) > 1:
            raise PlanError("each has a product of its own for the cube")
        writes = [node for node in self._in_order(members) if self._escapes(node, members)]
        if not cubes:
            return plan_vector(self._nodes(members), writes, self.graph.names, self.target)
        product = cubes[0].product
        before = self._ancestors(product.a.base, members)
        after = set(members) - before - {product.node}
        if product.b.base in members or product.bias in members:
            raise PlanError("only the cube's left operand can be prepared tile by tile")
        used_later = {read for node in after for read in self.singles[node].reads}
        if not before.isdisjoint((*writes, *used_later)) or (after and product.node in writes):
            raise PlanError("the value between them is needed elsewhere too")
        return plan_mix(
            cubes[0], self._nodes(before), self._nodes(after), writes, self.graph.names, self.target
        )

    def read_only_by(self, members: Collection[Node], plan: Plan) -> frozenset[Node]:
        """The model's large inputs and weights that nothing else reads. Small ones go to every core."""
        large = (node for node in plan.reads if node.type.nbytes >= _STREAMED_BYTES)
        return frozenset(node for node in large if not node.inputs and not self._escapes(node, members))

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)

    def _nodes(self, members: Collection[Node]) -> list[Node]:
        """The members, with the views that they read through."""
        nodes = {node for member in members for node in self.singles[member].nodes}
        if len(nodes) > _MAX_NODES:
            raise PlanError(f"one kernel would hold over {_MAX_NODES} primitive ops")
        if any(
            read in nodes and read not in members for node in members for read in self.singles[node].reads
        ):
            raise PlanError("one reads through a view that the other needs in global memory")
        return self._in_order(nodes)

    def _escapes(self, node: Node, members: Collection[Node]) -> bool:
        return self.graph.is_output(node) or any(user not in members for user in self.readers.get(node, ()))

    def _ancestors(self, node: Node, members: Collection[Node]) -> set[Node]:
        found: set[Node] = set()
        pending = [node]
        while pending:
            if (node := pending.pop()) in members and node not in found:
                found.add(node)
                pending += self.singles[node].reads
        return found
