"""Brings the ops that go by indices or by order to the forms that kernels carry out."""

from functools import cache, partial, reduce

from ascforge.compiler.passes.element_scatters import lower_element_scatter
from ascforge.compiler.passes.gathers import from_slab
from ascforge.compiler.passes.scatters import lower_scatter
from ascforge.compiler.passes.sorts import lower_argsort
from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.ops.reductions import identity
from ascforge.ir.ops.scans import SCANS
from ascforge.ir.ops.scatter import around, last_writes
from ascforge.ir.sizes import is_fixed, typical, upper
from ascforge.ir.target import Target
from ascforge.ir.value import Value

_SHORT = 1024
"""Fewer elements are too little for a core to work on at a time."""
_FEW_LINES = 32
_PART = 256


def lower_indexed(graph: Graph, target: Target) -> Graph:
    """
    %3 = scatter(%0, %1, %2)             ->    %3 = ... the indices, less those that a later one repeats
    %4 = argsort(%3: f32[1,32000], k=50)       %4 = scatter(%0, %3, %2, drops=True, unique=True)
                                               %5 = sort_runs(%4, runs=32, run=1024, keep=52)
                                               %6 = merge_runs(%5, ways=32, keep=50, final=True)

    Each step may make use of the ops of those after it.
    """

    # Scatters by the same indices, such as a decoder's writes to its caches, share one search for repeats.
    last = cache(last_writes)

    def elements(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        return lower_element_scatter(node, operands, target) if node.op == "scatter_elements" else None

    def scatters(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        return lower_scatter(node, operands, last) if ops.overwrites(node) else None

    def sorts(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        return lower_argsort(operands[0], target, **node.attrs) if node.op == "argsort" else None

    def scans_and_gathers(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node.op == "gather_elements":
            return from_slab(operands[0], operands[1], target, **node.attrs)
        if node.op == "cumarg":
            return _lower_positions(operands[0], node.attrs["axes"][0], node.attrs["fold"])
        if node.op not in SCANS.values():
            return None
        (x,), axes = operands, node.attrs["axes"]
        return reduce(partial(_lower_scan, op=node.op), axes, x.widen() if len(axes) > 1 else x).cast(x.dtype)

    if any(_is_indexed(ops.schema_of(node)) for node in graph.nodes):
        graph = reduce(rewrite, (elements, scatters, sorts, scans_and_gathers), graph)
    return graph


def _is_indexed(schema: ops.OpSchema) -> bool:
    return schema.kind is ops.Kind.INDEXED or (
        schema.kind is ops.Kind.COMPOSITE and schema.indices is not None
    )


def _lower_scan(x: Value, axis: int, op: str) -> Value:
    """A kernel folds floats, i32 or i64 along the middle one of three axes, with a core for some lines."""
    outer, extent, inner = around(x.shape, axis)
    if extent == 1:
        return x
    if (terms := _in_kernel_type(x, sums=op == "cumsum", extent=extent)) is not x:
        return _lower_scan(terms, axis, op).cast(x.dtype)
    if _has_short_lines(x, axis):
        return _lower_scan(x.move_axis(axis, 0), 0, op).move_axis(0, axis)
    lines = x.reshape((outer, extent, inner))
    if not _has_few_lines(x, axis):
        return lines.op(op, axes=(1,)).reshape(x.shape)
    # Each line is folded in parts, which then get the total of those before.
    fold, parts = ops.lookup(op).fold or "", ceil_div(extent, _PART)
    padded = pad_axis(lines.widen(), 1, 0, -extent % _PART)
    running = _lower_scan(padded.reshape((outer, parts, _PART, inner)), 2, op)
    totals = _lower_scan(running.slice(2, _PART - 1, 1), 1, op)
    nothing = -0.0 if fold == "add" else identity(fold, running.dtype)
    running = running.op(fold, pad_axis(totals.slice(1, 0, parts - 1), 1, 1, 0, nothing))
    return running.reshape((outer, -1, inner)).slice(1, 0, extent).cast(x.dtype).reshape(x.shape)


def _lower_positions(x: Value, axis: int, fold: str) -> Value:
    """One kernel finds them wherever one kernel finds the extremes, but for i64."""
    outer, extent, inner = around(x.shape, axis)
    if extent == 1:
        return x.builder.const(0, DType.I64).broadcast(x.shape)
    x = _in_kernel_type(x, sums=False, extent=extent)
    if x.dtype is not DType.I64 and not _has_short_lines(x, axis) and not _has_few_lines(x, axis):
        return x.reshape((outer, extent, inner)).op("cumarg", axes=(1,), fold=fold).reshape(x.shape)
    leads = x.op("equal", _lower_scan(x, axis, SCANS[fold])) | x.op("isnan")
    positions = x.builder.iota(extent, DType.I32).reshape((extent, *(1,) * (x.rank - axis - 1)))
    return _lower_scan(leads.select(positions, 0), axis, "cummax").cast(DType.I64)


def _in_kernel_type(x: Value, *, sums: bool, extent: int) -> Value:
    """i32 serves for sums that wrap within it, and for any that cannot reach its ends."""
    if x.dtype.is_float or x.dtype is DType.I32:
        return x
    if x.dtype is not DType.I64:
        return x.cast(DType.I64 if x.dtype is DType.U32 and not sums else DType.I32)
    narrow = x.node.op == "cast" and x.operands[0].dtype.size == 1 and upper(extent) < 2**23
    return x.operands[0].cast(DType.I32) if narrow else x


def _has_short_lines(x: Value, axis: int) -> bool:
    outer, extent, inner = around(x.shape, axis)
    return inner != 1 and typical(extent * inner) < _SHORT and typical(outer) > _FEW_LINES


def _has_few_lines(x: Value, axis: int) -> bool:
    """Whether they are long, and too few for the cores."""
    outer, extent, inner = around(x.shape, axis)
    return is_fixed(extent) and extent > 2 * _SHORT and typical(outer * inner) < _FEW_LINES * 4
