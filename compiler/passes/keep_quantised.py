"""Undoes the folding of dequantisation, so that weights stay as narrow as they were stored."""

import math

from ascforge.compiler.integer_products import BYTES
from ascforge.compiler.passes.packed_weights import PackedWeight, from_pairs
from ascforge.compiler.passes.picks import Pick, find_constants, find_pick
from ascforge.compiler.passes.quantised import (
    FEWEST_CODES,
    Quantised,
    apply,
    find_quantised,
    is_declared_int4,
)
from ascforge.compiler.tiling.product import can_read
from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.expr import ceil_div
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops import view_chain
from ascforge.ir.ops.moves import pad_axis, unpad
from ascforge.ir.sizes import upper
from ascforge.ir.value import Value

_FEW_ROWS = 32
"""Of a left operand, up to which it is quickly interleaved."""
_LANES = 128
"""The 16-bit elements of a repeat."""
_PADDING_SHARE = 32
"""K is padded by at most one term in this many."""

# A stack of matrices is split into [matrices, 1, runs of K, terms of a run, columns, 1].
_BY_RUN = (0, 1, 2, 4, 5, 3)
_INTERLEAVED = (0, 1, 3, 4, 5, 2)


def keep_quantised(graph: Graph, *, one_layout: bool = False) -> Graph:
    """
    %1 = cube_matmul(%0, folded)    ->    %1 = mul(cast(unpack_int4(codes)), scales)
                                          %2 = cube_matmul(%0, %1)

    It follows the passes that lay weights out, so their work is done on the codes, at compile time.
    With `one_layout` that does not depend on the number of rows, so that variants can share the weights.
    """
    weights = _Weights(graph, one_layout)
    has_work = (
        weights.quantised
        or weights.picks
        or any(_gathers_codes(x) or _multiplies_int4(x) for x in graph.nodes)
    )
    return rewrite(graph, weights.rule) if has_work else graph


