"""Replaces some files of a folder, all or none, even if the process is killed halfway.

New files are written to the staging folder's new/. A journal of their digests is written next, then the old
files move to old/ and the new ones take their places. Deleting the journal commits the change. Whoever finds
a journal puts the old files back.
"""

import json
import os
import shutil
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from ascforge.codegen.manifest import MANIFEST, Content, digest, file_digest

STAGING = ".ascforge-staging"
_JOURNAL = f"{STAGING}/journal.json"
_ENTRY_POINTS = ("CMakeLists.txt", MANIFEST)
"""A folder is built through the one and run through the other. They leave first and come back last, so a
mixture of two builds can be neither built nor run."""


def replace_files(folder: Path, changed: Mapping[str, Content], obsolete: Sequence[str]) -> None:
    """No file of `changed` may already hold its new content. The caller holds the folder's lock."""
    old, new = folder / STAGING / "old", folder / STAGING / "new"
    others = [path for path in changed if path not in _ENTRY_POINTS]
    try:
        for path, content in changed.items():
            if isinstance(content, bytes):
                _with_parents(new / path).write_bytes(content)
            else:
                content.write(_with_parents(new / path))
        journal = {path: digest(path, content) for path, content in changed.items()}
        with _uninterrupted():
            _with_parents(folder / _JOURNAL).write_text(json.dumps(journal))
            for path in (*_ENTRY_POINTS, *obsolete, *others):
                if os.path.lexists(folder / path):
                    (folder / path).replace(_with_parents(old / path))
            for path in (*others, *_ENTRY_POINTS):
                ((new if path in changed else old) / path).replace(_with_parents(folder / path))
            (folder / _JOURNAL).unlink()
    finally:
        roll_back(folder)


def roll_back(folder: Path) -> None:
    """Undoes a replacement that was not committed. It may be killed and repeated too.

    A file that the user has changed or made since then stays.
    """
    old = folder / STAGING / "old"
    if (folder / _JOURNAL).is_file() and not (old.is_symlink() or old.parent.is_symlink()):
        with suppress(ValueError, TypeError):  # the journal was cut short, so nothing had moved yet
            journal = {**json.loads((folder / _JOURNAL).read_bytes())}
            for path in sorted(journal, key=lambda path: path not in _ENTRY_POINTS):
                if is_inside(folder, path) and file_digest(folder, path) == journal[path]:
                    (folder / path).unlink()
        moved = [file.relative_to(old).as_posix() for file in old.rglob("*") if not file.is_dir()]
        for path in sorted(moved, key=lambda path: path in _ENTRY_POINTS):
            if not os.path.lexists(folder / path):
                (old / path).replace(_with_parents(folder / path))
        (folder / _JOURNAL).unlink()
    shutil.rmtree(folder / STAGING, ignore_errors=True)


def is_inside(folder: Path, path: str) -> bool:
    """A manifest or a journal is data, and must not point us at a file elsewhere."""
    plain = path.isprintable() and not {"..", "/", STAGING} & set(PurePosixPath(path).parts)
    return (
        plain and os.path.isfile(folder / path) and (folder / path).resolve().is_relative_to(folder.resolve())
    )


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Puts off Ctrl-C, a CI runner's SIGTERM and a closed terminal's SIGHUP until the block ends."""
    caught: list[int] = []
    with ExitStack() as stack:
        with suppress(ValueError):  # only the main thread may set handlers
            for number in (s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")):
                earlier = signal.signal(number, lambda number, _: caught.append(number))
                stack.callback(signal.signal, number, earlier)
        yield
    if caught:
        signal.raise_signal(caught[0])
