"""Brings the ops that go by indices or by order to the forms that kernels carry out."""

from functools import reduce

from ascforge.compiler.passes.gathers import from_slab
from ascforge.compiler.passes.scatters import lower_scatter
from ascforge.compiler.passes.sorts import lower_argsort
from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.ops.scatter import around
from ascforge.ir.sizes import is_fixed, typical, upper
from ascforge.ir.target import Target
from ascforge.ir.value import Value

_SHORT = 1024
"""Fewer elements are too little for a core to work on at a time."""
_FEW_LINES = 32


def lower_indexed(graph: Graph, target: Target) -> Graph:
    """
    %3 = scatter(%0, %1, %2)             ->    %3 = ... the indices, less those that a later one repeats
    %4 = argsort(%3: f32[1,32000], k=50)       %4 = scatter(%0, %3, %2, drops=True, unique=True)
                                               %5 = sort_runs(%4, runs=32, run=1024, keep=52)
                                               %6 = merge_runs(%5, ways=32, keep=50, final=True)

    Each step may make use of the ops of those after it.
    """

    def scatters(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        return lower_scatter(node, *operands) if ops.overwrites(node) else None

    def sorts(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        return lower_argsort(operands[0], target, **node.attrs) if node.op == "argsort" else None

    def scans_and_gathers(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node.op == "gather_elements":
            return from_slab(operands[0], operands[1], target, **node.attrs)
        if node.op != "cumsum":
            return None
        (x,), axes = operands, node.attrs["axes"]
        return reduce(_lower_scan, axes, x.widen() if len(axes) > 1 else x).cast(x.dtype)

    if any(_is_indexed(ops.schema_of(node)) for node in graph.nodes):
        graph = reduce(rewrite, (scatters, sorts, scans_and_gathers), graph)
    return graph


def _is_indexed(schema: ops.OpSchema) -> bool:
    return schema.kind is ops.Kind.INDEXED or (
        schema.kind is ops.Kind.COMPOSITE and schema.indices is not None
    )


def _lower_scan(x: Value, axis: int) -> Value:
    """A kernel sums floats, i32 or i64 along the middle one of three axes, with a core for some lines."""
    outer, extent, inner = around(x.shape, axis)
    if extent == 1:
        return x
    narrow = x.node.op == "cast" and x.operands[0].dtype.size == 1 and upper(extent) < 2**23
    if x.dtype.is_integer and x.dtype is not DType.I32 and (x.dtype is not DType.I64 or narrow):
        return _lower_scan(
            (x.operands[0] if narrow and x.dtype is DType.I64 else x).cast(DType.I32), axis
        ).cast(x.dtype)
    if inner != 1 and typical(extent * inner) < _SHORT and typical(outer) > _FEW_LINES:
        return _lower_scan(x.move_axis(axis, 0), 0).move_axis(0, axis)
    lines = x.reshape((outer, extent, inner))
    if is_fixed(extent) and extent > 2 * _SHORT and typical(outer * inner) < _FEW_LINES * 4:
        # Too few lines for the cores: each is summed in parts, and then gets the total of those before.
        parts = ceil_div(extent, _SHORT // 4)
        padded = pad_axis(lines.widen(), 1, 0, -extent % (_SHORT // 4))
        sums = _lower_scan(padded.reshape((outer, parts, _SHORT // 4, inner)), 2)
        totals = _lower_scan(sums.slice(2, _SHORT // 4 - 1, 1), 1)
        sums = sums + pad_axis(totals.slice(1, 0, parts - 1), 1, 1, 0, -0.0)
        return sums.reshape((outer, -1, inner)).slice(1, 0, extent).cast(x.dtype).reshape(x.shape)
    return lines.op("cumsum", axes=(1,)).reshape(x.shape)
