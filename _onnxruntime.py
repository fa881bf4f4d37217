"""Runs an ONNX model in onnxruntime, as a witness that shares no code with us."""

from collections.abc import Mapping

import numpy as np
import onnx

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
    proto, path = model.onnx.proto, model.onnx.path
    types = {info.name: info.type.tensor_type.elem_type for info in proto.graph.input}
    initializers = {tensor.name: tensor.data_type for tensor in proto.graph.initializer}
    given = {
        name: array.astype(onnx.helper.tensor_dtype_to_np_dtype((types | initializers)[name]))
        for name, array in model.constants.items()
    }
    try:
        replaced = {
            n: onnxruntime.OrtValue.ortvalue_from_numpy(given.pop(n)) for n in initializers if n in given
        }
        for name, value in replaced.items():
            options.add_initializer(name, value)
        source = str(path) if path else proto.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        results = session.run(list(model.graph.outputs), {**given, **inputs})
    except Exception as error:  # its errors share no base class
        reason = " ".join(str(error).split())
        raise AscforgeError(
            f"onnxruntime cannot run this model ({reason}); use --against reference", model.graph.name
        ) from error
    return dict(zip(model.graph.outputs, map(np.asarray, results), strict=True))
