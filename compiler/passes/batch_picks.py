"""Gives each picked matrix a product of its own, where the model has put several side by side."""

import math

from ascforge.compiler.tiling.strided import resolve
from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.dtypes import dense_strides
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops import view_chain
from ascforge.ir.sizes import is_fixed, upper
from ascforge.ir.value import Value

_SMALLEST_MATRIX = 4096
"""Smaller entries, such as an embedding's rows, are better copied together."""


def batch_picks(graph: Graph) -> Graph:
    """An einsum such as `tk,enk->ten` makes one wide matrix of all the experts, which would take a copy.

    %3 = matmul(%0, reshape(transpose(%2: [2,N,K])): [K,2N])   ->   %3 = matmul(%0, transpose(%2): [2,K,N])
                                                                    %4 = reshape(transpose(%3))
    """

    def split(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if not (columns := _columns_of_one(node)):
            return None
        (a, b), (*batch, terms, width) = operands, node.inputs[1].shape
        apart = (*batch, width // columns)
        view = resolve(b.reshape((*batch, terms, apart[-1], columns)).move_axis(b.rank - 1, b.rank - 2).node)
        if view is None or view.offset or view.base.type.size != b.type.size:
            return None
        steps = (stride * terms * columns for stride in dense_strides(apart))
        if any(
            n != 1 and step != stride for n, step, stride in zip(apart, steps, view.strides, strict=False)
        ):
            return None
        picked = Value(builder, view.base)
        if view.strides[-2:] == (1, terms):
            matrices = picked.reshape((*apart, columns, terms)).move_axis(b.rank, b.rank - 1)
        elif view.strides[-2:] == (columns, 1):
            matrices = picked.reshape((*apart, terms, columns))
        else:
            return None
        product = a.reshape((*a.shape[:-2], 1, *a.shape[-2:])).op("matmul", matrices, **node.attrs)
        return product.move_axis(product.rank - 3, product.rank - 2).reshape(node.shape)

    return rewrite(graph, split) if any(map(_columns_of_one, graph.nodes)) else graph


def _columns_of_one(node: Node) -> int:
    """Those of one picked matrix, if a matmul's right operand may hold several. Otherwise 0."""
    if node.op != "matmul" or not is_fixed(node.inputs[1].shape[-2:]):
        return 0
    source, (terms, width) = view_chain(node.inputs[1])[0], node.inputs[1].shape[-2:]
    while ops.schema_of(source).kind is ops.Kind.ELEMENTWISE:
        source = view_chain(max(source.inputs, key=lambda operand: upper(operand.type.size)))[0]
    if source.op != "gather" or source.attrs["axis"] or not is_fixed(source.inputs[0].shape):
        return 0
    entry = math.prod(source.inputs[0].shape[1:])
    whole = entry >= _SMALLEST_MATRIX and entry % terms == 0 and width % (entry // terms) == 0
    return entry // terms if whole and terms < entry < terms * width else 0
