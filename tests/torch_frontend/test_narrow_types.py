"""Integers and 16-bit floats, where a detour through another type would show."""

import pytest
import torch
from torch.nn import functional
from torch_tools import Module

import ascforge as af
from ascforge.testing import assert_matches

ROWS, IDS = torch.zeros(7, 64, dtype=torch.float16), torch.zeros(40, dtype=torch.long)


def test_an_integer_is_padded_with_its_exact_value():
    module, x = Module(lambda _, x: functional.pad(x, [1, 2], value=2**24 + 1)), torch.arange(5).int()
    (y,) = af.compile(module, example_inputs=[x]).run({"x": x}).values()
    assert y.tolist() == module(x).tolist()


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        (lambda _, x, y: x.index_put((y,), x[y] * 0.3, accumulate=True), [ROWS, IDS]),
        (lambda _, x, y: functional.embedding(y, x), [ROWS.bfloat16(), IDS]),
        (lambda _, x: functional.max_pool2d(x, 5, 1, 2), [torch.zeros(2, 17, 9, 9, dtype=torch.float16)]),
    ],
)
def test_eager_pytorchs_rounding_of_each_term_is_not_blamed_on_the_import(forward, inputs):
    assert_matches(af.compile(Module(forward), example_inputs=inputs, grad=True))
