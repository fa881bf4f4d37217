"""Checks a program twice: each kernel against its own reference, then the outputs against the model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from ascforge.ir.dtypes import Array, DType, format_shape
from ascforge.ir.errors import AscforgeError, KernelError
from ascforge.ir.graph import Graph
from ascforge.ir.program import LoweredProgram, Role
from ascforge.ir.target import Arch
from ascforge.runtime.diff import compare
from ascforge.runtime.diff.bounds import SLIGHT, WORST, Rounding, bound_graph
from ascforge.runtime.diff.interval import Interval
from ascforge.runtime.diff.mismatch import Locate, find_mismatch
from ascforge.runtime.diff.report import DiffReport, Failure, KernelCheck, OutputCheck
from ascforge.runtime.diff.ties import can_give
from ascforge.runtime.launch import Launch
from ascforge.runtime.reference import run_graph


@dataclass(frozen=True)
class _Result:
    """An output of the model, and how it came about."""

    array: Array
    dtypes: frozenset[DType] = frozenset()
    """Those that kernels computed in on the way to it."""
    kernel: str | None = None
    locate: Locate | None = None


def diff(
    program: LoweredProgram,
    launches: Iterable[Launch],
    inputs: Mapping[str, Array],
    expected: Mapping[str, Array] | None = None,
) -> DiffReport:
    """Stops at the first kernel that fails. `expected` stands in for the model's own outputs."""
    expected = _expectation(program.model, inputs, expected)
    outputs = {tensor.name: tensor for tensor in program.with_role(Role.OUTPUT)}
    results = {t.label: _Result(np.zeros(t.type.shape, t.type.dtype.numpy)) for t in outputs.values()}
    dtypes: dict[str, frozenset[DType]] = {}
    checks: list[KernelCheck] = []
    try:
        for launch in launches:
            kernel, failure = launch.kernel, check_launch(program, launch)
            elements = sum(array.size for array in launch.outputs.values())
            checks.append(
                KernelCheck(kernel.name, tuple(o.op for o in kernel.origins), not failure, elements)
            )
            if failure:
                return DiffReport(tuple(checks), (), failure)
            inherited = (dtypes.get(name, ()) for name in kernel.reads)
            used = frozenset(node.dtype for node in kernel.reference.nodes).union(*inherited)
            for name, array in launch.outputs.items():
                dtypes[name] = used
                if name in outputs:
                    results[outputs[name].label] = _Result(
                        array, used, kernel.name, partial(launch.locate, name)
                    )
    except KernelError as error:
        running = program.kernels[len(checks)].name if len(checks) < len(program.kernels) else None
        return DiffReport(tuple(checks), (), _broken_rule(program, running, error))
    report = _check_outputs(program.model, inputs, results, expected, flush=_flushes(program))
    return replace(report, kernels=tuple(checks))


def diff_outputs(
    model: Graph,
    inputs: Mapping[str, Array],
    actual: Mapping[str, Array],
    expected: Mapping[str, Array] | None = None,
) -> DiffReport:
    """The second check alone, for outputs that no kernel computed."""
    dtypes = frozenset(node.dtype for node in model.nodes)
    results = {name: _Result(actual[name], dtypes) for name in model.outputs}
    return _check_outputs(model, inputs, results, _expectation(model, inputs, expected))


def check_launch(program: LoweredProgram, launch: Launch) -> Failure | None:
    """Holds a kernel against its reference, on the inputs that it really received."""
    kernel, graph = launch.kernel, launch.kernel.reference
    inputs = {name: launch.inputs[name].reshape(node.shape) for name, node in graph.inputs.items()}
    bounds = cache(lambda: bound_graph(graph, inputs, flush=_flushes(program)))
    for name, expected in run_graph(graph, inputs).items():
        actual = launch.outputs[name].reshape(expected.shape)
        wrong = compare.departs_relatively(actual, expected)
        if wrong.any() and (wrong := wrong & ~bounds()[name].contains(actual)).any():
            mismatch = find_mismatch(
                program.tensors[name].label,
                graph.outputs[name].origin,
                launch.outputs[name],
                bounds()[name],
                wrong,
                partial(launch.locate, name),
            )
            covered = ", ".join(dict.fromkeys(origin.op for origin in kernel.origins))
            message = f"kernel {kernel.name} ({covered}) departs from its reference\n{mismatch.describe()}"
            return Failure("kernel", kernel.name, message, mismatch)
    return None


def _flushes(program: LoweredProgram) -> bool:
    return program.target.arch is Arch.A950


def _broken_rule(program: LoweredProgram, running: str | None, error: KernelError) -> Failure:
    """A backend may check every kernel before it runs the first, so the error's own word comes first."""
    words = (error.where or "").replace(":", " ").replace(",", " ").split()
    name = next((kernel.name for kernel in program.kernels if kernel.name in words), running)
    return Failure("rule", name, str(error), rule=error.kind)


