"""Device times of the vendor library's kernels.

They come from two public sources:

- "msopmodeling": the adds, multiplies, casts and matmuls among 201 medians from profiled runs of DeepSeek and
  Qwen models, in the test data of Huawei's msopmodeling 1.0.9 (Mulan PSL 2.0). An id ends in the row's place
  among the 201, sorted by op, part, bytes and inputs. `library.json` holds them.
- "cann-bench": the measured baselines of the sigmoid and maximum tasks of Huawei's cann-bench 1.0.0 (CANN
  Open Software License 2.0), each timed alone. An id ends in the case's number. No block counts are given.
  They are read from a checkout that the user names.
"""

import csv
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ascforge.ir.target import find_target

from .streams import is_stream

_TASKS = (("level1", "sigmoid"), ("level2", "maximum"))
_PARTS = {"910b2": "Ascend910B2", "950pr": "Ascend950PR_9589"}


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


def load_library(cann_bench: Path | None = None) -> list[LibraryRow]:
    entries = json.loads(Path(__file__).with_name("library.json").read_text(encoding="utf-8"))
    rows = [LibraryRow(**entry) for entry in entries]
    return [*rows, *_read_cann_bench(cann_bench / "tasks")] if cann_bench else rows


def _read_cann_bench(tasks: Path) -> Iterator[LibraryRow]:
    """The cases whose times were measured: neither a cap, nor the 910B2's standing in for another part's."""
    baselines = {chip: json.loads((tasks / "metadata" / f"{chip}.json").read_bytes()) for chip in _PARTS}
    for level, op in _TASKS:
        with (tasks / level / op / "cases.csv").open(encoding="utf-8-sig", newline="") as file:
            cases = {case["case_id"]: case for case in csv.DictReader(file)}
        for chip, part in _PARTS.items():
            for number, case in cases.items():
                entry, first = (baselines[name][level][op][number] for name in (chip, "910b2"))
                time_us = entry["baseline_perf_us"]
                capped = abs(time_us - max(10 * entry["t_hw_us"], 10)) < 0.06
                copied = entry is not first and time_us == first["baseline_perf_us"]
                if not (capped or copied):
                    inputs = _inputs(case["dtype"], case["input_shape"])
                    name = f"{op}-{chip}-{number}"
                    yield LibraryRow(name, "cann-bench", part, op, inputs, inputs[0][0], None, time_us)


def _inputs(dtypes: str, shapes: str) -> list[tuple[str, list[int]]]:
    names = (name.replace("float", "f").replace("int", "i") for name in json.loads(dtypes))
    return list(zip(names, json.loads(shapes), strict=True))
