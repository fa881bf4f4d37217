"""What the indexed planners share: operands as three axes, a grid of boxes, and the search for a box."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import ClassVar

from ascforge.compiler.tiling.inline import NotAffineError
from ascforge.compiler.tiling.plan import PlanError, Tiling, Work
from ascforge.compiler.tiling.strided import resolve
from ascforge.ir.dtypes import Shape
from ascforge.ir.expr import Expr, Var, ceil_div, round_up
from ascforge.ir.graph import Node
from ascforge.ir.kernel import Let
from ascforge.ir.ops import view_chain
from ascforge.ir.sizes import is_fixed, typical, upper
from ascforge.ir.target import BLOCK_BYTES, Target, Unit
from ascforge.ir.tile.indexed import AxisRanges, IndexedStage, RowSource
from ascforge.ir.tile.program import POINT, Grid, TileProgram
from ascforge.ir.tile.ranges import Range, unravel
from ascforge.ir.timing import core_load_rate, launch_us
from ascforge.ir.timing.constants import Chip, chip_of

_RANKED = 6
_NAMES = (("outer", "outers"), ("start", "count"), ("column", "columns"))


class IndexedWork(Work):
    """Its space has the three axes of a `AxisRanges`, and `Tiling.block` is the size of one.

    A fourth number there is the size of the pieces in which a box is worked through.
    """

    ops: ClassVar[Collection[str]]

    def __init__(self, node: Node, views: Collection[Node]) -> None:
        self.node, self.views = node, views

    @abstractmethod
    def stage(self, box: AxisRanges, block: Shape) -> IndexedStage: ...

    @abstractmethod
    def choices(self) -> Sequence[Iterable[int]]:
        """The sizes that a box may have along each axis."""

    @abstractmethod
    def ub_bytes(self, block: Shape) -> int:
        """No less than the allocator will need."""

    @abstractmethod
    def cost(self, block: Shape, chip: Chip) -> tuple[float, int]:
        """Roughly, for one box: its cycles of work, and the bytes that it copies."""

    def source(self, operand: Node, shape: Shape, *, dense_rows: bool = False) -> RowSource:
        """Reads through the views if they leave whole rows in order, and otherwise has them stored.

        With `dense_rows` only the first axis may have gaps.
        """
        base, *views = view_chain(operand)
        found = (
            resolve(operand)
            if is_fixed(operand.shape) and is_fixed(base.shape) and set(views) <= {*self.views}
            else None
        )
        if found and (found := found.reshape(shape)):
            strides, reach = [], 1
            for extent, stride in zip(shape[::-1], found.strides[::-1], strict=True):
                strides.append(stride if extent > 1 else reach)
                if strides[-1] < reach or (reach == 1 != strides[-1]):
                    break
                reach = strides[-1] * (extent - 1) + reach
            else:
                if not dense_rows or strides[1] == shape[2]:
                    return RowSource(base, found.offset, strides[2], strides[1])
        while operand in self.views and operand.op == "reshape":
            operand = operand.inputs[0]
        if operand in self.views:
            raise NotAffineError("an indexed op reads its operands as whole rows", operand)
        return RowSource(operand, 0, shape[1] * shape[2], shape[2])

    def tile(self, tiling: Tiling) -> Shape:
        return tiling.block[:3]

    def program(self, tiling: Tiling) -> TileProgram:
        lets: list[Let] = []

        def let(name: str, value: Expr) -> Expr:
            if isinstance(value, int | Var):
                return value
            lets.append(Let(Var(name), value))
            return lets[-1].var

        trips = tuple(map(ceil_div, self.space, tiling.block))
        pieces = zip(self.space, _NAMES, unravel(POINT, trips), self.tile(tiling), strict=True)
        box = AxisRanges(
            *(_whole(extent).piece(let, names, index, size) for extent, names, index, size in pieces)
        )
        return TileProgram(Grid.dealt(math.prod(trips), tiling.cores), (*lets, self.stage(box, tiling.block)))

    def rank(self, target: Target, ub_bytes: int, *, thorough: bool) -> Sequence[tuple[float, Tiling]]:
        chip, blocks = chip_of(target), list(itertools.product(*self.choices()))
        ranked: dict[Tiling, float] = {}
        for block in (block for block in blocks if self.ub_bytes(block) <= min(ub_bytes, target.ub_bytes)):
            points = math.prod(map(ceil_div, map(typical, self.space), block))
            cycles, nbytes = self.cost(block, chip)
            for most in halvings(min(points, target.vector_cores)):
                grid = Grid.dealt(points, most)
                copying = nbytes / core_load_rate(target, Unit.VECTOR, grid.cores)
                latency = (chip.load_latency + chip.store_latency) / target.clock_mhz
                each = max(cycles / target.clock_mhz, copying, latency / 2)
                ends = min(cycles / target.clock_mhz, copying) + latency
                time = launch_us(target, "vector", grid.cores) + grid.steps * each + ends
                ranked[Tiling(grid.cores, block=block)] = time
        if not ranked:
            raise PlanError(f"its smallest piece needs {min(map(self.ub_bytes, blocks)):,} bytes of UB")
        return [(ranked[tiling], tiling) for tiling in sorted(ranked, key=ranked.__getitem__)[:_RANKED]]


def _whole(extent: int) -> Range:
    """Its size is always a number, for the buffers."""
    return Range.whole(extent) if is_fixed(extent) else Range(0, extent, upper(extent))


def halvings(most: int, grain: int = 1, least: int = 1) -> list[int]:
    """`most`, about half of it, and so on down to `least`. All but the first are multiples of `grain`."""
    sizes = [most]
    while least <= (half := round_up(ceil_div(sizes[-1], 2), grain)) < sizes[-1]:
        sizes.append(half)
    return sizes


def padded_bytes(count: int, size: int) -> int:
    """Of a row in UB."""
    return round_up(count * size, BLOCK_BYTES)
