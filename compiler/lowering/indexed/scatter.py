"""Scatters of whole rows: by a store for each update, or by a load for each."""

from ascforge.compiler.lowering.indexed.builder import BoxBuilder, pitch_of
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, ceil_div, less
from ascforge.ir.isa.arrange import Duplicate
from ascforge.ir.isa.atomic import SetAtomic
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.ops.reductions import identity
from ascforge.ir.ops.scatter import around
from ascforge.ir.sizes import lower
from ascforge.ir.tile.indexed import IndexedStore, RowSource, SegmentFold


def select_scatter(builder: BoxBuilder, stage: IndexedStore) -> None:
    """The updates are loaded together, and leave by one copy for each index."""
    writer, (outer, along, inner), (indices, updates) = builder.writer, stage.box, stage.sources
    result, row = builder.memory[stage.result], around(stage.result.shape, stage.result.attrs["axis"])[2]
    pitch = pitch_of(inner.size, result.dtype)
    line = along.size * pitch
    if stage.fold:
        builder.before.append(SetAtomic(stage.fold, result.dtype))
        builder.after.append(SetAtomic(None, result.dtype))

    at = builder.buffer("indices", indices.base.dtype, along.size)
    builder.load(at, builder.memory[indices.base][indices.address(0, along.start)], along.count)
    rows = builder.buffer("updates", result.dtype, outer.size * line)
    source = builder.memory[updates.base][updates.address(outer.start, along.start, inner.start)]
    if outer.size <= along.size:
        with writer.loop("line", outer.count) as number:
            first = source[number * updates.outer_stride]
            builder.load(rows[number * line], first, inner.count, along.count, (updates.stride, pitch))
    else:
        with writer.loop("update", along.count) as number:
            first = source[number * updates.stride]
            builder.load(rows[number * pitch], first, inner.count, outer.count, (updates.outer_stride, line))

    with writer.loop("update", along.count) as number:
        # Times are modelled for row 1, which is no better aligned than any other.
        index: Expr = builder.read("index", at, number, assumed=int(lower(stage.extent) > 1))
        place = writer.let("place", index + less(index, 0) * stage.extent) if stage.wraps else index
        with writer.when(less(-1, place) * less(place, stage.extent)):
            first = result[(outer.start * stage.extent + place) * row + inner.start]
            builder.store(first, rows[number * pitch], inner.count, outer.count, (stage.extent * row, line))


def select_segment_fold(builder: BoxBuilder, stage: SegmentFold) -> None:
    writer, (outer, along, inner), (updates, order, starts, *base) = builder.writer, stage.box, stage.sources
    dtype, (_, extent, row), count = stage.result.dtype, stage.result.shape, stage.result.inputs[0].shape[1]

    def loaded(label: str, source: RowSource, position: Expr) -> Window:
        place = builder.buffer(label, dtype, inner.size)
        builder.load(
            place,
            builder.memory[source.base][source.address(outer.start, position, inner.start)],
            inner.count,
        )
        return place

    total = builder.buffer("total", DType.F32, inner.size)
    if base:
        builder.convert(total, loaded("base", base[0], along.start), inner.size)
    else:
        builder.emit(Duplicate(total, (Scalar(identity(stage.fold, DType.F32), DType.F32),), inner.size))
    # Times are modelled for updates that are spread evenly over the rows.
    first, end = (
        builder.read(name, builder.memory[starts.base], starts.address(0, at), assumed=at * count // extent)
        for name, at in (("first", along.start), ("end", along.start + 1))
    )
    with writer.loop("turn", end - first, ceil_div(count, extent)) as turn:
        source = builder.read(
            "source", builder.memory[order.base], order.address(0, first + turn), assumed=first + turn
        )
        terms = builder.cast(loaded("update", updates, source), DType.F32, inner.size)
        builder.fold(stage.fold, total, total, terms, inner.size)
    y = builder.convert(builder.buffer("y", dtype, inner.size), total, inner.size)
    builder.store(
        builder.memory[stage.result][(outer.start * extent + along.start) * row + inner.start], y, inner.count
    )
