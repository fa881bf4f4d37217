"""The source of a kernel that failed a diff, with the lines that the failure points at."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ascforge.codegen.report.listing import list_kernel
from ascforge.ir.files import read_bytes
from ascforge.ir.program import LoweredProgram


def failing_code(
    program: LoweredProgram, failure: Mapping[str, Any], build: Path | None
) -> dict[str, Any] | None:
    """`failure` is as in `diff --json`. A saved build's file is shown as it stands, hand edits included."""
    launch = next((kernel for kernel in program.kernels if kernel.name == failure["kernel"]), None)
    if launch is None:
        return None
    path, mismatch = program.source(launch), failure["mismatch"]
    places = (mismatch["writer"] or "") if mismatch else failure["message"]
    marked = sorted({int(n) for n in re.findall(rf"{re.escape(PurePosixPath(path).name)}:(\d+)", places)})
    if build:
        lines = (
            read_bytes(build / path).decode("utf-8-sig", errors="replace").replace("\r\n", "\n").split("\n")
        )
        return {"path": str(build / path), "lines": lines, "marked": marked}
    first = program.sources[path][0]
    listing = list_kernel(first, program)
    if mismatch and not marked:  # the tile runtime knows the instruction, and not its line
        both = zip(launch.writes, first.writes, strict=True)
        stored = {name for own, name in both if program.tensors[own].label == mismatch["tensor"]}
        marked = [
            s.lines[0] + 1 for s in listing.steps if any(w.name in stored for w in s.instruction.writes)
        ]
    return {"path": path, "lines": listing.lines, "marked": marked}
