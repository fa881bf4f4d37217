"""Loads an ONNX model to suit the user's weights and data."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from ascforge._arrays import Arrays
from ascforge._inputs import convert, fit
from ascforge._loaded import Hints, Model
from ascforge._options import Options
from ascforge.compiler.frontend.onnx import NotConstantError, declared_inputs, import_onnx, load_model
from ascforge.compiler.frontend.onnx.tensors import graph_dtype
from ascforge.ir.dtypes import Array, TensorType
from ascforge.ir.errors import AscforgeError

_LISTED_NAMES = 10


def load_onnx(
    source: Path | onnx.ModelProto, options: Options, hints: Hints, weights: Mapping[str, Array]
) -> Model:
    """A weight replaces the initializer of its name, or turns the input of its name into a constant."""
    model = load_model(source)
    declared = declared_inputs(model)
    notes: list[str] = []
    if replaced := {name: array for name, array in weights.items() if name not in declared}:
        source = _with_initializers(model.proto, replaced, notes, model.where)
        model = replace(model, proto=source)
    fixed = {name: array for name, array in weights.items() if name in declared}
    inputs = {
        name: f"{dtype}[{','.join('?' if axis is None else str(axis) for axis in axes)}]"
        for name, (dtype, axes) in declared.items()
        if name not in fixed
    }
    options = hints.own_options(options, inputs, {axis for _, axes in declared.values() for axis in axes})
    shapes, data = {**hints.input_shapes(inputs), **options.shapes}, hints.named_data(inputs)
    constants: dict[str, Array] = {}
    while True:
        constants |= {name: convert(name, array, declared[name][0], notes) for name, array in fixed.items()}
        try:
            graph = import_onnx(model, shapes=shapes, dims=options.dims, constants=constants)
            break
        except NotConstantError as error:
            fixed = {name: data.pop(name) for name in error.inputs if name in data}
            if not fixed:
                raise AscforgeError(f"{error.message}, or give it with --weights", error.where) from None
            notes += [f"a shape depends on {name!r}, so its given value is compiled in" for name in fixed]
    rest = Arrays(data, hints.data.where) if hints.data else None
    return Model(graph, options, rest, tuple(notes), source, constants)


def _with_initializers(
    proto: onnx.ModelProto, weights: Mapping[str, Array], notes: list[str], where: str
) -> onnx.ModelProto:
    proto = copy.deepcopy(proto)
    tensors = {tensor.name: tensor for tensor in proto.graph.initializer}
    for name, array in weights.items():
        if name not in tensors:
            known = [*map(repr, list(tensors)[:_LISTED_NAMES]), *["..."] * (len(tensors) > _LISTED_NAMES)]
            raise AscforgeError(
                f"there is no initializer or input {name!r} to take that weight; "
                f"the initializers are {', '.join(known) or 'none'}",
                where,
            )
        type = TensorType(graph_dtype(tensors[name].data_type), tuple(tensors[name].dims))
        tensors[name].CopyFrom(onnx.numpy_helper.from_array(fit(name, array, type, notes, where), name))
    return proto
