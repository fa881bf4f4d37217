import gc
from pathlib import Path

import pytest
from suite.models import network

import ascforge as af
from ascforge.compiler.fusion import tune
from ascforge.driver.program import rare_collections

TESTS = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files under tests/golden")


@pytest.fixture(scope="session", autouse=True)
def _few_collections():
    """As the command line runs. With torch and every test loaded, a full collection takes half a second."""
    gc.freeze()
    with rare_collections():
        yield


@pytest.fixture(scope="module", autouse=True)
def _frozen_survivors():
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The folder of pretrained models, which are too large for the repository."""
    folder = TESTS.parent.parent / "shared"
    if not (folder / "models").is_dir():
        pytest.skip("needs the pretrained models in ../shared, next to the checkout")
    return folder


@pytest.fixture(scope="session")
def compiled_once():
    """Compiles a workload once for all the tests that ask for it."""
    programs = {}

    def compile_workload(workload, target):
        key = workload.to_json(), target
        if key not in programs:
            programs[key] = af.compile(workload.path, target, dims=workload.dims)
        return programs[key]

    return compile_workload


@pytest.fixture(scope="session")
def face_landmark(shared, compiled_once):
    return compiled_once(network(shared / "models", "face_landmark"), "a2")


@pytest.fixture(scope="session")
def data():
    return TESTS / "data"


@pytest.fixture
def short_search(monkeypatch):
    """For tests of results, not of speed, whose kernels run long. The tuner still takes each of its steps."""
    monkeypatch.setattr(tune, "_MOST_VARIANTS", tune._THOROUGH)


@pytest.fixture
def golden(request):
    """`golden("area/name.txt", text)` holds the text against that file under tests/golden."""

    def check(name, text):
        path = TESTS / "golden" / name
        if request.config.getoption("--update-golden"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", newline="\n")
        assert path.exists(), f"tests/golden/{name} is missing; write it with pytest --update-golden"
        assert text == path.read_text(encoding="utf-8"), "if this is meant, run pytest --update-golden"

    return check
