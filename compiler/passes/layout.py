"""Keeps tensors in the order in which the cube leaves them, so that transposes cancel."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ascforge.compiler.tiling.product import can_read
from ascforge.compiler.tiling.strided import resolve
from ascforge.ir import ops
from ascforge.ir.affine import reshape_groups
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.dtypes import Shape
from ascforge.ir.graph import Graph, Node
from ascforge.ir.isa.cube_loads import MAX_PITCH
from ascforge.ir.ops import view_chain
from ascforge.ir.ops.cube import multiplies_of
from ascforge.ir.sizes import is_fixed, upper
from ascforge.ir.value import Value

T = TypeVar("T")

_MANY_USES = 1024
"""Products for each element of an operand, from which it is loaded at least four times."""

Order = Shape
"""A value's axes as they lie in memory, outermost first."""
Stored = tuple[Value, Order]
"""A result, computed with its axes in this order."""


def choose_layouts(graph: Graph) -> Graph:
    """Sinks transposes towards the outputs, then copies what the cube cannot read in place.

    %2 = transpose(%1, (0, 3, 1, 2))
    %3 = prelu(%2, slope)               ->   %3 = prelu(%1, transpose(slope))
    %4 = transpose(%3, (0, 2, 3, 1))
    """
    if any(node.op in ("transpose", "window") for node in graph.nodes):
        graph = _sink_transposes(graph)
    return rewrite(graph, _copy_for_cube) if any(map(_is_cube, graph.nodes)) else graph


def _is_cube(node: Node) -> bool:
    return ops.schema_of(node).on_cube


