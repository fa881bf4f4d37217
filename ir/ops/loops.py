"""A loop with carried values as one op. Each of its results is a node, and they share the nest."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np

from ascforge.ir.dtypes import Array, DType, TensorType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Node, Origin
from ascforge.ir.limits import check_unrolling
from ascforge.ir.loop_nest import LoopNest, NestRunner, Rule
from ascforge.ir.ops.schema import Amp, Kind, OpSchema, Saves, lookup, register, schema_of
from ascforge.ir.sizes import bind, upper
from ascforge.ir.value import Value

T = TypeVar("T")


def is_loop(node: Node) -> bool:
    return schema_of(node).kind is Kind.LOOP


def run_of(node: Node) -> Hashable:
    """Equal for the results of one loop, and for no others."""
    return (repr(node.attrs["nest"]), node.inputs) if is_loop(node) else node


def nest_of(attrs: Mapping[str, Any]) -> LoopNest:
    """The model's dims that a nest uses stand beside it, in `sizes`, where binding a graph reaches them."""
    return _bound(attrs["nest"], tuple(attrs["sizes"].items()))


@lru_cache(maxsize=64)
def _bound(nest: LoopNest, sizes: tuple[tuple[str, int], ...]) -> LoopNest:
    return nest.at(dict(sizes)) if sizes else nest


def known_by_indices(condition: Node) -> int | None:
    """The 0 or 1 behind a condition that no tensor decides."""
    while condition.op in ("cast", "broadcast", "reshape"):
        condition = condition.inputs[0]
    if not schema_of(condition).immediate:
        return None
    value: int = condition.attrs["value"]
    return value if upper(value) == 1 and upper(-value) == 0 else None


def run_loop(node: Node, operands: Sequence[T], rule: Rule[T], numbers: Callable[[T], Array]) -> T:
    """Applies `rule` to each op of each trip."""
    pairs = list(zip(node.inputs, operands, strict=True))
    return NestRunner(nest_of(node.attrs), pairs, rule, numbers, node.origin).result(node.attrs["result"])


def tables_of(node: Node) -> list[Node]:
    """The operands that a loop reads its counts and offsets from."""
    places = node.attrs["nest"].lookups.values() if is_loop(node) else ()
    return list(dict.fromkeys(node.inputs[place.tensor] for place in places))


def with_tables(node: Node, tables: Mapping[Node, Array]) -> NestRunner[Array]:
    """A runner that can only check."""
    pairs = [(x, tables.get(x, np.empty(0))) for x in node.inputs]
    return NestRunner(nest_of(node.attrs), pairs, _evaluate, np.asarray, node.origin)


def _type(*operands: TensorType, nest: LoopNest, result: int, sizes: Mapping[str, int]) -> TensorType:
    for place, shape in enumerate(bind(nest.operands, sizes)):
        if operands[place].shape != shape:
            raise AscforgeError(f"operand {place} is {operands[place]}, and not {format_shape(shape)}")
    return bind(nest.results[result], sizes)


def _evaluate(node: Node, operands: list[Array]) -> Array:
    return (
        node.constant
        if node.constant is not None
        else lookup(node.op).evaluate(node.type, operands, node.attrs)
    )


def _numpy(*arrays: Array, **attrs: Any) -> Array:
    origin = Origin("loop", "")
    pairs = [(Node("input", (), TensorType(DType.of(x.dtype), x.shape), origin), x) for x in arrays]
    return NestRunner(nest_of(attrs), pairs, _evaluate, np.asarray, origin).result(attrs["result"])


def _unroll(*operands: Value, **attrs: Any) -> Value:
    """The ops keep their own origins, and take on the note of the loop's."""
    builder, nest = operands[0].builder, nest_of(attrs)
    outer = builder.origin
    check_unrolling(builder.node_count, len(nest.body.nodes), nest.most_trips)

    @cache
    def noted(origin: Origin) -> Origin:
        return replace(origin, note=outer.note) if outer.note != origin.note else origin

    def replay(node: Node, values: list[Value]) -> Value:
        with builder.at(noted(node.origin)):
            return builder.replay(node, values)

    def numbers(table: Value) -> Array:
        if table.constant is None:
            raise AscforgeError(
                "it has to be unrolled, but reads a count or an offset from a tensor; "
                "give that tensor's value with --weights"
            )
        return table.constant

    return NestRunner(nest, [(x.node, x) for x in operands], replay, numbers, outer).result(attrs["result"])


def _multiplies(*operands: TensorType, **attrs: Any) -> int:
    """With every count and extent at its greatest. A loop's first result stands for all."""
    nest = nest_of(attrs)
    products = (node for node in nest.body.nodes if node.op == "matmul" and not attrs["result"])
    return nest.most_trips * sum(math.prod(map(upper, (*x.shape, x.inputs[0].shape[-1]))) for x in products)


register(
    OpSchema(
        "loop",
        Kind.LOOP,
        _type,
        _numpy,
        Amp.KEEP_INPUT,
        expand=_unroll,
        tiled_whole=True,
        multiplies=_multiplies,
        saves=Saves.INPUTS,
    )
)
