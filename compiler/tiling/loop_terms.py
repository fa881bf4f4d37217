"""The body of a loop as terms, over axes that all its stages share.

Every value that the loop keeps has the same leading axes, which the cores can share out, and at most one
more. The last of the leading ones is the *rows* of the tiles, and the further one their *columns*. An offset
that is known only at run time is an axis too, of which a stage covers one position.
"""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ascforge.compiler.tiling.axes import AxisPool
from ascforge.compiler.tiling.inline import Inliner
from ascforge.compiler.tiling.plan import PlanError
from ascforge.compiler.tiling.strided import Strided
from ascforge.ir import ops
from ascforge.ir.affine import Affine, Index, Misfit, broadcast_index, unreshape
from ascforge.ir.dtypes import DType, Shape, TensorType, dense_strides, format_shape
from ascforge.ir.expr import round_up
from ascforge.ir.graph import Graph, Node, upstream
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.loop_nest import Carry, LoopNest
from ascforge.ir.ops.loops import known_by_indices
from ascforge.ir.sizes import dims_of, is_fixed, lower, map_sizes, upper
from ascforge.ir.tile.nest import Choose, Guard, Guards, Load, Position, Reduce, Store, Term


class When(enum.IntEnum):
    BEFORE = 0
    EACH_TRIP = 1
    AFTER = 2


class RowsDifferError(PlanError):
    """A product has another right operand for each of the rows."""


@dataclass(frozen=True)
class BlockLayout:
    """Of a block that stages hand on. Its rows are as long as whole strips of the cube."""

    node: Node
    column: int | None
    pitch: int
    address: Affine

    @property
    def load(self) -> Load:
        return Load(self.node, (), self.address)

    def store(self, term: Term) -> Store:
        return Store(self.node, term, self.address)


@dataclass(eq=False)
class CarriedBlock:
    layout: BlockLayout
    names: Carry
    index: Index
    current: Load
    final: Load
    first: Term = field(init=False)
    next: Term = field(init=False)


@dataclass(frozen=True, eq=False)
class BodyProduct:
    """`right` is in global memory. So is `left`, unless it has a `ring` to go through."""

    left: Term
    ring: BlockLayout | None
    right: Load
    result: BlockLayout
    depth: int
    columns: int
    """The two axes. They are not the same one, even if they are equally long."""


