"""Finds the files that a model is read from. It may be code that opens any, so we watch and do not ask."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_opened: ContextVar[set[Path] | None] = ContextVar("opened", default=None)


@contextmanager
def files_read() -> Iterator[set[Path]]:
    """Collects each file that this thread opens through Python within the block."""
    _install_hook()
    opened: set[Path] = set()
    token = _opened.set(opened)
    try:
        yield opened
    finally:
        _opened.reset(token)
        if (outer := _opened.get()) is not None:
            outer |= opened


@functools.cache
def _install_hook() -> None:
    """Python has no way to remove one."""
    sys.addaudithook(_note_open)


def note_read(path: Path) -> None:
    """For a file that is part of the model, whether or not it gets opened."""
    if (opened := _opened.get()) is not None:
        opened.add(path.absolute())


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        with suppress(TypeError, OSError):  # a descriptor, or a working directory that is gone
            note_read(Path(os.fsdecode(arguments[0])))
