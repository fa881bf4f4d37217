"""Whole-file reads and writes whose failures are messages."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ascforge.ir.errors import AscforgeError

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = (error.strerror or str(error)).lower()
        raise AscforgeError(f"cannot {action}: {reason}; check the path", str(path)) from error


def read_bytes(path: Path) -> bytes:
    with explained("read this file", path):
        content = path.read_bytes()
    if content.startswith(_LFS_POINTER):
        raise AscforgeError("this is a Git LFS pointer, not the file itself; run 'git lfs pull'", str(path))
    return content


def write_whole(path: Path, content: bytes) -> None:
    """An earlier file stays as it was until the new one is complete."""
    with explained("write this file", path):
        if path.exists() and not path.is_file():  # a pipe or /dev/null must not be replaced
            path.write_bytes(content)
            return
        real = Path(os.path.realpath(path))
        real.parent.mkdir(parents=True, exist_ok=True)
        partial = real.with_name(f".ascforge-{os.getpid()}.partial")
        try:
            partial.write_bytes(content)
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)
