"""Splits a long reduction with few results in two, so that every core gets a part of it."""

import math

from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.expr import ceil_div
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops.reductions import identity
from ascforge.ir.target import Target
from ascforge.ir.value import Value

_LONG = 2**17
"""Terms of one result. A core gets through fewer than these in about the time of another launch."""


def split_reductions(graph: Graph, target: Target) -> Graph:
    """
    %1: f32[1] = reduce_sum(%0: f32[4800000])    ->    %1: f32[48,1] = reduce_sum(reshape(%0))
                                                       %2: f32[1] = reduce_sum(%1)
    """

    def split(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if not node.inputs or (schema := ops.lookup(node.op)).kind is not ops.Kind.REDUCE:
            return None
        x, axes, wanted = operands[0], node.attrs["axes"], target.vector_cores // node.type.size
        if wanted < 4 or math.prod(x.shape[axis] for axis in axes) < _LONG:
            return None
        assert schema.call is not None
        axis = next((axis for axis in axes if x.shape[axis] >= wanted), max(axes, key=x.shape.__getitem__))
        parts = _cut(x.widen(), axis, wanted, identity(schema.call, x.dtype))
        partial = parts.op(node.op, axes=tuple(other + (other >= axis) for other in axes))
        return partial.op(node.op, axes=(axis,)).reshape(node.shape).cast(node.dtype)

    return rewrite(graph, split)


def _cut(x: Value, axis: int, wanted: int, neutral: float) -> Value:
    """Makes two axes of one, the first about `wanted` long. Pads only if no divisor comes near."""
    extent = x.shape[axis]
    count = next((n for n in range(wanted, wanted // 2, -1) if extent % n == 0), min(wanted, extent))
    length = ceil_div(extent, count)
    padded = x.pad([(0, count * length - extent if other == axis else 0) for other in range(x.rank)], neutral)
    return padded.reshape((*x.shape[:axis], count, length, *x.shape[axis + 1 :]))
