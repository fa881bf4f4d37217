"""A model's initializers as weights: replacing their values, and telling which of them are trained."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from ascforge.compiler.frontend.onnx.loading import OnnxModel
from ascforge.compiler.frontend.onnx.ordering import reads
from ascforge.compiler.frontend.onnx.tensors import numpy_dtype
from ascforge.ir.constants import Constant
from ascforge.ir.conversion import check_array, convert
from ascforge.ir.dtypes import Shape, format_shape
from ascforge.ir.errors import AscforgeError

_NAMES_SHOWN = 12
_FLOAT_CODES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def replaced_weights(
    model: OnnxModel, inputs: Collection[str], values: Mapping[str, Constant]
) -> dict[str, Constant]:
    """The values that stand in for initializers. Every other one must name an input."""
    stored = {tensor.name: tensor for tensor in model.proto.graph.initializer}
    for name in values:
        if name not in stored and name not in inputs:
            known = [*stored, *inputs]
            names = ", ".join(map(repr, known[:_NAMES_SHOWN])) + ", ..." * (len(known) > _NAMES_SHOWN)
            raise AscforgeError(f"the model has no weight or input named {name!r}; use {names or 'none'}")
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
