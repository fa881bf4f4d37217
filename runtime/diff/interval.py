"""The values that a correct kernel may give for each element of a tensor."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ascforge.ir.dtypes import Array, DType, saturate, widen


@dataclass(frozen=True)
class Interval:
    """Arrays of one dtype and shape. Where only NaN is right, `low` and `high` are NaN too."""

    value: Array
    """What the reference gives."""
    low: Array
    high: Array
    nan: Array | None = None
    """Where NaN is right as well as the numbers from `low` to `high`."""

    @staticmethod
    def exactly(value: Array) -> "Interval":
        return Interval(value, value, value)

    @staticmethod
    def between(value: Array, low: Array, high: Array, nan: Array | None = None) -> "Interval":
        """Rounds the ends to the dtype of `value`."""
        dtype = DType.of(value.dtype)
        low, high = (
            saturate(np.rint(end), dtype)
            if dtype.is_integer and np.asarray(end).dtype.kind == "f"
            else np.asarray(end).astype(dtype.numpy, copy=False)
            for end in (low, high)
        )
        nan = np.asarray(nan is not None and nan & ~np.isnan(low))
        return Interval(value, low, high, nan if nan.any() else None)

    @staticmethod
    def around(value: Array, results: Iterable[Array]) -> "Interval":
        return Interval.between(value, *hull(widen(value), map(widen, results)))

    @property
    def is_exact(self) -> bool:
        return self.low is self.value

    def with_nan(self) -> Array:
        """The value, with NaN wherever NaN is right."""
        if self.nan is None:
            return self.value
        return np.where(self.nan, self.value.dtype.type(np.nan), self.value)

    def contains(self, array: Array) -> Array:
        array = widen(array)
        inside = (widen(self.low) <= array) & (array <= widen(self.high))
        return np.asarray(inside | (np.isnan(array) & np.isnan(self.with_nan())))

    def flushed(self) -> "Interval":
        """Stretched to zero wherever an end is subnormal."""
        if not DType.of(self.value.dtype).is_float:
            return self
        smallest = float(float_info(DType.of(self.value.dtype)).smallest_normal)
        low, high = widen(self.low), widen(self.high)
        down, up = (low > 0) & (low < smallest), (high < 0) & (high > -smallest)
        if not (down.any() or up.any()):
            return self
        return Interval.between(self.value, np.where(down, 0.0, low), np.where(up, -0.0, high), self.nan)


def float_info(dtype: DType) -> "np.finfo[Any]":
    """NumPy's own `finfo` does not know bfloat16."""
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def hull(first: Array, others: Iterable[Array]) -> tuple[Array, Array, Array]:
    """The lowest and the highest number among the arrays, and whether any of them is NaN."""
    low, high, nan = first, first, np.isnan(first)
    for array in others:
        low, high, nan = np.fmin(low, array), np.fmax(high, array), nan | np.isnan(array)
    return low, high, nan