def _copy_for_cube(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
    if not _is_cube(node):
        return None
    readable = [
        next((x for x in _lighter_copies(operand) if can_read(node.op, i, x.node)), None)
        or operand.op("copy")
        for i, operand in enumerate(operands)
    ]
    if node.op == "cube_matmul":
        readable[:2] = (_with_short_rows(node, position, x) for position, x in enumerate(readable[:2]))
    return builder.replay(node, readable)


def _with_short_rows(node: Node, position: int, x: Value) -> Value:
    """Rows too far apart for `Nd2Nz` are loaded one by one. If that happens often, a transpose is faster."""
    view, last = resolve(x.node), x.rank - 1
    if view is None or not view.base.inputs or not is_fixed((node.shape, x.shape, view.strides)):
        return x
    along_k, other = last - position, last - 1 + position
    apart = view.strides[other] > MAX_PITCH >= x.shape[other] > 1 and view.strides[along_k] == 1
    if not apart or multiplies_of(node) < _MANY_USES * x.type.size:
        return x
    turned = x.move_axis(along_k, last - 1).op("copy").move_axis(last - 1, along_k)
    return turned if can_read(node.op, position, turned.node) else x


def _lighter_copies(x: Value) -> Iterator[Value]:
    """`x` as it is, then with a copy beneath the windows and broadcasts that enlarge it."""
    yield x
    chain = view_chain(x.node)
    for at, view in enumerate(chain[1:], 1):
        if view.op == "reshape" and at > 1 and upper(view.type.size) < upper(x.type.size):
            result = Value(x.builder, chain[at - 1]).op("copy")
            for later in chain[at:]:
                result = x.builder.replay(later, [result])
            yield result


def _sink_transposes(graph: Graph) -> Graph:
    after_cube: set[Node] = set()

    def rule(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if _is_cube(node) or not after_cube.isdisjoint(node.inputs):
            after_cube.add(node)
        sink = _sinker(node)
        if sink is None:
            return None
        order = _agree(node, operands, [operand in after_cube for operand in node.inputs])
        stored = sink(node, operands, order) if order else None
        if stored is None:
            return None
        value, order = stored
        if node in graph.names:
            builder.label(value, graph.names[node])
        return value.transpose(_inverse(order))

    return rewrite(graph, rule)


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _pick(items: Sequence[T], order: Order) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def _order_of(value: Value) -> Order:
    """A window's taps count as lying outside the axes that it leaves alone, as they do in its source."""
    node = value.node
    perm = node.attrs["perm"] if node.op == "transpose" else tuple(range(value.rank))
    source = node.inputs[0] if node.op == "transpose" else node
    axes = list(range(value.rank))
    if source.op == "window":
        inner, taps = max(source.attrs["axes"], default=-1) + 1, source.inputs[0].type.rank
        axes = axes[:inner] + axes[taps:] + axes[inner:taps]
    return tuple(map(perm.index, axes))


def _agree(node: Node, operands: list[Value], after_cube: list[bool]) -> Order | None:
    """The order to work in, or None for the model's own. One that comes from the cube prevails."""
    rank, voters = _voters(node, operands)
    orders = [_with_rank(_order_of(operands[voter]), rank) for voter in voters]
    natural = tuple(range(rank))
    for voter, order in zip(voters, orders, strict=True):
        if order != natural and (after_cube[voter] or len(set(orders)) == 1):
            return order
    return None


def _voters(node: Node, operands: list[Value]) -> tuple[int, list[int]]:
    """The rank that a node works in, and the operands that would be costly to reorder."""
    varying = [i for i, operand in enumerate(operands) if not operand.is_constant]
    if node.op == "concat":
        return node.type.rank, varying
    if ops.lookup(node.op).kind is not ops.Kind.ELEMENTWISE:
        return operands[0].rank, [0]
    largest = max((operands[i].type.size for i in varying), key=upper, default=0)
    return node.type.rank, [i for i in varying if operands[i].type.size == largest]


def _with_rank(order: Order, rank: int) -> Order:
    added = rank - len(order)
    return (*range(added), *(axis + added for axis in order))


def _elementwise(node: Node, operands: list[Value], order: Order) -> Stored:
    first, *rest = (x.with_rank(len(order)).transpose(order) if x.rank else x for x in operands)
    return first.op(node.op, *rest, **node.attrs), order


def _reduce(node: Node, operands: list[Value], order: Order) -> Stored:
    axes = tuple(sorted(map(order.index, node.attrs["axes"])))
    return operands[0].transpose(order).op(node.op, axes=axes), order


def _per_axis(node: Node, operands: list[Value], order: Order) -> Stored | None:
    """Pad, slice and broadcast, whose tuples have one entry for each axis."""
    if node.type.rank != len(order):
        return None
    attrs = {key: _pick(x, order) if isinstance(x, tuple) else x for key, x in node.attrs.items()}
    return operands[0].transpose(order).op(node.op, **attrs), order


def _concat(node: Node, operands: list[Value], order: Order) -> Stored:
    first, *rest = (part.transpose(order) for part in operands)
    return first.op("concat", *rest, axis=order.index(node.attrs["axis"])), order


def _window(node: Node, operands: list[Value], order: Order) -> Stored:
    attrs = {**node.attrs, "axes": tuple(map(order.index, node.attrs["axes"]))}
    return operands[0].transpose(order).op("window", **attrs), (*order, *range(len(order), node.type.rank))


def _gather(node: Node, operands: list[Value], order: Order) -> Stored:
    data, indices = operands
    axis, at = node.attrs["axis"], order.index(node.attrs["axis"])
    others = [other if other < axis else other + indices.rank - 1 for other in order]
    result = (*others[:at], *range(axis, axis + indices.rank), *others[at + 1 :])
    return data.transpose(order).op("gather", indices, axis=at), result


def _matmul(node: Node, operands: list[Value], order: Order) -> Stored | None:
    """Rows that share one right operand may come in any order, and in that of memory they fill the tiles."""
    a, b, *bias = operands
    if b.rank > 2 or order[-1] != a.rank - 1:
        return None
    return a.transpose(order).op(node.op, b, *bias, **node.attrs), order


def _reshape(node: Node, operands: list[Value], order: Order) -> Stored | None:
    """Possible when the axes that merge lie next to each other, in order."""
    source = operands[0]
    long = [axis for axis in order if source.shape[axis] != 1]
    placed = []
    for old, new in reshape_groups(source.shape, node.shape):
        position = long.index(old[0])
        if long[position : position + len(old)] != old:
            return None
        placed.append((position, new))
    result = [axis for _, new in sorted(placed) for axis in new]
    for axis, extent in enumerate(node.shape):
        if extent == 1:
            result.insert(_place_of_unit(axis, result), axis)
    return source.transpose(order).reshape(_pick(node.shape, tuple(result))), tuple(result)


def _place_of_unit(axis: int, order: list[int]) -> int:
    """Beside a neighbour that it may later merge with: [N, C, 1, W, 1] lies as N, 1, W, 1, C."""
    later = [other for other in order if other > axis]
    if axis == 0:
        return 0
    return order.index(min(later)) if later else order.index(axis - 1) + 1


Sinker = Callable[[Node, list[Value], Order], Stored | None]
_BY_KIND: dict[ops.Kind, Sinker] = {ops.Kind.ELEMENTWISE: _elementwise, ops.Kind.REDUCE: _reduce}
_BY_OP: dict[str, Sinker] = {
    "pad": _per_axis,
    "slice": _per_axis,
    "broadcast": _per_axis,
    "concat": _concat,
    "window": _window,
    "gather": _gather,
    "reshape": _reshape,
    "cube_matmul": _matmul,
    "cube_matmul_i8": _matmul,
}


def _sinker(node: Node) -> Sinker | None:
    """A copy is there for its order, and a tile that the user set speaks of the model's axes."""
    if not node.inputs or node.op == "copy" or node.origin.tile is not None:
        return None
    return _BY_OP.get(node.op) or _BY_KIND.get(ops.lookup(node.op).kind)
