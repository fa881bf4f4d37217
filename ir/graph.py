"""The graph IR: a networkx DAG of single-result nodes."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np

from ascforge.ir.constants import Constant, splat_of
from ascforge.ir.dtypes import Array, DType, Shape, TensorType
from ascforge.ir.sizes import Binding, Dim, bind, dims_of


@dataclass(frozen=True, eq=False)
class Origin:
    """One op of the user's model. Every node made from that op shares the same object."""

    op: str
    """The model's own name for it, such as `PRelu` or `prelu`."""
    where: str
    """`model.py:12` or `model.onnx: node 'conv1'`."""
    tile: Shape | None = None
    """The vector tile that the user asked for, one entry for each axis of the result."""
    covers: tuple["Origin", ...] = ()
    """If other ops were folded into this one: all of them, in the model's order."""
    wide: bool = False
    """Whether its nodes all work in f32 under mixed precision, whatever their own policies."""
    serves: "Origin | None" = None
    """If this is no op of the model but a chore such as `Pad for Conv`: the op that it is done for."""
    products: tuple["Origin", ...] = ()
    """For attention that the model spells out: the matmuls that give the scores and the result."""
    note: str | None = None
    """What the user should know of how it is compiled. The first kernel that serves it passes that on."""

    def __str__(self) -> str:
        """As a comment in a kernel quotes it."""
        return f"{self.op} ({self.where})"

    @property
    def parts(self) -> tuple["Origin", ...]:
        return self.covers or (self,)

    def absorbing(self, before: Iterable["Origin"] = (), after: Iterable["Origin"] = ()) -> "Origin":
        """This op, now doing the work of its neighbours too."""
        parts = tuple(dict.fromkeys(part for origin in (*before, self, *after) for part in origin.parts))
        return self if parts == self.parts else replace(self, covers=parts)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One op and its result. Operands are ordered here, because a DiGraph has one edge for `x * x`."""

    op: str
    inputs: tuple["Node", ...]
    type: TensorType
    origin: Origin
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def is_input(self) -> bool:
        return self.op == "input"

    @property
    def is_constant(self) -> bool:
        """Whether the value is known at compile time."""
        return self.op == "const"

    @property
    def data(self) -> Constant:
        """A constant's value, still unread if it is deferred."""
        data: Constant = self.attrs["value"]
        return data

    @property
    def constant(self) -> Array | None:
        """The value, if it is known. Each call reads a weight anew, so only ask when the numbers matter."""
        return np.asarray(self.data) if self.is_constant else None

    @property
    def splat(self) -> Any:
        """The one Python number in a scalar constant or a broadcast of one, and otherwise None."""
        return splat_of(self.data) if self.is_constant else None

    @cached_property
    def outline(self) -> Hashable:
        """Equal for nodes that do the same to their operands. `repr` tells 0.0 from -0.0."""
        return self.op, repr(sorted(self.attrs.items())), self.origin.tile

    def __repr__(self) -> str:
        return f"<{self.op}: {self.type}>"


class Graph:
    """Nodes in execution order, with the model's names for its inputs, outputs and values."""

    def __init__(
        self,
        name: str,
        nodes: Iterable[Node],
        inputs: Mapping[str, Node],
        outputs: Mapping[str, Node],
        names: Mapping[Node, str],
    ) -> None:
        self.name = name
        self.nodes = tuple(nodes)
        self.inputs = dict(inputs)
        self.outputs = dict(outputs)
        self.names = dict(names)
        self.dag: nx.DiGraph[Node] = nx.DiGraph()
        self.dag.add_nodes_from(self.nodes)
        self.dag.add_edges_from((operand, node) for node in self.nodes for operand in node.inputs)
        self._results = frozenset(self.outputs.values())

    def users(self, node: Node) -> list[Node]:
        return list(self.dag.successors(node))

    def is_output(self, node: Node) -> bool:
        return node in self._results

    @cached_property
    def dims(self) -> dict[str, Dim]:
        """The axes that are free until run time."""
        return dims_of([(node.shape, node.attrs) for node in self.nodes if not node.is_constant])

    def at(self, sizes: Binding) -> "Graph":
        """The same nodes, with these dims fixed or narrowed."""
        if not self.dims:
            return self
        new: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = tuple(new[operand] for operand in node.inputs)
            type, attrs = (
                (node.type, node.attrs) if node.is_constant else bind((node.type, node.attrs), sizes)
            )
            new[node] = node if node.is_constant else Node(node.op, inputs, type, node.origin, attrs)
        return self.replaced(new)

    def replaced(self, new: Mapping[Node, Node]) -> "Graph":
        """With each node's counterpart in its place."""
        return Graph(
            self.name,
            new.values(),
            {name: new[node] for name, node in self.inputs.items()},
            {name: new[node] for name, node in self.outputs.items()},
            {new[node]: name for node, name in self.names.items() if node in new},
        )


def upstream(roots: Iterable[Node]) -> list[Node]:
    """These nodes and all that they are computed from, operands first."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            ordered[node] = None
        elif node not in ordered:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.inputs))
    return list(ordered)
