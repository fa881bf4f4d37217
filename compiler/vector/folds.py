"""Reduces a value that lies in UB, by folding halves together."""

from ascforge.compiler.vector.arrange import copy_window
from ascforge.compiler.vector.bench import Bench, Layout, Resident
from ascforge.compiler.vector.sweep import Walk, sweep
from ascforge.ir import ops
from ascforge.ir.expr import Expr, ceil_div
from ascforge.ir.isa.arrange import Copy, WholeReduce
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.calls import CALLS
from ascforge.ir.isa.scalar import ScalarLoop
from ascforge.ir.isa.vector import Elementwise
from ascforge.ir.target import BLOCK_BYTES, REPEAT_BYTES


def _call(fold: str) -> str:
    name = ops.lookup(fold).call
    assert name is not None
    return name


def fold_windows(bench: Bench, fold: str, dst: Window, left: Window, right: Window, count: Expr) -> None:
    if CALLS[_call(fold)].types.allow(dst.dtype, bench.arch):
        bench.emit(Elementwise(dst, (left, right), _call(fold), count))
    else:
        bench.emit(ScalarLoop(fold, dst, (left, right), count))


def fold_rows(bench: Bench, fold: str, value: Resident) -> Resident:
    """From a full tile to one row."""
    pitch, rows, source = bench.tile.pitch, bench.tile.height, value.window
    work = bench.buffer(value.dtype, ceil_div(rows, 2) * pitch)
    if rows % 2:
        copy_window(bench, work[rows // 2 * pitch], source[rows // 2 * pitch], pitch)
    while rows > 1:
        kept = ceil_div(rows, 2)
        fold_windows(bench, fold, work, source, source[kept * pitch], (rows - kept) * pitch)
        rows, source = kept, work
    return Resident(work, value.dtype, Layout.COLUMNS, bench.scope)


def fold_lanes(bench: Bench, fold: str, value: Resident, width: int) -> Resident:
    """From the first `width` elements of each line to one. The padding is never read."""
    lanes, lines = REPEAT_BYTES // value.dtype.size, bench.lines(value.layout)
    source = Walk(value.window, bench.pitch(value.layout))
    work: Walk | None = None
    while width > lanes:
        kept = ceil_div(width, 2 * lanes) * lanes
        paired = width - kept
        if work is None:
            work = Walk(bench.buffer(value.dtype, lines * kept, "halves"), kept)
            if paired < kept:
                # The copy starts on a whole repeat, and the fold below overwrites what it took too many.
                start = paired // lanes * lanes
                unpaired = [Walk(walk.window[start], walk.pitch) for walk in (work, source)]
                sweep(bench.writer, unpaired, lines, kept - start, lambda w, r: Copy(w[0], (w[1],), r))
        walks = [work, source, Walk(source.window[kept], source.pitch)]
        sweep(
            bench.writer, walks, lines, paired, lambda w, r: Elementwise(w[0], (w[1], w[2]), _call(fold), r)
        )
        width, source = kept, work
    result = bench.new(value.dtype, Layout.ROWS if value.layout is Layout.FULL else Layout.SCALAR)
    name = "Sum" if fold == "add" else _call(fold)
    stride = source.pitch * value.dtype.size // BLOCK_BYTES
    bench.emit(WholeReduce(result.window, (source.window,), name, width, lines, stride))
    return result
