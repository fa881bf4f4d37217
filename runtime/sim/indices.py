"""Evaluates expressions for a batch of cores at once."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ascforge.ir.dtypes import Array
from ascforge.ir.errors import KernelError
from ascforge.ir.expr import OPERATORS, Binary, Expr, Var

Index: TypeAlias = "int | Array"
"""One value for all the cores of a batch, or one for each."""


class DivergenceError(Exception):
    """The cores of a batch disagree on something that shapes their next step."""

    def __init__(self, values: Array) -> None:
        self.values = values


def _remainder(left: Any, right: Any) -> Any:
    """As in C++, whose division rounds towards zero."""
    if isinstance(right, int) and right and isinstance(left, int):
        return abs(left) % abs(right) * (-1 if left < 0 else 1)
    if not (right if isinstance(right, int) else right.all()):
        raise KernelError("field", "an index is divided by zero")
    return np.fmod(left, right)


def _quotient(left: Any, right: Any) -> Any:
    return (left - _remainder(left, right)) // right


_FOR_INTS: dict[str, Callable[[Any, Any], Any]] = {**OPERATORS, "/": _quotient, "%": _remainder}
_FOR_ARRAYS: dict[str, Callable[[Any, Any], Any]] = {
    **_FOR_INTS,
    "min": np.minimum,
    "max": np.maximum,
    "<": lambda left, right: operator.lt(left, right).astype(np.int64),
    "==": lambda left, right: operator.eq(left, right).astype(np.int64),
}


def evaluate(expr: Expr, env: Mapping[str, Index]) -> Index:
    if isinstance(expr, int):
        return expr
    if isinstance(expr, Var):
        return env[expr.name]
    assert isinstance(expr, Binary)
    left, right = evaluate(expr.left, env), evaluate(expr.right, env)
    operators = _FOR_INTS if isinstance(left, int) and isinstance(right, int) else _FOR_ARRAYS
    value: Index = operators[expr.op](left, right)
    return value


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
