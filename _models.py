"""Turns whatever the user calls a model into a graph."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ascforge._inputs import open_arrays
from ascforge._loaded import Hints, Model
from ascforge._options import Options
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError

if TYPE_CHECKING:
    import onnx

_KINDS = "an .onnx or .pt2 file, file.py or file.py:function"


def load_model(
    model: object, options: Options, hints: Hints | None = None, example_inputs: Sequence[Any] | None = None
) -> Model:
    loaded = _load(model, options, hints or Hints(), example_inputs)
    if not options.grad:
        return loaded
    from ascforge.compiler.passes.autodiff import differentiate

    return replace(loaded, graph=differentiate(loaded.graph), onnx=None)


def split_function(model: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """`file.py:function` as its two parts. A colon elsewhere belongs to the path."""
    text = os.fspath(model)
    file, _, function = text.rpartition(":")
    return (Path(file), function or None) if file.lower().endswith(".py") else (Path(text), None)


def _load(model: object, options: Options, hints: Hints, example_inputs: Sequence[Any] | None) -> Model:
    weights = {} if options.weights is None else open_arrays(options.weights, "weight").named
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if isinstance(model, str | os.PathLike):
        # A model file is code, and what it prints must stay out of --json.
        with redirect_stdout(sys.stderr):
            return _load_file(*split_function(model), options, hints, weights)
    if type(model).__name__ == "ModelProto":
        return _load_onnx(model, options, hints, weights)
    if "torch" in packages:
        return _load_onnx(_export(model, example_inputs), options, hints, weights)
    raise AscforgeError(f"a {type(model).__name__} is not a model; give {_KINDS}")


def _load_file(
    path: Path, function: str | None, options: Options, hints: Hints, weights: Mapping[str, Array]
) -> Model:
    if not os.path.exists(path):
        raise AscforgeError(f"there is no such file; give {_KINDS}", str(path))
    if path.is_dir():
        raise AscforgeError(f"this is a folder; give {_KINDS}", str(path))
    suffix = path.suffix.lower()
    if suffix == ".py":
        return _load_python(path, function, options, hints, weights)
    if suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".npz", ".npy", ".tflite", ".h5", ".om"):
        raise AscforgeError(f"a {suffix} file is not a model that ascforge reads; give {_KINDS}", str(path))
    return _load_onnx(_export(path, None) if suffix == ".pt2" else path, options, hints, weights)


def _export(model: Any, example_inputs: Sequence[Any] | None) -> "onnx.ModelProto":
    from ascforge.compiler.frontend.torch_export import export_onnx

    return export_onnx(model, example_inputs)


def _load_onnx(model: Any, options: Options, hints: Hints, weights: Mapping[str, Array]) -> Model:
    from ascforge._onnx_model import load_onnx

    return load_onnx(model, options, hints, weights)


def _load_python(
    path: Path, function: str | None, options: Options, hints: Hints, weights: Mapping[str, Array]
) -> Model:
    from ascforge.compiler.frontend.tracer import import_python

    shapes = {**hints.shapes, **options.shapes}
    graph = import_python(
        path, function, shapes=shapes, dims=options.dims, weights=weights, seed=options.seed
    )
    return Model(graph, options, hints.data)
