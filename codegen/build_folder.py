"""Writes a build folder without losing anything of the user's, and tells whether one is stale."""

import difflib
import json
import os
import shutil
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from ascforge.codegen.manifest import MANIFEST, WEIGHTS, digest
from ascforge.codegen.renames import rename_all
from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import explained

STAGING = ".ascforge-staging"
_LISTED_FILES = 5
_ENTRY_POINTS = ("CMakeLists.txt", MANIFEST)
"""A folder is built through the one and run through the other."""


def save_folder(folder: Path, files: Mapping[str, bytes], *, force: bool = False) -> None:
    """Writes what has changed to a staging folder, and only then renames it all into place."""
    with explained("write the build folder", folder), _claimed(folder) as locks:
        # A run that was killed along with its watcher may have got halfway.
        ours = _recorded(folder) | _recorded(folder / STAGING / "old") | _recorded(folder / STAGING / "new")
        changed = [path for path, content in files.items() if not _holds(folder, path, content)]
        obsolete = sorted({path for path, _ in ours if path not in files and _is_inside(folder, path)})
        _refuse_to_lose(folder, [*changed, *obsolete], ours, force)
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        if not changed and not obsolete:
            return
        try:
            for path in changed:
                _with_parents(folder / STAGING / "new" / path).write_bytes(files[path])
            with _uninterrupted():
                rename_all(_swap(folder, changed, obsolete), folder / STAGING, locks)
        finally:
            shutil.rmtree(folder / STAGING, ignore_errors=True)


def stale_files(folder: Path, files: Mapping[str, bytes]) -> dict[str, str]:
    """A unified diff for each file that compiling would change."""
    with explained("read the build folder", folder), locked(folder):
        if not (folder / MANIFEST).exists():
            return {MANIFEST: f"{folder / MANIFEST} is missing, so there is no build to compare with\n"}
        obsolete = {path for path, _ in _recorded(folder) if path not in files and _is_inside(folder, path)}
        stale = [path for path, content in files.items() if not _holds(folder, path, content)]
        # The weights need not be committed, since the manifest holds their digest.
        stale = [path for path in stale if path != WEIGHTS or (folder / path).exists()]
        return {path: _difference(folder, path, files.get(path)) for path in [*stale, *sorted(obsolete)]}


def _recorded(folder: Path) -> set[tuple[str, str]]:
    """The path and digest of each file that the folder's manifest says we wrote, itself included."""
    try:
        content = (folder / MANIFEST).read_bytes()
        manifest = json.loads(content)
        recorded = {(MANIFEST, digest(MANIFEST, content)), *manifest["files"].items()}
        return recorded if "kernels" in manifest else set()
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()


def _is_inside(folder: Path, path: str) -> bool:
    """A manifest is data, and must not point us at a file elsewhere."""
    plain = path.isprintable() and not {"..", "/", STAGING} & set(PurePosixPath(path).parts)
    return (
        plain and os.path.isfile(folder / path) and (folder / path).resolve().is_relative_to(folder.resolve())
    )


def _holds(folder: Path, path: str, content: bytes) -> bool:
    return (folder / path).is_file() and digest(path, (folder / path).read_bytes()) == digest(path, content)


def _refuse_to_lose(folder: Path, paths: list[str], ours: set[tuple[str, str]], force: bool) -> None:
    for path in paths:
        if (folder / path).is_dir():
            raise AscforgeError("this is a folder, and the build needs the name; move it", str(folder / path))
        for parent in PurePosixPath(path).parents:
            if (folder / parent).is_file():
                raise AscforgeError(
                    "this is a file, and the build needs a folder; move it", str(folder / parent)
                )
    present = [path for path in paths if (folder / path).exists()]
    theirs = [path for path in present if (path, digest(path, (folder / path).read_bytes())) not in ours]
    if theirs and not force:
        if MANIFEST in theirs:
            raise AscforgeError(
                "this is damaged or not ascforge's, so its files cannot be told from yours; "
                "restore it, choose another folder, or overwrite with --force",
                str(folder / MANIFEST),
            )
        more = f" and {len(theirs) - _LISTED_FILES} more" if len(theirs) > _LISTED_FILES else ""
        raise AscforgeError(
            f"compiling would lose what was edited by hand or not written by ascforge: "
            f"{', '.join(theirs[:_LISTED_FILES])}{more}; choose another folder, or overwrite with --force",
            str(folder),
        )


def _swap(folder: Path, changed: list[str], obsolete: list[str]) -> list[tuple[Path, Path]]:
    """The entry points leave first and come back last, so a mixture can be neither built nor run."""
    old, new = folder / STAGING / "old", folder / STAGING / "new"
    others = [path for path in changed if path not in _ENTRY_POINTS]
    leaving = [path for path in (*_ENTRY_POINTS, *obsolete, *others) if os.path.lexists(folder / path)]
    renames = [(folder / path, old / path) for path in leaving]
    renames += [
        ((new if path in changed else old) / path, folder / path) for path in (*others, *_ENTRY_POINTS)
    ]
    return renames


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def _claimed(folder: Path) -> Iterator[list[int]]:
    """Makes the folder if need be, and keeps other runs out of it."""
    if folder.exists() and not folder.is_dir():
        raise AscforgeError("this is a file, and a build needs a folder; choose another path", str(folder))
    with ExitStack() as stack:
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_if_empty, folder)
        yield stack.enter_context(locked(folder))


@contextmanager
def locked(folder: Path) -> Iterator[list[int]]:
    """Waits for a compile into the folder, or the undoing of one, to end. Gives the lock's descriptors."""
    descriptors = []
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # the folder may be missing, and some network file systems have no locks
                descriptors.append(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                stack.callback(os.close, descriptors[0])
                fcntl.flock(descriptors[0], fcntl.LOCK_EX)
        yield descriptors


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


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


def _difference(folder: Path, path: str, wanted: bytes | None) -> str:
    found = (folder / path).read_bytes() if (folder / path).is_file() else None
    if path == WEIGHTS:
        return f"Binary files a/{path} and b/{path} differ\n"
    old, new = ((text or b"").decode(errors="replace").splitlines() for text in (found, wanted))
    names = ("/dev/null" if found is None else f"a/{path}", "/dev/null" if wanted is None else f"b/{path}")
    lines = list(difflib.unified_diff(old, new, *names, lineterm=""))
    return "\n".join(lines or [f"a/{path} and b/{path} differ in their last line end"]) + "\n"
