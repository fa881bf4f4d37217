"""Runs an ONNX model in onnxruntime, as a witness that shares no code with us."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ascforge.driver.model import Model
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError

_FATAL_ONLY = 4
_EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def run_onnxruntime(model: Model, inputs: Mapping[str, Array], inner: Sequence[str] = ()) -> dict[str, Array]:
    """The outputs, and the values inside the model that `inner` names."""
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
    names = list(dict.fromkeys([*model.graph.outputs, *inner]))
    added = [name for name in names if name not in model.graph.outputs]
    if added or model.onnx.is_text:
        if path:
            options.add_session_config_entry(_EXTERNAL_DATA_FOLDER, str(path.absolute().parent))
        proto, path = copy.deepcopy(proto), None
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in added)
    types = {info.name: info.type.tensor_type.elem_type for info in proto.graph.input}
    initializers = {tensor.name: tensor.data_type for tensor in proto.graph.initializer}
    given = {
        name: np.array(array, onnx.helper.tensor_dtype_to_np_dtype((types | initializers)[name]))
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
        results = session.run(names, {**given, **inputs})
    except Exception as error:  # its errors share no base class
        reason = " ".join(str(error).split())
        raise AscforgeError(
            f"onnxruntime cannot run this model ({reason}); use --against reference", model.graph.name
        ) from error
    return dict(zip(names, map(np.asarray, results), strict=True))
