"""Lays a large right operand of bytes out as L1 holds it, where the cube would wait for its short rows."""

from ascforge.compiler.tiling.product import describe
from ascforge.compiler.tiling.search import product_us
from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.graph import Graph, Node
from ascforge.ir.sizes import is_fixed
from ascforge.ir.target import BLOCK_BYTES, Target
from ascforge.ir.timing import launch_us
from ascforge.ir.timing.constants import chip_of
from ascforge.ir.value import Value

_SMALLEST_BYTES = 2**20


def pack_strips(graph: Graph, target: Target, *, one_layout: bool = False) -> Graph:
    """
    %2 = cube_matmul_i8(%0, transpose(%1: [K,N]))    ->    %2: [N/32,K,32] = copy(transpose(reshape(%1)))
                                                           %3 = cube_matmul_i8(%0, reshape(transpose(%2)))

    Each strip is then one plain copy. A constant is packed for nothing, unless it has to keep `one_layout`.
    """

    def pack(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if not _is_large(node):
            return None
        a, b, *bias = operands
        plain, weights = describe(node), node.inputs[1]
        if _is_made_for_it(plain.b.base) or (
            weights.is_constant and (one_layout or graph.users(weights)[1:])
        ):
            return None
        if plain.b.k_contiguous:
            strips, back = b.reshape((b.shape[0], -1, BLOCK_BYTES)).transpose((1, 0, 2)), (1, 0, 2)
        else:
            strips, back = b.reshape((-1, BLOCK_BYTES, b.shape[1])).transpose((0, 2, 1)), (0, 2, 1)
        stored = strips.op("as_stored" if b.is_constant else "copy")
        packed = a.op(node.op, stored.transpose(back).reshape(b.shape), *bias)
        time = product_us(describe(packed.node), target) + (0 if b.is_constant else _copy_us(b, target))
        return packed if time < product_us(plain, target) else None

    return rewrite(graph, pack) if any(map(_is_large, graph.nodes)) else graph


def _is_made_for_it(operand: Node) -> bool:
    """Picked or unpacked, which the product's own kernel can do."""
    while ops.schema_of(operand).kind is ops.Kind.ELEMENTWISE:
        operand = operand.inputs[0]
    return operand.op in ("gather", "unpack_int4")


def _is_large(node: Node) -> bool:
    if node.op != "cube_matmul_i8" or not is_fixed((b := node.inputs[1].type).shape) or b.rank > 2:
        return False
    return b.nbytes >= _SMALLEST_BYTES and all(extent % BLOCK_BYTES == 0 for extent in b.shape)


def _copy_us(b: Value, target: Target) -> float:
    """One side of it moves a block at a time, and that half hides the other."""
    chip, blocks = chip_of(target), b.type.nbytes / BLOCK_BYTES / target.vector_cores
    shorter, longer = sorted(
        (blocks * max(chip.row_cycles, 1) / target.clock_mhz, b.type.nbytes / chip.hbm_rate)
    )
    return launch_us(target, "vector", target.vector_cores) + longer + shorter / 2
