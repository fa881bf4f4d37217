"""Resize, one axis at a time from tables of positions and weights, and GridSample."""

import math
from dataclasses import dataclass

import numpy as np

from ascforge.compiler.frontend.arrange import align, check_table
from ascforge.compiler.frontend.onnx.call import Call, converts, resolve_axes
from ascforge.compiler.frontend.resampling import Filter, probe_lengths, resample
from ascforge.compiler.frontend.sampling import grid_sample
from ascforge.ir.dtypes import Array, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.limits import check_size
from ascforge.ir.sizes import FixedSizeNeeded, is_fixed
from ascforge.ir.value import Value

_TRANSFORMS = (
    "asymmetric",  # first, as the only one before opset 11
    "align_corners",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
)


@dataclass(frozen=True)
class _ResizedAxis:
    index: int
    extent: int
    length: int
    """Of the result."""
    scale: float
    region: tuple[float, float]


@converts("Resize", "Upsample")
def resize(call: Call) -> Value:
    x = call.operand()
    mode = call.choice("mode", "nearest", "linear", "cubic", "bilinear")
    transform = call.choice("coordinate_transformation_mode", *_TRANSFORMS)
    if mode != "nearest" and not x.dtype.is_float:
        raise AscforgeError(f"{mode} interpolation of {x.type} is not supported; cast it to float first")
    axes = _resized_axes(call, x, transform)
    result = resample(x, {axis.index: _filter(call, axis, mode, transform) for axis in axes})
    return _extrapolate(call, result, axes) if transform == "tf_crop_and_resize" else result


def _filter(call: Call, axis: _ResizedAxis, mode: str, transform: str) -> Filter:
    source = _source_positions(axis, transform)
    if mode == "nearest":
        return Filter(_nearest(call, axis, source)[None])
    return Filter(*_taps(call, axis, source, cubic=mode == "cubic"))


def _extrapolate(call: Call, x: Value, axes: list[_ResizedAxis]) -> Value:
    for axis in axes:
        source = _source_positions(axis, "tf_crop_and_resize")
        beyond = call.builder.const((source < 0) | (source > axis.extent - 1))
        x = align(beyond, axis.index, x.rank).select(call.attr("extrapolation_value"), x)
    return x


def _resized_axes(call: Call, x: Value, transform: str) -> list[_ResizedAxis]:
    indices = resolve_axes(call.ints("axes", range(x.rank)), x.rank)
    extents = [x.shape[index] for index in indices]
    lengths, scales = _lengths_and_scales(call, x, extents)
    resized = dict(zip(indices, lengths, strict=True))
    check_size(TensorType(x.dtype, tuple(resized.get(i, n) for i, n in enumerate(x.shape))), "the result")
    roi = call.static("roi") if transform == "tf_crop_and_resize" else None
    regions = [(0.0, 1.0)] * len(indices)
    if roi is not None and roi.size:
        regions = [(start, end) for start, end in roi.reshape(2, len(indices)).T.tolist()]
    if roi is not None and not is_fixed(extents):
        raise FixedSizeNeeded(math.prod(extents))
    probes = zip(*map(probe_lengths, extents, lengths), strict=True)
    axes = map(_ResizedAxis, indices, *probes, scales, regions)
    return [axis for axis in axes if (axis.length, axis.scale, axis.region) != (axis.extent, 1, (0, 1))]


def _lengths_and_scales(call: Call, x: Value, extents: list[int]) -> tuple[list[int], list[float]]:
    sizes, given = call.ints("sizes", ()), call.static("scales")
    scales = [] if given is None else given.ravel().tolist()
    if sorted((len(sizes), len(scales))) != [0, len(extents)] or not all(0 < n < math.inf for n in scales):
        raise AscforgeError(
            f"scales {scales} and sizes {list(sizes)} do not suit {x.type}; "
            f"give either {len(extents)} positive scales or as many sizes"
        )
    if scales:
        return list(map(_scaled_length, extents, scales)), scales
    scales = [size / extent if extent else 1.0 for extent, size in map(probe_lengths, extents, sizes)]
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return list(sizes), scales
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [int(scale * extent + 0.5) for extent in extents], [scale] * len(extents)


def _scaled_length(extent: int, scale: float) -> int:
    """In f32, as models are exported and run: 10 * 0.7 is 7 there and just below it in f64."""
    return extent * int(scale) if scale.is_integer() else int(np.float32(float(extent)) * np.float32(scale))


def _source_positions(axis: _ResizedAxis, transform: str) -> Array:
    """Where in the input each element of the result lies."""
    check_table(axis.length)
    at, last = np.arange(axis.length, dtype=np.float64), axis.extent - 1
    if transform == "asymmetric":
        return at / axis.scale
    if transform == "tf_half_pixel_for_nn":
        return (at + 0.5) / axis.scale
    if transform == "align_corners":
        return at * last / max(axis.length - 1, 1)
    if transform == "tf_crop_and_resize":
        start, end = axis.region
        if axis.length == 1:
            return at + (start + end) * last / 2
        return start * last + at * (end - start) * last / (axis.length - 1)
    if transform == "pytorch_half_pixel" and axis.length == 1:
        return at
    centred = (at + 0.5) / axis.scale - 0.5
    if transform == "half_pixel_symmetric":
        return centred + (axis.extent - axis.length / axis.scale) / 2
    return centred


def _nearest(call: Call, axis: _ResizedAxis, source: Array) -> Array:
    before_opset_11 = "floor" if axis.scale >= 1 else "ceil"
    mode = call.choice(
        "nearest_mode", before_opset_11, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"
    )
    # A position that is whole or halfway on paper must not fall to one side through a rounded scale.
    halves = np.round(source * 2) / 2
    source = np.where(np.isclose(source, halves, rtol=2**-23, atol=2**-24), halves, source)
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    rounded = np.floor(source + shift) if mode in ("floor", "round_prefer_ceil") else np.ceil(source + shift)
    return np.asarray(rounded, np.int64)


def _taps(call: Call, axis: _ResizedAxis, source: Array, *, cubic: bool) -> tuple[Array, Array]:
    """Positions and weights, each as [tap, element]. Antialiasing widens the filter when shrinking."""
    squeeze = min(axis.scale, 1.0) if call.attr("antialias") and axis.length else 1.0
    reach = math.ceil((2 if cubic else 1) / squeeze)
    check_table(2 * reach * axis.length)
    taps = np.floor(source).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - source) * squeeze
    weights = _cubic(distance, call.attr("cubic_coeff_a", -0.75)) if cubic else np.maximum(1 - distance, 0)
    if call.attr("exclude_outside"):
        weights = weights * ((taps >= 0) & (taps < axis.extent))
    return taps, weights / weights.sum(0)


def _cubic(distance: Array, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


@converts("GridSample")
def grid_sample_(call: Call) -> Value:
    mode = call.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    corners = call.attr("align_corners")
    return grid_sample(call.operand(0), call.operand(1), mode, padding, bool(corners))
