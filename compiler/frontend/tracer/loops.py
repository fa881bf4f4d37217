"""PyPTO's control flow.

A `loop` runs its body on a symbolic index, and if the iterations prove to be the same ops on consecutive
blocks, the body is recorded once for whole tensors. Otherwise it is tried as a nest, and then unrolled.

Python state may make one iteration differ from the last. So the body is run again until a run leaves that
state as it found it, or else once for each trip, and every run must record the same ops.
"""

import dis
import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Generator, Hashable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, cast

from ascforge.compiler.frontend.loops import LoopBuilder
from ascforge.compiler.frontend.tracer.access import write
from ascforge.compiler.frontend.tracer.body import RolledBody
from ascforge.compiler.frontend.tracer.free_loops import FreeBody, FreeRange
from ascforge.compiler.frontend.tracer.iteration import MAX_RUNS, MAX_UNROLLED, LoopPlan
from ascforge.compiler.frontend.tracer.nest import TracedNest
from ascforge.compiler.frontend.tracer.operation import operation
from ascforge.compiler.frontend.tracer.options import ignore
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar, as_size, start_stop_step, symbolic
from ascforge.compiler.frontend.tracer.scatters import scatter_update
from ascforge.compiler.frontend.tracer.snapshot import Snapshot
from ascforge.compiler.frontend.tracer.state import TracerState, current, user_call, user_frame, user_location
from ascforge.compiler.frontend.tracer.tensor import METHODS, Tensor
from ascforge.ir.dtypes import Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Origin
from ascforge.ir.limits import MAX_TRIPS, check_unrolling
from ascforge.ir.sizes import FixedSizeNeeded, is_fixed, larger, lower, upper

_RUNS_TO_SETTLE = 8

_Indices = Generator[SymbolicScalar, FrameType | None, None]
"""After each run of the body it is sent the frame that holds all the body's state, if there is one."""


class LoopIterator:
    """Notices whether a plain `for` statement drives it. `zip` or a generator keeps state out of sight."""

    def __init__(self, indices: _Indices, *, with_factor: bool) -> None:
        self._indices, self._with_factor = indices, with_factor
        self._started = self._wrapped = False

    def __iter__(self) -> "LoopIterator":
        frame = sys._getframe(1)
        self._wrapped |= dis.opname[frame.f_code.co_code[frame.f_lasti]] != "GET_ITER"
        return self

    def __next__(self) -> Any:
        frame = sys._getframe(1)
        self._wrapped |= frame.f_lasti not in _for_statements(frame.f_code)
        index = self._indices.send(frame if self._started and not self._wrapped else None)
        self._started = True
        return (index, 1) if self._with_factor else index


@lru_cache(maxsize=256)
def _for_statements(code: CodeType) -> set[int]:
    """The offsets of its loops, but for those that may yield, or that fill a comprehension."""
    if code.co_flags & inspect.CO_GENERATOR:
        return set()
    found, last_work = set(), ""
    ends: defaultdict[int, list[int]] = defaultdict(list)
    for instruction in dis.get_instructions(code):
        if instruction.offset in ends and last_work not in ("LIST_APPEND", "SET_ADD", "MAP_ADD"):
            found.update(ends[instruction.offset])
        if instruction.opname == "FOR_ITER":
            ends[instruction.argval].append(instruction.offset)
        if not instruction.opname.startswith(("JUMP", "END_FOR", "POP_", "EXTENDED_ARG")):
            last_work = instruction.opname
    return found


def loop(
    *bounds: Any, name: str | None = None, idx_name: str | None = None, **options: Any
) -> Iterator[SymbolicScalar]:
    """`loop(stop)` or `loop(start, stop, step=1)`. Options such as `unroll_list` are noted as ignored."""
    return LoopIterator(_indices(bounds, options), with_factor=False)


def loop_unroll(
    *bounds: Any, name: str | None = None, idx_name: str | None = None, **options: Any
) -> Iterator[tuple[SymbolicScalar, int]]:
    """Yields the index and an unroll factor, which is 1 because the compiler chooses the tiles."""
    return LoopIterator(_indices(bounds, options), with_factor=True)


