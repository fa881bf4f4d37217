"""The inverse trigonometric functions."""

from ascforge.compiler.frontend.angles import acos, asin, atan
from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.onnx.converters.elementwise import in_f32
from ascforge.ir.value import Value

_INVERSES = {"Acos": acos, "Asin": asin, "Atan": atan}


@converts(*_INVERSES)
def inverse(call: Call) -> Value:
    return in_f32(call.operand(), _INVERSES[call.node.op_type])
