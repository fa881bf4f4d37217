"""Fourier transforms, as products with a table. A last axis of 2 holds real and imaginary parts."""

import numpy as np

from ascforge.compiler.frontend.arrange import align, check_table
from ascforge.compiler.frontend.onnx.call import Call, converts, resolve_axes
from ascforge.compiler.frontend.onnx.converters.elementwise import in_f32
from ascforge.ir.dtypes import Array, DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value


@converts("DFT")
def dft(call: Call) -> Value:
    x = _signal(call.operand())
    (axis,) = resolve_axes(call.ints("axis", [-2]), x.rank)
    if axis == x.rank - 1:
        raise AscforgeError(f"the last axis of {x.type} holds the complex parts; transform an earlier one")
    inverse, onesided = bool(call.attr("inverse")), bool(call.attr("onesided"))
    to_real = inverse and onesided
    (length,) = call.ints("dft_length", [2 * (x.shape[axis] - 1) if to_real else x.shape[axis]])
    used = x.slice(axis, 0, min(x.shape[axis], length // 2 + 1 if to_real else max(length, 0)))
    rows = used.move_axis(axis, x.rank - 2)
    return in_f32(rows, lambda wide: _transform(wide, length, inverse, onesided)).move_axis(x.rank - 2, axis)


@converts("STFT")
def stft(call: Call) -> Value:
    x, window = call.operand(), call.optional(2)
    x = _signal(align(x, 0, 3) if x.rank == 2 else x)  # PyTorch's older exporter leaves out the last axis
    (step,) = call.ints("frame_step")
    (length,) = call.ints("frame_length", window.shape if window else x.shape[1:2])
    if x.rank != 3 or (window and window.shape != (length,)):
        raise AscforgeError(
            f"frames of {length} do not suit the operands; "
            f"pass a signal of [batch, samples, 1 or 2] and a window of [{length}]"
        )

    def spectra(wide: Value) -> Value:
        frames = wide.op("window", axes=(1,), sizes=(length,), strides=(step,), dilations=(1,)).move_axis(
            3, 2
        )
        tapered = frames * align(window.widen(), 0, 2) if window else frames
        return _transform(tapered, length, False, bool(call.attr("onesided")))

    return in_f32(x, spectra)


def _signal(x: Value) -> Value:
    if x.rank < 2 or x.shape[-1] > 2:
        raise AscforgeError(f"{x.type} is no signal; add a last axis of 1 if it is real, or of 2 if complex")
    return x


def _transform(x: Value, length: int, inverse: bool, onesided: bool) -> Value:
    """Along the last axis but one, which may be shorter than `length`: what is missing counts as zero."""
    *outer, samples, parts = x.shape
    if length < 1:
        raise AscforgeError(f"a transform cannot have length {length}; give a positive one")
    table = _table(samples, length, inverse, onesided)[:, :parts]
    matrix = x.builder.const(table.reshape(samples * parts, -1), DType.F32)
    return x.reshape((-1, samples * parts)).op("matmul", matrix).reshape((*outer, *table.shape[2:]))


def _table(samples: int, length: int, inverse: bool, onesided: bool) -> Array:
    """What each part of each sample adds to each part of each result."""
    results = length // 2 + 1 if onesided and not inverse else length
    check_table(max(4 * samples * results, length))
    angles = np.arange(length) * ((2 if inverse else -2) * np.pi / length)
    phases = np.outer(np.arange(samples), np.arange(results)) % length
    # Rounding makes the zeros exact, so that the first and the middle bin of a real signal are real.
    cos, sin = (curve(angles).round(14)[phases] for curve in (np.cos, np.sin))
    table = np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)], 1)
    if inverse and onesided:
        mirrored = 2 * np.arange(samples) % length > 0  # these bins stand for their conjugates too
        table = table[..., :1] * (1 + mirrored)[:, None, None, None]
    return table / length if inverse else table
