"""The outputs are held against the model as its author runs it."""

import numpy as np
import pytest

import ascforge as af
from ascforge.driver.model import SecondOpinion
from ascforge.testing import assert_matches


def with_opinion(run):
    program = af.compile(lambda x: af.exp(x), shapes={"x": [40]})
    program._second_opinion = SecondOpinion("NumPy", run)
    return program


def test_a_second_opinion_that_agrees_passes():
    assert_matches(with_opinion(lambda inputs: {"output": np.exp(inputs["x"])}))


def test_a_second_opinion_that_departs_blames_the_import():
    with pytest.raises(AssertionError, match=r"the import is at fault, and no kernel: .*NumPy"):
        assert_matches(with_opinion(lambda inputs: {"output": np.exp2(inputs["x"])}))
