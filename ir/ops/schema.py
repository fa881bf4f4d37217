"""What the compiler knows about an op, and the registry of all ops."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ascforge.ir.affine import Index
from ascforge.ir.dtypes import Array, DType, TensorType, widen
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node
from ascforge.ir.value import Value


class Kind(enum.Enum):
    """The family of an op, which decides how it is tiled."""

    LEAF = "leaf"
    """An input or a constant, which no op computes."""
    ELEMENTWISE = "elementwise"
    REDUCE = "reduce"
    VIEW = "view"
    MOVE = "move"
    """Pad, concat and gather: which element is read is not one affine map."""
    INDEXED = "indexed"
    """Scatter, sort, scan and the like, which are each a kernel with a planner of its own."""
    CUBE = "cube"
    COMPOSITE = "composite"
    LOOP = "loop"
    """It repeats a graph of its own, and `expand` unrolls it."""


class Amp(enum.Enum):
    """The float type that an op works in under autocast."""

    PROMOTE = "Promote"
    KEEP_INPUT = "KeepInput"
    FORCE_FP32 = "ForceFP32"


class Saves(enum.Enum):
    """The forward values that an op's gradient reads."""

    NOTHING = "nothing"
    INPUTS = "inputs"
    OUTPUT = "output"
    BOTH = "inputs and output"


class Round(NamedTuple):
    """Steps from some values to the next ones. With `times`, they repeat, and keep the values' types.

    A value that they only hand on keeps its position.
    """

    compose: Callable[..., Sequence[Value]]
    times: int | None = None


@dataclass(frozen=True)
class OpSchema:
    """An op's one declaration. Each rule takes the operands, then the attributes as keywords."""

    name: str
    kind: Kind
    infer: Callable[..., TensorType]
    """Operand types to the result type. Raises AscforgeError for operands that do not suit."""
    numpy: Callable[..., Any]
    """The meaning. `evaluate` rounds the result to the inferred type."""
    amp: Amp
    version: int = 1
    expand: Callable[..., Value] | None = None
    """The same op as a composition of others, which is what gets tiled."""
    tiled_whole: bool = False
    """Composite: it has a tile program of its own, so `expand` only gives its meaning."""
    simplify: Callable[..., Value | None] | None = None
    """An exact, cheaper replacement for these operands, if there is one."""
    folds: bool = True
    """Whether it is worked out at compile time where its operands are constants."""
    call: str | None = None
    """Elementwise: its AscendC call, compare mode or round mode. Reduce: the op that it folds with."""
    refine: Callable[..., Value] | None = None
    """Elementwise: the steps that a kernel takes around a `call` that is too crude by itself."""
    rounds: Callable[..., Sequence[Round]] | None = None
    """Elementwise, in place of a `call`: given the attributes, what leads from the operands to the result."""
    error: Callable[..., Array] | None = None
    """Given the true result before the operands, in float64: how far a kernel may be off, beyond rounding."""
    bare_error: Callable[..., Array] | None = None
    """The same without the steps of `refine`, as in build folders of format 1, if that is more."""
    immediate: bool = False
    """Elementwise: whether it is its attribute `value`, which a kernel has in a scalar register."""
    commutes: bool = False
    """Whether its two operands may swap."""
    wraps: bool = False
    """Whether an integer result can leave its type's range, and so wrap."""
    signless: bool = False
    """Whether it gives the same bits for signed and unsigned operands."""
    indices: int | None = None
    """Which operand, if any, holds positions along the first operand's `axis`."""
    overwrites: bool = False
    """Whether the result is its first operand with some elements replaced. A kernel stores only those."""
    fold: str | None = None
    """Indexed: the op that folds several elements into one of the result."""
    gathers: bool = False
    """Composite: whether one of its parts may have `indices` that the user gives."""
    positive: bool = False
    """Whether it is undefined for a negative operand."""
    affine: Callable[[Array, bool], tuple[Any, Any] | None] | None = None
    """Given one operand's numbers, and whether the other comes first: the same as a scale and a shift."""
    terms: Callable[..., int] | None = None
    """A cube primitive: how many products each element of the result sums, given the operands' types."""
    multiplies: Callable[..., int] | None = None
    """An op that is tiled whole: the products in all its sums, given the operands' types."""
    channel_axis: int | None = None
    """A product as models write it: the axis of the result along which the weights differ."""
    channel_factors: Callable[..., Array] | None = None
    """Such a product: given a factor for each channel and the weights' shape, those for the weights."""
    source_index: Callable[..., Index] | None = None
    """View: given an index of the result and the operand's shape, the index of the operand."""
    flushes: bool = False
    """Whether the 950 takes its subnormal operands and results for zero."""
    gradient: Callable[..., Sequence[Value | None]] | None = None
    """Given the result's gradient `g` and the result `y` before the operands, each operand's gradient.

    One that is constant along an axis may leave it to broadcast. An elementwise rule gets such a `g`
    as it is, and need not sum over broadcast axes. A composite without a rule uses its parts' rules."""
    saves: Saves = Saves.NOTHING

    @property
    def on_cube(self) -> bool:
        """Whether it has products, whose operands the cube reads in place through their views."""
        return self.kind is Kind.CUBE or self.tiled_whole

    @property
    def has_gradient(self) -> bool:
        return self.gradient is not None or self.kind in (Kind.COMPOSITE, Kind.LOOP)

    @property
    def sums(self) -> bool:
        """Whether it adds up many terms, in an order of its own choosing."""
        return self.kind is Kind.CUBE or (self.call if self.kind is Kind.REDUCE else self.fold) == "add"

    def evaluate(self, type: TensorType, operands: Sequence[Array], attrs: Mapping[str, Any]) -> Array:
        """16-bit arithmetic is done in float32 and rounded once, as on the chips."""
        if self.kind in (Kind.ELEMENTWISE, Kind.REDUCE, Kind.CUBE):
            operands = [widen(operand) for operand in operands]
        with np.errstate(all="ignore"):
            return np.asarray(self.numpy(*operands, **attrs)).astype(type.dtype.numpy, copy=False)


