"""Global tensors while a kernel runs, with a record of who stored what."""

from typing import Any, NamedTuple

import numpy as np

from ascforge.ir.constants import Constant
from ascforge.ir.dtypes import Array, DType
from ascforge.ir.errors import KernelError
from ascforge.ir.isa.data import UNSIGNED, Data, junk_bits
from ascforge.ir.program import GlobalTensor
from ascforge.runtime.checks.spans import Spans, expand, first_gap
from ascforge.runtime.sim.indices import CoreGroup, Index, Site
from ascforge.runtime.sim.layout import JUNK_BYTE, ByteLayout
from ascforge.runtime.sim.local_memory import Cause


class StoreRecord(NamedTuple):
    start: Index
    layout: ByteLayout
    group: CoreGroup
    site: Site
    cause: Cause | None


class TensorBytes:
    def __init__(self, tensor: GlobalTensor, value: Constant | None, *, writable: bool) -> None:
        """`value` is None for a tensor that nothing has written yet."""
        self.tensor = tensor
        self.writable = writable
        self.fresh = value is None
        if value is None:
            self.data = np.full(tensor.type.nbytes, JUNK_BYTE, np.uint8)
        else:
            self.data = np.array(value, order="C", copy=writable or None).reshape(-1).view(np.uint8)
        self.junk: Array | None = None
        """A mask of the undefined bits, kept only once junk is stored or a fresh tensor is read."""
        self.stores: list[StoreRecord] = []

    @property
    def value(self) -> Array:
        return self.data.view(self.tensor.type.dtype.numpy).reshape(self.tensor.type.shape)

    def read(self, start: Index, layout: ByteLayout, dtype: DType) -> tuple[Data, Cause | None]:
        values = _load(self.data, start, layout, dtype.numpy)
        if self.fresh or self.junk is not None:
            junk = _load(self._mask(), start, layout, UNSIGNED[dtype.size])
            if np.count_nonzero(junk):
                return Data(values, junk), Cause(
                    "junk", f"bytes of {self.tensor.name} that were not written for it"
                )
        return Data(values), None

    def write(self, store: StoreRecord, dtype: DType, data: Data) -> None:
        _save(self.data, store.start, store.layout, dtype.numpy, data.values)
        if data.junk is not None or self.junk is not None:
            junk = np.zeros(1, np.uint8) if data.junk is None else junk_bits(data.junk, dtype.size)
            _save(self._mask(), store.start, store.layout, UNSIGNED[dtype.size], junk)
        self.stores.append(store)

    def fold(self, store: StoreRecord, dtype: DType, data: Data, fold: str) -> None:
        """An atomic store. Each core's counts, also where several go to one place."""
        cores, layout = len(store.group.cores), store.layout
        offsets = np.tensordot(layout.strides, np.indices(layout.shape), 1)
        places = np.add.outer(np.broadcast_to(store.start, cores), offsets) // dtype.size
        if self.fresh or data.junk is not None:
            junk = self._mask().view(UNSIGNED[dtype.size])
            np.bitwise_or.at(junk, places, 0 if data.junk is None else junk_bits(data.junk, dtype.size))
        values = np.broadcast_to(data.values, places.shape)
        getattr(np, fold).at(self.data.view(dtype.numpy), places.ravel(), values.ravel())
        self.stores.append(store)

    def _mask(self) -> Array:
        if self.junk is None:
            self.junk = np.full(len(self.data), JUNK_BYTE if self.fresh else 0, np.uint8)
            for store in self.stores:
                bytewise = store.layout.as_bytes()
                _save(self.junk, store.start, bytewise, UNSIGNED[1], np.zeros(1, np.uint8))
        return self.junk

    def fault(self, kernel: str) -> KernelError | None:
        """What is wrong with the tensor as a kernel's result: junk stored in it, or bytes left out."""
        size = len(self.data)
        if self.junk is not None and np.count_nonzero(self.junk):
            byte = int(np.argmax(self.junk != 0))
        elif (gap := self._first_gap() if self.fresh and size else None) is not None:
            byte = gap
        else:
            return None
        element = f"element {self._element(byte)} of {self.tensor.name}, {self.tensor.type},"
        if (found := find_store(self.stores, byte)) is None:
            return KernelError("unwritten", f"{element} is never written", f"kernel {kernel}")
        store, row = found
        cause = store.cause or Cause("junk", "undefined bytes")
        where = f"kernel {kernel}, {store.group.name(row)}, {store.site}"
        return KernelError(cause.kind, f"{element} depends on {cause.text}", where)

    def _first_gap(self) -> int | None:
        return first_gap(_spans(self.stores)[0], len(self.data)) if self.stores else 0

    def _element(self, byte: int) -> list[int]:
        type = self.tensor.type
        return [int(index) for index in np.unravel_index(byte // type.dtype.size, type.shape)]


def find_store(stores: list[StoreRecord], byte: int) -> tuple[StoreRecord, int] | None:
    """The last store to a byte, and which core of its group made it."""
    if not stores:
        return None
    spans, owners = _spans(stores)
    hits = spans.sources[(spans.starts <= byte) & (byte < spans.ends)]
    return owners[hits.max()] if len(hits) else None


def _spans(stores: list[StoreRecord]) -> tuple[Spans, list[tuple[StoreRecord, int]]]:
    starts = [np.atleast_1d(store.start) for store in stores]
    owners = [(store, row) for store, rows in zip(stores, starts, strict=True) for row in range(len(rows))]
    patterns = [(store.layout.length, store.layout.repeats) for store, _ in owners]
    return expand(np.concatenate(starts), patterns, np.arange(len(owners))), owners


def _everywhere(memory: Array, layout: ByteLayout, dtype: np.dtype[Any]) -> Array:
    """The layout at every byte where it fits, so that indexing by each core's start picks its elements."""
    return np.ndarray((len(memory) - layout.reach + 1, *layout.shape), dtype, memory, 0, (1, *layout.strides))


def _rows(start: Index) -> "slice | Array":
    """Evenly spaced starts give a slice, which spares a copy."""
    if isinstance(start, int):
        return slice(start, start + 1)
    starts: list[int] = start.tolist()
    step = starts[1] - starts[0]
    if step > 0 and starts == list(range(starts[0], starts[-1] + 1, step)):
        return slice(starts[0], starts[-1] + 1, step)
    return start


def _load(memory: Array, start: Index, layout: ByteLayout, dtype: np.dtype[Any]) -> Array:
    return _everywhere(memory, layout, dtype)[_rows(start)]


def _save(memory: Array, start: Index, layout: ByteLayout, dtype: np.dtype[Any], values: Array) -> None:
    # Cores that share a start race, which is reported later; until then any one of them may win.
    _everywhere(memory, layout, dtype)[_rows(start)] = values[:1] if isinstance(start, int) else values
