"""Runs an ONNX model in onnxruntime, as a witness that shares no code with us."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ascforge._loaded import Model
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError

_FATAL_ONLY = 4


def run_onnxruntime(model: Model, inputs: Mapping[str, Array]) -> dict[str, Array]:
    if model.onnx is None:
        raise AscforgeError(
            "onnxruntime runs only the forward pass of an ONNX or torch model; use --against reference",
            model.graph.name,
        )
    try:
        import onnxruntime
    except ImportError as error:
        raise AscforgeError("onnxruntime is not installed; run 'pip install onnxruntime'") from error
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Its rewrites may change values, and a witness should run the model as it is written.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = str(model.onnx) if isinstance(model.onnx, Path) else model.onnx.SerializeToString()
    try:
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        results = session.run(list(model.graph.outputs), {**model.constants, **inputs})
    except Exception as error:  # its errors share no base class
        reason = " ".join(str(error).split())
        raise AscforgeError(
            f"onnxruntime cannot run this model ({reason}); use --against reference", model.graph.name
        ) from error
    return dict(zip(model.graph.outputs, map(np.asarray, results), strict=True))
