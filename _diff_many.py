"""Diffs many models, side by side, and goes on whatever happens to one of them."""

import multiprocessing
import os
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from ascforge._backends import Progress, silent
from ascforge._diff import DiffJob, run_job
from ascforge._find_models import find_models
from ascforge.codegen.outcome import Outcome, Status
from ascforge.ir.errors import AscforgeError


def find_jobs(models: Sequence[str], template: DiffJob) -> list[DiffJob]:
    """A job like `template` for each file, and for each model in each folder."""
    template.validate()
    jobs = []
    for model in dict.fromkeys(models):
        if not model:
            raise AscforgeError("a model's path is empty; is a shell variable unset?")
        if os.path.isdir(model):
            jobs += [job for path in find_models(Path(model)) for job in _with_data_sets(path, template)]
        else:
            jobs.append(replace(template, model=model))
    several = len({job.label for job in jobs}) > 1
    if several and template.build:
        raise AscforgeError("a build folder belongs to one model; give only that model with --build")
    shared = several or any(map(os.path.isdir, models))
    return [replace(job, shared_options=shared) for job in jobs]


def run_jobs(jobs: Sequence[DiffJob], workers: int = 1, progress: Progress = silent) -> Iterator[Outcome]:
    """The outcomes come in the order of the jobs."""
    if len(jobs) == 1:
        yield from _contained(jobs[0], progress)
        return
    progress("Checking models", 0, len(jobs))
    results = map(_contained, jobs) if workers == 1 else _in_parallel(jobs, workers)
    for done, outcomes in enumerate(results, 1):
        yield from outcomes
        progress("Checking models", done, len(jobs))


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


def _contained(job: DiffJob, progress: Progress = silent) -> list[Outcome]:
    outcomes: list[Outcome] = []
    try:
        for outcome in run_job(job, progress):
            outcomes.append(outcome)
    except AscforgeError as error:
        outcomes.append(_stopped(job, Status.REFUSED, str(error)))
    except MemoryError:
        outcomes.append(_stopped(job, Status.REFUSED, "out of memory; check the model at a smaller batch"))
    except Exception:
        outcomes.append(
            _stopped(job, Status.CRASHED, f"a bug in ascforge\n{traceback.format_exc().rstrip()}")
        )
    return outcomes


def _stopped(job: DiffJob, status: Status, message: str) -> Outcome:
    return Outcome(job.label, "not checked", status, message, job.command())


def _in_parallel(jobs: Sequence[DiffJob], workers: int) -> Iterator[list[Outcome]]:
    # A fork would copy the progress bar's thread and whatever locks it holds.
    pool = ProcessPoolExecutor(min(workers, len(jobs)), multiprocessing.get_context("spawn"))
    try:
        for job, future in [(job, pool.submit(_contained, job)) for job in jobs]:
            try:
                yield future.result()
            except BrokenExecutor:
                # One dead worker takes the whole pool with it. Run alone, each job answers for itself.
                died = _stopped(job, Status.CRASHED, "its process died, perhaps for lack of memory")
                yield from _in_parallel([job], 1) if len(jobs) > 1 else [[died]]
    finally:
        pool.shutdown(cancel_futures=True)
