"""Builds the graph of a captured model: its forward pass, and with gradients its backward pass too."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from ascforge.compiler.frontend.torch.capture import CapturedModel
from ascforge.compiler.frontend.torch.eager import EagerModel
from ascforge.compiler.frontend.torch.free_axes import doubtful_lengths, resized, usual_lengths
from ascforge.compiler.frontend.torch.importer import AtenImporter
from ascforge.compiler.frontend.torch.locations import refusal
from ascforge.compiler.frontend.torch.overrides import overriding
from ascforge.compiler.frontend.torch.symbols import TorchSizes
from ascforge.compiler.frontend.torch.tensors import COMPLEX_DTYPES, AtenTensor, as_pairs, graph_dtype
from ascforge.compiler.frontend.torch.tracing import quietly, trace
from ascforge.compiler.passes.autodiff import check_differentiable
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.errors import AscforgeError, UnequalExtentsError
from ascforge.ir.graph import Graph, Origin
from ascforge.ir.sizes import bind, dims_of, lower, upper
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


def _samples(model: CapturedModel) -> dict[str, torch.Tensor]:
    leaves = zip(model.arguments, pytree.tree_leaves(model.exported.example_inputs), strict=True)
    return {x.name: as_pairs(sample) for x, sample in leaves if torch.is_tensor(sample)}


def lost_changes(model: CapturedModel, values: Mapping[str, torch.Tensor]) -> Sequence[str]:
    """Of `model.changed`, those that would matter to the module's next call.

    A table that is filled on first use, or a result that is kept for a plot, does not.
    """
    read = {model.first_names[name] for name in _read_weights(model)}
    if replaced := [path for path in model.changed if model.first_names.get(path) in read]:
        return replaced
    if not model.changed:
        return ()
    eager, samples = EagerModel(model), _samples(model)
    others = {name: x + 1 if x.is_floating_point() else x for name, x in samples.items()}
    with quietly(), torch.no_grad():
        try:
            first, second = (
                eager({**samples, **values}),
                eager.after({**others, **values}, {**samples, **values}),
            )
            torch.testing.assert_close(first, second, equal_nan=True)
        except Exception:
            return model.changed
    return ()


def _read_weights(model: CapturedModel) -> set[str]:
    read = {node.name for node in model.program.graph.find_nodes(op="placeholder") if node.users}
    return {x.target for x in model.program.graph_signature.input_specs if x.target and x.arg.name in read}


def check_short_axes(
    model: CapturedModel, types: Mapping[str, TensorType], values: Mapping[str, torch.Tensor]
) -> None:
    """Holds the trace against the module itself, at the lengths for which torch does not vouch."""
    if model.module is None or not dims_of(types):
        return
    samples = _samples(model)
    leaves = [types[x.name].shape if x.name in types else () for x in model.arguments]
    for lengths in doubtful_lengths(model.exported, model.module, leaves):
        shapes = {key: bind(types[key].shape, usual_lengths(leaves) | lengths) for key in samples}
        tensors = {key: resized(x, dict(enumerate(shapes[key]))) for key, x in samples.items()} | dict(values)
        with quietly(), torch.no_grad():
            try:
                expected = EagerModel(model)(tensors)
            except Exception:  # the module itself cannot take these samples, so they tell nothing
                continue
            try:
                _assert_alike(model, EagerModel(model, traced=True)(tensors), expected)
            except Exception:
                name, length = next(iter(lengths.items()))
                case = " and ".join(f"{axis} is {n}" for axis, n in lengths.items())
                # So does a mask that is spread over the batch, unless the two are tied.
                alike = [
                    (x.shape[axis], y.shape[axis])
                    for x, y in itertools.permutations((types[key] for key in samples), 2)
                    for axis in range(min(x.rank, y.rank))
                    if name in dims_of(x.shape[axis]) and _same_range(x.shape[axis], y.shape[axis])
                ]
                raise UnequalExtentsError(
                    f"forward does something else when {case} than torch traced for other lengths; "
                    f"start the range of {name} above {length}, and compile shorter lengths apart",
                    alike,
                ) from None


def _assert_alike(
    model: CapturedModel, actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]
) -> None:
    """Up to rounding, since the module may take a shortcut that its trace does not."""
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in model.program.graph.nodes}
    share = 1e-4 if dtypes.isdisjoint((torch.float16, torch.bfloat16)) else 1e-2
    for name, y in expected.items():
        largest = float(y.double().nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0
        atol = min(share * (largest + 1e-2), 1e-2)
        torch.testing.assert_close(actual[name], y, rtol=share, atol=atol, equal_nan=True)


def _same_range(a: int, b: int) -> bool:
    return (lower(a), upper(a)) == (lower(b), upper(b))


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
    read = _read_weights(model)
    weights = [
        model.first_names[spec.target]
        for spec in model.program.graph_signature.input_specs
        if spec.target in read and _is_trained(model, spec)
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
