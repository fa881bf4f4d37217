"""Fusion: merges two plans whenever the tiler can plan them as one, and faster."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import networkx as nx

from ascforge.compiler.passes.partition import too_large
from ascforge.compiler.tiling.plan import Plan, PlanError, Schedule
from ascforge.compiler.vector.plan import VectorPlan, plan_vector, settle
from ascforge.ir.graph import Node
from ascforge.ir.program import Refusal
from ascforge.ir.target import Target

_MAX_NODES = 64
"""Keeps a kernel readable, and the time to compile a long chain linear."""


def fuse(schedule: Schedule, target: Target, *, across_ops: bool = True) -> Schedule:
    """
    vector: add
    vector: prelu       ->    vector: add, prelu, reduce_sum
    vector: reduce_sum

    The pieces of one model op are merged first, and with `across_ops` off that is all. Then come
    producers with their consumers, and last plans that only read the same tensor.
    """
    fuser = _Fuser(schedule, target)
    fuser.merge_with_producers(same_op=True)
    if across_ops:
        fuser.merge_with_producers(same_op=False)
        fuser.merge_readers()
    plans = tuple(fitted for plan in fuser.in_order() for fitted in fuser.fit(plan))
    return Schedule(schedule.graph, plans, fuser.explain(plans, across_ops))


class _Fuser:
    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.graph = schedule.graph
        self.target = target
        self.position = {node: number for number, node in enumerate(self.graph.nodes)}
        self.singles = {plan.writes[0]: plan for plan in schedule.plans}
        self.readers: dict[Node, list[Node]] = {}
        self.owner = dict(self.singles)
        self.members = {plan: [node] for node, plan in self.singles.items()}
        self.parts: dict[Plan, tuple[Plan, Plan]] = {}
        self.reasons: dict[tuple[Node, Node], str] = {}
        self.dag: nx.DiGraph[Plan] = nx.DiGraph()
        self.dag.add_nodes_from(schedule.plans)
        for node, plan in self.singles.items():
            for read in plan.reads:
                self.readers.setdefault(read, []).append(node)
                if read in self.singles:
                    self.dag.add_edge(self.singles[read], plan)

    def merge_with_producers(self, *, same_op: bool) -> None:
        refused: dict[tuple[Plan, Plan], str] = {}
        for node in self.singles:
            # A merge can bring in a producer's own producers, or make a refused one worth it.
            while any(self._try(edge, refused) for edge in self._edges_into(self.owner[node], same_op)):
                pass

    def _edges_into(self, plan: Plan, same_op: bool) -> list[tuple[Node, Node]]:
        """The latest producer comes first, since merging it cannot form a cycle."""
        edges = [
            (read, node)
            for node in self.members[plan]
            for read in self.singles[node].reads
            if self.owner.get(read, plan) is not plan and (not same_op or read.origin is node.origin)
        ]
        return sorted(edges, key=lambda edge: -self.position[edge[0]])

    def merge_readers(self) -> None:
        refused: dict[tuple[Plan, Plan], str] = {}
        for read, nodes in self.readers.items():
            vector = [node for node in nodes if isinstance(self.owner[node], VectorPlan)]
            for pair in pairwise(vector if read.constant is None else ()):
                if self.owner[pair[0]] is not self.owner[pair[1]]:
                    self._try(pair, refused)

    def _try(self, edge: tuple[Node, Node], refused: dict[tuple[Plan, Plan], str]) -> bool:
        pair = self.owner[edge[0]], self.owner[edge[1]]
        if pair not in refused:
            try:
                self._commit(self._merged(*pair), *pair)
                return True
            except PlanError as error:
                refused[pair] = str(error)
        self.reasons[edge] = refused[pair]
        return False

    def _merged(self, first: Plan, second: Plan) -> Plan:
        if not (isinstance(first, VectorPlan) and isinstance(second, VectorPlan)):
            raise PlanError("one runs on the cube cores and the other on the vector cores")
        nodes = sorted({*first.nodes, *second.nodes}, key=self.position.__getitem__)
        if len(nodes) > _MAX_NODES:
            raise PlanError(f"one kernel would hold over {_MAX_NODES} primitive ops")
        if self._has_detour(first, second) or self._has_detour(second, first):
            raise PlanError("another kernel has to run between them")
        members = {*self.members[first], *self.members[second]}
        writes = [node for node in nodes if node in members and self._escapes(node, members)]
        if not (set(nodes) - members).isdisjoint((*first.reads, *second.reads)):
            raise PlanError("one reads through a view that the other needs in global memory")
        merged = plan_vector(nodes, writes, self.graph.names, self.target)
        apart = first.estimate_us + second.estimate_us
        if merged.estimate_us >= apart:
            raise PlanError(
                f"one kernel is estimated at {merged.estimate_us:.1f} us, and the two at {apart:.1f} us"
            )
        return merged

    def _escapes(self, node: Node, members: set[Node]) -> bool:
        return self.graph.is_output(node) or not members.issuperset(self.readers.get(node, ()))

    def _has_detour(self, start: Plan, end: Plan) -> bool:
        """Whether a path of other plans leads from `start` to `end`. Searches from both, to stay near."""
        ahead = [plan for plan in self.dag.successors(start) if plan is not end]
        behind = [plan for plan in self.dag.predecessors(end) if plan is not start]
        reached, reaching = set(ahead), set(behind)
        while ahead and behind and reached.isdisjoint(reaching):
            ahead = [plan for plan in self.dag.successors(ahead.pop(0)) if plan not in reached] + ahead
            behind = [plan for plan in self.dag.predecessors(behind.pop(0)) if plan not in reaching] + behind
            reached.update(ahead)
            reaching.update(behind)
        return end in reached or start in reaching or not reached.isdisjoint(reaching)

    def _commit(self, merged: Plan, *parts: Plan) -> None:
        self.parts[merged] = (parts[0], parts[1])
        self.members[merged] = [node for part in parts for node in self.members[part]]
        self.owner.update(dict.fromkeys(self.members[merged], merged))
        self.dag.add_node(merged)
        for part in parts:
            self.dag.add_edges_from(
                [(plan, merged) for plan in self.dag.predecessors(part) if plan not in parts]
            )
            self.dag.add_edges_from(
                [(merged, plan) for plan in self.dag.successors(part) if plan not in parts]
            )
        self.dag.remove_nodes_from(parts)

    def in_order(self) -> list[Plan]:
        return list(nx.lexicographical_topological_sort(self.dag, lambda plan: self.position[plan.nodes[-1]]))

    def fit(self, plan: Plan) -> Iterator[Plan]:
        """Settles a plan's tile, undoing merges for as long as the allocator refuses it."""
        try:
            yield settle(plan, self.target) if isinstance(plan, VectorPlan) else plan
        except PlanError as error:
            if plan not in self.parts:
                raise too_large(plan.writes[0], error) from None
            first, second = self.parts[plan]
            if not set(second.writes).isdisjoint(first.reads):
                first, second = second, first
            for node in self.members[second]:
                self.reasons.update(
                    ((read, node), f"as one kernel, {error}") for read in self.singles[node].reads
                )
            yield from self.fit(first)
            yield from self.fit(second)

    def explain(self, plans: tuple[Plan, ...], across_ops: bool) -> tuple[Refusal, ...]:
        """A reason for each value that one kernel hands to another."""
        refusals: Counter[Refusal] = Counter()
        for plan in plans:
            for node in plan.nodes:
                for read in self.singles[node].reads if node in self.singles else ():
                    if read in self.singles and read in plan.reads:
                        reason = self.reasons.get((read, node), "another kernel has to run between them")
                        off = not across_ops and read.origin is not node.origin
                        refusals[Refusal(read.origin, node.origin, "fusion is off" if off else reason)] += 1
        return tuple(refusals)
