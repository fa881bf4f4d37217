"""Runs a function on symbolic tensors, and makes a graph of what it returns and writes."""

import dis
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from ascforge.compiler.frontend.tracer.access import read
from ascforge.compiler.frontend.tracer.declaration import Declaration
from ascforge.compiler.frontend.tracer.iteration import MAX_RUNS, LoopPlan, Retrace
from ascforge.compiler.frontend.tracer.nodes import extract, upstream
from ascforge.compiler.frontend.tracer.parameters import Parameters
from ascforge.compiler.frontend.tracer.snapshot import Snapshot
from ascforge.compiler.frontend.tracer.state import TracerState, TraceScope, current, tracing
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.compiler.frontend.tracer.trees import map_tree
from ascforge.compiler.passes.branches import guard_reads
from ascforge.ir.builder import Builder
from ascforge.ir.constants import Constant
from ascforge.ir.dtypes import TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node, Origin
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
    with_plain_loops: "Callable[[], Traced] | None" = None
    """If a loop was rolled: traces the function again, with every loop run as Python's own."""

    def weights(self, given: Mapping[str, Any], seed: int) -> dict[str, Constant]:
        return self.parameters.values(self.graph, given, seed)


def definition(function: Callable[..., Any]) -> Origin:
    function = inspect.unwrap(function)
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return Origin(name, f"{PurePath(code.co_filename).name}:{code.co_firstlineno}" if code else name)


def trace_call(
    function: Callable[..., Any], call: inspect.BoundArguments, notes: Sequence[str] = ()
) -> Traced:
    """`call` has a Placeholder for each tensor.

    Each loop that does not roll starts the function again, from the Python state that it first found.
    """
    outer = current()
    amp, environment = outer.amp, outer.environment

    def snapshot() -> Snapshot:
        return Snapshot([function, dict(call.arguments)], undoable=True)

    def attempt(plan: LoopPlan) -> tuple[Traced, int]:
        plan.abandoned = None
        with tracing(TracerState(TraceScope(), plan, amp=amp, notes=dict.fromkeys(notes))) as trace:
            return _attempt(function, call, trace, plan), trace.largest_nest

    def with_plain_loops() -> Traced:
        if nest > MAX_RUNS:
            raise AscforgeError(f"its loops make {nest:,} trips, over the limit of {MAX_RUNS:,}")
        now = snapshot()
        start.restore()
        try:
            with environment():
                return attempt(LoopPlan("it is run as plain Python", MAX_RUNS))[0]
        finally:
            now.restore()

    start = snapshot()
    plan = LoopPlan(
        start.hidden and f"the function uses a {start.hidden} from outside, which cannot be rewound"
    )
    while True:
        with suppress(Retrace):
            traced, nest = attempt(plan)
            return replace(traced, with_plain_loops=with_plain_loops) if nest else traced
        start.restore()


def _attempt(
    function: Callable[..., Any], call: inspect.BoundArguments, trace: TracerState, plan: LoopPlan
) -> Traced:
    origin = definition(function)
    arguments: dict[str, Tensor] = {}
    inputs: dict[str, Node] = {}

    def enter(_: str, placeholder: Any) -> Any:
        if not isinstance(placeholder, Placeholder):
            return placeholder
        inputs[placeholder.name] = trace.builder.input(placeholder.name, placeholder.type).node
        arguments[placeholder.name] = tensor = Tensor._of(inputs[placeholder.name])
        tensor.name, tensor._declaration, tensor._is_argument = (
            placeholder.name,
            placeholder.declaration,
            True,
        )
        return tensor

    with trace.builder.at(origin):
        symbolic = inspect.BoundArguments(call.signature, map_tree(enter, dict(call.arguments)))
    result = function(*symbolic.args, **symbolic.kwargs)
    if plan.abandoned:
        plan.abandoned.unroll("it is left early")
    with trace.builder.at(origin):
        return finish(origin.op, arguments, inputs, result, trace, _only_loaded(function))


def _only_loaded(function: Callable[..., Any]) -> set[str]:
    """The names that a function's code mentions and never assigns to."""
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
    return {name for _, name in pairs} - {name for action, name in pairs if action == "STORE"}


def finish(
    name: str,
    arguments: Mapping[str, Tensor],
    inputs: Mapping[str, Node],
    result: Any,
    trace: TracerState,
    optional: Collection[str] = (),
) -> Traced:
    """An `optional` argument may go unused, as on a branch not taken, if no output comes before it."""
    written = tuple(label for label, tensor in arguments.items() if tensor._was_written)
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
        before_outputs = list(arguments)[: list(arguments).index(written[0])] if written else []
        _check_written(written, [x for x in unused if x not in optional or x not in before_outputs])
    # An output is an input too only where its earlier contents matter.
    live = set(upstream(outputs.values()))
    needed = [node for label, node in inputs.items() if node in live or label not in written]
    parameters = Parameters()

    def leaf(builder: Builder, node: Node) -> Value:
        return parameters.declare(builder, node) if node.op == "param" else builder.const(node.attrs["value"])

    graph = guard_reads(extract(name, needed, outputs, leaf))
    return Traced(graph, parameters, result, written, tuple(trace.notes))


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
