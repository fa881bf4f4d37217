"""Renames that all happen or all are undone, even if this process is killed between two of them.

This file also runs alone, as the watcher, and so imports nothing of ascforge.
"""

import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

Renames = Sequence[tuple[bytes, bytes]]


def rename_all(renames: Sequence[tuple[Path, Path]], staging: Path, locks: Sequence[int]) -> None:
    """No rename may overwrite a file. After a kill, `locks` stay held until `staging` is cleared away."""
    plan = [(os.fsencode(source), os.fsencode(destination)) for source, destination in renames]
    for _, destination in renames:
        destination.parent.mkdir(parents=True, exist_ok=True)
    with _watched(plan, os.fsencode(staging), locks):
        try:
            for source, destination in renames:
                source.replace(destination)
        except BaseException:
            _undo(plan)
            raise


def _undo(plan: Renames) -> None:
    """Where the files lie tells how far the renames got."""
    for source, destination in reversed(plan):
        if os.path.lexists(destination) and not os.path.lexists(source):
            os.replace(destination, source)


@contextmanager
def _watched(plan: Renames, staging: bytes, locks: Sequence[int]) -> Iterator[None]:
    """The watcher has a session of its own, since `timeout` and shells kill a whole process group."""
    with ExitStack() as stack:
        with suppress(OSError):  # the renames are still worth doing where no process can be started
            command = [sys.executable or "", "-I", "-S", __file__]
            watcher = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=locks, start_new_session=True)
            stack.callback(watcher.communicate)
            stack.callback(watcher.kill)
            assert watcher.stdin is not None
            pickle.dump((plan, staging), watcher.stdin)
            watcher.stdin.flush()
        yield


def _watch() -> None:
    """A parent that lives ends this process before it closes the pipe, so the pipe's end is its death."""
    try:
        plan, staging = pickle.loads(sys.stdin.buffer.read())
    except (EOFError, pickle.UnpicklingError):  # it died before the first rename
        return
    _undo(plan)
    shutil.rmtree(staging, ignore_errors=True)


if __name__ == "__main__":
    _watch()
