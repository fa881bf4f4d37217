"""Fourier transforms, as products with a table. A last axis of 2 holds real and imaginary parts."""

import numpy as np

from ascforge.compiler.frontend.arrange import check_table
from ascforge.ir.dtypes import Array, DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value


def fourier_transform(x: Value, length: int, inverse: bool, onesided: bool) -> Value:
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
