"""Finds races and flag faults in the traces of one launch, whichever backend recorded them.

A *trace* is the accesses, flags and barriers of some cores, in program order. A *cluster* is the cores that
can signal each other: one core alone, or a cube core and its two vector cores. Vector clocks give the order
that the flags guarantee, and a *race* is two accesses to one byte, one of them a write, that it leaves open.
"""

from collections.abc import Sequence

from ascforge.runtime.checks.order import order_steps
from ascforge.runtime.checks.races import check_races
from ascforge.runtime.checks.trace import Trace


def check_launch(kernel: str, traces: Sequence[Trace], *, queue_style: bool = False) -> None:
    """Raises `KernelError` of kind "race", "deadlock", "unpaired flag", "double set" or "event id".

    With `queue_style`, a flag within a core may be set again as soon as its wait has been issued.
    Generated kernels never do that. The vendor's `TQue` does, since it reuses an id after each `DeQue`.
    """
    groups = order_steps(kernel, traces)
    check_races(groups)
    for group in groups:
        if faults := group.overruns + ([] if queue_style else group.hazards):
            raise faults[0]
