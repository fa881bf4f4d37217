"""The published matmul and convolution kernels, for any size and blocking. Operands are f16."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ascforge.compiler.lowering.finish import finish_section
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import CORE, Expr, Var, ceil_div, chunks, equal, maximum, minimum
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.copies import DataCopy
from ascforge.ir.isa.cube import FRACTAL_ROWS, ORDERED_FRACTALS, UNIT_FLIP, UNIT_KEEP, Fixpipe, Mmad
from ascforge.ir.isa.cube_loads import Load2D, Load2DV2, Load3D, Nd2Nz, Slide
from ascforge.ir.isa.sync import CrossCoreSetFlag, CrossCoreWaitFlag, Flag, PipeBarrier
from ascforge.ir.kernel import Block, If, Let, Loop, Section
from ascforge.ir.target import Arch, Memory, Pipe, Target, Unit

from .copies import piece
from .rebuilt import Rebuilt, Tensors, with_whole_memories
from .vector import place, write_gelu

_C0 = 16
_TILE_READY = 8


@dataclass(frozen=True)
class _Grid:
    """Each core takes a block of the result. If the cores cannot cover it at once, they go down in rounds."""

    shape: Sequence[int]
    cores: int
    share: Sequence[int]
    tile: Sequence[int]
    rows_first: bool

    @contextmanager
    def tiles(self, writer: SectionWriter, core: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Yields a tile's first row, its first column and its width."""
        (m, n, _), (own_rows, own_columns), (tile_rows, tile_columns, _) = self.shape, self.share, self.tile
        stacked = self.cores // ceil_div(n, own_columns)
        width = writer.let("width", piece(core // stacked, own_columns, n))
        counts = [chunks(width, tile_columns), own_rows // tile_rows][:: 1 if self.rows_first else -1]
        with (
            writer.loop("round", m // (own_rows * stacked)) as turn,
            writer.loop("outer", counts[0]) as outer,
            writer.loop("inner", counts[1]) as inner,
        ):
            across, down = (outer, inner) if self.rows_first else (inner, outer)
            yield (
                writer.let("row", (turn * stacked + core % stacked) * own_rows + down * tile_rows),
                writer.let("column", core // stacked * own_columns + across * tile_columns),
                writer.let("columns", chunks(piece(across, tile_columns, width), _C0) * _C0),
            )


def matmul(
    target: Target,
    shape: Sequence[int],
    cores: int,
    share: Sequence[int],
    tile: Sequence[int],
    steps: Sequence[int],
    buffering: int = 2,
    result: str = "F16",
    rows_first: bool = True,
    unit_flag: bool = False,
    gelu: bool = False,
) -> Rebuilt:
    """[M, K] by [N, K]. `shape` and `tile` are [M, N, K], and `share` is a core's block of the result.

    One copy to L1 holds `steps` tiles along K, of A and of B, and L1 has `buffering` slots for each.
    With `gelu`, the vector cores finish each tile in place.
    """
    (m, n, k), (tile_rows, tile_columns, depth), tensors = shape, tile, Tensors()
    a, b = tensors.input("a", DType.F16, m, k), tensors.input("b", DType.F16, n, k)
    c = tensors.output("c", DType[result], m, n)
    grid, writer = _Grid(shape, cores, share, tile, rows_first), SectionWriter(Unit.CUBE, cores)
    a_l1, a_l0 = _route(writer, "a", Memory.L0A, tile_rows * depth * steps[0], tile_rows * depth)
    b_l1, b_l0 = _route(writer, "b", Memory.L0B, tile_columns * depth * steps[1], tile_columns * depth)
    sums = writer.buffer("sums", Memory.L0C, DType.F32, tile_rows * tile_columns)
    long, short = max(steps), min(steps)
    with grid.tiles(writer, CORE) as (row, column, columns):
        operands = [(a_l1, a[row * k], tile_rows, steps[0]), (b_l1, b[column * k], columns, steps[1])]

        def load(every: int, step: Expr) -> None:
            for l1, gm, lines, held in operands:
                if held == every:
                    _alternate(writer, step // held, buffering, l1)
                    writer.emit(Nd2Nz(l1, gm[step * depth], lines, held * depth, k, lines))

        with writer.loop("chunk", k // (long * depth)) as chunk:
            load(long, chunk * long)
            with writer.loop("part", long // short) as part:
                if short < long:
                    load(short, chunk * long + part * short)
                with writer.loop("k_step", short) as inner:
                    step = writer.let("step", chunk * long + part * short + inner)
                    _alternate(writer, step, 2, a_l0, b_l0)
                    for l0, (l1, _, lines, held) in zip((a_l0, b_l0), operands, strict=True):
                        writer.emit(_to_l0(target.arch, l0, l1[step % held * depth * lines], lines, depth))
                    mmad = Mmad(sums, a_l0, b_l0, tile_rows, columns, depth, equal(step, 0))
                    flag = UNIT_KEEP + equal(step, k // depth - 1) * (UNIT_FLIP - UNIT_KEEP)
                    _multiply(writer, replace(mmad, unit_flag=flag) if unit_flag else mmad, tile)
        store = Fixpipe(c[row * n + column], sums, columns, tile_rows, tile_rows, n)
        writer.emit(replace(store, unit_flag=UNIT_FLIP) if unit_flag else store)
        if gelu:
            writer.emit(CrossCoreSetFlag(Pipe.FIX, _TILE_READY))
    target = with_whole_memories(target)
    section = finish_section(writer.finish(), target, depth=1)
    if unit_flag:
        section = replace(section, body=_without_fixpipe_flags(section.body))
    return tensors.launch("matmul", target, [section, *([_gelu_section(grid, c, target)] if gelu else [])])


def _without_fixpipe_flags(block: Block) -> Block:
    return tuple(
        replace(part, body=_without_fixpipe_flags(part.body)) if isinstance(part, Loop | If) else part
        for part in block
        if not (isinstance(part, Flag) and Pipe.FIX in (part.event.source, part.event.destination))
    )


def _gelu_section(grid: _Grid, result: Window, target: Target) -> Section:
    writer, half, pitch = SectionWriter(Unit.VECTOR, 2 * grid.cores), grid.tile[0] // 2, grid.shape[1]
    with grid.tiles(writer, CORE // 2) as (row, column, _):
        writer.emit(CrossCoreWaitFlag(_TILE_READY))
        own = result[(row + CORE % 2 * half) * pitch + column]
        write_gelu(writer, own, own, (half, grid.tile[1]), pitch)
    return place(finish_section(writer.finish(), target, depth=1))


def conv(target: Target, image: Sequence[int], filters: int, cores: int, tile: Sequence[int]) -> Rebuilt:
    """A padded 3x3 convolution of [N, C1, H, W] blocks on A2. `tile` is pixels, filters and terms.

    A core takes one image and a share of the filters, and L1 holds one block of channels at a time.
    """
    (batch, blocks, height, width), (pixels, columns, depth), tensors = image, tile, Tensors()
    taps, groups, area = 9, cores // batch, height * width
    x, w = (
        tensors.input("x", DType.F16, *image, _C0),
        tensors.input("w", DType.F16, blocks * taps, filters, _C0),
    )
    y, writer = tensors.output("y", DType.F16, batch * area, filters), SectionWriter(Unit.CUBE, cores)
    x_l1, x_l0 = _route(writer, "x", Memory.L0A, (ceil_div(pixels, width) + 3) * width * _C0, pixels * depth)
    w_l1, w_l0 = _route(writer, "w", Memory.L0B, taps * _C0 * columns, depth * columns)
    sums = writer.buffer("sums", Memory.L0C, DType.F32, pixels * columns)
    with (
        writer.loop("down", area // pixels) as down,
        writer.loop("across", filters // groups // columns) as across,
    ):
        column = writer.let("column", CORE % groups * (filters // groups) + across * columns)
        first, last = down * pixels // width, (down * pixels + (pixels - 1)) // width
        top = writer.let("top", maximum(first - 1, 0))
        rows = writer.let("rows", minimum(last + 2, height) - top)
        slides = (
            Slide(rows, 3, before=equal(first, 0), after=equal(last, height - 1)),
            Slide(width, 3, 1, 1, 1, 1),
        )
        with writer.loop("block", blocks) as block:
            _alternate(writer, block, 2, x_l1, w_l1)
            source = x[((CORE // groups * blocks + block) * height + top) * width * _C0]
            writer.emit(DataCopy(x_l1, source, rows * width * _C0))
            with writer.loop("tap", taps) as tap:
                source = w[((block * taps + tap) * filters + column) * _C0]
                writer.emit(DataCopy(w_l1[tap * columns * _C0], source, columns * _C0))
            with writer.loop("k_step", taps * _C0 // depth) as inner:
                step = writer.let("step", block * (taps * _C0 // depth) + inner)
                _alternate(writer, step, 2, x_l0, w_l0)
                writer.emit(
                    Load3D(x_l0, x_l1, *slides, _C0, down * pixels % width, pixels, inner * depth, depth),
                    _to_l0(target.arch, w_l0, w_l1[inner * depth * columns], columns, depth),
                )
                _multiply(writer, Mmad(sums, x_l0, w_l0, pixels, columns, depth, equal(step, 0)), tile)
        result = y[(CORE // groups * area + down * pixels) * filters + column]
        writer.emit(Fixpipe(result, sums, columns, pixels, pixels, filters))
    return tensors.launch("conv", target, [finish_section(writer.finish(), target, depth=1)])


def _multiply(writer: SectionWriter, mmad: Mmad, tile: Sequence[int]) -> None:
    if (tile[0] // FRACTAL_ROWS) * (tile[1] // FRACTAL_ROWS) < ORDERED_FRACTALS:
        writer.emit(PipeBarrier(Pipe.M))
    writer.emit(mmad)


def _route(writer: SectionWriter, name: str, l0: Memory, in_l1: int, in_l0: int) -> tuple[Window, Window]:
    return writer.buffer(name, Memory.L1, DType.F16, in_l1), writer.buffer(name, l0, DType.F16, in_l0)


def _alternate(writer: SectionWriter, turn: Expr, slots: int, *windows: Window) -> None:
    if slots == 1 or isinstance(turn, int):
        return
    slot = Var(writer.names.fresh(windows[0].name, "_slot"))
    writer.emit(Let(slot, turn % slots))
    for window in windows:
        writer.buffers[window.name] = replace(writer.buffers[window.name], slots=slots, slot=slot)


def _to_l0(arch: Arch, l0: Window, l1: Window, lines: Expr, depth: int) -> Load2D | Load2DV2 | Load3D:
    fractals, strips = lines // FRACTAL_ROWS, depth // _C0
    if arch is Arch.A950:
        return Load2DV2(l0, l1, fractals, strips, fractals, fractals)
    if l0.memory is Memory.L0B:
        return Load2D(l0, l1, fractals * strips)
    return Load3D(l0, l1, Slide(1), Slide(lines), depth, 0, lines, 0, depth)
