"""Turns an outline into the steps that one core takes. A long loop becomes a few trips and a count."""

import math
from collections import defaultdict
from collections.abc import Iterable

from ascforge.ir.expr import CORE, Var, evaluate
from ascforge.ir.kernel import If, Let, Loop
from ascforge.ir.timing.outline import Part, Region, VaryingStep
from ascforge.ir.timing.timeline import PipeStep, Repeat, Steps

COUPLED_STRIDE = 12
"""Trips are left out in multiples of this, which keeps the turn of a ring of 2, 3 or 4 slots."""
_CYCLE_TRIPS = 6
"""How many trips stand for a loop whose tails come round."""


class Unroller:
    """`period` is the number of trips after which every buffer is back in its first slot.

    An outermost loop with cross-core flags cannot be skipped by one core alone. It is cut to about
    `coupled_trips` trips instead, and `dropped` says how many were left out.
    """

    def __init__(self, core: int, period: int, coupled_trips: int) -> None:
        self.env = defaultdict(int, {CORE.name: core})  # an index loaded at run time counts as 0
        self.period, self.coupled_trips = period, coupled_trips
        self.dropped = 0
        self.inside_coupled = False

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
                steps += self._scope(part)
        return steps

    def _scope(self, scope: Region) -> Steps:
        if isinstance(scope.head, If):
            return self.unroll(scope.body) if evaluate(scope.head.condition, self.env) else ()
        if scope.couples:
            return self._coupled(scope, scope.head)
        key = tuple([self.env[name] for name in scope.needs])
        if key not in scope.made:
            scope.made[key] = self._rolled(scope, scope.head)
        return scope.made[key]

    def _rolled(self, scope: Region, loop: Loop) -> Steps:
        """The first and last trips are often special, so they are always taken as they are."""
        count = evaluate(loop.count, self.env)
        window = math.lcm(self.period, _CYCLE_TRIPS) if scope.cyclic else self.period
        times, spare = divmod(count - 2, window)
        if times < 2:
            return self._trips(scope, loop, range(count))
        head = self._trips(scope, loop, range(1 + spare))
        middle = self._trips(scope, loop, range(1 + spare, 1 + spare + window))
        return [*head, Repeat(middle, times), *self._trips(scope, loop, [count - 1])]

    def _coupled(self, scope: Region, loop: Loop) -> Steps:
        count, outermost = evaluate(loop.count, self.env), not self.inside_coupled
        dropped = max(count - self.coupled_trips, 0) // COUPLED_STRIDE * COUPLED_STRIDE if outermost else 0
        self.dropped = max(self.dropped, dropped)
        half = (count - dropped) // 2
        self.inside_coupled = True
        steps = self._trips(scope, loop, [*range(half), *range(half + dropped, count)])
        self.inside_coupled = not outermost
        return steps

    def _trips(self, scope: Region, loop: Loop, trips: Iterable[int]) -> list[PipeStep | Repeat]:
        steps: list[PipeStep | Repeat] = []
        for trip in trips:
            self.env[loop.var.name] = trip
            steps += self.unroll(scope.body)
        return steps
