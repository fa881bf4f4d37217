"""Finds the first wrong element of a tensor, and maps where the others lie."""

import itertools
from collections import Counter
from collections.abc import Callable

import numpy as np

from ascforge.ir.dtypes import Array, Shape, widen
from ascforge.ir.graph import Origin
from ascforge.runtime.diff.interval import Interval
from ascforge.runtime.diff.report import ErrorMap, Mismatch
from ascforge.runtime.diff.slabs import SLAB_ELEMENTS, Slices, part

_GRID_CELLS = 64
_LOCATED_ELEMENTS = 1024

Locate = Callable[[int], str]


class WrongElements:
    """Those of one tensor, gathered region by region."""

    def __init__(self, actual: Array) -> None:
        self._actual = actual
        self._mask: Array | None = None
        self._firsts: dict[Shape, list[float]] = {}
        """For the first wrong element of each region, the expected value and the ends of those allowed."""

    def add(self, region: Slices, wrong: Array, allowed: Interval) -> None:
        if not wrong.any():
            return
        if self._mask is None:
            self._mask = np.zeros(self._actual.shape, bool)
        part(self._mask, region)[...] = wrong
        first = int(wrong.argmax())
        starts = (each.start for each in region)
        index = itertools.zip_longest(np.unravel_index(first, wrong.shape), starts, fillvalue=0)
        ends = (allowed.value, allowed.low, allowed.high)
        self._firsts[tuple(int(i + start) for i, start in index)] = [_element(x, first) for x in ends]

    def mismatch(
        self, label: str, origin: Origin, locate: Locate | None, shape: Shape | None = None
    ) -> Mismatch | None:
        """`locate` names a flat element's writer, and `shape` is the one that the user knows."""
        if self._mask is None:
            return None
        actual = self._actual if shape is None else self._actual.reshape(shape)
        positions = np.flatnonzero(self._mask)
        first, (expected, low, high) = int(positions[0]), self._firsts[min(self._firsts)]
        return Mismatch(
            tensor=label,
            shape=actual.shape,
            wrong=positions.size,
            index=tuple(map(int, np.unravel_index(first, actual.shape))),
            actual=_element(actual, first),
            expected=expected,
            allowed=(low, high),
            op=origin.op,
            source=origin.where,
            writer=locate(first) if locate else None,
            errors=_map_errors(actual, positions, locate),
        )


def _element(array: Array, position: int) -> float:
    number: float = widen(np.asarray(np.asarray(array).flat[position])).item()
    return number


def _map_errors(tensor: Array, positions: Array, locate: Locate | None) -> ErrorMap:
    columns = tensor.shape[-1] if tensor.ndim else 1
    rows = tensor.size // columns
    height, width = -(-rows // _GRID_CELLS), -(-columns // _GRID_CELLS)
    cells = np.zeros((-(-rows // height), -(-columns // width)), np.int64)
    for some in np.array_split(positions, -(-positions.size // SLAB_ELEMENTS)):
        np.add.at(cells, (some // columns // height, some % columns // width), 1)
    sample = positions[:: -(-positions.size // _LOCATED_ELEMENTS)].tolist()
    tiles = Counter(map(locate, sample)) if locate else Counter()
    return ErrorMap(height, width, tuple(map(tuple, cells.tolist())), dict(tiles), tiles.total())
