"""Runs a function on symbolic tensors, and makes a graph of what it returns and writes."""

import dis
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import dropwhile, takewhile
from pathlib import PurePath
from typing import Any, cast

import numpy as np

from ascforge.compiler.frontend.tracer.access import read
from ascforge.compiler.frontend.tracer.carrying import Stale
from ascforge.compiler.frontend.tracer.declaration import Declaration, by_rows
from ascforge.compiler.frontend.tracer.dtypes import leaves, map_tree
from ascforge.compiler.frontend.tracer.iteration import MAX_RUNS, LoopPlan, NeedsValues, Retrace
from ascforge.compiler.frontend.tracer.nodes import extract
from ascforge.compiler.frontend.tracer.parameters import Parameters
from ascforge.compiler.frontend.tracer.probes import Probe
from ascforge.compiler.frontend.tracer.scalar import with_symbolic_extrema
from ascforge.compiler.frontend.tracer.snapshot import Snapshot
from ascforge.compiler.frontend.tracer.state import (
    TracerState,
    TraceScope,
    current,
    imported_by,
    is_library,
    tracing,
)
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.compiler.passes.branches import guard_reads
from ascforge.ir.builder import Builder
from ascforge.ir.constants import Constant
from ascforge.ir.conversion import convert
from ascforge.ir.dtypes import Array, Shape, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node, Origin, upstream
from ascforge.ir.input_sizes import size_sources
from ascforge.ir.sizes import FixedSizeNeeded, bind, dim, dims_of
from ascforge.ir.value import Value

_VARIABLE_OPS = {*dis.haslocal, *dis.hasfree}


@dataclass(frozen=True)
class Placeholder:
    """Where a tensor stands among a function's arguments or results."""

    name: str
    type: TensorType
    declaration: Declaration = Declaration()  # noqa: RUF009


@dataclass(frozen=True)
class Traced:
    graph: Graph
    """Its parameters are still inputs, so that they can be differentiated."""
    parameters: Parameters
    result: Any = None
    """What the function returned, with a Placeholder for each tensor."""
    written: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    probes: tuple[Probe, ...] = ()
    probed: Mapping[Node, str] = field(default_factory=dict)
    """The output that holds each of the probes' values."""
    fixed: Mapping[str, Array] = field(default_factory=dict)
    """The arguments that are compiled in."""
    loaded: frozenset[str] = frozenset()
    """The arguments that its loops read counts and offsets from."""
    with_plain_loops: "Callable[..., Traced] | None" = None
    """If a loop was rolled or an axis is free: traces it again for some sizes and tables, in plain Python."""

    def weights(self, given: Mapping[str, Any], seed: int) -> dict[str, Constant]:
        return self.parameters.values(self.graph, given, seed)


def definition(function: Callable[..., Any]) -> Origin:
    function = inspect.unwrap(function)
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return Origin(name, f"{PurePath(code.co_filename).name}:{code.co_firstlineno}" if code else name)


@dataclass(frozen=True)
class TraceRequest:
    notes: tuple[str, ...] = ()
    """Those that the function's decorator has earned."""
    data: Mapping[str, Constant] = field(default_factory=dict)
    """Values of arguments, to be compiled in only if a bound, an offset or a branch depends on them."""
    weights: frozenset[str] = frozenset()
    """The arguments that the caller will bind as constants."""
    probing: bool = False
    dump: tuple[str, ...] = ()
    """Variables of the function that become outputs too."""
    differentiated: bool = False
    """Whether the caller adds the backward pass, for which no loop may carry a value."""
    optional_ranges: bool = False
    """Whether the caller would rather fix the free axes than run the function twice or compile values in."""


def trace_call(function: Callable[..., Any], call: inspect.BoundArguments, request: TraceRequest) -> Traced:
    """`call` has a Placeholder for each tensor."""
    return _Retracer(function, call, request).trace()


