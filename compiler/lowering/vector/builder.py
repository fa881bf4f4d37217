"""The state shared while the instructions of one map are selected: its loops, and the values that lie in UB.

Vector calls always run over a whole padded tile, so their counts are constants and a tail tile
computes on some junk. Only the copies know the true extents, and reductions mask the rest.
"""

import enum
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.ir.affine import Affine
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, round_up
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.kernel import Statement
from ascforge.ir.sizes import smaller
from ascforge.ir.target import REPEAT_BYTES, Arch, Memory
from ascforge.ir.tile.map import Map
from ascforge.ir.tile.nest import Axes

T = TypeVar("T")


class Layout(enum.Flag):
    """Which of the tile's axes a value varies along. With only one, its elements are adjacent."""

    SCALAR = 0
    ROWS = 1
    COLUMNS = 2
    FULL = 3


@dataclass(frozen=True)
class Bounds:
    """The tile's positions along one axis, from `low` up to `high`."""

    low: Expr
    high: Expr


@dataclass(eq=False)
class LoopBody:
    """The body of one loop. Loads come first and stores last, so that each lot can share its flags."""

    parent: "LoopBody | None" = None
    starts: dict[int, Expr] = field(default_factory=dict)
    """Where the current tile starts, along each axis that this loop walks."""
    valid: dict[int, Expr] = field(default_factory=dict)
    """How much of the tile lies inside the tensor, along those axes."""
    head: list[Statement] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)
    tail: list[Statement] = field(default_factory=list)
    cache: dict[Hashable, Any] = field(default_factory=dict)

    def home(self, axes: Axes) -> "LoopBody":
        """The outermost scope in which a value that varies along `axes` stands still."""
        return self if self.parent is None or not axes.isdisjoint(self.starts) else self.parent.home(axes)

    def start(self, axis: int) -> Expr:
        return self.home(frozenset([axis])).starts.get(axis, 0)

    def evaluate(self, affine: Affine) -> Expr:
        """The value at the tile's first element."""
        total: Expr = 0
        for axis, stride in affine.terms:
            total = total + self.start(axis) * stride if stride > 0 else total - self.start(axis) * -stride
        return total + affine.constant


@dataclass(frozen=True)
class UbValue:
    """A value in UB. Truth values are packed bits, and 8-bit integers are held as i32."""

    window: Window
    dtype: DType
    layout: Layout
    scope: LoopBody

    @property
    def label(self) -> str:
        """What to name the things that are made from it after."""
        return self.window.name.removesuffix("_ub")

    def as_type(self, dtype: DType) -> "UbValue":
        """The same bits, under another type of the same size."""
        return replace(self, window=self.window.as_type(dtype), dtype=dtype)


Operand: TypeAlias = UbValue | Scalar


BYTES = (DType.I8, DType.U8)


def held_as(dtype: DType) -> DType:
    return DType.I32 if dtype in BYTES else dtype


def joint_layout(*operands: Operand) -> Layout:
    layout = Layout.SCALAR
    for operand in operands:
        layout |= operand.layout if isinstance(operand, UbValue) else Layout.SCALAR
    return layout


def argument(operand: Operand) -> Window | Scalar:
    return operand.window if isinstance(operand, UbValue) else operand


class VectorBuilder:
    def __init__(self, writer: SectionWriter, stage: Map, arch: Arch) -> None:
        self.writer = writer
        self.emit = writer.emit
        self.tile = stage.tile
        self.step = stage.step
        self.extents = stage.nest.extents
        self.arch = arch
        self.root = self.scope = LoopBody()
        self.label = "tile"
        """What new buffers are named after."""
        self.spent: list[UbValue] = []
        """Operands that nothing reads after the op that is being selected, if that is a single call."""
        self.spare_bytes = 0
        """After each buffer, if whole repeats will be read from places within it."""
        self.lent: set[str] = set()
        """Buffers that hold blocks or halos. A value in one is copied before it is changed or stored."""

    @contextmanager
    def at(self, scope: LoopBody, label: str | None = None) -> Iterator[None]:
        outer = self.scope, self.label
        self.scope, self.label = scope, label or self.label
        try:
            with self.writer.into(scope.body):
                yield
        finally:
            self.scope, self.label = outer

    def once(self, scope: LoopBody, key: Hashable, make: Callable[[], T], label: str | None = None) -> T:
        """Makes something in `scope`, ahead of the loops still open inside it, unless it is there."""
        if key not in scope.cache:
            with self.at(scope, label):
                scope.cache[key] = make()
        made: T = scope.cache[key]
        return made

    def layout(self, axes: Axes) -> Layout:
        return Layout((self.tile.rows in axes) + 2 * (self.tile.columns in axes))

    def lines(self, layout: Layout) -> int:
        return self.step(self.tile.rows) if layout is Layout.FULL else 1

    def pitch(self, layout: Layout) -> int:
        if Layout.COLUMNS in layout:
            return round_up(self.step(self.tile.columns), self.tile.lanes)
        return round_up(self.tile.height if layout else 1, self.tile.lanes)

    def size(self, layout: Layout) -> int:
        return self.lines(layout) * self.pitch(layout)

    def count(self, layout: Layout) -> Expr:
        """`size` as a call's argument."""
        return self.named(self.size(layout))

    def named(self, count: int) -> Expr:
        """By name if it is the whole tile."""
        return self.constant("tile_size", count) if count == self.size(Layout.FULL) else count

    def constant(self, name: str, value: int) -> Expr:
        def declare() -> Expr:
            with self.writer.into([]) as lets:
                var = self.writer.constant(name, value)
            self.root.head[:0] = lets
            return var

        return self.once(self.root, (name, value), declare)

    def valid(self, axis: int) -> Expr:
        return self.scope.home(frozenset([axis])).valid.get(
            axis, smaller(self.tile.size(axis), self.extents[axis])
        )

    def buffer(self, dtype: DType, elements: int, role: str = "") -> Window:
        """Rounded up to whole repeats, which `Compare` always reads."""
        elements = round_up(elements, REPEAT_BYTES // dtype.size) + self.spare_bytes // dtype.size
        return self.writer.buffer(f"{self.label} {role}", Memory.UB, dtype, elements)

    def result(self, dtype: DType, layout: Layout, role: str = "") -> UbValue:
        """In the place of a spent operand, if one suits."""
        alike = (x for x in self.spent if (x.dtype, x.layout, x.scope) == (dtype, layout, self.scope))
        spent = next(alike, None)
        return self.overwrite(spent) if spent else self.new(dtype, layout, role)

    def overwrite(self, value: UbValue) -> UbValue:
        """Forgets the conversions and repeats that were made of a value, or that made it."""
        cache = value.scope.cache
        for key in [key for key in cache if isinstance(key, tuple) and value in (key[0], cache[key])]:
            del cache[key]
        return value

    def new(self, dtype: DType, layout: Layout, role: str = "") -> UbValue:
        if dtype is DType.BOOL:
            nbytes = round_up(self.size(layout), REPEAT_BYTES // 2) // 8
            window = self.writer.buffer(f"{self.label} {role}", Memory.UB, DType.U8, nbytes)
        else:
            window = self.buffer(dtype, self.size(layout), role)
        return UbValue(window, dtype, layout, self.scope)
