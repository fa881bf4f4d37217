"""Gives each block of a tile program a place, and the cross-core flags that guard it.

| From   | To     | Channel                                                                       |
|--------|--------|-------------------------------------------------------------------------------|
| vector | cube   | a *ring* of slots in global memory, of which each cube core has its own       |
| cube   | vector | the same, or on 950 the vector cores' UB                                      |
| vector | vector | UB. Both stages cut the block alike, so each core finds its own pieces there  |
| cube   | cube   | one slot in global memory, under the core's own flags                         |

Between two kinds of core, one flag says that a slot is full, and another that it may be filled again.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ascforge.compiler.lowering.landing import Landing, find_landing
from ascforge.compiler.lowering.pipelining import Pipeline, pipeline_stages
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.affine import Affine
from ascforge.ir.dtypes import TensorType
from ascforge.ir.expr import Expr, ceil_div, less, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.sync import CROSS_CORE_IDS, CrossCoreSetFlag, CrossCoreWaitFlag
from ascforge.ir.program import GM_ALIGNMENT
from ascforge.ir.sizes import upper
from ascforge.ir.target import REPEAT_BYTES, Pipe, Unit
from ascforge.ir.tile.map import Map
from ascforge.ir.tile.program import Stage, TileProgram, stays_in_ub

_RING_SLOTS = 2


@dataclass(frozen=True)
class Pieces:
    """How a block lies in the UB of each vector core: its pieces one after another, each padded as a tile."""

    elements: int
    count: int
    landing: Landing | None = None
    in_rows: bool = False
    """Whether each "piece" is one row, so that a stage can take any number of them at a time."""

    def step(self, stage: Map) -> int:
        """The elements from one of this stage's pieces to the next."""
        return self.elements * (stage.tile.height if self.in_rows else 1)


