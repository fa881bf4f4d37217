"""Tile programs: a grid, the stages that run at each of its points, and the blocks between them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.expr import Expr, Var, ceil_div, chunks, variables
from ascforge.ir.graph import Node
from ascforge.ir.kernel import Let
from ascforge.ir.sizes import is_fixed, smaller, upper
from ascforge.ir.target import Unit
from ascforge.ir.tile.dot import Dot
from ascforge.ir.tile.indexed import IndexedStage
from ascforge.ir.tile.map import Map

POINT = Var("tile")
"""The number of the grid's point."""

Stage: TypeAlias = Map | Dot | IndexedStage


def stays_in_ub(dtype: DType) -> bool:
    """Whether one map can hand another a block of this type."""
    return dtype.is_float or dtype is DType.I32


@dataclass(frozen=True)
class Grid:
    """The points are dealt to the cores in turn. With a product in the program, those are cube cores."""

    points: int
    cores: int

    @staticmethod
    def dealt(points: int, most_cores: int) -> "Grid":
        """A core takes time to start, so none is started that would not shorten the busiest one's share."""
        if not is_fixed(points):
            return Grid(points, min(upper(points), most_cores))
        return Grid(points, ceil_div(points, ceil_div(points, most_cores)))

    @property
    def steps(self) -> int:
        """The points of the busiest core."""
        return ceil_div(self.points, self.cores)

    @property
    def started(self) -> int:
        """The cores that get a point."""
        return smaller(self.cores, self.points)

    def share(self, core: Expr) -> Expr:
        """How many points a core gets."""
        return self.steps if self.points % self.cores == 0 else chunks(self.points - core, self.cores)

    def point(self, core: Expr, step: Expr) -> Expr:
        return core + step * self.cores


@dataclass(frozen=True)
class Read:
    """Names an integer that is loaded from global memory."""

    var: Var
    source: Node
    offset: Expr
    assumed: int
    """The value that times are modelled for."""


@dataclass(frozen=True, eq=False)
class For:
    """Runs its stages for `index` from 0 up to `count`, one trip after another."""

    index: Var
    count: Expr
    most: int
    """What `count` never exceeds."""
    body: tuple[Let | Read | Stage, ...]
    carried: Mapping[Node, float | None] = field(default_factory=dict)
    """The blocks that outlive a trip. Each starts full of this number, or as an earlier stage left it."""
    restarts: "Expr | None" = None
    """If set, the trips on which they start full of their number, in place of the first."""


Statement: TypeAlias = Let | Read | Stage | For


@dataclass(frozen=True, eq=False)
class TileProgram:
    grid: Grid
    body: tuple[Statement, ...]
    blocks: Mapping[Node, Shape] = field(default_factory=dict)
    """The values that exist only block by block, with the shape of one. All others are in global memory."""

    @cached_property
    def loop(self) -> For | None:
        return next((statement for statement in self.body if isinstance(statement, For)), None)

    @cached_property
    def flat(self) -> tuple[Let | Read | Stage, ...]:
        """The statements in order, with those of the loop in its place."""
        return tuple(inner for s in self.body for inner in (s.body if isinstance(s, For) else (s,)))

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(statement for statement in self.flat if isinstance(statement, Stage))

    @cached_property
    def units(self) -> tuple[Unit, ...]:
        """The cube first."""
        return tuple(unit for unit in (Unit.CUBE, Unit.VECTOR) if any(s.unit is unit for s in self.stages))

    @property
    def kind(self) -> str:
        return self.units[0].value if len(self.units) == 1 else "mix"

    def team(self, unit: Unit) -> int:
        """How many cores of a kind work on one point. A cube core has two vector cores."""
        return 2 if unit is Unit.VECTOR and len(self.units) == 2 else 1

    def in_loop(self, stage: Stage) -> bool:
        return self.loop is not None and stage in self.loop.body

    def users(self, block: Node) -> list[Stage]:
        return [stage for stage in self.stages if block in stage.reads or block in stage.writes]

    @cached_property
    def reads(self) -> tuple[Node, ...]:
        """From global memory."""
        loaded = (x for stage in self.stages for x in stage.reads if x not in self.blocks)
        return tuple(dict.fromkeys((*loaded, *(s.source for s in self.flat if isinstance(s, Read)))))

    @cached_property
    def writes(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(x for stage in self.stages for x in stage.writes if x not in self.blocks))

    def stands_still(self, base: Node, *expressions: Expr) -> bool:
        """Whether an operand at these offsets and counts is the same at every point and on every trip."""
        return base not in self.blocks and not any(map(variables, expressions))

    def keeps_right(self, dot: Dot) -> bool:
        """Whether a product's right operand is loaded to L1 only once."""
        fits = dot.trips[2] == 1 and upper(dot.channels.size) <= dot.blocking.chunk
        where = (dot.columns.start, dot.columns.count, dot.channels.start, dot.channels.count)
        in_one_place = not (dot.right.pages or dot.right.tail)
        return fits and in_one_place and self.stands_still(dot.right.base, dot.right.offset, *where)
