"""The ops that stay whole when a model is captured. All others are decomposed first.

An output is named after the node that makes it, such as `linear` or `add_3`, so this list decides the names
that users see, and must not change. It is the list that torch's ONNX exporter had with onnxscript 0.7, so a
module and its ONNX export agree on their names. It does not say what is supported.
"""

_NAMES = """
_log_softmax _native_batch_norm_legit _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
_native_batch_norm_legit_no_training _prelu_kernel _scaled_dot_product_flash_attention_for_cpu _softmax
_to_copy _unsafe_index.Tensor _unsafe_index_put _unsafe_view abs acos acosh add.Scalar add.Tensor addcdiv
addcmul addmm addmv addr alias all all.dim all.dims amax amin any any.dim any.dims arange arange.start
arange.start_step asin asinh atan atan2 atanh atleast_1d.Sequence atleast_2d.Sequence atleast_3d.Sequence
avg_pool1d baddbmm bernoulli bilinear bitwise_and.Scalar bitwise_and.Scalar_Tensor bitwise_and.Tensor
bitwise_left_shift.Scalar_Tensor bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_not
bitwise_or.Scalar bitwise_or.Scalar_Tensor bitwise_or.Tensor bitwise_right_shift.Scalar_Tensor
bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar bitwise_xor.Scalar bitwise_xor.Scalar_Tensor
bitwise_xor.Tensor cat ceil celu clamp.Tensor clamp clamp_max.Tensor clamp_max clamp_min.Tensor clamp_min
clone col2im complex concat concatenate constant_pad_nd conv1d conv2d conv3d cos cosh cross cross_entropy_loss
cumsum deg2rad det detach diagonal diagonal_copy div.Scalar div.Scalar_mode div.Tensor div.Tensor_mode
divide.Scalar divide.Tensor dot dropout einsum elu embedding embedding_bag embedding_bag.padding_idx
empty_like empty_strided eq.Scalar eq.Tensor erf erfc exp exp2 expand expm1 fake_quantize_per_channel_affine
fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams fill.Scalar fill.Tensor flip
floor floor_divide fmod.Scalar fmod.Tensor frac full ge.Scalar ge.Tensor gelu glu greater.Tensor
greater_equal.Tensor grid_sampler grid_sampler_2d group_norm gru.input gt.Scalar gt.Tensor hann_window
hardsigmoid hardswish hardtanh hardtanh_backward heaviside im2col index_select instance_norm is_nonzero
isclose isfinite isinf isnan isneginf isposinf layer_norm le.Scalar le.Tensor leaky_relu lerp.Scalar
lerp.Tensor less.Tensor less_equal.Tensor linalg_cross linalg_det linalg_vector_norm linear linspace log log10
log1p log2 log_sigmoid log_softmax.int logaddexp logaddexp2 logdet logical_and logical_not logical_or
logical_xor logit logsumexp lstm.input lt.Scalar lt.Tensor masked_fill.Scalar masked_fill.Tensor matmul
max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices
maximum mean mean.dim minimum mish mse_loss mul.Scalar mul.Tensor multiply.Scalar multiply.Tensor mv
native_batch_norm native_dropout native_group_norm native_layer_norm ne.Scalar ne.Tensor neg new_empty
new_empty_strided new_full new_ones new_zeros nll_loss nll_loss_forward normal.Tensor_Tensor
normal.Tensor_float normal.float_Tensor normal.float_float ones ones_like pad permute pixel_shuffle
pixel_unshuffle polar pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prelu prod prod.dim_int rad2deg randn
reciprocal reflection_pad1d reflection_pad2d reflection_pad3d relu relu6 remainder.Scalar
remainder.Scalar_Tensor remainder.Tensor repeat repeat_interleave.self_int replication_pad1d replication_pad2d
replication_pad3d roll round.decimals round rsqrt scaled_dot_product_attention select_scatter selu sigmoid
sign signbit silu sin sinc sinh slice.Tensor slice_scatter softmax.int softplus special_erf special_erfc
special_erfcx special_expm1 special_log_softmax special_sinc special_softmax split.Tensor split_with_sizes
sqrt squeeze squeeze.dim stack stft sub.Scalar sub.Tensor subtract.Scalar subtract.Tensor sum sum.dim_IntList
sym_size.int t tan tanh tile transpose.int tril triu true_divide.Scalar true_divide.Tensor trunc type_as
unbind.int unfold unsafe_split.Tensor unsqueeze upsample_bicubic2d upsample_bicubic2d.vec upsample_bilinear2d
upsample_bilinear2d.vec upsample_linear1d upsample_nearest1d upsample_nearest1d.vec upsample_nearest2d
upsample_nearest2d.vec upsample_nearest3d upsample_nearest3d.vec upsample_trilinear3d upsample_trilinear3d.vec
view view_copy where.Scalar where.ScalarOther where.ScalarSelf where.self xlogy.Scalar_Other xlogy.Scalar_Self
xlogy.Tensor zeros zeros_like
"""
WHOLE_OPS = frozenset(f"aten.{name if '.' in name else name + '.default'}" for name in _NAMES.split())
