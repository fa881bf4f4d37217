"""Finds races and flag faults in the traces of one launch, whichever backend recorded them."""

from collections.abc import Sequence

from ascforge.runtime.checks.order import order_steps
from ascforge.runtime.checks.races import check_races
from ascforge.runtime.checks.trace import Trace


def check_launch(kernel: str, traces: Sequence[Trace], *, queue_style: bool = False) -> None:
    """Raises `KernelError` of kind "race", "deadlock", "unpaired flag", "double set" or "event id".

    With `queue_style`, a flag within a core may be set again as soon as its wait has been issued.
    Generated kernels never do that. The vendor's `TQue` does, since it reuses an id after each `DeQue`.
    """
    cohorts = order_steps(kernel, traces)
    check_races(cohorts)
    for cohort in cohorts:
        if faults := cohort.overruns + ([] if queue_style else cohort.hazards):
            raise faults[0]