class _Weights:
    def __init__(self, graph: Graph, one_layout: bool) -> None:
        self.graph, self.one_layout, self.constants = graph, one_layout, find_constants(graph)
        found = ((node, find_quantised(constant)) for node, constant in self.constants.items())
        self.quantised = {node: source for node, source in found if source}
        rights = (node.inputs[1] for node in graph.nodes if _is_matmul(node))
        self.picks = {node: pick for node in rights if (pick := find_pick(node, self.constants))}
        self.packed: dict[tuple[Node, Shape], PackedWeight | None] = {}
        self.new: dict[Node, Value] = {}

    def rule(self, builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        self.new.update(zip(node.inputs, operands, strict=True))
        if node in self.constants:
            return None
        if _multiplies_int4(node) and (codes := from_pairs(operands[1])):
            return _replay(node, [operands[0], codes, *operands[2:]])
        if _is_matmul(node) and (product := self._matmul(node, operands)):
            return product
        if _gathers_codes(node):
            return from_pairs(*operands)
        if node.op == "gather" and (rows := self._gather(node, operands[1])):
            return rows
        widened = [self._widened(builder, x) or new for x, new in zip(node.inputs, operands, strict=True)]
        return _replay(node, widened) if widened != operands else None

    def _pack(self, node: Node, source: Quantised | None) -> PackedWeight | None:
        if source is None:
            return None
        if (node, source.shape) not in self.packed:
            self.packed[node, source.shape] = PackedWeight.of(source, self.graph.names.get(node, "weight"))
        return self.packed[node, source.shape]

    def _widened(self, builder: Builder, node: Node) -> Value | None:
        weight = self._pack(node, self.quantised.get(node))
        return _in_place(builder, weight, None) if weight else None

    def _gather(self, node: Node, indices: Value) -> Value | None:
        """Only the entries that are taken get widened."""
        data, axis = node.inputs[0], node.attrs["axis"]
        if data not in self.quantised:
            return None
        others = [other for other in range(data.type.rank) if other != axis]
        weight = PackedWeight.of(
            self.quantised[data].moved("transpose", perm=(axis, *others)), self.graph.names.get(data, "table")
        )
        if weight is None:
            return None
        rows = _in_place(indices.builder, weight, indices)
        rows = rows.broadcast((indices.type.size, *rows.shape[1:]))
        return (rows.move_axis(0, axis).op("copy") if axis else rows).reshape(node.shape)

    def _matmul(self, node: Node, operands: list[Value]) -> Value | None:
        (a, _, *bias), b = operands, node.inputs[1]
        a, pick = self._widened(a.builder, node.inputs[0]) or a, self.picks.get(b)
        stack = pick.stack if pick else self.constants.get(b)
        if stack is None or (pick and math.prod(b.shape[:-2]) != pick.indices.type.size):
            return None
        indices = self.new[pick.indices] if pick else None
        shape = (stack.size // math.prod(b.shape[-2:]), *b.shape[-2:])
        weight = self._pack(b, find_quantised(apply("reshape", stack, shape=shape)))
        rows = upper(math.prod(node.shape[:-1]) // math.prod(b.shape[:-2]))
        if weight and rows == 1 and not weight.rounds_to_bf16:
            return sum(bias, _vector_product(*_operands(a, weight, b.shape, indices))).cast(node.dtype)
        if weight and rows > _FEW_ROWS and _cut_terms(weight)[1] == _INTERLEAVED and not self.one_layout:
            return _replay(node, [a, _as_written(a.builder, weight, b.shape, indices), *bias])
        if weight:
            return _replay(node, [*_for_cube(*_operands(a, weight, b.shape, indices)), *bias])
        if pick and indices and _is_better_hoisted(b, pick):
            picked = a.builder.const(stack).op("gather", indices, axis=0)
            return _replay(node, [a, picked.reshape(b.shape), *bias])
        return None


def _is_matmul(node: Node) -> bool:
    return node.op in ("cube_matmul", "cube_matmul_i8")


def _multiplies_int4(node: Node) -> bool:
    """An exact product of bytes. Weights of i8 that happen to be small stay as they are, which is faster."""
    on_cube = ops.schema_of(node).kind is ops.Kind.CUBE
    return on_cube and node.inputs[1].is_constant and is_declared_int4(node.inputs[1].data)


def _gathers_codes(node: Node) -> bool:
    if node.op != "gather" or node.attrs["axis"]:
        return False
    table = node.inputs[0]
    return (
        table.is_constant and table.dtype in BYTES and table.type.rank > 1 and table.type.size >= FEWEST_CODES
    )


def _is_better_hoisted(picked: Node, pick: Pick) -> bool:
    """Whether there is work on the picked matrices, which their stack can take without growing much."""
    grown = pick.stack.size * pick.stack.dtype.itemsize
    return not ops.indices_of(view_chain(picked)[0]) and grown < 2 * pick.stored_bytes


def _replay(node: Node, operands: list[Value]) -> Value:
    if ops.lookup(node.op).on_cube:
        operands = [x if can_read(node.op, i, x.node) else x.op("copy") for i, x in enumerate(operands)]
    return operands[0].builder.replay(node, operands)


def _in_place(builder: Builder, weight: PackedWeight, indices: Value | None) -> Value:
    """Stored in the order of its own axes."""
    shape = weight.source.shape
    runs = tuple(1 if indices and not axis else weight.block(axis) for axis in range(len(shape)))
    split = weight.widened(builder, runs, indices=indices)
    whole = split.reshape([split.shape[axis] * split.shape[axis + 1] for axis in range(0, split.rank, 2)])
    padding = [0 if indices and not axis else whole.shape[axis] - n for axis, n in enumerate(shape)]
    return unpad(whole, tuple((0, extra) for extra in padding))


def _cut_terms(weight: PackedWeight) -> tuple[int, Shape]:
    """The length of a run of K, and an order in which a tile of many columns has long rows.

    Such a row is one run, or for short blocks one term of each.
    """
    terms, block = weight.source.shape[1], weight.block(1)
    whole_repeats = (run for run in (_LANES, _LANES // 2) if -terms % run * _PADDING_SHARE <= terms)
    run = block if 1 < block < terms else next(whole_repeats, terms)
    return run, _INTERLEAVED if run <= min(ceil_div(terms, run), _LANES - 1) else _BY_RUN


def _operands(a: Value, weight: PackedWeight, shape: Shape, indices: Value | None) -> tuple[Value, Value]:
    """[..., M, outer, inner] and [..., outer, N, inner], which are summed over both of those."""
    (*batch, terms, columns), (run, order) = shape, _cut_terms(weight)
    rows = pad_axis(a, a.rank - 1, 0, -terms % run).reshape((*a.shape[:-1], -1, run))
    if order == _INTERLEAVED:
        rows = rows.move_axis(rows.rank - 1, rows.rank - 2)
    split = weight.widened(a.builder, (1, run, 1), order, indices)
    split = split.broadcast((math.prod(batch), *split.shape[1:]))
    return rows, split.reshape((*batch, rows.shape[-2], columns, rows.shape[-1]))


def _vector_product(rows: Value, matrices: Value) -> Value:
    """In f32. The tiles along K are added elementwise, and only the last is summed along its rows."""
    rows = rows.reshape((*rows.shape[:-1], 1, rows.shape[-1]))
    matrices = matrices.reshape((*matrices.shape[:-3], 1, *matrices.shape[-3:]))
    products = rows.cast(DType.F32) * matrices.cast(DType.F32)
    return products.reduce("sum", [products.rank - 3, products.rank - 1], keepdims=False)


def _for_cube(rows: Value, matrices: Value) -> list[Value]:
    columns = matrices.move_axis(matrices.rank - 2, matrices.rank - 3).op("copy")
    rows, columns = (x.reshape((*x.shape[:-2], math.prod(x.shape[-2:]))) for x in (rows, columns))
    return [rows, columns.move_axis(columns.rank - 1, columns.rank - 2)]


def _as_written(builder: Builder, weight: PackedWeight, shape: Shape, indices: Value | None) -> Value:
    """[..., K, N]. A tile is a block by many columns, and the left operand needs no interleaving."""
    *batch, terms, columns = shape
    split = weight.widened(builder, (1, weight.block(1), columns), indices=indices)
    split = split.broadcast((math.prod(batch), *split.shape[1:]))
    return split.reshape((*batch, -1, columns)).slice(len(batch), 0, terms)
