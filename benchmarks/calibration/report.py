"""The model's error on the published rows."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .rows import Row, rebuild


@dataclass(frozen=True)
class Result:
    row: Row
    modelled_us: float

    @property
    def error(self) -> float:
        return self.modelled_us / self.row.time_us - 1


def compare(rows: Sequence[Row]) -> list[Result]:
    return [Result(row, row.modelled_us(rebuild(row))) for row in rows]


def median_and_worst(results: Sequence[Result]) -> tuple[float, float]:
    errors = [abs(result.error) for result in results]
    return statistics.median(errors), max(errors)


def format_table(results: Sequence[Result]) -> str:
    """As Markdown."""
    median, worst = median_and_worst(results)
    return "\n".join(
        [
            f"{len(results)} rows: median error {median:.1%}, worst {worst:.1%}.",
            "",
            "| Row | Published, us | Modelled, us | Error |",
            "|---|--:|--:|--:|",
            *(
                f"| {r.row.id} | {r.row.time_us:,.1f} | {r.modelled_us:,.1f} | {r.error:+.1%} |"
                for r in results
            ),
        ]
    )
