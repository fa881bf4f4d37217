"""Swaps neighbouring elements by shifts, as interleaved rotary embeddings do, so that it fuses."""

import numpy as np

from ascforge.compiler.tiling.strided import resolve
from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.dtypes import Shape
from ascforge.ir.graph import Graph, Node
from ascforge.ir.sizes import is_fixed
from ascforge.ir.value import Value


def swap_by_shifts(graph: Graph) -> Graph:
    """
    %1 = neg(%0[1::2])                          %1 = neg(pad(%0)[1:])
    %2 = reshape(concat(%1, %0[0::2]))    ->    %2 = select(even, %1, pad(%0)[:-1])

    The reshape of such a concat is not affine, so it would be stored, in rows of two elements.
    """

    def rule(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if not _joins_pairs(node):
            return None
        even, odd = (_spread(part, at, node.shape) for at, part in enumerate(operands[0].operands))
        if even is None or odd is None:
            return None
        return builder.const(np.arange(node.shape[-1]) % 2 == 0).select(even, odd)

    return rewrite(graph, rule) if any(map(_joins_pairs, graph.nodes)) else graph


def _joins_pairs(node: Node) -> bool:
    if node.op != "reshape" or (pairs := node.inputs[0]).op != "concat" or pairs.type.rank < 2:
        return False
    joined = is_fixed(pairs.shape[-2]) and node.shape == (*pairs.shape[:-2], 2 * pairs.shape[-2])
    return joined and len(pairs.inputs) == 2 and all(part.shape[-1] == 1 for part in pairs.inputs)


def _spread(part: Value, at: int, shape: Shape) -> Value | None:
    """A value of `shape` whose every second element from `at` on is the part's, if it is read that way."""
    node = part.node
    if ops.schema_of(node).kind is ops.Kind.ELEMENTWISE:
        first, *scalars = part.operands
        source = None if any(x.rank for x in scalars) else _spread(first, at, shape)
        return source and source.op(node.op, *scalars, **node.attrs)
    view = resolve(node)
    flat = view and view.reshape((node.type.size,))
    if not flat or flat.strides != (2,) or flat.base.type.size != 2 * node.type.size:
        return _spread(part.operands[0], at, shape) if node.op == "reshape" else None
    x, shift = Value(part.builder, flat.base).reshape(shape), flat.offset - at
    widths = [*((0, 0) for _ in shape[1:]), (max(-shift, 0), max(shift, 0))]
    return x.pad(widths).slice(x.rank - 1, max(shift, 0), shape[-1])
