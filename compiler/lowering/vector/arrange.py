"""Fills, copies and broadcasts within UB. Values here are numbers, never packed bits."""

from collections.abc import Sequence

from ascforge.compiler.lowering.allocate import CapacityError
from ascforge.compiler.lowering.vector.builder import Layout, Operand, UbValue, VectorBuilder, joint_layout
from ascforge.compiler.lowering.vector.sweep import Stride2D, sweep
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, ceil_div, less
from ascforge.ir.isa.arrange import Brcb, Copy, CreateVecIndex, Duplicate, Gather
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.isa.calls import DUPLICATE_TYPES, MOVE_TYPES
from ascforge.ir.isa.scalar import ScalarLoop
from ascforge.ir.isa.transpose import SIDE, TransDataTo5HD
from ascforge.ir.isa.vector import Cast, Elementwise
from ascforge.ir.sizes import smaller, upper
from ascforge.ir.target import BLOCK_BYTES, MAX_REPEATS, REPEAT_BYTES, Arch, Memory

_BRCB_ELEMENTS = 8
_GATHER_REACH_16_BIT = 2**17
"""The bytes that 950 can gather 16-bit elements from, since it holds their indices in 16 bits."""


def fill_window(builder: VectorBuilder, dst: Window, value: Scalar, count: Expr) -> None:
    if DUPLICATE_TYPES.allow(dst.dtype, builder.arch):
        builder.emit(Duplicate(dst, (value,), count))
    elif value.value in (0, -1):  # both halves of such an i64 are the same i32
        builder.emit(Duplicate(dst.as_type(DType.I32), (Scalar(value.value, DType.I32),), count * 2))
    else:
        builder.emit(ScalarLoop("copy", dst, (value,), count))


