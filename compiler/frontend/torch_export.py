"""PyTorch models come in through torch's own ONNX exporter. torch is optional."""

import importlib
import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any

import numpy as np

from ascforge.compiler.frontend.tracer.dtypes import to_torch
from ascforge.ir.errors import AscforgeError

if TYPE_CHECKING:
    import onnx


def export_onnx(model: Any, example_inputs: Sequence[Any] | None = None) -> "onnx.ModelProto":
    """`model` is a module with its `example_inputs`, an exported program, or the path of a .pt2 file."""
    is_file = isinstance(model, str | os.PathLike)
    where = os.fspath(model) if is_file else type(model).__name__
    torch = _import_torch(where)
    with _quietly():
        program = _load(torch, where) if is_file else model
        if example_inputs is None and not isinstance(program, torch.export.ExportedProgram):
            raise AscforgeError("a torch module is traced on real arguments; pass example_inputs", where)
        given = example_inputs if isinstance(example_inputs, tuple | list | None) else [example_inputs]
        args = tuple(to_torch(x.copy()) if isinstance(x, np.ndarray) else x for x in given or ())
        try:
            exported = torch.onnx.export(program, args, dynamo=True, verbose=False, optimize=False)
            proto = _simplified(exported)
        except Exception as error:
            raise AscforgeError(
                f"torch cannot export it ({_cause(error)}); "
                "change the model until torch.onnx.export takes it",
                where,
            ) from None
    return proto


def _simplified(exported: Any) -> "onnx.ModelProto":
    """Folds what does not depend on the module's state, which keeps the names of its `state_dict`.

    The exporter's own optimiser would fold, rename and merge weights, and so lose their gradients.
    """
    from onnx import helper, numpy_helper

    optimizer = importlib.import_module("onnxscript.optimizer")
    state = exported.exported_program.state_dict

    def should_fold(node: Any) -> bool | None:
        return False if any(x is not None and x.name in state for x in node.inputs) else None

    optimizer.inline(exported.model)
    optimizer.fold_constants(exported.model, onnx_shape_inference=True, should_fold=should_fold)
    proto: onnx.ModelProto = exported.model_proto
    graph = proto.graph
    for tensor in [tensor for tensor in graph.initializer if tensor.name not in state]:
        graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
        graph.initializer.remove(tensor)
    # A saved state_dict also has counters, such as batch norm's, that no op reads.
    for name in sorted(state.keys() - {tensor.name for tensor in graph.initializer}):
        if not state[name].is_floating_point():
            graph.initializer.append(numpy_helper.from_array(state[name].numpy(), name))
    return proto


def _import_torch(where: str) -> Any:
    try:
        importlib.import_module("onnxscript")
        return importlib.import_module("torch")
    except ImportError as error:
        raise AscforgeError(
            f"a PyTorch model needs {error.name}; run `pip install 'ascforge[torch]'`, or export it to ONNX",
            where,
        ) from None


def _load(torch: Any, path: str) -> Any:
    try:
        with open(path, "rb") as file:  # torch takes a path only if it ends in a lower-case .pt2
            return torch.export.load(file)
    except Exception as error:
        raise AscforgeError(
            f"torch cannot load it ({_cause(error)}); save it with torch.export.save", path
        ) from None


def _cause(error: BaseException) -> str:
    """torch wraps the real error in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter prints its progress, and whole graphs and tracebacks when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)
