"""Binds the free axes of a model's inputs to the lengths that the user gives."""

import shlex
from collections.abc import Container, Iterable, Mapping

from ascforge.ir.dtypes import DType, Shape, TensorType, format_shape
from ascforge.ir.errors import AscforgeError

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
    """The type of each input. A named axis that one shape binds is bound in every input."""
    named = dict.fromkeys(axis for _, axes in declared.values() for axis in axes if isinstance(axis, str))
    _check_names(shapes, declared, "input")
    _check_names(dims, named, "free axis")
    bound = {name: (length, f"--dim {name}={length}") for name, length in dims.items()}
    for name, shape in shapes.items():
        if name not in unranked:
            _match(name, declared[name][1], shape, bound)

    resolved: dict[str, tuple[Axis, ...]] = {}
    for name, (_, axes) in declared.items():
        default = (None,) if name in unranked else tuple(bound[a][0] if a in bound else a for a in axes)
        resolved[name] = tuple(map(int, shapes[name])) if name in shapes else default
    free = {name: axes for name, axes in resolved.items() if not all(isinstance(a, int) for a in axes)}
    if free:
        raise _unbound(free, unranked)
    return {
        name: TensorType(declared[name][0], tuple(axis for axis in axes if isinstance(axis, int)))
        for name, axes in resolved.items()
    }


def _check_names(given: Iterable[str], known: Mapping[str, object], what: str) -> None:
    for name in given:
        if name not in known:
            remedy = f"use {', '.join(map(repr, known))}" if known else "it has none, so leave that out"
            raise AscforgeError(f"the model has no {what} named {name!r}; {remedy}")


def _match(name: str, axes: tuple[Axis, ...], shape: Shape, bound: dict[str, tuple[int, str]]) -> None:
    if len(axes) != len(shape) or any(
        isinstance(a, int) and a != n for a, n in zip(axes, shape, strict=True)
    ):
        raise AscforgeError(
            f"input {name!r} is declared as {format_axes(axes)} but was given {format_shape(shape)}; "
            "keep its rank and its fixed lengths"
        )
    for axis, length in zip(axes, shape, strict=True):
        if isinstance(axis, str):
            earlier, source = bound.setdefault(axis, (length, f"input {name!r}"))
            if earlier != length:
                raise AscforgeError(
                    f"input {name!r} {format_axes(axes)} was given {format_shape(shape)}, but {source} "
                    f"makes {axis} {earlier}; give that axis one length"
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
        f"{name!r} {'of any rank' if name in unranked else format_axes(free[name])}" for name in free
    )
    return UnboundError(
        f"free axes are left unbound in input {inputs}; "
        f"pass {' '.join(dict.fromkeys(options))} with the lengths that you need"
    )


def format_axes(axes: tuple[Axis, ...]) -> str:
    return f"[{','.join('?' if axis is None else str(axis) for axis in axes)}]"
