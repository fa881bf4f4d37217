"""Lets the cube add two products in its own sums, where storing them would take longer than joining."""

import math

from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Graph, Node
from ascforge.ir.sizes import is_fixed
from ascforge.ir.target import Target
from ascforge.ir.timing import launch_us
from ascforge.ir.timing.constants import chip_of
from ascforge.ir.value import Value


def sum_products(graph: Graph, target: Target) -> Graph:
    """
    %4 = matmul(%0, %1)
    %5 = matmul(%2, %3)    ->    %6 = matmul(concat(%0, %2), concat(%1, %3))
    %6 = add(%4, %5)

    Some rows of a product count as the product of those rows. Only sums in f32 are joined, as nothing rounds
    them in between, and only of operands that are no constants, which keep the form that they were stored in.
    """
    chosen = {node for node in graph.nodes if node.op == "add" and _gains(graph, node, target)}

    def join(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node not in chosen:
            return None
        (a, b), (c, d) = map(_factors, operands)
        products = [_product(x).origin for x in node.inputs]
        with builder.at(products[0].absorbing(after=[products[1], node.origin])):
            left, right = a.op("concat", c, axis=a.rank - 1), b.op("concat", d, axis=b.rank - 2)
            return left.op("matmul", right, **_product(node.inputs[0]).attrs)

    return rewrite(graph, join) if chosen else graph


def _product(term: Node) -> Node:
    """Beneath a slice of its rows."""
    if term.op != "slice" or term.type.rank < 2 or set(term.attrs["steps"]) != {1}:
        return term
    whole = term.inputs[0]
    return whole if (whole.shape[:-2], whole.shape[-1]) == (term.shape[:-2], term.shape[-1]) else term


def _factors(term: Value) -> tuple[Value, Value]:
    a, b = Value(term.builder, _product(term.node)).operands
    first = term.node.attrs["starts"][-2] if term.node.op == "slice" else 0
    return a.slice(a.rank - 2, first, term.shape[-2]), b


def _gains(graph: Graph, add: Node, target: Target) -> bool:
    first, second = products = [_product(x) for x in add.inputs]
    if add.dtype is not DType.F32 or any(x.op != "matmul" for x in products):
        return False
    covered = {add, *add.inputs, *products}
    if any(graph.is_output(x) or not covered.issuperset(graph.users(x)) for x in covered - {add}):
        return False
    (a, b), (c, d) = first.inputs, second.inputs
    alike = (a.dtype, a.shape[:-2], b.shape[:-2]) == (c.dtype, c.shape[:-2], d.shape[:-2])
    if not alike or not a.dtype.is_float or any(x.shape != add.shape for x in add.inputs):
        return False
    if not is_fixed([x.shape for x in (a, b, c, d)]) or any(x.is_constant for x in (a, b, c, d)):
        return False
    # One result no longer goes to global memory and back, and the operands now do.
    terms = a.shape[-1] + c.shape[-1]
    joined = (math.prod(a.shape[:-2]) * add.shape[-2] * terms + b.type.size + d.type.size) * a.dtype.size
    gain_us = 2 * (add.type.nbytes - joined) / chip_of(target).l2_rate
    return add.inputs[0] is not add.inputs[1] and gain_us > 2 * launch_us(
        target, "vector", target.vector_cores
    )
