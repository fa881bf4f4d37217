"""Mixed precision: each op's AMP policy picks the float type that it works in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ascforge.compiler.passes.magnitudes import Magnitudes
from ascforge.ir import ops
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node
from ascforge.ir.loop_nest import LoopNest
from ascforge.ir.ops import Amp, Kind
from ascforge.ir.value import Operand, Value

_MAGNITUDES = {dtype: Magnitudes(dtype) for dtype in (DType.F16, DType.BF16)}


def autocast(graph: Graph, dtype: DType) -> Graph:
    """Casts each op's float operands as its policy asks. Inputs and outputs keep their dtypes.

    %2: f32 = matmul(%0, %1)        %2: f16 = cast(%0);  %3: f16 = cast(%1)
    %3: f32 = relu(%2)        ->    %4: f16 = matmul(%2, %3)
                                    %5: f16 = relu(%4)
                                    %6: f32 = cast(%5)
    """
    _check_dtype(dtype)
    uncast: dict[Node, Value] = {}
    wide = _wide_nodes(graph)

    def convert(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if not node.inputs:
            return None
        # An output's other users take it as it was before the cast back.
        operands = [uncast.get(old, new) for old, new in zip(node.inputs, operands, strict=True)]
        if ops.loops.is_loop(node):
            nest = _autocast_body(node.attrs["nest"], operands, dtype)
            uncast[node] = builder.op(node.op, *operands, **{**node.attrs, "nest": nest})
        elif node in wide:
            uncast[node] = builder.op(node.op, *map(Value.widen, operands), **node.attrs)
        else:
            uncast[node] = apply_amp(builder, node.op, operands, node.attrs, dtype)
        return uncast[node].cast(node.dtype) if graph.is_output(node) else uncast[node]

    return rewrite(graph, convert)


def _autocast_body(nest: LoopNest, operands: Sequence[Value], dtype: DType) -> LoopNest:
    """Blocks are read in their operands' new types. What the loop carries and writes keeps its own."""

    def retype(builder: Builder, node: Node, _: list[Value]) -> Value | None:
        if not node.is_input or not (place := nest.reads.get(name := node.attrs["name"])):
            return None
        return builder.input(name, replace(node.type, dtype=operands[place.tensor].dtype)).cast(node.dtype)

    return replace(nest, body=rewrite(autocast(nest.body, dtype), retype))


def _wide_nodes(graph: Graph) -> set[Node]:
    """The nodes that work in f32 whatever their policy, and the vector arithmetic on them alone.

    A norm that a model spells out thus stays wide from its squares to its root, and the angles of a rotary
    embedding from the positions to their sines.
    """
    wide: set[Node] = set()
    for node in graph.nodes:
        floats = [x for x in node.inputs if x.dtype.is_float and not x.is_constant]
        follows = bool(floats) and wide.issuperset(floats) and not _sums_products(node)
        if follows or node.origin.wide or _counts(node) or _is_summed_square(graph, node):
            wide.add(node)
    return wide


def _sums_products(node: Node) -> bool:
    """Exporters write an outer product as a matmul, but it has nothing to sum."""
    if node.op == "matmul":
        return node.inputs[0].shape[-1] > 1
    return ops.schema_of(node).kind is Kind.CUBE


def _counts(node: Node) -> bool:
    """f16 skips whole numbers from 2,048 on, and bf16 from 256."""
    return node.op == "cast" and node.inputs[0].dtype in (DType.I32, DType.I64)


def _is_summed_square(graph: Graph, node: Node) -> bool:
    """In f16 a square overflows from 256 on."""
    squares = node.op == "mul" and node.inputs[0] is node.inputs[1]
    return squares and any(user.op in ("reduce_sum", "reduce_mean") for user in graph.users(node))


def apply_amp(
    builder: Builder, op: str, operands: Sequence[Operand], attrs: Mapping[str, Any], dtype: DType
) -> Value:
    """Applies one op under autocast. Integers and bools are never cast."""
    _check_dtype(dtype)
    tensors = [x for x in operands if isinstance(x, Value)]
    if not any(x.dtype.is_float for x in tensors):
        return builder.op(op, *operands, **attrs)
    values = [x if isinstance(x, Value) else builder.const(x, DType.F32) for x in operands]
    working = _working_dtype(op, values, attrs, dtype)
    return builder.op(op, *(x.cast(working) if x.dtype.is_float else x for x in values), **attrs)


def _check_dtype(dtype: DType) -> None:
    if dtype not in _MAGNITUDES:
        raise AscforgeError(f"mixed precision cannot work in {dtype}; choose f16 or bf16")


def _working_dtype(op: str, operands: Sequence[Value], attrs: Mapping[str, Any], dtype: DType) -> DType:
    policy, floats = ops.lookup(op).amp, [x for x in operands if x.dtype.is_float]
    if policy is Amp.KEEP_INPUT:
        dtype = next((x for x in floats if not x.is_constant or x.type.size > 1), floats[0]).dtype
    if policy is Amp.FORCE_FP32 or dtype is DType.F32:
        return DType.F32
    return dtype if _MAGNITUDES[dtype].suit(op, [x.node for x in operands], attrs) else DType.F32
