"""Between torch's symbolic sizes, which are sympy's expressions, and ours."""

import functools
import math
import operator
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import astuple
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ascforge.ir.sizes import (
    Atom,
    Dim,
    FixedSizeNeeded,
    Size,
    bind,
    dim,
    larger,
    lower,
    smaller,
    upper,
)

Symbols = Mapping[Any, int]
"""Our size for each of sympy's symbols."""

_LEAST_TRACED = 2
"""torch traces as if no free size were 0 or 1, yet lets a program take them."""


class NoFormulaError(Exception):
    """An expression has a symbol for something else than a size, or a function that sizes lack."""


def size_of(n: Any, symbols: Symbols) -> int:
    """Of an int, a `SymInt` or its expression."""
    if isinstance(n, int):
        return n
    numerator, denominator = _ratio(n.node.expr if isinstance(n, torch.SymInt) else n, symbols)
    if numerator % denominator:
        raise NoFormulaError(n)
    return numerator // denominator


def _ratio(expr: Any, symbols: Symbols) -> tuple[int, int]:
    """A numerator and a denominator, since a resized axis is reckoned in floats."""
    if expr in symbols:
        return symbols[expr], 1
    if expr.is_Rational or expr.is_Float:
        return (int(expr.p), int(expr.q)) if expr.is_Rational else float(expr).as_integer_ratio()
    kind, parts = type(expr).__name__, [_ratio(operand, symbols) for operand in expr.args]
    if kind in ("Identity", "ToFloat"):
        return parts[0]
    if kind in ("Mul", "FloatTrueDiv", "IntTrueDiv"):
        factors = parts if kind == "Mul" else [parts[0], parts[1][::-1]]
        return math.prod(top for top, _ in factors), math.prod(bottom for _, bottom in factors)
    unit = math.prod(bottom for _, bottom in parts)
    scaled = [top * (unit // bottom) for top, bottom in parts]
    if kind in ("FloorToInt", "floor") or (kind == "TruncToInt" and lower(scaled[0]) >= 0):
        return scaled[0] // unit, 1
    if kind in ("CeilToInt", "ceiling"):
        return -(-scaled[0] // unit), 1
    if kind == "Add":
        return sum(scaled), unit
    if kind not in _FOLDS or unit != 1:
        raise NoFormulaError(expr)
    return functools.reduce(_FOLDS[kind], scaled), 1


_FOLDS: dict[str, Callable[[int, int], int]] = {
    **dict.fromkeys(("CleanDiv", "FloorDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    "Max": larger,
    "Min": smaller,
}


def solve(pairs: Iterable[tuple[Any, int]]) -> dict[Any, int]:
    """The symbols that show in traced sizes, alone or as in `2*s + 1`, from our size for each."""
    found = {}
    for traced, size in pairs:
        if isinstance(traced, torch.SymInt) and len((expr := traced.node.expr).free_symbols) == 1:
            constant, rest = expr.as_coeff_Add()
            factor, symbol = rest.as_coeff_Mul()
            if symbol.is_symbol and factor.is_Integer and (expr is symbol or symbol not in found):
                found[symbol] = (size - int(constant)) // int(factor)
    return found


def compare(relation: Callable[[int, int], bool], a: int, b: int) -> bool:
    """Unlike `==` on sizes, it raises if the answer depends on their values."""
    if relation in (operator.eq, operator.ne) and a != b and lower(a - b) <= 0 <= upper(a - b):
        raise FixedSizeNeeded(a - b, a - b - 1)
    return relation(a, b)


class TorchSizes:
    """Stands `SymInt`s for our sizes while torch code runs, and then checks what it assumed of them."""

    def __init__(self, data_lengths: Container[str] = ()) -> None:
        """The dims of those names have no sample, so torch refuses to branch on them."""
        self._data_lengths = data_lengths
        self.env = ShapeEnv()
        self.symbols: dict[Any, int] = {}
        self._made: dict[Dim, Any] = {}

    def __call__(self, n: Any) -> Any:
        """Anything but a size stays as it is."""
        if not isinstance(n, Size):
            return n
        return sum(factor * math.prod(map(self._atom, monomial)) for monomial, factor in n.terms.items())

    def _atom(self, atom: Atom) -> Any:
        if not isinstance(atom, Dim):
            function = {"//": operator.floordiv, "min": torch.sym_min, "max": torch.sym_max}[atom.op]
            return function(self(atom.left), self(atom.right))
        if atom not in self._made:
            made = self._unbacked(atom) if atom.name in self._data_lengths else self._backed(atom)
            self._made[atom], self.symbols[made.node.expr] = made, dim(*astuple(atom))
        return self._made[atom]

    def _backed(self, axis: Dim) -> Any:
        least = max(axis.low, _LEAST_TRACED)
        if axis.high < least:
            raise FixedSizeNeeded(dim(*astuple(axis)))
        # Unequal samples, or torch would take two axes for one when it compares them.
        sample, source = max(axis.high - len(self._made), least), ConstantSource(f"n{len(self._made)}")
        symbol = self.env.create_symbol(sample, source, DimDynamic.DYNAMIC)
        self.env.constrain_symbol_range(symbol, least, max(axis.high, least + 1))
        return self.env.create_symintnode(symbol, hint=sample, source=source)

    def _unbacked(self, length: Dim) -> Any:
        with self.env.ignore_fresh_unbacked_symbols():
            made = self.env.create_unbacked_symint()
        self.env.constrain_symbol_range(made.node.expr, length.low, length.high)
        return made

    def check(self) -> None:
        """Raises unless the run is right for the whole of the ranges."""
        narrowed = {
            x.name: (max(x.low, _LEAST_TRACED), x.high)
            for x in self._made
            if x.name not in self._data_lengths
        }
        for guard in self.env.guards:
            used = [self.symbols[x] for x in guard.expr.free_symbols if x in self.symbols]
            if used and not _holds(guard.expr, bind(self.symbols, narrowed)):
                raise FixedSizeNeeded(sum(used), self._margin(guard.expr))

    def _margin(self, guard: Any) -> int | None:
        try:
            return size_of(guard.lhs - guard.rhs, self.symbols) if guard.is_Relational else None
        except NoFormulaError:
            return None


_RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _holds(guard: Any, symbols: Symbols) -> bool:
    """That a size is not 1 is asked only to skip work, as is that it is not 0."""
    if not guard.is_Relational:
        fold = {"And": all, "Or": any}.get(type(guard).__name__)
        return bool(fold and fold(_holds(part, symbols) for part in guard.args))
    if guard.rel_op == "!=" and guard.rhs in (0, 1) and "Mod" not in str(guard.lhs):
        return True
    try:
        return compare(_RELATIONS[guard.rel_op], size_of(guard.lhs, symbols), size_of(guard.rhs, symbols))
    except (NoFormulaError, FixedSizeNeeded):
        return False
