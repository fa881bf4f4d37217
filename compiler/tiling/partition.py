"""Tile partitioning: a plan for each op, before anything is fused."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from ascforge.compiler.tiling.attention import Attention
from ascforge.compiler.tiling.indexed import indexed_work
from ascforge.compiler.tiling.inline import NotAffineError
from ascforge.compiler.tiling.loop import RolledLoop
from ascforge.compiler.tiling.plan import Plan, PlanError, Schedule, Tiling, Work, outline_of
from ascforge.compiler.tiling.right_operand import with_right_operand
from ascforge.compiler.tiling.search import Chain
from ascforge.ir import ops
from ascforge.ir.dtypes import Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops import view_chain
from ascforge.ir.target import Target
from ascforge.ir.tile.program import TileProgram


def partition(graph: Graph, target: Target) -> Schedule:
    """
    %1 = transpose(%0)
    %2 = exp(%1)          ->    vector [64,4096] in tiles of [8,512] on 48 cores: transpose, exp

    A view belongs to the plans that read through it. It gets one of its own only when it is an
    output, or when its reader needs it in global memory.
    """
    position = {node: number for number, node in enumerate(graph.nodes)}
    plans: dict[Node, Plan] = {}
    planner = Planner(graph.names, target)
    stored_views: set[Node] = set()
    pending = [node for node in graph.nodes if node.inputs and (graph.is_output(node) or not _is_free(node))]
    while pending:
        node = pending.pop()
        try:
            nodes = sorted(_with_views(node, stored_views), key=position.__getitem__)
            plans[node] = planner.plan([nodes], [node])
        except NotAffineError as error:
            stored_views.add(error.node)
            pending += [node, error.node]
        except PlanError as error:
            raise too_large(node, error) from None
    return Schedule(graph, tuple(plans[node] for node in graph.nodes if node in plans))


class Planner:
    """Searches once for all the groups of nodes that do the same work, as a network's repeated layers do."""

    def __init__(self, names: Mapping[Node, str], target: Target) -> None:
        self.names, self.target = names, target
        self.known: dict[Hashable, tuple[Plan | PlanError, dict[Node, int]]] = {}

    def plan(
        self, groups: Sequence[Sequence[Node]], writes: Sequence[Node], right: Sequence[Node] = ()
    ) -> Plan:
        """Each group is one stage, in graph order: vector ops, or a product with the views of its operands.

        `right` is the ops that make a product's right operand, or attention's operands.
        """
        nodes = tuple(dict.fromkeys(node for group in (right, *groups) for node in group))
        outline, numbers = outline_of(nodes)
        key = outline, *(tuple(map(numbers.get, part)) for part in (writes, right, *groups))
        if key not in self.known:
            try:
                plan = Plan.first(nodes, writes, _work(groups, writes, right), self.names, self.target)
            except PlanError as error:
                self.known[key] = error, numbers
                raise
            self.known[key] = plan, numbers
            return plan
        (found, theirs), ours = self.known[key], list(numbers)
        if isinstance(found, NotAffineError):
            raise NotAffineError(str(found), ours[theirs[found.node]])
        if isinstance(found, PlanError):
            raise PlanError(str(found))
        reads = tuple(ours[theirs[node]] for node in found.reads)
        work = _WorkOnDemand(lambda: _work(groups, writes, right))
        return replace(found, nodes=nodes, reads=reads, writes=tuple(writes), work=work, pattern=found)


def _work(groups: Sequence[Sequence[Node]], writes: Sequence[Node], right: Sequence[Node]) -> Work:
    if ops.is_indexed(writes[-1]):
        return indexed_work(groups[0])
    first = ops.lookup(groups[0][-1].op)
    planner = RolledLoop if first.kind is ops.Kind.LOOP else Attention if first.tiled_whole else Chain
    work: Work = planner.of(groups, writes)
    if right and isinstance(work, Attention):
        return work.taking_in(right)
    return with_right_operand(right, work) if right and isinstance(work, Chain) else work


class _WorkOnDemand(Work):
    """Most plans are merged into larger ones before anything looks inside them."""

    def __init__(self, build: Callable[[], Work]) -> None:
        self._work = cache(build)

    @property
    def space(self) -> Shape:
        return self._work().space

    @property
    def names(self) -> Mapping[Node, str]:
        return self._work().names

    def tile(self, tiling: Tiling) -> Shape:
        return self._work().tile(tiling)

    def program(self, tiling: Tiling) -> TileProgram:
        return self._work().program(tiling)

    def rank(self, target: Target, ub_bytes: int, *, thorough: bool) -> Sequence[tuple[float, Tiling]]:
        return self._work().rank(target, ub_bytes, thorough=thorough)


def too_large(node: Node, error: PlanError) -> AscforgeError:
    return AscforgeError(
        f"no tile of {node.type} fits: {error}; allow more UB, or make the op smaller",
        f"{node.origin.where}: {node.origin.op}",
    )


def _is_free(node: Node) -> bool:
    """Whether it takes no instruction to repeat it for each reader."""
    return ops.is_view(node) or ops.schema_of(node).immediate


def _with_views(node: Node, stored: set[Node]) -> set[Node]:
    """The cube's loads always go through the views."""
    if ops.lookup(node.op).on_cube:
        return {node, *(view for operand in node.inputs for view in view_chain(operand)[1:])}
    nodes = {node}
    for operand in node.inputs:
        while _is_free(operand) and operand not in stored:
            nodes.add(operand)
            operand = operand.inputs[0]
    return nodes
