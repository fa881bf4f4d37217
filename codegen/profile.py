"""Sets the times in the vendor profiler's op_summary.csv beside the modelled ones, launch by launch."""

import csv
import io
import json
import re
import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ascforge.codegen.outcome import counted
from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import read_bytes

_NAME, _DURATION, _START = "opname", "taskduration(us)", "taskstarttime(us)"
_SEPARATORS = ",;\t|"
_NO_VALUE = ("", "n/a")
_MIX_SUFFIX = re.compile(r"_mix_ai[cv]$")
"""The vendor's compiler adds it to the name of a mix kernel."""
_NUMBERS = {
    mark: re.compile(rf"\+?(\d+|[1-9]\d{{0,2}}([{group}\s'\u2019]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d\d?)?")
    for mark, group in (".,", ",.")
}
"""By decimal mark."""


class ProfiledTask(NamedTuple):
    name: str
    us: float | None


def read_profile(path: Path) -> list[ProfiledTask]:
    """The tasks in the order in which they ran, even if a spreadsheet has sorted and saved the file."""
    content = read_bytes(path)
    text = content.decode(json.detect_encoding(content), errors="replace")
    separator, rows = _rows(unicodedata.normalize("NFKC", text), path)
    durations = _numbers({line: row.get(_DURATION, "") for line, row in rows.items()}, separator, path)
    try:
        starts = _numbers({line: row.get(_START, "") for line, row in rows.items()}, separator, path)
    except AscforgeError:  # the column is only a help, and spreadsheets mangle its sixteen digits
        starts = {}
    order = sorted(rows, key=starts.__getitem__) if len(starts) == len(rows) else rows
    return [ProfiledTask(rows[line][_NAME], durations.get(line)) for line in order]


def _rows(text: str, path: Path) -> tuple[str, dict[int, dict[str, str]]]:
    """The separator under which some line has both headings, and by line the named rows below that."""
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        headings, rows = list[str](), {}
        try:
            for cells in reader:
                keys = [re.sub(r"[\s_\ufeff]", "", cell).casefold() for cell in cells]
                row = dict(zip(headings, map(str.strip, cells), strict=False))
                if _NAME in keys and _DURATION in keys:
                    headings = keys
                elif headings and any(map(str.strip, cells[len(headings) :])):
                    message = "this row has more cells than there are headings; quote those that hold a "
                    raise AscforgeError(message + repr(separator), f"{path}:{reader.line_num}")
                elif row.get(_NAME):
                    rows[reader.line_num] = row
        except csv.Error as error:
            if headings:
                raise AscforgeError(f"this is not CSV: {error}", f"{path}:{reader.line_num}") from error
        if headings:
            return separator, rows
    raise AscforgeError(
        "no line has the columns 'Op Name' and 'Task Duration(us)'; give msprof's op_summary file as CSV",
        str(path),
    )


def _numbers(cells: Mapping[int, str], separator: str, path: Path) -> dict[int, float]:
    """One column, by line. All of it has one decimal mark: the profiler's point, or a spreadsheet's comma."""
    cells = {line: cell for line, cell in cells.items() if cell.casefold() not in _NO_VALUE}
    misfits = {mark: [line for line in cells if not _NUMBERS[mark].fullmatch(cells[line])] for mark in ".,"}
    mark = min(misfits, key=lambda mark: len(misfits[mark]))
    if misfits[mark]:
        line = misfits[mark][0]
        message = f"{cells[line]!r} is not a time in microseconds; write the whole column as 1234.5 or 1234,5"
        raise AscforgeError(message, f"{path}:{line}")
    if not misfits[","] and (doubtful := [line for line in cells if "," in cells[line]]):
        # Spreadsheets separate by semicolons where the comma is the decimal mark.
        if mark == "." and separator != ";":
            message = f"the comma in {cells[doubtful[0]]!r} may mark decimals or thousands; write 1234.5"
            raise AscforgeError(message, f"{path}:{doubtful[0]}")
        mark = ","
    digits = re.compile(rf"[^\deE+{mark}-]")
    return {line: float(digits.sub("", cell).replace(mark, ".")) for line, cell in cells.items()}


def compare_profile(launches: Sequence[Mapping[str, Any]], tasks: Sequence[ProfiledTask]) -> dict[str, Any]:
    """`launches` are the manifest's kernels. The measured time of each is the median over the runs."""
    names = {launch["name"] for launch in launches}
    times, others = defaultdict[str, list[float | None]](list), Counter[str]()
    for task in tasks:
        if (name := task.name if task.name in names else _MIX_SUFFIX.sub("", task.name)) in names:
            times[name].append(task.us)
        else:
            others[task.name] += 1
    reasons = _deal_shared(launches, times)
    matched, unmatched = [], []
    for launch in launches:
        name, modelled = launch["name"], launch["estimated_us"]
        if runs := [us for us in times.get(name, ()) if us and round(us, 3)]:
            measured = round(statistics.median(runs), 3)
            error = round(modelled / measured - 1, 4)
            figures = {"estimated_us": modelled, "measured_us": measured, "error": error, "runs": len(runs)}
            matched.append({"name": name, **figures})
        else:
            reason = "its rows have no duration" if name in times else "no row has its name"
            unmatched.append({"name": name, "reason": reasons.get(name, reason)})
    errors = [abs(launch["error"]) for launch in matched]
    return {
        "launches": matched,
        **{key: round(sum(launch[key] for launch in matched), 3) for key in ("estimated_us", "measured_us")},
        "median_error": round(statistics.median(errors), 4) if errors else None,
        "unmatched": unmatched,
        "other_ops": dict(others),
    }


def _deal_shared(
    launches: Sequence[Mapping[str, Any]], times: dict[str, list[float | None]]
) -> dict[str, str]:
    """Launches of equal code all run under the first one's name, so they take its rows in turn.

    Returns why, for those that could not.
    """
    sharing, reasons = defaultdict[str, list[str]](list), dict[str, str]()
    for launch in launches:
        sharing[launch["source"]].append(launch["name"])
    for first, *rest in sharing.values():
        if first not in times or any(name in times for name in rest):
            continue
        rows, group = times.pop(first), [first, *rest]
        if len(rows) % len(group):
            reason = f"{len(group)} launches run as {first}, and cannot share its {counted(len(rows), 'row')}"
            reasons |= dict.fromkeys(group, reason)
        else:
            times |= {name: rows[turn :: len(group)] for turn, name in enumerate(group)}
    return reasons
