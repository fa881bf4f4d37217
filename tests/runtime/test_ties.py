"""A tie that a later op spreads over the whole output."""

import numpy as np
import pytest
from graph_tools import graph_of

from ascforge.ir.dtypes import DType
from ascforge.runtime.diff import ties
from ascforge.runtime.diff.check import diff_outputs

F32 = np.float32
X = F32([25, 35, 10, 21, -42, 64, 7, -13])
STEPS = F32([2, 4, 1, 2, -4, 6, 1, -1])
"""X / 10, rounded. Its first two elements are ties."""


def normalised(steps):
    return (steps - steps.mean()) / np.sqrt(steps.var() + F32(1e-5))


def moved(*changes):
    steps = STEPS.copy()
    for index, value in changes:
        steps[index] = value
    return normalised(steps)


def verdict(actual, expected=None, *, step=lambda x: (x * 0.1).op("round"), x=X):
    graph = graph_of(lambda x: step(x).op("layer_norm", axes=(0,), epsilon=1e-5), x=x)
    return diff_outputs(graph, {"x": x}, {"y": actual}, None if expected is None else {"y": expected})


@pytest.mark.parametrize("changes", [[(0, 3)], [(1, 3)], [(0, 3), (1, 3)]])
def test_a_tie_may_spread_through_a_norm(changes):
    report = verdict(moved(*changes))
    assert report.passed and report.outputs[0].forgiven > len(changes)


@pytest.mark.parametrize(
    ("step", "other_side"),
    [
        (lambda v: v.op("floor"), [2, 1, 0, -1]),
        (lambda v: v.cast(DType.I32).cast(DType.F32), [2, 1, 0, 0]),
        (lambda v: (v > 3).select(v, -v), [3, -1.5, -0.3, 0.6]),
    ],
)
def test_any_step_has_ties(step, other_side):
    assert verdict(normalised(F32(other_side)), step=lambda x: step(x * 0.3), x=F32([10, 5, 1, -2])).passed


@pytest.mark.parametrize(
    "wrong",
    [
        moved((0, 1)),
        moved((3, 3)),
        moved((0, 3), (3, 3)),
        moved((0, 3)) * F32(1.0002),
        moved((0, 3)) + F32(4e-4) * (np.arange(8) == 5),
        np.where(np.arange(8) < 4, moved((0, 3)), moved()),
    ],
    ids=["away from the step", "no tie", "a tie and no tie", "scaled", "one element", "half spread"],
)
def test_a_fault_cannot_hide_behind_a_tie(wrong):
    assert not verdict(wrong).passed
    assert not verdict(moved((1, 3)), wrong).passed


def test_a_witness_may_break_its_ties_too():
    assert verdict(moved((0, 3)), moved((1, 3))).passed


def test_two_sides_cannot_each_use_up_the_tolerance():
    assert not verdict(moved() * F32(1 + 8e-5), moved() * F32(1 - 8e-5)).passed


def test_an_operand_in_wide_doubt_makes_no_tie():
    def step(x):
        return (x.reduce("sum", [1], keepdims=False) * 0.1).op("round")

    x = np.stack([np.full(8, 1e5, F32), np.full(8, -1e5, F32), X], 1)
    assert verdict(moved((0, 3)), step=step, x=x * F32([0, 0, 1])).passed
    assert verdict(moved((0, 3)), step=step, x=x).outputs[0].sensitive


def test_a_search_that_runs_out_fails_with_the_note(monkeypatch):
    monkeypatch.setattr(ties, "_MAX_TRIALS", 1)
    report = verdict(moved((0, 3), (1, 3)))
    assert not report.passed and "could explain" in report.notes[0]


@pytest.mark.parametrize("copies", [1, 50])
def test_many_ties_do_not_excuse_one_wrong_sum(copies):
    x = F32([25] * 8 + [100] * 24)
    graph = graph_of(lambda x: (x * 0.1).op("round").reduce("sum", [0]).broadcast((copies,)), x=x)
    assert diff_outputs(graph, {"x": x}, {"y": np.full(copies, 256, F32)}).passed
    assert not diff_outputs(graph, {"x": x}, {"y": np.full(copies, 261, F32)}).passed
