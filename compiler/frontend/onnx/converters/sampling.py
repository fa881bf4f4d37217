"""GridSample."""

from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.sampling import grid_sample
from ascforge.ir.value import Value


@converts("GridSample")
def grid_sample_(call: Call) -> Value:
    mode = call.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    corners = call.attr("align_corners")
    return grid_sample(call.operand(0), call.operand(1), mode, padding, bool(corners))
