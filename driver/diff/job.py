"""One model's diff: every input set against its witness, then the budgets."""

import math
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path

from ascforge.codegen.outcome import Outcome, Status, counted, counted_launches
from ascforge.codegen.report.failure import failing_code
from ascforge.driver.backends import Progress, silent
from ascforge.driver.inputs import ArraySource, fit_expected, open_arrays
from ascforge.driver.model import Declared, Model
from ascforge.driver.options import Options, format_ranges
from ascforge.driver.program import Program
from ascforge.driver.run import Runner, prepare
from ascforge.driver.sizes import chosen_sizes, format_sizes
from ascforge.driver.state import with_state
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.ir.lengths import own_outputs
from ascforge.ir.sizes import format_range, upper_ends
from ascforge.runtime.diff.check import CheckedRun, check_import, check_kernels, without_kernels
from ascforge.runtime.diff.outputs import Criteria, Tolerance
from ascforge.runtime.diff.parameters import neutral_parameter_notes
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
    rtol: float | None = None
    atol: float | None = None
    at: Mapping[str, int | str] = field(default_factory=dict)
    """The run-time sizes to draw inputs for, in place of several for each variant."""
    shared_options: bool = False
    """Whether its shapes and dims are meant for other models too."""
    refusal: str | None = None
    """Why it cannot be checked, if the search of a folder found that out."""
    notes: tuple[str, ...] = ()
    """On the folder that it was found in."""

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
        if self.inputs is not None and self.at:
            raise AscforgeError("--inputs and --at both say what sizes to run at; drop one")
        if self.backend == "reference" and (self.max_kernels, self.max_us) != (None, None):
            raise AscforgeError("the reference backend has no kernels to hold to a budget; use sim or host")
        limits = {"budget": (self.max_kernels, self.max_us), "tolerance": (self.rtol, self.atol)}
        for noun, numbers in limits.items():
            for number in numbers:
                if number is not None and not (isinstance(number, Real) and 0 <= float(number) < math.inf):
                    raise AscforgeError(f"{number!r} is not a {noun}; give a finite number from 0 up")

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
            *(("--shape", f"{k}={format_ranges(shape)}") for k, shape in options.shapes.items()),
            *(("--dim", f"{name}={format_range(extent)}") for name, extent in options.dims.items()),
            *(("--state", f"{output}={name}") for output, name in options.state.items()),
            *(("--at", f"{name}={size}") for name, size in self.at.items()),
            ("--cores", options.cores),
            ("--ub-bytes", options.ub_bytes),
            ("--amp", options.amp),
            ("--seed", options.seed or None),
            *sources.items(),
            *(("--input-set", kind) for kind in self.input_sets),
            ("--against", self.against),
            ("--rtol", self.rtol),
            ("--atol", self.atol),
            ("--backend", self.backend),
            ("--build", self.build),
            ("--max-kernels", self.max_kernels),
            ("--max-us", self.max_us),
        ]
        words = [str(word) for pair in pairs if pair[1] is not None for word in pair]
        flags = ["--no-fuse"] * (not options.fuse) + ["--grad"] * options.grad + ["--hf32"] * options.hf32
        model = f"./{self.label}" if self.label.startswith("-") else self.label
        return shlex.join(["ascforge", "diff", model, *words, *flags])


def run_job(job: DiffJob, progress: Progress = silent, declared: Declared | None = None) -> Iterator[Outcome]:
    """Raises `AscforgeError` for bad input. A job with shared options needs `declared`, and fills it in."""
    job.validate()
    if job.refusal:
        raise AscforgeError(job.refusal, job.label)
    if job.backend == "reference" and job.expected is None and job.against != "onnxruntime":
        raise AscforgeError(
            "the reference would be compared with itself, which cannot fail; "
            "add --against onnxruntime or --expected, or use sim or host"
        )
    started = time.perf_counter()
    data = None if job.inputs is None else open_arrays(job.inputs, "input")
    progress("Compiling", 0, None)
    prepared = prepare(job.model, job.options, data, job.backend, job.build, declared=declared)
    if declared:
        job = replace(job, options=prepared.model.options)
    kinds = _kinds(job.input_sets)
    points = [chosen_sizes(prepared.model.graph, job.at)] if job.at else prepared.sizes_to_try()
    for number, sizes in enumerate(points):
        runner = prepared.runner(sizes)
        for kind in kinds[: 1 if number else None]:
            single = replace(job, input_sets=(kind,) if job.input_sets else (), max_kernels=None, max_us=None)
            single = replace(single, at=sizes if data is None else {})
            outcome = _compare(single, runner, kind, progress)
            case = ", ".join(filter(None, (outcome.case, format_sizes(sizes))))
            yield replace(outcome, case=case, seconds=time.perf_counter() - started)
            started = time.perf_counter()
    if (job.max_kernels, job.max_us) != (None, None):
        if dims := prepared.model.graph.dims:
            runner = prepared.runner(upper_ends(dims))
        yield _check_budgets(replace(job, input_sets=()), runner)


