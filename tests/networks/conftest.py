import pytest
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
