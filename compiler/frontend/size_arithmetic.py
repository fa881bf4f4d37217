"""Follows a model's arithmetic on the lengths of its free axes, so that the results can be shapes again.

A shape is an ordinary tensor of `size` nodes, and the model's ops on it are ordinary ops. `sizes_in` reads
the formulas back from such a piece of graph. What only a shape needed is then dead code.
"""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ascforge.compiler.frontend.arrange import EXACT_IN_F32, stack
from ascforge.ir import ops
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import Array, DType
from ascforge.ir.graph import Node
from ascforge.ir.ops.sizes import SIZE_DTYPES
from ascforge.ir.sizes import FixedSizeNeeded, is_fixed, larger, lower, smaller, upper
from ascforge.ir.value import Value

_MOST_ELEMENTS = 64
_MOST_STEPS = 12


class _Ratios(NamedTuple):
    """Exporters take sizes through floats too, as in floor(N * 0.5)."""

    numerators: Array
    """Of ints and sizes."""
    denominator: int = 1


class _UnknownError(Exception):
    """A value is no formula of sizes."""


def size_tensor(builder: Builder, sizes: Any, dtype: DType = DType.I64) -> Value:
    """A size, or nested lists of them. It is a constant if they are all fixed."""
    array = np.array(sizes, object)
    flat = array.ravel().tolist()
    if is_fixed(flat):
        return builder.const(array.tolist(), dtype).reshape(array.shape)
    return stack([builder.size(n, dtype) for n in flat], 0).reshape(array.shape)


def sizes_in(value: Value) -> Array | None:
    """Its elements as ints and sizes, if they are whole numbers that follow from the sizes alone."""
    try:
        numerators, denominator = _evaluate(value.node, _MOST_STEPS)
    except (_UnknownError, FixedSizeNeeded, ZeroDivisionError):
        return None
    return (
        None
        if any(n % denominator for n in numerators.flat)
        else _each(operator.floordiv, numerators, denominator)
    )


def simplified(value: Value) -> Value:
    """Arithmetic on sizes is left to the launcher, and what no longer depends on them is a constant."""
    sizes = None if value.is_constant else sizes_in(value)
    return value if sizes is None else size_tensor(value.builder, sizes, value.dtype)


def _each(function: Callable[..., Any], *operands: Any) -> Array:
    return np.array(np.frompyfunc(function, len(operands), 1)(*operands), object)


def _evaluate(node: Node, steps: int) -> _Ratios:
    small = is_fixed(node.shape) and node.type.size <= _MOST_ELEMENTS
    if not (steps and small and node.dtype in (*SIZE_DTYPES, DType.BOOL)) or node.is_input:
        raise _UnknownError
    if node.constant is not None:
        return _of_constant(node.constant)
    operands = [_evaluate(operand, steps - 1) for operand in node.inputs]
    result = _apply(node, operands)
    if node.dtype.is_float and any(max(upper(n), -lower(n)) > EXACT_IN_F32 for n in result.numerators.flat):
        raise _UnknownError
    return result


def _of_constant(array: Array) -> _Ratios:
    if not np.isfinite(array).all():
        raise _UnknownError
    fractions = _each(Fraction, array.astype(object))
    denominator = math.lcm(*(x.denominator for x in fractions.flat))
    return _Ratios(_each(lambda x: int(x * denominator), fractions), denominator)


