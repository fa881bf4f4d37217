"""Restarts the reference from values that another run really computed, so that a tie cannot spread.

A tie that falls the other way moves a value by a whole step. That tips further steps, and after a few layers
two right runs of a quantised network differ everywhere. So at each value that the other run kept, the
reference takes over the elements that rounding explains, and the trials start afresh. An element that
rounding does not explain is never taken over: the reference keeps its own, and the outputs then differ.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ascforge.ir import ops
from ascforge.ir.dtypes import Array, Shape
from ascforge.ir.graph import Graph, Node, Origin
from ascforge.runtime.diff import compare
from ascforge.runtime.diff.trials import Arithmetic, Sample, rounds_to_whole, run_trials
from ascforge.runtime.launch import Launch

PAIRS = range(8)
_PROBES = 256
_RESEMBLANCE = 0.2
"""A stored tensor stands for a value if they differ by less than this share of that value's variation."""
_MOST_AXES = 6

Find = Callable[[Node, Array], Array | None]
"""Given a node and its value in the reference, its value in the other run, if that is known."""


@dataclass(frozen=True)
class Departure:
    """A value that the other run computed otherwise, beyond rounding, from the same operands."""

    node: Node
    ours: Array
    theirs: Array
    allowed: Array
    wrong: Array


def quantises(graph: Graph) -> bool:
    """Whether what it rounds to whole numbers goes on into a sum."""
    stepped: set[Node] = set()
    for node in graph.nodes:
        if rounds_to_whole(node) or not stepped.isdisjoint(node.inputs):
            stepped.add(node)
    schemas = (ops.lookup(node.op) for node in stepped)
    return any(schema.sums or schema.kind in (ops.Kind.COMPOSITE, ops.Kind.LOOP) for schema in schemas)


def restarted(
    graph: Graph,
    inputs: Mapping[str, Array],
    arithmetic: Arithmetic,
    find: Find,
    excuse: Callable[[Departure], bool] = lambda departure: False,
) -> dict[str, Sample]:
    """The outputs, as they follow from the other run's values. `excuse` may accept a departure after all."""

    def restart(node: Node, sample: Sample) -> Sample:
        theirs = find(node, sample.value)
        if theirs is None:
            return sample
        share = compare.ELEMENT_SHARE.get(node.dtype, 0.0)
        allowed = sample.spread(PAIRS) + compare.magnitude(sample.value) * share
        wrong = compare.distance(theirs, sample.value) > allowed
        if wrong.any() and not excuse(Departure(node, sample.value, theirs, allowed, wrong)):
            theirs = np.where(wrong, sample.value, theirs.astype(sample.value.dtype))
        return Sample.exactly(theirs.astype(sample.value.dtype, copy=False), PAIRS)

    return run_trials(graph, inputs, arithmetic, PAIRS, restart)


class StoredValues:
    """What the kernels stored. Rewrites rename, transpose and pad it, so it is known by its op and values."""

    def __init__(self, model: Graph) -> None:
        self._model = model
        self._by_op: dict[Origin, list[Array]] = defaultdict(list)

    def add(self, launch: Launch) -> None:
        for name, node in launch.kernel.reference.outputs.items():
            while node.op == "copy" or ops.is_view(node):
                node = node.inputs[0]
            if node.inputs:
                self._by_op[node.origin.parts[-1]].append(launch.outputs[name])

    def find(self, node: Node, value: Array) -> Array | None:
        """Only an op's result is looked for: its inner values are too like it to be told apart."""
        later = self._model.users(node)
        if not value.size or not later or all(user.origin is node.origin for user in later):
            return None
        stored = self._by_op.get(node.origin.parts[-1], [])
        views = [view for array in stored for view in _layouts(array, value.shape)]
        if not views:
            return None
        places = np.random.default_rng(0).integers(value.size, size=_PROBES)
        ours = value.flat[places].astype(np.float64)
        finite = np.isfinite(ours)
        places, ours = places[finite], ours[finite]
        if not ours.size:
            return None
        gaps = [np.minimum(compare.distance(x.flat[places], ours), np.ptp(ours) or 1).mean() for x in views]
        variation = np.abs(ours - ours.mean()).mean()
        return views[int(np.argmin(gaps))] if min(gaps) < _RESEMBLANCE * variation else None


def _layouts(stored: Array, shape: Shape) -> Iterator[Array]:
    """Each way in which `stored` could hold this shape: axes in any order, the last one padded."""
    extents = [extent for extent in shape if extent != 1] or [1]
    if len(extents) > _MOST_AXES:
        return
    for order in itertools.permutations(range(len(extents))):
        *outer, last = (extents[axis] for axis in order)
        pitch, rest = divmod(stored.size, math.prod(outer))
        if not rest and pitch >= last:
            yield stored.reshape(*outer, pitch)[..., :last].transpose(np.argsort(order)).reshape(shape)
