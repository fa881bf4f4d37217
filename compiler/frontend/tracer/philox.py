"""PyPTO's random tensors. The key and the counter are Python numbers, so the values are constants."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ascforge.compiler.frontend.arrange import check_table
from ascforge.compiler.frontend.tracer.dtypes import as_dtype
from ascforge.compiler.frontend.tracer.operation import operation
from ascforge.compiler.frontend.tracer.scalar import as_ints
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.ir.dtypes import Array, DType
from ascforge.ir.errors import AscforgeError

# Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_WORD = 2**32


def _words(count: int, key: int, stream: int) -> Array:
    blocks: Array = np.arange(-(-count // 4), dtype=np.uint64)
    a, b, c, d = blocks, *(np.full_like(blocks, word % _WORD) for word in (0, stream, stream // _WORD))
    for done in range(_ROUNDS):
        low, high = (
            (word + done * step) % _WORD for word, step in zip((key, key // _WORD), _KEY_STEPS, strict=True)
        )
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (second // _WORD) ^ b ^ low, second % _WORD, (first // _WORD) ^ d ^ high, first % _WORD
    return np.stack([a, b, c, d], axis=1).ravel()[:count]


def _fractions(
    count: int, key: Sequence[int], counter: Sequence[int], alg: Sequence[int], dtype: DType
) -> Array:
    """In [0, 1), with as many random bits as the type's mantissa has."""
    if (
        not dtype.is_float
        or [np.shape(x) for x in (key, counter, alg)] != [(1,), (2,), (1,)]
        or alg[0] not in (1, 3)
    ):
        raise AscforgeError("the arguments do not suit; pass [key], [0, counter], [1] and a float dtype")
    check_table(count)
    steps = 2 ** ml_dtypes.finfo(dtype.numpy).nmant  # type: ignore[no-untyped-call]
    fractions: Array = _words(count, int(key[0]), int(counter[1])) % steps / steps
    return fractions


@operation
def uniform(
    shape: Sequence[int], key: Sequence[int], counter: Sequence[int], alg: Sequence[int], dtype: Any
) -> Tensor:
    extents, to = as_ints(shape, "shape"), as_dtype(dtype)
    return Tensor(_fractions(math.prod(extents), key, counter, alg, to).reshape(extents), to)


@operation
def normal(
    shape: Sequence[int], key: Sequence[int], counter: Sequence[int], alg: Sequence[int], dtype: Any
) -> Tensor:
    """By Box and Muller's method, from pairs of uniform f32 values."""
    extents, to = as_ints(shape, "shape"), as_dtype(dtype)
    count = math.prod(extents)
    pairs = _fractions(count + count % 2, key, counter, alg, DType.F32 if to.is_float else to).reshape(-1, 2)
    radius, angle = np.sqrt(-2 * np.log(pairs[:, :1].clip(1e-7))), 2 * math.pi * pairs[:, 1:]
    return Tensor((radius * np.hstack([np.sin(angle), np.cos(angle)])).ravel()[:count].reshape(extents), to)
