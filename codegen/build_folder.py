"""Writes a build folder without losing anything of the user's, and tells whether one is stale."""

import difflib
import json
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from ascforge.codegen.contents import PackedWeights
from ascforge.codegen.manifest import MANIFEST, WEIGHTS, Content, digest, file_digest
from ascforge.codegen.staging import is_inside, replace_files, roll_back
from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import explained

_LISTED_FILES = 5


def save_folder(
    folder: Path, files: Mapping[str, Content], *, force: bool = False, sources: Collection[Path] = ()
) -> None:
    """Writes what has changed, all or nothing. Not even `force` replaces one of the model's `sources`."""
    with explained("write the build folder", folder), _created(folder), opened(folder):
        ours = _recorded(folder)
        changed = {path: content for path, content in files.items() if not _holds(folder, path, content)}
        obsolete = sorted({path for path, _ in ours if path not in files and is_inside(folder, path)})
        _refuse_sources(folder, [*files, *obsolete], sources)
        _refuse_to_lose(folder, [*changed, *obsolete], ours, force)
        if changed or obsolete:
            replace_files(folder, changed, obsolete)


def stale_files(folder: Path, files: Mapping[str, Content]) -> dict[str, str]:
    """A unified diff for each file that compiling would change."""
    with explained("read the build folder", folder), opened(folder):
        if not (folder / MANIFEST).exists():
            return {MANIFEST: f"{folder / MANIFEST} is missing, so there is no build to compare with\n"}
        obsolete = {path for path, _ in _recorded(folder) if path not in files and is_inside(folder, path)}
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


def _holds(folder: Path, path: str, content: Content) -> bool:
    return (folder / path).is_file() and file_digest(folder, path) == digest(path, content)


def _refuse_sources(folder: Path, paths: list[str], sources: Collection[Path]) -> None:
    read = {_identity(source) for source in sources} - {None}
    for file in (folder / path for path in paths):
        if _identity(file) in read:
            raise AscforgeError(
                "the model is read from this file, and the build needs its name; compile into another folder",
                str(file),
            )


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of a file, through links too."""
    with suppress(OSError, ValueError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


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
    theirs = [path for path in present if (path, file_digest(folder, path)) not in ours]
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


@contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and removes it again if nothing comes of it."""
    if folder.exists() and not folder.is_dir():
        raise AscforgeError("this is a file, and a build needs a folder; choose another path", str(folder))
    with ExitStack() as stack:
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_if_empty, folder)
        yield


@contextmanager
def opened(folder: Path) -> Iterator[None]:
    """Waits for a compile into the folder to end, undoes one that was killed, and keeps others out."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # the folder may be missing, and some network file systems have no locks
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        roll_back(folder)
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _difference(folder: Path, path: str, wanted: Content | None) -> str:
    if path == WEIGHTS or isinstance(wanted, PackedWeights):
        return f"Binary files a/{path} and b/{path} differ\n"
    found = (folder / path).read_bytes() if (folder / path).is_file() else None
    old, new = ((text or b"").decode(errors="replace").splitlines() for text in (found, wanted))
    names = ("/dev/null" if found is None else f"a/{path}", "/dev/null" if wanted is None else f"b/{path}")
    lines = list(difflib.unified_diff(old, new, *names, lineterm=""))
    return "\n".join(lines or [f"a/{path} and b/{path} differ in their last line end"]) + "\n"
