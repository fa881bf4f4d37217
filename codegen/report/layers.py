"""Finds the layers of a model: runs of launches that repeat the same kernels in the same order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_FEWEST_HIDDEN = 6
"""Launches that a fold must save to be worth a row of its own."""


class LayerRun(NamedTuple):
    first: int
    length: int
    times: int


def find_repeats(kernels: Sequence[int], first: int = 0) -> list[LayerRun]:
    """`kernels` numbers each launch's code. The run that hides most is taken first, and none overlap."""
    codes, best, hidden = np.asarray(kernels), None, _FEWEST_HIDDEN - 1
    for length in range(1, len(codes) // 2 + 1):
        differ = np.flatnonzero(np.concatenate([[True], codes[length:] != codes[:-length], [True]]))
        longest = int(np.diff(differ).argmax())
        again = int(differ[longest + 1] - differ[longest] - 1) // length
        if again * length > hidden:
            best, hidden = LayerRun(int(differ[longest]), length, again + 1), again * length
    if best is None:
        return []
    end = best.first + best.length * best.times
    return [
        *find_repeats(kernels[: best.first], first),
        best._replace(first=first + best.first),
        *find_repeats(kernels[end:], first + end),
    ]
