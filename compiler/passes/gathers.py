"""Finds a better way for a gather than one copy for each element."""

from ascforge.compiler.tiling.indexed.slabs import least_ub_bytes, slab_widths
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops.scatter import around
from ascforge.ir.sizes import typical, upper
from ascforge.ir.target import BLOCK_BYTES, Target
from ascforge.ir.value import Value

_MANY = 64
"""Copies saved for each index, from which a transposing kernel pays for itself."""
_MANY_ELEMENTS = 4096
"""Copies saved in all, from which a kernel that nothing fuses with pays for itself."""
_COMPUTED_INDEX = 4
"""About how many copies an element is worth whose position has to be worked out first."""
_SHORT_ROW, _MANY_ROWS = 32, 2**14
"""`Gather` moves this many elements faster than a copy starts, and this many copies outlast two launches."""
_BYTES_PER_COPY = 512
"""About what a core loads in the time that it takes to start a copy."""


def widen_gathers(graph: Graph, target: Target) -> Graph:
    """A gather takes one copy for each run of elements. Short runs are picked from a slab in UB instead.

    %2 = gather(%0: f32[4096,50], %1, axis=1)      ->   %2 = slab_gather(%0, %1)

    Many short rows of a small table are picked column by column, from its transpose.
    If the axis is too long for that, it goes outermost.

    %2 = gather(%0: f32[64,99999], %1, axis=1)     ->   %2 = copy(transpose(%0))
                                                        %3 = copy(transpose(gather(%2, %1, axis=0)))
    """

    def widen(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node.op != "gather":
            return None
        (data, indices), axis = operands, node.attrs["axis"]
        outer, extent, inner = around(data.shape, axis)
        run_bytes, count = upper(inner) * data.dtype.size, indices.type.size
        if run_bytes >= BLOCK_BYTES:
            short = (
                outer == 1 and upper(inner) <= _SHORT_ROW and typical(count) >= max(_MANY_ROWS, upper(extent))
            )
            if not short or not _slab_pays(TensorType(data.dtype, (inner, extent, 1)), count, count, target):
                return None
            columns = data.reshape((extent, inner, 1)).transpose((1, 0, 2))
            picks = columns.op("slab_gather", indices.reshape((1, count, 1)), axis=1)
            return (
                picks.reshape((inner, *indices.shape))
                .move_axis(0, indices.rank)
                .reshape(node.shape)
                .op("copy")
            )
        shape = (outer, extent, inner)
        if _slab_pays(TensorType(data.dtype, shape), count, outer * count, target):
            at = indices.reshape((1, count, 1)).broadcast((1, count, inner))
            return data.reshape(shape).op("slab_gather", at, axis=1).reshape(node.shape)
        if typical(outer) < _MANY or typical(count) * BLOCK_BYTES < typical(extent) * run_bytes:
            return None
        rows = data.move_axis(axis, 0).op("copy").op("gather", indices, axis=0)
        picked, end = range(indices.rank), indices.rank + axis
        # Layouts are settled by now, and a cube op that follows counts on a dense result.
        return rows.transpose([*range(indices.rank, end), *picked, *range(end, rows.rank)]).op("copy")

    return rewrite(graph, widen) if any(node.op == "gather" for node in graph.nodes) else graph


def from_slab(data: Value, indices: Value, target: Target, *, axis: int) -> Value | None:
    """`gather_elements` as a `slab_gather`, where that pays. An axis too long for columns goes last."""
    outer, count, inner = around(indices.shape, axis)
    held = DType.F16 if data.dtype.size == 1 else data.dtype
    shape = (outer, data.shape[axis], inner)
    if not _slab_pays(TensorType(held, shape), count, _COMPUTED_INDEX * indices.type.size, target):
        if inner == 1:
            return None
        last = data.rank - 1
        turned = from_slab(data.move_axis(axis, last), indices.move_axis(axis, last), target, axis=last)
        return turned and turned.move_axis(last, axis)
    reached = (*indices.shape[:axis], data.shape[axis], *indices.shape[axis + 1 :])
    rows = data.op("slice", starts=(0,) * data.rank, steps=(1,) * data.rank, shape=reached).cast(held)
    picked = rows.reshape(shape).op("slab_gather", indices.reshape((outer, count, inner)), axis=1)
    return picked.reshape(indices.shape).cast(data.dtype)


def _slab_pays(data: TensorType, count: int, copies: int, target: Target) -> bool:
    """`count` indices go to each slab."""
    if data.dtype.size not in (2, 4) or typical(copies) < _MANY_ELEMENTS or not (widths := slab_widths(data)):
        return False
    column = upper(data.shape[1]) * data.dtype.size
    return column <= typical(count) * _BYTES_PER_COPY and least_ub_bytes(data, min(widths)) <= target.ub_bytes
