"""Joins the tracer to the compiler and a runtime, so that a traced function can be called."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from ascforge.compiler.frontend.tracer.dtypes import Axis, as_array, is_torch, map_tree, to_torch
from ascforge.compiler.frontend.tracer.function import CallArguments, Function, last_block
from ascforge.compiler.frontend.tracer.nodes import set_runner
from ascforge.compiler.frontend.tracer.options import ignored_notes
from ascforge.compiler.frontend.tracer.state import current, user_call, user_location
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.compiler.frontend.tracer.tracing import (
    Placeholder,
    Traced,
    TraceRequest,
    definition,
    placeholders_in,
)
from ascforge.compiler.frontend.tracer.training import with_gradient
from ascforge.compiler.passes.bind import bind_inputs
from ascforge.driver.growing import GrowingRanges
from ascforge.driver.inputs import read_weights
from ascforge.driver.options import Options
from ascforge.driver.plain_loops import second_opinion
from ascforge.driver.probes import show_probes
from ascforge.driver.program import Program, compile_traced, lower
from ascforge.driver.state import State
from ascforge.driver.user_files import files_read
from ascforge.ir.constants import Constant
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.ir.sizes import lower as lower_end
from ascforge.ir.sizes import upper

set_runner(lambda graph, arrays: compile_traced(graph).run(arrays))

_COMPILER_OPTIONS = ("target", "cores", "ub_bytes", "fuse", "amp", "hf32")
_PYPTO_OPTIONS = (
    *(f"{group}_options" for group in ("host", "codegen", "pass", "runtime", "verify", "debug")),
    "new_ir",
    "create_new_logical_tensor",
)


class _Compiled(NamedTuple):
    traced: Traced
    program: Program
    sizes: Mapping[str, int] = {}
    """The range, or the one length, of each dynamic axis."""

    def serves(self, call: CallArguments) -> bool:
        in_range = all(
            lower_end(self.sizes[name]) <= n <= upper(self.sizes[name]) for name, n in call.lengths.items()
        )
        return in_range and all(np.array_equal(call.arrays[name], x) for name, x in self.traced.fixed.items())


class Jitted(Function):
    """A function that is compiled once for each set of argument types, and run on this CPU."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        backend: str = "sim",
        weights: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        with user_call("jit"):
            if unknown := sorted(options.keys() - {*_COMPILER_OPTIONS, *_PYPTO_OPTIONS}):
                known = ", ".join((*_COMPILER_OPTIONS, "backend", "weights", "seed"))
                raise AscforgeError(f"there is no option {unknown[0]!r}; use {known}, or one of PyPTO's")
            ignored = {name: options.pop(name) for name in _PYPTO_OPTIONS if name in options}
            super().__init__(function, ignored_notes("jit", ignored))
        self._options, self._backend, self._weights, self._seed = options, backend, weights, seed
        self._compiled: dict[Hashable, list[_Compiled]] = {}
        """For each set of types, one for each set of ranges, and of values that had to be compiled in."""
        self._ranges: defaultdict[Hashable, GrowingRanges] = defaultdict(GrowingRanges)
        self._probing = dict(ignored.get("verify_options") or {}).get("enable_pass_verify") is not False

    @property
    def notes(self) -> list[str]:
        """The ignored options, the unrolled loops and the fixed axes, in the calls so far."""
        later = (
            note for each in self._compiled.values() for compiled in each for note in compiled.traced.notes
        )
        fixed = (note for ranges in self._ranges.values() for note in ranges.notes)
        return list(dict.fromkeys([*self._notes, *later, *fixed]))

    def compile(self, *args: Any, **kwargs: Any) -> Program:
        """The program that a call with these arguments runs."""
        return self._compile(self._call(args, kwargs)).program

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current().scope:
            return super().__call__(*args, **kwargs)
        call = self._call(args, kwargs)
        return _run(self._compile(call), call.given, call.arrays, self._backend)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else partial(self, instance)

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallArguments:
        with user_call(definition(self).op):
            return CallArguments(self, args, kwargs)

    def _compile(self, call: CallArguments) -> _Compiled:
        builds = self._compiled.setdefault(key := call.key, [])
        if found := next((compiled for compiled in builds if compiled.serves(call)), None):
            return found

        def largest(sizes: Mapping[str, int]) -> int:
            return max(math.prod(call.shape_with(x, sizes)) for x in placeholders_in(call.bound))

        builds.append(self._ranges[key].compile(call.lengths, partial(self._build, call), largest))
        return builds[-1]

    def _build(self, call: CallArguments, ranges: Mapping[str, int]) -> _Compiled:
        with files_read() as sources:
            traced = self._trace(call, probing=self._probing, sizes=ranges)
            weights = read_weights(self._weights)
        with user_call(definition(self).op):
            notes = (*traced.notes, *_weight_notes(weights, traced.parameters.nodes))
        values = traced.weights(weights, self._seed)
        compiled = _lowered(replace(traced, notes=notes), values, Options.parse(**self._options), sources)
        return compiled._replace(sizes=call.lengths | dict(ranges))


