"""Strided views onto bytes."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ascforge.ir.dtypes import Array, Shape, dense_strides
from ascforge.runtime.checks.spans import reach

JUNK_BYTE = 0xFF
"""What memory holds at first. It is NaN in every float type, and as a mask it marks every bit."""


class ByteLayout(NamedTuple):
    shape: Shape
    strides: Shape
    """In bytes."""
    length: int
    repeats: tuple[tuple[int, int], ...]
    """The same bytes, as the race checker takes them."""
    reach: int

    def view(self, rows: Array, start: int, dtype: np.dtype[Any]) -> Array:
        """The elements at `start` in each row of a two-dimensional array of bytes."""
        return np.ndarray((len(rows), *self.shape), dtype, rows, start, (rows.shape[1], *self.strides))

    def as_bytes(self) -> "ByteLayout":
        shape = (*(count for count, _ in self.repeats), self.length)
        return layout_of(shape, (*(stride for _, stride in self.repeats), 1), 1)


@lru_cache(maxsize=16384)
def layout_of(shape: Shape, strides: Shape | None, size: int) -> ByteLayout:
    in_bytes = tuple(stride * size for stride in strides or dense_strides(shape))
    if not math.prod(shape):
        return ByteLayout(shape, in_bytes, 0, (), 0)
    length, repeats = size, []
    for stride, count in sorted(zip(in_bytes, shape, strict=True)):
        if stride <= length:
            length += (count - 1) * stride
        elif count > 1:
            repeats.append((count, stride))
    return ByteLayout(shape, in_bytes, length, tuple(repeats), reach((length, tuple(repeats))))