def copy_window(builder: VectorBuilder, dst: Window, src: Window, count: Expr) -> None:
    """Adds 0 to the bits as integers: A2 has no `Copy` by count, and a float add would change -0."""
    bits = DType.I16 if dst.dtype.size == 2 else DType.I32
    sources = (src.as_type(bits), Scalar(0, bits))
    builder.emit(Elementwise(dst.as_type(bits), sources, "Adds", count * (dst.dtype.size // bits.size)))


def copy(builder: VectorBuilder, value: UbValue) -> UbValue:
    result = builder.new(value.dtype, value.layout)
    copy_window(builder, result.window, value.window, builder.count(value.layout))
    return result


def expand(builder: VectorBuilder, value: Operand, layout: Layout) -> UbValue:
    """The value repeated to a larger layout. It is made once, outside every loop that it can be."""
    if isinstance(value, Scalar):
        key = (repr(value), layout)
        return builder.once(builder.root, key, lambda: _fill(builder, value, layout), "constant")
    if value.layout is layout:
        return value
    return builder.once(value.scope, (value, layout), lambda: _repeat(builder, value, layout), value.label)


def _fill(builder: VectorBuilder, value: Scalar, layout: Layout) -> UbValue:
    result, count = builder.new(value.dtype, layout), builder.count(layout)
    small = isinstance(value.value, int) and value.value not in (0, -1) and abs(value.value) < 2**31
    if small and not DUPLICATE_TYPES.allow(value.dtype, builder.arch):
        narrow = expand(builder, Scalar(value.value, DType.I32), layout)
        builder.emit(Cast(result.window, (narrow.window,), "CAST_NONE", count))
    else:
        fill_window(builder, result.window, value, count)
    return result


def _repeat(builder: VectorBuilder, value: UbValue, layout: Layout) -> UbValue:
    if not MOVE_TYPES.allow(value.dtype, builder.arch):
        strides = (int(value.layout is Layout.ROWS), int(value.layout is Layout.COLUMNS))
        return rearrange(builder, value.window, builder.size(value.layout), layout, strides)
    result = builder.new(value.dtype, layout, "tile")
    _sweep_layout(builder, result, [value], None)
    return result


def call_broadcasting(
    builder: VectorBuilder, name: str, left: Operand, right: Operand, role: str = ""
) -> UbValue:
    """A binary call whose smaller operands are repeated by stride 0, where that is worth it."""
    layout = joint_layout(left, right)
    narrow = layout is Layout.FULL and upper(builder.pitch(layout)) * left.dtype.size < REPEAT_BYTES

    def ready(value: Operand) -> Operand:
        """A repeat covers at most one line, so short lines are better off in the count form."""
        hoisted = isinstance(value, Scalar) or value.scope is not builder.scope
        return expand(builder, value, layout) if narrow and hoisted else value

    operands = [ready(left), ready(right)]
    result = builder.result(left.dtype, layout, role)
    if all(isinstance(value, UbValue) and value.layout is layout for value in operands):
        windows = tuple(expand(builder, value, layout).window for value in operands)
        builder.emit(Elementwise(result.window, windows, name, builder.count(layout)))
    else:
        _sweep_layout(builder, result, operands, name)
    return result


def _sweep_layout(
    builder: VectorBuilder, result: UbValue, operands: Sequence[Operand], name: str | None
) -> None:
    """One call of `name`, or a `Copy`, over all of `result`."""
    layout = result.layout
    lines, width = builder.lines(layout), builder.pitch(layout)
    walks = [_walk(builder, value, layout) for value in (result, *operands)]
    if all(walk.pitch == width * walk.step for walk in walks):
        lines, width = 1, lines * width
    sweep(
        builder.writer,
        walks,
        lines,
        width,
        lambda windows, repeats: (
            Elementwise(windows[0], tuple(windows[1:]), name, repeats)
            if name
            else Copy(windows[0], tuple(windows[1:]), repeats)
        ),
    )


def _walk(builder: VectorBuilder, value: Operand, layout: Layout) -> Stride2D:
    if isinstance(value, Scalar):
        return Stride2D(expand(builder, value, Layout.SCALAR).window, 0, 0)
    if value.layout is layout:
        return Stride2D(value.window, builder.pitch(layout))
    if value.layout is Layout.COLUMNS:
        return Stride2D(value.window, 0)
    return Stride2D(in_blocks(builder, value), BLOCK_BYTES // value.dtype.size if value.layout else 0, 0)


def in_blocks(builder: VectorBuilder, value: UbValue) -> Window:
    """A block for each element, filled with it."""
    return builder.once(value.scope, (value, "blocks"), lambda: _blocks(builder, value), value.label)


def _blocks(builder: VectorBuilder, value: UbValue) -> Window:
    times = ceil_div(builder.tile.height if value.layout else 1, _BRCB_ELEMENTS)
    blocks = builder.buffer(value.dtype, times * REPEAT_BYTES // value.dtype.size, "blocks")
    builder.emit(Brcb(blocks, (value.window,), times))
    return blocks


def iota(builder: VectorBuilder, dtype: DType, layout: Layout) -> UbValue:
    """Each element's position along the one axis of `layout`."""

    def make() -> UbValue:
        result = builder.new(dtype, layout)
        builder.emit(CreateVecIndex(result.window, (Scalar(0, dtype),), builder.count(layout)))
        return result

    return builder.once(
        builder.root, ("iota", dtype, layout), make, "row" if layout is Layout.ROWS else "column"
    )


def rearrange(
    builder: VectorBuilder,
    source: Window,
    elements: int,
    layout: Layout,
    strides: tuple[int, int],
    first: int = 0,
    shift: Expr = 0,
) -> UbValue:
    """Element (row, column) of the result is `source[first + row * strides[0] + column * strides[1]]`.

    `shift` moves all of that, and the `elements` that may be read, further into the source.
    """
    size = source.dtype.size
    _check_reach(builder, size, elements)
    key = (size, elements, layout, strides, first)
    offsets = builder.once(builder.root, key, lambda: _offsets(builder, *key), "offsets")
    result = builder.new(source.dtype, layout)
    moved = DType.I32 if size == 8 else source.dtype
    count = builder.size(layout) * (size // moved.size)
    gather_window(builder, result.window.as_type(moved), source.as_type(moved), offsets, count, shift * size)
    return result


def take_rows(builder: VectorBuilder, source: Window, step: int) -> UbValue:
    """The tile, from rows of its own pitch that lie `step` rows apart."""
    result, pitch = builder.new(source.dtype, Layout.FULL), builder.tile.pitch
    walks = [Stride2D(result.window, pitch), Stride2D(source, step * pitch)]
    sweep(builder.writer, walks, builder.tile.height, pitch, lambda w, repeats: Copy(w[0], (w[1],), repeats))
    return result


def interleave(builder: VectorBuilder, value: UbValue) -> UbValue:
    """The whole tile, column after column."""
    tile, size, count = builder.tile, value.dtype.size, builder.size(Layout.FULL)
    _check_reach(builder, size, count)

    def offsets() -> Window:
        """Element e is in column e // height."""
        table = word_offsets(builder, count, tile.pitch * size)
        columns = _stairs(builder, count, tile.height, (count - 1) * size)
        builder.emit(Elementwise(table, (table, columns), "Sub", count))
        return table

    table = builder.once(builder.root, ("interleave", size), offsets, "offsets")
    result = builder.new(value.dtype, Layout.FULL)
    gather_window(builder, result.window, value.window, table, count)
    return result


def shuffle(builder: VectorBuilder, value: UbValue, stride: int, count: int, position: int) -> UbValue:
    """Each f32 of a row is replaced by number `position` of the `count`, `stride` apart, that it is among."""
    layout, size, pitch, group = value.layout, value.dtype.size, builder.tile.pitch, stride * count

    def offsets() -> Window:
        """To the first of them. Those of the padding lanes are clamped into the row."""
        firsts = _stairs(builder, pitch, group, group * size)
        builder.emit(
            Elementwise(firsts, (firsts, word_offsets(builder, pitch, size)), "Add", pitch),
            Elementwise(firsts, (firsts, _stairs(builder, pitch, stride, stride * size)), "Sub", pitch),
        )
        _with_scalar(builder, "Mins", firsts, firsts, (pitch - 1 - group + stride) * size, pitch)
        if layout is Layout.COLUMNS:
            return firsts
        rows = UbValue(
            word_offsets(builder, builder.size(Layout.ROWS), pitch * size), DType.I32, Layout.ROWS, root
        )
        return call_broadcasting(
            builder, "Add", rows, UbValue(firsts, DType.I32, Layout.COLUMNS, root)
        ).window

    root = builder.root
    table = builder.once(root, ("shuffle", layout, stride, count), offsets, "offsets")
    result = builder.new(value.dtype, layout)
    gather_window(builder, result.window, value.window, table, builder.size(layout), position * stride * size)
    return result


def _stairs(builder: VectorBuilder, count: int, tread: int, rise: int) -> Window:
    """Element e is `e // tread * rise`. A2 divides only floats."""
    table = builder.buffer(DType.I32, count)
    exact = table.as_type(DType.F32)
    builder.emit(
        CreateVecIndex(exact, (Scalar(0.5, DType.F32),), count),
        Elementwise(exact, (exact, Scalar(1 / tread, DType.F32)), "Muls", count),
        Cast(table, (exact,), "CAST_FLOOR", count),
    )
    _with_scalar(builder, "Muls", table, table, rise, count)
    return table


def _check_reach(builder: VectorBuilder, size: int, elements: int) -> None:
    if builder.arch is Arch.A950 and size == 2 and upper(elements) * size > _GATHER_REACH_16_BIT:
        raise CapacityError(Memory.UB, upper(elements) * size, _GATHER_REACH_16_BIT)


def transpose(builder: VectorBuilder, source: Window, source_pitch: int) -> UbValue:
    """The tile, from a row of `source` for each of its padded columns."""
    pitch, block = builder.tile.pitch, BLOCK_BYTES // source.dtype.size
    down, across = ceil_div(builder.tile.height, block), ceil_div(pitch, SIDE)
    result = builder.buffer(source.dtype, down * block * pitch)
    bits = DType.U16 if source.dtype is DType.BF16 else source.dtype
    dst, src = result.as_type(bits), source.as_type(bits)
    # Each is a count, and a step in the result and in the source. The repeats take the longer way.
    ways = [(down, block * pitch, block), (pitch // SIDE, SIDE, SIDE * source_pitch)]
    outer, inner = sorted(ways) if across <= MAX_REPEATS else ways[::-1]

    def repeat(to: Expr, start: Expr, times: int, dst_step: int, src_step: int) -> None:
        strides = (dst_step // block, src_step // block) if times > 1 else (0, 0)
        builder.emit(TransDataTo5HD(dst[to], (src[start],), pitch, source_pitch, times, *strides))

    with builder.writer.loop("strip", outer[0]) as strip:
        repeat(strip * outer[1], strip * outer[2], *inner)
    if pitch % SIDE:  # half a strip is left, so the last one overlaps its neighbour
        repeat(pitch - SIDE, (pitch - SIDE) * source_pitch, *ways[0])
    return UbValue(result, source.dtype, Layout.FULL, builder.scope)


def gather_window(
    builder: VectorBuilder, dst: Window, src: Window, offsets: Window, count: int, base: Expr = 0
) -> None:
    """Alone among the count forms, A2's `Gather` holds its repeats in a byte, where they would wrap."""
    most = MAX_REPEATS * REPEAT_BYTES // dst.dtype.size if builder.arch is Arch.A2 else upper(count)
    for start in range(0, upper(count), most):
        sources = (src, offsets.as_type(DType.U32)[start])
        with builder.writer.when(less(start, count)):
            builder.emit(Gather(dst[start], sources, builder.named(smaller(most, count - start)), base))


def _with_scalar(
    builder: VectorBuilder, name: str, dst: Window, src: Window, value: int, count: Expr
) -> None:
    builder.emit(Elementwise(dst, (src, Scalar(value, DType.I32)), name, count))


def _offsets(
    builder: VectorBuilder, size: int, elements: int, layout: Layout, strides: tuple[int, int], first: int
) -> Window:
    """Byte offsets for `Gather`, with those of the padding lanes clamped into the source."""
    if not layout:
        return _fill(builder, Scalar(first * size, DType.I32), layout).window
    parts = []
    for axis, stride in zip((Layout.ROWS, Layout.COLUMNS), strides, strict=True):
        if axis in layout:
            parts.append(builder.new(DType.I32, axis, "part" if layout is Layout.FULL else ""))
            positions = iota(builder, DType.I32, axis).window
            _with_scalar(builder, "Muls", parts[-1].window, positions, stride * size, builder.count(axis))
    table = (call_broadcasting(builder, "Add", parts[0], parts[1]) if len(parts) == 2 else parts[0]).window
    count = builder.count(layout)
    if first:
        _with_scalar(builder, "Adds", table, table, first * size, count)
        _with_scalar(builder, "Maxs", table, table, 0, count)
    _with_scalar(builder, "Mins", table, table, (elements - 1) * size, count)
    return _offsets_of_halves(builder, table, builder.size(layout)) if size == 8 else table


def word_offsets(builder: VectorBuilder, count: int, step: int) -> Window:
    """0, step, 2 * step and so on."""
    table = builder.buffer(DType.I32, count)
    builder.emit(CreateVecIndex(table, (Scalar(0, DType.I32),), count))
    if step != 1:
        _with_scalar(builder, "Muls", table, table, step, count)
    return table


def _offsets_of_halves(builder: VectorBuilder, table: Window, elements: int) -> Window:
    """`Gather` moves at most 32 bits, so word w of an i64 tile is at `table[w / 2] + w % 2 * 4`."""
    count = 2 * elements
    pair, word, result = (
        word_offsets(builder, count, 1),
        word_offsets(builder, count, 4),
        builder.buffer(DType.I32, count),
    )
    _with_scalar(builder, "ShiftRight", pair, pair, 1, count)
    _with_scalar(builder, "Muls", pair, pair, 4, count)
    gather_window(builder, result, table, pair, count)
    builder.emit(
        Elementwise(result, (result, word), "Add", count),
        Elementwise(result, (result, pair), "Sub", count),
        Elementwise(result, (result, pair), "Sub", count),
    )
    return result