def _apply(node: Node, operands: list[_Ratios]) -> _Ratios:
    schema = ops.lookup(node.op)
    if schema.immediate:
        return _Ratios(np.array(node.attrs["value"], object))
    unit = math.lcm(*(x.denominator for x in operands))
    scaled = [_each(operator.mul, x.numerators, unit // x.denominator) for x in operands]
    if schema.kind in (ops.Kind.VIEW, ops.Kind.MOVE) and is_fixed(node.attrs) and "value" not in node.attrs:
        if schema.indices:
            scaled[schema.indices] = operands[schema.indices].numerators.astype(np.int64)
        return _Ratios(np.array(schema.numpy(*scaled, **node.attrs), object), unit)
    if node.op == "cast":
        rounding = "trunc" if node.dtype.is_integer else "nonzero"
        return operands[0] if node.dtype.is_float else _Ratios(_each(_ROUNDINGS[rounding], *scaled, unit))
    if node.op in _ROUNDINGS:
        return _Ratios(_each(_ROUNDINGS[node.op], *scaled, unit))
    if unit & (unit - 1):  # f32 has rounded such a fraction
        raise _UnknownError
    if node.op == "mul":
        return _Ratios(_each(operator.mul, *scaled), unit * unit)
    if node.op == "div" and node.dtype.is_float:
        return _quotients(*scaled)
    if node.op in _LINEAR:
        return _Ratios(_each(_LINEAR[node.op], *scaled), unit)
    if node.op == "invert" and node.dtype is DType.BOOL:
        return _Ratios(_each(operator.sub, 1, *scaled))
    if unit == 1 and node.op in _WHOLE:
        return _Ratios(_each(_WHOLE[node.op], *scaled))
    if unit == 1 and node.op in _FOLDS:
        fold = np.frompyfunc(_FOLDS[node.op], 2, 1)
        for axis in node.attrs["axes"]:
            scaled[0] = fold.reduce(scaled[0], axis, keepdims=True)
        return _Ratios(scaled[0])
    raise _UnknownError


def _quotients(a: Array, b: Array) -> _Ratios:
    denominator = math.lcm(*(n for n in b.flat if is_fixed(n)))
    if any(_each(lambda x, y: x * denominator % y, a, b).flat):
        raise _UnknownError
    return _Ratios(_each(lambda x, y: x * denominator // y, a, b), denominator)


def _truncated(a: int, b: int) -> int:
    return -_truncated(a, -b) if b < 0 else larger(a, 0) // b - larger(-a, 0) // b


def is_less(a: int, b: int) -> int:
    """1 or 0, as a size if the ranges leave it open."""
    return 1 if lower(b - a) > 0 else 0 if upper(b - a) <= 0 else smaller(larger(b - a, 0), 1)


def _differ(a: int, b: int) -> int:
    return is_less(a, b) + is_less(b, a)


def _select(condition: int, a: int, b: int) -> int:
    chosen = b + condition * (a - b)
    return next((x for x in (a, b) if lower(chosen - x) == upper(chosen - x) == 0), chosen)


_ROUNDINGS: dict[str, Callable[[int, int], int]] = {
    "ceil": lambda n, unit: (n + unit - 1) // unit,
    "floor": operator.floordiv,
    "nonzero": lambda n, unit: _differ(n, 0),
    "trunc": _truncated,
}
_LINEAR: dict[str, Callable[..., int]] = {
    "abs": lambda a: larger(a, -a),
    "add": operator.add,
    "clip": lambda a, low, high: smaller(larger(a, low), high),
    "maximum": larger,
    "minimum": smaller,
    "neg": operator.neg,
    "sub": operator.sub,
}
_WHOLE: dict[str, Callable[..., int]] = {
    "div": _truncated,
    "equal": lambda a, b: 1 - _differ(a, b),
    "floor_div": operator.floordiv,
    "fmod": lambda a, b: a - _truncated(a, b) * b,
    "greater": lambda a, b: is_less(b, a),
    "greater_equal": lambda a, b: 1 - is_less(a, b),
    "less": is_less,
    "less_equal": lambda a, b: 1 - is_less(b, a),
    "logical_and": smaller,
    "logical_or": larger,
    "not_equal": _differ,
    "remainder": operator.mod,
    "select": _select,
}
_FOLDS: dict[str, Callable[[int, int], int]] = {
    "reduce_max": larger,
    "reduce_min": smaller,
    "reduce_prod": operator.mul,
    "reduce_sum": operator.add,
}
