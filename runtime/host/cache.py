"""Built files, named by a digest of all that went into them. Any number of runs may share the folder."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

MAX_BYTES = 2**30
_IN_USE_SECONDS = 3600


def digest(*parts: str | bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(os.fsencode(part)).digest())
    return total.hexdigest()[:40]


@dataclass(frozen=True)
class Cache:
    folder: Path

    def get(self, name: str, make: Callable[[Path], object]) -> Path:
        """`make` writes the file unless it matches its seal. It gets its name only once it is whole."""
        path, seal = self.folder / name, self.folder / f"{name}.seal"
        with suppress(OSError):
            os.utime(path)
            os.utime(seal)
        with suppress(OSError):
            if seal.read_bytes() == _seal(path):
                return path
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            made = Path(scratch, name)
            make(made)
            Path(scratch, seal.name).write_bytes(_seal(made))
            for file in (path, seal):
                shutil.rmtree(file, ignore_errors=True)  # only a folder would be in the way
                Path(scratch, file.name).replace(file)
        return path

    def trim(self, max_bytes: int = MAX_BYTES) -> None:
        """Drops the files that were used longest ago, but none that another run may be using."""
        with suppress(OSError):  # another run is trimming too
            files = [(entry.stat(), entry) for entry in os.scandir(self.folder) if entry.is_file()]
            kept = 0
            for status, entry in sorted(files, key=lambda file: -file[0].st_mtime):
                kept += status.st_size
                if kept > max_bytes and status.st_mtime < time.time() - _IN_USE_SECONDS:
                    os.unlink(entry)


def _seal(path: Path) -> bytes:
    """A copy of the cache may have lost the right to run a program, as well as its bytes."""
    return digest(path.read_bytes(), str(os.access(path, os.X_OK))).encode()


def open_cache(fallback: Path) -> Cache:
    """The user's cache folder, or `fallback` where that cannot be written."""
    with suppress(OSError, RuntimeError):
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        folder = (base if base.is_absolute() else Path.home() / ".cache") / "ascforge" / "host"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK | os.X_OK):
            return Cache(folder)
    return Cache(fallback)
