"""Fourier transforms. A last axis of 2 holds real and imaginary parts."""

from ascforge.compiler.frontend.arrange import align
from ascforge.compiler.frontend.fourier import fourier_transform
from ascforge.compiler.frontend.onnx.call import Call, converts, resolve_axes
from ascforge.compiler.frontend.onnx.converters.elementwise import in_f32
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
    return in_f32(rows, lambda wide: fourier_transform(wide, length, inverse, onesided)).move_axis(
        x.rank - 2, axis
    )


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
        return fourier_transform(tapered, length, False, bool(call.attr("onesided")))

    return in_f32(x, spectra)


def _signal(x: Value) -> Value:
    if x.rank < 2 or x.shape[-1] > 2:
        raise AscforgeError(f"{x.type} is no signal; add a last axis of 1 if it is real, or of 2 if complex")
    return x
