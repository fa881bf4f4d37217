"""Convolutions, pools and resampling: the ops that read a window of their operand for each element."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ascforge.compiler.frontend import compositions
from ascforge.compiler.frontend.arrange import align, check_table, positions, take
from ascforge.compiler.frontend.compositions import first_maximum
from ascforge.compiler.frontend.resampling import Filter, probe_lengths, resample
from ascforge.compiler.frontend.sampling import grid_sample
from ascforge.compiler.frontend.torch.call import AtenCall, converts, pull_back
from ascforge.ir.dtypes import Array, DType, Shape, TensorType
from ascforge.ir.sizes import upper
from ascforge.ir.value import Value

Ints = Sequence[int]

_UPSAMPLINGS = (
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *(f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
)


def _per_axis(values: Ints, rank: int) -> Shape:
    return tuple(values) * (rank // len(values))


def _spatial_rank(call: AtenCall) -> int:
    """As in the name of `max_pool2d`."""
    return int(next(filter(str.isdigit, call.name)))


def _batched(x: Value, rank: int) -> Value:
    return x.with_rank(rank + 2)


@converts("convolution", "_convolution")
def convolution(
    call: AtenCall,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    rank = weight.rank - 2
    extra = _per_axis(output_padding, rank) if transposed else (0,) * rank
    result = x.op(
        "conv_transpose" if transposed else "conv",
        weight,
        strides=_per_axis(stride, rank),
        dilations=_per_axis(dilation, rank),
        pads=tuple((pad, pad - more) for pad, more in zip(_per_axis(padding, rank), extra, strict=True)),
        groups=groups,
    )
    return result if bias is None else result + align(bias, 1, result.rank)


@converts("convolution_backward")
def convolution_backward(call: AtenCall, gradient: Value, x: Value, weight: Value) -> list[Value]:
    shares = pull_back(lambda x, w: convolution(call, x, w, None, *call.metas[4:10]), gradient, x, weight)
    return [*shares, gradient.reduce("sum", [0, *range(2, gradient.rank)])]


def _window(
    x: Value, counts: Shape, size: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> dict[str, Any]:
    """The attributes of our pools. With `ceil_mode`, the last of `counts` windows overhangs the padding."""
    rank = x.rank - 2
    sizes, strides, lows, dilations = (_per_axis(n, rank) for n in (size, stride or size, padding, dilation))
    axes = zip(x.shape[2:], counts[-rank:], sizes, strides, lows, dilations, strict=True)
    pads = tuple(
        (low, max(low, upper((count - 1) * step + (taps - 1) * gap + 1 - extent - low)))
        for extent, count, taps, step, low, gap in axes
    )
    return {"sizes": sizes, "strides": strides, "dilations": dilations, "pads": pads}


@converts("max_pool2d", "max_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    call: AtenCall, x: Value, size: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> list[Value]:
    x = _batched(x, _spatial_rank(call))
    window = _window(x, call.shape, size, stride, padding, dilation)
    maxima = x.op("max_pool", **window)
    if len(call.results) == 1:
        return [maxima]
    at = first_maximum(x, maxima, **window)
    planes = positions(x, math.prod(x.shape[:2]), at.dtype).reshape(x.shape[:2]) * math.prod(x.shape[2:])
    return [maxima, at - align(planes, 0, x.rank)]


@converts("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def max_pool_backward(call: AtenCall, gradient: Value, x: Value) -> list[Value]:
    x = _batched(x, _spatial_rank(call))
    window = _window(x, gradient.shape, *call.metas[2:6])
    return pull_back(lambda x: x.op("max_pool", **window), gradient, x)


def _average(x: Value, counts: Shape, arguments: Sequence[Any]) -> Value:
    size, stride, padding, _, include_padding, divisor = arguments
    window = _window(x, counts, size, stride, padding, [1])
    if divisor:
        return x.widen().op("mean_pool", divisor, **window)
    counted = tuple((low, low) if include_padding else (0, 0) for low, _ in window["pads"])
    return compositions.average_pool(x.widen(), counted, **window)


@converts("avg_pool2d", "avg_pool3d")
def average_pool(call: AtenCall, x: Value) -> Value:
    return _average(_batched(x, _spatial_rank(call)), call.shape, call.metas[1:])


@converts("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool_backward(call: AtenCall, gradient: Value, x: Value) -> list[Value]:
    type = _batched(x, _spatial_rank(call)).type
    return pull_back(lambda x: _average(x, gradient.shape, call.metas[2:]), gradient, type)


def _adaptive_windows(extent: int, count: int) -> tuple[Array, Array]:
    """The taps of each window as [window, tap], where a short one repeats its last, and the lengths."""
    starts, ends = np.arange(count) * extent // count, -(np.arange(1, count + 1) * -extent // count)
    return np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1), ends - starts


def _adaptive_average(x: Value, counts: Shape) -> Value:
    axes = list(enumerate(counts, x.rank - len(counts)))
    if all(x.shape[axis] % count == 0 for axis, count in axes):
        split = [n for axis, count in axes for n in (count, x.shape[axis] // count)]
        blocks = x.widen().reshape((*x.shape[: -len(counts)], *split))
        return blocks.reduce("mean", range(axes[0][0] + 1, blocks.rank, 2))
    for axis, count in axes:
        taps, lengths = _adaptive_windows(x.shape[axis], count)
        inside = align(x.builder.const(np.arange(taps.shape[1])[:, None] < lengths), axis, x.rank + 1)
        totals = inside.select(take(x, axis, taps.T).widen(), 0).reduce("sum", [axis], keepdims=False)
        x = totals / align(x.builder.const(lengths, DType.F32), axis, x.rank)
    return x


@converts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(call: AtenCall, x: Value) -> Value:
    return _adaptive_average(x, call.shape[-_spatial_rank(call) :])


@converts("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(call: AtenCall, gradient: Value, x: Value) -> list[Value]:
    return pull_back(lambda x: _adaptive_average(x, gradient.shape[-_spatial_rank(call) :]), gradient, x.type)


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: AtenCall, x: Value) -> list[Value]:
    first = x.rank - _spatial_rank(call)
    area = math.prod(x.shape[first:])
    at = positions(x, area).reshape(x.shape[first:]).with_rank(x.rank)
    for axis in reversed(range(first, x.rank)):
        if call.shape[axis] == 1:  # one window, whose length may be a run-time size
            x, at = (y.reshape((*y.shape[:axis], 1, *y.shape[axis:])) for y in (x, at))
            continue
        taps, _ = _adaptive_windows(x.shape[axis], call.shape[axis])
        x, at = take(x, axis, taps), take(at, axis, taps)
    axes = range(first + 1, x.rank, 2)
    maxima = x.reduce("max", axes)
    return [maxima, (x.op("equal", maxima) | x.op("isnan")).select(at, area).reduce("min", axes)]


def _filters(name: str, extents: Shape, size: Ints, options: Sequence[Any]) -> dict[int, Filter]:
    """Asks torch's own kernel what each element reads, one axis at a time, so its rules are not restated.

    `options` end in a scale for each axis.
    """
    rank, filters = len(size), {}
    kernel, flags, scales = getattr(torch.ops.aten, name).default, options[:-rank], options[-rank:]
    for axis, (extent, count) in enumerate(map(probe_lengths, extents, size)):
        nearest = "nearest" in name
        check_table(extent * (1 if nearest else max(extent, count)))
        probe = torch.arange(extent, dtype=torch.float32)[None] if nearest else torch.eye(extent)
        # The other axes keep a length of 2, since some kernels take a short cut for a single row.
        lengths = [extent if i == axis else 1 for i in range(rank)]
        probe = probe.reshape(-1, 1, *lengths).expand(-1, 1, *(2 if i != axis else -1 for i in range(rank)))
        sizes = [count if i == axis else 2 for i in range(rank)]
        answer = kernel(
            probe, sizes, *flags, *(scale if i == axis else None for i, scale in enumerate(scales))
        )
        matrix = answer.movedim(2 + axis, 1).reshape(len(probe), count, -1)[..., 0].numpy()
        along = Filter(matrix.astype(np.int64)) if nearest else _banded(matrix)
        if not np.array_equal(along.taps, np.arange(extent)[None]):
            filters[2 + axis] = along
    return filters


def _banded(matrix: Array) -> Filter:
    """From the weight of each source, by row, in each result, by column."""
    used = matrix != 0
    first, last = used.argmax(0), len(matrix) - 1 - used[::-1].argmax(0)
    taps = first + np.arange((last - first).max() + 1)[:, None]
    return Filter(taps, np.take_along_axis(matrix, np.minimum(taps, last), 0) * (taps <= last))


@converts(*(f"{name}.default" for name in _UPSAMPLINGS))
def upsample(call: AtenCall, x: Value, size: Ints) -> Value | None:
    if not x.dtype.is_float and "nearest" not in call.name:
        return None
    return resample(x, _filters(call.name, x.shape[2:], size, call.metas[2:]))


@converts(*(f"{name}.vec" for name in _UPSAMPLINGS))
def upsample_by_factors(call: AtenCall, x: Value) -> Value | None:
    if not x.dtype.is_float and "nearest" not in call.name:
        return None
    *flags, scales = call.metas[2:]
    options = [*flags, *(scales or [None] * (x.rank - 2))]
    return resample(x, _filters(call.name, x.shape[2:], call.shape[2:], options))


@converts(*(f"{name}_backward" for name in _UPSAMPLINGS))
def upsample_backward(call: AtenCall, gradient: Value, size: Ints, shape: Ints) -> list[Value]:
    filters = _filters(call.name.removesuffix("_backward"), call.shape[2:], size, call.metas[3:])
    return pull_back(lambda x: resample(x, filters), gradient, TensorType(gradient.dtype, call.shape))


@converts("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(call: AtenCall, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return grid_sample(x, grid, modes[mode], paddings[padding], corners)


@converts("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sampler_backward(call: AtenCall, gradient: Value, x: Value, grid: Value) -> list[Value]:
    return pull_back(lambda x, grid: grid_sampler(call, x, grid, *call.metas[3:6]), gradient, x, grid)
