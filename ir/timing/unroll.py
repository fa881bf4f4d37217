"""Turns an outline into the steps that one core takes. A long loop becomes a few trips and a count."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from ascforge.ir.expr import CORE, Binary, Expr, Var, evaluate, variables
from ascforge.ir.kernel import If, Let, Loop
from ascforge.ir.timing.accesses import inline
from ascforge.ir.timing.outline import ControlFlow, Part, VaryingStep
from ascforge.ir.timing.timeline import PipeStep, Repeat, Steps

_CYCLE_TRIPS = 6
"""The trips in a window of a loop whose tails come round."""
_WEIGHED_WINDOWS = 24
_GOLDEN = (math.sqrt(5) - 1) / 2
"""Samples that are this share of a loop apart fall in step with no cycle."""
_FEWEST_COUPLED_TRIPS = 8
_RING_TRIPS = 12
"""After this many trips a ring of 2, 3 or 4 slots is back at the same slot."""
_LONGEST_PERIOD = 768
"""A longer cycle of trips is sampled and not played whole."""


class Cut(NamedTuple):
    """What can be left out of a long loop with cross-core flags, and of its partner in the other section."""

    loops: tuple[ControlFlow, ...]
    trips: int
    stride: int
    """The trips after which the loops repeat themselves. `trips` is a multiple of it."""


class Unroller:
    """`period` is the number of trips after which every buffer is back in its first slot.

    A loop with cross-core flags cannot be skipped by one core alone. `dropped` says how many trips to
    leave out of the middle of such loops, so that both sections leave out the same.
    """

    def __init__(self, core: int, period: int, dropped: Mapping[ControlFlow, int]) -> None:
        self.env = defaultdict(int, {CORE.name: core})  # an index loaded at run time counts as 0
        self.period, self.dropped = period, dropped

    def unroll(self, parts: list[Part]) -> list[PipeStep | Repeat]:
        steps: list[PipeStep | Repeat] = []
        env = self.env
        for part in parts:
            if isinstance(part, PipeStep):
                steps.append(part)
            elif isinstance(part, VaryingStep):
                key = tuple([env[a.name] if isinstance(a, Var) else evaluate(a, env) for a in part.arguments])
                steps.append(part.made.get(key) or part.made.setdefault(key, part.make(*key)))
            elif isinstance(part, Let):
                env[part.var.name] = evaluate(part.value, env)
            else:
                steps += self._flow(part)
        return steps

    def _flow(self, flow: ControlFlow) -> Steps:
        if isinstance(flow.head, If):
            return self.unroll(flow.body) if evaluate(flow.head.condition, self.env) else ()
        if flow.couples:
            return self._coupled(flow, flow.head)
        key = tuple([self.env[name] for name in flow.needs])
        if key not in flow.made:
            flow.made[key] = self._rolled(flow, flow.head)
        return flow.made[key]

    def _rolled(self, flow: ControlFlow, loop: Loop) -> Steps:
        """The first and last trips are often special, so they are always taken as they are."""
        count = evaluate(loop.count, self.env)
        window = math.lcm(self.period, _CYCLE_TRIPS) if flow.cyclic else self.period
        times, spare = divmod(count - 2, window)
        if times < 2:
            return self._trips(flow, loop, range(count))
        head = self._trips(flow, loop, range(1 + spare))
        if not flow.cyclic:
            picks: Iterable[int] = [times // 2]  # where trips that grow steadily are at their mean
        elif times <= _WEIGHED_WINDOWS:
            picks = range(times)
        else:
            picks = (int(n * _GOLDEN % 1 * times) for n in range(1, _WEIGHED_WINDOWS + 1))
        starts = (1 + spare + pick * window for pick in picks)
        windows = [self._trips(flow, loop, range(start, start + window)) for start in starts]
        return [*head, *_repeat_like(windows, times), *self._trips(flow, loop, [count - 1])]

    def _coupled(self, flow: ControlFlow, loop: Loop) -> Steps:
        count, dropped = evaluate(loop.count, self.env), self.dropped.get(flow, 0)
        half = (count - dropped) // 2
        return self._trips(flow, loop, [*range(half), *range(half + dropped, count)])

    def _trips(self, flow: ControlFlow, loop: Loop, trips: Iterable[int]) -> list[PipeStep | Repeat]:
        steps: list[PipeStep | Repeat] = []
        for trip in trips:
            self.env[loop.var.name] = trip
            steps += self.unroll(flow.body)
        return steps


def _repeat_like(windows: Sequence[Steps], times: int) -> list[Repeat]:
    """`times` windows with as much work as the average one, mixed from the two that are nearest to it."""
    if len(windows) == 1:
        return [Repeat(windows[0], times)]
    by_work = [(_work(window), window) for window in windows]
    mean, nearest = statistics.mean(work for work, _ in by_work), itemgetter(0)
    less, light = max((x for x in by_work if x[0] <= mean), key=nearest)
    more, heavy = min((x for x in by_work if x[0] >= mean), key=nearest)
    heavies = math.ceil(times * (mean - less) / (more - less)) if more > less else 0
    return [x for x in (Repeat(light, times - heavies), Repeat(heavy, heavies)) if x.times > 0]


def _work(steps: Steps) -> float:
    return sum(step.times * _work(step.body) if isinstance(step, Repeat) else step.cycles for step in steps)


def find_cuts(sections: Sequence[tuple[int, list[Part]]]) -> list[Cut]:
    """Of each section, the core that is timed and its outline.

    Partners may differ by a few trips, as software pipelining makes them. Sections whose long loops do not
    pair off get no cuts, and are played whole.
    """
    long = [list(_long_coupled_loops(parts, defaultdict(int, {CORE.name: core}))) for core, parts in sections]
    if len(set(map(len, long))) > 1:
        return []
    cuts = []
    for partners in zip(*long, strict=True):
        loops, counts, conditions = zip(*partners, strict=True)
        if max(counts) - min(counts) > _FEWEST_COUPLED_TRIPS:
            return []
        stride = _stride([condition for found in conditions for condition in found])
        if (strides := (min(counts) - _FEWEST_COUPLED_TRIPS) // stride - 1) > 0:
            cuts.append(Cut(loops, strides * stride, stride))
    return cuts


def _long_coupled_loops(
    parts: list[Part], env: dict[str, int]
) -> Iterator[tuple[ControlFlow, int, list[Expr]]]:
    """The outermost ones, each with its trips and the conditions in it."""
    for part in parts:
        if isinstance(part, Let):
            env[part.var.name] = evaluate(part.value, env)
        elif isinstance(part, ControlFlow) and part.couples:
            if isinstance(part.head, If):
                if evaluate(part.head.condition, env):
                    yield from _long_coupled_loops(part.body, env)
            elif (trips := evaluate(part.head.count, env)) >= _FEWEST_COUPLED_TRIPS + 2 * _RING_TRIPS:
                known: dict[str, Expr] = {**env, part.head.var.name: part.head.var}
                yield part, trips, list(_decisions(part.body, known))


def _decisions(parts: list[Part], known: dict[str, Expr]) -> Iterator[Expr]:
    """The conditions of the branches, in terms of the loop's index."""
    for part in parts:
        if isinstance(part, Let):
            known[part.var.name] = inline(part.value, known)
        elif isinstance(part, ControlFlow) and isinstance(part.head, If):
            yield inline(part.head.condition, known)
            yield from _decisions(part.body, known)


def _stride(conditions: Sequence[Expr]) -> int:
    """A nest that is flattened into one loop has branches that come round, and some that follow a trend.

    Half of a stride is sampled at each end of the loop, so each half must hold whole periods.
    """
    if not (periods := sorted({period for condition in conditions for period in _periods(condition)})):
        return _RING_TRIPS
    half = _RING_TRIPS // 2
    for period in periods:
        if (longer := math.lcm(half, period)) > _LONGEST_PERIOD:
            return 2 * half * max(_LONGEST_PERIOD // half, 1)
        half = longer
    return 2 * half


def _periods(expr: Expr) -> set[int]:
    """Those of its quotients and remainders. `step / 8 % 3` changes every 8 trips, and repeats after 24."""
    if not isinstance(expr, Binary):
        return set()
    inner = _periods(expr.left)
    if expr.op in "/%" and variables(expr.left) and not variables(expr.right):
        return inner | {max(inner, default=1) * evaluate(expr.right, {})}
    return inner | _periods(expr.right)
