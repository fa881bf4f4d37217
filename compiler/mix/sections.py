"""Lowers a mix kernel.

Each cube core has a ring of two slots for what its vector cores prepare, and one for what it leaves
them. One flag says that a slot is full, and another that it may be filled again. On 950 the second
ring may lie in the vector cores' UB.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ascforge.compiler.lowering.cube.operands import Span
from ascforge.compiler.lowering.cube.stage import Tile as CubeTile
from ascforge.compiler.lowering.cube.stage import TileWriter, global_window
from ascforge.compiler.lowering.finish import finish_section
from ascforge.compiler.lowering.vector.builder import VectorBuilder
from ascforge.compiler.lowering.vector.stage import NestLowering
from ascforge.compiler.lowering.vector.transfers import borrow
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.compiler.mix.handover import operand_spans, result_spans
from ascforge.compiler.mix.landing import Landing
from ascforge.compiler.mix.stage import Stage
from ascforge.compiler.tiling.blocking import Blocking
from ascforge.compiler.tiling.product import Image, Product
from ascforge.compiler.tiling.tile import Tile
from ascforge.ir.expr import CORE, Expr, Var, ceil_div, chunks, less
from ascforge.ir.graph import Node
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.sync import CrossCoreSetFlag, CrossCoreWaitFlag
from ascforge.ir.kernel import Let, Section
from ascforge.ir.program import GlobalTensor
from ascforge.ir.target import Memory, Pipe, Target, Unit

SLOTS = 2


@dataclass(frozen=True)
class Half:
    """The vector work on one side of the cube."""

    node: Node
    """The tensor that is handed over, which exists only as blocks in the ring."""
    stage: Stage
    tile: Tile
    block_us: float
    """A quick estimate for the two cores' work on one block."""
    landing: Landing | None = None
    """Where the blocks go instead, if not through global memory."""

    @property
    def slots(self) -> int:
        return self.landing.slots if self.landing else SLOTS


@dataclass(frozen=True)
class Design:
    product: Product
    blocking: Blocking
    cores: int
    prologue: Half | None
    epilogue: Half | None

    @property
    def halves(self) -> list[Half]:
        return [half for half in (self.prologue, self.epilogue) if half]

    @property
    def landing(self) -> Landing | None:
        return self.epilogue.landing if self.epilogue else None

    @property
    def steps(self) -> int:
        return ceil_div(self.blocking.tiles(self.product), self.cores)

    def ring_shape(self, half: Half) -> tuple[int, int, int]:
        return self.cores, min(SLOTS, self.steps), half.stage.blocks.slot_elements(half.node.dtype.size)