class BodyTerms(Inliner):
    def __init__(
        self, nest: LoopNest, views: Sequence[Strided], results: Mapping[int, Node], *, rows: bool
    ) -> None:
        """`results` are those that are wanted. Without `rows`, a tile is one row."""
        self.loop, self.views = nest, views
        self.body, self.given = _at_full_size(nest)
        super().__init__({node for node in self.body.nodes if node.inputs}, AxisPool())
        self.lengths: dict[int, int] = {}
        """How much of each axis is valid."""
        self.positions: dict[int, int] = {}
        """For the axes that stand for an offset or a condition."""
        self.columns: dict[tuple[int, bool], int] = {}
        self.carried: dict[tuple[Carry, Index], CarriedBlock] = {}
        self.products: dict[tuple[Node, Index], BodyProduct] = {}
        self.labels: dict[Node, str] = {}
        writes = {name: place for name, place in nest.writes.items() if place.tensor in results}
        self.leading = self._leading(writes)
        self.shared = [self._axis(extent) for extent in self.leading]
        self.row = self.shared[-1] if rows and self.shared else None
        self.writes = [(self._write(name, results[x.tensor]), x.each_trip) for name, x in writes.items()]
        while pending := [x for x in self.carried.values() if not hasattr(x, "next")]:
            for carry in pending:
                carry.first, carry.next = (
                    self.term(self.body.outputs[name], carry.index, ())
                    for name in (carry.names.first, carry.names.next)
                )

    # Axes

    def _leading(self, writes: Collection[str]) -> Shape:
        body = self.loop.body
        needed = upstream(body.outputs[x] for x in (*writes, *(carry.next for carry in self.loop.carried)))
        kept = [body.outputs[name] for name in writes]
        kept += [body.inputs[carry.current] for carry in self.loop.carried]
        kept += [node for node in body.nodes if node.op == "matmul" and node in needed]
        return max((_long_axes(node.shape) for node in kept), key=len)[:-1]

    def _axis(self, length: int) -> int:
        if lower(length) < 1 and self.loop.owns(length):
            raise PlanError("a value of its body may be empty on some trips")
        axis = len(self.pool.extents)
        self.pool.extents[axis], self.lengths[axis] = upper(length), length
        return axis

    def _column(self, length: int, *, second: bool = False) -> int:
        if (length, second) not in self.columns:
            self.columns[length, second] = self._axis(length)
        return self.columns[length, second]

    def _position(self, at: int, extent: int = 1) -> Affine:
        if is_fixed(at):
            return Affine(at)
        known = (axis for axis, x in self.positions.items() if x == at and self.lengths[axis] == extent)
        axis = next(known, None)
        self.positions[axis := self._axis(extent) if axis is None else axis] = at
        return Affine.axis(axis)

    def column_of(self, axes: Collection[int]) -> int | None:
        found = [axis for axis in self.columns.values() if axis in axes]
        if len(found) > 1:
            raise PlanError("its body mixes the rows that the cores share, or a value has two further axes")
        return found[0] if found else None

    def new_block(self, label: str, like: Node, dtype: DType, column: int | None) -> BlockLayout:
        node = Node("block", (like,), TensorType(dtype, ()), like.origin)
        self.labels[node] = label
        pitch = 1 if column is None else round_up(self.pool.extents[column], FRACTAL_ROWS)
        strides = {axis: by for axis, by in ((self.row, pitch), (column, 1)) if axis is not None}
        return BlockLayout(node, column, pitch, Affine.of(0, strides))

    # Terms

    def _write(self, name: str, result: Node) -> Store:
        node, place = self.body.outputs[name], self.loop.writes[name]
        long = _long_axes(self.given[node].shape)
        if long[: len(self.leading)] != self.leading:
            raise PlanError(
                f"it keeps {format_shape(long)} beside values that begin with {format_shape(self.leading)}, "
                "so the cores cannot share its rows"
            )
        axes = iter([*self.shared, *map(self._column, long[len(self.leading) :])])
        index = tuple(Affine() if extent == 1 else Affine.axis(next(axes)) for extent in node.shape)
        address = self._address(index, place.starts, dense_strides(result.shape))
        if (column := self.column_of(address.axes)) is not None and address.stride(column) != 1:
            raise PlanError("it writes the rows of a block across, and not along")
        return Store(result, self.term(node, index, ()), address)

    def _address(self, index: Index, starts: Shape, strides: Shape) -> Affine:
        corner = self._position(sum(start * stride for start, stride in zip(starts, strides, strict=True)))
        return sum((at * stride for at, stride in zip(index, strides, strict=True)), corner)

    def _build(self, node: Node, index: Index, guards: Guards) -> Term:
        node, index = self._beneath_views(node, index)
        if node.is_input:
            return self._input(node, index, guards)
        if node.op == "matmul":
            return self._product(node, index, guards)
        if node.op == "select" and (condition := known_by_indices(self.given[node.inputs[0]])) is not None:
            choices = tuple(self.term(x, broadcast_index(index, x.shape), guards) for x in node.inputs[1:])
            return self._make(Choose, node, choices, (Guard(self._position(condition, 2) + -1, 1),))
        if ops.schema_of(node).immediate and self.loop.owns(value := node.attrs["value"]):
            return self._make(Position, node, (), value, min(self._position(value).axes))
        if ops.schema_of(node).kind is ops.Kind.MOVE:
            self._check_move(self.given[node])
        elif node.inputs and ops.lookup(node.op).kind not in (ops.Kind.ELEMENTWISE, ops.Kind.REDUCE):
            raise PlanError(f"its body has a {node.origin.op}, which needs kernels of its own")
        return super()._build(node, index, guards)

    def _check_move(self, node: Node) -> None:
        if ops.lookup(node.op).indices is not None:
            raise PlanError(f"its body has a {node.origin.op}, which reads by a tensor of indices")
        lengths = zip(*(x.shape for x in (node, *node.inputs)), strict=True)
        if any(len(set(along)) > 1 and not is_fixed(along) for along in lengths):
            raise PlanError(f"its {node.origin.op} works along an axis whose valid length varies")

    def _beneath_views(self, node: Node, index: Index) -> tuple[Node, Index]:
        while (schema := ops.schema_of(node)).kind is ops.Kind.VIEW:
            (source,), given = node.inputs, self.given[node]
            if schema.source_index:
                found: Index | Misfit = schema.source_index(index, source.shape, **node.attrs)
                varies = not is_fixed({key: x for key, x in given.attrs.items() if key != "shape"})
            else:
                found = unreshape(index, node.shape, source.shape, self.pool.extents)
                before, after = ([n for n in x.shape if not is_fixed(n)] for x in (given.inputs[0], given))
                varies = before != after
            if varies or isinstance(found, Misfit):
                raise PlanError(f"its {node.origin.op} of {given.inputs[0].type} moves elements between rows")
            node, index = source, found
        return node, index

    def _input(self, node: Node, index: Index, guards: Guards) -> Term:
        name = node.attrs["name"]
        if place := self.loop.reads.get(name):
            view = self.views[place.tensor]
            return self._load(
                view.base, self._address(index, place.starts, view.strides) + view.offset, guards
            )
        names = next(carry for carry in self.loop.carried if name in carry)
        axes = frozenset[int]().union(*(at.axes for at in index))
        if any(guard.position.axes & axes for guard in guards):
            raise PlanError("its body pads a carried value, or joins it to another")
        if (names, index) not in self.carried:
            layout = self.new_block("carried", node, node.dtype, self.column_of(axes))
            self.carried[names, index] = CarriedBlock(layout, names, index, layout.load, layout.load)
        carry = self.carried[names, index]
        return carry.current if name == names.current else carry.final

    def _product(self, node: Node, index: Index, guards: Guards) -> Term:
        """The cube makes whole rows, of which this reads a part."""
        *outer, along = index
        if self.column_of([axis for at in outer for axis in at.axes]) is not None or along.axes & {
            *self.shared
        }:
            raise PlanError("its body reads a product across the rows that the cores share")
        if (key := (node, tuple(outer))) not in self.products:
            self.products[key] = self._new_product(node, tuple(outer))
        result = self.products[key].result
        rows = Affine() if self.row is None else Affine.axis(self.row) * result.pitch
        return self._load(result.node, rows + along, guards)

    def _new_product(self, node: Node, outer: Index) -> BodyProduct:
        (a, b), given = node.inputs, self.given[node]
        if not a.dtype.is_float or node.dtype not in (a.dtype, DType.F32):
            raise PlanError(f"its body multiplies {a.dtype} into {node.dtype}")
        depth, columns = self._column(given.inputs[0].shape[-1]), self._column(given.shape[-1], second=True)
        k, n = Affine.axis(depth), Affine.axis(columns)
        right = self.term(b, broadcast_index((*outer[:-1], k, n), b.shape), ())
        if not isinstance(right, Load) or right.node in self.labels or right.guards:
            raise PlanError(
                "the right operand of a product is computed in its body, and not read from a tensor"
            )
        if self.row in right.axes:
            raise RowsDifferError
        left = self.term(a, broadcast_index((*outer, k), a.shape), ())
        in_place = isinstance(left, Load) and left.node not in self.labels and not left.guards
        if in_place and isinstance(left, Load):
            in_place = left.address.stride(depth) == 1 and (
                self.row is None or left.address.stride(self.row) > 0
            )
        ring = None if in_place else self.new_block("operand", node, a.dtype, depth)
        return BodyProduct(
            left, ring, right, self.new_block("product", node, node.dtype, columns), depth, columns
        )

    def _reduce(self, node: Node, index: Index, guards: Guards) -> Term:
        source = self.given[node].inputs[0]
        along = {axis: source.shape[axis] for axis in node.attrs["axes"] if source.shape[axis] != 1}
        if len(along) > 1 or (
            along and self.column_of([axis for at in index for axis in at.axes]) is not None
        ):
            raise PlanError(f"its {node.origin.op} does not run along one row at a time")
        axes = {position: self._column(length) for position, length in along.items()}
        inner = tuple(Affine.axis(axes[n]) if n in axes else at for n, at in enumerate(index))
        term = self.term(node.inputs[0], inner, ())
        return self._make(Reduce, node, (term,), frozenset(axes.values())) if axes else term

    def _request_tile(self, node: Node, index: Index) -> None:
        """The stages share their blocks, and so one tile."""

    def varies_by_trip(self, axes: Collection[int]) -> bool:
        formulas = [self.positions.get(axis, self.lengths[axis]) for axis in axes]
        return not self.loop.by_trip.isdisjoint(dims_of(formulas))


def _long_axes(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def _at_full_size(nest: LoopNest) -> tuple[Graph, dict[Node, Node]]:
    """The body with each shape at its largest, and the nest's own node for each of its nodes."""
    new: dict[Node, Node] = {}
    for node in nest.body.nodes:
        keeps = not node.inputs or ops.lookup(node.op).immediate
        attrs = node.attrs if keeps else map_sizes(node.attrs, lambda size: size.bounds[1])
        type = TensorType(node.dtype, tuple(map(upper, node.shape)))
        new[node] = Node(node.op, tuple(new[x] for x in node.inputs), type, node.origin, attrs)
    return nest.body.replaced(new), {full: own for own, full in new.items()}