def _indices(bounds: tuple[Any, ...], options: dict[str, Any]) -> _Indices:
    with user_call("loop"):
        numbers = start_stop_step([as_size(bound, "a bound") for bound in bounds])
    ignore("loop", **options)
    trace, frame = current(), user_frame()
    plan, site = trace.plan, (frame.f_code, frame.f_lasti)
    if plan and (
        trace.nest or (not trace.iterations and (plan.wants_nest(site) or _are_loaded(trace, numbers)))
    ):
        span = FreeRange.of(*numbers)
        unrolled = span.count in (0, 1) or (trace.nest and (trace.nest.site, site) in plan.plain)
        if unrolled and trace.nest:
            return _plain(span)
        if not unrolled and not trace.differentiating:
            return _nested(trace, plan, span, site, frame, user_location())
    if plan and not is_fixed(numbers):
        return _rolled_freely(trace, plan, numbers, site, user_location())
    whole = range(*numbers)
    if plan is None:
        return _unrolled(trace, whole, "it is outside a jit function", user_location())
    if reason := plan.why_unrolled(site):
        return _unrolled(trace, whole, reason, user_location())
    return _rolled(trace, plan, whole, site, user_location())


def _are_loaded(trace: TracerState, bounds: Shape) -> bool:
    return bool(trace.loop and trace.loop.is_loaded(bounds))


def _plain(span: FreeRange) -> _Indices:
    for number in range(span.count):
        yield _index(SymbolicScalar(span[number]), span)


def _nested(
    trace: TracerState, plan: LoopPlan, span: FreeRange, site: Hashable, frame: FrameType, where: str
) -> _Indices:
    if not trace.nest:
        trace.loop = LoopBuilder(trace.builder, trace.loop)
        trace.nest = TracedNest(trace.loop, plan, site, Origin("loop", where))
    nest = trace.nest
    yield from nest.trace(
        site, span.count, frame, lambda trip: _index(SymbolicScalar(span.start + span.step * trip), span)
    )
    if not nest.runs:
        trace.nest = None
        trace.largest_nest = larger(trace.largest_nest, math.prod((*nest.loop.grid.values(), nest.loop.most)))
        for tensor, corner, value in nest.results:
            with trace.builder.at(nest.origin):
                write(tensor, list(map(SymbolicScalar, corner)), value)


def _unrolled(trace: TracerState, whole: range, reason: str, where: str) -> _Indices:
    limit = trace.plan.limit if trace.plan else MAX_UNROLLED
    trace.unrolled = len(whole) + (trace.unrolled if trace.scope else 0)
    if trace.unrolled > limit:
        raise AscforgeError(
            f"it must be unrolled because {reason}, which makes {trace.unrolled:,} iterations, "
            f"over the limit of {limit:,}; use larger blocks, or ops on whole tensors",
            f"{where}: loop",
        )
    trace.note(f"{where}: the loop is unrolled because {reason}")
    growth = []
    for done, value in enumerate(whole, 1):
        before = trace.builder.node_count
        yield _index(SymbolicScalar(value), whole)
        growth.append(trace.builder.node_count - before)
        if done > 1:  # the first trip often does work that the others share
            with trace.builder.at(Origin("loop", where)):
                check_unrolling(trace.builder.node_count, min(growth), len(whole) - done)


def _rolled(trace: TracerState, plan: LoopPlan, whole: range, site: Hashable, where: str) -> _Indices:
    for part in plan.parts(site, whole):
        if len(part) == 1:
            yield _index(SymbolicScalar(part[0]), whole)
            continue
        yield from _roll(trace, RolledBody(plan, site, whole, part, len(trace.iterations)), where)


def _rolled_freely(trace: TracerState, plan: LoopPlan, bounds: Shape, site: Hashable, where: str) -> _Indices:
    whole = FreeRange.of(*bounds)
    if reason := plan.why_unrolled(site):
        error = FixedSizeNeeded(sum(bounds) if is_fixed(whole.count) else whole.count)
        error.message, error.where = f"{plan.not_loaded or reason}, so {error.message}", f"{where}: loop"
        raise error
    return _roll(trace, FreeBody(plan, site, cast(range, whole), whole, len(trace.iterations)), where)