class _Retracer:
    """Runs a function until its plan suits its loops, each time from the Python state that it first found."""

    def __init__(
        self, function: Callable[..., Any], call: inspect.BoundArguments, request: TraceRequest
    ) -> None:
        self.function, self.call, self.request = function, call, request
        self.outer = replace(current())
        self.dims = dims_of([x.type for x in placeholders_in(call)])
        self.start = self._snapshot()
        hidden = self.start.hidden
        self.cannot_rewind = hidden and f"the function uses a {hidden} from outside, which cannot be rewound"
        self.fixed: dict[str, Array] = {}
        """The arguments that are compiled in."""

    def trace(self) -> Traced:
        if self.dims and self.cannot_rewind and self.request.optional_ranges:
            raise AscforgeError(self.cannot_rewind)
        plan = LoopPlan(self.cannot_rewind)
        while True:
            state = self._state(plan)
            try:
                with with_symbolic_extrema(self.function) if self.dims else nullcontext():
                    traced = _trace_once(self.function, self.call, state, self.fixed, self.request)
                _check_sizes_show(traced.graph)
            except (NeedsValues, Exception) as error:
                following = self._without_culprit(plan, state, error)
                if not (following or isinstance(error, NeedsValues)):
                    if self.dims:  # the caller may try again with other sizes
                        self.start.restore()
                    raise
                plan = following or self._compile_in(plan, cast(NeedsValues, error))
            except Retrace:
                pass
            else:
                trips = state.largest_nest
                plain = partial(self._with_plain_loops, trips) if trips or self.dims else None
                return replace(traced, fixed=self.fixed, loaded=plan.loaded, with_plain_loops=plain)
            self.start.restore()

    def _snapshot(self) -> Snapshot:
        return Snapshot([self.function, dict(self.call.arguments)], undoable=True)

    def _state(self, plan: LoopPlan) -> TracerState:
        plan.abandoned = None
        return TracerState(
            TraceScope(),
            plan,
            differentiating=self.request.differentiated,
            amp=self.outer.amp,
            options={group: dict(settings) for group, settings in self.outer.options.items()},
            probes=[] if self.request.probing else None,
            notes=dict.fromkeys(filter(None, [*self.request.notes, plan.not_loaded])),
        )

    def _without_culprit(self, plan: LoopPlan, state: TracerState, error: BaseException) -> LoopPlan | None:
        """The next plan, if a nest or a loaded integer may be to blame."""
        reason, nest = _as_reason(error), state.nest
        names = list(error.names) if isinstance(error, NeedsValues) else []
        names += nest.sources(names) if nest else []
        needed = {x.name for x in placeholders_in(self.call)}.intersection(names)
        may_load = not (self.cannot_rewind or self.fixed or plan.not_loaded or self.request.differentiated)
        if needed - plan.loaded and may_load:
            return LoopPlan(loaded=plan.loaded | needed)
        if nest and not (plan.loaded and nest.loop.lookups):
            plan.not_nested[nest.site] = reason
            return plan
        if plan.loaded:
            tables = ", ".join(map(repr, sorted(plan.loaded)))
            return LoopPlan(not_loaded=f"{tables} cannot be read at run time: {reason}")
        return replace(plan, may_nest=False) if state.loop and not isinstance(error, NeedsValues) else None

    def _compile_in(self, plan: LoopPlan, need: NeedsValues) -> LoopPlan:
        if self.dims and self.request.optional_ranges:
            self.start.restore()
            why = f", as {plan.not_loaded}" if plan.not_loaded else ""
            raise AscforgeError(f"the values of {need.names[0]!r} are compiled in{why}", need.where) from None
        _check_can_fix(need, self.request.data, self.cannot_rewind)
        self.fixed |= {name: np.array(self.request.data[name]) for name in need.names}
        return LoopPlan(not_loaded=plan.not_loaded)

    def _with_plain_loops(
        self, trips: int, sizes: Mapping[str, int], tables: Mapping[str, Array] = {}
    ) -> Traced:
        sizes = {**{name: x.high for name, x in self.dims.items()}, **sizes}
        if (trips := bind(trips, sizes)) > MAX_RUNS:
            raise AscforgeError(f"its loops make {trips:,} trips, over the limit of {MAX_RUNS:,}")
        call = with_shapes(self.call, lambda x: bind(x.type.shape, sizes))
        now = self._snapshot()
        self.start.restore()
        try:
            with self.outer.environment():
                state = self._state(LoopPlan("it is run as plain Python", MAX_RUNS))
                return _trace_once(self.function, call, state, {**self.fixed, **tables}, self.request)
        except NeedsValues as need:
            raise AscforgeError(f"that run needs the values of {need.names[0]!r}", need.where) from None
        finally:
            now.restore()