def _kinds(input_sets: tuple[str, ...]) -> tuple[str, ...]:
    return KINDS if "all" in input_sets else tuple(dict.fromkeys(input_sets)) or KINDS[:1]


def _compare(job: DiffJob, runner: Runner, kind: str, progress: Progress) -> Outcome:
    model, notes = runner.model, [*job.notes, *runner.model.notes]
    if model.data is None:
        inputs = draw_inputs(model.graph, job.options.seed, kind)
        case = f"{kind} inputs, seed {job.options.seed}"
    else:
        inputs = runner.given_inputs(notes)
        case = Path(model.data.where or "given inputs").name
    report = _check(job, runner, inputs, None if model.data else kind, progress)
    status = Status.PASSED if report.passed else Status.FAILED
    message = report.failure.message if report.failure else _agreement(job, runner, report)
    notes += report.notes
    if report.passed and kind == KINDS[0]:
        notes += neutral_parameter_notes(model.graph)
    found = report.to_json()
    code = (
        failing_code(runner.program, found["failure"], job.build)
        if runner.program and report.failure
        else None
    )
    return Outcome(job.label, case, status, message, job.command(), tuple(notes), report=found, code=code)


def _check(
    job: DiffJob, runner: Runner, inputs: Mapping[str, Array], kind: str | None, progress: Progress
) -> DiffReport:
    """`kind` is the set that the inputs were drawn from, if they were."""
    model = runner.model
    tolerance = None if job.rtol is job.atol is None else Tolerance(job.rtol or 0.0, job.atol or 0.0)
    foreign = job.against == "onnxruntime"
    bare = runner.saved is not None and runner.saved.is_format_1
    amp = job.model._options.amp if isinstance(job.model, Program) else model.options.amp
    criteria = Criteria.for_inputs(inputs, kind, amp, tolerance, foreign=foreign, bare=bare)

    def run() -> CheckedRun:
        if runner.program is None:
            return without_kernels(model.graph, inputs, runner.outputs(inputs), criteria)
        return check_kernels(runner.program, runner.launches(inputs, progress), inputs, criteria)

    if foreign:
        from ascforge.runtime.diff.onnxruntime import OnnxWitness, check_against

        if model.onnx is None:
            raise AscforgeError(
                "onnxruntime runs only the forward pass of an ONNX or torch model; use --against reference",
                model.graph.name,
            )
        source = model.onnx()
        witness = OnnxWitness(model.graph, source.proto, source.path, source.is_text, model.constants)
        theirs = witness.run(inputs)
        report = check_against(witness, run(), theirs)
    else:
        expected = _expected(job, model, inputs)
        report = run().against(expected)
    if report.passed and (opinion := model.second_opinion):
        return check_import(report, model.graph, inputs, opinion.name, opinion.run, criteria)
    return report


def _expected(job: DiffJob, model: Model, inputs: Mapping[str, Array]) -> Mapping[str, Array] | None:
    if job.expected is None:
        return None
    if job.inputs is None and inputs:
        raise AscforgeError("expected outputs belong to particular inputs; give those with --inputs")
    graph, given = model.graph, open_arrays(job.expected, "output")
    # What a module writes is not among its results. Where that is left out, the reference stands in.
    written = [name for name in model.state.inputs if name not in model.options.state]
    own = own_outputs(graph)
    if 0 < len(own) - len(written) <= len(given.named) < len(own):
        ours = run_graph(graph, inputs)
        given = with_state(given, own, {name: ours[name] for name in written})
    return fit_expected(graph, given)


def _agreement(job: DiffJob, runner: Runner, report: DiffReport) -> str:
    witness = "the expected values" if job.expected is not None else job.against or "the model"
    witnesses = " and ".join(filter(None, (witness, report.second_opinion)))
    compared, elements = (sum(getattr(x, key) for x in report.outputs) for key in ("compared", "elements"))
    extent = f"{compared:,} of {elements:,} elements compared"
    if error := max((output.error for output in report.outputs), default=0):
        extent += f", error {error:.2g} of the largest value"
    outputs = f"{counted(len(report.outputs), 'output')} against {witnesses} ({extent})"
    if runner.program is None:
        return outputs
    kernels = counted_launches(len(runner.program.kernels), len(runner.program.sources))
    return f"{kernels} for {runner.program.target.name} on {runner.backend}, {outputs}"


def _check_budgets(job: DiffJob, runner: Runner) -> Outcome:
    assert runner.program is not None
    count = len(runner.program.kernels)
    budgets: list[tuple[str, float, float]] = []
    if job.max_kernels is not None:
        budgets.append((counted_launches(count, len(runner.program.sources)), count, job.max_kernels))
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
