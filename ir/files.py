"""Whole-file reads and writes whose failures are messages."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ascforge.ir.errors import AscforgeError

_LFS_POINTER = b"version https://git-lfs"
_WAYS_OUT = {
    errno.ENOSPC: "free some space on that disk",
    errno.EDQUOT: "free some space, or have your quota raised",
    errno.EFBIG: "raise the limit on a file's size, or use another disk",
    errno.EROFS: "use a disk that can be written",
    **dict.fromkeys((errno.EACCES, errno.EPERM), "check the permissions of the path and of its folders"),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "raise the limit on open files"),
    errno.ENOMEM: "free some memory",
    **dict.fromkeys(
        (
            errno.ENOENT,
            errno.ENOTDIR,
            errno.EISDIR,
            errno.EEXIST,
            errno.ELOOP,
            errno.ENAMETOOLONG,
            errno.EINVAL,
        ),
        "check the path",
    ),
}


def describe_failure(error: OSError) -> str:
    """The system's reason, and a way out if one follows from it."""
    reason = (error.strerror or str(error)).lower()
    return f"{reason}; {_WAYS_OUT[error.errno]}" if error.errno in _WAYS_OUT else reason


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AscforgeError(f"cannot {action}: {describe_failure(error)}", str(path)) from error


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
