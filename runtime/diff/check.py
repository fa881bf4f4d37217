"""Checks a program twice: each kernel against its own reference, then the outputs against the model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ascforge.ir import ops
from ascforge.ir.dtypes import Array, DType, format_shape
from ascforge.ir.errors import AscforgeError, KernelError
from ascforge.ir.graph import Graph, Node
from ascforge.ir.program import LoweredProgram, Role
from ascforge.ir.target import Arch
from ascforge.runtime.diff import compare
from ascforge.runtime.diff.bounds import bound_graph
from ascforge.runtime.diff.mismatch import WrongElements
from ascforge.runtime.diff.outputs import SQUARES_OVERFLOW, Criteria, Result, check_outputs
from ascforge.runtime.diff.report import DiffReport, Failure, KernelCheck, Mismatch
from ascforge.runtime.diff.restart import StoredValues, quantises
from ascforge.runtime.diff.slabs import part, slabs
from ascforge.runtime.diff.trials import Arithmetic
from ascforge.runtime.launch import Launch
from ascforge.runtime.reference import run_graph, subgraph


@dataclass(frozen=True)
class CheckedRun:
    """A run of a model whose kernels, if it has any, have been checked."""

    model: Graph
    inputs: Mapping[str, Array]
    results: Mapping[str, Result]
    criteria: Criteria
    kernels: DiffReport
    stored: StoredValues | None = None

    def against(self, expected: Mapping[str, Array] | None = None) -> DiffReport:
        """`expected` stands in for the reference's outputs."""
        if not self.kernels.passed:
            return self.kernels
        find = self.stored.find if self.stored else None
        report = check_outputs(self.model, self.inputs, self.results, expected, self.criteria, find)
        return replace(report, kernels=self.kernels.kernels)


def diff(
    program: LoweredProgram,
    launches: Iterable[Launch],
    inputs: Mapping[str, Array],
    expected: Mapping[str, Array] | None = None,
    criteria: Criteria | None = None,
) -> DiffReport:
    return check_kernels(program, launches, inputs, criteria or Criteria()).against(expected)


def without_kernels(
    model: Graph, inputs: Mapping[str, Array], outputs: Mapping[str, Array], criteria: Criteria | None = None
) -> CheckedRun:
    results = {name: Result(array) for name, array in outputs.items()}
    return CheckedRun(model, inputs, results, criteria or Criteria(), DiffReport((), ()))


def check_kernels(
    program: LoweredProgram, launches: Iterable[Launch], inputs: Mapping[str, Array], criteria: Criteria
) -> CheckedRun:
    """Stops at the first kernel that fails."""
    outputs = {tensor.home: tensor for tensor in program.with_role(Role.OUTPUT)}
    results = {t.label: Result(np.zeros(t.type.shape, t.type.dtype.numpy)) for t in outputs.values()}
    stored = StoredValues(program.model) if quantises(program.model) else None
    checks: list[KernelCheck] = []
    failure = None
    try:
        for launch in launches:
            kernel, failure = launch.kernel, compare_launch(program, launch)
            elements = sum(node.type.size for node in kernel.reference.outputs.values())
            checks.append(
                KernelCheck(kernel.name, tuple(o.op for o in kernel.origins), not failure, elements)
            )
            if failure:
                break
            if stored:
                stored.add(launch)
            for name in launch.outputs.keys() & outputs.keys():
                result = Result(launch.outputs[name], kernel.name, partial(launch.locate, name))
                results[outputs[name].label] = result
    except KernelError as error:
        running = program.kernels[len(checks)].name if len(checks) < len(program.kernels) else None
        failure = _broken_rule(program, running, error)
    narrow = criteria.arithmetic.narrow or _narrowed_to(program)
    arithmetic = replace(
        criteria.arithmetic, narrow=narrow, flush=_flushes(program), hf32_bits=_hf32(program)
    )
    criteria = replace(criteria, arithmetic=arithmetic)
    return CheckedRun(
        program.model, inputs, results, criteria, DiffReport(tuple(checks), (), failure), stored
    )


def compare_launch(program: LoweredProgram, launch: Launch) -> Failure | None:
    """Holds a kernel against its reference, on the inputs that it really received."""
    kernel, graph = launch.kernel, launch.kernel.reference
    inputs = {name: launch.inputs[name].reshape(node.shape) for name, node in graph.inputs.items()}
    actual = {name: launch.outputs[name].reshape(node.shape) for name, node in graph.outputs.items()}
    graph, inputs = _from_stored(graph, inputs, actual)
    wrong = {name: WrongElements(array) for name, array in actual.items()}
    departed = False
    for slab in slabs(graph, inputs):
        bounds = None
        for name, expected in run_graph(slab.graph, slab.inputs).items():
            piece = part(actual[name], slab.regions[name])
            if (departs := compare.departs_relatively(piece, expected)).any():
                departed = True
                bounds = bounds or bound_graph(
                    slab.graph, slab.inputs, flush=_flushes(program), hf32_bits=_hf32(program)
                )
                wrong[name].add(slab.regions[name], departs & ~bounds[name].contains(piece), bounds[name])
    drifted = _check_loops(program, graph, inputs, actual, launch) if departed else None
    for name, node in graph.outputs.items():
        tensor = program.tensors[name]
        locate = partial(launch.locate, name)
        mismatch = wrong[name].mismatch(tensor.label, node.origin, locate, tensor.type.shape)
        if not mismatch and drifted and drifted.tensor == name:
            mismatch = replace(drifted, tensor=tensor.label)
        if mismatch:
            covered = ", ".join(dict.fromkeys(origin.op for origin in kernel.origins))
            message = f"kernel {kernel.name} ({covered}) departs from its reference\n{mismatch.describe()}"
            return Failure("kernel", kernel.name, message, mismatch)
    return None


