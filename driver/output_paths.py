"""Refuses a path for a result that would take the place of the user's own files."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from ascforge.ir.errors import AscforgeError

_NEVER_A_RESULT = (".onnx", ".onnx_data", ".data", ".pt2", ".py", ".pb", ".bin", ".cpp", ".h", ".asc")
_ARRAY_FILES = (".npz", ".npy", ".safetensors")


def check_outputs(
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
