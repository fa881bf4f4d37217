"""Takes the taps of overlapping windows from a tile that lies in UB with its halo, and their weights too."""

from ascforge.compiler.lowering.vector.arrange import rearrange, take_rows
from ascforge.compiler.lowering.vector.builder import LoopBody, UbValue, VectorBuilder
from ascforge.compiler.tiling.halo import Tap, taps_of
from ascforge.ir.affine import Affine
from ascforge.ir.expr import Expr
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.copies import DataCopyPad
from ascforge.ir.sizes import is_fixed
from ascforge.ir.target import REPEAT_BYTES, Arch
from ascforge.ir.tile.map import Halo, Map
from ascforge.ir.tile.nest import Load

_MOST_FILTER_ELEMENTS = 4096


def enter_halo(inner: VectorBuilder, outer: VectorBuilder, tap: Tap) -> None:
    """Puts `inner` at the halo of the tile that `outer` is at. Both write to the same loop bodies."""
    here, root = outer.scope, outer.root
    inner.root = LoopBody(head=root.head, body=root.body)
    inner.scope = LoopBody(inner.root, head=here.head, body=here.body)
    inner.spare_bytes = REPEAT_BYTES
    for axis in tap.term.axes:
        if axis in here.home(frozenset([axis])).starts:
            start, valid = here.start(axis), outer.valid(axis)
            if shift := tap.shifts.get(axis):
                start, valid = start * shift.stride, valid * shift.stride + (shift.reach(1) - shift.stride)
            inner.scope.starts[axis], inner.scope.valid[axis] = start, valid


def take_tap(builder: VectorBuilder, tap: Tap, halo: UbValue) -> UbValue:
    """A shift by rows is only an address. One by columns would not start on a block, so it takes `Gather`."""
    tile, whole = builder.tile, tap.tile(builder.tile)
    pitches = {tile.rows: whole.pitch, tile.columns: 1}
    steps = dict(pitches)
    first: Expr = 0
    furthest = 0
    for axis, shift in tap.shifts.items():
        steps[axis] *= shift.stride
        first += builder.scope.start(shift.axis) * (shift.dilation * pitches[axis])
        furthest += (shift.count - 1) * shift.dilation * pitches[axis]
    if tile.columns in tap.shifts:
        strides, elements = (steps[tile.rows], steps[tile.columns]), whole.elements(tap.axes) - furthest
        return rearrange(builder, halo.window, elements, halo.layout, strides, shift=first)
    if steps[tile.rows] != tile.pitch:
        return take_rows(builder, halo.window[first], steps[tile.rows] // tile.pitch)
    builder.lent.add(halo.window.name)
    return UbValue(halo.window[first], halo.dtype, halo.layout, builder.scope)


def is_filter(stage: Map, term: Load, arch: Arch) -> bool:
    """Whether a load beside a halo takes a few numbers for each tap, which all lie close together.

    A2 sums a tap for about as long as the next one's weights take to land, so there they are left alone.
    """
    tile, at = stage.tile, term.address
    plain = not (term.guards or term.operands or term.int4) and term.dtype.size in (2, 4)
    if arch is Arch.A2 or not plain or len(tile.spanned(term.axes)) > 1 or not _filter_axes(stage, term):
        return False
    sizes = {axis: tile.size(axis) for axis in at.axes} | _filter_axes(stage, term)
    forwards = is_fixed((at.terms, sizes)) and all(stride > 0 for _, stride in at.terms)
    return forwards and at.bounds(sizes)[1] - at.constant < _MOST_FILTER_ELEMENTS


def _filter_axes(stage: Map, term: Load) -> dict[int, int]:
    """With their lengths: the axes of a reduction over taps that the load varies along."""
    if stage.tile.halo is Halo.NONE:
        return {}
    taps = frozenset[int]().union(*(tap.tap_axes for tap in taps_of(stage.nest)))
    over = frozenset[int]().union(*(x.over for x in stage.nest.reductions if x.over & taps))
    looped = (over & term.axes) - {stage.tile.rows, stage.tile.columns, *stage.ranges}
    return {axis: stage.nest.extents[axis] for axis in looped}


def load_filter(builder: VectorBuilder, stage: Map, term: Load, source: Window) -> UbValue:
    """All taps are copied at once, since a copy for each would take longer to land than its tap to sum."""
    tile, at, taps = builder.tile, term.address, _filter_axes(stage, term)
    furthest = sum((count - 1) * at.stride(axis) for axis, count in taps.items())
    elements = 1 + sum((tile.size(axis) - 1) * at.stride(axis) for axis in tile.spanned(term.axes))

    def load() -> Window:
        held = builder.buffer(source.dtype, elements + furthest, "taps")
        count = sum((builder.valid(axis) - 1) * at.stride(axis) for axis in tile.spanned(term.axes))
        first = builder.scope.evaluate(Affine.of(at.constant, {x: by for x, by in at.terms if x not in taps}))
        builder.scope.head.append(
            DataCopyPad(held, source[first], 1, (count + furthest + 1) * held.dtype.size)
        )
        return held

    held = builder.once(builder.scope.home(term.axes.difference(taps)), (term, "taps"), load)
    shift = sum(builder.scope.start(axis) * at.stride(axis) for axis in sorted(taps))
    strides = at.stride(tile.rows), at.stride(tile.columns)
    return rearrange(builder, held, elements, builder.layout(term.axes), strides, shift=shift)
