"""Gathers and scatters within a slab in UB: the indices become byte offsets for `Gather` and `Scatter`."""

from ascforge.compiler.lowering.indexed.builder import BoxBuilder, pitch_of
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, ceil_div, chunks, maximum, minimum
from ascforge.ir.isa.arrange import Gather, Scatter
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.copies import MAX_BURSTS
from ascforge.ir.sizes import upper
from ascforge.ir.tile.indexed import SlabGather, SlabScatter
from ascforge.ir.tile.ranges import Range

I32 = DType.I32


def select_slab_gather(builder: BoxBuilder, stage: SlabGather) -> None:
    writer, (outer, along, inner), (data, indices) = builder.writer, stage.box, stage.sources
    dtype, (_, count, row), extent = stage.result.dtype, stage.result.shape, stage.result.inputs[0].shape[1]
    width, lines = inner.size, Range.at(0) if stage.shares_indices else outer

    def shape(rows: Expr, length: Expr, stride: int, pitch: int) -> tuple[Expr, Expr, tuple[int, int]]:
        """Of a copy. Whole rows make one run for each line; a box of partial rows has one line."""
        return (length * row, rows, (stride, pitch)) if width == row else (inner.count, length, (row, width))

    slab_pitch, pitch = pitch_of(upper(extent) * width, dtype), pitch_of(stage.piece * width, DType.F16)
    slab = builder.buffer("slab", dtype, outer.size * slab_pitch)
    writer.needs.slots[slab.name] = stage.slab_slots
    first = builder.memory[data.base][data.address(outer.start, 0, inner.start)]
    step = upper(extent) if width == row or upper(extent) <= MAX_BURSTS else ceil_div(upper(extent), 2)
    for start in range(0, upper(extent), step):
        part = shape(outer.count, maximum(minimum(step, extent - start), 0), data.outer_stride, slab_pitch)
        builder.load(slab[start * width], first[start * row], *part)
    if stage.packs_lines:
        _pick_packed(builder, stage, slab, slab_pitch)
        return
    with writer.loop("piece", chunks(along.count, stage.piece), ceil_div(along.size, stage.piece)) as number:
        piece = along.piece(writer.let, ("first", "picks"), number, stage.piece)
        at = builder.buffer("indices", indices.base.dtype, lines.size * pitch)
        first = builder.memory[indices.base][indices.address(lines.start, piece.start, inner.start)]
        builder.load(at, first, *shape(lines.count, piece.count, indices.outer_stride, pitch))
        offsets = _offsets(builder, at, extent, inner, dtype.size, (lines.size, pitch))
        picked = builder.buffer("y", dtype, outer.size * pitch)
        with writer.loop("line", outer.count) as line:
            sources = slab[line * slab_pitch], offsets[0 if stage.shares_indices else line * pitch]
            builder.emit(Gather(picked[line * pitch], sources, piece.count * width))
        first = builder.memory[stage.result][(outer.start * count + piece.start) * row + inner.start]
        builder.store(first, picked, *shape(outer.count, piece.count, count * row, pitch))


def _pick_packed(builder: BoxBuilder, stage: SlabGather, slab: Window, slab_pitch: int) -> None:
    """The picks of all lines lie end to end, for one copy each way and one `Gather`."""
    (outer, _, inner), indices, dtype = stage.box, stage.sources[1], stage.result.dtype
    line = stage.piece * inner.size
    size, count = outer.size * line, outer.count * line
    at = builder.buffer("indices", indices.base.dtype, size)
    builder.load(at, builder.memory[indices.base][indices.address(outer.start, 0)], count)
    offsets = _offsets(builder, at, stage.result.inputs[0].shape[1], inner, dtype.size, (1, size))
    with builder.once():
        starts = builder.rows_of_lanes(line, size)
        builder.call("Muls", starts, starts, slab_pitch * dtype.size, count=size)
    builder.call("Add", offsets.as_type(I32), offsets.as_type(I32), starts, count=size)
    picked = builder.buffer("y", dtype, size)
    builder.emit(Gather(picked, (slab, offsets), count))
    builder.store(builder.memory[stage.result][outer.start * line], picked, count)


