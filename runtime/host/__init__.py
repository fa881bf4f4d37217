"""The host backend: emitted source, built for this CPU against our own AscendC header.

The kernels are linked into one program, the *runner*, which runs as a child process and maps a file as global
memory. It executes each core of a launch in turn and returns a *recording* of their accesses and flags, which
the race checker reads as it does the tile runtime's traces.
"""

from ascforge.runtime.host.build import host_files
from ascforge.runtime.host.run import run_host

__all__ = ["host_files", "run_host"]
