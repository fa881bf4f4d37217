"""Finds the first wrong element of a tensor, and maps where the others lie."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from ascforge.ir.dtypes import Array, widen
from ascforge.ir.graph import Origin
from ascforge.runtime.diff.interval import Interval
from ascforge.runtime.diff.report import ErrorMap, Mismatch

_GRID_CELLS = 64
_LOCATED_ELEMENTS = 1024

Locate = Callable[[int], str]


def find_mismatch(
    label: str, origin: Origin, actual: Array, allowed: Interval, wrong: Array, locate: Locate | None
) -> Mismatch:
    """All arrays hold the elements of `actual` in its order. `locate` names a flat element's writer."""
    positions = np.flatnonzero(wrong)
    first = int(positions[0])

    def element(array: Array) -> float:
        number: float = widen(np.asarray(array.flat[first])).item()
        return number

    return Mismatch(
        tensor=label,
        shape=actual.shape,
        wrong=positions.size,
        index=tuple(map(int, np.unravel_index(first, actual.shape))),
        actual=element(actual),
        expected=element(allowed.value),
        allowed=(element(allowed.low), element(allowed.high)),
        op=origin.op,
        source=origin.where,
        writer=locate(first) if locate else None,
        errors=_map_errors(actual, positions, locate),
    )


def _map_errors(tensor: Array, positions: Array, locate: Locate | None) -> ErrorMap:
    columns = tensor.shape[-1] if tensor.ndim else 1
    rows = tensor.size // columns
    height, width = -(-rows // _GRID_CELLS), -(-columns // _GRID_CELLS)
    cells = np.zeros((-(-rows // height), -(-columns // width)), np.int64)
    np.add.at(cells, (positions // columns // height, positions % columns // width), 1)
    sample = positions[:: -(-positions.size // _LOCATED_ELEMENTS)].tolist()
    tiles = Counter(map(locate, sample)) if locate else Counter()
    return ErrorMap(height, width, tuple(map(tuple, cells.tolist())), dict(tiles), tiles.total())
