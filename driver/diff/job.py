"""One model's diff: every input set against its witness, then the budgets."""

import math
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path

from ascforge.codegen.outcome import Outcome, Status, counted
from ascforge.driver.backends import Progress, silent
from ascforge.driver.inputs import ArraySource, fit_expected, fit_inputs, open_arrays
from ascforge.driver.model import Declared, Model
from ascforge.driver.options import Options
from ascforge.driver.run import Runner, prepare
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.runtime.diff.check import diff, diff_outputs
from ascforge.runtime.diff.random_inputs import KINDS, draw_inputs
from ascforge.runtime.diff.report import DiffReport
from ascforge.runtime.reference import run_graph

WITNESSES = ("reference", "onnxruntime")


@dataclass(frozen=True)
class DiffJob:
    model: object
    options: Options = field(default_factory=Options)
    inputs: ArraySource | None = None
    input_sets: tuple[str, ...] = ()
    expected: ArraySource | None = None
    against: str | None = None
    backend: str | None = None
    build: Path | None = None
    max_kernels: int | None = None
    max_us: float | None = None
    shared_options: bool = False
    """Whether its shapes and dims are meant for other models too."""

    @property
    def label(self) -> str:
        named = isinstance(self.model, str | os.PathLike)
        return str(self.model) if named else getattr(self.model, "__name__", type(self.model).__name__)

    def validate(self) -> None:
        """The options alone. A folder may yet bring expected outputs, so `run_job` asks for a witness."""
        self.options.chip()
        if self.against not in (None, *WITNESSES):
            raise AscforgeError(f"cannot compare against {self.against!r}; use {' or '.join(WITNESSES)}")
        if self.expected is not None and self.against:
            raise AscforgeError("--expected and --against both say what to compare with; drop one")
        if self.inputs is not None and self.input_sets:
            raise AscforgeError("--inputs and --input-set both say what to run on; drop one")
        if self.backend == "reference" and (self.max_kernels, self.max_us) != (None, None):
            raise AscforgeError("the reference backend has no kernels to hold to a budget; use sim or host")
        for budget in (self.max_kernels, self.max_us):
            if budget is not None and not (isinstance(budget, Real) and 0 <= float(budget) < math.inf):
                raise AscforgeError(f"{budget!r} is not a budget; give a finite number from 0 up")

    def command(self) -> str | None:
        """The command line for this job, unless part of it exists only in Python."""
        options = self.options
        sources = {"--weights": options.weights, "--inputs": self.inputs, "--expected": self.expected}
        if not isinstance(self.model, str | os.PathLike) or any(
            isinstance(s, Mapping) for s in sources.values()
        ):
            return None
        pairs: list[tuple[str, object]] = [
            ("--target", options.target),
            *(("--shape", f"{k}={'x'.join(map(str, shape)) or '[]'}") for k, shape in options.shapes.items()),
            *(("--dim", f"{name}={extent}") for name, extent in options.dims.items()),
            ("--cores", options.cores),
            ("--ub-bytes", options.ub_bytes),
            ("--amp", options.amp),
            ("--seed", options.seed or None),
            *sources.items(),
            *(("--input-set", kind) for kind in self.input_sets),
            ("--against", self.against),
            ("--backend", self.backend),
            ("--build", self.build),
            ("--max-kernels", self.max_kernels),
            ("--max-us", self.max_us),
        ]
        words = [str(word) for pair in pairs if pair[1] is not None for word in pair]
        flags = ["--no-fuse"] * (not options.fuse) + ["--grad"] * options.grad
        model = f"./{self.label}" if self.label.startswith("-") else self.label
        return shlex.join(["ascforge", "diff", model, *words, *flags])


def run_job(job: DiffJob, progress: Progress = silent, declared: Declared | None = None) -> Iterator[Outcome]:
    """Raises `AscforgeError` for bad input. A job with shared options needs `declared`, and fills it in."""
    job.validate()
    if job.backend == "reference" and job.expected is None and job.against != "onnxruntime":
        raise AscforgeError(
            "the reference would be compared with itself, which cannot fail; "
            "add --against onnxruntime or --expected, or use sim or host"
        )
    started = time.perf_counter()
    data = None if job.inputs is None else open_arrays(job.inputs, "input")
    progress("Compiling", 0, None)
    runner = prepare(job.model, job.options, data, job.backend, job.build, declared=declared)
    if declared:
        job = replace(job, options=runner.model.options)
    for kind in _kinds(job.input_sets):
        single = replace(job, input_sets=(kind,) if job.input_sets else (), max_kernels=None, max_us=None)
        outcome = _compare(single, runner, kind, progress)
        yield replace(outcome, seconds=time.perf_counter() - started)
        started = time.perf_counter()
    if (job.max_kernels, job.max_us) != (None, None):
        yield _check_budgets(replace(job, input_sets=()), runner)


def _kinds(input_sets: tuple[str, ...]) -> tuple[str, ...]:
    return KINDS if "all" in input_sets else tuple(dict.fromkeys(input_sets)) or KINDS[:1]