def _roll(trace: TracerState, first: RolledBody, where: str) -> _Indices:
    nest = first.trips * math.prod(outer.trips for outer in trace.iterations)
    if lower(nest) > MAX_TRIPS:
        raise AscforgeError(f"the loop makes over {MAX_TRIPS:,} trips; use larger blocks", f"{where}: loop")
    trace.largest_nest = larger(trace.largest_nest, nest)
    first.plan.outermost[first.site] = [*trace.iterations, first][0].site
    yield from _run_until_settled(trace, first)
    values = iter(first.vectorise(trace.builder))
    for done, value in zip(first.writes, values, strict=False):
        with trace.builder.at(done.origin):
            write(done.tensor, [span.start for span in done.footprint.box], value)
    for scatter, indices, rows in zip(first.scatters, values, values, strict=False):
        with user_call("scatter_update", scatter.rows.origin.where):
            cache = scatter_update(scatter.rows.tensor, -2, Tensor._of(indices.node), Tensor._of(rows.node))
            for copy in scatter.copies:
                copy.move(cache)


def _run_until_settled(trace: TracerState, first: RolledBody) -> _Indices:
    before = None
    for run in range(upper(first.trips)):
        body = type(first)(first.plan, first.site, first.whole, first.indices, first.depth) if run else first
        frame = yield from _run(trace, body)
        body.check_repeats(first)
        if run < _RUNS_TO_SETTLE and frame:
            after = Snapshot.of_frame(frame, trace.vec_tile, trace.cube_tile, trace.amp)
            if before and after.same_as(before):
                return
            before = after
        elif run == _RUNS_TO_SETTLE:
            trace.reruns += upper(first.trips) - run
            if trace.reruns > MAX_RUNS:
                first.unroll("Python state may change from one iteration to the next")


def _run(
    trace: TracerState, body: RolledBody
) -> Generator[SymbolicScalar, FrameType | None, FrameType | None]:
    plan, values = body.plan, body.index_values().reshape((-1,) + (1,) * body.depth)
    trace.iterations.append(body)
    earlier, plan.abandoned = plan.abandoned, plan.abandoned or body
    try:
        frame = yield _index(SymbolicScalar._varying(values, frozenset([body])), body.whole)
    finally:
        body.closed = True
        trace.iterations.remove(body)
    if plan.abandoned is body:
        plan.abandoned = earlier
    return frame


def _index(index: SymbolicScalar, whole: Any) -> SymbolicScalar:
    index._range = whole
    return index


def _range_of(index: Any) -> range:
    if not isinstance(index, SymbolicScalar) or index._range is None:
        raise AscforgeError(f"{index!r} is not the index of a loop; pass the variable that loop() yields")
    return index._range


@operation
def is_loop_begin(scalar: SymbolicScalar) -> SymbolicScalar:
    return symbolic(scalar == _range_of(scalar)[0])


@operation
def is_loop_end(scalar: SymbolicScalar) -> SymbolicScalar:
    return symbolic(scalar == _range_of(scalar)[-1])


@operation
def cond(scalar: Any, file: str | None = None, lineno: int | None = None) -> bool:
    """The same as a bare `if`: a loop is divided where the answer changes."""
    return bool(scalar)


def _scalar(operand: Any) -> SymbolicScalar:
    if isinstance(operand, Tensor) and (operand.dim or operand.dtype.is_float):
        raise AscforgeError("it is for symbolic scalars; on tensors use minimum, maximum, amin or amax")
    return symbolic(operand, "an operand")


@operation
def min_(a: Any, b: Any) -> SymbolicScalar:
    return symbolic(_scalar(a).min(_scalar(b)))


@operation
def max_(a: Any, b: Any) -> SymbolicScalar:
    return symbolic(_scalar(a).max(_scalar(b)))


METHODS.update(min=min_, max=max_, as_variable=lambda element: None)


@operation
def ceildiv(a: Any, b: Any) -> SymbolicScalar:
    return symbolic(-(-symbolic(a, "an operand") // symbolic(b, "an operand")))