def select_slab_scatter(builder: BoxBuilder, stage: SlabScatter) -> None:
    """`Scatter` forbids repeated offsets, so each call takes one row of updates, whose columns all differ.

    The slab has a spare row at each end, for the indices that are out of range.
    """
    writer, (outer, along, inner), (data, indices, updates) = builder.writer, stage.box, stage.sources
    dtype, (_, extent, row) = stage.result.dtype, stage.result.shape
    slab_pitch = pitch_of(inner.size, dtype)
    pitch = pitch_of(slab_pitch, I32)
    size, parts = (
        stage.piece * pitch,
        [(start, min(extent - start, MAX_BURSTS)) for start in range(0, extent, MAX_BURSTS)],
    )

    slab = builder.buffer("slab", dtype, (extent + 2) * slab_pitch)
    writer.needs.slots[slab.name] = stage.slab_slots
    for start, rows in parts:
        first = builder.memory[data.base][data.address(outer.start, start, inner.start)]
        builder.load(slab[(start + 1) * slab_pitch], first, inner.count, rows, (data.stride, slab_pitch))
    with writer.loop("piece", chunks(along.count, stage.piece), ceil_div(along.size, stage.piece)) as number:
        piece = along.piece(writer.let, ("first", "rows"), number, stage.piece)
        at, new = builder.buffer("indices", indices.base.dtype, size), builder.buffer("updates", dtype, size)
        for place, source in ((at, indices), (new, updates)):
            first = builder.memory[source.base][source.address(outer.start, piece.start, inner.start)]
            builder.load(place, first, inner.count, piece.count, (source.stride, pitch))
        offsets = _from_start(builder, at, extent, size)
        for name, operand in (("Maxs", -1), ("Mins", extent), ("Adds", 1), ("Muls", slab_pitch * dtype.size)):
            builder.call(name, offsets, offsets, operand, count=size)
        builder.call("Add", offsets, offsets, _columns(builder, pitch, dtype.size, 1, size), count=size)
        with writer.loop("row", piece.count) as line:
            own, places = new[line * pitch], offsets.as_type(DType.U32)[line * pitch]
            if stage.fold:
                held = builder.buffer("held", dtype, pitch)
                builder.emit(Gather(held, (slab, places), inner.count))
                own = builder.fold(stage.fold, held, held, own, inner.count)
            builder.emit(Scatter(slab, (own, places), inner.count))
    for start, rows in parts:
        first = builder.memory[stage.result][(outer.start * extent + start) * row + inner.start]
        builder.store(first, slab[(start + 1) * slab_pitch], inner.count, rows, (row, slab_pitch))


def _offsets(
    builder: BoxBuilder, at: Window, extent: int, inner: Range, size: int, shape: tuple[int, int]
) -> Window:
    count, width = shape[0] * shape[1], inner.size
    offsets = _from_start(builder, at, extent, count)
    builder.call("Muls", offsets, offsets, width * size, count=count)
    if width > 1:
        columns = _columns(builder, width, size, *shape)
        builder.call("Add", offsets, offsets, columns, count=count)
    if inner.count != width:  # no index was loaded for the lanes beyond the last column
        inside = builder.call(
            "Adds", builder.buffer("inside", I32, count), columns, 0 - inner.count * size, count=count
        )
        builder.call("ShiftRight", inside, inside, 31, count=count)
        halves = offsets.as_type(DType.U16)
        builder.call("And", halves, halves, inside.as_type(DType.U16), count=2 * count)
    return offsets.as_type(DType.U32)


def _from_start(builder: BoxBuilder, at: Window, extent: int, count: int) -> Window:
    """The indices as i32, with the negative ones counted from the end."""
    at, offsets = builder.cast(at, I32, count), builder.buffer("offsets", I32, count)
    builder.call("ShiftRight", offsets, at, 31, count=count)
    builder.call("Muls", offsets, offsets, -extent, count=count)
    return builder.call("Add", offsets, offsets, at, count=count)


def _columns(builder: BoxBuilder, width: int, size: int, lines: int, pitch: int) -> Window:
    """Each lane's column, in bytes."""
    with builder.once():
        count, columns = lines * pitch, builder.count_up("column", I32, pitch, lines)
        rows = builder.rows_of_lanes(width, count, columns)
        builder.call("Muls", rows, rows, width, count=count)
        builder.call("Sub", columns, columns, rows, count=count)
        return builder.call("Muls", columns, columns, size, count=count)
