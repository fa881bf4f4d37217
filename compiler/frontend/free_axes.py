"""Binds the free axes of a model's inputs to the lengths, or the ranges, that the user gives."""

import ast
import itertools
import operator
import shlex
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TypeGuard, TypeVar

from ascforge.ir.dtypes import DType, Shape, TensorType
from ascforge.ir.errors import AscforgeError, UnequalExtentsError
from ascforge.ir.sizes import (
    Binding,
    Dim,
    bind,
    dim,
    dims_of,
    format_range,
    gcd,
    is_fixed,
    lower,
    upper,
    whole,
)

T = TypeVar("T")
_NAMES_SHOWN = 12

Axis = int | str | None
"""A fixed length, the name of a free axis, or None for a free axis without a name."""
Declared = tuple[DType, tuple[Axis, ...]]


class UnboundError(AscforgeError):
    """Some input has an axis of unknown length."""


def bind_axes(
    declared: Mapping[str, Declared],
    shapes: Mapping[str, Shape],
    dims: Mapping[str, int],
    unranked: Container[str] = (),
) -> dict[str, TensorType]:
    """The type of each input. A named axis that one shape binds is bound in every input.

    A range wins over a fixed length, which may be that of sample data. An axis whose name is a formula of
    other axes, such as `past + new`, follows from them unless it is given. An input named "" only declares
    axes, and no error speaks of it.
    """
    named = dict.fromkeys(axis for _, axes in declared.values() for axis in axes if isinstance(axis, str))
    check_known(shapes, list(filter(None, declared)), "input")
    check_known(dims, list(named), "free axis")
    bound = {name: (length, f"--dim {name}={format_range(length)}") for name, length in dims.items()}
    for name, shape in shapes.items():
        if name not in unranked:
            _match(name, declared[name][1], shape, bound)
    lengths = {axis: length for axis, (length, _) in bound.items()}
    for axis in named:
        derived = _formula_value(axis, lengths)
        if derived is not None and (
            axis not in lengths or (is_fixed(lengths[axis]) and not is_fixed(derived))
        ):
            lengths[axis] = derived

    resolved: dict[str, tuple[Axis, ...]] = {}
    for name, (_, axes) in declared.items():
        given = tuple(map(whole, shapes[name])) if name in shapes else (None,) if name in unranked else axes
        names = given if name in unranked else axes
        resolved[name] = tuple(
            lengths.get(a, n) if isinstance(a, str) else n for a, n in zip(names, given, strict=True)
        )
    free = {name: axes for name, axes in resolved.items() if not all(map(_is_length, axes))}
    if free:
        raise _unbound(free, unranked)
    return {
        name: TensorType(declared[name][0], tuple(axis for axis in axes if _is_length(axis)))
        for name, axes in resolved.items()
    }


def _is_length(axis: Axis) -> TypeGuard[int]:
    return not isinstance(axis, str | None)


def _format_ranges(shape: Shape) -> str:
    return format_axes(tuple(map(format_range, shape)))


_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def _formula_value(axis: str, lengths: Mapping[str, int]) -> int | None:
    def value(node: ast.expr) -> int:
        match node:
            case ast.Name(name):
                return lengths[name]
            case ast.Constant(int(number)):
                return number
            case ast.BinOp(left, op, right):
                return whole(_OPERATORS[type(op)](value(left), value(right)))
        raise KeyError(node)

    try:
        formula = ast.parse(axis, mode="eval").body
        return value(formula) if isinstance(formula, ast.BinOp) else None
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
        return None


