"""The system's C++ compiler."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ascforge.ir.errors import AscforgeError

_USUAL_NAMES = ("g++", "clang++", "c++")
_WAY_OUT = "install g++ or clang++, name one in CXX, or use --backend sim, which needs none"
_COMPILE_SECONDS = 600
_QUOTED_LINES = 12


class CompileError(AscforgeError):
    """The compiler refused its input."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str

    def run(self, *arguments: str | Path, source: bytes = b"", folder: Path | None = None) -> bytes:
        """Its standard output. `source` is its standard input, and `folder` is where it runs."""
        done = _call([*self.command, *arguments], source, folder)
        if done.returncode:
            raise _explain(done.stderr.decode(errors="replace") or f"it ended with status {done.returncode}")
        return done.stdout


def find_compiler() -> Compiler:
    """CXX, which may carry options, or else the first of the usual names."""
    if sys.platform == "win32":
        raise AscforgeError("the host backend needs Linux or macOS; use WSL, or --backend sim")
    chosen = os.environ.get("CXX", "").strip()
    try:
        words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
    except ValueError as error:
        raise AscforgeError(f"CXX is {chosen!r}, which is not a command ({error}); {_WAY_OUT}") from None
    program = next(filter(None, map(shutil.which, words[:1] or _USUAL_NAMES)), None)
    if program is None:
        missing = f"CXX names {words[0]!r}, which was not found" if words else "no C++ compiler was found"
        raise AscforgeError(f"{missing}; {_WAY_OUT}")
    command = (os.path.abspath(program), *words[1:])
    done = _call([*command, "--version"], b"", None)
    if done.returncode:
        raise AscforgeError(f"`{shlex.join(command)} --version` fails; {_WAY_OUT}")
    return Compiler(command, done.stdout.decode(errors="replace"))


def _call(
    command: list[str | Path], source: bytes, folder: Path | None
) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            command,
            input=source,
            cwd=folder,
            capture_output=True,
            timeout=_COMPILE_SECONDS,
            env={**os.environ, "LC_ALL": "C"},  # `_explain` reads the messages
        )
    except subprocess.TimeoutExpired:
        raise AscforgeError(f"{command[0]} did not finish within {_COMPILE_SECONDS} s") from None
    except OSError as error:
        raise AscforgeError(f"{command[0]} cannot be run ({error.strerror}); {_WAY_OUT}") from None


def _explain(output: str) -> CompileError:
    """The first error, at the kernel's own line even where a template of the header reports it."""
    lines = output.splitlines()
    errors = [at for at, line in enumerate(lines) if re.search(r"\berror: ", line)]
    if not errors:
        return CompileError("the C++ compiler failed:\n" + "\n".join(lines[:_QUOTED_LINES]))
    first = errors[0]
    # g++ names the line that needed a template before the error, and clang++ names it after.
    nearby = [*reversed(lines[: first + 1]), *lines[first + 1 : (*errors[1:], len(lines))[0]]]
    places = (re.match(r"(kernels/[^:]+:[0-9]+):", line) for line in nearby)
    where = next((place[1] for place in places if place), None)
    if where is None:  # the linker, or a header of the user's
        return CompileError("the kernels do not build:\n" + "\n".join(lines[: first + 1][-_QUOTED_LINES:]))
    return CompileError(f"this does not compile: {lines[first].partition('error: ')[2]}", where)