def _check_loops(
    program: LoweredProgram,
    graph: Graph,
    inputs: Mapping[str, Array],
    actual: Mapping[str, Array],
    launch: Launch,
) -> Mismatch | None:
    """Intervals widen with each trip until they allow anything, so a loop is also held to trials."""
    loops = {name: node for name, node in graph.outputs.items() if ops.loops.is_loop(node)}
    if not loops:
        return None
    results = {name: Result(actual[name], launch.kernel.name, partial(launch.locate, name)) for name in loops}
    criteria = Criteria(Arithmetic(flush=_flushes(program), hf32_bits=_hf32(program)))
    failure = check_outputs(subgraph(graph, loops), inputs, results, None, criteria).failure
    return failure.mismatch if failure else None


def _from_stored(
    graph: Graph, inputs: dict[str, Array], actual: Mapping[str, Array]
) -> tuple[Graph, dict[str, Array]]:
    """No tolerance carries through an order or a long loop, so those start from what was really stored."""
    if not any(ops.is_indexed(node) or ops.loops.is_loop(node) for node in graph.nodes):
        return graph, inputs
    stored = {
        node: Node("input", (), node.type, node.origin, {"name": f"stored {name}"})
        for name, node in graph.outputs.items()
    }
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        cut = ops.schema_of(node).kind in (ops.Kind.INDEXED, ops.Kind.VIEW)
        new[node] = replace(node, inputs=tuple((cut and stored.get(x)) or new[x] for x in node.inputs))
    sources = {name: new[node] for name, node in graph.inputs.items()}
    sources |= {node.attrs["name"]: node for node in stored.values()}
    outputs = {name: new[node] for name, node in graph.outputs.items()}
    arrays = inputs | {f"stored {name}": array for name, array in actual.items()}
    return Graph(graph.name, (*stored.values(), *new.values()), sources, outputs, {}), arrays


def check_import(
    report: DiffReport,
    model: Graph,
    inputs: Mapping[str, Array],
    name: str,
    run: Callable[[Mapping[str, Array]], Mapping[str, Array]],
    criteria: Criteria,
) -> DiffReport:
    """Adds a second opinion to a report that has passed: the reference is held against what `run` gives."""
    try:
        theirs = run({key: array.copy() for key, array in inputs.items()})
    except AscforgeError as error:
        return replace(report, notes=(*report.notes, f"the outputs were not held against {name}: {error}"))
    heard = subgraph(model, {key: node for key, node in model.outputs.items() if key in theirs})
    for key, node in heard.outputs.items():
        if theirs[key].shape != node.shape:
            found = (
                f"output {key!r} is {node.type}, and has the shape {format_shape(theirs[key].shape)} there"
            )
            return _import_fault(report, name, Failure("import", None, found))
    arithmetic = Arithmetic(limit=SQUARES_OVERFLOW if criteria.planted_inputs else None)
    own = without_kernels(heard, inputs, run_graph(heard, inputs), Criteria(arithmetic))
    failure = own.against(theirs).failure
    if failure and criteria.tolerance:
        failure = replace(own, criteria=criteria).against(theirs).failure
    return _import_fault(report, name, failure) if failure else replace(report, second_opinion=name)


def _import_fault(report: DiffReport, name: str, failure: Failure) -> DiffReport:
    found = failure.mismatch.describe() if failure.mismatch else failure.message
    message = (
        f"the import is at fault, and no kernel: the model as ascforge read it departs from {name}\n{found}"
    )
    blamed = failure.mismatch and failure.mismatch.tensor
    outputs = tuple(replace(x, passed=False) if x.name == blamed else x for x in report.outputs)
    return replace(report, outputs=outputs, failure=Failure("import", None, message, failure.mismatch))


def _flushes(program: LoweredProgram) -> bool:
    return program.target.arch is Arch.A950


def _hf32(program: LoweredProgram) -> int | None:
    return program.target.arch.hf32_bits if program.target.hf32 else None


def _narrowed_to(program: LoweredProgram) -> DType | None:
    """The 16-bit type that the kernels work in and the model does not."""
    used = {node.dtype for kernel in program.kernels for node in kernel.reference.nodes}
    added = used - {node.dtype for node in program.model.nodes}
    return next((dtype for dtype in (DType.BF16, DType.F16) if dtype in added), None)


def _broken_rule(program: LoweredProgram, running: str | None, error: KernelError) -> Failure:
    """A backend may check every kernel before it runs the first, so the error's own word comes first."""
    words = (error.where or "").replace(":", " ").replace(",", " ").split()
    name = next((kernel.name for kernel in program.kernels if kernel.name in words), running)
    return Failure("rule", name, str(error), rule=error.kind)
