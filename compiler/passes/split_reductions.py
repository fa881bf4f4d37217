"""Splits a long reduction with few results in two, so that every core gets a part of it."""

import math

from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops.reductions import identity
from ascforge.ir.sizes import typical
from ascforge.ir.target import Target
from ascforge.ir.value import Value

_LONG = 2**17
"""A core gets through fewer terms than these in about the time of another launch."""
_LINE_BYTES = 512
"""Cores that share out neighbouring results more finely than this pay for every short burst."""
_FEWEST_TERMS = 64
_MOST_PARTS = 1024
"""These two keep the partial results few beside the terms."""
_WELL_USED = 0.85


def split_reductions(graph: Graph, target: Target) -> Graph:
    """
    %1: f32[1] = reduce_sum(%0: f32[4800000])    ->    %1: f32[48,1] = reduce_sum(reshape(%0))
                                                       %2: f32[1] = reduce_sum(%1)
    """
    cores = target.vector_cores

    def split(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if (schema := ops.schema_of(node)).kind is not ops.Kind.REDUCE:
            return None
        x, axes = operands[0], node.attrs["axes"]
        shape, results = typical((x.shape, node.type.size))
        if math.prod(shape) < _LONG or not axes:
            return None
        columns, terms = math.prod(shape[max(axes) + 1 :]), math.prod(shape) // results
        rows = results // columns
        shares = rows * ceil_div(columns * x.dtype.size, _LINE_BYTES)
        if shares > cores // 4 or math.prod(shape) < shares * _LONG:
            return None
        even = ((axis, _even_parts(x.shape[axis], terms, rows, cores)) for axis in axes)
        axis, count = next((choice for choice in even if choice[1]), (max(axes, key=shape.__getitem__), 0))
        # Padded parts cannot share a kernel with other readers of the terms, so they are a last resort.
        if not count and results > cores // 4:
            return None
        assert schema.call is not None
        parts = _cut(
            x.widen(), axis, count or min(cores // rows, shape[axis]), identity(schema.call, x.dtype)
        )
        partial = parts.op(node.op, axes=tuple(other + (other >= axis) for other in axes))
        return partial.op(node.op, axes=(axis,)).reshape(node.shape).cast(node.dtype)

    return rewrite(graph, split)


def _even_parts(extent: int, terms: int, rows: int, cores: int) -> int:
    """The smallest divisor of `extent` that uses the cores well, or else one that uses half of them, or 0."""

    def use(count: int) -> float:
        return min(count * rows / round_up(count * rows, cores), _WELL_USED)

    most = max(min(terms // _FEWEST_TERMS, _MOST_PARTS), 1)
    best = max((count for count in range(1, most + 1) if extent % count == 0), key=use)
    return best if use(best) >= 1 / 2 else 0


def _cut(x: Value, axis: int, count: int, neutral: float) -> Value:
    """Makes two axes of one, the first `count` long."""
    extent = x.shape[axis]
    length = ceil_div(extent, count)
    padded = x.pad([(0, count * length - extent if other == axis else 0) for other in range(x.rank)], neutral)
    return padded.reshape((*x.shape[:axis], count, length, *x.shape[axis + 1 :]))
