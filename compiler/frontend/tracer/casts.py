"""`cast`, with PyPTO's rounding modes."""

from typing import Any

import ml_dtypes

from ascforge.compiler.frontend.tracer.dtypes import CastMode, SaturationMode, as_dtype
from ascforge.compiler.frontend.tracer.operation import TensorLike, apply, as_tensor, method
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value

_TO_WHOLE = {
    CastMode.CAST_RINT: "round",
    CastMode.CAST_ROUND: "round_away",
    CastMode.CAST_FLOOR: "floor",
    CastMode.CAST_CEIL: "ceil",
}


@method
def cast(
    input: TensorLike,
    dtype: Any,
    mode: CastMode = CastMode.CAST_NONE,
    satmode: SaturationMode = SaturationMode.OFF,
) -> Tensor:
    """By default floats become integers by truncating, and other floats by rounding to nearest-even."""
    to = as_dtype(dtype)
    if not isinstance(mode, CastMode):
        raise AscforgeError(f"mode {mode!r} is not a CastMode; pass one such as CastMode.CAST_RINT")

    def build(x: Value) -> Value:
        inexact = to.is_float and (x.dtype.size >= to.size or not x.dtype.is_float) and x.dtype.size > 1
        if inexact and mode not in (CastMode.CAST_NONE, CastMode.CAST_RINT):
            if x.dtype is not to:
                return _rounded(x, to, mode)
            raise AscforgeError(
                f"{mode.name} from {x.dtype} to {to} is not supported; "
                "use CAST_NONE, which rounds to nearest-even"
            )
        if x.dtype.is_float and to.is_integer and mode in _TO_WHOLE:
            x = x.op(_TO_WHOLE[mode])
        if x.dtype.is_integer and to.is_integer and satmode is SaturationMode.ON:
            (low, high), (least, most) = to.extremes, x.dtype.extremes
            x = x.op("clip", max(low, least), min(high, most))
        return x.cast(to)

    return apply(build, as_tensor(input))


def _rounded(x: Value, to: DType, mode: CastMode) -> Value:
    """Chooses between the two floats on either side of `x`, which a cast to nearest-even helps to find."""
    info, nearest = ml_dtypes.finfo(to.numpy), x.cast(to).widen()  # type: ignore[no-untyped-call]
    unit = 2.0 ** -(info.nmant + 1)
    largest = min(float(info.max), (x.dtype.extremes[1] + 1) * (1 - unit))
    near = nearest.op("clip", -float(info.max), largest)
    error = (x.widen() - near) if x.dtype.is_float else (x - near.cast(x.dtype)).cast(DType.F32)
    # Just over half a unit in the last place, so that the sum rounds to the neighbour (Rump et al., 2009).
    step = (near.op("abs") * (unit * (1 + 2 * unit))).op("maximum", float(info.smallest_subnormal))
    other = (near + step * error.op("sign")).cast(to).widen()
    low, high = near.op("minimum", other), near.op("maximum", other)
    if mode is CastMode.CAST_ROUND:
        tie = (error * 2).op("equal", other - near)
        chosen = tie.select((x < 0).select(low, high), nearest)
    elif mode is CastMode.CAST_ODD:
        even = (low + (high - low) * 0.5).cast(to).widen()
        chosen = (even.op("equal", near) & other.op("isfinite")).select(other, near)
    elif mode is CastMode.CAST_TRUNC:
        chosen = (x < 0).select(high, low)
    else:
        chosen = low if mode is CastMode.CAST_FLOOR else high
    return error.op("isfinite").select(chosen, nearest).cast(to)
