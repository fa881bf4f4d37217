"""The cube's stage: a block of a matmul or a convolution, and where its operands lie.

An operand's `offset` is where its first row, column or pixel lies, or would if it were not only a block.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, ceil_div, chunks, maximum, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.cube import FRACTAL_BYTES, FRACTAL_ROWS, block_elements
from ascforge.ir.isa.cube_loads import Slide
from ascforge.ir.sizes import capped, gcd, upper
from ascforge.ir.target import Memory, Target, Unit
from ascforge.ir.tile.ranges import Namer, Range

CUBE_SLOTS = 2
"""L1, L0A and L0B hold two of each operand, so that one is loaded while the other is used."""


@dataclass(frozen=True)
class FilterAxis:
    """How a filter moves along one axis of an image, with `before` and `after` pixels of padding."""

    extent: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def positions(self) -> int:
        return (self.before + self.extent + self.after - self.span) // self.stride + 1

    @property
    def is_identity(self) -> bool:
        return (self.size, self.stride, self.before, self.after) == (1, 1, 0, 0)

    @property
    def overpadded(self) -> bool:
        """Some window may hold nothing but padding."""
        return max(upper(self.before), upper(self.after)) >= self.span

    def reach(self, positions: int) -> int:
        """The most pixels that are loaded for this many neighbouring positions."""
        if positions == self.positions:
            return self.extent
        return capped((positions - 1) * self.stride + self.span, self.extent)

    def over(self, let: Namer, positions: Range, names: tuple[str, str, str]) -> tuple[Range, Slide]:
        """The pixels under some positions, and the filter's way over them.

        `names` are those of the axis and of its two ends.
        """
        axis, low, high = names
        pixels = Range.whole(self.extent)
        before: Expr = self.before
        after: Expr = self.after
        if positions.size != self.positions:
            start = let(f"window_{axis}", positions.start * self.stride - self.before)
            span = (positions.count - 1) * self.stride + self.span
            first = let(f"in_{axis}", maximum(start, 0)) if self.before else start
            before = let(f"pad_{low}", first - start)
            after = let(f"pad_{high}", maximum(start + span - self.extent, 0)) if self.after else 0
            pixels = Range(first, let(f"in_{axis}_count", span - before - after), self.reach(positions.size))
        return pixels, Slide(pixels.count, self.size, self.stride, self.dilation, before, after)


@dataclass(frozen=True)
class Pages:
    """A matrix whose outer axis is cut into pages of `size`, which lie `stride` apart in any order.

    Entry `offset + n * step` of `table` says which is page n. Only the entries of pages in use are read.
    """

    table: Node
    offset: Expr
    step: int
    size: int
    stride: int


@dataclass(frozen=True)
class Matrix:
    """An operand with two axes: the summed one, k, and another. One of them is contiguous."""

    base: Node
    offset: Expr
    pitch: int
    k_contiguous: bool
    pages: Pages | None = None
    tail: "tuple[int, Matrix] | None" = None
    """The term from which a matrix that is contiguous along k goes on in another one, and that one."""

    taps: ClassVar[int] = 1

    def depth(self, channels: int) -> int:
        """The terms that this many channels add to each sum."""
        return channels

    def terms(self, channels: Expr) -> Expr:
        return channels

    def held(self, height: int, width: int, chunk: int) -> int:
        """The elements of L1 that a piece of it takes as the left operand."""
        if width == 1:  # the load to L0A takes whole fractals, wherever it starts
            return chunk + FRACTAL_BYTES // self.base.dtype.size
        return round_up(width, FRACTAL_ROWS) * chunk


@dataclass(frozen=True)
class Fractals(Matrix):
    """A right operand in the order of L1: [k / C0, columns, C0], or else [columns / C0, k, C0].

    `pitch` is that of the strips.
    """


@dataclass(frozen=True)
class JoinedRows(Matrix):
    """A dense right operand whose rows are copied `joined` at a time, since each row of a copy has a cost.

    That reorders them. Of each whole `group` that is loaded together, the dot takes rows 0, joined and so on
    first, then rows 1, joined + 1 and so on. A shorter group stays in order.
    """

    joined: int = 1
    group: int = 1


@dataclass(frozen=True)
class Image:
    """A channels-last operand that a filter moves over. Its channels count in whole blocks of C0."""

    base: Node
    offset: Expr
    row_pitch: int
    pitch: int
    down: FilterAxis
    across: FilterAxis
    fill: int = 0
    """What it is padded with."""

    @property
    def taps(self) -> int:
        return self.down.size * self.across.size

    def depth(self, channels: int) -> int:
        return round_up(channels, block_elements(self.base.dtype)) * self.taps

    def terms(self, channels: Expr) -> Expr:
        block = block_elements(self.base.dtype)
        return chunks(channels, block) * block * self.taps

    def held(self, height: int, width: int, chunk: int) -> int:
        return self.down.reach(height) * self.across.reach(width) * chunk


@dataclass(frozen=True)
class Rows:
    """A bias, or a result with a row of columns for each pixel."""

    base: Node
    offset: Expr = 0
    pitch: int = 0
    row_pitch: int = 0
    """From one row of pixels to the next."""


@dataclass(frozen=True)
class Blocking:
    """A piece is `height` x `width` pixels by `columns`: whole rows of one image, or part of one row."""

    height: int
    width: int
    columns: int
    chunk: int
    """The channels that are in L1 at a time."""
    step: int
    """The terms of each sum that are in L0 at a time."""

    @property
    def rows(self) -> int:
        return self.height * self.width

    def overlaps_stores(self, target: Target) -> bool:
        """Whether L0C holds two pieces, so that one is summed while the other is stored."""
        return CUBE_SLOTS * sum_bytes(self.rows, self.columns) <= target.capacity(Memory.L0C)


def sum_bytes(rows: int, columns: int) -> int:
    return round_up(upper(rows), FRACTAL_ROWS) * columns * DType.F32.size


@dataclass(frozen=True, eq=False)
class Dot:
    """Sums in f32 or i32 over `channels`, from the bias or from zero. A matmul has one row of M pixels.

    It stores whole strips of 16 columns, so only a block can take a result with any other number.
    """

    left: Matrix | Image
    right: Matrix
    result: Rows
    across: Range
    columns: Range
    channels: Range
    blocking: Blocking
    down: Range = Range.whole(1)  # noqa: RUF009 (frozen)
    bias: Rows | None = None
    condition: Expr = 1
    """It is skipped where this is 0, as where a range is empty."""

    unit: ClassVar[Unit] = Unit.CUBE

    @property
    def dtype(self) -> DType:
        """That of the operands."""
        return self.left.base.dtype

    @property
    def reads(self) -> tuple[Node, ...]:
        table = [self.right.pages.table] if self.right.pages else []
        operands = (self.left, self.right, *self._tails)
        return (*(x.base for x in operands), *table, *([self.bias.base] if self.bias else []))

    @property
    def _tails(self) -> list[Matrix]:
        return [x.tail[1] for x in (self.left, self.right) if isinstance(x, Matrix) and x.tail]

    @property
    def writes(self) -> tuple[Node, ...]:
        return (self.result.base,)

    @property
    def trips(self) -> tuple[int, int, int]:
        """How many pieces lie along its height, its width and its columns."""
        piece = self.blocking
        return (
            ceil_div(self.down.size, piece.height),
            ceil_div(self.across.size, piece.width),
            ceil_div(self.columns.size, piece.columns),
        )

    @property
    def pieces(self) -> int:
        return math.prod(self.trips)

    @property
    def keeps_left(self) -> bool:
        """Whether all its pieces share one load of the left operand."""
        return self.pieces == self.trips[2] != 1 and upper(self.channels.size) <= self.blocking.chunk

    @property
    def whole_fractals(self) -> bool:
        """Whether no piece ends in part of a fractal."""
        down = self.down.grain if self.trips[0] == 1 else gcd(self.down.grain, self.blocking.height)
        across = self.across.grain if self.trips[1] == 1 else gcd(self.across.grain, self.blocking.width)
        return down * across % FRACTAL_ROWS == 0

    def expressions(self) -> Iterator[Expr]:
        yield from (x.offset for x in (self.left, self.right, self.right.pages, self.result, self.bias) if x)
        yield from (self.condition, *(x.offset for x in self._tails))
        for part in (self.down, self.across, self.columns, self.channels):
            yield from (part.start, part.count)
