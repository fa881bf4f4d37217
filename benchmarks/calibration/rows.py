"""The measured rows that the IR can express, and the builder that each names."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascforge.ir.target import find_target
from ascforge.ir.timing.constants import Chip

from . import copies, cube, streams, vector
from .library import LibraryRow, load_library
from .rebuilt import Rebuilt

BUILDERS: dict[str, Callable[..., Rebuilt]] = {
    builder.__name__: builder
    for builder in (
        vector.add,
        vector.add_in_ub,
        vector.gelu,
        copies.copy,
        copies.to_strips,
        cube.matmul,
        cube.conv,
        streams.stream,
    )
}


@dataclass(frozen=True)
class Row:
    id: str
    source: str
    """`repository:path:line`, or the name of a source in `library`."""
    target: str
    time_us: float
    builder: str
    setup: Mapping[str, Any]
    use: str
    """The odd rows "fit" the model. The even ones "check" it, unless they "supply" a constant or a rule."""
    in_kernel: bool = False
    """Whether the time was taken inside the kernel, and so leaves out the launch."""

    def modelled_us(self, rebuilt: Rebuilt, chip: Chip | None = None) -> float:
        time = rebuilt.time(chip)
        return time.estimated_us - (time.launch_us if self.in_kernel else 0)


_SUPPLYING = (
    "add-a2-case1",
    "copy-ub-a2a3-s1",
    "copy-ub-950-s1",
    "copy-l1-a2a3-s6",
    "copy-ub-a2a3-s7",
    "copy-ub-950-s7",
)
"""Even rows that a constant or a rule was read off. They cannot vouch for the model."""


def load_rows(cann_bench: Path | None = None) -> list[Row]:
    return [*_published(), *(_as_stream(row) for row in load_library(cann_bench) if row.is_plain)]


def _as_stream(row: LibraryRow) -> Row:
    blocks = row.blocks or find_target(row.part).vector_cores
    work = {"op": row.op, "dtypes": [dtype for dtype, _ in row.inputs], "result": row.result}
    setup = work | {"size": math.prod(row.shapes[0]), "blocks": blocks}
    return Row(row.id, row.source, row.part, row.time_us, "stream", setup, row.use)


def _published() -> list[Row]:
    entries = json.loads(Path(__file__).with_name("published.json").read_text(encoding="utf-8"))
    return [
        Row(**entry, use="fit" if place % 2 else "supply" if entry["id"] in _SUPPLYING else "check")
        for place, entry in enumerate(sorted(entries, key=lambda entry: entry["id"]), start=1)
    ]


def find_row(id: str) -> Row:
    return {row.id: row for row in load_rows()}[id]


def rebuild(row: Row) -> Rebuilt:
    return BUILDERS[row.builder](find_target(row.target), **row.setup)
