"""Keeps a result from taking the place of the user's own files.

A model may be code that opens any file, so those that it is read from are found by watching.
"""

import functools
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ascforge.ir.errors import AscforgeError

_NEVER_A_RESULT = (".onnx", ".onnx_data", ".data", ".pt2", ".py", ".pb", ".bin", ".cpp", ".h", ".asc")
_ARRAY_FILES = (".npz", ".npy", ".safetensors")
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


def check_result_paths(
    outputs: Iterable[Path | None], sources: Collection[object], *, arrays: bool = False
) -> None:
    """A slip of the hand, such as `--junit *.onnx`, must not put a result in place of the user's work."""
    foreign = _NEVER_A_RESULT if arrays else _NEVER_A_RESULT + _ARRAY_FILES
    taken = set()
    for output in filter(None, outputs):
        if os.path.isdir(output):
            raise AscforgeError("this is a folder; name a file in it", str(output))
        if any(_reads(Path(source), output) for source in sources if isinstance(source, str | Path)):
            raise AscforgeError("this command reads that file; write to another", str(output))
        if output.suffix.lower() in foreign:
            usual = ".npz, .npy or .safetensors" if arrays else ".html, .xml or .json"
            raise AscforgeError(
                f"the result is no {output.suffix} file; end its name in {usual}", str(output)
            )
        if os.path.realpath(output) in taken:
            raise AscforgeError("two options write this file; give each its own", str(output))
        taken.add(os.path.realpath(output))


def _reads(source: Path, output: Path) -> bool:
    """A folder of arrays may hold a run's output_N.npy beside its inputs."""
    with suppress(OSError, ValueError):
        if not source.is_dir():
            return output.samefile(source)
        is_input = output.suffix.lower() == ".npy" and not output.name.startswith("output_")
        return is_input and output.exists() and output.parent.samefile(source)
    return False