class _Side:
    """What the cube section and the vector section both need. `tensors` maps a half's node to its ring."""

    def __init__(
        self, design: Design, unit: Unit, tensors: Mapping[Node, GlobalTensor], target: Target
    ) -> None:
        self.design, self.tensors = design, tensors
        self.writer = writer = SectionWriter(unit, design.cores * (1 if unit is Unit.CUBE else 2))
        self.block = CORE if unit is Unit.CUBE else writer.let("cube_core", CORE // 2)
        total = design.blocking.tiles(design.product)
        even = total % design.cores == 0
        self.trips = design.steps if even else writer.let("tiles", chunks(total - self.block, design.cores))
        product = _reading_the_ring(design)
        self.tiles = TileWriter(
            writer, product, design.blocking, tensors, target, in_pieces=bool(design.landing)
        )

    def locate(self, step: Expr) -> CubeTile:
        number = Var(self.writer.names.fresh("tile"))
        self.writer.emit(Let(number, self.block + step * self.design.cores))
        return self.tiles.locate(number)

    def slot(self, half: Half, step: Expr) -> Window:
        _, slots, elements = self.design.ring_shape(half)
        return global_window(self.tensors[half.node])[(self.block * slots + step % slots) * elements]

    def _flag(self, half: Half, state: str) -> int:
        return 2 * (half is self.design.epilogue) + (state == "free")

    @contextmanager
    def filling(self, half: Half, step: Expr, pipe: Pipe) -> Iterator[None]:
        with self.writer.when(less(half.slots - 1, step) if self.design.steps > half.slots else 0):
            self.writer.emit(CrossCoreWaitFlag(self._flag(half, "free")))
        yield
        self.writer.emit(CrossCoreSetFlag(pipe, self._flag(half, "full")))

    @contextmanager
    def draining(self, half: Half | None, step: Expr) -> Iterator[None]:
        if half:
            self.writer.emit(CrossCoreWaitFlag(self._flag(half, "full")))
        yield
        if half and self.design.steps > half.slots:
            with self.writer.when(less(step + half.slots, self.trips)):
                reader = Pipe.V if half.landing else Pipe.MTE2
                self.writer.emit(CrossCoreSetFlag(reader, self._flag(half, "free")))


def _reading_the_ring(design: Design) -> Product:
    product = design.product
    if design.prologue is None:
        return product
    a, strides = product.a, design.prologue.stage.blocks.strides
    if isinstance(a, Image) and len(strides) == 4:
        a = replace(a, row_pitch=strides[1])
    return replace(product, a=a, batch=tuple(replace(axis, a_stride=0) for axis in product.batch))


def lower_design(
    design: Design,
    tensors: Mapping[Node, GlobalTensor],
    names: Mapping[Node, str],
    target: Target,
    depth: int,
) -> tuple[Section, ...]:
    vector = finish_section(_vector_side(design, tensors, names, target), target, depth=depth)
    cube = _cube_side(design, tensors, target)
    return design.landing.declare(cube, vector, target) if design.landing else (cube, vector)


def _cube_side(design: Design, tensors: Mapping[Node, GlobalTensor], target: Target) -> Section:
    side = _Side(design, Unit.CUBE, tensors, target)
    writer, tiles, node = side.writer, side.tiles, design.product.node
    tiles.preload()
    with writer.loop("step", side.trips) as step:
        tile = side.locate(step)
        if design.prologue:
            spans = operand_spans(writer, design.product, design.blocking, tile)
            origin = design.prologue.stage.blocks.origin([Span(0, 1), *spans[1:]])
            tiles.left = replace(tiles.left, gm=side.slot(design.prologue, step)[0 - origin])
        with side.draining(design.prologue, step):
            tiles.compute(tile, step)
        if design.epilogue:
            with side.filling(design.epilogue, step, Pipe.FIX):
                if design.landing:
                    design.landing.pick_slot(writer, step)
                    design.landing.fill(writer, tiles.sums, tile)
                else:
                    tiles.store(tile, side.slot(design.epilogue, step), design.blocking.columns)
        else:
            pitch = node.shape[-1]
            tiles.store(
                tile, global_window(tensors[node])[tile.rows.start * pitch + tile.columns.start], pitch
            )
    return tiles.finish()


def _vector_side(
    design: Design, tensors: Mapping[Node, GlobalTensor], names: Mapping[Node, str], target: Target
) -> Section:
    """With work on both sides, a core prepares the next tile before it finishes this one."""
    side = _Side(design, Unit.VECTOR, tensors, target)
    writer, product, blocking = side.writer, design.product, design.blocking
    lane = writer.let("half_core", CORE % 2)
    memory = {node: Window(t.name, Memory.GM, node.dtype.stored) for node, t in tensors.items()}
    lowerings = {
        half.node: NestLowering(VectorBuilder(writer, half.tile, target.arch), memory, names)
        for half in design.halves
    }

    def run(half: Half, step: Expr, find: Callable[[CubeTile], list[Span]]) -> None:
        spans = find(side.locate(step))
        lowering, landing = lowerings[half.node], half.landing
        if landing:
            landing.pick_slot(writer, step)
            memory[half.node] = landing.piece(0)
        else:
            ring = side.slot(half, step)
            offset = writer.let("ring", ring.offset - half.stage.blocks.origin(spans))
            memory[half.node] = replace(ring, offset=offset)
        ranges = {axis: (span.start, span.count) for axis, span in half.stage.ranges(spans).items()}
        with lowering.block(ranges, lane) as turn:
            if landing:
                borrow(
                    lowering.builder,
                    landing.load,
                    landing.piece(turn),
                    landing.piece_elements,
                    landing.strides,
                )
            lowering.stores()

    lag = int(len(design.halves) == 2 and design.steps > 1)
    with writer.into([]) as work, writer.loop("step", side.trips + lag) as step:
        if design.prologue:
            with (
                writer.when(less(step, side.trips) if lag else 1),
                side.filling(design.prologue, step, Pipe.MTE3),
            ):
                run(design.prologue, step, lambda tile: operand_spans(writer, product, blocking, tile))
        if design.epilogue:
            with writer.when(less(0, step) if lag else 1), side.draining(design.epilogue, step - lag):
                run(design.epilogue, step - lag, lambda tile: result_spans(product, blocking, tile))
    roots = [lowering.builder.root for lowering in lowerings.values()]
    writer.emit(*(s for root in roots for s in root.head), *(s for root in roots for s in root.body), *work)
    return writer.finish()
