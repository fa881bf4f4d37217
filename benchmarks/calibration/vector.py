"""The published Add and GELU kernels, for any size, cores, tile and buffering."""

from collections.abc import Sequence
from dataclasses import replace

from ascforge.compiler.lowering.finish import finish_section
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import CORE, Expr, Var, chunks, less, minimum, round_up
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.isa.cache import SetL2CacheHint
from ascforge.ir.isa.copies import DataCopy, DataCopyPad
from ascforge.ir.isa.operands import Repeats
from ascforge.ir.isa.sync import PipeBarrier
from ascforge.ir.isa.vector import Elementwise
from ascforge.ir.kernel import Buffer, Loop, Section
from ascforge.ir.target import REPEAT_BYTES, Memory, Pipe, Target, Unit

from .rebuilt import Rebuilt, Tensors, with_whole_memories

_BANK_PERIOD = 512


def add(
    target: Target,
    shape: Sequence[int],
    cores: int,
    tile: int,
    buffering: int = 1,
    bypass: bool = False,
    phases: Sequence[int] = (0, 0, 0),
) -> Rebuilt:
    """z = x + y in f16. Each core takes a run of rows. `phases` are the three UB addresses modulo 512."""
    (rows, width), tensors, writer = shape, Tensors(), SectionWriter(Unit.VECTOR, cores)
    x, y = (tensors.input(name, DType.F16, *shape) for name in "xy")
    z = tensors.output("z", DType.F16, *shape)
    x_ub, y_ub, z_ub = (writer.buffer(name, Memory.UB, DType.F16, tile) for name in "xyz")
    if bypass:
        writer.emit(SetL2CacheHint(x), SetL2CacheHint(y))
    first, own = even_share(CORE, rows, cores)
    with writer.loop("step", chunks(own * width, tile)) as step:
        start = writer.let("start", first * width + step * tile)
        count = writer.let("count", minimum(own * width - step * tile, tile))
        writer.emit(
            DataCopy(x_ub, x[start], count),
            DataCopy(y_ub, y[start], count),
            Elementwise(z_ub, (x_ub, y_ub), "Add", count),
            DataCopy(z[start], z_ub, count),
        )
    target = with_whole_memories(target)
    return tensors.launch(
        "add", target, [place(finish_section(writer.finish(), target, depth=buffering), phases)]
    )


def add_in_ub(
    target: Target,
    count: int,
    calls: int,
    addresses: Sequence[int],
    first_strides: Sequence[int] = (1, 8),
) -> Rebuilt:
    """One f32 Add over and over. `addresses` are those of the two sources and the result."""
    buffers = {
        name: Buffer(name, Memory.UB, DType.F32, count * DType.F32.size, address)
        for name, address in zip("xyz", addresses, strict=True)
    }
    x, y, z = (buffer.window for buffer in buffers.values())
    lanes = REPEAT_BYTES // DType.F32.size
    repeats = Repeats(lanes, count // lanes, (1, first_strides[0], 1), (8, first_strides[1], 8))
    # The vendor's compiler puts this barrier between calls that write the same bytes.
    body = (Elementwise(z, (x, y), "Add", repeats), PipeBarrier(Pipe.V))
    section = Section(Unit.VECTOR, 1, buffers, (Loop(Var("call"), calls, body),))
    return Tensors().launch("add_in_ub", target, [section])


def gelu(
    target: Target, shape: Sequence[int], share: Sequence[int], tile_rows: int, buffering: int
) -> Rebuilt:
    """In f32. Each core takes a block of `share` rows and columns."""
    (rows, width), (own_rows, own_columns), tensors = shape, share, Tensors()
    x, y = tensors.input("x", DType.F32, *shape), tensors.output("y", DType.F32, *shape)
    down = rows // own_rows
    writer = SectionWriter(Unit.VECTOR, down * (width // own_columns))
    with writer.loop("step", own_rows // tile_rows) as step:
        start = (CORE % down * own_rows + step * tile_rows) * width + CORE // down * own_columns
        write_gelu(writer, y[start], x[start], (tile_rows, own_columns), width)
    return tensors.launch("gelu", target, [place(finish_section(writer.finish(), target, depth=buffering))])


def write_gelu(writer: SectionWriter, dst: Window, src: Window, tile: tuple[int, int], pitch: int) -> None:
    """x / (1 + exp(-1.595769 (x + 0.044715 x^3))) of one tile, as eight calls."""
    (rows, columns), size = tile, DType.F32.size
    x, y = (writer.buffer(name, Memory.UB, DType.F32, rows * columns) for name in "xy")
    calls: list[tuple[str, tuple[Window | Scalar, ...]]] = [
        ("Mul", (x, x)),
        ("Mul", (y, x)),
        ("Muls", (y, Scalar(0.044715, DType.F32))),
        ("Add", (x, y)),
        ("Muls", (y, Scalar(-1.595769, DType.F32))),
        ("Exp", (y,)),
        ("Adds", (y, Scalar(1.0, DType.F32))),
        ("Div", (x, y)),
    ]
    writer.emit(
        DataCopyPad(x, src, rows, columns * size, src_gap=(pitch - columns) * size),
        *(Elementwise(y, sources, name, rows * columns) for name, sources in calls),
        DataCopyPad(dst, y, rows, columns * size, dst_gap=(pitch - columns) * size),
    )


def even_share(index: Expr, total: int, parts: int) -> tuple[Expr, Expr]:
    """Where a part starts and how long it is. The first parts take what is left over."""
    base, spare = divmod(total, parts)
    if not spare:
        return index * base, base
    return index * base + minimum(index, spare), less(index, spare) + base


def place(section: Section, phases: Sequence[int] = ()) -> Section:
    """Lays the buffers out in order, on the banks that the published kernel has them on."""
    buffers, end = {}, 0
    for buffer, phase in zip(section.buffers.values(), phases or [0] * len(section.buffers), strict=True):
        address = round_up(end - phase, _BANK_PERIOD) + phase
        buffers[buffer.name], end = replace(buffer, address=address), address + buffer.nbytes
    return replace(section, buffers=buffers)
