"""Computes on int16, uint16 and uint32 in the types for which the chips have arithmetic."""

from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Graph, Node
from ascforge.ir.value import Value

_STORED_ONLY = (DType.I16, DType.U16, DType.U32)


def widen_integers(graph: Graph) -> Graph:
    """Leaves these types to be moved, selected, and cast to and from i32.

    %2: u16 = add(%0, %1)    ->    %2: i32 = cast(%0);  %3: i32 = cast(%1)
                                   %4: i32 = add(%2, %3)
                                   %5: u16 = cast(%4)
    """

    def widen(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if not _has_stored_only(node):
            return None
        if node.op == "cast":
            return _cast(operands[0], node.dtype)
        schema = ops.lookup(node.op)
        if schema.call is None:
            return None
        signless = ops.lookup(schema.call).signless if schema.kind is ops.Kind.REDUCE else schema.signless
        wide = DType.I64 if operands[0].dtype is DType.U32 and not signless else DType.I32
        result = builder.op(node.op, *(_cast(x, wide) for x in operands), **node.attrs)
        return _cast(result, node.dtype)

    return rewrite(graph, widen) if any(map(_has_stored_only, graph.nodes)) else graph


def _has_stored_only(node: Node) -> bool:
    return bool(node.inputs) and any(x.dtype in _STORED_ONLY for x in (node, *node.inputs))


def _cast(x: Value, dtype: DType) -> Value:
    if x.is_constant:
        return x.cast(dtype)
    if x.dtype is DType.U32 and (dtype.is_float or dtype is DType.I64):
        return x.cast(DType.I32).cast(DType.I64).op("bitwise_and", 2**32 - 1).cast(dtype)
    if x.dtype.is_float and dtype in _STORED_ONLY:  # a float saturates, where an integer would wrap
        low, high = dtype.extremes
        x = x.cast(DType.I64 if dtype is DType.U32 else DType.I32).op("maximum", low).op("minimum", high)
    return (
        x.cast(DType.I32).cast(dtype) if x.dtype in _STORED_ONLY or dtype in _STORED_ONLY else x.cast(dtype)
    )
