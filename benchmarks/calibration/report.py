"""The model's error on the measured rows."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from suite.table import Table

from .rows import Row, rebuild

BANDS = {"under 1 MB": 1e6, "1 to 10 MB": 1e7, "10 to 130 MB": 1.3e8, "over 130 MB": float("inf")}
"""By the bytes that a kernel reads and writes."""


@dataclass(frozen=True)
class Result:
    row: Row
    modelled_us: float
    band: str

    @property
    def error(self) -> float:
        return self.modelled_us / self.row.time_us - 1


def band_of(nbytes: int) -> str:
    return next(band for band, most in BANDS.items() if nbytes < most)


def compare(rows: Sequence[Row]) -> list[Result]:
    results = []
    for row in rows:
        built = rebuild(row)
        nbytes = sum(tensor.type.nbytes for tensor in built.tensors.values())
        results.append(Result(row, row.modelled_us(built), band_of(nbytes)))
    return results


def median_and_worst(results: Sequence[Result]) -> tuple[float, float]:
    errors = [abs(result.error) for result in results]
    return statistics.median(errors), max(errors)


def format_summary(results: Sequence[Result]) -> Table:
    """By size and by source, with the held-out rows beside the fitted ones."""
    plain = [result for result in results if result.row.builder == "stream"]
    examples = [result for result in results if result.row.builder != "stream"]
    groups = {f"Elementwise, {band}": _in(plain, band) for band in BANDS}
    from_networks = [result for result in plain if result.row.source == "msopmodeling"]
    groups |= {f"msopmodeling, {band}": _in(from_networks, band) for band in BANDS}
    for source, part in dict.fromkeys((result.row.source, result.row.target) for result in plain):
        found = [result for result in plain if (result.row.source, result.row.target) == (source, part)]
        groups[f"{source} on {part}"] = found
    groups["The vendor's examples, under 130 MB"] = [r for r in examples if r.band != "over 130 MB"]
    groups["The vendor's examples, over 130 MB"] = _in(examples, "over 130 MB")
    groups["The vendor's examples, all"] = examples
    rows = [
        [name, *(cell for use in ("check", "fit") for cell in _cells([r for r in found if r.row.use == use]))]
        for name, found in groups.items()
    ]
    return Table(
        "Error of the modelled time",
        ["Rows", "Held out", "Median", "Worst", "Fitted", "Median", "Worst"],
        rows,
    )


def format_rows(results: Sequence[Result]) -> Table:
    rows = [
        [r.row.id, r.row.use, f"{r.row.time_us:,.2f}", f"{r.modelled_us:,.2f}", f"{r.error:+.1%}"]
        for r in results
    ]
    return Table("Every row", ["Row", "Use", "Measured, us", "Modelled, us", "Error"], rows)


def _in(results: Sequence[Result], band: str) -> list[Result]:
    return [result for result in results if result.band == band]


def _cells(results: Sequence[Result]) -> list[str]:
    if not results:
        return ["0", "", ""]
    return [str(len(results)), *(f"{error:.1%}" for error in median_and_worst(results))]
