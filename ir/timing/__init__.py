"""Modelled times of lowered kernels. docs/timing.md gives the method and its error."""

from ascforge.ir.timing.model import KernelTime, time_kernel, time_program
from ascforge.ir.timing.timeline import PipeSpan

__all__ = ["KernelTime", "PipeSpan", "time_kernel", "time_program"]
