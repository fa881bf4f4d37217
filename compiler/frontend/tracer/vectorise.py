"""Rewrites the body of a loop, traced on one block, into ops on all blocks at once.

`AxisVectoriser` widens the axis that the blocks lie along. It allows a short last block, but only ops that
treat each position of that axis alone. `BatchVectoriser` adds a leading axis that counts the trips, as `vmap`
does. It allows any op within a block, but only whole blocks.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ascforge.compiler.frontend.arrange import align, positions, replaced
from ascforge.compiler.frontend.compositions import flat_index
from ascforge.ir import ops
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.graph import Node, Origin, upstream
from ascforge.ir.value import Value

_Varying = TypeVar("_Varying")


class CannotVectoriseError(Exception):
    """Its message names the op."""


class _Vectoriser(Generic[_Varying]):
    def __init__(self, builder: Builder, varying: Mapping[Node, _Varying]) -> None:
        self.builder = builder
        self.varying = dict(varying)
        """The nodes that differ between iterations."""

    def vectorise(self, root: Node) -> None:
        for node in upstream([root]):
            if node not in self.varying and any(operand in self.varying for operand in node.inputs):
                with self.builder.at(self.origin(node)):
                    self.varying[node] = self.rule(node) or self._expanded(node)

    def _expanded(self, node: Node) -> _Varying:
        expand = ops.lookup(node.op).expand
        if expand is None:
            raise CannotVectoriseError(f"{node.origin.op} at {node.origin.where}")
        with self.builder.at(node.origin):
            result = expand(*(Value(self.builder, operand) for operand in node.inputs), **node.attrs).node
        self.vectorise(result)
        return self.varying[result]

    def origin(self, node: Node) -> Origin:
        return node.origin

    def rule(self, node: Node) -> _Varying | None:
        raise NotImplementedError


class Widened(NamedTuple):
    value: Value
    axis: int


class AxisVectoriser(_Vectoriser[Widened]):
    def rule(self, node: Node) -> Widened | None:
        if ops.lookup(node.op).kind is ops.Kind.ELEMENTWISE or node.op in ("concat", "matmul"):
            return self._aligned(node)
        first, *others = node.inputs
        if node.op == "gather" and first not in self.varying:
            indices, axis = self.varying[others[0]]
            return Widened(
                self._replay(node, [Value(self.builder, first), indices]), node.attrs["axis"] + axis
            )
        if any(other in self.varying for other in others):
            return None
        value, axis = self.varying[first]
        if node.op == "reshape":
            return _widen_reshape(value, axis, first.shape, node.shape)
        place = _surviving_axis(node, axis)
        if place is None or node.shape[place] != first.shape[axis]:
            return None
        attrs = dict(node.attrs)
        if "shape" in attrs:
            attrs["shape"] = replaced(node.shape, place, value.shape[axis])
        return Widened(value.op(node.op, *(Value(self.builder, x) for x in others), **attrs), place)

    def _aligned(self, node: Node) -> Widened | None:
        """For ops whose operands line up from the last axis, as in broadcasting."""
        moving = {x: self.varying[x] for x in node.inputs if x in self.varying}
        spans = {
            (axis - x.type.rank, x.shape[axis], value.shape[axis]) for x, (value, axis) in moving.items()
        }
        if len(spans) > 1:
            return None
        ((from_end, block, total),) = spans
        axis = node.type.rank + from_end
        if node.shape[axis] != block or (node.op == "concat" and axis == node.attrs["axis"]):
            return None
        if node.op == "matmul" and from_end >= -2:  # rows of the left operand, or columns of the right
            left, right = node.inputs
            if left is right or set(moving) != {left if from_end == -2 else right}:
                return None
            operands = [moving[x].value if x in moving else Value(self.builder, x) for x in node.inputs]
            return Widened(self._replay(node, operands), axis)
        operands = []
        for x in node.inputs:
            operand = moving[x].value if x in moving else uniform_along(Value(self.builder, x), from_end)
            if operand is None:
                return None
            operands.append(
                operand.broadcast(replaced(x.shape, axis, total)) if node.op == "concat" else operand
            )
        return Widened(self._replay(node, operands), axis)

    def _replay(self, node: Node, operands: list[Value]) -> Value:
        return self.builder.op(node.op, *operands, **node.attrs)


def uniform_along(value: Value, from_end: int) -> Value | None:
    """The value with length 1 on this axis, if it is the same all along it."""
    axis = value.rank + from_end
    if axis < 0 or value.shape[axis] == 1:
        return value
    first = value.slice(axis, 0, 1)
    if value.constant is not None and first.constant is not None:
        return (
            first
            if np.broadcast_to(first.constant, value.shape).tobytes() == value.constant.tobytes()
            else None
        )
    if value.node.op == "broadcast" and (source := uniform_along(value.operands[0], from_end)):
        return source.broadcast(first.shape)
    return None


def _surviving_axis(node: Node, axis: int) -> int | None:
    """Where an axis of the first operand is in the result, unless the op works along it."""
    attrs, growth = node.attrs, node.type.rank - node.inputs[0].type.rank
    match node.op:
        case "transpose":
            return int(attrs["perm"].index(axis))
        case "broadcast":
            return axis + growth
        case "slice":
            return axis if (attrs["starts"][axis], attrs["steps"][axis]) == (0, 1) else None
        case "pad":
            return axis
        case "gather" if axis != attrs["axis"]:
            return axis + growth if axis > attrs["axis"] else axis
        case "conv" | "conv_transpose" | "max_pool" | "mean_pool" | "sum_pool":
            return axis if axis == 0 else None
    return axis if "axes" in attrs and axis not in attrs["axes"] else None


def _widen_reshape(value: Value, axis: int, old: Shape, new: Shape) -> Widened | None:
    """The blocks stay apart if the axes before theirs are only regrouped among themselves."""
    places = [
        place
        for place in range(len(new))
        if math.prod(new[:place]) == math.prod(old[:axis]) and new[place] % old[axis] == 0
    ]
    if not places:
        return None
    place = min(places, key=lambda place: new[place] != old[axis])
    return Widened(value.reshape(replaced(new, place, new[place] // old[axis] * value.shape[axis])), place)


class BatchVectoriser(_Vectoriser[Value]):
    def __init__(self, builder: Builder, blocks: Mapping[Node, Widened], trips: int) -> None:
        self.trips = trips
        self._origins: dict[Origin, Origin] = {}
        varying = {}
        for block, (whole, axis) in blocks.items():
            with builder.at(block.origin):
                varying[block] = whole.reshape((*block.shape[:axis], trips, *block.shape[axis:])).move_axis(
                    axis, 0
                )
        super().__init__(builder, varying)

    def origin(self, node: Node) -> Origin:
        old = node.origin
        return old if old.tile is None else self._origins.setdefault(old, replace(old, tile=(1, *old.tile)))

    def every_trip(self, node: Node) -> Value:
        return self.varying.get(node) or Value(self.builder, node).broadcast((self.trips, *node.shape))

    def rule(self, node: Node) -> Value | None:
        attrs, shape = dict(node.attrs), (self.trips, *node.shape)
        if ops.lookup(node.op).kind is ops.Kind.ELEMENTWISE or node.op == "matmul":
            return self.builder.op(node.op, *(self._aligned(x, node.type.rank) for x in node.inputs), **attrs)
        if node.op == "concat":
            return self.builder.op("concat", *map(self.every_trip, node.inputs), axis=attrs["axis"] + 1)
        first, *others = node.inputs
        if node.op in ("gather_elements", "scatter_elements"):
            return self.builder.op(
                node.op, *map(self.every_trip, node.inputs), **attrs | {"axis": attrs["axis"] + 1}
            )
        if ops.overwrites(node) and others[0] not in self.varying:
            operands = self.every_trip(first), Value(self.builder, others[0]), self.every_trip(others[1])
            return self.builder.op(node.op, *operands, **{**attrs, "axis": attrs["axis"] + 1})
        if node.op == "gather" and first not in self.varying:
            gathered = Value(self.builder, first).op("gather", self.varying[others[0]], **attrs)
            return gathered.move_axis(attrs["axis"], 0)
        if node.op == "gather" and others[0] in self.varying:
            return self._gather_each(self.varying[first], self.varying[others[0]], attrs["axis"])
        if any(other in self.varying for other in others):
            return None
        value, rest = self.varying[first], [Value(self.builder, other) for other in others]
        match node.op:
            case "reshape":
                return value.reshape(shape)
            case "broadcast":
                return self._aligned(first, node.type.rank).broadcast(shape)
            case "transpose":
                return value.transpose((0, *(axis + 1 for axis in attrs["perm"])))
            case "slice":
                return value.op(
                    "slice", starts=(0, *attrs["starts"]), steps=(1, *attrs["steps"]), shape=shape
                )
            case "pad":
                return value.pad(((0, 0), *attrs["widths"]), attrs["value"])
            case "gather":
                return value.op("gather", *rest, axis=attrs["axis"] + 1)
            case "conv" | "conv_transpose" | "max_pool" | "mean_pool" | "sum_pool":
                return value.reshape((-1, *first.shape[1:])).op(node.op, *rest, **attrs).reshape(shape)
        if "axes" not in attrs:
            return None
        return value.op(node.op, *rest, **{**attrs, "axes": tuple(axis + 1 for axis in attrs["axes"])})

    def _gather_each(self, data: Value, indices: Value, axis: int) -> Value:
        """Each trip's indices point into its own data, so the trips are joined along the gathered axis."""
        trip = align(positions(data, self.trips, DType.I32), 0, indices.rank)
        flat = flat_index([trip, indices], (self.trips, data.shape[axis + 1]))
        joined = data.move_axis(0, axis).reshape((*data.shape[1 : axis + 1], -1, *data.shape[axis + 2 :]))
        return joined.op("gather", flat, axis=axis).move_axis(axis, 0)

    def _aligned(self, node: Node, rank: int) -> Value:
        """Ready to broadcast against a batch of tensors of this rank."""
        if node not in self.varying:
            return Value(self.builder, node)
        return self.varying[node].reshape((self.trips, *(1,) * (rank - node.type.rank), *node.shape))
