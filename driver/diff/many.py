"""Diffs many models, side by side, and goes on whatever happens to one of them."""

import multiprocessing
import os
import traceback
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from ascforge.codegen.outcome import Outcome, Status
from ascforge.driver.backends import Progress, silent
from ascforge.driver.diff.find_models import find_models
from ascforge.driver.diff.job import DiffJob, run_job
from ascforge.driver.model import Declared
from ascforge.driver.options import Options
from ascforge.ir.errors import AscforgeError

_LISTED_NAMES = 20
_Result = tuple[Iterable[Outcome], Declared]


def find_jobs(models: Sequence[str], template: DiffJob) -> list[DiffJob]:
    """A job like `template` for each file, and for each model in each folder."""
    template.validate()
    jobs = []
    for model in dict.fromkeys(models):
        if not model:
            raise AscforgeError("a model's path is empty; is a shell variable unset?")
        if os.path.isdir(model):
            jobs += _jobs_in(Path(model), template)
        else:
            jobs.append(replace(template, model=model))
    several = len({job.label for job in jobs}) > 1
    if several and template.build:
        raise AscforgeError("a build folder belongs to one model; give only that model with --build")
    if several and template.at:
        raise AscforgeError("run-time sizes belong to one model; give only that model with --at")
    shared = several or any(map(os.path.isdir, models))
    return [replace(job, shared_options=shared) for job in jobs]


def run_jobs(jobs: Sequence[DiffJob], workers: int = 1, progress: Progress = silent) -> Iterator[Outcome]:
    """The outcomes come in the order of the jobs. One more follows if a shape or a dim suits no model."""
    results: Iterator[_Result]
    if len(jobs) == 1:
        results, progress = iter([_started(jobs[0], progress)]), silent
    else:
        results = map(_started, jobs) if workers == 1 else _in_parallel(jobs, workers)
    progress("Checking models", 0, len(jobs))
    models = []
    for outcomes, declared in results:
        models.append(declared)
        yield from outcomes
        progress("Checking models", len(models), len(jobs))
    if complaints := _unused_names(jobs[0].options, models):
        yield Outcome("all models", "options", Status.REFUSED, "\n".join(complaints))


def _unused_names(options: Options, models: Sequence[Declared]) -> list[str]:
    known = [model for model in models if model.known]
    subject = "no model" if len(known) == len(models) else "no model that could be read"
    complaints = []
    for option, noun, given, names in (
        ("--shape", "input", options.shapes, {name for model in known for name in model.inputs}),
        ("--dim", "axis", options.dims, {name for model in known for name in model.axes}),
    ):
        if known and (unused := ", ".join(repr(name) for name in given if name not in names)):
            listed = ", ".join(map(repr, sorted(names)[:_LISTED_NAMES]))
            more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
            way_out = f"the names are {listed}{more}" if names else "none has any, so drop the option"
            complaints.append(f"{option} {unused}: {subject} has an {noun} of that name; {way_out}")
    return complaints


def _jobs_in(folder: Path, template: DiffJob) -> list[DiffJob]:
    found = find_models(folder)
    first, *rest = (
        replace(job, refusal=found.unreachable.get(path))
        for path in found.models
        for job in _with_data_sets(path, template)
    )
    if found.plain:
        listed = ", ".join(map(str, found.plain))
        first = replace(first, notes=(f"not checked, for want of a jit function: {listed}",))
    return [first, *rest]


def _with_data_sets(model: Path, template: DiffJob) -> list[DiffJob]:
    """A model laid out as ONNX's own tests are is run on the data beside it."""
    job = replace(template, model=str(model))
    data_sets = sorted(model.parent.glob("test_data_set_*")) if model.stem == "model" else []
    if not data_sets or job.inputs or job.input_sets or job.options.grad:
        return [job]
    return [
        replace(
            job,
            inputs=data if any(data.glob("input_*")) else None,
            expected=job.expected or (None if job.against else data),
        )
        for data in data_sets
    ]


def _started(job: DiffJob, progress: Progress = silent, remedy: str = "free some") -> _Result:
    """Each outcome is worked out when it is asked for, so a log shows a long job's as they come."""
    declared = Declared()

    def outcomes() -> Iterator[Outcome]:
        try:
            yield from run_job(job, progress, declared if job.shared_options else None)
        except AscforgeError as error:
            status, message = Status.REFUSED, str(error)
        except MemoryError:
            status, message = Status.REFUSED, f"out of memory; {remedy}, or give the model smaller shapes"
        except Exception:
            status, message = Status.CRASHED, f"a bug in ascforge\n{traceback.format_exc().rstrip()}"
        else:
            return
        yield _stopped(replace(job, options=declared.narrow(job.options)), status, message)

    return outcomes(), declared


def _in_worker(job: DiffJob) -> _Result:
    outcomes, declared = _started(job, remedy="lower --jobs")
    return list(outcomes), declared


def _stopped(job: DiffJob, status: Status, message: str) -> Outcome:
    return Outcome(job.label, "not checked", status, message, job.command(), job.notes)


def _in_parallel(jobs: Sequence[DiffJob], workers: int) -> Iterator[_Result]:
    # A fork would copy the progress bar's thread and whatever locks it holds.
    pool = ProcessPoolExecutor(min(workers, len(jobs)), multiprocessing.get_context("spawn"))
    try:
        for job, future in [(job, pool.submit(_in_worker, job)) for job in jobs]:
            try:
                yield future.result()
            except BrokenExecutor:
                # One dead worker takes the whole pool with it. Run alone, each job answers for itself.
                died = _stopped(job, Status.CRASHED, "its process died, perhaps for lack of memory")
                yield from _in_parallel([job], 1) if len(jobs) > 1 else [([died], Declared())]
    finally:
        pool.shutdown(cancel_futures=True)
