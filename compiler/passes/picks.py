"""Finds the values that are constants, or entries of a constant that a run-time index picks."""

import math
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from ascforge.compiler.passes.quantised import apply
from ascforge.ir import ops
from ascforge.ir.constants import Constant
from ascforge.ir.dtypes import Shape
from ascforge.ir.graph import Graph, Node
from ascforge.ir.sizes import is_fixed

_COPYING = (ops.Kind.ELEMENTWISE, ops.Kind.VIEW, ops.Kind.MOVE)


@dataclass(frozen=True)
class Pick:
    """`stack[indices]`, whose leading axes have any shape of the indices' size."""

    stack: Constant
    indices: Node
    stored_bytes: int
    """Of the constants that the model gathers from."""


def find_constants(graph: Graph) -> dict[Node, Constant]:
    """Those that the builder found too large to fold are among them."""
    found: dict[Node, Constant] = {}
    for node in graph.nodes:
        if node.is_constant:
            found[node] = node.data
        elif (
            _is_copying(node) and all(x in found for x in node.inputs) and is_fixed((node.shape, node.attrs))
        ):
            found[node] = apply(node.op, *(found[x] for x in node.inputs), **node.attrs)
    return found


def find_pick(node: Node, constants: dict[Node, Constant]) -> Pick | None:
    """Moves a gather past the work that treats each of its entries alike.

    cast(codes[i]) * scales[i]    ->    (cast(codes) * scales)[i]
    """
    known: dict[Node, Pick | None] = {}

    def visit(value: Node) -> Pick | None:
        if value not in known:
            known[value] = None
            if value not in constants and _is_copying(value):
                known[value] = _gathered(value, constants) if ops.indices_of(value) else lifted(value)
        return known[value]

    def lifted(value: Node) -> Pick | None:
        picks = {x: visit(x) for x in value.inputs if x not in constants}
        kinds = {(pick.indices, pick.stack.shape[0]) if pick else None for pick in picks.values()}
        if len(kinds) != 1 or (kind := kinds.pop()) is None:
            return None
        stacks = {x: pick.stack for x, pick in picks.items() if pick}
        stack = _lift(value, stacks, constants, kind[0].type.size, kind[1])
        stored = sum(pick.stored_bytes for pick in picks.values() if pick)
        return None if stack is None else Pick(stack, kind[0], stored)

    return visit(node)


def _is_copying(node: Node) -> bool:
    return ops.schema_of(node).kind in _COPYING


def _gathered(gather: Node, constants: dict[Node, Constant]) -> Pick | None:
    if gather.op != "gather" or gather.attrs["axis"] or gather.inputs[0] not in constants:
        return None
    return Pick(constants[gather.inputs[0]], gather.inputs[1], gather.inputs[0].type.nbytes)


def _leading(shape: Shape, count: int) -> int | None:
    """The fewest leading axes that hold `count` entries."""
    return next((rank for rank, size in enumerate(accumulate(shape, mul, initial=1)) if size == count), None)


def _lift(
    node: Node, stacks: dict[Node, Constant], constants: dict[Node, Constant], count: int, entries: int
) -> Constant | None:
    """The node's op on whole stacks, if it leaves the axes of the indices alone."""
    lead = _leading(node.shape, count)
    if lead is None or not is_fixed(node.shape[lead:]):
        return None
    rank = node.type.rank
    if node.op == "reshape":
        return apply("reshape", stacks[node.inputs[0]], shape=(entries, *node.shape[lead:]))
    operands = []
    for x in node.inputs:
        shape = (1,) * (rank - x.type.rank) + x.shape
        if shape[:lead] != (node.shape[:lead] if x in stacks else (1,) * lead):
            return None
        source = stacks[x] if x in stacks else constants[x]
        shape = (entries if x in stacks else 1, *shape[lead:])
        if math.prod(shape) != source.size:
            return None
        operands.append(apply("reshape", source, shape=shape))
    if ops.lookup(node.op).kind is ops.Kind.ELEMENTWISE or (node.op == "unpack_int4" and lead < rank):
        return apply(node.op, *operands, **node.attrs)
    untouched = {"perm": tuple(range(lead)), "steps": (1,) * lead, "starts": (0,) * lead}
    if node.op not in ("transpose", "slice", "broadcast", "pad") or any(
        node.attrs[key][:lead] != same for key, same in untouched.items() if key in node.attrs
    ):
        return None
    if node.op == "transpose":
        return apply(node.op, *operands, perm=(0, *(axis - lead + 1 for axis in node.attrs["perm"][lead:])))
    first = {"shape": entries, "starts": 0, "steps": 1, "widths": (0, 0)}
    attrs = {key: (first[key], *x[lead:]) if key in first else x for key, x in node.attrs.items()}
    return apply(node.op, *operands, **attrs)
