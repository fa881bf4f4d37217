"""What a model is given: its inputs with their free axes, and its initializers as weights."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx

from ascforge.compiler.frontend.free_axes import Axis, Declared, bind_axes, check_known
from ascforge.compiler.frontend.onnx.loading import OnnxModel, Source, load_model
from ascforge.compiler.frontend.onnx.ordering import reads
from ascforge.compiler.frontend.onnx.tensors import graph_dtype, numpy_dtype
from ascforge.ir.constants import Constant
from ascforge.ir.conversion import check_array, convert
from ascforge.ir.dtypes import Shape, TensorType, format_shape
from ascforge.ir.errors import AscforgeError

_FLOAT_CODES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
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


def replaced_weights(
    model: OnnxModel, inputs: Collection[str], values: Mapping[str, Constant]
) -> dict[str, Constant]:
    """The values that stand in for initializers. Every other one must name an input."""
    stored = {tensor.name: tensor for tensor in model.proto.graph.initializer}
    check_known(values, [*stored, *inputs], "weight or input")
    return {
        name: fitted(name, values[name], numpy_dtype(tensor.data_type), tuple(tensor.dims))
        for name, tensor in stored.items()
        if name in values
    }


def fitted(name: str, value: Constant, dtype: np.dtype[Any], shape: Shape) -> Constant:
    check_array(name, value, shape, f"{dtype.name}{format_shape(shape)}")
    return convert(name, value, dtype, [])


def trained_names(model: OnnxModel) -> list[str]:
    """ONNX does not mark its parameters. They are taken to be the float tensors, but for running statistics.

    Scalars are left out too, since exporters store a formula's literals as initializers.
    """
    graph = model.proto.graph
    statistics = {
        name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]
    }
    used = {name for node in graph.node for name in reads(node)} - statistics
    return [t.name for t in graph.initializer if t.data_type in _FLOAT_CODES and t.dims and t.name in used]
