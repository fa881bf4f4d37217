"""PyPTO's control flow.

The graph has no loops. A `loop` runs its body on a symbolic index, and if the iterations prove to be the
same ops on consecutive blocks, the body is recorded once for whole tensors. Other loops are unrolled.
"""

import math
from collections.abc import Generator, Iterator
from types import FrameType
from typing import Any

import numpy as np

from ascforge.compiler.frontend.tracer.access import write
from ascforge.compiler.frontend.tracer.body import Body
from ascforge.compiler.frontend.tracer.iteration import LoopPlan
from ascforge.compiler.frontend.tracer.operation import operation
from ascforge.compiler.frontend.tracer.options import ignore
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar, as_int, symbolic
from ascforge.compiler.frontend.tracer.state import Trace, current, user_call, user_frame, user_location
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.ir.errors import AscforgeError

MAX_UNROLLED = 1024
"""Iterations in one function, over all its loops."""
MAX_TRIPS = 2**24
"""Of a nest of rolled loops."""


def loop(
    *bounds: Any,
    name: str | None = None,
    idx_name: str | None = None,
    unroll_list: Any = None,
    submit_before_loop: bool = False,
    parallel: bool = False,
) -> Iterator[SymbolicScalar]:
    """`loop(stop)` or `loop(start, stop, step=1)`."""
    with user_call("loop"):
        numbers = [as_int(bound, "a bound") for bound in bounds]
        if not 1 <= len(numbers) <= 3 or numbers[2:] == [0]:
            raise AscforgeError(
                f"{numbers} is no range; give a stop, or a start, a stop and a step other than 0"
            )
    ignore("loop", unroll_list=unroll_list, submit_before_loop=submit_before_loop, parallel=parallel)
    frame = user_frame()
    return _iterate(current(), range(*numbers), frame, (frame.f_code, frame.f_lasti), user_location())


def loop_unroll(*bounds: Any, **options: Any) -> Iterator[tuple[SymbolicScalar, int]]:
    """Yields the index and an unroll factor, which is 1 because the compiler chooses the tiles."""
    return ((index, 1) for index in loop(*bounds, **options))


def _iterate(trace: Trace, whole: range, frame: FrameType, site: Any, where: str) -> Iterator[SymbolicScalar]:
    plan = trace.plan
    if plan is None or site in plan.unrolled:
        _count_unrolled(
            trace, len(whole), plan.unrolled[site] if plan else "it is outside a jit function", where
        )
        yield from (_index(SymbolicScalar(value), whole) for value in whole)
        return
    for part in plan.parts(site, whole):
        if len(part) == 1:
            yield _index(SymbolicScalar(part[0]), whole)
            continue
        if len(part) * math.prod(outer.trips for outer in trace.iterations) > MAX_TRIPS:
            raise AscforgeError(
                f"the loop makes over {MAX_TRIPS:,} trips; use larger blocks", f"{where}: loop"
            )
        # The body runs twice, which shows whether one iteration leaves anything behind for the next.
        first, second = (Body(plan, site, whole, part, len(trace.iterations)) for _ in range(2))
        state = yield from _run(trace, plan, first, frame)
        if state != (yield from _run(trace, plan, second, frame)) or not _repeats(first, second):
            first.unroll("its iterations differ")
        if not first.writes:
            first.unroll("it writes no blocks")
        builder = trace.builder
        for done, value in zip(first.writes, first.lift(builder), strict=True):
            with builder.at(done.origin):
                write(done.tensor, [span.start for span in done.sweep.box], value)


def _run(
    trace: Trace, plan: LoopPlan, body: Body, frame: FrameType
) -> Generator[SymbolicScalar, None, object]:
    """Runs the body once, and returns the plain Python state that it leaves."""
    indices = body.indices
    values = np.arange(indices.start, indices.stop, indices.step).reshape((-1,) + (1,) * body.depth)
    trace.iterations.append(body)
    earlier, plan.abandoned = plan.abandoned, plan.abandoned or body
    try:
        yield _index(SymbolicScalar._varying(values, frozenset([body])), body.whole)
    finally:
        body.closed = True
        trace.iterations.remove(body)
    if plan.abandoned is body:
        plan.abandoned = earlier
    return {
        name: len(value) if isinstance(value, list) else repr(value)
        for name, value in frame.f_locals.items()
        if isinstance(value, int | float | str | list | SymbolicScalar)
    }


def _repeats(first: Body, second: Body) -> bool:
    pairs = zip(first.writes, second.writes, strict=False)
    return len(first.writes) == len(second.writes) and all(a.repeats(b) for a, b in pairs)


def _index(index: SymbolicScalar, whole: range) -> SymbolicScalar:
    index._range = whole
    return index


def _count_unrolled(trace: Trace, trips: int, reason: str, where: str) -> None:
    trace.unrolled = trips + (trace.unrolled if trace.scope else 0)
    if trace.unrolled > MAX_UNROLLED:
        raise AscforgeError(
            f"it must be unrolled because {reason}, which makes {trace.unrolled:,} iterations, "
            f"over the limit of {MAX_UNROLLED:,}; use larger blocks, or ops on whole tensors",
            f"{where}: loop",
        )
    trace.note(f"{where}: the loop is unrolled because {reason}")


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
    if isinstance(operand, Tensor):
        raise AscforgeError("it is for symbolic scalars; on tensors use minimum, maximum, amin or amax")
    return symbolic(operand, "an operand")


@operation
def min_(a: Any, b: Any) -> SymbolicScalar:
    return symbolic(_scalar(a).min(_scalar(b)))


@operation
def max_(a: Any, b: Any) -> SymbolicScalar:
    return symbolic(_scalar(a).max(_scalar(b)))


@operation
def ceildiv(a: Any, b: Any) -> SymbolicScalar:
    return symbolic(-(-symbolic(a, "an operand") // symbolic(b, "an operand")))
