"""A model's inputs, and the binding of their free axes."""

from collections.abc import Mapping

import onnx

from ascforge.compiler.frontend.free_axes import Axis, Declared, bind_axes
from ascforge.compiler.frontend.onnx.loading import Source, load_model
from ascforge.compiler.frontend.onnx.tensors import graph_dtype
from ascforge.ir.dtypes import Shape, TensorType
from ascforge.ir.errors import AscforgeError

# Exporters write these for axes that have nothing to do with one another.
_PLACEHOLDERS = ("", "?", "None", "-1")


def declared_inputs(model: Source) -> dict[str, Declared]:
    """The inputs that a caller must supply, in order. Older models also list their weights as inputs."""
    model = load_model(model)
    weights = {tensor.name for tensor in model.proto.graph.initializer}
    declared: dict[str, Declared] = {}
    for info in model.proto.graph.input:
        where = f"{model.where}: input {info.name!r}"
        if info.name in declared:
            raise AscforgeError("two inputs have this name; rename one", where)
        if info.name not in weights:
            try:
                declared[info.name] = _declaration(info.type)
            except AscforgeError as error:
                raise AscforgeError(error.message, where) from None
    return declared


def _declaration(type: onnx.TypeProto) -> Declared:
    kind = (type.WhichOneof("value") or "untyped").removesuffix("_type")
    if kind != "tensor":
        raise AscforgeError(f"{kind} values are not supported; export the model with plain tensors")
    return graph_dtype(type.tensor_type.elem_type), tuple(map(_axis, type.tensor_type.shape.dim))


def _axis(dim: onnx.TensorShapeProto.Dimension) -> Axis:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _PLACEHOLDERS else dim.dim_param


def bind_inputs(
    source: Source, shapes: Mapping[str, Shape], dims: Mapping[str, int]
) -> dict[str, TensorType]:
    model = load_model(source)
    declared = declared_inputs(model)
    unranked = {info.name for info in model.proto.graph.input if not info.type.tensor_type.HasField("shape")}
    return bind_axes(declared, shapes, dims, unranked)
