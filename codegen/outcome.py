"""The result of one diff, as the terminal, JSON and JUnit reports all show it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


class Status(enum.IntEnum):
    """The values are exit statuses."""

    PASSED = 0
    FAILED = 1
    REFUSED = 2
    CRASHED = 3


@dataclass(frozen=True)
class Outcome:
    model: str
    case: str
    """Such as "normal inputs, seed 0", or "budgets"."""
    status: Status
    message: str
    repeat: str | None = None
    """The command that runs this case alone."""
    notes: tuple[str, ...] = ()
    seconds: float = 0.0
    report: Mapping[str, Any] = field(default_factory=dict)
    """What was compared: `kernels`, `outputs` and `failure`."""
    code: Mapping[str, Any] | None = None
    """The failed kernel's source, for the HTML page."""

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "case": self.case,
            "status": self.status.name.lower(),
            "message": self.message,
            "repeat": self.repeat,
            "notes": self.notes,
            "kernels": self.report.get("kernels", []),
            "outputs": self.report.get("outputs", []),
            "failure": self.report.get("failure"),
        }

    def details(self) -> str:
        lines = [self.message, *(f"note: {note}" for note in self.notes)]
        return "\n".join([*lines, f"repeat: {self.repeat}"] if self.status and self.repeat else lines)


def printable(text: str) -> str:
    """Control characters in a user's names, as escapes that neither a terminal nor XML acts on."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def counted_launches(launches: int, kernels: int) -> str:
    return f"{launches} launches of " * (kernels < launches) + counted(kernels, "kernel")
