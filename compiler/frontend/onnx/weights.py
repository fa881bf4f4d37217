"""A model's initializers as weights: replacing their values, and telling which of them are trained."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from ascforge.compiler.frontend.onnx.loading import Model
from ascforge.compiler.frontend.onnx.ordering import reads
from ascforge.compiler.frontend.onnx.tensors import numpy_dtype
from ascforge.ir.dtypes import Array, Shape, format_shape, widen
from ascforge.ir.errors import AscforgeError

_NAMES_SHOWN = 12
_FLOAT_CODES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def replaced_weights(model: Model, inputs: Collection[str], values: Mapping[str, Array]) -> dict[str, Array]:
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


def fitted(name: str, value: Array, dtype: np.dtype[Any], shape: Shape) -> Array:
    """Floats may be rounded to another float type. No other conversion may change a value."""
    value = widen(np.asarray(value))
    if value.shape == shape and value.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = value.astype(dtype)
        if dtype.kind not in "biu" or np.array_equal(converted, value):
            return converted
    raise AscforgeError(
        f"{name!r} is {dtype.name}{format_shape(shape)} but was given {value.dtype.name}"
        f"{format_shape(value.shape)}; give a value of that type and shape"
    )


def trained_names(model: Model) -> list[str]:
    """ONNX does not mark its parameters. They are taken to be the float tensors, but for running statistics.

    Scalars are left out too, since exporters store a formula's literals as initializers.
    """
    graph = model.proto.graph
    statistics = {
        name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]
    }
    used = {name for node in graph.node for name in reads(node)} - statistics
    return [t.name for t in graph.initializer if t.data_type in _FLOAT_CODES and t.dims and t.name in used]
