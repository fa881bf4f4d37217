"""Random graphs, targets, UB sizes and core counts, fused and unfused. `tests/fuzz.py` runs more seeds."""

import shutil
from dataclasses import replace

import fuzz
import pytest
from graph_tools import op_names

from ascforge.ir.isa.calls import CALLS


def assert_passes(case):
    if found := fuzz.first_fault(case):
        pytest.fail("\n".join(map(str, fuzz.shrink(*found))))


@pytest.mark.parametrize("seed", range(60))
def test_on_the_tile_runtime(seed):
    assert_passes(fuzz.random_case(seed))


@pytest.mark.parametrize("seed", range(60, 70))
def test_in_mixed_precision(seed):
    assert_passes(fuzz.random_case(seed, amp=True))


@pytest.mark.parametrize("seed", range(100, 106))
@pytest.mark.usefixtures("short_search")
def test_with_ranges(seed):
    assert_passes(fuzz.random_case(seed, ranges=True))


@pytest.mark.parametrize("seed", range(5))
def test_with_indexed_ops(seed):
    assert_passes(fuzz.random_case(seed, indexed=True, grad=seed % 3 == 1, ranges=seed % 3 == 2))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("seed", range(70, 73))
@pytest.mark.usefixtures("short_search")
def test_on_the_host(seed):
    assert fuzz.find_fault(fuzz.random_case(seed, backend="host")) is None


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setitem(CALLS, "Tanh", replace(CALLS["Tanh"], numpy=CALLS["Erf"].numpy))
    cases = map(fuzz.random_case, range(1000))
    case = next(case for case in cases if "tanh" in op_names(case.graph) and len(op_names(case.graph)) > 4)
    smallest, fault = fuzz.shrink(*fuzz.first_fault(case))
    assert fault.startswith("kernel")
    assert op_names(smallest.graph) == ["tanh"]