def _as_reason(error: BaseException) -> str:
    """It names none of a nest's own dims, which mean nothing to the user."""
    if not isinstance(error, NeedsValues | AscforgeError):
        return "its Python code cannot be followed"
    where = (error.where or "an op").partition(": ")[0]
    if isinstance(error, NeedsValues | FixedSizeNeeded):
        return f"{where} needs a value that is not known while it is traced"
    if Stale.__name__ in error.message:
        return "a Python value changes from one iteration to the next"
    if "#" in error.message:
        return f"{where} needs valid lengths to agree that may differ"
    return error.message.partition(";")[0]


def placeholders_in(call: inspect.BoundArguments) -> list[Placeholder]:
    return [x for x in leaves(dict(call.arguments)) if isinstance(x, Placeholder)]


def with_shapes(
    call: inspect.BoundArguments, shape_of: Callable[[Placeholder], Shape]
) -> inspect.BoundArguments:
    def changed(_: str, x: Any) -> Any:
        return replace(x, type=TensorType(x.type.dtype, shape_of(x))) if isinstance(x, Placeholder) else x

    return inspect.BoundArguments(call.signature, map_tree(changed, dict(call.arguments)))


def _check_sizes_show(graph: Graph) -> None:
    """A run reads its sizes from the inputs, and an output that is only written is not among them."""
    shown = {x.size.name for x in size_sources({name: node.shape for name, node in graph.inputs.items()})}
    if hidden := [dim(x.name, x.low, x.high) for name, x in graph.dims.items() if name not in shown]:
        raise FixedSizeNeeded(sum(hidden))


def _check_can_fix(need: NeedsValues, data: Collection[str], cannot_rewind: str | None) -> None:
    lacking = [name for name in need.names if name not in data]
    if lacking or cannot_rewind:
        way_out = (
            f"give {lacking[0]!r} with --inputs or --weights"
            if lacking
            else f"{cannot_rewind}, so make it inside"
        )
        names = ", ".join(map(repr, need.names))
        raise AscforgeError(
            f"a bound, an offset or a branch depends on the values of {names}; {way_out}", need.where
        )


def _trace_once(
    function: Callable[..., Any],
    call: inspect.BoundArguments,
    trace: TracerState,
    fixed: Mapping[str, Array],
    request: TraceRequest,
) -> Traced:
    origin = definition(function)
    arguments: dict[str, Tensor] = {}
    inputs: dict[str, Node] = {}

    def enter(_: str, given: Any) -> Any:
        if not isinstance(given, Placeholder):
            return given
        name = given.name
        if name in fixed:
            table = convert(name, fixed[name], given.type.dtype.numpy, [])
            tensor = Tensor._of(trace.builder.const(table).node)
            tensor._table, tensor._was_read = table, True
            trace.note(
                f"a bound, an offset or a branch depends on {name!r}, so its given value is compiled in"
            )
        else:
            inputs[name] = trace.builder.input(name, given.type).node
            tensor = Tensor._of(by_rows(Value(trace.builder, inputs[name]), given.declaration).node)
            if name not in request.weights and (note := given.declaration.layout_note(name, given.type)):
                trace.note(note)
            tensor._is_loaded = trace.plan is not None and name in trace.plan.loaded
        tensor.name, tensor._declaration, tensor._is_argument = name, given.declaration, True
        arguments[name] = tensor
        return tensor

    with tracing(trace):
        with trace.builder.at(origin):
            symbolic = inspect.BoundArguments(call.signature, map_tree(enter, dict(call.arguments)))
        result = function(*symbolic.args, **symbolic.kwargs)
        for error in trace.size_errors:  # a traceback starts at the frame that caught it
            if error.__traceback__ and not is_library(error.__traceback__.tb_frame):
                raise error
        if trace.nest:
            raise AscforgeError("it is left early")
        if trace.plan and trace.plan.abandoned:
            trace.plan.abandoned.unroll("it is left early")
        with trace.builder.at(origin):
            return finish(
                origin.op,
                arguments,
                inputs,
                result,
                trace,
                _may_go_unused(function, arguments),
                variables(trace, request.dump),
            )


def variables(trace: TracerState, names: Sequence[str]) -> dict[str, Tensor]:
    """As the function left them. A tensor may also go by its `name`."""
    local = trace.frame.f_locals if trace.frame and names else {}
    tensors = {name: x for name, x in local.items() if isinstance(x, Tensor) and not x.is_empty()}
    tensors = {x.name: x for x in tensors.values() if x.name} | tensors
    if unknown := [name for name in names if name not in tensors]:
        raise AscforgeError(f"no tensor is called {unknown[0]!r}; dump one of {', '.join(tensors)}")
    return {name: tensors[name] for name in names}


