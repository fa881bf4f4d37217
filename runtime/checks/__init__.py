"""Finds races and flag faults in the traces of one launch, whichever backend recorded them."""

from collections.abc import Sequence

from ascforge.runtime.checks.order import order_steps
from ascforge.runtime.checks.races import check_races
from ascforge.runtime.checks.trace import Trace


def check_launch(kernel: str, traces: Sequence[Trace]) -> None:
    """Raises `KernelError` of kind "race", "deadlock", "unpaired flag", "double set" or "event id"."""
    cohorts = order_steps(kernel, traces)
    check_races(cohorts)
    for cohort in cohorts:
        if cohort.hazards:
            raise cohort.hazards[0]
