import sys
from pathlib import Path

import pytest

import ascforge as af

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from suite import models


def or_skip(fetch, *arguments):
    try:
        return fetch(*arguments)
    except models.UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def minilm():
    return or_skip(models.minilm)


@pytest.fixture(scope="session")
def resnet18(tmp_path_factory):
    return or_skip(models.resnet18, tmp_path_factory.mktemp("resnet18"))


@pytest.fixture(scope="session")
def compiled():
    """Compiles a workload once for all the tests that ask for it."""
    programs = {}

    def compile_once(workload, target):
        key = workload.to_json(), target
        if key not in programs:
            programs[key] = af.compile(workload.path, target, dims=workload.dims)
        return programs[key]

    return compile_once