REGISTRY: dict[str, OpSchema] = {}
_LEAF = OpSchema("leaf", Kind.LEAF, lambda type: type, np.asarray, Amp.PROMOTE)


def register(schema: OpSchema) -> OpSchema:
    if schema.name in REGISTRY:
        raise ValueError(f"op {schema.name!r} is already registered")
    REGISTRY[schema.name] = schema
    return schema


def lookup(name: str) -> OpSchema:
    return REGISTRY[name]


def schema_of(node: Node) -> OpSchema:
    """An input or a constant gets one with no field set, so that a pass can ask any node."""
    return REGISTRY[node.op] if node.inputs else _LEAF


def indices_of(node: Node) -> Node | None:
    """The operand that holds positions, if the node's op has one."""
    position = schema_of(node).indices
    return None if position is None else node.inputs[position]


def is_view(node: Node) -> bool:
    return schema_of(node).kind is Kind.VIEW


def view_chain(node: Node) -> list[Node]:
    """The stored tensor beneath `node`, then each view up to `node` itself."""
    chain = [node]
    while is_view(chain[-1]):
        chain.append(chain[-1].inputs[0])
    return chain[::-1]


def is_indexed(node: Node) -> bool:
    return schema_of(node).kind is Kind.INDEXED


def overwrites(node: Node) -> bool:
    return schema_of(node).overwrites


def base_of(node: Node) -> Node:
    """For a node that `overwrites`: the value whose memory it writes to."""
    base = node.inputs[0]
    while base.op == "reshape":
        base = base.inputs[0]
    return base


def composite(
    amp: Amp, saves: Saves = Saves.INPUTS, **fields: Any
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Declares an op by a function over other ops, which gives its type rule and its meaning too."""

    def declare(expand: Callable[..., Value]) -> Callable[..., Value]:
        # The builder looks ops up here, so it cannot be imported while they are being declared.
        @lru_cache(maxsize=256)
        def infer(*types: TensorType, **attrs: Any) -> TensorType:
            from ascforge.ir.builder import Builder

            builder = Builder()
            operands = (builder.input(str(i), type, stored=False) for i, type in enumerate(types))
            return expand(*operands, **attrs).type

        def numpy(*arrays: Array, **attrs: Any) -> Array:
            from ascforge.ir.builder import fold

            return fold(expand, arrays, attrs)

        name = expand.__name__.rstrip("_")
        register(OpSchema(name, Kind.COMPOSITE, infer, numpy, amp, expand=expand, saves=saves, **fields))
        return expand

    return declare


def trace_steps(
    compose: Callable[..., Value | Sequence[Value]], operands: Sequence[DType | tuple[Any, DType]]
) -> Graph:
    """A refinement or a round, on scalars: unknown ones of a type, or numbers with theirs.

    Its inputs and outputs are named by their positions. A rounding in it may lose the sign of a zero.
    """
    from ascforge.ir.builder import Builder

    builder = Builder()
    given = (
        builder.input(str(n), TensorType(x, ())) if isinstance(x, DType) else builder.const(*x)
        for n, x in enumerate(operands)
    )
    made = compose(*given)
    return builder.finish({str(n): x for n, x in enumerate([made] if isinstance(made, Value) else made)})


def common_dtype(types: Sequence[TensorType], allowed: Sequence[DType]) -> DType:
    """The one dtype that all operands must share."""
    dtype = types[0].dtype
    if any(type.dtype is not dtype for type in types):
        raise AscforgeError(f"operands {' and '.join(map(str, types))} differ in dtype; cast one of them")
    if dtype not in allowed:
        raise AscforgeError(f"{types[0]} is not supported; cast it to one of {', '.join(map(str, allowed))}")
    return dtype


def check_axes(type: TensorType, axes: Sequence[int]) -> None:
    if len(set(axes)) != len(axes) or any(not 0 <= axis < type.rank for axis in axes):
        raise AscforgeError(f"axes {list(axes)} do not suit {type}; give distinct axes below {type.rank}")
