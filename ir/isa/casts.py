"""What `Cast` computes in each round mode."""

from collections.abc import Callable

import numpy as np

from ascforge.ir.dtypes import Array, DType, saturate, widen
from ascforge.ir.isa.data import UNSIGNED
from ascforge.ir.ops.rounding import round_half_away
from ascforge.ir.target import Arch

_TO_WHOLE: dict[str, Callable[[Array], Array]] = {
    "CAST_NONE": np.rint,
    "CAST_RINT": np.rint,
    "CAST_FLOOR": np.floor,
    "CAST_CEIL": np.ceil,
    "CAST_ROUND": round_half_away,
    "CAST_TRUNC": np.trunc,
}


def cast(values: Array, source: DType, destination: DType, mode: str, arch: Arch) -> Array:
    """Values that, assigned to an array of `destination`, are the chip's result."""
    if destination.is_integer:
        if source.is_float:
            return saturate(_TO_WHOLE[mode](widen(values)), destination)
        (low, high), (source_low, source_high) = destination.extremes, source.extremes
        clamped: Array = np.clip(values, max(low, source_low), min(high, source_high))
        return clamped
    if source is destination:
        whole = _TO_WHOLE[mode](values)
        return whole + np.float32(0) if arch is Arch.A2 else whole  # A2 turns -0 into +0
    if mode in ("CAST_NONE", "CAST_RINT"):
        return values if destination is DType.F32 else widen(values)
    return _directed(widen(values), destination, mode)


def _directed(values: Array, destination: DType, mode: str) -> Array:
    """Picks one of each value's two neighbours. A float's bits count up with its magnitude."""
    nearest = values.astype(destination.numpy)
    exact = np.abs(values.astype(np.longdouble))

    def magnitude(bits: Array) -> Array:
        return np.abs(widen(bits.view(destination.numpy)).astype(np.longdouble))

    bits = nearest.view(UNSIGNED[destination.size])
    inner = bits - (magnitude(bits) > exact)
    inexact = magnitude(inner) < exact
    outer = inner + inexact
    if mode == "CAST_ROUND":
        chosen = np.where(magnitude(inner) + magnitude(outer) == 2 * exact, outer, bits)
    elif mode == "CAST_ODD":
        chosen = inner | inexact
    else:
        direction = {"CAST_FLOOR": -1, "CAST_CEIL": 1, "CAST_TRUNC": 0}[mode]
        chosen = np.where(np.sign(values) * direction > 0, outer, inner)
    return chosen.view(destination.numpy)
