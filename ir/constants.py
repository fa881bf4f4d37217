"""The values of constants. A large one is *deferred*: read or computed when asked for, and never kept."""

import abc
import math
import mmap
import os
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ascforge.ir.dtypes import Array, Shape
from ascforge.ir.errors import AscforgeError

LARGE_FILE_BYTES = 4 * 2**20
"""A smaller file is read at once, so that a model with a file for each tensor does not keep them all open."""
_BLOCK_ELEMENTS = 2**20
_STRIP_COLUMNS = 256

Rows: TypeAlias = Callable[[slice], Array]
"""Gives a part of an array's first axis."""


@dataclass(frozen=True, eq=False)
class Deferred(abc.ABC):
    """Has an array's type, and becomes that array through `np.asarray`."""

    dtype: np.dtype[Any]
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def key(self) -> Hashable:
        return self

    @abc.abstractmethod
    def read(self) -> Array: ...

    def rows(self) -> Rows:
        """Whatever can be computed a part at a time overrides this."""
        return self.read().__getitem__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.read(), dtype, copy=copy or None)


Constant: TypeAlias = Array | Deferred


def key_of(constant: Constant) -> Hashable:
    """Equal for two constants that are the same memory, or are made from it by the same steps."""
    if isinstance(constant, Deferred):
        return constant.key
    return constant.ctypes.data, constant.dtype, constant.shape, constant.strides


def splat_of(constant: Constant) -> Any:
    """The Python number that is broadcast over the whole constant, or None. No weight is read to tell."""
    if constant.size == 1 or (
        constant.size and isinstance(constant, np.ndarray) and not any(constant.strides)
    ):
        return np.asarray(constant).flat[0].item()
    return None


def rows_of(constant: Constant) -> Rows:
    return constant.rows() if isinstance(constant, Deferred) else constant.__getitem__


def blocks(constant: Constant) -> Iterator[Array]:
    """The elements in row-major order, as dense arrays of a few megabytes."""
    if constant.size <= _BLOCK_ELEMENTS:
        yield _dense(np.atleast_1d(np.asarray(constant)))
        return
    rows, count = rows_of(constant), constant.shape[0]
    step = max(_BLOCK_ELEMENTS * count // constant.size, 1)
    for start in range(0, count, step):
        yield _dense(rows(slice(start, start + step)))


def from_blocks(constant: Deferred) -> Array:
    """The whole array, with no temporary larger than a block. For one that overrides `rows`."""
    if constant.size <= _BLOCK_ELEMENTS:
        return constant.rows()(slice(None))
    whole, start = np.empty(constant.shape, constant.dtype), 0
    for block in blocks(constant):
        whole[start : start + len(block)] = block
        start += len(block)
    return whole


def _dense(array: Array) -> Array:
    """A transpose misses the cache for every element, unless each strip is first copied as it lies."""
    if array.ndim != 2 or array.strides[1] <= array.itemsize:
        return np.ascontiguousarray(array)
    dense = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _STRIP_COLUMNS):
        dense[:, start : start + _STRIP_COLUMNS] = array[:, start : start + _STRIP_COLUMNS].copy("K")
    return dense


class DataFile:
    """A file of raw tensors. It is held open, so it may be deleted or renamed while a program needs it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._version = self._current_version()
        self.size = self._version[0]

    def array(self, offset: int, dtype: np.dtype[Any], shape: Shape) -> Constant:
        """Row-major elements from this byte on, which the caller has found to lie inside the file."""
        stored = Stored(dtype, shape, self, offset)
        if not stored.size:
            return np.empty(shape, dtype)
        return stored if self.size >= LARGE_FILE_BYTES else stored.read().copy()

    def mapped(self, offset: int, length: int) -> memoryview:
        """The pages are given back when the last view of them goes."""
        if self._current_version() != self._version:
            raise AscforgeError(
                "this file has changed since the model was loaded; load it again", str(self.path)
            )
        lead = offset % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(
                self._file.fileno(), lead + length, access=mmap.ACCESS_READ, offset=offset - lead
            )
        except OSError as error:
            raise AscforgeError(f"cannot map {length:,} bytes: {error.strerror}", str(self.path)) from None
        return memoryview(pages)[lead:]

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class Stored(Deferred):
    """A tensor that stays in its file."""

    file: DataFile
    offset: int

    @property
    def key(self) -> Hashable:
        return self.file, self.offset, self.dtype, self.shape

    def read(self) -> Array:
        pages = self.file.mapped(self.offset, self.size * self.dtype.itemsize)
        return np.frombuffer(pages, self.dtype).reshape(self.shape)
