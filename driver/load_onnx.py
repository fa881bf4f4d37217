"""Loads an ONNX model to suit the user's weights and data."""

from collections.abc import Mapping
from pathlib import Path

import onnx

from ascforge.compiler.frontend.free_axes import format_axes
from ascforge.compiler.frontend.onnx import (
    NotConstantError,
    declared_inputs,
    import_onnx,
    import_with_parameters,
    load_model,
)
from ascforge.compiler.frontend.onnx.loading import Source
from ascforge.driver.model import Hints, Model, with_backward
from ascforge.driver.options import Options
from ascforge.driver.user_files import note_read
from ascforge.ir.constants import Constant
from ascforge.ir.dtypes import Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph
from ascforge.runtime.array_files import Arrays


def load_onnx(source: Path | onnx.ModelProto, options: Options, hints: Hints) -> Model:
    """A weight replaces the initializer of its name, or turns the input of its name into a constant."""
    model = load_model(source)
    weights = options.read_weights()
    # The importer never opens the file of an initializer that is replaced or unused.
    for entry in (entry for tensor in model.proto.graph.initializer for entry in tensor.external_data):
        if model.path and entry.key == "location":
            note_read(model.path.parent / entry.value)
    declared = declared_inputs(model)
    inputs = {
        name: f"{dtype}{format_axes(axes)}" for name, (dtype, axes) in declared.items() if name not in weights
    }
    options = hints.own_options(options, inputs, {axis for _, axes in declared.values() for axis in axes})
    data = hints.named_data(inputs, options.state.values())
    shapes = {**hints.input_shapes(inputs, data), **options.shapes}
    constants, notes = dict(weights), []
    while True:
        try:
            graph = _import(model, options, shapes, constants)
            break
        except NotConstantError as error:
            fixed = {name: data.pop(name) for name in error.inputs if name in data}
            if not error.inputs:
                raise
            if not fixed:
                raise AscforgeError(f"{error.message}, or give it with --weights", error.where) from None
            constants |= fixed
            notes += [f"a shape depends on {name!r}, so its given value is compiled in" for name in fixed]
    rest = Arrays(data, hints.data.where) if hints.data else None
    return Model(graph, options, rest, tuple(notes), None if options.grad else lambda: model, constants)


def _import(
    model: Source, options: Options, shapes: Mapping[str, Shape], constants: Mapping[str, Constant]
) -> Graph:
    if not options.grad:
        return import_onnx(model, shapes=shapes, dims=options.dims, constants=constants)
    return with_backward(
        *import_with_parameters(model, shapes=shapes, dims=options.dims, constants=constants)
    )
