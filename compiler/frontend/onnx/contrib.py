"""Schemas for the ops that onnxruntime's optimiser and quantiser write, which onnx itself does not know.

A signature reads `inputs -> outputs; attributes`. After an input, `?` makes it optional and `*` repeats it,
and `-` before one means that it is not supported. An attribute is `name=default`, `name:type` if it may be
absent, or `name:type!` if not.
"""

import ast
import functools

import onnx
from onnx.defs import OpSchema

MICROSOFT = "com.microsoft"

_WINDOW = "auto_pad='NOTSET' kernel_shape:ints pads:ints strides:ints"
_CONV = f"{_WINDOW} dilations:ints group=1"
_HEADS = "num_heads:int! scale:float mask_filter_value=-10000.0 unidirectional=0"
_SKIP_RESULTS = "output mean inv_std_var input_skip_bias_sum; epsilon=1e-12"
_QUANTIZED_UNARY = "X X_scale X_zero_point? Y_scale Y_zero_point? -> Y"
_QUANTIZED_BINARY = "A A_scale A_zero_point? B B_scale B_zero_point? C_scale C_zero_point? -> C"

_MICROSOFT_SIGNATURES = {
    "Attention": f"""input weights bias? mask_index? past? attention_bias? -past_sequence_length
        -> output present; {_HEADS} qkv_hidden_sizes:ints past_present_share_buffer=0 do_rotary=0
        rotary_embedding_dim:int""",
    "BiasGelu": "A B -> C",
    "DequantizeLinear": "x x_scale x_zero_point? -> y; axis=1",
    "DynamicQuantizeMatMul": "A B b_scale b_zero_point? bias? -> Y",
    "EmbedLayerNormalization": """input_ids segment_ids? word_embedding position_embedding segment_embedding?
        gamma beta mask? position_ids? -> output mask_index embedding_sum;
        epsilon=1e-12 mask_index_type:int""",
    "FastGelu": "X bias? -> Y",
    "FusedConv": f"X W B? Z? -> Y; {_CONV} activation:string! activation_params:floats",
    "FusedGemm": """A B C? -> Y; transA=0 transB=0 alpha=1.0 beta=1.0 activation:string!
        activation_alpha:float activation_beta:float activation_gamma:float""",
    "FusedMatMul": "A B -> Y; alpha=1.0 transA=0 transB=0 transBatchA=0 transBatchB=0",
    "GatherBlockQuantized": """data indices scales zero_points? -> output;
        bits=4 block_size=128 gather_axis=0 quantize_axis=1""",
    "Gelu": "X -> Y",
    "GroupQueryAttention": """query key? value? past_key? past_value? seqlens_k total_sequence_length
        cos_cache? sin_cache? position_ids? attention_bias? head_sink? -k_scale -v_scale -q_norm_weight
        -k_norm_weight -query_seqlens -> output present_key present_value output_qk;
        num_heads:int! kv_num_heads:int! scale:float softcap=0.0 local_window_size=-1 do_rotary=0
        rotary_interleaved=0 smooth_softmax=-1 causal=1 qk_output=0 sliding_window_cache=0
        k_quant_type='NONE' v_quant_type='NONE' qk_norm_epsilon:float""",
    "MatMulIntegerToFloat": "A B a_scale b_scale a_zero_point? b_zero_point? bias? -> Y",
    "MatMulNBits": """A B scales zero_points? g_idx? bias? -> Y;
        K:int! N:int! block_size:int! bits=4 accuracy_level=0 weight_prepacked=0""",
    "MultiHeadAttention": f"""query key? value? bias? key_padding_mask? attention_bias? past_key? past_value?
        -past_sequence_length -cache_indirection -> output present_key present_value qk; {_HEADS}""",
    "QAttention": f"""input weight bias input_scale weight_scale mask_index? input_zero_point?
        weight_zero_point? past? -> output present; {_HEADS} past_present_share_buffer=0 do_rotary=0""",
    "QEmbedLayerNormalization": """input_ids segment_ids? word_embedding position_embedding segment_embedding?
        gamma beta mask? word_embedding_scale position_embedding_scale segment_embedding_scale? gamma_scale
        beta_scale word_embedding_zero_point position_embedding_zero_point segment_embedding_zero_point?
        gamma_zero_point beta_zero_point -> output mask_index; epsilon=1e-12 mask_index_type:int""",
    "QGemm": """A a_scale a_zero_point? B b_scale b_zero_point? C? y_scale? y_zero_point? -> Y;
        transA=0 transB=0 alpha=1.0""",
    "QLinearAdd": _QUANTIZED_BINARY,
    "QLinearAveragePool": f"{_QUANTIZED_UNARY}; {_WINDOW} ceil_mode=0 count_include_pad=0 channels_last=0",
    "QLinearConcat": "Y_scale Y_zero_point inputs* -> Y; axis:int!",
    "QLinearConv": f"""x x_scale x_zero_point w w_scale w_zero_point y_scale y_zero_point B? -> y;
        {_CONV} channels_last=0""",
    "QLinearGlobalAveragePool": f"{_QUANTIZED_UNARY}; channels_last=0",
    "QLinearLeakyRelu": f"{_QUANTIZED_UNARY}; alpha=0.01",
    "QLinearMul": _QUANTIZED_BINARY,
    "QLinearReduceMean": f"{_QUANTIZED_UNARY}; axes:ints! keepdims:int!",
    "QLinearSigmoid": _QUANTIZED_UNARY,
    "QLinearSoftmax": f"{_QUANTIZED_UNARY}; axis=-1 opset:int!",
    "QLinearWhere": "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point -> Z",
    "QuantizeLinear": "x y_scale y_zero_point? -> y; axis=1",
    "QuickGelu": "X -> Y; alpha=1.702",
    "RotaryEmbedding": """input position_ids cos_cache sin_cache -> output;
        num_heads=0 rotary_embedding_dim=0 interleaved=0 is_packed_batching=0 scale=1.0""",
    "SkipLayerNormalization": f"input skip gamma beta? bias? -> {_SKIP_RESULTS}",
    "SkipSimplifiedLayerNormalization": f"input skip gamma bias? -> {_SKIP_RESULTS}",
}
SIGNATURES = {f"{MICROSOFT}.{name}": signature for name, signature in _MICROSOFT_SIGNATURES.items()} | {
    # It writes these in the standard domain, the first also at opsets that do not have it yet.
    "LayerNormalization": "X Scale B? -> Y Mean InvStdDev; axis=-1 epsilon=1e-5 stash_type=1",
    "SimplifiedLayerNormalization": "X scale -> Y inv_std_var; axis=-1 epsilon=1e-5 stash_type=1",
}

