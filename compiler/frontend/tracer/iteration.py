"""One symbolic iteration, which stands for all those of a loop, and the plan of which loops are rolled.

Rolling is speculative. When a loop turns out not to roll, the plan records why, and the function is traced
again from the start.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NoReturn

import numpy as np

from ascforge.compiler.frontend.tracer.state import TraceScope
from ascforge.ir.dtypes import Array

MAX_UNROLLED = 1024
"""Iterations in one function, over all its loops."""
MAX_RUNS = 8192
"""Of loop bodies in one function, where they are run only as a check and add nothing to the kernels."""
_MAX_CUTS = 4


class Retrace(BaseException):
    """Not an Exception, so that no handler in user code swallows it."""


class NeedsValues(Retrace):
    """A bound, an offset or a branch depends on these integer arguments, which must become constants."""

    def __init__(self, names: Sequence[str], where: str) -> None:
        self.names, self.where = names, where


@dataclass
class LoopPlan:
    """Loops are known by their place in the code."""

    unroll_all: str | None = None
    """The reason, if no loop may roll."""
    limit: int = MAX_UNROLLED
    unrolled: dict[Hashable, str] = field(default_factory=dict)
    """With the reason."""
    cuts: defaultdict[tuple[Hashable, range], set[int]] = field(default_factory=lambda: defaultdict(set))
    """The trips at which a loop is divided into parts that are rolled separately."""
    attempts: Counter[Hashable] = field(default_factory=Counter)
    abandoned: "Iteration | None" = None
    """An iteration that `break` or `return` left."""
    may_nest: bool = True
    """Whether a loop that does not roll may become one op, with those inside it (nest.py)."""
    outermost: dict[Hashable, Hashable] = field(default_factory=dict)
    """For each rolled loop, the outermost one that was running."""
    nests: set[Hashable] = field(default_factory=set)
    """The loops to try that with, apart from the unrolled ones."""
    divided: set[Hashable] = field(default_factory=set)
    """Those in which a loop was cut into single trips. They become one op only if they carry a value."""
    not_nested: dict[Hashable, str] = field(default_factory=dict)
    """With the reason."""
    plain: set[tuple[Hashable, Hashable]] = field(default_factory=set)
    """Each nest, with a loop that is unrolled inside it."""
    kept: defaultdict[Hashable, set[int]] = field(default_factory=lambda: defaultdict(set))
    """For each nest, the slots that are read after it. The others are dropped."""
    loaded: frozenset[str] = frozenset()
    """The integer arguments whose elements a nest reads at run time."""
    not_loaded: str | None = None
    """A note on why not, once that has been tried."""

    def why_unrolled(self, site: Hashable) -> str | None:
        reason = self.unroll_all or self.unrolled.get(site)
        further = self.not_nested.get(self.outermost.get(site))
        if reason and further and further != reason:
            return f"{reason}; it cannot be one kernel because {further}"
        return reason

    def needs_nest(self, site: Hashable) -> bool:
        return site in self.nests or site in self.unrolled

    def wants_nest(self, site: Hashable) -> bool:
        wanted = self.needs_nest(site) or site in self.divided
        return wanted and self.may_nest and not self.unroll_all and site not in self.not_nested

    def parts(self, site: Hashable, indices: range) -> list[range]:
        edges = sorted({0, len(indices), *self.cuts[site, indices]})
        return [indices[start:stop] for start, stop in pairwise(edges)]


@dataclass(eq=False)
class Iteration(TraceScope):
    plan: LoopPlan
    site: Hashable
    whole: range
    indices: range
    """The part of the loop that this stands for."""
    depth: int

    @property
    def trips(self) -> int:
        return len(self.indices)

    @property
    def counts(self) -> Mapping[str, int]:
        """If its count is a run-time size: that, by the name of the size that stands for the trip."""
        return {}

    def index_values(self) -> Array:
        return np.arange(self.indices.start, self.indices.stop, self.indices.step)

    def check_open(self) -> None:
        if self.closed:
            self.unroll("a value made in one iteration is used outside it")

    def unroll(self, reason: str) -> NoReturn:
        self.plan.unrolled.setdefault(self.site, reason)
        self.plan.nests.add(self.plan.outermost[self.site])
        raise Retrace

    def cut(self, trips: Sequence[int], reason: str) -> NoReturn:
        """Divides the loop before each of these trips, or unrolls it if that is no better."""
        self.plan.attempts[self.site] += 1
        if max(len(trips), self.plan.attempts[self.site]) > _MAX_CUTS:
            self.unroll(reason)
        self.plan.cuts[self.site, self.whole].update(self.whole.index(self.indices[trip]) for trip in trips)
        if len(self.plan.parts(self.site, self.whole)) == len(self.whole):
            self.plan.divided.add(self.plan.outermost[self.site])
        raise Retrace
