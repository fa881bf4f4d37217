"""950: the cube's result lands in the vector cores' UB, already cut into the pieces that they work on."""

from dataclasses import dataclass, replace

from ascforge.compiler.lowering.allocate import CapacityError
from ascforge.compiler.lowering.cube.stage import Tile as CubeTile
from ascforge.compiler.lowering.cube.stage import unravel
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.compiler.tiling.tile import Tile
from ascforge.ir.expr import Expr, Var, ceil_div, less, minimum, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.cube import FRACTAL_ROWS, FixpipeToUb
from ascforge.ir.kernel import Buffer, Let, Section
from ascforge.ir.target import REPEAT_BYTES, Memory, Target
from ascforge.ir.tile.nest import Load

_NAME = "result_landed"
"""The section writer ends every name of a buffer with its memory, so this one is free."""
_SLOT = Var("landed_slot")


@dataclass(frozen=True)
class Landing:
    """Each piece is a rectangle of the cube's tile. The two vector cores take them in turn."""

    load: Load
    tile: Tile
    columns: int
    """Of the cube's tile. The load's address counts in rows of this length."""
    down: int | None
    across: int | None
    """The axes of the vector tile that run along the cube's rows and its columns."""
    slots: int = 1

    @property
    def pitch(self) -> int:
        return round_up(self.tile.size(self.across), FRACTAL_ROWS)

    @property
    def strides(self) -> dict[int | None, int]:
        return {axis: step for axis, step in ((self.down, self.pitch), (self.across, 1)) if axis is not None}

    @property
    def pieces(self) -> int:
        return self.tile.count(self.tile.nest.parallel)

    @property
    def piece_elements(self) -> int:
        """In whole repeats, like any buffer that vector calls read."""
        return round_up(self.tile.size(self.down) * self.pitch, REPEAT_BYTES // self.load.dtype.size)

    @property
    def slot_bytes(self) -> int:
        return ceil_div(self.pieces, 2) * self.piece_elements * self.load.dtype.size

    def piece(self, turn: Expr) -> Window:
        return Window(_NAME, Memory.UB, self.load.dtype, turn * self.piece_elements)

    def pick_slot(self, writer: SectionWriter, step: Expr) -> None:
        if self.slots > 1:
            writer.emit(Let(_SLOT, step % self.slots))

    def fill(self, writer: SectionWriter, sums: Window, source: CubeTile) -> None:
        """The cube's side: a `Fixpipe` for each piece, as far as it lies inside the tile."""
        tile, address = self.tile, self.load.address
        axes = sorted(tile.looped(tile.nest.parallel))
        with writer.loop("piece", self.pieces) as piece:
            corner: list[Expr] = list(divmod(address.constant, self.columns))
            for axis, index in zip(axes, unravel(piece, tuple(tile.trips[a] for a in axes)), strict=True):
                rows, columns = divmod(address.stride(axis), self.columns)
                corner = [
                    at + index * (tile.size(axis) * by)
                    for at, by in zip(corner, (rows, columns), strict=True)
                ]
            row, column = writer.let("piece_row", corner[0]), writer.let("piece_column", corner[1])
            m = writer.let("piece_m", minimum(source.rows.count - row, tile.size(self.down)))
            n = writer.let("piece_n", minimum(source.columns.count - column, self.pitch))
            with writer.when((1 if row == 0 else less(0, m)) * (1 if column == 0 else less(0, n))):
                first = sums[column * source.padded_rows + row * FRACTAL_ROWS]
                writer.emit(
                    FixpipeToUb(
                        self.piece(piece // 2), first, n, m, source.padded_rows, self.pitch, piece % 2
                    )
                )

    def declare(self, cube: Section, vector: Section, target: Target) -> tuple[Section, ...]:
        """The cube writes at any time, so these bytes lie above all that the allocator shares out."""
        address = round_up(vector.used_bytes(Memory.UB), REPEAT_BYTES)
        slot = _SLOT if self.slots > 1 else None
        buffer = Buffer(_NAME, Memory.UB, self.load.dtype, self.slot_bytes, address, self.slots, slot)
        if address + buffer.nbytes > target.ub_bytes:
            raise CapacityError(Memory.UB, address + buffer.nbytes, target.ub_bytes)
        return tuple(
            replace(section, buffers={**section.buffers, _NAME: buffer}) for section in (cube, vector)
        )


def find_landing(tile: Tile, node: Node, columns: int) -> Landing | None:
    """None unless each piece reads one rectangle of `node`, which starts on a strip of 16 columns."""
    nest = tile.nest
    load = next((load for load in nest.loads if load.node is node), None)
    if load is None:  # all of it is sliced away
        return None
    address, spanned = load.address, [a for a in tile.spanned(load.axes) if tile.size(a) > 1]
    down = next((axis for axis in spanned if address.stride(axis) == columns), None)
    across = next((axis for axis in spanned if address.stride(axis) == 1), None)
    looped = tile.looped(load.axes)
    if not spanned or not {down, across}.issuperset(spanned) or not looped <= nest.parallel:
        return None
    moves = [(axis, stride) for axis, stride in address.terms if nest.extents[axis] > 1]
    sideways = [(axis, stride) for axis, stride in moves if stride % columns]
    last_column = address.constant % columns + sum((nest.extents[a] - 1) * stride for a, stride in sideways)
    starts = [address.constant, *(tile.size(axis) * stride for axis, stride in sideways if axis in looped)]
    if (
        last_column >= columns
        or any(stride < 0 for _, stride in moves)
        or any(s % FRACTAL_ROWS for s in starts)
    ):
        return None
    if across is not None and across == tile.columns and tile.pitch % FRACTAL_ROWS:
        tile = replace(tile, lanes=FRACTAL_ROWS)  # `Fixpipe` writes whole strips
    return Landing(load, tile, columns, down, across)
