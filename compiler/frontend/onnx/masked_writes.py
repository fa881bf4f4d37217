"""Gives fixed shapes to `x[mask] = value`, which exporters write with a tensor of the mask's true positions.

    ScatterND(x, Transpose(NonZero(mask)), updates)   ->   ScatterND(x, mask, updates)

The updates were repeated or cut to the number of those positions. That step is dropped, because the converter
takes them in turn and starts again at their end.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from ascforge.compiler.frontend.onnx.schemas import domain_of


def without_positions(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """The nodes that find the positions stay, and are dead unless something else reads them."""
    if not any(node.op_type == "NonZero" for node in nodes):
        return nodes
    producers = {name: node for node in nodes if not domain_of(node) for name in node.output if name}
    return [new for node in nodes for new in _masked_write(node, producers) or [node]]


def _masked_write(node: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto]) -> list[onnx.NodeProto]:
    def made_by(op_type: str, user: onnx.NodeProto | None, index: int = 0) -> onnx.NodeProto | None:
        found = producers.get(user.input[index]) if user and index < len(user.input) else None
        return found if found and found.op_type == op_type and found.input else None

    def step(op_type: str, *inputs: str, **attrs: Any) -> str:
        name = f"{node.output[0]}/masked_{len(steps)}"
        steps.append(helper.make_node(op_type, inputs, [name], node.name, **attrs))
        return name

    def number(value: int) -> str:
        return step("Constant", value=helper.make_tensor("", onnx.TensorProto.INT64, [1], [value]))

    steps: list[onnx.NodeProto] = []
    if node.op_type != "ScatterND" or domain_of(node) or len(node.output) != 1:
        return []
    flipped = made_by("Transpose", node, 1)
    found = made_by("NonZero", flipped)
    if not flipped or not found or any(list(perm.ints) != [1, 0] for perm in flipped.attribute):
        return []
    if any(attribute.s != b"none" for attribute in node.attribute):
        return []
    repeated, cut = made_by("Expand", made_by("Reshape", node, 2)), made_by("Slice", node, 2)
    shape = made_by("Concat", repeated, 1)
    if repeated and shape and made_by("ReduceSum", shape):
        updates = step("Expand", repeated.input[0], step("Concat", number(1), *shape.input[1:], axis=0))
    elif repeated and made_by("ReduceSum", repeated, 1):
        updates = repeated.input[0]
    elif cut and made_by("Shape", made_by("Gather", made_by("Unsqueeze", cut, 2))):
        updates = step("Slice", *cut.input[:2], number(2**62), *cut.input[3:])
    else:
        return []
    mask = step("Cast", found.input[0], to=onnx.TensorProto.BOOL)
    return [*steps, helper.make_node("ScatterND", [node.input[0], mask, updates], node.output, node.name)]