def _lowered(
    traced: Traced, values: Mapping[str, Constant], options: Options, sources: Collection[Path] = ()
) -> _Compiled:
    graph = bind_inputs(traced.graph, values)
    state = State({name: name for name in traced.written if name in graph.inputs})
    variants = lower(graph, options, state.in_place(graph)).variants
    return _Compiled(
        traced, Program(variants, options, second_opinion(traced, values, options), state, sources)
    )


def _run(compiled: _Compiled, given: Mapping[str, Any], arrays: Mapping[str, Array], backend: str) -> Any:
    """`given` are the caller's own objects, to which the outputs are written."""
    traced, program, _ = compiled
    with user_call(traced.graph.name):
        for name in traced.written:
            _check_writable(name, given[name])
    inputs = {name: array for name, array in arrays.items() if name in traced.graph.inputs}
    outputs = show_probes(traced, program.run(inputs, backend), sys.stdout)
    for name in traced.written:
        _write_back(given[name], outputs[name])
    convert = to_torch if any(map(is_torch, given.values())) else np.asarray
    return map_tree(lambda _, x: convert(outputs[x.name]) if isinstance(x, Placeholder) else x, traced.result)


def run_last_function(*tensors: Any) -> None:
    """Compiles what the latest `with function(...)` block built, and runs it on tensors from `from_torch`."""
    built = last_block.get()
    with user_call("run"):
        if built is None or len(tensors) != len(built._inputs):
            wanted = f"pass {', '.join(built._inputs)}" if built else "build one with `with function(...)`"
            raise AscforgeError(f"there is no function of {len(tensors)} tensors to run; {wanted}")
        given = dict(zip(built._inputs, tensors, strict=True))
        arrays = {name: x.numpy() if isinstance(x, Tensor) else as_array(x) for name, x in given.items()}
    for name, array in arrays.items():  # PyPTO passes pointers, so a buffer may be flat
        type = built._inputs[name].type
        if array.size != type.size:
            raise AscforgeError(
                f"{name!r} is {type} but is given {array.size} elements; change one of the two",
                user_location(),
            )
        arrays[name] = array.reshape(type.shape)
    traced = built._finish(TraceRequest(probing=True))
    _run(_lowered(traced, traced.weights({}, 0), Options()), given, arrays, "sim")


def without_device() -> None:
    """Kernels run on this CPU and have ended when their call returns, so there is nothing to do."""


def _weight_notes(weights: Collection[str], parameters: Collection[str]) -> list[str]:
    """A misspelt name would otherwise leave its parameter to the initialiser, unnoticed."""
    unused = [name for name in weights if name not in parameters]
    if unused and len(unused) == len(weights):
        way_out = (
            f"use the names {', '.join(map(repr, parameters))}" if parameters else "declare it with param"
        )
        raise AscforgeError(f"no weight, such as {unused[0]!r}, is named after a parameter; {way_out}")
    drawn = [name for name in parameters if weights and name not in weights]
    return [
        *(f"the weight {name!r} is not used" for name in unused),
        *(f"the weights lack {name!r}, so it comes from its initialiser" for name in drawn),
    ]


def _check_writable(name: str, output: Any) -> None:
    if not (
        isinstance(output, Tensor)
        or is_torch(output)
        or (isinstance(output, np.ndarray) and output.flags.writeable)
    ):
        raise AscforgeError(f"the output {name!r} cannot be written; pass a writable array or a torch tensor")


def _write_back(output: Any, array: Array) -> None:
    if isinstance(output, Tensor):
        output.move(Tensor(array.reshape(output._shape)))
        if output._source is not None:
            _write_back(output._source, array)
    else:
        (as_array(output) if is_torch(output) else output)[...] = array.reshape(output.shape)


@overload
def jit(func: Callable[..., Any], **options: Any) -> Jitted: ...
@overload
def jit(func: None = None, **options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compiles a function over tensors when it is first called with each set of shapes and dtypes.

    A `DYNAMIC` axis is compiled for a range of lengths, unless the function needs its value.

    The options are `target`, `cores`, `ub_bytes`, `fuse`, `amp`, `hf32`, `weights` and `seed`, as for
    `compile`, and `backend`. PyPTO's own are accepted, and listed as ignored in the function's `notes`.
    """
    return partial(Jitted, **options) if func is None else Jitted(func, **options)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Jitted:
    """A function that returns `f`'s result, which is one float, and its gradient for the arguments `argnums`.

    With `has_aux`, `f` returns a pair of that float and anything else.
    """
    return _like(f, with_gradient(f, argnums, has_aux))


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Jitted:
    """The gradient alone, or with `has_aux` the gradient and the second of `f`'s results."""
    both = with_gradient(f, argnums, has_aux)

    @wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return _like(f, gradient)


def _like(original: Callable[..., Any], function: Callable[..., Any]) -> Jitted:
    """The gradient of a jit function is compiled and run as that function is."""
    if not isinstance(original, Jitted):
        return Jitted(function)
    return Jitted(
        function,
        backend=original._backend,
        weights=original._weights,
        seed=original._seed,
        **original._options,
    )


def inline(func: Callable[..., Any] | None = None) -> Any:
    """PyPTO's `frontend.function`. Any Python function can be called from a jit function as it is."""
    return func or (lambda function: function)


def dynamic(name: str) -> Axis:
    """A dynamic axis with a name, which `dims` can bind. Its length must agree between tensors."""
    return Axis(dynamic=True, name=str(name))
