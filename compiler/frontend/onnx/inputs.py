"""A model's inputs, and the binding of their free axes."""

import shlex
from collections.abc import Iterable, Mapping

import onnx

from ascforge.compiler.frontend.onnx.loading import Source, load_model
from ascforge.compiler.frontend.onnx.tensors import graph_dtype
from ascforge.ir.dtypes import DType, Shape, TensorType, format_shape
from ascforge.ir.errors import AscforgeError

Axis = int | str | None
"""A fixed length, the name of a free axis, or None for a free axis without a name."""
Declared = tuple[DType, tuple[Axis, ...]]

# Exporters write these for axes that have nothing to do with one another.
_PLACEHOLDERS = ("", "?", "None", "-1")


class UnboundError(AscforgeError):
    """Some input has an axis of unknown length."""


def declared_inputs(model: Source) -> dict[str, Declared]:
    """The inputs that a caller must supply, in order. Older models also list their weights as inputs."""
    model = load_model(model)
    weights = {tensor.name for tensor in model.proto.graph.initializer}
    declared: dict[str, Declared] = {}
    for info in model.proto.graph.input:
        where = f"{model.where}: input {info.name!r}"
        if info.name in declared:
            raise AscforgeError("two inputs have this name; rename one", where)
        if info.name not in weights:
            try:
                declared[info.name] = _declaration(info.type)
            except AscforgeError as error:
                raise AscforgeError(error.message, where) from None
    return declared


def _declaration(type: onnx.TypeProto) -> Declared:
    kind = (type.WhichOneof("value") or "untyped").removesuffix("_type")
    if kind != "tensor":
        raise AscforgeError(f"{kind} values are not supported; export the model with plain tensors")
    return graph_dtype(type.tensor_type.elem_type), tuple(map(_axis, type.tensor_type.shape.dim))


def _axis(dim: onnx.TensorShapeProto.Dimension) -> Axis:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _PLACEHOLDERS else dim.dim_param


def bind_inputs(
    source: Source, shapes: Mapping[str, Shape], dims: Mapping[str, int]
) -> dict[str, TensorType]:
    """The type of each input. A named axis that one shape binds is bound in every input."""
    model = load_model(source)
    declared = declared_inputs(model)
    unranked = {info.name for info in model.proto.graph.input if not info.type.tensor_type.HasField("shape")}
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
            f"input {name!r} is declared as {_text(axes)} but was given {format_shape(shape)}; "
            "keep its rank and its fixed lengths"
        )
    for axis, length in zip(axes, shape, strict=True):
        if isinstance(axis, str):
            earlier, source = bound.setdefault(axis, (length, f"input {name!r}"))
            if earlier != length:
                raise AscforgeError(
                    f"input {name!r} {_text(axes)} was given {format_shape(shape)}, but {source} "
                    f"makes {axis} {earlier}; give that axis one length"
                )


def _unbound(free: Mapping[str, tuple[Axis, ...]], unranked: set[str]) -> UnboundError:
    options: list[str] = []
    for name, axes in free.items():
        if None in axes:
            example = "x".join(str(axis if isinstance(axis, int) else 1) for axis in axes)
            options.append(f"--shape {shlex.quote(f'{name}={example}')}")
        else:
            options += [f"--dim {shlex.quote(f'{axis}=1')}" for axis in axes if isinstance(axis, str)]
    inputs = ", ".join(
        f"{name!r} {'of any rank' if name in unranked else _text(free[name])}" for name in free
    )
    return UnboundError(
        f"free axes are left unbound in input {inputs}; "
        f"pass {' '.join(dict.fromkeys(options))} with the lengths that you need"
    )


def _text(axes: tuple[Axis, ...]) -> str:
    return f"[{','.join('?' if axis is None else str(axis) for axis in axes)}]"
