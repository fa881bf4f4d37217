"""The ops into which onnxruntime's optimiser fuses activations, products and norms, taken apart again."""

from ascforge.compiler.frontend.arrange import positions
from ascforge.compiler.frontend.compositions import dequantize, matmul
from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.onnx.contrib import microsoft
from ascforge.compiler.frontend.onnx.converters.activations import named_activation
from ascforge.compiler.frontend.onnx.converters.convolution import conv
from ascforge.compiler.frontend.onnx.converters.elementwise import in_f32
from ascforge.compiler.frontend.onnx.converters.linear import gemm, scaled
from ascforge.compiler.frontend.onnx.converters.normalization import moments
from ascforge.ir.dtypes import DType
from ascforge.ir.value import Value


@converts(*microsoft("Gelu", "BiasGelu", "FastGelu"))
def gelu(call: Call) -> Value:
    x = call.operand() + call.operand(1) if call.has(1) else call.operand()
    return x.op("gelu", approximate=call.node.op_type == "FastGelu")


@converts(*microsoft("QuickGelu"))
def quick_gelu(call: Call) -> Value:
    return in_f32(call.operand(), lambda x: x * scaled(x, call.attr("alpha")).op("sigmoid"))


@converts(*microsoft("FusedMatMul"))
def fused_matmul(call: Call) -> Value:
    def arranged(x: Value, side: str) -> Value:
        if x.rank > 2 and call.attr(f"transBatch{side}"):
            x = x.move_axis(0, x.rank - 2)
        return x.move_axis(x.rank - 1, x.rank - 2) if x.rank > 1 and call.attr(f"trans{side}") else x

    return scaled(matmul(*map(arranged, call.operands(), "AB")), call.attr("alpha"))


@converts(*microsoft("FusedGemm"))
def fused_gemm(call: Call) -> Value:
    def setting(name: str, default: float) -> float:
        return float(call.attr(f"activation_{name}", default))

    return in_f32(gemm(call), named_activation(call.attr("activation"), setting))


@converts(*microsoft("FusedConv"))
def fused_conv(call: Call) -> Value:
    settings = iter(call.attr("activation_params", ()))
    activation = named_activation(call.attr("activation"), lambda name, default: next(settings, default))
    return in_f32(conv(call) + call.operand(3) if call.has(3) else conv(call), activation)


def _normalised(call: Call, x: Value, gamma: Value, beta: Value | None, op: str = "layer_norm") -> Value:
    result = x.op(op, axes=(x.rank - 1,), epsilon=call.attr("epsilon")) * gamma.widen()
    return result + beta.widen() if beta else result


@converts(*microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def skip_layer_norm(call: Call) -> list[Value]:
    x, bias, simplified = call.operand(), call.named("bias"), "Simplified" in call.node.op_type
    # Next to the product that made `x`, the bias can join it on the cube.
    total = (x + bias if bias else x).widen() + call.as_f32(1)
    result = _normalised(
        call, total, call.operand(2), call.named("beta"), "rms_norm" if simplified else "layer_norm"
    )
    mean, spread = moments(total, (x.rank - 1,))
    if simplified:
        mean, spread = mean.full(0, mean.shape), (total * total).reduce("mean", [x.rank - 1])
    return [result.cast(x.dtype), mean, (spread + call.attr("epsilon")).op("rsqrt"), total.cast(x.dtype)]


@converts(*microsoft("EmbedLayerNormalization", "QEmbedLayerNormalization"))
def embed_layer_norm(call: Call) -> list[Value]:
    def weights(position: int, rows: Value | None = None) -> Value:
        name, table = call.schema.inputs[position].name, call.operand(position)
        taken = table.op("gather", rows, axis=0) if rows else table
        scale = call.named(f"{name}_scale")
        return dequantize(taken, scale, call.named(f"{name}_zero_point")) if scale else taken.widen()

    words, mask = call.operand(), call.named("mask")
    places = call.named("position_ids") or positions(words, words.shape[-1], DType.I32)
    total = weights(2, words) + weights(3, places)
    if call.has(1):
        total = total + weights(4, call.operand(1))
    dtype = call.operand(2).dtype if call.operand(2).dtype.is_float else DType.F32
    lengths = (mask.op("equal", 1) if mask else words.full(0, words.shape)).cast(DType.I32)
    result = _normalised(call, total, weights(5), weights(6))
    return [result.cast(dtype), lengths.reduce("sum", [1], keepdims=False), total.cast(dtype)]