_Option = OpSchema.FormalParameterOption
_UNSUPPORTED = "not supported"


def microsoft(*op_types: str) -> list[str]:
    """Their names in the registry of converters."""
    return [f"{MICROSOFT}.{op_type}" for op_type in op_types]


@functools.cache
def contrib_schema(name: str) -> OpSchema:
    inputs, _, rest = SIGNATURES[name].partition("->")
    outputs, _, attributes = rest.partition(";")
    first, *others = outputs.split()
    domain, _, op_type = name.rpartition(".")
    return OpSchema(
        op_type,
        domain,
        1,
        inputs=[_parameter(word) for word in inputs.split()],
        outputs=[_parameter(first), *(_parameter(f"{word}?") for word in others)],
        type_constraints=[("T", [], "")],
        attributes=[_attribute(word) for word in attributes.split()],
    )


def _parameter(word: str) -> OpSchema.FormalParameter:
    unsupported = word.startswith("-")
    option = _Option.Optional if unsupported or word.endswith("?") else _Option.Single
    return OpSchema.FormalParameter(
        word.strip("-?*"),
        "T",
        _UNSUPPORTED if unsupported else "",
        param_option=_Option.Variadic if word.endswith("*") else option,
    )


def _attribute(word: str) -> OpSchema.Attribute:
    name, has_default, default = word.partition("=")
    if has_default:
        return OpSchema.Attribute(name, onnx.helper.make_attribute(name, ast.literal_eval(default)))
    name, _, kind = word.partition(":")
    return OpSchema.Attribute(
        name, getattr(OpSchema.AttrType, kind.rstrip("!").upper()), required="!" in kind
    )


def unsupported_part(node: onnx.NodeProto, schema: OpSchema) -> str | None:
    """onnxruntime adds inputs and attributes to an op without giving it a new version."""
    for position, name in enumerate(node.input):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if name and position >= schema.max_input:
            return f"input {position}"
        if name and formal.description == _UNSUPPORTED:
            return f"input {formal.name!r}"
    return next((f"attribute {a.name!r}" for a in node.attribute if a.name not in schema.attributes), None)
