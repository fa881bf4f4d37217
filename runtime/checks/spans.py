"""Byte intervals in bulk."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ascforge.ir.dtypes import Array

Pattern: TypeAlias = tuple[int, tuple[tuple[int, int], ...]]
"""The `length` and `repeats` of a region."""

_PIECES_AT_ONCE = 2**20


class Spans(NamedTuple):
    starts: Array
    ends: Array
    sources: Array
    """Which region each came from."""

    def where(self, keep: Array) -> "Spans":
        return Spans(self.starts[keep], self.ends[keep], self.sources[keep])


class RegionPairs(NamedTuple):
    """Pairs of regions that both touch the byte at `position`."""

    earlier: Array
    later: Array
    position: Array


def reach(pattern: Pattern) -> int:
    """From a region's first byte to just past its last."""
    length, repeats = pattern
    for count, stride in repeats:
        length += (count - 1) * stride
    return length


def expand(starts: Array, patterns: Sequence[Pattern], sources: Array) -> Spans:
    """Every row of the regions that `sources` picks, of which there must be at least one."""
    groups: defaultdict[Pattern, list[int]] = defaultdict(list)
    for source in sources.tolist():
        groups[patterns[source]].append(source)
    parts = []
    for (length, repeats), members in groups.items():
        rows = starts[members]
        for count, stride in repeats:
            rows = np.add.outer(rows, np.arange(count) * stride).ravel()
        parts.append((rows, rows + length, np.repeat(members, len(rows) // len(members))))
    return Spans(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def first_gap(spans: Spans, size: int) -> int | None:
    """The lowest of `size` bytes that no span covers."""
    starts = np.append(np.sort(spans.starts), size)
    ends = np.append(0, np.sort(spans.ends))
    gaps = ends[starts > ends]
    return int(gaps[0]) if len(gaps) else None


def are_disjoint(spans: Spans) -> bool:
    return bool((np.sort(spans.starts)[1:] >= np.sort(spans.ends)[:-1]).all())


def neighbours(spans: Spans, writes: Array) -> Iterator[RegionPairs]:
    """For each byte, pairs every region with the write before it, and every read with the write after it.

    Regions are numbered in the order in which they ran. If all these pairs are ordered, then by
    transitivity so is every pair that includes a write.
    """
    cuts = np.unique(np.concatenate([spans.starts, spans.ends]))
    first = np.searchsorted(cuts, spans.starts)
    counts = np.searchsorted(cuts, spans.ends) - first
    total = int(counts.sum())
    if total > _PIECES_AT_ONCE and len(cuts) > 2:
        middle = cuts[len(cuts) // 2]
        below = spans._replace(ends=np.minimum(spans.ends, middle))
        above = spans._replace(starts=np.maximum(spans.starts, middle))
        for half in (below, above):
            yield from neighbours(half.where(half.starts < half.ends), writes)
        return
    steps = np.arange(total)
    pieces = steps - np.repeat(np.cumsum(counts) - counts - first, counts)
    pieces, sources = np.divmod(np.sort(pieces * len(writes) + np.repeat(spans.sources, counts)), len(writes))
    written = writes[sources]
    before = np.maximum.accumulate(np.where(written, steps, -1))[:-1]
    after = np.minimum.accumulate(np.where(written, steps, total)[::-1])[::-1]
    follows, precedes = before >= 0, ~written & (after < total)
    earlier = np.concatenate([before[follows], steps[precedes]])
    later = np.concatenate([steps[1:][follows], after[precedes]])
    same = pieces[earlier] == pieces[later]
    earlier, later = earlier[same], later[same]
    yield RegionPairs(sources[earlier], sources[later], cuts[pieces[later]])
