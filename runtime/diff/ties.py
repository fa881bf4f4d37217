"""Looks for a way to break a model's ties under which it gives a certain output.

A tie is an element whose operand lies within its last bits of a step, so that either side is right. Once
broken, it can move every element after it, as through a norm, and intervals then say nothing. Here each tie
takes one side, and the rest of the model is evaluated as it stands.
"""

from collections.abc import Iterator, Mapping

import networkx as nx
import numpy as np

from ascforge.ir import ops
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node
from ascforge.runtime.diff import compare
from ascforge.runtime.diff.bounds import SLIGHT, bound_node
from ascforge.runtime.diff.interval import Interval
from ascforge.runtime.reference import evaluate_node, interpret

_MAX_TRIALS = 512
_MAX_ELEMENTS = 2**26
_MAX_WORK = 2**31
"""Elements evaluated over all trials. It is no time limit, so the verdict is the same on a slow machine."""
_TERMS_PER_ELEMENT = 32
"""A product sums about this many terms in the time of one element of another op."""
_VALUES_PER_FLIP = 3
"""With about as many flips as there are numbers to explain, some choice of them would fit a fault too."""


def can_give(
    model: Graph, inputs: Mapping[str, Array], name: str, goal: Array, tolerance: float, *, flush: bool
) -> bool:
    """Whether a choice of ties was found that puts every element of the output `name` close to `goal`."""
    output = model.outputs[name]
    needed = nx.ancestors(model.dag, output) | {output, *model.inputs.values()}
    graph = Graph(model.name, (n for n in model.nodes if n in needed), model.inputs, {name: output}, {})
    elements = sum(node.type.size for node in graph.nodes if node.inputs)
    if elements > _MAX_ELEMENTS or not any(map(_is_step, graph.nodes)):
        return False
    search = _Search(
        graph, inputs, goal, tolerance, min(_MAX_TRIALS, _MAX_WORK // sum(map(_work, graph.nodes)))
    )

    def settled(node: Node, operands: list[Interval]) -> Interval:
        if search.is_over:
            return Interval.exactly(search.values[node])
        bound = bound_node(node, operands, flush, SLIGHT)
        if not _is_step(node):
            return bound
        search.break_ties(node, list(_ties(node, bound, operands)))
        return Interval.exactly(search.values[node])

    with np.errstate(all="ignore"):
        interpret(graph, {key: Interval.exactly(array) for key, array in inputs.items()}, settled)
    return search.has_arrived


def _work(node: Node) -> int:
    if not node.inputs or ops.lookup(node.op).kind is not ops.Kind.CUBE:
        return max(node.type.size, 1) if node.inputs else 0
    x, w = node.inputs[:2]
    terms = x.shape[-1] if node.op == "matmul" else w.type.size // max(node.shape[1], 1)
    return node.type.size * (1 + terms // _TERMS_PER_ELEMENT)


def _is_step(node: Node) -> bool:
    if not node.inputs or not node.inputs[0].dtype.is_float:
        return False
    schema = ops.lookup(node.op)
    rounds = node.op == "sign" or (schema.call or "").startswith("CAST_")
    return schema.kind is ops.Kind.ELEMENTWISE and (rounds or not node.dtype.is_float)


def _ties(node: Node, bound: Interval, operands: list[Interval]) -> Iterator[tuple[int, Array]]:
    """The flat index and the other side of each.

    An operand in doubt by more than an output may be makes no tie, since a fault could hide in that.
    """
    tied = compare.departs(bound.low, bound.high)
    if 2 * tied.sum() >= tied.size:
        return
    for source, operand in zip(node.inputs, operands, strict=True):
        tolerance = compare.output_share([source.dtype]) * compare.largest_finite(operand.value)
        tied = tied & ~compare.departs(operand.low, operand.high, tolerance)
    for index in np.flatnonzero(tied)[:_MAX_TRIALS].tolist():
        ends = (bound.low.flat[index], bound.high.flat[index])
        yield from ((index, end) for end in ends if end != bound.value.flat[index])


class _Search:
    """Greedy: a tie changes sides if that brings the output nearer to the goal."""

    def __init__(
        self, graph: Graph, inputs: Mapping[str, Array], goal: Array, tolerance: float, trials: int
    ) -> None:
        self.graph, self.goal, self.tolerance, self.trials = graph, goal, tolerance, trials
        (self.output,) = graph.outputs.values()
        given = {node: inputs[name] for name, node in graph.inputs.items()}
        self.values = _evaluated([node for node in graph.nodes if node not in given], given)
        self.misfit = self._misfit(self.values)
        unexplained = goal[compare.departs(self.values[self.output], goal, tolerance)]
        self.spare_flips = np.unique(unexplained.astype(np.float64)).size // _VALUES_PER_FLIP

    @property
    def has_arrived(self) -> bool:
        return self.misfit == (0, 0)

    @property
    def is_over(self) -> bool:
        return self.has_arrived or self.trials <= 0

    def break_ties(self, step: Node, ties: list[tuple[int, Array]]) -> None:
        """One tie can mask another, so after any gain they are all tried again, back as well as forth."""
        descendants = nx.descendants(self.graph.dag, step)
        later = [node for node in self.graph.nodes if node in descendants]
        usual, gained = self.values[step], True
        while gained:
            gained = False
            for index, side in ties:
                if self.is_over:
                    return
                trial = self.values[step].copy()
                trial.flat[index] = usual.flat[index] if trial.flat[index] == side else side
                flips = int(trial.flat[index] != usual.flat[index])
                flips -= int(self.values[step].flat[index] != usual.flat[index])
                if flips <= self.spare_flips and self._keep_if_nearer(later, {**self.values, step: trial}):
                    self.spare_flips -= flips
                    gained = True

    def _keep_if_nearer(self, later: list[Node], values: dict[Node, Array]) -> bool:
        self.trials -= 1
        try:
            values = _evaluated(later, values)
        except AscforgeError:  # that side is an index out of range
            return False
        if (misfit := self._misfit(values)) >= self.misfit:
            return False
        self.values, self.misfit = values, misfit
        return True

    def _misfit(self, values: Mapping[Node, Array]) -> tuple[int, float]:
        """How many wrong elements have no distance to measure, and the summed distance of the others."""
        wrong = compare.departs(values[self.output], self.goal, self.tolerance)
        with np.errstate(all="ignore"):
            gaps = np.abs(values[self.output][wrong].astype(np.float64) - self.goal[wrong].astype(np.float64))
        measured = np.isfinite(gaps) & (gaps > 0)
        return int((~measured).sum()), float(gaps[measured].sum())


def _evaluated(nodes: list[Node], values: dict[Node, Array]) -> dict[Node, Array]:
    for node in nodes:
        values[node] = evaluate_node(node, [values[operand] for operand in node.inputs])
    return values
