"""Turns whatever the user calls a model into a graph. A loader is imported only when it is needed."""

import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ascforge.compiler.frontend.tracer import Function, open_python
from ascforge.driver.model import Hints, Model
from ascforge.driver.options import Options
from ascforge.ir.errors import AscforgeError

_KINDS = "an .onnx or .pt2 file, file.py or file.py:function"
_OTHER_FORMATS = (".pt", ".pth", ".ckpt", ".safetensors", ".npz", ".npy", ".tflite", ".h5", ".om")


def load_model(
    model: Any, options: Options, hints: Hints | None = None, example_inputs: Sequence[Any] | None = None
) -> Model:
    loaded = _load(model, options, hints or Hints(), example_inputs)
    return replace(loaded, state=loaded.state.with_pairs(options.state, loaded.graph))


def _load(model: Any, options: Options, hints: Hints, example_inputs: Sequence[Any] | None) -> Model:
    if isinstance(model, str | os.PathLike):
        with _contained():
            return _load_file(*_split_function(os.fspath(model)), options, hints)
    if type(model).__name__ == "ModelProto":
        return _load_onnx(model, options, hints)
    if any(kind.__module__.partition(".")[0] == "torch" for kind in type(model).__mro__):
        return _load_torch(model, options, hints, example_inputs)
    return _load_function(
        model if isinstance(model, Function) else Function(model), options, hints, example_inputs
    )


@contextmanager
def _contained() -> Iterator[None]:
    """A model file may be code. What it or its children print stays out of --json, and a chdir is undone."""
    with ExitStack() as stack:
        with suppress(OSError):  # the folder may be gone
            stack.callback(os.chdir, Path.cwd())
        with suppress(OSError):  # or a stream closed
            stdout = os.dup(1)
            stack.callback(os.close, stdout)
            stack.callback(os.dup2, stdout, 1)
            os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield


def _split_function(text: str) -> tuple[Path, str | None]:
    """`file.py:function` as its two parts. A colon elsewhere belongs to the path."""
    file, _, function = text.rpartition(":")
    return (Path(file), function or None) if file.lower().endswith(".py") else (Path(text), None)


def _load_file(path: Path, function: str | None, options: Options, hints: Hints) -> Model:
    if not os.path.exists(path):
        raise AscforgeError(f"there is no such file; give {_KINDS}", str(path))
    if path.is_dir():
        raise AscforgeError(f"this is a folder; give {_KINDS}", str(path))
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise AscforgeError(f"a {suffix} file is not a model that ascforge reads; give {_KINDS}", str(path))
    if suffix == ".py":
        with open_python(path, function) as found:
            return _load_function(found, options, hints, None)
    return _load_torch(path, options, hints, None) if suffix == ".pt2" else _load_onnx(path, options, hints)


def _load_torch(model: Any, options: Options, hints: Hints, example_inputs: Sequence[Any] | None) -> Model:
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise AscforgeError(
            f"a PyTorch model needs {error.name}; run `pip install 'ascforge[torch]'`, or export it to ONNX",
            str(model),
        ) from None
    from ascforge.driver.load_torch import load_torch

    return load_torch(model, options, hints, example_inputs)


def _load_onnx(model: Any, options: Options, hints: Hints) -> Model:
    from ascforge.driver.load_onnx import load_onnx

    return load_onnx(model, options, hints)


def _load_function(
    function: Function, options: Options, hints: Hints, example_inputs: Sequence[Any] | None
) -> Model:
    from ascforge.driver.load_python import load_function

    return load_function(function, options, hints, example_inputs)
