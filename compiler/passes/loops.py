"""Readies each loop for its planner, or unrolls it and says why."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from ascforge.compiler.fusion.tune import Tuner
from ascforge.compiler.passes.decompose import expand_composites
from ascforge.compiler.passes.widen_integers import widen_integers
from ascforge.compiler.tiling.loop import RolledLoop
from ascforge.compiler.tiling.plan import Plan, PlanError
from ascforge.compiler.tiling.strided import Strided
from ascforge.ir import ops
from ascforge.ir.builder import Builder, expanded, rewrite
from ascforge.ir.dtypes import DType, dense_strides
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node, Origin
from ascforge.ir.loop_nest import LoopNest
from ascforge.ir.ops.loops import is_loop, nest_of, run_of
from ascforge.ir.target import Target
from ascforge.ir.value import Value

_TRIAL_TRIPS = 3
"""Enough to need every slot, and quick to time."""
_SLOWDOWN = 4
"""A loop has only its rows to share among the cores. It stays one kernel unless that is this much slower."""
_MOST_UNROLLED_FOR_SPEED = 1024


def prepare_loops(graph: Graph, target: Target) -> Graph:
    """
    %2 = loop(%0, %1, nest)    ->    %2 = cast(%1)
                                     %3 = loop(%0, %1, %2, nest)    with primitives for its body, or its trips
    """
    reasons: dict[Hashable, str | None] = {}
    prepared: dict[Hashable, Value] = {}

    def obstacle(node: Node) -> str | None:
        key = repr(node.attrs["nest"]), tuple(x.type for x in node.inputs)
        if key not in reasons:
            reasons[key] = why_unrolled(node, target)
        return reasons[key]

    def prepare(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if not is_loop(node):
            return None
        if run_of(node) not in prepared:  # its results have to share their operands
            prepared[run_of(node)] = _prepared(node, operands)
        first = prepared[run_of(node)]
        return builder.op(node.op, *first.operands, **{**first.node.attrs, "result": node.attrs["result"]})

    graph = unroll_loops(graph, obstacle)
    return rewrite(graph, prepare) if reasons else graph


def unroll_loops(graph: Graph, obstacle: Callable[[Node], str | None]) -> Graph:
    """Those for which `obstacle` gives a reason. That may bring further ones to light."""
    origins: dict[Origin, Origin] = {}

    def unroll(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if not (reason := is_loop(node) and obstacle(node)):
            return None
        note = f"{node.origin.where}: the loop is unrolled because {reason}"
        with builder.at(origins.setdefault(node.origin, replace(node.origin, note=note))):
            try:
                return expanded(node, operands)
            except AscforgeError as error:
                raise AscforgeError(f"it cannot stay rolled because {reason}, and {error.message}") from None

    while any(is_loop(node) and obstacle(node) for node in graph.nodes):
        graph = rewrite(graph, unroll)
    return graph


def why_unrolled(node: Node, target: Target) -> str | None:
    """Plans and lowers the loop on dense operands, as a trial."""
    builder = Builder()
    try:
        with builder.at(node.origin):
            operands = [builder.input(str(n), x.type) for n, x in enumerate(node.inputs)]
            trial = _prepared(node, operands).node
    except AscforgeError as error:
        return f"an op of its body cannot be taken apart ({error.message})"
    nest = nest_of(trial.attrs)
    results = [replace(trial, type=x, attrs={**trial.attrs, "result": n}) for n, x in enumerate(nest.results)]
    views = [Strided(x, x.shape, dense_strides(x.shape)) for x in trial.inputs]
    try:
        short = replace(nest, count=_TRIAL_TRIPS, most=_TRIAL_TRIPS)
        work = RolledLoop.over(short, views, dict(enumerate(results)))
        plan = Plan.first(results, results, work, {}, target)
        Tuner(target).quick_us(plan)
        optional = not nest.lookups and not trial.attrs["sizes"] and nest.most <= _MOST_UNROLLED_FOR_SPEED
        rolled = plan.estimate_us / _TRIAL_TRIPS
        if optional and work.products and rolled > _SLOWDOWN * (unrolled := work.unrolled_us(target)):
            alone = f"{rolled:.0f} us on {plan.program.grid.cores} core(s)"
            return f"a trip is estimated at {alone}, and {unrolled:.0f} us on the whole chip"
    except PlanError as error:
        return str(error)
    return None


def _prepared(node: Node, operands: Sequence[Value]) -> Value:
    nest = nest_of(node.attrs)
    nest, operands = _hoist_casts(replace(nest, body=rewrite(nest.body, _multiply_parts)), operands)
    body = widen_integers(expand_composites(nest.body))
    return operands[0].op(node.op, *operands[1:], **{**node.attrs, "nest": replace(nest, body=body)})


def _multiply_parts(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
    """`concat(x, h) @ w` as a sum of products, since a carried block cannot be joined to another value."""
    if node.op != "matmul" or not node.dtype.is_float:
        return None
    left, right = operands
    if left.node.op != "concat" or left.node.attrs["axis"] != left.rank - 1:
        return None
    starts = itertools.accumulate((part.shape[-1] for part in left.operands), initial=0)
    first, *rest = (
        part.op("matmul", right.slice(right.rank - 2, start, part.shape[-1]), dtype=DType.F32)
        for part, start in zip(left.operands, starts, strict=False)
    )
    return sum(rest, first).cast(node.dtype)


def _hoist_casts(nest: LoopNest, given: Sequence[Value]) -> tuple[LoopNest, list[Value]]:
    """The cube reads its right operand from global memory, so that is converted before the loop."""
    operands, reads = list(given), dict(nest.reads)

    def hoist(builder: Builder, node: Node, values: list[Value]) -> Value | None:
        if node.op != "matmul":
            return None
        chain = [node.inputs[1]]
        while chain[0].op == "cast" or ops.is_view(chain[0]):
            chain.insert(0, chain[0].inputs[0])
        block, casts = chain[0], [step for step in chain if step.op == "cast"]
        if not casts or not block.is_input or not (place := nest.reads.get(block.attrs["name"])):
            return None
        operands.append(functools.reduce(Value.cast, (x.dtype for x in casts), operands[place.tensor]))
        reads[name := f"block{len(reads)}"] = replace(place, tensor=len(operands) - 1)
        right = builder.input(name, replace(block.type, dtype=casts[-1].dtype))
        for view in (step for step in chain[1:] if step not in casts):
            right = builder.replay(view, [right])
        return builder.replay(node, [values[0], right])

    body = rewrite(nest.body, hoist)
    return replace(nest, body=body, reads=reads), operands
