"""The published copy kernels, in f16."""

from collections.abc import Sequence

from ascforge.compiler.lowering.finish import finish_section
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import CORE, Expr, ceil_div, minimum, round_up
from ascforge.ir.isa.arrange import Copy
from ascforge.ir.isa.cache import SetL2CacheHint
from ascforge.ir.isa.copies import DataCopyPad
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.isa.cube_loads import Nd2Nz
from ascforge.ir.isa.operands import Repeats
from ascforge.ir.target import BLOCK_BYTES, REPEAT_BYTES, Memory, Target, Unit

from .rebuilt import Rebuilt, Tensors
from .vector import even_share, place

_SIZE = DType.F16.size


def copy(
    target: Target,
    shape: Sequence[int],
    cores: int,
    tile: Sequence[int],
    into: str,
    passes: int = 1,
    slices: int = 1,
    order: str = "own",
    bypass: bool = False,
) -> Rebuilt:
    """Loads a matrix into "UB" or "L1", each of its column `slices` `passes` times in a row.

    The rows form one band for each core. On each pass a core reads its "own" band, or the next band in
    an order that is the "same" for all cores or "rotated" by the core's number.
    """
    (rows, width), (tile_rows, tile_columns), tensors, memory = shape, tile, Tensors(), Memory(into)
    x = tensors.input("x", DType.F16, *shape)
    writer = SectionWriter(Unit.VECTOR if memory is Memory.UB else Unit.CUBE, cores)
    strip_rows = round_up(tile_rows, FRACTAL_ROWS)
    local = writer.buffer("x", memory, DType.F16, (tile_rows if into == "UB" else strip_rows) * tile_columns)
    band_rows, slice_columns = rows // cores, width // slices
    if bypass:
        writer.emit(SetL2CacheHint(x))
    with (
        writer.loop("slice", slices) as part,
        writer.loop("turn", passes) as turn,
        writer.loop("down", band_rows // tile_rows) as down,
        writer.loop("across", ceil_div(slice_columns, tile_columns)) as across,
    ):
        band = {"own": CORE, "same": turn, "rotated": (turn + CORE) % cores}[order]
        source = x[
            (band * band_rows + down * tile_rows) * width + part * slice_columns + across * tile_columns
        ]
        columns = piece(across, tile_columns, slice_columns)
        if memory is Memory.UB:
            writer.emit(DataCopyPad(local, source, tile_rows, columns * _SIZE, (width - columns) * _SIZE))
        else:
            writer.emit(Nd2Nz(local, source, tile_rows, columns, width, strip_rows))
    return tensors.launch("copy", target, [finish_section(writer.finish(), target, depth=1)])


def to_strips(
    target: Target, shape: Sequence[int], grid: Sequence[int], tile: Sequence[int], block_stride: int
) -> Rebuilt:
    """Row-major to Nz by way of UB, where the strips lie `block_stride` blocks apart."""
    (rows, width), (tile_rows, tile_columns), tensors = shape, tile, Tensors()
    lanes, block = REPEAT_BYTES // _SIZE, BLOCK_BYTES // _SIZE
    strips, own_across = tile_columns // block, width // tile_columns // grid[1]
    x, z = tensors.input("x", DType.F16, *shape), tensors.output("z", DType.F16, width // block, rows, block)
    writer = SectionWriter(Unit.VECTOR, grid[0] * grid[1])
    plain = writer.buffer("plain", Memory.UB, DType.F16, tile_rows * tile_columns)
    striped = writer.buffer("striped", Memory.UB, DType.F16, strips * block_stride * block)
    first, own_down = even_share(CORE // grid[1], ceil_div(rows, tile_rows), grid[0])
    with writer.loop("step", own_down * own_across) as step:
        down = writer.let("down", first + step // own_across)
        column = writer.let("column", (CORE % grid[1] * own_across + step % own_across) * tile_columns)
        count = writer.let("count", piece(down, tile_rows, rows))
        source, gap = x[down * tile_rows * width + column], (width - tile_columns) * _SIZE
        writer.emit(DataCopyPad(plain, source, count, tile_columns * _SIZE, gap))
        for lane in range(0, tile_columns, lanes):
            repeats = Repeats(lanes, count, (block_stride, 1), (1, strips))
            writer.emit(Copy(striped[lane * block_stride], (plain[lane],), repeats))
        result, gaps = z[column * rows + down * tile_rows * block], (block_stride - count, rows - count)
        writer.emit(DataCopyPad(result, striped, strips, count * BLOCK_BYTES, gaps[0], gaps[1] * BLOCK_BYTES))
    return tensors.launch("to_strips", target, [place(finish_section(writer.finish(), target, depth=2))])


def piece(index: Expr, size: int, extent: Expr) -> Expr:
    """The length of one piece of an axis. The last may be short."""
    return size if isinstance(extent, int) and extent % size == 0 else minimum(extent - index * size, size)
