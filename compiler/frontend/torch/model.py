"""Builds the graph of a captured model: its forward pass, and with gradients its backward pass too."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from ascforge.compiler.frontend.torch.capture import CapturedModel
from ascforge.compiler.frontend.torch.eager import EagerModel
from ascforge.compiler.frontend.torch.importer import AtenImporter
from ascforge.compiler.frontend.torch.locations import refusal
from ascforge.compiler.frontend.torch.overrides import overriding
from ascforge.compiler.frontend.torch.symbols import TorchSizes
from ascforge.compiler.frontend.torch.tensors import COMPLEX_DTYPES, AtenTensor, graph_dtype
from ascforge.compiler.frontend.torch.tracing import quietly, trace
from ascforge.compiler.passes.autodiff import check_differentiable
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Origin
from ascforge.ir.value import Value


def import_model(
    model: CapturedModel, types: Mapping[str, TensorType], values: Mapping[str, torch.Tensor]
) -> Graph:
    """`values` has each weight by its first name, and any inputs that are fixed.

    A tensor that the model writes is an input all the same, and its new value follows the model's outputs.
    """
    importer = AtenImporter(builder := Builder(model.name))
    tensors = _sources(builder, model, types, values)
    signature = model.program.graph_signature
    arguments = [_argument(builder, model, spec, tensors) for spec in signature.input_specs]
    with quietly():
        results = importer.run(model.program.graph_module, arguments)
    own = [
        x
        for x, spec in zip(results, signature.output_specs, strict=True)
        if spec.kind is OutputKind.USER_OUTPUT
    ]
    outputs = {name: x for name, x in zip(model.outputs, own, strict=True) if name is not None}
    return finish(
        importer, outputs | {model.new_name(name): results[at] for name, at in model.writes.items()}
    )


def _argument(builder: Builder, model: CapturedModel, spec: Any, tensors: Mapping[str, AtenTensor]) -> Any:
    if isinstance(spec.arg, ConstantArgument):
        return spec.arg.value
    if spec.kind is InputKind.TOKEN:
        return None
    x = tensors[model.first_names.get(spec.target, spec.arg.name)]
    if model.is_complex(spec.arg.name):
        return AtenTensor.of_pairs(x.value(builder))
    return x.known().item() if x.is_number and x.is_known else x


def differentiated(model: CapturedModel, forward: Graph) -> list[str]:
    """The float inputs and parameters that the model reads, and the buffers that could be parameters."""
    weights = [
        model.first_names[spec.target]
        for spec in model.program.graph_signature.input_specs
        if spec.target in model.read_weights and _is_trained(model, spec)
    ]
    inputs = [name for name, node in forward.inputs.items() if name in model.inputs and node.dtype.is_float]
    return [*inputs, *dict.fromkeys(weights)]


def _is_trained(model: CapturedModel, spec: Any) -> bool:
    if spec.kind not in (InputKind.PARAMETER, InputKind.BUFFER):
        return False
    weight = model.weights[spec.target]
    like_parameter = spec.persistent and weight.ndim and not model.is_statistic(spec.target)
    unwritten = model.first_names[spec.target] not in model.writes
    return bool(
        weight.is_floating_point() and (spec.kind is InputKind.PARAMETER or (like_parameter and unwritten))
    )


def import_with_gradients(
    model: CapturedModel, forward: Graph, values: Mapping[str, torch.Tensor], eager: EagerModel
) -> Graph:
    """Adds an input `grad_Y` for each float output Y, and an output `grad_X` for each that `eager` gives."""
    results = [name for name in model.outputs if name and forward.outputs[name].dtype.is_float]
    check_differentiable(forward, differentiated(model, forward), results)
    importer = AtenImporter(builder := Builder(model.name))
    tensors = _sources(builder, model, {name: node.type for name, node in forward.inputs.items()}, values)
    for name in dict.fromkeys(results):
        tensors[f"grad_{name}"] = AtenTensor.of(builder.input(f"grad_{name}", forward.outputs[name].type))
    numbers = {name: x.known() for name, x in tensors.items() if x.is_number and x.is_known}
    names: list[str] = []

    def both_passes(*given: torch.Tensor) -> list[torch.Tensor]:
        with overriding():
            outputs = eager(dict(zip(tensors, given, strict=True)) | numbers)
        names[:] = outputs
        return list(outputs.values())

    with quietly():
        try:
            graph = trace(both_passes, [x.meta for x in tensors.values()], TorchSizes(), lines=True)
        except AscforgeError:
            raise
        except Exception as error:
            what, remedy = "torch cannot trace its gradients", "change it, or compile it without gradients"
            raise refusal(error, what, remedy, model.name) from None
        outputs = importer.run(graph, list(tensors.values()))
    if owners := ", ".join(map(repr, sorted(eager.untraced_hooks))):
        warnings.warn(
            f"{model.name}: the gradients leave out a backward hook of {owners}, which torch cannot trace; "
            "if it changes them, write it with tensor ops alone, such as torch.where for an if",
            stacklevel=2,
        )
    return finish(importer, dict(zip(names, outputs, strict=True)))


def _sources(
    builder: Builder,
    model: CapturedModel,
    types: Mapping[str, TensorType],
    values: Mapping[str, torch.Tensor],
) -> dict[str, AtenTensor]:
    tensors = {}
    for name in dict.fromkeys([*model.inputs, *values]):
        with builder.at(Origin("", f"{model.name}: {name!r}")):
            known = AtenTensor.of(values[name], name) if name in values else None
            if known is None or name in model.writes:
                known = AtenTensor.of(builder.input(name, known.meta.type if known else types[name]))
        tensors[name] = replace(known, is_number=model.is_number(name))
    return tensors


def finish(importer: AtenImporter, results: Mapping[str, Any]) -> Graph:
    """A result may be a Python number, such as a size."""
    builder, outputs = importer.builder, dict[str, Value]()
    for name, result in results.items():
        with builder.at(Origin("", f"{builder.name}: output {name!r}")):
            if isinstance(result, AtenTensor):
                if result.meta.dtype not in COMPLEX_DTYPES.values():
                    graph_dtype(result.meta.dtype)
                outputs[name] = builder.label(result.value(builder), name)
            else:
                outputs[name] = builder.const(result, DType.F32 if isinstance(result, float) else None)
    return importer.lengths.finish(builder, outputs)
