"""The ONNX front end: it walks a model's nodes in order, and builds the graph.

A *converter* gives one op type its meaning in graph ops, and sees the node as a `Call`. An op without one is
*inlined* from its function body, or *folded* if all its operands are known. *Contrib* ops are onnxruntime's.
"""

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