def _compare(job: DiffJob, runner: Runner, kind: str, progress: Progress) -> Outcome:
    graph, data, notes = runner.model.graph, runner.model.data, list(runner.model.notes)
    if data is None:
        inputs, case = draw_inputs(graph, job.options.seed, kind), f"{kind} inputs, seed {job.options.seed}"
    else:
        inputs, case = fit_inputs(graph, data, notes), Path(data.where or "given inputs").name
    expected = _witness(job, runner, inputs)
    report = _check(runner, inputs, expected, progress)
    if job.against == "onnxruntime" and report.failure and report.failure.check == "output":
        report = _without_false_blame(report, runner, inputs, expected, progress)
    if report.passed and runner.model.second_opinion:
        report = _with_second_opinion(report, runner.model, inputs)
    status = Status.PASSED if report.passed else Status.FAILED
    message = report.failure.message if report.failure else _agreement(job, runner, report)
    notes += report.notes
    return Outcome(job.label, case, status, message, job.command(), tuple(notes), report=report.to_json())


def _check(
    runner: Runner, inputs: Mapping[str, Array], expected: Mapping[str, Array] | None, progress: Progress
) -> DiffReport:
    if runner.program is None:
        return diff_outputs(runner.model.graph, inputs, runner.outputs(inputs), expected)
    return diff(runner.program, runner.launches(inputs, progress), inputs, expected)


def _with_second_opinion(report: DiffReport, model: Model, inputs: Mapping[str, Array]) -> DiffReport:
    assert model.second_opinion is not None
    name, graph = model.second_opinion.name, model.graph
    try:
        theirs = model.second_opinion.run({key: array.copy() for key, array in inputs.items()})
    except AscforgeError as error:
        return replace(report, notes=(*report.notes, f"the outputs were not held against {name}: {error}"))
    ours = run_graph(graph, inputs)
    failure = diff_outputs(graph, inputs, ours, {**ours, **theirs}).failure
    if failure is None:
        return report
    message = f"the import is at fault, and no kernel: the model departs from {name}\n{failure.message}"
    return replace(report, failure=replace(failure, check="import", message=message))


def _without_false_blame(
    report: DiffReport,
    runner: Runner,
    inputs: Mapping[str, Array],
    theirs: Mapping[str, Array] | None,
    progress: Progress,
) -> DiffReport:
    """It still fails if onnxruntime departs from the reference, since a wrong import looks just the same."""
    from ascforge.driver.diff.disagreement import explain

    kernels = runner.program is not None
    between = _check(replace(runner, program=None), inputs, theirs, progress) if kernels else report
    if between.failure is None or (kernels and not _check(runner, inputs, None, progress).passed):
        return report
    failure = explain(runner.model, inputs, between.failure, kernels=kernels)
    return replace(report, failure=failure, notes=between.notes)


def _witness(job: DiffJob, runner: Runner, inputs: Mapping[str, Array]) -> Mapping[str, Array] | None:
    if job.against == "onnxruntime":
        from ascforge.driver.diff.onnxruntime import run_onnxruntime

        return run_onnxruntime(runner.model, inputs)
    if job.expected is None:
        return None
    if job.inputs is None and inputs:
        raise AscforgeError("expected outputs belong to particular inputs; give those with --inputs")
    return fit_expected(runner.model.graph, open_arrays(job.expected, "output"))


def _agreement(job: DiffJob, runner: Runner, report: DiffReport) -> str:
    witness = "the expected values" if job.expected is not None else job.against or "the model"
    outputs = f"{counted(len(report.outputs), 'output')} against {witness}"
    floats = [output for output in report.outputs if output.tolerance]
    if floats:
        worst = max(floats, key=lambda output: output.error / output.tolerance)
        outputs += f" (error {worst.error:.2g} of the largest value, {worst.tolerance:g} allowed)"
    if runner.program is None:
        return outputs
    kernels = counted(len(report.kernels), "kernel")
    return f"{kernels} for {runner.program.target.name} on {runner.backend}, {outputs}"


def _check_budgets(job: DiffJob, runner: Runner) -> Outcome:
    assert runner.program is not None
    count = len(runner.program.kernels)
    budgets: list[tuple[str, float, float]] = []
    if job.max_kernels is not None:
        budgets.append((counted(count, "kernel"), count, job.max_kernels))
    if job.max_us is not None:
        total = runner.estimated_us()
        budgets.append((f"{total:g} us modelled", total, job.max_us))
    over = not all(used <= budget for _, used, budget in budgets)
    lines = [
        f"{text}, {'within' if used <= most else 'over'} the budget of {most:g}"
        for text, used, most in budgets
    ]
    notes = ("`ascforge inspect` lists the kernels, and says why ops did not fuse",) if over else ()
    status = Status.FAILED if over else Status.PASSED
    return Outcome(job.label, "budgets", status, "; ".join(lines), job.command(), notes)
