"""Fusion: merges two plans whenever the tiler can plan them as one, and faster."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from itertools import pairwise

import networkx as nx

from ascforge.compiler.fusion.merge import Merger
from ascforge.compiler.fusion.tune import Trial, Tuner
from ascforge.compiler.tiling.partition import too_large
from ascforge.compiler.tiling.plan import LAUNCH_WORTH_US, Plan, PlanError, Schedule
from ascforge.ir import ops
from ascforge.ir.graph import Node
from ascforge.ir.ops.loops import run_of
from ascforge.ir.program import Refusal
from ascforge.ir.sizes import typical
from ascforge.ir.target import Target, Unit
from ascforge.ir.tile.map import Map

_CYCLE = "another kernel has to run between them"
_LARGE = 16
_LONG_US = 20
_CLOSE = 1.5
_Allow = Callable[[Node, Node], bool]
"""Given a value and its reader, whether to try to merge their plans now."""


def fuse(schedule: Schedule, target: Target, *, across_ops: bool = True) -> Schedule:
    """
    cube:   conv
    vector: add       ->    mix: conv, add, prelu
    vector: prelu

    Merging is greedy, so the merges that can only gain go first. With `across_ops` off, only the
    pieces of one model op are merged.
    """
    fuser = _Fuser(Merger(schedule, target))

    def same_op(value: Node, reader: Node) -> bool:
        return value.origin is reader.origin

    fuser.merge_loop_results()
    fuser.merge_producers(  # a scalar meets the tensors that read it late, or it draws them onto its one core
        lambda a, b: same_op(a, b) and fuser.both_vector(a, b) and not a.shape == () != b.shape
    )
    if across_ops:
        fuser.merge_producers(lambda *edge: fuser.read_once(*edge) and fuser.both_vector(*edge))
        fuser.merge_producers(lambda *edge: fuser.read_once(*edge) and fuser.one_product(*edge))
        fuser.merge_producers(lambda *edge: fuser.one_product(*edge) and not fuser.is_table(*edge))
        while fuser.merge_readers():
            pass
        fuser.merge_producers(lambda *edge: True)
    else:
        fuser.merge_producers(same_op)
    plans = tuple(trial.plan for plan in fuser.in_order() for trial in fuser.settle(plan))
    return replace(schedule, plans=plans, refusals=fuser.explain(plans, across_ops))


def _all_multiply(plans: Iterable[Plan]) -> bool:
    return all(Unit.CUBE in plan.units for plan in plans)


def _allowance(parts: Iterable[Plan]) -> float:
    """A chain of products repeats work, so it has to be faster outright."""
    return 0 if _all_multiply(parts) else LAUNCH_WORTH_US


class _Fuser:
    def __init__(self, merger: Merger) -> None:
        self.merger = merger
        self.tuner = Tuner(merger.target)
        self.singles = merger.singles
        self.owner = dict(self.singles)
        self.members = {plan: [node] for node, plan in self.singles.items()}
        self.parts: dict[Plan, tuple[Plan, Plan]] = {}
        self.refused: dict[tuple[Plan, Plan], str] = {}
        self.reasons: dict[tuple[Node, Node], str] = {}
        self.dag: nx.DiGraph[Plan] = nx.DiGraph()
        self.dag.add_nodes_from(self.singles.values())
        for plan in self.singles.values():
            self.dag.add_edges_from((self.singles[read], plan) for read in plan.reads if read in self.singles)
        self.dag.add_edges_from((self.singles[a], self.singles[b]) for a, b in merger.earlier_readers())

    def both_vector(self, *nodes: Node) -> bool:
        return all(self.owner[node].units == (Unit.VECTOR,) for node in nodes)

    def one_product(self, *nodes: Node) -> bool:
        return not _all_multiply(self.owner[node] for node in nodes)

    def read_once(self, value: Node, reader: Node) -> bool:
        """Whether the reader takes the value element by element, so that nothing is computed twice."""
        plan = self.singles[reader]
        pattern = plan.pattern or plan
        stage, *others = pattern.program.stages
        if others or not isinstance(stage, Map) or stage.nest.reductions or value.shape == () != reader.shape:
            return False
        loads = [load for load in stage.nest.loads if load.node is pattern.reads[plan.reads.index(value)]]
        windowed = any(node.op == "window" for node in plan.nodes)
        plain = len(loads) == 1 and not (windowed or loads[0].guards or loads[0].operands)
        return plain and not self.is_table(value, reader)

    def is_table(self, value: Node, reader: Node) -> bool:
        """Whether reductions make the value, and it is the reader's indices or comes from fewer terms.

        Merged, they would be repeated for each of the reader's tiles, or run for one row at a time. What a
        product repeats of its prologue, such as a norm, its estimate counts.
        """
        nodes = self.members[self.owner[value]]
        terms = [x.inputs[0].type.size for x in nodes if ops.schema_of(x).kind is ops.Kind.REDUCE]
        if not terms or value.shape == () or ops.schema_of(reader).on_cube:
            return False
        indexes = (indices := ops.indices_of(reader)) is not None and ops.view_chain(indices)[0] is value
        return indexes or max(typical((value.type.size, *terms))) < typical(reader.type.size)

    def merge_producers(self, allow: _Allow) -> None:
        """Each merge plans all of its ops afresh, so a large plan grows only once in a round."""
        resting: set[Plan] = set()

        def merged(edge: tuple[Node, Node]) -> bool:
            if not resting.isdisjoint(map(self.owner.get, edge)) or not (allow(*edge) and self._try(edge)):
                return False
            if len(self.members[self.owner[edge[1]]]) >= _LARGE:
                resting.add(self.owner[edge[1]])
            return True

        while True:
            for plan in dict.fromkeys(self.owner.values()):
                node = self.members[plan][0]
                # A merge can bring in a producer's own producers, or make a refused one worth it.
                while any(map(merged, self._edges_into(self.owner[node]))):
                    pass
            if not resting:
                return
            resting.clear()

    def merge_loop_results(self) -> None:
        """Apart, each would run the whole loop."""
        first: dict[Hashable, Node] = {}
        for node in self.singles:
            if first.setdefault(run_of(node), node) is not node:
                self._try((first[run_of(node)], node))

    def _edges_into(self, plan: Plan) -> list[tuple[Node, Node]]:
        """The latest producer comes first, since merging it cannot form a cycle."""
        edges = [
            (read, node)
            for node in self.members[plan]
            for read in self.singles[node].reads
            if self.owner.get(read, plan) is not plan
        ]
        return sorted(edges, key=lambda edge: -self.merger.position[edge[0]])

    def merge_readers(self) -> bool:
        """Plans that read the same tensor can share its loads, and those that follow one kernel a launch.

        Says whether any merged, since their own readers then follow one kernel.
        """
        before = len(self.dag)
        groups: dict[Node | Plan, list[Node]] = {}
        for read, nodes in self.merger.readers():
            if not read.is_constant:
                groups.setdefault(self.owner.get(read, read), []).extend(filter(self.both_vector, nodes))
        for source, nodes in groups.items():
            for pair in pairwise([node for node in nodes if self.owner[node] is not source]):
                if self.owner[pair[0]] is not self.owner[pair[1]]:
                    self._try(pair)
        return len(self.dag) < before

    def _try(self, edge: tuple[Node, Node]) -> bool:
        pair = self.owner[edge[0]], self.owner[edge[1]]
        if pair not in self.refused:
            try:
                self._commit(self._merged(*pair, repeats=self.is_table(*edge)), pair)
                return True
            except PlanError as error:
                self.refused[pair] = str(error)
        self.reasons[edge] = self.refused[pair]
        return False

    def _merged(self, first: Plan, second: Plan, *, repeats: bool) -> Plan:
        """A merge that `repeats` work has to be faster outright."""
        feeds = self.dag.has_edge(first, second)
        if between := self._detour(first, second) or (not feeds and self._detour(second, first)):
            main = next((x for x in between.nodes if ops.schema_of(x).on_cube), between.writes[-1])
            raise PlanError(f"the kernel of {main.origin.op} has to run between them")
        merged = self.merger.plan(dict.fromkeys((*self.members[first], *self.members[second])))
        together, apart = merged.estimate_us, first.estimate_us + second.estimate_us
        # Plans that only stand side by side can share a launch, which is better than nesting their loops.
        repeats |= not feeds and len(merged.work.space) > max(len(x.work.space) for x in (first, second))
        allowed = apart if repeats else apart + _allowance((first, second))
        if together >= allowed and not self._models_faster(merged, first, second):
            raise PlanError(f"one kernel is estimated at {together:.1f} us, and the two at {apart:.1f} us")
        return merged

    def _models_faster(self, merged: Plan, *parts: Plan) -> bool:
        """The quick estimates are rough, so the time model settles a close call on a long kernel."""
        apart = sum(part.estimate_us for part in parts)
        if apart < _LONG_US or merged.estimate_us > _CLOSE * apart:
            return False
        try:
            whole, *separate = map(self.tuner.quick_us, (merged, *parts))
        except PlanError:
            return False
        return whole < sum(separate) + _allowance(parts)

    def _detour(self, start: Plan, end: Plan) -> Plan | None:
        """Another plan on a way from `start` to `end`. Searches from both, to end with the shorter."""
        ahead = deque(plan for plan in self.dag.successors(start) if plan is not end)
        behind = deque(plan for plan in self.dag.predecessors(end) if plan is not start)
        reached, reaching = set(ahead), set(behind)
        while ahead and behind:
            for queue, seen, step, others in (
                (ahead, reached, self.dag.successors, reaching),
                (behind, reaching, self.dag.predecessors, reached),
            ):
                plan = queue.popleft()
                if plan in others:
                    return plan
                queue.extend(neighbour for neighbour in step(plan) if neighbour not in seen)
                seen.update(step(plan))
        return None

    def _commit(self, merged: Plan, parts: tuple[Plan, Plan]) -> None:
        self.parts[merged] = parts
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
        position = self.merger.position
        return list(nx.lexicographical_topological_sort(self.dag, lambda plan: position[plan.writes[-1]]))

    def settle(self, plan: Plan) -> list[Trial]:
        """Tunes a plan. Its last merge is undone if the allocator refuses it, or the time model does."""
        try:
            whole = self.tuner.tune(plan, self.merger.read_only_by(self.members[plan], plan))
        except PlanError as error:
            if plan not in self.parts:
                raise too_large(plan.writes[0], error) from None
            self._blame(plan, f"as one kernel, {error}")
            return [trial for part in self._halves(plan) for trial in self.settle(part)]
        parts = self.parts.get(plan, ())
        if parts and whole.us > sum(part.estimate_us for part in parts) + _allowance(parts):
            apart = [trial for part in self._halves(plan) for trial in self.settle(part)]
            if (total := sum(trial.us for trial in apart)) + _allowance(parts) < whole.us:
                self._blame(
                    plan, f"one kernel is modelled at {whole.us:.1f} us, and apart they take {total:.1f} us"
                )
                return self._rejoin(apart)
        self.members[whole.plan] = self.members[plan]
        return [whole]

    def _rejoin(self, apart: list[Trial]) -> list[Trial]:
        """Vector plans that were cut from one kernel in turn can still share a launch with each other."""
        *before, first, second = apart
        units = {*first.plan.units, *second.plan.units}
        if not before or units != {Unit.VECTOR} or not set(first.plan.writes).isdisjoint(second.plan.reads):
            return apart
        members = [*self.members[first.plan], *self.members[second.plan]]
        try:
            plan = self.merger.plan(dict.fromkeys(members))
            joined = self.tuner.tune(plan, self.merger.read_only_by(members, plan))
        except PlanError:
            return apart
        self.members[joined.plan] = members
        return [*before, joined] if joined.us < first.us + second.us + LAUNCH_WORTH_US else apart

    def _halves(self, plan: Plan) -> tuple[Plan, Plan]:
        first, second = self.parts[plan]
        destroyed = {self.merger.overwrites.get(node) for node in first.writes}
        in_order = set(second.writes).isdisjoint(first.reads) and destroyed.isdisjoint(second.reads)
        return (first, second) if in_order else (second, first)

    def _blame(self, plan: Plan, reason: str) -> None:
        first, second = self._halves(plan)
        edges = ((read, node) for node in self.members[second] for read in self.singles[node].reads)
        self.reasons.update((edge, reason) for edge in edges if edge[0] in first.writes)

    def explain(self, plans: tuple[Plan, ...], across_ops: bool) -> tuple[Refusal, ...]:
        """A reason for each value that one kernel hands to another."""
        refusals = []
        writer = {node: number for number, plan in enumerate(plans) for node in plan.writes}
        for number, plan in enumerate(plans):
            for node in plan.nodes:
                for read in self.singles[node].reads if node in self.singles else ():
                    if read in writer and read in plan.reads:
                        tried = across_ops or read.origin is node.origin
                        reason = self.reasons.get((read, node), _CYCLE) if tried else "fusion is off"
                        ends = read.origin.parts[-1], node.origin.parts[0]
                        refusals.append(Refusal(*ends, reason, (writer[read], number)))
        return tuple(dict.fromkeys(refusals))