def _expectation(
    model: Graph, inputs: Mapping[str, Array], expected: Mapping[str, Array] | None
) -> Mapping[str, Array]:
    if expected is None:
        return run_graph(model, inputs)
    for name, node in model.outputs.items():
        if name not in expected:
            given = ", ".join(map(repr, expected)) or "nothing"
            raise AscforgeError(f"the expected values hold {given} but not the output {name!r}; add it")
        if expected[name].shape != node.shape:
            raise AscforgeError(
                f"the output {name!r} is {node.type} but its expected value has the shape "
                f"{format_shape(expected[name].shape)}; save it from a run on the same inputs"
            )
    return expected


def _check_outputs(
    model: Graph,
    inputs: Mapping[str, Array],
    results: Mapping[str, _Result],
    expected: Mapping[str, Array],
    *,
    flush: bool = False,
) -> DiffReport:
    bounds = cache(lambda rounding: bound_graph(model, inputs, flush=flush, rounding=rounding))
    checks, failure = [], None
    for name, result in results.items():
        dtype = model.outputs[name].dtype
        share = compare.output_share({dtype, *result.dtypes}) if dtype.is_float else 0.0
        check, wrong = _check_output(name, result.array, expected[name], share, bounds)
        # Each side gets half of the tolerance, so that nothing but the ties can part them by more.
        half = share * compare.largest_finite(expected[name]) / 2
        if check.sensitive and all(
            can_give(model, inputs, name, side, half, flush=flush) for side in (result.array, expected[name])
        ):
            check = replace(check, passed=True, sensitive=False, forgiven=int(wrong.sum()))
        checks.append(check)
        if not check.passed and failure is None:
            failure = _output_failure(model, check, result, expected[name], wrong)
    notes = [_forgiven_note(check, results[check.name].array.size) for check in checks if check.forgiven]
    notes += [_sensitive_note(check) for check in checks if check.sensitive]
    if failure and failure.mismatch:
        added = results[failure.mismatch.tensor].dtypes - {node.dtype for node in model.nodes}
        notes += [_narrowed_note(dtype) for dtype in (DType.F16, DType.BF16) if dtype in added]
    return DiffReport((), tuple(checks), failure, tuple(notes))


def _check_output(
    name: str,
    actual: Array,
    wanted: Array,
    share: float,
    bounds: Callable[[Rounding], Mapping[str, Interval]],
) -> tuple[OutputCheck, Array]:
    """The verdict, and the elements to blame for a failure."""
    largest = compare.largest_finite(wanted)
    tolerance, scale = share * largest, largest or 1.0
    check = OutputCheck(name, True, compare.largest_error(actual, wanted) / scale, share, scale)
    wrong = compare.departs(actual, wanted, tolerance)
    if not wrong.any():
        return check, wrong

    def unexplained(bound: Interval) -> Array:
        return np.asarray(wrong & ~(_admits(bound, actual, tolerance) & _admits(bound, wanted, tolerance)))

    if (blamed := unexplained(bounds(WORST)[name])).any():
        return replace(check, passed=False), blamed
    # What less rounding explains is explained all the more, and by bounds that may still be narrow.
    for rounding in (WORST, SLIGHT):
        bound = bounds(rounding)[name]
        if _is_informative(bound, tolerance) and not unexplained(bound).any():
            return replace(check, forgiven=int(wrong.sum())), wrong
    return replace(check, passed=False, sensitive=True), wrong


def _admits(bound: Interval, array: Array, tolerance: float) -> Array:
    near_an_end = ~compare.departs(array, bound.low, tolerance) | ~compare.departs(
        array, bound.high, tolerance
    )
    return np.asarray(bound.contains(array) | near_an_end)


def _is_informative(bound: Interval, tolerance: float) -> bool:
    """Through a deep model the bounds grow until they admit anything, and then they excuse nothing."""
    return bool(compare.departs(bound.low, bound.high, 2 * tolerance).mean() < 0.5)


def _output_failure(
    model: Graph, check: OutputCheck, result: _Result, wanted: Array, wrong: Array
) -> Failure:
    allowed = Interval.exactly(wanted)
    if check.tolerance:
        centre, margin = wanted.astype(np.float64), check.tolerance * compare.largest_finite(wanted)
        allowed = Interval(wanted, np.asarray(centre - margin), np.asarray(centre + margin))
    origin = model.outputs[check.name].origin
    mismatch = find_mismatch(check.name, origin, result.array, allowed, wrong, result.locate)
    heading = f"output {check.name!r} departs from the expected values"
    if check.error > check.tolerance > 0:
        heading += f" by {check.error:.2g} of its largest value, where {check.tolerance:g} is allowed"
    return Failure("output", result.kernel, f"{heading}\n{mismatch.describe()}", mismatch)


def _forgiven_note(check: OutputCheck, size: int) -> str:
    return (
        f"output {check.name!r}: {check.forgiven:,} of {size:,} elements are beyond the tolerance and were "
        "forgiven: rounding or a flushed subnormal moves them that far in the model itself, as next to a step"
    )


def _sensitive_note(check: OutputCheck) -> str:
    return (
        f"output {check.name!r}: on these inputs the model's own rounding could explain the difference, but "
        "its bounds are too wide to tell that from a fault; look for a step or a cancellation on the way"
    )


def _narrowed_note(dtype: DType) -> str:
    return (
        f"every kernel matches its reference, but they work in {dtype} and the model does not; "
        "if the check passes without --amp, this is the accuracy that mixed precision loses"
    )
