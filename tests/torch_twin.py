"""Runs a graph in PyTorch, each op as PyTorch's own, to serve as the oracle for gradients."""

import functools

import numpy as np
import pytest

from ascforge.ir.dtypes import widen
from ascforge.ir.ops.loops import is_loop, run_loop
from ascforge.runtime.reference import interpret

torch = pytest.importorskip("torch")
F = torch.nn.functional

RENAMED = {"invert": "bitwise_not", "select": "where", "copy": "clone", "stop_gradient": "detach"}


def _pad(x, *, widths, value=0):
    return F.pad(x, [n for pair in reversed(widths) for n in pair], value=value)


def _take(x, axis, indices):
    indices = torch.as_tensor(indices).long() % x.shape[axis]
    return x.index_select(axis, indices.ravel()).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _slice(x, *, starts, steps, shape):
    for axis, (start, step, count) in enumerate(zip(starts, steps, shape, strict=True)):
        x = _take(x, axis, start + step * np.arange(count))
    return x


def _window(x, *, axes, sizes, strides, dilations):
    for axis, size, stride, dilation in zip(axes, sizes, strides, dilations, strict=True):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x


def _conv(x, w, *, strides, dilations, pads, groups):
    return getattr(F, f"conv{len(pads)}d")(_pad(x, widths=pads), w, None, strides, 0, dilations, groups)


def _conv_transpose(x, w, *, strides, dilations, pads, groups):
    full = getattr(F, f"conv_transpose{len(pads)}d")(x, w, None, strides, 0, 0, groups, dilations)
    return _pad(full, widths=[(-low, -high) for low, high in pads])


def _max_pool(x, *, sizes, strides, dilations, pads):
    return getattr(F, f"max_pool{len(pads)}d")(
        _pad(x, widths=pads, value=-np.inf), sizes, strides, 0, dilations
    )


def _sum_pool(x, *, sizes, **attrs):
    return _conv(x, torch.ones(x.shape[1], 1, *sizes), groups=x.shape[1], **attrs)


def _prelu(x, w):
    x, w = torch.broadcast_tensors(x, w)
    return F.prelu(x.reshape(1, -1), w.reshape(-1)).reshape(x.shape)


def _over_rows(function):
    def apply(x, *, axes, **attrs):
        last = tuple(range(-len(axes), 0))
        moved = x.movedim(axes, last)
        return function(moved.flatten(last[0]), **attrs).reshape(moved.shape).movedim(last, axes)

    return apply


def _banded_attention(q, k, v, *, band, steps, **_):
    assert not steps
    seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(band[0]).tril(band[1])
    return F.scaled_dot_product_attention(q, k, v, seen, scale=1)


def _cached_attention(q, k, v, lengths, *, paged, causal, scale):
    assert causal and not paged
    last = lengths.reshape(-1, 1, 1, 1) + torch.arange(-q.shape[-2], 0).reshape(-1, 1)
    seen = torch.arange(k.shape[-2]) <= last
    return F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)


def _scatter(how):
    def write(x, at, new, *, axis, **_):
        return x.scatter_reduce(axis, at[:, None].expand(new.shape), new, how)

    return write


TWINS = {
    "scatter": lambda x, at, new, *, axis, **_: x.index_copy(axis, at, new),
    "scatter_add": _scatter("sum"),
    "scatter_mul": _scatter("prod"),
    "scatter_max": _scatter("amax"),
    "scatter_min": _scatter("amin"),
    "scatter_elements": lambda x, at, new, *, axis, **_: x.scatter_add(axis, at, new),
    "gather_elements": lambda x, at, *, axis: x.gather(axis, at),
    "length_of": lambda x, *, of: x,
    "size": lambda like, *, value: torch.tensor(value, dtype=like.dtype),
    "flash_attention": _banded_attention,
    "cached_attention": _cached_attention,
    "div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "equal": torch.eq,
    "prelu": _prelu,
    "cast": lambda x, *, dtype: x.to(getattr(torch, dtype.numpy.name)),
    "reduce_sum": lambda x, *, axes: x.sum(axes, keepdim=True, dtype=x.dtype),
    "reduce_mean": lambda x, *, axes: x.mean(axes, keepdim=True),
    "reduce_max": lambda x, *, axes: x.amax(axes, keepdim=True),
    "reduce_min": lambda x, *, axes: x.amin(axes, keepdim=True),
    "reduce_prod": lambda x, *, axes: functools.reduce(lambda y, axis: y.prod(axis, True), axes, x),
    "reduce_var": lambda x, *, axes, correction: x.var(axes, correction=correction, keepdim=True),
    "cummax": lambda x, *, axes: x.cummax(*axes).values,
    "cummin": lambda x, *, axes: x.cummin(*axes).values,
    "cumsum": lambda x, *, axes: x.cumsum(*axes),
    "cumprod": lambda x, *, axes: x.cumprod(*axes),
    "softplus": F.softplus,
    "mish": F.mish,
    "transpose": lambda x, *, perm: x.permute(perm),
    "broadcast": lambda x, *, shape: x.expand(shape),
    "slice": _slice,
    "window": _window,
    "pad": _pad,
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "gather": lambda x, indices, *, axis: _take(x, axis, indices),
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
    "sum_pool": _sum_pool,
    "mean_pool": lambda x, counts, **attrs: _sum_pool(x, **attrs) / counts,
    "reduce_norm": lambda x, *, axes, order: torch.linalg.vector_norm(x, order, axes, keepdim=True),
    "elu": lambda x, *, alpha, width: F.elu(x, alpha) if width == 1 else F.celu(x, alpha),
    "hard_sigmoid": lambda x, *, alpha, beta: F.hardtanh(x * alpha + beta, 0, 1),
    "gelu": lambda x, *, approximate: F.gelu(x, approximate="tanh" if approximate else "none"),
    "softmax": _over_rows(lambda x: x.softmax(-1)),
    "log_softmax": _over_rows(lambda x: x.log_softmax(-1)),
    "rms_norm": _over_rows(lambda x, *, epsilon: F.rms_norm(x, x.shape[-1:], eps=epsilon)),
    "layer_norm": _over_rows(lambda x, *, epsilon: F.layer_norm(x, x.shape[-1:], eps=epsilon)),
}


def _tensor(array):
    return torch.tensor(np.array(widen(array))).to(getattr(torch, array.dtype.name))


def _apply(node, operands):
    if node.constant is not None:
        return _tensor(node.constant)
    if is_loop(node):
        return run_loop(node, operands, _apply, np.asarray)
    twin = TWINS.get(node.op) or getattr(torch, RENAMED.get(node.op, node.op))
    return twin(*operands, **node.attrs)


def torch_gradients(graph, inputs):
    """`grad_X` for each float input X. `inputs` also holds `grad_Y` for each float output Y."""
    values = {
        name: _tensor(inputs[name]).requires_grad_(x.dtype.is_float) for name, x in graph.inputs.items()
    }
    outputs = interpret(graph, values, _apply)
    loss = sum((y * _tensor(inputs[f"grad_{name}"])).sum() for name, y in outputs.items() if y.requires_grad)
    if torch.is_tensor(loss):
        loss.backward()
    return {
        f"grad_{name}": (torch.zeros_like(x) if x.grad is None else x.grad).float().numpy()
        for name, x in values.items()
        if x.requires_grad
    }
