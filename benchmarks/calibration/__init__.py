"""Measured kernels rebuilt in the kernel IR, to fit the time model and to measure its error.

`rebuild(find_row("add-a2-case6")).time()` times a vendor's schedule with our model.
"""

from .rows import Row, find_row, load_rows, rebuild

__all__ = ["Row", "find_row", "load_rows", "rebuild"]
