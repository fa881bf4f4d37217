"""What `diff` found, as plain data."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ascforge.ir.dtypes import Shape, format_shape


@dataclass(frozen=True)
class ErrorMap:
    """Where a tensor's wrong elements lie. The tensor is seen as rows along its last axis."""

    rows_per_cell: int
    columns_per_cell: int
    cells: tuple[tuple[int, ...], ...]
    """A coarse grid over the tensor, with the number of wrong elements in each cell."""
    tiles: dict[str, int]
    """How many wrong elements each writer, such as "core 3, tile 51", has among those sampled."""
    sampled: int


@dataclass(frozen=True)
class Mismatch:
    """The first wrong element of a tensor, and the spread of the others."""

    tensor: str
    shape: Shape
    wrong: int
    index: Shape
    actual: float
    expected: float
    allowed: tuple[float, float]
    op: str
    source: str
    """The model's op that gives the tensor, and its line or node."""
    writer: str | None
    """The core and the tile, if a kernel wrote the element."""
    errors: ErrorMap

    def describe(self) -> str:
        low, high = map(format_number, self.allowed)
        allowed = f" (allowed: {low} to {high})" if low != high else ""
        writer = f"{self.writer}: " if self.writer else ""
        return (
            f"{self.source}: {self.op}\n"
            f"{writer}{self.tensor}{format_shape(self.index)} is {format_number(self.actual)}, "
            f"expected {format_number(self.expected)}{allowed}\n"
            f"{self.wrong:,} of {math.prod(self.shape):,} elements are wrong"
        )


@dataclass(frozen=True)
class Failure:
    """`check` is "kernel", "output" or "import" for a wrong value, "rule" for a broken hardware rule, and
    "coverage" for an output of which nothing was compared."""

    check: str
    kernel: str | None
    message: str
    """Complete in itself, and a few lines long."""
    mismatch: Mismatch | None = None
    rule: str | None = None
    """Such as "race"."""


@dataclass(frozen=True)
class KernelCheck:
    name: str
    ops: tuple[str, ...]
    passed: bool
    elements: int


@dataclass(frozen=True)
class OutputCheck:
    name: str
    passed: bool
    error: float
    tolerance: float
    """The largest difference, and the one allowed at its element, both as shares of `largest`."""
    largest: float
    """The largest finite magnitude expected, or 1 if there is none above zero."""
    elements: int
    compared: int
    """Elements with a finite expected value and a finite tolerance."""
    loose: int
    """Those of them that differ, within a tolerance that exceeds their value."""
    forgiven: int
    """Those of them beyond the element bound, by no more than the model's own rounding explains."""
    sensitive: bool = False
    """Never true, since no verdict is left open. Programs that read the JSON report may ask for it."""


@dataclass(frozen=True)
class DiffReport:
    kernels: tuple[KernelCheck, ...]
    """In launch order, up to the first that fails."""
    outputs: tuple[OutputCheck, ...]
    """Empty if a kernel failed."""
    failure: Failure | None = None
    notes: tuple[str, ...] = ()
    second_opinion: str | None = None
    """Its name, if it was heard and agrees."""

    @property
    def passed(self) -> bool:
        return self.failure is None

    def to_json(self) -> dict[str, Any]:
        """JSON has no NaN or infinity, so those become the strings "nan", "inf" and "-inf"."""
        return {"passed": self.passed, **_plain(asdict(self))}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def format_number(number: float) -> str:
    return f"{number:.9g}" if isinstance(number, float) else str(number)
