"""A function to be traced, and the ways in which its tensors get their types."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import is_dataclass, replace
from functools import cached_property, update_wrapper
from typing import Any

import numpy as np

from ascforge.compiler.frontend.tracer.declaration import Declaration, bind_free_axes
from ascforge.compiler.frontend.tracer.dtypes import (
    Axis,
    TileOpFormat,
    as_array,
    converted,
    default_dtype,
    is_torch,
    map_tree,
)
from ascforge.compiler.frontend.tracer.state import current, tracing, user_call, user_frame
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.compiler.frontend.tracer.tracing import (
    Placeholder,
    Traced,
    TraceRequest,
    definition,
    finish,
    placeholders_in,
    trace_call,
    variables,
    with_shapes,
)
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import Array, DType, Shape, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Node
from ascforge.ir.sizes import bind, dim, dims_of


class CallArguments:
    """A function's arguments, with each tensor taken out and a Placeholder left in its place."""

    def __init__(self, function: "Function", args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.given: dict[str, Any] = {}
        """The caller's own objects."""
        self.arrays: dict[str, Array] = {}
        self._dims: dict[str, int] = {}
        try:
            self.bound = function._signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(function._signature.parameters)
            raise AscforgeError(f"{error}; pass ({names}), outputs included") from None
        for name, value in self.bound.arguments.items():
            declaration = None if value is None else function._declarations.get(name)
            self.bound.arguments[name] = (
                self._take(name, value, declaration) if declaration else map_tree(self._sort, value, name)
            )

    def _sort(self, name: str, value: Any) -> Any:
        is_tensor = isinstance(value, np.ndarray | Tensor) or is_torch(value)
        return self._take(name, value, Declaration()) if is_tensor else value

    def _take(self, name: str, value: Any, declaration: Declaration) -> Placeholder:
        if isinstance(value, Tensor):
            declaration = (
                declaration if declaration.format.value else replace(declaration, format=value.format)
            )
            array = value.numpy() if value._has_value else np.zeros(value._shape, value.dtype.numpy)
        else:
            array = as_array(value)
        # Python numbers have no dtype of their own, and no chip has float64.
        wanted = declaration.dtype
        untyped = array.dtype == np.float64 or isinstance(value, list | tuple | int)
        adopts = wanted is not None and untyped and (wanted.is_float or array.dtype.kind != "f")
        type = TensorType(wanted if wanted and adopts else default_dtype(array), array.shape)
        declaration = replace(declaration, dtype=None) if declaration.implied else declaration
        declaration.check(name, type, self._dims)
        self.given[name] = value
        self.arrays[name] = array if array.dtype == type.dtype.numpy else converted(array, type.dtype)
        return Placeholder(name, type, declaration)

    @cached_property
    def dynamic_axes(self) -> dict[tuple[str, int], str]:
        """A name for each dynamic axis of each tensor. Those that have none share one if they are as long."""
        by_length = {length: name for name, length in reversed(self._dims.items())}
        return {
            (x.name, number): axis.name or by_length.setdefault(length, f"{x.name}_{number}")
            for x in placeholders_in(self.bound)
            for number, (axis, length) in enumerate(zip(x.declaration.axes, x.type.shape, strict=False))
            if isinstance(axis, Axis) and axis.dynamic and x.declaration.logical(x.type) == x.type
        }

    @property
    def lengths(self) -> dict[str, int]:
        return {axis: self.arrays[name].shape[number] for (name, number), axis in self.dynamic_axes.items()}

    def shape_with(self, x: Placeholder, sizes: Mapping[str, Any]) -> Shape:
        return tuple(sizes.get(self.dynamic_axes.get((x.name, i), ""), n) for i, n in enumerate(x.type.shape))

    @property
    def key(self) -> Hashable:
        """Equal for calls that differ at most in the lengths of dynamic axes."""
        objects, names = [], {name: name for name in self.lengths}

        def describe(_: str, value: Any) -> str:
            plain = isinstance(value, Placeholder | int | float | np.generic) or is_dataclass(value)
            objects.append(None if plain or not isinstance(value, Hashable) else value)
            if not isinstance(value, Placeholder):
                return repr(value)
            return f"{value.type.dtype} {self.shape_with(value, names)} {value.declaration.format}"

        return repr(map_tree(describe, dict(self.bound.arguments))), current().amp, *objects


class Function:
    """Called while another function is traced, it becomes part of that one."""

    def __init__(self, function: Callable[..., Any], notes: Sequence[str] = ()) -> None:
        if not callable(function):
            raise AscforgeError(
                f"a value of type {type(function).__name__} is not a function or a model; pass one"
            )
        update_wrapper(self, function, updated=())
        self._function = function
        self._notes = tuple(notes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for text in self._notes:
            current().note(text)
        return self._function(*args, **kwargs)

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._function)

    @cached_property
    def _declarations(self) -> dict[str, Declaration]:
        """Of the parameters that are annotated as tensors."""
        found = {}
        for name, parameter in self._signature.parameters.items():
            annotation = self._evaluated(name, parameter.annotation)
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                if isinstance(annotation, Tensor):
                    found[name] = annotation._declaration
                elif annotation is Tensor:
                    found[name] = Declaration()
        return found

    def _evaluated(self, name: str, annotation: Any) -> Any:
        """`from __future__ import annotations` leaves them as text."""
        if not isinstance(annotation, str) or "tensor" not in annotation.lower():
            return annotation
        function = inspect.unwrap(self._function)
        try:
            return eval(annotation, function.__globals__, dict(inspect.getclosurevars(function).nonlocals))
        except NameError as error:
            raise AscforgeError(
                f"the annotation of {name!r} cannot be evaluated, as {error}; "
                "remove `from __future__ import annotations`, or use module-level names",
                definition(function).where,
            ) from None

    def _trace(self, call: CallArguments, *, probing: bool = False, sizes: Mapping[str, int] = {}) -> Traced:
        """`sizes` has ranges for some of the dynamic axes."""
        request = TraceRequest(self._notes, call.arrays, probing=probing, optional_ranges=True)
        return trace_call(
            self._function, with_shapes(call.bound, lambda x: call.shape_with(x, sizes)), request
        )

    def trace_example(self, args: Sequence[Any]) -> Traced:
        with Builder().at(definition(self._function)):
            call = CallArguments(self, args, {})
        return self._trace(call)

    def tensors(self) -> dict[str, Declaration]:
        """The parameters that need a tensor when there is no call to go by, outputs included."""
        return {
            name: self._declarations.get(name, Declaration())
            for name, parameter in self._signature.parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    def trace_declared(
        self,
        shapes: Mapping[str, Shape],
        dims: Mapping[str, int],
        dtypes: Mapping[str, DType] | None = None,
        request: TraceRequest | None = None,
    ) -> Traced:
        """Traces from the annotations. `dtypes` matter only where those leave the dtype open."""
        optional = {name: self._declarations[name] for name in shapes if name in self._declarations}
        declared = self.tensors() | optional
        with Builder().at(definition(self._function)):
            types = bind_free_axes(declared, shapes, dims, dtypes or {})
        request = replace(request or TraceRequest(), notes=self._notes)

        def trace(ties: Mapping[str, int]) -> Traced:
            given = {
                name: Placeholder(name, bind(type, ties), declared[name]) for name, type in types.items()
            }
            return trace_call(self._function, inspect.BoundArguments(self._signature, given), request)

        try:
            return trace({})
        except AscforgeError:
            # Axes without a name that were given one range are probably one axis.
            unnamed = [x for name, x in dims_of(types).items() if name not in dims]
            firsts = {(x.low, x.high): dim(x.name, x.low, x.high) for x in reversed(unnamed)}
            if len(firsts) == len(unnamed):
                raise
        return trace({x.name: firsts[x.low, x.high] for x in unnamed})


class BuiltFunction(Function):
    """What a `with function(...)` block built."""

    def __init__(
        self, name: str, finish: Callable[[TraceRequest], Traced], inputs: Mapping[str, Node]
    ) -> None:
        self.__name__, self._finish, self._inputs = name, finish, inputs

    @cached_property
    def _traced(self) -> Traced:
        return self._finish(TraceRequest())

    def tensors(self) -> dict[str, Declaration]:
        return {
            name: Declaration(node.shape, False, node.dtype)
            for name, node in self._traced.graph.inputs.items()
        }

    def trace_declared(
        self,
        shapes: Mapping[str, Shape],
        dims: Mapping[str, int],
        dtypes: Mapping[str, DType] | None = None,
        request: TraceRequest | None = None,
    ) -> Traced:
        bind_free_axes(self.tensors(), shapes, dims, {})
        return self._finish(request) if request else self._traced


last_block: ContextVar[BuiltFunction | None] = ContextVar("last_block", default=None)


@contextmanager
def function(name: str, *args: Any) -> Iterator[range]:
    """PyPTO's older style: builds a function over tensors that were declared beforehand."""
    tensors: dict[str, Tensor] = {}
    inputs: dict[str, Node] = {}
    outer, frame = current(), user_frame()
    with user_call("function") as origin:
        if outer.scope or not isinstance(name, str):
            raise AscforgeError("it takes a name and declared tensors, outside any jit function; pass those")
        builder = Builder()
        for number, tensor in enumerate(x for x in args if isinstance(x, Tensor)):
            unique = tensor.name and tensor.name not in tensors
            label = tensor.name if unique else f"{tensor.name or 'tensor'}_{number}"
            with builder.at(origin):
                tensors[label], inputs[label] = tensor, builder.input(label, tensor._contents.type).node
            tensor._hold(inputs[label])
            tensor._was_read = tensor._was_written = False
            tensor._is_argument = True
    trace = replace(outer, probes=[], frame=frame, notes=dict(outer.notes))
    for label in (x for x, tensor in tensors.items() if tensor.format is TileOpFormat.TILEOP_NZ):
        trace.note(f"the kernels take {label!r} row-major; for NZ memory, use a jit function")
    with tracing(trace):
        yield range(1)  # PyPTO's programs may put the body in a loop over this
    tensors = {label: _frozen(tensor) for label, tensor in tensors.items()}

    def finished(request: TraceRequest) -> Traced:
        shown = trace if request.probing else replace(trace, probes=None)
        with Builder().at(origin), tracing(shown):
            return finish(name, tensors, inputs, None, shown, tensors, variables(trace, request.dump))

    last_block.set(BuiltFunction(name, finished, inputs))


def _frozen(tensor: Tensor) -> Tensor:
    """A later block may use the same tensor."""
    frozen = copy(tensor)
    frozen._storage = copy(tensor._storage)
    return frozen


def get_last_function() -> Function | None:
    """What the latest `with function(...)` block built, for `compile`."""
    return last_block.get()
