"""Which axes of a weight are its inputs and its outputs, and the fans that follow."""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

from ascforge.compiler.frontend.tracer.dtypes import ArgumentError
from ascforge.ir.dtypes import Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node

Axes: TypeAlias = int | tuple[int, ...] | None


class AxisType(enum.Enum):
    IN_AXIS = "in_axis"
    OUT_AXIS = "out_axis"
    BATCH_AXIS = "batch_axis"
    NONE = None


def _canonical(axes: Axes) -> Shape:
    items = () if axes is None else axes if isinstance(axes, tuple) else (axes,)
    if not all(isinstance(item, int) for item in items):
        raise ArgumentError(f"{axes!r} does not name axes; give an int, a tuple of ints or None")
    return tuple(sorted(items))


class _FanFields(NamedTuple):
    in_axis: Shape
    out_axis: Shape
    batch_axis: Shape


@dataclass(init=False, repr=False, eq=False)  # so that `dataclasses.replace` works on it too
class FanAxes(_FanFields):  # type: ignore[misc]
    """A named tuple. The axes that are not listed form the receptive field.

    Each field is a sorted tuple from the start, so that `==`, `!=` and `hash` agree.
    """

    __slots__ = ()
    in_axis: Shape
    out_axis: Shape
    batch_axis: Shape

    AxisType = AxisType

    def __new__(cls, in_axis: Axes, out_axis: Axes, batch_axis: Axes = ()) -> Self:
        return super().__new__(cls, _canonical(in_axis), _canonical(out_axis), _canonical(batch_axis))

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> Self:  # type: ignore[override]
        return cls(*iterable)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FanAxes) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def canonicalize(self) -> "FanAxes":
        return self

    def prepend_axis(self, *, axis_type: "AxisType") -> "FanAxes":  # type: ignore[valid-type]
        """For the same weight with a new first axis."""
        return self._insert_axis(0, axis_type=axis_type)

    def append_axis(self, *, axis_type: "AxisType") -> "FanAxes":  # type: ignore[valid-type]
        """For the same weight with a new last axis."""
        return self._insert_axis(-1, axis_type=axis_type)

    def _insert_axis(self, new: int, *, axis_type: enum.Enum) -> "FanAxes":
        if new not in (0, -1):
            raise ValueError(f"an axis cannot be inserted at {new}; use 0 or -1")
        if not isinstance(axis_type, AxisType):
            raise ArgumentError(f"axis_type is {axis_type!r}; pass one such as AxisType.BATCH_AXIS")

        def moved(field: str) -> Shape:
            old: Shape = getattr(self, field)
            shifted = (axis + (axis >= 0) if new == 0 else axis - (axis < 0) for axis in old)
            return (*shifted, *([new] if axis_type.value == field else []))

        return FanAxes(moved("in_axis"), moved("out_axis"), moved("batch_axis"))


def maybe_prepend_axis(axes: FanAxes | None, *, axis_type: AxisType) -> FanAxes | None:
    return None if axes is None else axes.prepend_axis(axis_type=axis_type)


def compute_fans(shape: Shape, axes: FanAxes) -> tuple[float, float]:
    """The fan in and the fan out."""
    if not isinstance(axes, FanAxes):
        raise ArgumentError(f"the fan axes are {axes!r}; pass FanAxes(in_axis, out_axis)")
    named = [axis for group in axes for axis in group]
    if any(not -len(shape) <= axis < len(shape) for axis in named):
        raise AscforgeError(f"{axes} does not suit the shape {list(shape)}; name axes that it has")
    if len({axis % len(shape) for axis in named}) < len(named):
        raise AscforgeError(f"{axes} names an axis of the shape {list(shape)} twice; give each axis one role")
    inputs, outputs, batch = (math.prod(shape[axis] for axis in group) for group in axes)
    field = math.prod(shape) / max(inputs * outputs * batch, 1)
    return inputs * field, outputs * field


def infer_fan_axes(graph: Graph, weight: Node) -> FanAxes | None:
    """From the first op that multiplies by the weight, which may see it cast or transposed."""
    seen = [(weight, tuple(range(weight.type.rank)))]
    for node, own in seen:
        for user in graph.users(node):
            if user.op in ("cast", "stop_gradient"):
                seen.append((user, own))
            elif user.op == "transpose":
                seen.append((user, tuple(own[axis] for axis in user.attrs["perm"])))
            elif user.op == "matmul":
                rows, columns = own[-2:]
                return (
                    FanAxes(rows, columns, own[:-2])
                    if user.inputs[1] is node
                    else FanAxes(columns, rows, own[:-2])
                )
            elif user.op in ("conv", "conv_transpose") and user.inputs[1] is node:
                return FanAxes(own[1], own[0]) if user.op == "conv" else FanAxes(own[0], own[1])
    return FanAxes(-2, -1) if weight.type.rank >= 2 else None