@dataclass(frozen=True)
class Channel:
    block: Node
    users: list[Stage]
    period: int
    """The trips for which one value of the block lasts."""
    slots: int
    slot_elements: int
    in_ub: Pieces | None
    flags: tuple[int, int] | None
    """The ids for full and for free, if it passes between two kinds of core."""

    def slot_offset(self, trip: Expr) -> Expr:
        return trip // self.period % self.slots * self.slot_elements

    @contextmanager
    def writing(self, writer: SectionWriter, pipeline: Pipeline, trip: Expr) -> Iterator[None]:
        if self.flags and self._comes_round(pipeline):
            with writer.when(less(self.slots * self.period - 1, trip)):
                writer.emit(CrossCoreWaitFlag(self.flags[1]))
        yield
        if self.flags:
            writer.emit(CrossCoreSetFlag(Pipe.FIX if writer.unit is Unit.CUBE else Pipe.MTE3, self.flags[0]))

    @contextmanager
    def reading(
        self, writer: SectionWriter, pipeline: Pipeline, stage: Stage, trip: Expr, trips: Expr
    ) -> Iterator[None]:
        """A stage in the loop holds a block from outside it from its first trip to its last."""
        holds = self.period != 1 and pipeline.program.in_loop(stage)
        if self.flags and stage is self.users[1]:
            with writer.when(pipeline.is_first_trip() if holds else 1):
                writer.emit(CrossCoreWaitFlag(self.flags[0]))
        yield
        if self.flags and stage is self.users[-1] and self._comes_round(pipeline):
            wanted = less(trip + self.slots * self.period, trips)
            with writer.when(wanted * (pipeline.is_last_trip() if holds else 1)):
                writer.emit(CrossCoreSetFlag(Pipe.V if self.in_ub else Pipe.MTE2, self.flags[1]))

    def _comes_round(self, pipeline: Pipeline) -> bool:
        return upper(pipeline.program.grid.steps * pipeline.period // self.period) > self.slots


def assign_channels(pipeline: Pipeline, landing_slots: int = 0) -> dict[Node, Channel]:
    """With `landing_slots`, each result that can land in UB does so, in that many slots."""
    program = pipeline.program
    channels: dict[Node, Channel] = {}
    flag = 0
    for block, shape in program.blocks.items():
        users = program.users(block)
        carried = program.loop is not None and block in program.loop.carried
        period = pipeline.period if carried or not program.in_loop(users[0]) else 1
        behind = pipeline.lags[users[-1]] - pipeline.lags[users[0]]
        slots, pieces, flags = upper(ceil_div(behind, period)) + 1, None, None
        if len({stage.unit for stage in users[1:]}) > 1:
            raise PlanError("both the cube and the vector cores read one block")
        if users[0].unit is not users[-1].unit:
            slots, flags, flag = max(slots, _RING_SLOTS), (flag, flag + 1), flag + 2
            if landing := find_landing(program, block) if landing_slots else None:
                slots = landing_slots
                pieces = Pieces(landing.piece_elements, ceil_div(upper(landing.reader.pieces), 2), landing)
        elif users[0].unit is Unit.VECTOR:
            pieces = _cut_alike(program, block)
        elif behind:
            raise PlanError("a product reads what another made before vector work that lies between them")
        # Ring slots lie on separate cache lines, which cores would otherwise take turns at.
        ring_slot = round_up(upper(math.prod(shape)), GM_ALIGNMENT // block.dtype.size)
        elements = pieces.count * pieces.elements if pieces else ring_slot
        if pieces and pieces.in_rows:  # `Compare` reads whole repeats, wherever it starts
            elements += REPEAT_BYTES // block.dtype.size
        slots = min(slots, upper(program.grid.steps * pipeline.period // period))
        channels[block] = Channel(block, users, period, slots, elements, pieces, flags)
    if flag > CROSS_CORE_IDS:
        raise PlanError(f"it needs {flag} cross-core flags, over the {CROSS_CORE_IDS} that are free")
    return channels


def ring_types(program: TileProgram, landing_slots: int = 0) -> dict[Node, TensorType]:
    """The global tensors that stand in for blocks."""
    return {
        block: TensorType(block.dtype, (program.grid.cores, channel.slots, channel.slot_elements))
        for block, channel in assign_channels(pipeline_stages(program), landing_slots).items()
        if not channel.in_ub
    }


def _cut_alike(program: TileProgram, block: Node) -> Pieces:
    if not stays_in_ub(block.dtype):
        raise PlanError(f"a block of {block.dtype} cannot stay in UB")
    cuts = set()
    for stage in program.users(block):
        assert isinstance(stage, Map)
        if any(load.guards or load.operands for load in stage.nest.loads if load.node is block):
            raise PlanError("a block in UB cannot be padded or indexed")
        cuts |= {_cut(stage, x.address) for x in stage.nest.accesses if x.node is block}
    if cuts and all(isinstance(stage, Map) and stage.in_runs for stage in program.users(block)):
        rows, *row = program.blocks[block]
        return Pieces(math.prod(row), rows // program.team(Unit.VECTOR), in_rows=True)
    if len(cuts) > 1 or any(isinstance(stage, Map) and block in stage.origins for stage in program.stages):
        raise PlanError("two stages cut a block in UB into different pieces")
    elements, pieces, *_ = cuts.pop()
    count = ceil_div(upper(pieces), program.team(Unit.VECTOR))
    return Pieces(round_up(elements, REPEAT_BYTES // block.dtype.size), count)


def _cut(stage: Map, address: Affine) -> tuple[int, int, object]:
    """The elements of a piece, how many pieces there are, and which part of the block each holds."""
    tile, looped = stage.tile, sorted(stage.looped(stage.nest.parallel))
    if stage.looped(address.axes) != set(looped):
        raise PlanError("a block in UB is not cut along the axes that the cores share")
    spans = tuple((tile.size(axis), address.stride(axis)) for axis in tile.spanned(address.axes))
    steps = tuple((stage.trips[axis], tile.size(axis) * address.stride(axis)) for axis in looped)
    return tile.elements(address.axes), stage.pieces, (address.constant, spans, steps)
