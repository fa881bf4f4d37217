"""Whole-file reads and writes whose failures are messages."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ascforge.ir.errors import AscforgeError

_LFS_POINTER = b"version https://git-lfs"
_NEVER_A_RESULT = (".onnx", ".onnx_data", ".data", ".pt2", ".py", ".pb", ".bin", ".cpp", ".h", ".asc")
_ARRAY_FILES = (".npz", ".npy", ".safetensors")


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


def check_outputs(outputs: Iterable[Path | None], sources: Sequence[object], *, arrays: bool = False) -> None:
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
    with suppress(OSError):
        if not source.is_dir():
            return output.samefile(source)
        is_input = output.suffix.lower() == ".npy" and not output.name.startswith("output_")
        return is_input and output.exists() and output.parent.samefile(source)
    return False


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
