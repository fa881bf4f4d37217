"""The ONNX front end."""

from ascforge.compiler.frontend.onnx.call import NotConstantError
from ascforge.compiler.frontend.onnx.importer import check_importable, import_onnx, import_with_parameters
from ascforge.compiler.frontend.onnx.inputs import declared_inputs
from ascforge.compiler.frontend.onnx.loading import load_model
from ascforge.compiler.frontend.onnx.support import supported_ops

__all__ = [
    "NotConstantError",
    "check_importable",
    "declared_inputs",
    "import_onnx",
    "import_with_parameters",
    "load_model",
    "supported_ops",
]
