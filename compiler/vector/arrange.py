"""Fills, copies and broadcasts within UB. Values here are numbers, never packed bits."""

from collections.abc import Sequence

from ascforge.compiler.lowering.allocate import CapacityError
from ascforge.compiler.vector.bench import Bench, Layout, Operand, Resident, joint_layout
from ascforge.compiler.vector.sweep import Walk, sweep
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, ceil_div
from ascforge.ir.isa.arrange import Brcb, Copy, CreateVecIndex, Duplicate, Gather
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.isa.calls import DUPLICATE_TYPES, MOVE_TYPES
from ascforge.ir.isa.scalar import ScalarLoop
from ascforge.ir.isa.vector import Elementwise
from ascforge.ir.target import BLOCK_BYTES, MAX_REPEATS, REPEAT_BYTES, Arch, Memory

_BRCB_ELEMENTS = 8
_GATHER_REACH_16_BIT = 2**17
"""The bytes that 950 can gather 16-bit elements from, since it holds their indices in 16 bits."""


def fill_window(bench: Bench, dst: Window, value: Scalar, count: Expr) -> None:
    if DUPLICATE_TYPES.allow(dst.dtype, bench.arch):
        bench.emit(Duplicate(dst, (value,), count))
    elif value.value in (0, -1):  # both halves of such an i64 are the same i32
        bench.emit(Duplicate(dst.as_type(DType.I32), (Scalar(value.value, DType.I32),), count * 2))
    else:
        bench.emit(ScalarLoop("copy", dst, (value,), count))


