"""Reduces a value that lies in UB, by folding halves together."""

from ascforge.compiler.lowering.vector.arrange import copy_window, shuffle
from ascforge.compiler.lowering.vector.builder import Layout, UbValue, VectorBuilder
from ascforge.compiler.lowering.vector.sweep import Stride2D, sweep
from ascforge.ir import ops
from ascforge.ir.expr import Expr, ceil_div
from ascforge.ir.isa.arrange import Copy, WholeReduce
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.calls import CALLS
from ascforge.ir.isa.scalar import ScalarLoop
from ascforge.ir.isa.vector import Elementwise, MulAddDst
from ascforge.ir.target import BLOCK_BYTES, REPEAT_BYTES
from ascforge.ir.tile.nest import Term

_HALF_REPEAT = 64
"""In 16-bit elements."""


def fold_of(reduction: Term) -> str:
    """The op that it folds with."""
    return call_of(reduction.node.op)


def call_of(op: str) -> str:
    name = ops.lookup(op).call
    assert name is not None
    return name


def fold_windows(
    builder: VectorBuilder, fold: str, dst: Window, left: Window, right: Window, count: Expr
) -> None:
    if CALLS[call_of(fold)].types.allow(dst.dtype, builder.arch):
        builder.emit(Elementwise(dst, (left, right), call_of(fold), count))
    else:
        builder.emit(ScalarLoop(fold, dst, (left, right), count))


def fold_rows(builder: VectorBuilder, fold: str, value: UbValue) -> UbValue:
    """From a full tile to one row."""
    pitch, rows, source = builder.tile.pitch, builder.tile.height, value.window
    work = builder.buffer(value.dtype, ceil_div(rows, 2) * pitch)
    if rows % 2:
        copy_window(builder, work[rows // 2 * pitch], source[rows // 2 * pitch], pitch)
    while rows > 1:
        kept = ceil_div(rows, 2)
        fold_windows(builder, fold, work, source, source[kept * pitch], (rows - kept) * pitch)
        rows, source = kept, work
    return UbValue(work, value.dtype, Layout.COLUMNS, builder.scope)


def fold_lanes(builder: VectorBuilder, fold: str, value: UbValue, width: int) -> UbValue:
    """From the first `width` elements of each line to one. The padding is never read."""
    lanes, lines = REPEAT_BYTES // value.dtype.size, builder.lines(value.layout)
    source = Stride2D(value.window, builder.pitch(value.layout))
    work: Stride2D | None = None
    while width > lanes:
        kept = ceil_div(width, 2 * lanes) * lanes
        paired = width - kept
        if work is None:
            work = Stride2D(builder.buffer(value.dtype, lines * kept, "halves"), kept)
            if paired < kept:
                # The copy starts on a whole repeat, and the fold below overwrites what it took too many.
                start = paired // lanes * lanes
                unpaired = [Stride2D(walk.window[start], walk.pitch) for walk in (work, source)]
                sweep(builder.writer, unpaired, lines, kept - start, lambda w, r: Copy(w[0], (w[1],), r))
        walks = [work, source, Stride2D(source.window[kept], source.pitch)]
        sweep(
            builder.writer,
            walks,
            lines,
            paired,
            lambda w, r: Elementwise(w[0], (w[1], w[2]), call_of(fold), r),
        )
        width, source = kept, work
    result = builder.new(value.dtype, Layout.ROWS if value.layout is Layout.FULL else Layout.SCALAR)
    name = "Sum" if fold == "add" else call_of(fold)
    stride = source.pitch * value.dtype.size // BLOCK_BYTES
    builder.emit(WholeReduce(result.window, (source.window,), name, width, lines, stride))
    return result


def fold_groups(builder: VectorBuilder, fold: str, value: UbValue, stride: int, length: int) -> UbValue:
    """Each element of a row becomes the fold of the `length`, `stride` apart, that it is among."""
    parts = [shuffle(builder, value, stride, length, position) for position in range(length)]
    while len(parts) > 1:
        first, second, *rest = parts
        fold_windows(builder, fold, first.window, first.window, second.window, builder.count(value.layout))
        parts = [*rest, first]
    return parts[0]


def on_other_banks(builder: VectorBuilder, line: UbValue) -> Window:
    """A repeat of `add_products` reads half as many blocks as usual, so the line is moved that far."""
    moved = builder.buffer(line.dtype, _HALF_REPEAT + builder.tile.pitch, "line")[_HALF_REPEAT]
    copy_window(builder, moved, line.window, builder.tile.pitch)
    return moved


def add_products(builder: VectorBuilder, total: UbValue, tile: UbValue, line: Window) -> None:
    """Adds to each f32 row the products of an f16 row with one f16 line."""
    pitch = builder.tile.pitch
    walks = [Stride2D(total.window, pitch), Stride2D(tile.window, pitch), Stride2D(line, 0)]
    sweep(
        builder.writer,
        walks,
        builder.tile.height,
        builder.tile.width,
        lambda windows, repeats: MulAddDst(windows[0], tuple(windows[1:]), repeats),
    )
