"""Ranges for free axes that have no stated end, as those of `torch.compile` and `jit` do not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from ascforge.ir.expr import as_expr, evaluate
from ascforge.ir.limits import MAX_ELEMENTS
from ascforge.ir.sizes import FixedSizeNeeded, bind, dim, is_fixed

T = TypeVar("T")
Lengths = Mapping[str, int]

_ENDS = (1024, 256, 64, 16)
_MOST_NARROWINGS = 8
_MOST_ELEMENTS = 2**24
"""Of one tensor at the upper ends, for which a run's workspace is laid out."""


@dataclass
class GrowingRanges:
    """Of one function. A length past a range gets a new build, with at least twice the room."""

    fixed: dict[str, Exception] = field(default_factory=dict)
    """The axes that need a build for each length, and why."""
    divided: dict[str, Exception] = field(default_factory=dict)
    """Those that need one on each side of a comparison."""

    @property
    def notes(self) -> list[str]:
        kinds = {"for each of its lengths": self.fixed, "for parts of its range": self.divided}
        return [
            f"axis {name} is compiled {how} ({str(error).partition('; ')[0]})"
            for how, errors in kinds.items()
            for name, error in errors.items()
        ]

    def compile(
        self,
        lengths: Lengths,
        build: Callable[[Lengths], T],
        largest: Callable[[Lengths], int],
        allowed: Mapping[str, tuple[int, int]] = {},
    ) -> T:
        """`build` gets a range for each axis that can have one. `largest` counts a tensor's elements."""
        reasons, divided, allowed = dict(self.fixed), dict(self.divided), dict(allowed)
        narrowings = 0
        while True:
            free = {name: n for name, n in lengths.items() if name not in reasons and n}
            sizes = _ranges(free, allowed, largest)
            try:
                built = build(sizes)
            except Exception as error:  # if the ranges are not its cause, it comes again without them
                if is_fixed(sizes):
                    raise
                if narrowings < _MOST_NARROWINGS and (part := _same_answer(error, free)):
                    allowed |= part
                    divided |= dict.fromkeys(part, error)
                    narrowings += 1
                    continue
                named = (
                    [x.name for x in error.dims if x.name in free]
                    if isinstance(error, FixedSizeNeeded)
                    else []
                )
                reasons |= dict.fromkeys(named or free, error)
            else:
                self.fixed = reasons
                self.divided = {name: error for name, error in divided.items() if name not in reasons}
                return built


def _same_answer(error: Exception, lengths: Lengths) -> dict[str, tuple[int, int]]:
    """For an open comparison on one axis: the lengths around this one that answer it alike."""
    if not isinstance(error, FixedSizeNeeded) or error.sign_of is None or len(error.dims) > 1:
        return {}
    (axis,) = error.dims
    if axis.name not in lengths:
        return {}
    every, n = np.arange(axis.low, axis.high + 1), lengths[axis.name]
    negative = np.asarray(evaluate(as_expr(error.sign_of), {axis.identifier: every})) < 0
    others = every[negative != (bind(error.sign_of, {axis.name: n}) < 0)]
    low, high = others[others < n].max(initial=axis.low - 1), others[others > n].min(initial=axis.high + 1)
    return {axis.name: (int(low) + 1, int(high) - 1)}


def _ranges(
    lengths: Lengths, allowed: Mapping[str, tuple[int, int]], largest: Callable[[Lengths], int]
) -> dict[str, int]:
    limits = {name: allowed.get(name, (1, MAX_ELEMENTS)) for name in lengths}
    for end in (*_ENDS, 0):
        highs = {
            name: max(min(max(end, 2 << (n - 1).bit_length()), limits[name][1]), n)
            for name, n in lengths.items()
        }
        if not highs or largest(highs) <= _MOST_ELEMENTS:
            break
    return {name: dim(name, min(limits[name][0], n), highs[name]) for name, n in lengths.items()}
