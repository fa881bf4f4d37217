"""Reduces a graph to the primitives that get tiled."""

from collections.abc import Callable

from ascforge.compiler.integer_products import Codes, integer_matmul, matmul_of_widened
from ascforge.compiler.passes.convolutions import is_border, lower_conv, takes_bias
from ascforge.compiler.passes.matmuls import lower_matmul, multiplies_on_cube
from ascforge.compiler.passes.products import channel_axis, is_product, per_channel
from ascforge.compiler.passes.transposed import lower_conv_transpose
from ascforge.compiler.passes.widen_integers import widen_integers
from ascforge.ir import ops
from ascforge.ir.builder import Builder, expanded, rewrite
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Graph, Node
from ascforge.ir.ops.cube import COLUMN_MULTIPLE, sum_dtype
from ascforge.ir.value import Value

MAX_CONCAT_PARTS = 8

_LOWERINGS: dict[str, Callable[..., Value]] = {
    "matmul": lower_matmul,
    "conv": lower_conv,
    "conv_transpose": lower_conv_transpose,
}


def decompose(graph: Graph) -> Graph:
    """Expands every composition, then turns matmuls and convolutions into cube or vector primitives.

    %2 = matmul(%0, w)          %2 = cube_matmul(%0, pad(w), pad(b))
    %3 = add(%2, b)       ->    %3 = slice(%2)
    %4 = relu(%3)               %4 = maximum(%3, 0)
    """
    graph = expand_composites(graph)
    if any(map(_multiplies_integers, graph.nodes)):
        graph = rewrite(
            graph,
            lambda _, x, operands: (
                matmul_of_widened(operands[0], operands[1], x.dtype) if _multiplies_integers(x) else None
            ),
        )
    if any(map(is_product, graph.nodes)):
        graph = _lower_products(graph)
    return widen_integers(graph)


def _multiplies_integers(node: Node) -> bool:
    return node.op == "matmul" and node.dtype.is_integer and node.inputs[0].dtype.size > 1


def expand_composites(graph: Graph) -> Graph:
    while any(map(_is_compound, graph.nodes)):
        graph = rewrite(graph, _expand)
    return graph


def _is_compound(node: Node) -> bool:
    if node.op == "concat":
        return len(node.inputs) > MAX_CONCAT_PARTS
    if node.op == "matmul":  # the cube takes no u8
        a, b = (operand.type for operand in node.inputs)
        return a.dtype is DType.U8 and multiplies_on_cube(a, b, node.dtype)
    schema = ops.schema_of(node)
    return schema.expand is not None and not schema.tiled_whole


def _expand(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
    if not _is_compound(node):
        return None
    if node.op == "concat":
        return _concat_tree(operands, node.attrs["axis"])
    if node.op == "matmul":
        return integer_matmul(Codes.of(operands[0]), Codes.of(operands[1])).cast(node.dtype)
    return expanded(node, operands)


def _concat_tree(parts: list[Value], axis: int) -> Value:
    while len(parts) > 1:
        groups = (parts[i : i + MAX_CONCAT_PARTS] for i in range(0, len(parts), MAX_CONCAT_PARTS))
        parts = [first.op("concat", *rest, axis=axis) for first, *rest in groups]
    return parts[0]


def _lower_products(graph: Graph) -> Graph:
    absorbed: dict[Node, Value] = {}
    factors: dict[Node, list[Value]] = {}

    def rule(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if not is_product(node):
            if node in absorbed or not node.inputs or not _only_user(graph, node.inputs[0]):
                return absorbed.get(node)
            if node.op == "add" and node.inputs[0] in factors:
                return _with_input_bias(node, factors[node.inputs[0]], operands[1])
            return _rounded_by_cube(node, operands[0]) if node.op == "cast" else None
        if any(operand.type.size == 0 for operand in node.inputs):
            return builder.const(0, node.dtype).broadcast(node.shape)
        factors[node] = operands
        add, bias = _find_bias(graph, node, builder)
        padded = node.op == "conv" and is_border(operands[0], node.attrs["pads"])
        origin = node.origin.absorbing(
            [operands[0].node.origin] if padded else [], [add.origin] if add else []
        )
        with builder.at(origin):
            result = _LOWERINGS[node.op](operands[0], operands[1], bias, **node.attrs)
        if add:
            absorbed[add] = result
        _name_product(result, graph.names.get(node))
        return result

    return rewrite(graph, rule)


def _only_user(graph: Graph, node: Node) -> bool:
    return len(graph.users(node)) == 1 and not graph.is_output(node)


def _with_input_bias(add: Node, factors: list[Value], bias: Value) -> Value | None:
    """The cube's bias is f32. To convert another would take a launch, so that is added to the f32 sums."""
    product, (x, w) = add.inputs[0], factors
    if product.op == "conv_transpose" or add.shape != product.shape or not x.dtype.is_float:
        return None
    lower, attrs = _LOWERINGS[product.op], {**product.attrs, "dtype": DType.F32}
    if product.dtype is not DType.F32:
        if add.origin is not product.origin:
            return None
        return (lower(x, w, None, **attrs) + bias.widen()).cast(add.dtype)
    columns = product.shape[-1]
    suits = bias.node.is_input and bias.shape == (columns,) and columns % COLUMN_MULTIPLE == 0
    if not (suits and product.op == "matmul" and multiplies_on_cube(x.type, w.type, DType.F32)):
        return None
    with x.builder.at(product.origin.absorbing([], [add.origin])):
        return lower(x, w, bias, **attrs)


def _rounded_by_cube(cast: Node, sums: Value) -> Value | None:
    """`Fixpipe` rounds as `Cast` does."""
    if sums.node.op != "cube_matmul" or sums.dtype is not DType.F32 or not cast.dtype.is_float:
        return None
    with sums.builder.at(
        sums.node.origin.absorbing([], [cast.origin] * (cast.origin is not sums.node.origin))
    ):
        return sums.builder.op("cube_matmul", *sums.operands, dtype=cast.dtype)


def _find_bias(graph: Graph, product: Node, builder: Builder) -> tuple[Node, Value] | tuple[None, None]:
    """The add that the cube can do for nothing, and its constant as one number for each channel."""
    users = graph.users(product)
    if graph.is_output(product) or [user.op for user in users] != ["add"]:
        return None, None
    x, w = (operand.type for operand in product.inputs)
    if not (multiplies_on_cube(x, w, product.dtype) if product.op == "matmul" else takes_bias(product)):
        return None, None
    add = users[0]
    constant = add.inputs[add.inputs[0] is product]
    numbers = per_channel(constant, product, channel_axis(product))
    if numbers is None:
        return None, None
    with builder.at(add.origin):
        bias = builder.const(numbers, sum_dtype(product.dtype))
        return add, builder.label(bias, graph.names.get(constant, "bias"))


def _name_product(result: Value, name: str | None) -> None:
    """The model's name goes to the tensor that is stored, not only to the views of it."""
    if name is not None:
        result.builder.label(Value(result.builder, ops.view_chain(result.node)[0]), name)