def copy_window(bench: Bench, dst: Window, src: Window, count: Expr) -> None:
    """Adds 0 to the bits as integers: A2 has no `Copy` by count, and a float add would change -0."""
    bits = DType.I16 if dst.dtype.size == 2 else DType.I32
    sources = (src.as_type(bits), Scalar(0, bits))
    bench.emit(Elementwise(dst.as_type(bits), sources, "Adds", count * (dst.dtype.size // bits.size)))


def copy(bench: Bench, value: Resident) -> Resident:
    result = bench.new(value.dtype, value.layout)
    copy_window(bench, result.window, value.window, bench.count(value.layout))
    return result


def expand(bench: Bench, value: Operand, layout: Layout) -> Resident:
    """The value repeated to a larger layout. It is made once, outside every loop that it can be."""
    if isinstance(value, Scalar):
        key = (repr(value), layout)
        return bench.once(bench.root, key, lambda: _fill(bench, value, layout), "constant")
    if value.layout is layout:
        return value
    return bench.once(value.scope, (value, layout), lambda: _repeat(bench, value, layout), _stem(value))


def _stem(value: Resident) -> str:
    return value.window.name.removesuffix("_ub")


def _fill(bench: Bench, value: Scalar, layout: Layout) -> Resident:
    result = bench.new(value.dtype, layout)
    fill_window(bench, result.window, value, bench.count(layout))
    return result


def _repeat(bench: Bench, value: Resident, layout: Layout) -> Resident:
    if not MOVE_TYPES.allow(value.dtype, bench.arch):
        strides = (int(value.layout is Layout.ROWS), int(value.layout is Layout.COLUMNS))
        return rearrange(bench, value.window, bench.size(value.layout), layout, strides)
    result = bench.new(value.dtype, layout, "tile")
    _sweep_layout(bench, result, [value], None)
    return result


def call_broadcasting(bench: Bench, name: str, left: Operand, right: Operand, role: str = "") -> Resident:
    """A binary call whose smaller operands are repeated by stride 0, where that is worth it."""
    layout = joint_layout(left, right)
    narrow = layout is Layout.FULL and bench.pitch(layout) * left.dtype.size < REPEAT_BYTES

    def ready(value: Operand) -> Operand:
        """A repeat covers at most one line, so short lines are better off in the count form."""
        hoisted = isinstance(value, Scalar) or value.scope is not bench.scope
        return expand(bench, value, layout) if narrow and hoisted else value

    operands = [ready(left), ready(right)]
    result = bench.new(left.dtype, layout, role)
    if all(isinstance(value, Resident) and value.layout is layout for value in operands):
        windows = tuple(expand(bench, value, layout).window for value in operands)
        bench.emit(Elementwise(result.window, windows, name, bench.count(layout)))
    else:
        _sweep_layout(bench, result, operands, name)
    return result


def _sweep_layout(bench: Bench, result: Resident, operands: Sequence[Operand], name: str | None) -> None:
    """One call of `name`, or a `Copy`, over all of `result`."""
    layout = result.layout
    lines, width = bench.lines(layout), bench.pitch(layout)
    walks = [_walk(bench, value, layout) for value in (result, *operands)]
    if all(walk.pitch == width * walk.step for walk in walks):
        lines, width = 1, lines * width
    sweep(
        bench.writer,
        walks,
        lines,
        width,
        lambda windows, repeats: (
            Elementwise(windows[0], tuple(windows[1:]), name, repeats)
            if name
            else Copy(windows[0], tuple(windows[1:]), repeats)
        ),
    )


def _walk(bench: Bench, value: Operand, layout: Layout) -> Walk:
    if isinstance(value, Scalar):
        return Walk(expand(bench, value, Layout.SCALAR).window, 0, 0)
    if value.layout is layout:
        return Walk(value.window, bench.pitch(layout))
    if value.layout is Layout.COLUMNS:
        return Walk(value.window, 0)
    blocks = bench.once(value.scope, (value, "blocks"), lambda: _blocks(bench, value), _stem(value))
    return Walk(blocks, BLOCK_BYTES // value.dtype.size if value.layout else 0, 0)


def _blocks(bench: Bench, value: Resident) -> Window:
    """A block for each element, filled with it."""
    times = ceil_div(bench.tile.height if value.layout else 1, _BRCB_ELEMENTS)
    blocks = bench.buffer(value.dtype, times * REPEAT_BYTES // value.dtype.size, "blocks")
    bench.emit(Brcb(blocks, (value.window,), times))
    return blocks


def iota(bench: Bench, dtype: DType, layout: Layout) -> Resident:
    """Each element's position along the one axis of `layout`."""

    def make() -> Resident:
        result = bench.new(dtype, layout)
        bench.emit(CreateVecIndex(result.window, (Scalar(0, dtype),), bench.count(layout)))
        return result

    return bench.once(bench.root, ("iota", dtype, layout), make, "row" if layout is Layout.ROWS else "column")


def rearrange(
    bench: Bench, source: Window, elements: int, layout: Layout, strides: tuple[int, int], first: int = 0
) -> Resident:
    """Element (row, column) of the result is `source[first + row * strides[0] + column * strides[1]]`."""
    size = source.dtype.size
    if bench.arch is Arch.A950 and size == 2 and elements * size > _GATHER_REACH_16_BIT:
        raise CapacityError(Memory.UB, elements * size, _GATHER_REACH_16_BIT)
    key = (size, elements, layout, strides, first)
    offsets = bench.once(bench.root, key, lambda: _offsets(bench, *key), "offsets")
    result = bench.new(source.dtype, layout)
    moved = DType.I32 if size == 8 else source.dtype
    count = bench.size(layout) * (size // moved.size)
    gather_window(bench, result.window.as_type(moved), source.as_type(moved), offsets, count)
    return result


def gather_window(bench: Bench, dst: Window, src: Window, offsets: Window, count: int) -> None:
    """Alone among the count forms, A2's `Gather` holds its repeats in a byte, where they would wrap."""
    most = MAX_REPEATS * REPEAT_BYTES // dst.dtype.size if bench.arch is Arch.A2 else count
    for start in range(0, count, most):
        sources = (src, offsets.as_type(DType.U32)[start])
        bench.emit(Gather(dst[start], sources, bench.named(min(most, count - start))))


def _with_scalar(bench: Bench, name: str, dst: Window, src: Window, value: int, count: Expr) -> None:
    bench.emit(Elementwise(dst, (src, Scalar(value, DType.I32)), name, count))


def _offsets(
    bench: Bench, size: int, elements: int, layout: Layout, strides: tuple[int, int], first: int
) -> Window:
    """Byte offsets for `Gather`, with those of the padding lanes clamped into the source."""
    parts = []
    for axis, stride in zip((Layout.ROWS, Layout.COLUMNS), strides, strict=True):
        if axis in layout:
            parts.append(bench.new(DType.I32, axis, "part" if layout is Layout.FULL else ""))
            positions = iota(bench, DType.I32, axis).window
            _with_scalar(bench, "Muls", parts[-1].window, positions, stride * size, bench.count(axis))
    table = (call_broadcasting(bench, "Add", parts[0], parts[1]) if len(parts) == 2 else parts[0]).window
    count = bench.count(layout)
    if first:
        _with_scalar(bench, "Adds", table, table, first * size, count)
        _with_scalar(bench, "Maxs", table, table, 0, count)
    _with_scalar(bench, "Mins", table, table, (elements - 1) * size, count)
    return _offsets_of_halves(bench, table, bench.size(layout)) if size == 8 else table


def word_offsets(bench: Bench, count: int, step: int) -> Window:
    """0, step, 2 * step and so on."""
    table = bench.buffer(DType.I32, count)
    bench.emit(CreateVecIndex(table, (Scalar(0, DType.I32),), count))
    if step != 1:
        _with_scalar(bench, "Muls", table, table, step, count)
    return table


def _offsets_of_halves(bench: Bench, table: Window, elements: int) -> Window:
    """`Gather` moves at most 32 bits, so word w of an i64 tile is at `table[w / 2] + w % 2 * 4`."""
    count = 2 * elements
    pair, word, result = (
        word_offsets(bench, count, 1),
        word_offsets(bench, count, 4),
        bench.buffer(DType.I32, count),
    )
    _with_scalar(bench, "ShiftRight", pair, pair, 1, count)
    _with_scalar(bench, "Muls", pair, pair, 4, count)
    gather_window(bench, result, table, pair, count)
    bench.emit(
        Elementwise(result, (result, word), "Add", count),
        Elementwise(result, (result, pair), "Sub", count),
        Elementwise(result, (result, pair), "Sub", count),
    )
    return result
