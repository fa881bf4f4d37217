"""Plans the ops of two kernels as one, whichever units they run on."""

from collections.abc import Collection, Iterable, Iterator

import networkx as nx

from ascforge.compiler.tiling.partition import plan_nodes
from ascforge.compiler.tiling.plan import Plan, PlanError, Schedule
from ascforge.compiler.tiling.strided import view_chain
from ascforge.ir import ops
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
        self.flow: nx.DiGraph[Node] = nx.DiGraph()
        """From each value in global memory to the members that read it."""
        self.flow.add_nodes_from(self.singles)
        self.flow.add_edges_from((read, node) for node, plan in self.singles.items() for read in plan.reads)

    def plan(self, members: Collection[Node]) -> Plan:
        """Raises PlanError with the reason if they cannot be one kernel."""
        writes = [node for node in self._in_order(members) if self._escapes(node, members)]
        groups = [self._nodes(stage) for stage in self._stages(members, writes) if stage]
        return plan_nodes(groups, writes, self.graph.names, self.target)

    def _stages(self, members: Collection[Node], writes: Collection[Node]) -> list[Collection[Node]]:
        """The vector work before a product, the product, and the vector work after it."""
        cubes = [node for node in members if ops.lookup(node.op).on_cube]
        if not cubes:
            return [members]
        if len(cubes) > 1:
            raise PlanError("each has a product of its own for the cube")
        (cube,) = cubes
        before = nx.ancestors(self.flow.subgraph(members), cube)
        if before and ops.lookup(cube.op).tiled_whole:
            raise PlanError("attention reads each operand many times, and so from global memory")
        if before and not before.isdisjoint(view_chain(operand)[0] for operand in cube.inputs[1:]):
            raise PlanError("only the left operand of a product can be made tile by tile")
        after = set(members) - before - {cube}
        used_later = {read for node in after for read in self.singles[node].reads}
        if not before.isdisjoint((*writes, *used_later)) or (after and cube in writes):
            raise PlanError("the value between them is needed elsewhere too")
        return [before, [cube], after]

    def readers(self) -> Iterator[tuple[Node, Iterable[Node]]]:
        """Each value that is read, in the order of its first reader, with all of them."""
        reads = dict.fromkeys(read for plan in self.singles.values() for read in plan.reads)
        return ((read, self.flow.successors(read)) for read in reads)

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
        return self.graph.is_output(node) or any(user not in members for user in self.flow.successors(node))
