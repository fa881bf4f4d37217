"""Device times of the vendor library's kernels.

`library.json` holds rows of two public sources:

- "msopmodeling": the adds, multiplies, casts and matmuls among 201 medians from profiled runs of DeepSeek and
  Qwen models, in the test data of Huawei's msopmodeling 1.0.9 (Mulan PSL 2.0). An id ends in the row's place
  among the 201, sorted by op, part, bytes and inputs.
- "cann-bench": the measured baselines of the sigmoid and maximum tasks of Huawei's cann-bench 1.0.0 (CANN
  Open Software License 2.0), each timed alone. An id ends in the case's number. No block counts are given.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ascforge.ir.target import find_target

from .streams import is_stream


@dataclass(frozen=True)
class LibraryRow:
    id: str
    source: str
    part: str
    op: str
    inputs: Sequence[tuple[str, Sequence[int]]]
    result: str
    blocks: int | None
    time_us: float

    @property
    def use(self) -> str:
        return "fit" if int(self.id.rpartition("-")[2]) % 2 else "check"

    @property
    def shapes(self) -> list[Sequence[int]]:
        return [shape for _, shape in self.inputs]

    @property
    def is_plain(self) -> bool:
        return is_stream(self.op, self.shapes, self.result, find_target(self.part).arch)


def load_library() -> list[LibraryRow]:
    entries = json.loads(Path(__file__).with_name("library.json").read_text(encoding="utf-8"))
    return [LibraryRow(**entry) for entry in entries]