def _may_go_unused(function: Callable[..., Any], arguments: Mapping[str, Tensor]) -> set[str]:
    """Never a name that the code assigns to, which looks like a slip for writing to it.

    PyPTO's programs pass spare tensors. Elsewhere it must be an input that some branch mentions.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return set()
    uses = [(use.opname, use.argval) for use in dis.get_instructions(code) if use.opcode in _VARIABLE_OPS]
    # From Python 3.13 one instruction may do the work of two, as STORE_FAST_LOAD_FAST does.
    pairs = [
        pair
        for opname, names in uses
        for pair in zip(
            re.findall("LOAD|STORE", opname), [names] if isinstance(names, str) else names, strict=False
        )
    ]
    stored = {name for action, name in pairs if action == "STORE"}
    if "pypto" in imported_by(code):
        return arguments.keys() - stored
    inputs = takewhile(lambda name: not arguments[name]._was_written, arguments)
    return {name for _, name in pairs}.intersection(inputs) - stored


def finish(
    name: str,
    arguments: Mapping[str, Tensor],
    inputs: Mapping[str, Node],
    result: Any,
    trace: TracerState,
    optional: Collection[str] = (),
    dumped: Mapping[str, Tensor] | None = None,
) -> Traced:
    """An `optional` argument may go unused, so long as another is written."""
    written = tuple(label for label, tensor in arguments.items() if tensor._was_written)
    for label in (x for x in written if x in inputs and arguments[x].dim != inputs[x].type.rank):
        raise AscforgeError(f"{label!r} is given in NZ fractals, which cannot be written; give it by rows")
    unused = [label for label, tensor in arguments.items() if not (tensor._was_written or tensor._was_read)]
    outputs = {label: read(trace.builder, arguments[label]).node for label in written}

    def leave(label: str, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        label = label.replace(".", "_") if label.startswith("output") else label
        while label in outputs or label in inputs:
            label += "_out"
        outputs[label] = read(trace.builder, tensor).node
        return Placeholder(label, outputs[label].type)

    named = isinstance(result, dict) or hasattr(result, "_fields")
    result = map_tree(leave, result, "" if named else "output")
    if len(outputs) == len(written):
        _check_written(written, [x for x in unused if not written or x not in optional])
        for label in dropwhile(lambda x: x not in written, arguments):
            if label in unused:
                trace.note(f"{label!r} comes after an output but is never written, nor read")
    outputs |= {
        label: read(trace.builder, x).node for label, x in (dumped or {}).items() if label not in outputs
    }
    shown = dict.fromkeys(x for probe in trace.probes or () for x in probe.parts if isinstance(x, Node))
    probed = {node: f"probe.{number}" for number, node in enumerate(shown)}
    outputs |= {label: node for node, label in probed.items()}
    # An output is an input too only where its earlier contents matter.
    live = set(upstream(outputs.values()))
    if trace.plan and (missed := live & trace.dropped.keys()):
        for site, slot in map(trace.dropped.__getitem__, missed):
            trace.plan.kept[site].add(slot)
        raise Retrace
    needed = [node for label, node in inputs.items() if node in live or label not in written]
    parameters = Parameters()

    read_whole = {x for node in live if node.op != "slice" for x in node.inputs} | {*outputs.values()}

    def leaf(builder: Builder, node: Node) -> Value:
        if node.op == "unwritten":
            if node in read_whole or not node.attrs["may_pad"]:
                raise AscforgeError(f"{node.type} is read where nothing was written to it; write it first")
            trace.note(
                f"{node.origin.where}: a part of {node.type} is read but never written, and counts as 0"
            )
            return builder.const(0, node.dtype).broadcast(node.shape)
        return parameters.declare(builder, node) if node.op == "param" else builder.const(node.attrs["value"])

    graph = guard_reads(extract(name, needed, outputs, leaf))
    return Traced(graph, parameters, result, written, tuple(trace.notes), tuple(trace.probes or ()), probed)


def _check_written(written: Sequence[str], unused: Sequence[str]) -> None:
    if unused:
        name = unused[-1]
        raise AscforgeError(
            f"{name!r} is never written, nor read; write an output with `{name}[:] = value` or assemble, "
            f"since `{name} = value` only rebinds the name, and remove an input that is not needed"
        )
    if not written:
        raise AscforgeError(
            "no tensor is returned and no output is written; return one, or use `y[:] = value`"
        )