def with_tied_axes(build: Callable[[Binding], T]) -> T:
    """Calls `build` until its model needs no more free axes to equal other sizes.

    A model seldom declares that its mask is as long as its past and its new tokens together. That shows when
    an op meets both, and `build` is then told to put the one size in place of the other.
    """
    ties: dict[str, int] = {}
    while True:
        try:
            return build(ties)
        except UnequalExtentsError as error:
            pairs = (
                pair
                for group in error.groups
                for pair in itertools.combinations(sorted(set(group), key=str), 2)
            )
            tie = next(filter(None, itertools.starmap(_tie, pairs)), None)
            if tie is None or not tie.keys().isdisjoint(ties):
                if dims := dims_of([group for group in error.groups if len(set(group)) > 1]).values():
                    error.message += f", or fix the axis, as with {options_to_fix(dims)}"
                raise
            ties = bind(ties, tie) | tie


def options_to_fix(dims: Iterable[Dim]) -> str:
    return " ".join(f"--dim {shlex.quote(f'{x.name}={x.high}')}" for x in dims)


def _tie(a: int, b: int) -> dict[str, int] | None:
    """The size for one free axis that makes `a` and `b` equal. Of two axes, the narrower range stays."""
    common = gcd(a, b)
    for first, second in ((a, b), (a // common, b // common)) if common else ():
        ties = [
            (axis.high - axis.low, {name: size})
            for one, other in ((second, first), (first, second))
            for name, axis in dims_of(one).items()
            for size in (other, dim(name, axis.low, axis.high, axis.tuned) + other - one)
            if not is_fixed(size) and name not in dims_of(size) and lower(size) >= 0
            if bind(a, {name: size}) == bind(b, {name: size})
        ]
        if ties:
            return max(ties, key=operator.itemgetter(0))[1]
    return None


def check_known(given: Iterable[str], known: Sequence[str], what: str) -> None:
    lookup = set(known)
    if unknown := [name for name in given if name not in lookup]:
        names = ", ".join(map(repr, known[:_NAMES_SHOWN])) + ", ..." * (len(known) > _NAMES_SHOWN)
        remedy = f"use {names}" if known else "it has none, so leave that out"
        raise AscforgeError(f"the model has no {what} named {unknown[0]!r}; {remedy}")


def _match(name: str, axes: tuple[Axis, ...], shape: Shape, bound: dict[str, tuple[int, str]]) -> None:
    if len(axes) != len(shape) or any(
        isinstance(a, int) and a != n for a, n in zip(axes, shape, strict=True)
    ):
        raise AscforgeError(
            f"input {name!r} is declared as {format_axes(axes)} but was given {_format_ranges(shape)}; "
            "keep its rank and its fixed lengths"
        )
    for axis, length in zip(axes, shape, strict=True):
        if isinstance(axis, str):
            named = dim(axis, lower(length), upper(length))
            if axis not in bound or (is_fixed(bound[axis][0]) and not is_fixed(length)):
                bound[axis] = (named, f"input {name!r}")
            earlier, source = bound[axis]
            if is_fixed(earlier) == is_fixed(length) and format_range(earlier) != format_range(length):
                raise AscforgeError(
                    f"input {name!r} {format_axes(axes)} was given {_format_ranges(shape)}, but {source} "
                    f"makes {axis} {format_range(earlier)}; give that axis one length"
                )


def _unbound(free: Mapping[str, tuple[Axis, ...]], unranked: Container[str]) -> UnboundError:
    options: list[str] = []
    for name, axes in free.items():
        if None in axes:
            example = "x".join(str(axis if isinstance(axis, int) else 1) for axis in axes)
            options.append(f"--shape {shlex.quote(f'{name}={example}')}")
        else:
            options += [f"--dim {shlex.quote(f'{axis}=1')}" for axis in axes if isinstance(axis, str)]
    inputs = ", ".join(
        f"{name!r} {'of any rank' if name in unranked else format_axes(free[name])}" for name in free if name
    )
    return UnboundError(
        f"free axes are left unbound in input {inputs}; "
        f"pass {' '.join(dict.fromkeys(options))} with the lengths that you need"
    )


def format_axes(axes: tuple[Axis, ...]) -> str:
    return f"[{','.join('?' if axis is None else str(axis) for axis in axes)}]"
