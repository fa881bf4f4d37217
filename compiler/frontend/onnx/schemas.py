"""Finds what an op means at a model's opset, and holds a node to that."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import onnx
from onnx.defs import OpSchema

from ascforge.compiler.frontend.onnx import contrib
from ascforge.ir.errors import AscforgeError

OLDEST_OPSET = 6
NEWEST_OPSET = 29
"""An op revised after this opset may mean something that its converter does not know."""

Opsets = Mapping[str, int]


def domain_of(item: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    """The standard domain has two spellings."""
    return "" if item.domain == "ai.onnx" else str(item.domain)


def qualified_name(node: onnx.NodeProto) -> str:
    """Such as `Relu` or `com.microsoft.BiasGelu`."""
    return f"{domain_of(node)}.{node.op_type}" if domain_of(node) else str(node.op_type)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


@functools.lru_cache(maxsize=4096)
def find_schema(op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def standard_opset(opsets: Opsets) -> int:
    opset, known = opsets.get("", 0), onnx.defs.onnx_opset_version()
    if opset < 1:
        raise AscforgeError("the model names no ONNX opset, perhaps a cut-off copy; export it again")
    if opset > known:
        raise AscforgeError(
            f"the model uses opset {opset} but onnx {onnx.__version__} ends at {known}; "
            "upgrade onnx, or export at a lower opset"
        )
    return opset


def checked_schema(node: onnx.NodeProto, opset: int) -> OpSchema:
    """The node's schema, once its operands, results and attributes are seen to agree with it."""
    schema = None if domain_of(node) else find_schema(node.op_type, opset)
    if schema is None and qualified_name(node) in contrib.SIGNATURES:
        return _checked_contrib_schema(node)
    if schema is None:
        raise AscforgeError(f"opset {opset} has no such op; export at a later opset")
    oldest = find_schema(node.op_type, OLDEST_OPSET)
    if (oldest and schema.since_version < oldest.since_version) or schema.since_version > NEWEST_OPSET:
        raise AscforgeError(
            f"version {schema.since_version} of this op is not supported; "
            f"export at an opset from {OLDEST_OPSET} to {NEWEST_OPSET}, or use onnx.version_converter"
        )
    problem = _arity_problem(node, schema) or _attribute_problem(node, schema)
    if problem:
        raise AscforgeError(f"{problem} in opset {opset}; export the model again")
    return schema


def _checked_contrib_schema(node: onnx.NodeProto) -> OpSchema:
    schema = contrib.contrib_schema(qualified_name(node))
    if part := contrib.unsupported_part(node, schema):
        raise AscforgeError(f"its {part} is not supported; use the model from before onnxruntime changed it")
    if problem := _arity_problem(node, schema) or _attribute_problem(node, schema):
        raise AscforgeError(f"{problem}; export the model again")
    return schema


def _arity_problem(node: onnx.NodeProto, schema: OpSchema) -> str | None:
    if not schema.min_input <= len(node.input) <= schema.max_input:
        return f"the op does not take {len(node.input)} input(s)"
    if not schema.min_output <= len(node.output) <= schema.max_output:
        return f"the op does not give {len(node.output)} output(s)"
    return None


def _attribute_problem(node: onnx.NodeProto, schema: OpSchema) -> str | None:
    formal = schema.attributes
    for attribute in node.attribute:
        if attribute.name not in formal:
            return f"the op has no attribute {attribute.name!r}"
        expected: Any = formal[attribute.name].type
        if attribute.type != expected.value or attribute.ref_attr_name:
            return f"attribute {attribute.name!r} must be of type {expected.name}"
    given = {attribute.name for attribute in node.attribute}
    missing = sorted(name for name, attribute in formal.items() if attribute.required and name not in given)
    return f"attribute {missing[0]!r} is required" if missing else None
