"""Compares arrays element by element. NaN and infinities must match in place and sign, integers exactly."""

from collections.abc import Iterable

import numpy as np

from ascforge.ir.dtypes import Array, DType, widen

ELEMENT_SHARE = {DType.F32: 2.0**-13, DType.F16: 2.0**-10, DType.BF16: 2.0**-7}
"""An element of a kernel's result is right, with no further work, within this share of its value."""
OUTPUT_SHARE = {DType.F32: 1e-4, DType.F16: 5e-3, DType.BF16: 4e-2}
"""Of an output's largest value, by the narrowest float on the way to it. bf16 has 3 bits fewer than f16."""


def departs(actual: Array, expected: Array, tolerance: Array | float = 0.0) -> Array:
    """Where `actual` is further than `tolerance` from `expected`."""
    actual, expected = widen(actual), widen(expected)
    differs = actual != expected
    if "f" not in (actual.dtype.kind, expected.dtype.kind):
        return np.asarray(differs)
    with np.errstate(all="ignore"):
        close = np.isfinite(expected) & (np.abs(actual - expected) <= tolerance)
    return np.asarray(differs & ~close & ~(np.isnan(actual) & np.isnan(expected)))


def departs_relatively(actual: Array, expected: Array) -> Array:
    """Where `actual` is not within `ELEMENT_SHARE` of `expected`."""
    differs = np.asarray(actual != expected)
    share = ELEMENT_SHARE.get(DType.of(expected.dtype))
    if share is not None and differs.any():
        actual, expected = actual[differs], widen(expected[differs])
        differs[differs.copy()] = departs(actual, expected, np.abs(expected) * share)
    return differs


def output_share(dtypes: Iterable[DType]) -> float:
    return max((OUTPUT_SHARE.get(dtype, 0.0) for dtype in dtypes), default=0.0)


def largest_finite(array: Array) -> float:
    size = np.abs(array.astype(np.float64))
    return float(np.max(size, where=np.isfinite(size), initial=0.0))


def largest_error(actual: Array, expected: Array) -> float:
    """Over the elements that are finite in both."""
    with np.errstate(all="ignore"):
        return largest_finite(np.asarray(actual.astype(np.float64) - expected.astype(np.float64)))
