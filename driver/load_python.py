"""Traces a Python function to suit the user's weights and data."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ascforge.compiler.frontend.tracer import Function, Traced, TraceRequest
from ascforge.compiler.frontend.tracer.declaration import Declaration
from ascforge.compiler.passes.bind import bind_inputs
from ascforge.driver.inputs import check_names, fit
from ascforge.driver.jit import Jitted
from ascforge.driver.model import Hints, Model, with_backward
from ascforge.driver.options import Options
from ascforge.driver.plain_loops import second_opinion
from ascforge.driver.probes import show_probes
from ascforge.driver.state import State
from ascforge.ir.constants import Constant
from ascforge.ir.dtypes import GRAPH_DTYPES, Array, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.sizes import is_fixed
from ascforge.runtime.array_files import Arrays

_DTYPES = {dtype.numpy: dtype for dtype in GRAPH_DTYPES}


def load_function(
    function: Function, options: Options, hints: Hints, example_inputs: Sequence[Any] | None = None
) -> Model:
    """A weight gives its value to the parameter of its name, or turns the input of its name into one."""
    tensors = function.tensors()
    axes = {getattr(axis, "name", None) for tensor in tensors.values() for axis in tensor.axes}
    options = hints.own_options(_with_jit_options(options, function), tensors, axes)
    weights = options.read_weights()
    given = _named_data(hints, {k: v for k, v in tensors.items() if k not in weights})
    if example_inputs is not None:
        traced = function.trace_example(example_inputs)
    else:
        known = {**weights, **given}
        dtypes = {name: _DTYPES[array.dtype] for name, array in known.items() if array.dtype in _DTYPES}
        # A build folder has its shapes at the upper ends, and the arrays have theirs at any size.
        shapes = _with_ranges(hints.input_shapes(tensors, {}), options.shapes, tensors)
        shapes |= _with_ranges({x: known[x].shape for x in tensors if x in known}, options.shapes, tensors)
        request = replace(_request(function, known, options, hints), weights=frozenset(weights))
        traced = function.trace_declared(shapes, options.dims, dtypes, request)
    notes = list(traced.notes)
    weights = {name: array for name, array in weights.items() if name not in traced.fixed}
    values = _parameter_values(traced, weights, options.seed, notes)
    graph = with_backward(traced.graph, values) if options.grad else bind_inputs(traced.graph, values)
    data = hints.data
    if data and traced.fixed:
        data = Arrays({name: array for name, array in given.items() if name not in traced.fixed}, data.where)
    return Model(
        graph,
        options,
        data,
        tuple(notes),
        second_opinion=second_opinion(traced, values, options),
        state=State({name: name for name in traced.written if name in graph.inputs}),
        show=partial(show_probes, traced, stream=sys.stderr),
    )


def _with_ranges(
    samples: Mapping[str, Shape], given: Mapping[str, Shape], tensors: Mapping[str, Declaration]
) -> dict[str, Shape]:
    """A range also holds for a sample of another tensor, where that has the same dynamic axis and length."""
    ranges = {
        (tensors[name].axis(number), number, length): n
        for name in given.keys() & samples.keys()
        for number, (n, length) in enumerate(zip(given[name], samples[name], strict=False))
        if not is_fixed(n) and getattr(tensors[name].axis(number), "dynamic", False)
    }
    return {
        name: tuple(ranges.get((tensors[name].axis(number), number, n), n) for number, n in enumerate(shape))
        for name, shape in samples.items()
    } | dict(given)


def _request(
    function: Function, known: Mapping[str, Constant], options: Options, hints: Hints
) -> TraceRequest:
    """Under --grad each further output would need a gradient of its own."""
    if hints.dump and options.grad:
        raise AscforgeError("the values inside a Python function cannot be dumped with --grad; drop one")
    wanted = hints.dump is not None and not options.grad and getattr(function, "_probing", True)
    return TraceRequest(data=known, probing=wanted, dump=hints.dump or (), differentiated=options.grad)


def _with_jit_options(options: Options, function: Function) -> Options:
    """What the decorator says holds wherever the caller says nothing."""
    if not isinstance(function, Jitted):
        return options
    decorated = Options.parse(weights=function._weights, seed=function._seed, **function._options)
    return options.over(decorated)


def _named_data(hints: Hints, tensors: Mapping[str, object]) -> Mapping[str, Array]:
    """Which tensors are outputs is not known before tracing, but they usually come last."""
    data = hints.data
    if data is None:
        return {}
    if data.ordered and not data.named.keys() <= tensors.keys():
        return dict(zip(tensors, data.named.values(), strict=False))
    if tensors.keys().isdisjoint(data.named):
        check_names(data.named, tensors, "tensor", data.where, spare=())
    return data.named


def _parameter_values(
    traced: Traced, weights: Mapping[str, Constant], seed: int, notes: list[str]
) -> dict[str, Constant]:
    inputs = traced.graph.inputs
    given = {
        name: fit(name, array, inputs[name].type, notes) for name, array in weights.items() if name in inputs
    }
    if weights and not given:
        raise AscforgeError(
            f"no weight, such as {next(iter(weights))!r}, is named after a tensor of the model; "
            f"use the names {', '.join(map(repr, inputs))}",
            traced.graph.name,
        )
    values = traced.weights(given, seed)
    if unused := [repr(name) for name in weights if name not in given]:
        notes.append(f"the model has no use for the weights {', '.join(unused)}")
    if weights and (drawn := [repr(name) for name in values if name not in given]):
        notes.append(f"the weights lack {', '.join(drawn)}; those come from their initialisers, seed {seed}")
    return values | given
