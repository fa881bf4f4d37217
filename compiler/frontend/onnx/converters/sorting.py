"""TopK."""

from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.sorting import top_k
from ascforge.ir.value import Value


@converts("TopK")
def top_k_(call: Call) -> list[Value]:
    x, (k,) = call.operand(), call.ints("k" if call.opset < 10 else "K")
    return top_k(x, call.axis(x.rank), k, largest=bool(call.attr("largest", 1)))
