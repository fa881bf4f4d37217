"""Times calls and processes."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import click

Result = TypeVar("Result")
_SUITE = Path(__file__).parent


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_bytes: int = 0

    def seconds(self, digits: int = 2) -> str:
        return f"{self.wall:.{digits}f} ({self.cpu:.{digits}f})"

    def megabytes(self) -> str:
        return f"{self.peak_bytes / 1e6:,.0f}"


def time_call(function: Callable[[], Result]) -> tuple[Result, Cost]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = function()
    return result, Cost(time.perf_counter() - wall, time.process_time() - cpu)


def best_of(repeats: int, function: Callable[[], object]) -> Cost:
    return min(time_call(function)[1] for _ in range(repeats))


def time_module(
    module: str, arguments: Sequence[str], environment: Mapping[str, str] | None = None
) -> tuple[str, Cost]:
    """What `python -m module` prints, and its cost with that of the processes it starts."""
    search_path = os.pathsep.join(filter(None, [str(_SUITE.parent), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": search_path, **(environment or {})}
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "cost.json")
        watch = [sys.executable, "-m", "suite.stopwatch", str(figures)]
        command = [sys.executable, "-m", module, *arguments]
        done = subprocess.run([*watch, *command], cwd=folder, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise click.ClickException(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        return done.stdout, Cost(*json.loads(figures.read_text()))


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}, "
        f"Python {platform.python_version()}, at a load average of {os.getloadavg()[0]:.1f}"
    )
