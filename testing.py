"""Checks a model's kernels from a test suite."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ascforge.driver.diff.job import DiffJob, run_job
from ascforge.driver.inputs import ArraySource
from ascforge.driver.options import UNSET, Extent, Options
from ascforge.ir.dtypes import DType

__all__ = ["assert_matches"]


def assert_matches(
    model: object,
    inputs: ArraySource | None = None,
    expected: ArraySource | None = None,
    *,
    input_sets: str | Sequence[str] = (),
    against: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    backend: str | None = None,
    build: str | os.PathLike[str] | None = None,
    max_kernels: int | None = None,
    max_us: float | None = None,
    target: str | None = None,
    shapes: Mapping[str, Sequence[Extent] | str] | None = None,
    dims: Mapping[str, Extent] | None = None,
    cores: int | None = UNSET,
    ub_bytes: int | None = UNSET,
    fuse: bool = UNSET,
    amp: str | DType | None = UNSET,
    grad: bool = False,
    weights: ArraySource | None = None,
    seed: int = UNSET,
    state: Mapping[str, str] | None = None,
    hf32: bool = UNSET,
    at: Mapping[str, int] | None = None,
) -> None:
    """Does what `ascforge diff` does, and raises `AssertionError` with its report if a check fails.

    `model` is anything that `compile` takes without example inputs, or a `Program`. `inputs` and
    `expected` are dicts of arrays or paths. With `rtol` or `atol`, each element of an output may be off by
    `atol + rtol * abs(expected)`, in place of what rounding explains. Bad input raises `AscforgeError`.
    """
    __tracebackhide__ = True
    options = Options.parse(
        shapes,
        dims,
        amp,
        target=target,
        cores=cores,
        ub_bytes=ub_bytes,
        fuse=fuse,
        grad=grad,
        weights=weights,
        seed=seed,
        state=state,
        hf32=hf32,
    )
    kinds = (input_sets,) if isinstance(input_sets, str) else tuple(input_sets)
    folder = None if build is None else Path(build)
    limits = max_kernels, max_us, rtol, atol
    job = DiffJob(model, options, inputs, kinds, expected, against, backend, folder, *limits, at or {})
    failures = [f"{o.model}, {o.case}: {o.details()}" for o in run_job(job) if o.status]
    if failures:
        raise AssertionError("\n\n".join(failures))
