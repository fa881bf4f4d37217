"""The time model: how long a lowered kernel would take. docs/timing.md gives the method and its error.

A kernel's time is its launch, plus the longer of its busiest core's time and the shared memories'.

- A *pipe* is one of a core's in-order units, such as MTE2 for loads or V for vector calls.
- A *global copy* moves bytes between global memory and a core (`accesses`). `memory` decides which of them
  *miss* L2 and so come from HBM, and `l2` follows what the cache holds. Stored bytes are *dirty* until they
  are *written back* to HBM. A load that *bypasses* L2 always comes from HBM.
- A *step* is one instruction on its pipe, with its cycles from the `CostTable` (`costs`, `vector_rates`,
  `banks`).
- An *outline* is a section cut down to steps and the loops around them. `unroll` turns it into one core's
  list of steps, with long loops cut short, and `timeline` plays that list.
- The *limit* is the time that no schedule could beat, and a kernel's *share* is the limit over its time.

`constants` holds each part's figures and sources, and `rates` what quick estimates share with the model.
"""

from ascforge.ir.timing.model import KernelTime, time_kernel, time_program
from ascforge.ir.timing.rates import core_load_rate, launch_us
from ascforge.ir.timing.timeline import PipeSpan

__all__ = ["KernelTime", "PipeSpan", "core_load_rate", "launch_us", "time_kernel", "time_program"]
