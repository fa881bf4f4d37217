"""Ops that only rearrange a tensor."""

import itertools
import math
from collections.abc import Sequence

from ascforge.compiler.frontend import arrange
from ascforge.compiler.frontend.onnx.call import Call, converts, resolve_axes
from ascforge.ir.dtypes import TensorType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.limits import MAX_ELEMENTS, check_size
from ascforge.ir.ops.elementwise import broadcast_shape
from ascforge.ir.sizes import larger, lower, smaller
from ascforge.ir.value import Value


@converts("Reshape")
def reshape(call: Call) -> Value:
    x, shape = call.operand(), call.ints("shape")
    if min(map(lower, shape), default=0) < -1 or shape.count(-1) > 1:
        raise AscforgeError(f"{format_shape(shape)} is not a shape; only one entry may be negative, as -1")
    if not call.attr("allowzero"):
        shape = tuple(x.shape[axis] if n == 0 and axis < x.rank else n for axis, n in enumerate(shape))
    return x.reshape(shape)


@converts("Flatten")
def flatten(call: Call) -> Value:
    x = call.operand()
    axis = x.rank if call.attr("axis") == x.rank else call.axis(x.rank)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze")
def squeeze(call: Call) -> Value:
    x = call.operand()
    # Written with `<`, which names a free axis that is 1 only at times.
    axes = resolve_axes(call.ints("axes", ()), x.rank)
    if call.static("axes") is None:
        axes = tuple(axis for axis, n in enumerate(x.shape) if 0 < n < 2)
    if not all(0 < x.shape[axis] < 2 for axis in axes):
        raise AscforgeError(f"axes {list(axes)} of {x.type} are not all of length 1; check the input shapes")
    return x.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])


@converts("Unsqueeze")
def unsqueeze(call: Call) -> Value:
    x, axes = call.operand(), call.ints("axes")
    shape = list(x.shape)
    for axis in sorted(resolve_axes(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@converts("Transpose")
def transpose(call: Call) -> Value:
    x = call.operand()
    return x.transpose(call.ints("perm", range(x.rank)[::-1]))


@converts("Expand")
def expand(call: Call) -> Value:
    x = call.operand()
    return x.broadcast(broadcast_shape([x.type, TensorType(x.dtype, call.ints("shape"))]))


@converts("Tile")
def tile(call: Call) -> Value:
    x, repeats = call.operand(), call.ints("repeats")
    if len(repeats) != x.rank or min(map(lower, repeats), default=0) < 0:
        raise AscforgeError(f"repeats {list(repeats)} do not suit {x.type}; give a count for each axis")
    for axis, times in enumerate(repeats):
        x = arrange.repeat(x, axis, times, each=False)
    return x


@converts("Concat")
def concat(call: Call) -> Value:
    parts = call.operands()
    return arrange.concat(parts, call.axis(parts[0].rank))


@converts("Split")
def split(call: Call) -> list[Value]:
    x = call.operand()
    axis, count = call.axis(x.rank), len(call.node.output)
    extent = x.shape[axis]
    even = -(-extent // count)
    sizes = call.ints("split", ()) or [smaller(even, larger(extent - i * even, 0)) for i in range(count)]
    if len(sizes) != count:
        raise AscforgeError(f"sizes {list(sizes)} do not split {x.type} in {count}; give one for each output")
    return split_axis(x, axis, sizes)


def split_axis(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if sum(sizes) != x.shape[axis] or min(map(lower, sizes), default=0) < 0:
        raise AscforgeError(
            f"sizes {list(sizes)} do not split axis {axis} of {x.type}; make them add up to {x.shape[axis]}"
        )
    return [
        x.slice(axis, end - size, size) for end, size in zip(itertools.accumulate(sizes), sizes, strict=True)
    ]


@converts("Slice")
def slice_(call: Call) -> Value:
    x, starts, ends = call.operand(), call.ints("starts"), call.ints("ends")
    axes = resolve_axes(call.ints("axes", range(len(starts))), x.rank)
    steps = call.ints("steps", [1] * len(starts))
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise AscforgeError(
            f"starts {list(starts)}, ends {list(ends)} and steps {list(steps)} do not suit "
            f"axes {list(axes)}; give one of each per axis, and no step of 0"
        )
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards, ONNX moves a start before the first element onto it, where Python takes nothing.
        if step < 0 and start < 0:
            start = larger(larger(start, -MAX_ELEMENTS) + x.shape[axis], 0)
        x = arrange.sliced(x, axis, start, end, step)
    return x


@converts("DepthToSpace")
def depth_to_space(call: Call) -> Value:
    x, block = _image_and_block(call)
    batch, channels, height, width = x.shape
    depth = channels // block**2
    if call.choice("mode", "DCR", "CRD") == "DCR":
        blocks = x.reshape((batch, block, block, depth, height, width)).transpose((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.reshape((batch, depth, block, block, height, width)).transpose((0, 1, 4, 2, 5, 3))
    return blocks.reshape((batch, depth, height * block, width * block))


@converts("SpaceToDepth")
def space_to_depth(call: Call) -> Value:
    x, block = _image_and_block(call)
    batch, channels, height, width = x.shape
    blocks = x.reshape((batch, channels, height // block, block, width // block, block))
    perm = (0, 3, 5, 1, 2, 4) if call.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(perm).reshape((batch, channels * block**2, height // block, width // block))


def _image_and_block(call: Call) -> tuple[Value, int]:
    x, block = call.operand(), call.attr("blocksize")
    if x.rank != 4 or block < 1:
        raise AscforgeError(f"blocks of {block} do not suit {x.type}; pass [N, C, H, W] and a positive size")
    return x, block


@converts("Pad")
def pad(call: Call) -> Value:
    x, pads = call.operand(), call.ints("pads")
    axes = resolve_axes(call.ints("axes", range(x.rank)), x.rank)
    if len(pads) != 2 * len(axes):
        raise AscforgeError(f"pads {list(pads)} do not suit {len(axes)} axes of {x.type}; give two per axis")
    given = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    widths = tuple(given.get(axis, (0, 0)) for axis in range(x.rank))
    shape = tuple(n + low + high for n, (low, high) in zip(x.shape, widths, strict=True))
    check_size(TensorType(x.dtype, shape), "the result")
    x, widths = arrange.cropped(x, widths)

    mode = call.choice("mode", "constant", "edge", "reflect", "wrap")
    if mode == "constant":
        fill = call.operand(2).reshape(()).cast(x.dtype) if call.has(2) else x.full(call.attr("value", 0))
        return arrange.pad_with(x, widths, fill) if x.type.size else fill.broadcast(shape)
    for axis, (low, high) in enumerate(widths):
        if low or high:
            x = arrange.pad_from_inside(x, axis, low, high, mode)
    return x
