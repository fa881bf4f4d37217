"""Cuts a graph over large tensors into smaller graphs, so that a check needs little memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ascforge.ir import ops
from ascforge.ir.dtypes import Array, Shape, TensorType
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops import Kind
from ascforge.runtime.reference import expansion, subgraph

SLAB_ELEMENTS = 2**18
_WHOLE_ELEMENTS = 4 * SLAB_ELEMENTS
"""A value up to this size is not worth cutting, and may be computed again for each slab."""

Slices = tuple[slice, ...]
_Axes = dict[Node, set[int | None]]
"""For each node, the axes along which its readers cut it. None is a reader that needs all of it."""


@dataclass(frozen=True)
class Slab:
    graph: Graph
    inputs: Mapping[str, Array]
    regions: Mapping[str, Slices]
    """Where each of its outputs lies in the whole graph's."""


class _SlabAxis(NamedTuple):
    number: int
    parts: int

    def region(self, node: Node, axis: int | None) -> Slices:
        if axis is None:
            return ()
        start, stop = (node.shape[axis] * (self.number + end) // self.parts for end in (0, 1))
        return (*(slice(0, None),) * axis, slice(start, stop))


def part(array: Array, region: Slices) -> Array:
    return array[region] if region else np.asarray(array)


def slabs(graph: Graph, inputs: Mapping[str, Array]) -> Iterator[Slab]:
    """Together they give every output once. A graph that is small, or cannot be cut, is one slab.

    y = softmax(x: f32[4096,2560])    ->    40 times  y[i:j] = softmax(x[i:j])
    """
    largest = max((node.type.size for node in graph.nodes if node.inputs), default=0)
    parts = math.ceil(largest / SLAB_ELEMENTS)
    large = graph.outputs if largest > _WHOLE_ELEMENTS else {}
    chosen = {name: _choose_axis(graph, node, parts) for name, node in large.items()}
    cut = {name: axis for name, axis in chosen.items() if axis is not None}
    if whole := {name: node for name, node in graph.outputs.items() if name not in cut}:
        yield Slab(subgraph(graph, whole) if cut else graph, inputs, dict.fromkeys(whole, ()))
    if cut:
        axes = _carry_back(graph, [(graph.outputs[name], axis) for name, axis in cut.items()])
        parts = _count_parts(axes, parts)
        given = {node: inputs[name] for name, node in graph.inputs.items()}
        given |= {node: np.asarray(node.data) for node in axes if node.is_constant}
        for number in range(parts):
            yield _slab(graph, given, cut, axes, _SlabAxis(number, parts))


def _choose_axis(graph: Graph, output: Node, parts: int) -> int | None:
    """The outermost of those that give the most slabs."""
    counts = {}
    for axis in range(output.type.rank):
        axes = _carry_back(graph, [(output, axis)])
        if all(
            None not in cuts or not x.inputs or x.type.size <= _WHOLE_ELEMENTS for x, cuts in axes.items()
        ):
            counts[axis] = _count_parts(axes, parts)
    return max((axis for axis in counts if counts[axis] > 1), key=counts.__getitem__, default=None)


def _count_parts(axes: _Axes, wanted: int) -> int:
    """Where a reshape joins axes, each of them must be cut at the same elements."""
    extents = (node.shape[axis] for node, cuts in axes.items() for axis in cuts if axis is not None)
    common = math.gcd(*(distinct := set(extents)))
    if len(distinct) == 1:
        return min(wanted, common)
    return next((count for count in range(wanted, common) if common % count == 0), common)


def _carry_back(graph: Graph, results: list[tuple[Node, int]]) -> _Axes:
    axes: _Axes = defaultdict(set)
    for node, axis in results:
        axes[node].add(axis)
    for node in reversed(graph.nodes):
        for cut in list(axes.get(node, ())):
            sources = _operand_axes(node, cut)
            if sources is None:
                axes[node].add(None)
            for operand, source in zip(node.inputs, sources or [None] * len(node.inputs), strict=True):
                axes[operand].add(source)
    return axes


def _operand_axes(node: Node, axis: int | None) -> list[int | None] | None:
    """The axis of each operand that is cut with this one, or None if the op cannot be computed in parts."""
    if axis is None or not node.inputs:
        return [None] * len(node.inputs)
    kind, rank, first = ops.lookup(node.op).kind, node.type.rank, node.inputs[0]
    aligned = [
        own if (own := axis - rank + x.type.rank) >= 0 and x.shape[own] == node.shape[axis] else None
        for x in node.inputs
    ]
    if kind is Kind.COMPOSITE:
        parts = expansion(node)
        found = _carry_back(parts, [(parts.outputs["result"], axis)])
        if any(_operand_axes(x, cut) is None for x, cuts in found.items() for cut in cuts):
            return None
        cuts = [found[x] for x in parts.inputs.values()]
        return [cut.pop() for cut in cuts] if all(len(cut) == 1 for cut in cuts) else None
    if kind in (Kind.ELEMENTWISE, Kind.REDUCE):
        return aligned
    match node.op:
        case "broadcast":
            return aligned
        case "transpose":
            return [node.attrs["perm"][axis]]
        case "reshape":
            outer = math.prod(node.shape[:axis])
            same = (i for i, n in enumerate(first.shape) if n > 1 and math.prod(first.shape[:i]) == outer)
            return None if (source := next(same, None)) is None else [source]
        case "slice" if aligned[0] is not None and node.attrs["steps"][axis] == 1:
            return aligned
        case "pad" if not any(node.attrs["widths"][axis]):
            return aligned
        case "concat" if axis != node.attrs["axis"]:
            return aligned
        case "window" if axis < first.type.rank and axis not in node.attrs["axes"]:
            return [axis]
        case "matmul" | "cube_matmul" | "cube_matmul_i8" if axis < rank - 1:
            return aligned if axis < rank - 2 else [aligned[0], *[None] * (len(aligned) - 1)]
        case "conv" | "cube_conv" | "conv_transpose" if axis == 0:
            return [0, *[None] * (len(aligned) - 1)]
    return None


def _slab(
    graph: Graph, given: Mapping[Node, Array], cut: Mapping[str, int], axes: _Axes, which: _SlabAxis
) -> Slab:
    new: dict[tuple[Node, int | None], Node] = {}
    sources: dict[str, Node] = {}
    arrays: dict[str, Array] = {}
    for node in graph.nodes:
        for axis in sorted(axes.get(node, ()), key=lambda axis: -1 if axis is None else axis):
            region = which.region(node, axis)
            shape = _shape_of(region, node.shape)
            made = replace(node, type=TensorType(node.dtype, shape))
            if node.is_constant:
                made = replace(made, attrs={"value": part(given[node], region)})
            elif not node.inputs:
                name = str(len(sources))
                sources[name], arrays[name] = made, part(given[node], region)
            elif (operands := _operand_axes(node, axis)) is not None:
                attrs = {**node.attrs, "shape": shape} if "shape" in node.attrs else node.attrs
                read = tuple(new[pair] for pair in zip(node.inputs, operands, strict=True))
                made = replace(made, inputs=read, attrs=attrs)
            else:
                starts = (*(each.start for each in region), *(0,) * (len(shape) - len(region)))
                attrs = {"starts": starts, "steps": (1,) * len(shape), "shape": shape}
                made = replace(made, op="slice", inputs=(new[node, None],), attrs=attrs)
            new[node, axis] = made
    outputs = {name: new[graph.outputs[name], axis] for name, axis in cut.items()}
    regions = {name: which.region(graph.outputs[name], axis) for name, axis in cut.items()}
    return Slab(Graph(graph.name, new.values(), sources, outputs, {}), arrays, regions)


def _shape_of(region: Slices, shape: Shape) -> Shape:
    return (*(len(range(n)[each]) for each, n in zip(region, shape, strict=False)), *shape[len(region) :])
