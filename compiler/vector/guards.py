"""Works out which part of a tile its guards leave, and replaces the rest."""

from collections.abc import Mapping
from dataclasses import dataclass

from ascforge.compiler.tiling.terms import Guard, Guards
from ascforge.compiler.vector.arrange import copy, copy_window, expand, fill_window, iota
from ascforge.compiler.vector.bench import Bench, Layout, Operand, Resident, Span, joint_layout
from ascforge.compiler.vector.logic import combine_bits, compare, select
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import Expr, chunks, less, maximum, minimum
from ascforge.ir.isa.base import Scalar


@dataclass(frozen=True)
class Box:
    """A part of the current tile."""

    spans: Mapping[int, Span]
    """For those of the tile's axes along which it is cut short."""
    present: Expr = 1
    """0 when an axis outside the tile rules all of it out."""


def guarded_box(bench: Bench, guards: Guards) -> Box:
    scope = bench.scope.home(frozenset().union(*(guard.position.axes for guard in guards)))

    def make() -> Box:
        with bench.writer.into(scope.head):
            return _clip(bench, guards)

    return bench.once(scope, guards, make)


def _clip(bench: Bench, guards: Guards) -> Box:
    spans: dict[int, Span] = {}
    present: Expr = 1
    for guard in guards:
        axis = next(iter(bench.tile.spanned(guard.position.axes)), None)
        if guard.position.stride(axis) < 0:
            guard = Guard(guard.position * -1 + (guard.extent - 1), guard.extent)
        lowest, highest = guard.position.bounds(bench.tile.nest.whole or bench.tile.nest.extents)
        first = bench.writer.let("at", bench.scope.evaluate(guard.position))
        if axis is None:
            present *= less(-1, first) if lowest < 0 else 1
            present *= less(first, guard.extent) if highest >= guard.extent else 1
            continue
        step, span = guard.position.stride(axis), spans.get(axis, Span(0, bench.valid(axis)))
        low = maximum(span.low, _steps(0 - first, step)) if lowest < 0 else span.low
        high = (
            minimum(span.high, _steps(guard.extent - first, step)) if highest >= guard.extent else span.high
        )
        spans[axis] = Span(low, high)
    named = {
        axis: Span(bench.writer.let("low", span.low), bench.writer.let("high", span.high))
        for axis, span in spans.items()
    }
    return Box(named, bench.writer.let("inside", present))


def _steps(distance: Expr, step: int) -> Expr:
    return chunks(maximum(distance, 0), step)


def keep_box(bench: Bench, box: Box, inside: Operand, outside: Operand, *, owned: bool) -> Resident:
    """`inside` within the box and `outside` around it. An `owned` value may be changed in place."""
    layout = joint_layout(inside, outside) | bench.layout(frozenset(box.spans))
    result = expand(bench, inside, layout)
    owned = owned and result is inside and result.scope is bench.scope
    lines = Span(0, bench.lines(layout))
    for axis, span in box.spans.items():
        along = bench.layout(frozenset([axis]))
        if along is Layout.ROWS and layout is Layout.FULL:
            lines = span
        elif (bits := _lanes_within(bench, span, along, layout, bench.tile.size(axis))) is not None:
            result, owned = select(bench, bits, result, outside), True
    edges = [(0, minimum(lines.low, bench.lines(layout))), (lines.high * box.present, bench.lines(layout))]
    edges = [(start, stop) for start, stop in edges if less(start, stop) != 0]
    if edges and not owned:
        result = copy(bench, result)
    pitch = bench.pitch(layout)
    rest = outside if isinstance(outside, Scalar) else expand(bench, outside, layout).window
    for start, stop in edges:
        with bench.writer.when(less(start, stop)):
            if isinstance(rest, Scalar):
                fill_window(bench, result.window[start * pitch], rest, (stop - start) * pitch)
            else:
                copy_window(bench, result.window[start * pitch], rest[start * pitch], (stop - start) * pitch)
    return result


def _lanes_within(bench: Bench, span: Span, along: Layout, layout: Layout, size: int) -> Resident | None:
    """Lanes need not start on a block, so they are picked by a mask."""
    tests = [
        (mode, bound) for mode, bound, none in (("GE", span.low, 0), ("LT", span.high, size)) if bound != none
    ]
    if not tests:
        return None

    def make() -> Resident:
        positions = expand(bench, iota(bench, DType.F32, along), layout)
        bits = [compare(bench, mode, positions, Scalar(bound, DType.F32)) for mode, bound in tests]
        return combine_bits(bench, "And", *bits) if len(bits) == 2 else bits[0]

    fixed = all(isinstance(bound, int) for _, bound in tests)
    return bench.once(bench.root if fixed else bench.scope, (span, along, layout), make, "lanes")
