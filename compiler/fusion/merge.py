"""Plans the ops of two kernels as one, whichever units they run on."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import networkx as nx

from ascforge.compiler.tiling.attention_operands import ONLY_KEYS
from ascforge.compiler.tiling.chain import NEEDED_ELSEWHERE
from ascforge.compiler.tiling.partition import Planner
from ascforge.compiler.tiling.plan import Plan, PlanError, Schedule
from ascforge.compiler.tiling.right_operand import ONLY_LEFT
from ascforge.ir import ops
from ascforge.ir.graph import Node
from ascforge.ir.isa.sync import CROSS_CORE_IDS
from ascforge.ir.ops import view_chain
from ascforge.ir.sizes import FixedSizeNeeded, typical
from ascforge.ir.target import Target
from ascforge.ir.tile.map import Map

_MAX_NODES = 64
"""Keeps a kernel readable, and the time to compile a long chain linear."""
_STREAMED_BYTES = 2**20


class Merger:
    """Works on members: the nodes that have a plan of their own in the unfused schedule."""

    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.graph = schedule.graph
        self.overwrites = schedule.overwrites
        self.target = target
        self.planner = Planner(self.graph.names, target)
        self.position = {node: number for number, node in enumerate(self.graph.nodes)}
        self.singles = {plan.writes[0]: plan for plan in schedule.plans}
        self.flow: nx.DiGraph[Node] = nx.DiGraph()
        """From each value in global memory to the members that read it."""
        self.flow.add_nodes_from(self.singles)
        self.flow.add_edges_from((read, node) for node, plan in self.singles.items() for read in plan.reads)

    def plan(self, members: Collection[Node]) -> Plan:
        """Raises PlanError with the reason if they cannot be one kernel."""
        if len(members) > 1 and any(map(ops.is_indexed, members)):
            raise PlanError("a scatter, sort, scan or gather from a slab is a kernel of its own")
        writes = [node for node in self._in_order(members) if self._escapes(node, members)]
        right = self._right_operand(members, writes)
        stages = self._stages([node for node in members if node not in right], writes)
        groups = [self._nodes(stage) for stage in stages]
        try:
            plan = self.planner.plan(groups, writes, self._nodes(right))
        except FixedSizeNeeded as error:
            raise PlanError(f"one kernel would need a fixed {' and '.join(map(str, error.dims))}") from error
        for node in self._in_order(self.overwrites.keys() & members):
            if not ops.overwrites(node) and not _loads_in_step(plan, self.overwrites[node], node):
                raise PlanError("one core would overwrite state that another has yet to read")
        return plan

    def earlier_readers(self) -> Iterator[tuple[Node, Node]]:
        """Each member that reads a value, with the one that overwrites that value."""
        for new, old in self.overwrites.items():
            readers = self.flow.successors(old) if old in self.flow else ()
            yield from ((reader, new) for reader in readers if reader is not new)

    def _right_operand(self, members: Collection[Node], writes: Collection[Node]) -> set[Node]:
        """The members that work only towards the one product's right operand, or attention's first three."""
        cubes = [node for node in members if ops.lookup(node.op).on_cube]
        if len(cubes) != 1 or ops.loops.is_loop(cubes[0]):
            return set()
        bases = [view_chain(x)[0] for x in cubes[0].inputs]
        made, stored = (
            (bases[:3], bases[3:]) if ops.schema_of(cubes[0]).tiled_whole else (bases[1:2], bases[::2])
        )
        operands = {x for x in made if x in members}
        flow = self.flow.subgraph(members)
        right = operands.union(*(nx.ancestors(flow, x) for x in operands))
        readers = {
            (node, reader) for node in right for reader in flow.successors(node) if reader not in right
        }
        handed = readers == {(x, cubes[0]) for x in operands} and right.isdisjoint(stored)
        return right if handed and right.isdisjoint(writes) else set()

    def _stages(self, members: Collection[Node], writes: Collection[Node]) -> list[Collection[Node]]:
        """The vector work before each product, the product, and the vector work after the last."""
        if any(map(ops.loops.is_loop, members)):
            if len(set(map(ops.loops.run_of, members))) > 1:
                raise PlanError("a loop runs alone, and reads its operands from global memory")
            return [members]
        cubes = self._in_order(node for node in members if ops.lookup(node.op).on_cube)
        flow = self.flow.subgraph(members)
        stages: list[Collection[Node]] = []
        placed: set[Node] = set()
        for cube in cubes:
            before = nx.ancestors(flow, cube)
            if ops.lookup(cube.op).tiled_whole and (before or len(cubes) > 1):
                raise PlanError(ONLY_KEYS)
            if not before.isdisjoint(view_chain(operand)[0] for operand in cube.inputs[1:]):
                raise PlanError(ONLY_LEFT)
            if not placed <= before:
                raise PlanError("neither product feeds the other")
            stages += [before - placed, [cube]]
            placed |= {*before, cube}
        stages = [stage for stage in (*stages, set(members) - placed) if stage]
        if len(stages) - 1 > CROSS_CORE_IDS // 2:
            raise PlanError(
                f"its {len(stages)} stages would need more than the {CROSS_CORE_IDS} cross-core flags"
            )
        for stage, following in pairwise(stages):
            readers = {reader for node in stage for reader in flow.successors(node)}
            handed = (node for node in stage if not set(following).isdisjoint(flow.successors(node)))
            # A prologue may store other values than the one that it hands on, as a norm does its residual.
            kept = handed if stage is stages[0] else stage
            if not readers <= {*stage, *following} or any(node in writes for node in kept):
                raise PlanError(NEEDED_ELSEWHERE)
        return stages

    def readers(self) -> Iterator[tuple[Node, Iterable[Node]]]:
        """Each value that is read, in the order of its first reader, with all of them."""
        reads = dict.fromkeys(read for plan in self.singles.values() for read in plan.reads)
        return ((read, self.flow.successors(read)) for read in reads)

    def read_only_by(self, members: Collection[Node], plan: Plan) -> frozenset[Node]:
        """The model's large inputs and weights that nothing else reads. Small ones go to every core."""
        large = (node for node in plan.reads if typical(node.type.nbytes) >= _STREAMED_BYTES)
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


def _loads_in_step(plan: Plan, old: Node, new: Node) -> bool:
    """Whether each element of `old` is loaded only once, for the element of `new` that replaces it."""
    if old not in plan.reads:
        return True
    stage, *others = plan.program.stages
    if others or not isinstance(stage, Map) or stage.nest.reductions:
        return False
    nest = stage.nest
    store, *parts = (store for store in nest.stores if store.node is new)
    loads = {load for load in nest.loads if load.node is old}
    return (
        not parts
        and all(load.address == store.address and not (load.guards or load.operands) for load in loads)
        and loads <= set(replace(nest, stores=(store,)).loads)
        and all(other.address.axes <= store.address.axes for other in nest.stores)
    )
