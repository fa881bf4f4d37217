"""The vector cores' stages whose addresses or order depend on the data. Each is alone in its program."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.expr import Expr, round_up
from ascforge.ir.graph import Node
from ascforge.ir.target import BLOCK_BYTES, Unit
from ascforge.ir.tile.ranges import Range


class AxisRanges(NamedTuple):
    """Part of a tensor that is seen as three axes: all before the op's own, that one, and all after it."""

    outer: Range
    along: Range
    inner: Range


@dataclass(frozen=True)
class RowSource:
    """An operand in global memory, as such three axes. The last is dense."""

    base: Node
    offset: int
    outer_stride: int
    stride: int

    def address(self, outer: Expr, along: Expr, inner: Expr = 0) -> Expr:
        return outer * self.outer_stride + along * self.stride + inner + self.offset


@dataclass(frozen=True, eq=False)
class IndexedStage(ABC):
    """Computes `box` of its iteration space, for the op of `result`."""

    result: Node
    sources: tuple[RowSource, ...]
    box: AxisRanges

    unit: ClassVar[Unit] = Unit.VECTOR
    condition: ClassVar[Expr] = 1

    @property
    def keyword(self) -> str:
        return type(self).__name__.lower()

    @property
    def reads(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(source.base for source in self.sources))

    @property
    def writes(self) -> tuple[Node, ...]:
        return (self.result,)

    def expressions(self) -> Iterator[Expr]:
        for part in self.box:
            yield from (part.start, part.count)

    @abstractmethod
    def describe(self, names: Mapping[Node, str]) -> str:
        """What it stores, in terms of the box's axes o, a and i."""


@dataclass(frozen=True, eq=False)
class IndexedStore(IndexedStage):
    """A copy for each index. The sources are the indices and the updates, which the box is a part of.

    The result holds its earlier values already. No position may repeat, unless the stores fold.
    """

    extent: int
    fold: str | None
    wraps: bool
    """Whether a negative index counts from the end. An update that lands outside the axis is skipped."""

    @property
    def keyword(self) -> str:
        return "scatter"

    def describe(self, names: Mapping[Node, str]) -> str:
        indices, updates = (names[source.base] for source in self.sources)
        folding = f"{self.fold} " if self.fold else ""
        return f"store {folding}{names[self.result]}[o, {indices}[a], i] = {updates}[o, a, i]"


@dataclass(frozen=True, eq=False)
class SlabScatter(IndexedStage):
    """Holds the data's whole second axis in UB, while the indices and updates pass `piece` rows at a time.

    The sources are those three, and the box is a part of the updates.
    """

    fold: str | None
    piece: int
    slab_slots: int

    def describe(self, names: Mapping[Node, str]) -> str:
        data, indices, updates = (names[source.base] for source in self.sources)
        write = f"{self.fold or 'set'} [o, {indices}[o, a, i], i] by {updates}[o, a, i]"
        return (
            f"store {names[self.result]}[o, :, i] = {data}[o, :, i] after {write}, in pieces of {self.piece}"
        )


@dataclass(frozen=True, eq=False)
class SegmentFold(IndexedStage):
    """Folds the updates that go to one row of the result, in f32. The box is a part of that row.

    The sources are the updates, their order, where each row's turn starts in that, and perhaps a base.
    """

    fold: str

    def describe(self, names: Mapping[Node, str]) -> str:
        updates, order, starts, *base = (names[source.base] for source in self.sources)
        terms = *(f"{x}[o, a, i]" for x in base), f"{updates}[o, {order}[{starts}[a] : {starts}[a + 1]], i]"
        return f"store {names[self.result]}[o, a, i] = {self.fold} of {' and '.join(terms)}"


@dataclass(frozen=True, eq=False)
class Sort(IndexedStage):
    """Puts each of the box's runs in order, within UB, and stores its first `keep` records.

    The box is some rows, and one run of each. That is made from `length` keys of the source or, without
    `descending`, from its sorted runs of `given` records.
    """

    length: int
    given: int
    keep: int
    final: bool
    """Whether only the positions are stored."""
    descending: bool | None

    def describe(self, names: Mapping[Node, str]) -> str:
        source = f"{names[self.sources[0].base]}[o, {self.length}*a : +{self.length}]"
        how = f"merge runs of {self.given} in" if self.descending is None else "sort"
        order = {None: "", True: " falling", False: " rising"}[self.descending]
        return f"store {names[self.result]}[o, a] = first {self.keep} of {how} {source}{order}"


@dataclass(frozen=True, eq=False)
class Merge(IndexedStage):
    """The box is a stretch of what two runs of `given` records merge to. A search finds where it starts."""

    given: int
    keep: int
    final: bool

    def describe(self, names: Mapping[Node, str]) -> str:
        source = names[self.sources[0].base]
        return f"store {names[self.result]}[o, a] = merge({source}[2*o], {source}[2*o + 1])[a]"


@dataclass(frozen=True, eq=False)
class Scan(IndexedStage):
    """Running sums or extremes along the whole of the box's second axis, `piece` positions at a time."""

    piece: int
    """A power of two."""
    fold: str
    positions: bool
    """Whether it stores where each extreme comes from, and not its value."""

    @staticmethod
    def transposes(terms: TensorType) -> bool:
        """Whether the axis is the last, and has to be turned down the rows of UB."""
        return terms.shape[2] == 1 and terms.dtype is not DType.I64

    @staticmethod
    def lanes(terms: TensorType, rows: int, columns: int) -> int:
        """The lines that a box of so many rows and columns runs side by side, with their padding."""
        if Scan.transposes(terms):
            return max(1 << (rows - 1).bit_length(), 8)
        return round_up(columns, BLOCK_BYTES // terms.dtype.size)

    def describe(self, names: Mapping[Node, str]) -> str:
        what = "sum" if self.fold == "add" else "position of the " * self.positions + self.fold
        terms = f"{names[self.sources[0].base]}[o, : a + 1, i]"
        return f"store {names[self.result]}[o, a, i] = {what} of {terms}, in pieces of {self.piece}"


@dataclass(frozen=True, eq=False)
class SlabGather(IndexedStage):
    """Holds the data's whole second axis in UB, and picks from it by `piece` indices at a time."""

    piece: int
    slab_slots: int
    packs_lines: bool
    """Whether each position of the first axis has so few picks that one call serves them all."""

    @property
    def shares_indices(self) -> bool:
        """Whether all positions of the first axis take the same."""
        return self.result.inputs[1].shape[0] == 1

    def describe(self, names: Mapping[Node, str]) -> str:
        data, indices = (names[source.base] for source in self.sources)
        index = f"{indices}[{0 if self.shares_indices else 'o'}, a, i]"
        return f"store {names[self.result]}[o, a, i] = {data}[o, {index}, i], in pieces of {self.piece}"


@dataclass(frozen=True, eq=False)
class Suppress(IndexedStage):
    """Non-maximum suppression for one class of one image, with `piece` of its boxes in UB at a time."""

    piece: int

    def describe(self, names: Mapping[Node, str]) -> str:
        corners, order, counts, threshold = (names[source.base] for source in self.sources)
        boxes = f"{corners}[{order}[o, : {counts}[o]]]"
        return (
            f"store {names[self.result]}[o, a] = picks of {boxes} by {threshold}, in pieces of {self.piece}"
        )
