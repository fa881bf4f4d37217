"""Indices of a batch of cores, which may agree or differ."""

from typing import TypeAlias

from ascforge.ir.dtypes import Array

Index: TypeAlias = "int | Array"
"""One value for all the cores of a batch, or one for each."""


class DivergenceError(Exception):
    """The cores of a batch disagree on something that shapes their next step."""

    def __init__(self, values: Array) -> None:
        self.values = values


def collapse(index: Index) -> Index:
    """An int wherever the cores agree."""
    if isinstance(index, int):
        return index
    values: list[int] = index.tolist()
    return values[0] if values.count(values[0]) == len(values) else index


def agreed(index: Index) -> int:
    index = collapse(index)
    if not isinstance(index, int):
        raise DivergenceError(index)
    return index


def restrict(index: Index, rows: Array) -> Index:
    return index if isinstance(index, int) else collapse(index[rows])
