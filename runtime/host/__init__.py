"""The host backend: emitted source, built for this CPU against our own AscendC header."""

from ascforge.runtime.host.run import run_host
from ascforge.runtime.host.sources import host_files

__all__ = ["host_files", "run_host"]
