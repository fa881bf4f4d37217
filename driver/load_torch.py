"""Loads a PyTorch model to suit the user's weights and data."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ascforge.compiler.frontend.data_lengths import DataDependentError
from ascforge.compiler.frontend.free_axes import check_known, format_axes, with_tied_axes
from ascforge.compiler.frontend.torch.capture import CapturedModel, capture
from ascforge.compiler.frontend.torch.eager import EagerModel
from ascforge.compiler.frontend.torch.eager_checks import check_short_axes, lost_changes
from ascforge.compiler.frontend.torch.locations import refusal
from ascforge.compiler.frontend.torch.model import differentiated, import_model, import_with_gradients
from ascforge.compiler.frontend.torch.tensors import TORCH_DTYPES, TensorMeta
from ascforge.compiler.frontend.torch.tracing import quietly
from ascforge.compiler.frontend.torch.wide_sums import WideSums
from ascforge.compiler.frontend.tracer.dtypes import as_array, to_torch
from ascforge.driver.inputs import fit
from ascforge.driver.model import Hints, Model, SecondOpinion
from ascforge.driver.options import Options
from ascforge.driver.state import State
from ascforge.ir.constants import Constant
from ascforge.ir.dtypes import Array, DType, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph
from ascforge.ir.lengths import output_lengths, padded
from ascforge.ir.sizes import Binding
from ascforge.runtime.array_files import Arrays

if TYPE_CHECKING:
    from ascforge.compiler.frontend.onnx.loading import OnnxModel


def load_torch(source: Any, options: Options, hints: Hints, example_inputs: Sequence[Any] | None) -> Model:
    """A weight replaces the module's tensor of its name, or turns the input of its name into a constant."""
    weights = options.read_weights()
    sampled = None if hints.data else weights.keys() | hints.shapes.keys()
    with torch.inference_mode(False):  # in which every gradient would be zero
        return _load(
            capture(source, example_inputs, options.shapes, options.dims, sampled), options, hints, weights
        )


def _load(model: CapturedModel, options: Options, hints: Hints, weights: Mapping[str, Constant]) -> Model:
    inputs = {
        name: f"{t}{format_axes(axes)}" for name, (t, axes) in model.inputs.items() if name not in weights
    }
    options = hints.own_options(options, inputs, {axis for _, axes in model.inputs.values() for axis in axes})
    options = replace(options, dims={**model.own_ranges, **options.dims})
    given = hints.named_data(inputs, [*model.writes, *options.state.values()])
    shapes = {**hints.input_shapes(model.inputs, {**given, **weights}), **options.shapes}

    def imported(ties: Binding) -> tuple[Graph, dict[str, torch.Tensor], dict[str, Array], list[str]]:
        notes: list[str] = []
        types, rest = model.bind(shapes, options.dims, ties), dict(given)
        values = _values(model, types, weights, notes)
        check_short_axes(model, types, values)
        return _import(model, types, values, rest, notes), values, rest, notes

    try:
        graph, values, data, notes = with_tied_axes(imported)
    except AscforgeError as error:
        error.where = error.where or model.name
        raise
    if lost := ", ".join(map(repr, lost_changes(model, values))):
        advice = "register it as a buffer and write it in place to make it state"
        warnings.warn(f"{model.name}: every run starts from the same {lost}; {advice}", stacklevel=2)
    eager = EagerModel(model, differentiated(model, graph) if options.grad else (), output_lengths(graph))
    if options.grad:
        graph = import_with_gradients(model, graph, values, eager)
    return Model(
        graph,
        options,
        Arrays(data, hints.data.where) if hints.data else None,
        tuple(notes),
        None if options.grad else functools.cache(lambda: _as_onnx(model, values)),
        {name: as_array(values[name]) for name in model.inputs if name not in graph.inputs},
        second_opinion=SecondOpinion("eager PyTorch", functools.partial(_run_eagerly, eager, graph, values)),
        state=State(
            {model.new_name(name): name for name in model.writes},
            {name: as_array(values[name]) for name in model.writes if name in values},
            frozenset(model.new_name(name) for name in model.writes if model.is_statistic(name)),
        ),
    )


def _values(
    model: CapturedModel, types: Mapping[str, TensorType], weights: Mapping[str, Constant], notes: list[str]
) -> dict[str, torch.Tensor]:
    """Each weight under its first name, and the inputs that `weights` fixes."""
    given: dict[str, torch.Tensor] = {}
    check_known(weights, [*model.weights, *types], "weight or input")
    for name, array in weights.items():
        first = model.first_names.get(name, name)
        if name in types or model.weights[name].dtype in TORCH_DTYPES.values():
            array = fit(name, array, types.get(name) or TensorMeta.of(model.weights[name]).type, notes)
        tensor = to_torch(np.array(array))
        if not torch.allclose(given.setdefault(first, tensor), tensor, 0, 0, equal_nan=True):
            raise AscforgeError(
                f"{first!r} and {name!r} are tied, but were given other values; give only one"
            )
    own = {name: model.weights[name].detach() for name in model.first_names.values()}
    # A module may be trained further, which must not change the compiled model.
    return {name: given[name] if name in given else x.clone() for name, x in own.items()} | given


def _import(
    model: CapturedModel,
    types: Mapping[str, TensorType],
    values: dict[str, torch.Tensor],
    data: dict[str, Array],
    notes: list[str],
) -> Graph:
    """An input on which a shape depends moves from `data` to `values`."""
    while True:
        try:
            return import_model(model, types, values)
        except DataDependentError as error:
            fixed = [name for name in error.inputs if name in data]
            if not fixed or not set(fixed).isdisjoint(model.writes):
                raise
            values |= {name: to_torch(fit(name, data.pop(name), types[name], notes).copy()) for name in fixed}
            notes += [f"a shape depends on {name!r}, so its given value is compiled in" for name in fixed]


def _run_eagerly(
    eager: EagerModel, graph: Graph, values: Mapping[str, torch.Tensor], inputs: Mapping[str, Array]
) -> dict[str, Array]:
    narrow = any(node.dtype in (DType.F16, DType.BF16) for node in graph.nodes)
    try:
        with quietly(), torch.inference_mode(False), WideSums() if narrow else nullcontext():
            outputs = eager({**values, **{name: to_torch(array) for name, array in inputs.items()}})
    except Exception as error:
        raise refusal(error, "it raises on these inputs", "give others with --inputs") from None
    return padded(graph, {name: as_array(tensor) for name, tensor in outputs.items()})


def _as_onnx(model: CapturedModel, values: Mapping[str, torch.Tensor]) -> "OnnxModel":
    from ascforge.compiler.frontend.onnx import load_model
    from ascforge.compiler.frontend.torch.onnx_export import export_onnx

    return load_model(export_onnx(model, values))
