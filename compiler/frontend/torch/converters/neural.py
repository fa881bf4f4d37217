"""Products, norms, softmax and attention, each kept whole."""

import math
from collections.abc import Sequence

from ascforge.compiler.frontend.arrange import align
from ascforge.compiler.frontend.compositions import attention, attention_scores, matmul
from ascforge.compiler.frontend.torch.call import AtenCall, converts, pull_back, resolve_dims
from ascforge.compiler.integer_products import Codes, integer_matmul
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value

_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


@converts("bmm.default", "dot", "matmul", "mm.default", "mv", "vdot")
def product(call: AtenCall, a: Value, b: Value) -> Value:
    return matmul(a, b) if a.shape[-1] else call.promoted(0)


@converts("linear")
def linear(call: AtenCall, x: Value, weight: Value, bias: Value | None) -> Value:
    result = product(call, x, weight.transpose(range(weight.rank)[::-1]))
    return result if bias is None else result + bias


@converts("addbmm", "addmm.default", "addmv", "baddbmm.default")
def add_product(call: AtenCall, x: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    if call.name == "addbmm":
        depth = a.shape[0] * a.shape[2]
        a, b = a.move_axis(0, 1).reshape((a.shape[1], depth)), b.reshape((depth, b.shape[2]))
    result = product(call, a, b) if alpha == 1 else product(call, a, b) * alpha
    return result + (x if beta == 1 else x * beta) if beta else result


@converts("_weight_int8pack_mm")
def weight_only_product(call: AtenCall, x: Value, codes: Value, scales: Value) -> Value:
    """The codes are [N, K], and each sum is scaled before it is rounded."""
    return x.op("matmul", codes.cast(x.dtype).transpose((1, 0)), dtype=DType.F32) * scales.widen()


@converts("_int_mm")
def integer_product(call: AtenCall, a: Value, b: Value) -> Value:
    return integer_matmul(Codes.of(a), Codes.of(b))


def _scaled(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight.widen()
    return x if bias is None else x + bias.widen()


def _normalised(x: Value, axes: Shape, epsilon: float) -> list[Value]:
    """With the mean and the reciprocal of the deviation, which only a backward pass reads."""
    wide = x.widen()
    spread = (wide.op("reduce_var", axes=axes, correction=0) + epsilon).op("rsqrt")
    return [wide.op("layer_norm", axes=axes, epsilon=epsilon), wide.reduce("mean", axes), spread]


@converts("layer_norm", "native_layer_norm")
def layer_norm(
    call: AtenCall, x: Value, shape: Shape, weight: Value | None, bias: Value | None, epsilon: float
) -> list[Value]:
    normal, *statistics = _normalised(x, tuple(range(x.rank - len(shape), x.rank)), epsilon)
    return [_scaled(normal, weight, bias), *statistics][: len(call.results)]


@converts("native_group_norm")
def group_norm(
    call: AtenCall,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    epsilon: float,
) -> list[Value]:
    grouped = x.reshape((batch, groups, channels // groups, *x.shape[2:]))
    normal, *statistics = _normalised(grouped, tuple(range(2, grouped.rank)), epsilon)
    weight, bias = (y and align(y.reshape((groups, -1)), 1, grouped.rank) for y in (weight, bias))
    return [_scaled(normal, weight, bias), *statistics]


@converts("_native_batch_norm_legit_no_training")
def batch_norm(
    call: AtenCall,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    """As one scale and shift where those are known, which a convolution before it can absorb."""
    weight, bias = (y and align(y, 1, x.rank) for y in (weight, bias))
    mean, spread = align(mean, 1, x.rank).widen(), (align(variance, 1, x.rank).widen() + epsilon).op("rsqrt")
    factor = _scaled(spread, weight, None)
    shift = _scaled(-mean, factor, bias)
    known = shift.constant is not None
    return [x.widen() * factor + shift if known else _scaled(x.widen() - mean, factor, bias), mean, spread]


@converts("_log_softmax", "_softmax", "log_softmax.int", "softmax.int")
def softmax(call: AtenCall, x: Value, dim: int) -> Value:
    return call.promoted(x).op(call.name.lstrip("_"), axes=resolve_dims(dim, x.rank))


def _refuse_dropout(rate: float) -> None:
    if rate:
        raise AscforgeError(
            "dropout in attention is random, and kernels draw no random numbers; "
            "call .eval() on the module, or pass dropout_p=0"
        )


@converts("scaled_dot_product_attention")
def scaled_dot_product_attention(
    call: AtenCall,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Value:
    _refuse_dropout(dropout)
    return attention(q, k, v, mask, causal=causal, scale=scale)


@converts(_FLASH)
def flash_attention(
    call: AtenCall,
    q: Value,
    k: Value,
    v: Value,
    dropout: float,
    causal: bool,
    mask: Value | None,
    scale: float | None,
) -> list[Value]:
    """What autograd makes of the above. The second result is the logarithm of the softmax's divisor."""
    result = scaled_dot_product_attention(call, q, k, v, mask, dropout, causal, scale)
    scores = attention_scores(q, k, mask, causal=causal, scale=scale).cast(DType.F32)
    peak = scores.reduce("max", [scores.rank - 1])
    total = (scores - peak).op("exp").reduce("sum", [scores.rank - 1]).op("log") + peak
    return [result, peak.op("equal", -math.inf).select(0, total)]


@converts(f"{_FLASH}_backward")
def flash_attention_backward(
    call: AtenCall,
    gradient: Value,
    q: Value,
    k: Value,
    v: Value,
    result: Value,
    log_divisor: Value,
    dropout: float,
    causal: bool,
    mask: Value | None,
    scale: float | None,
) -> Sequence[Value]:
    def forward(q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
        return attention(q, k, v, mask, causal=causal, scale=scale)

    return pull_back(forward, gradient, q, k, v, *([mask] if mask else []))[:3]
