"""Recurrent layers in 16 bits, against eager PyTorch in float64."""

import copy

import numpy as np
import pytest
import torch
from torch_tools import Module

import ascforge as af


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_the_state_is_not_rounded_at_each_step(kind):
    """The gates keep nearly all of the state, so a step adds less to it than bf16 can hold."""
    torch.manual_seed(0)
    layer, x = kind(16, 16), torch.randn(40, 1, 16).bfloat16()
    layer.bias_ih_l0.data[16:32] = 7
    module = Module(lambda m, x: m.layer(x)[0], layer=layer.bfloat16())
    (actual,) = af.compile(module, example_inputs=[x]).run({"x": x}).values()
    expected = copy.deepcopy(module).double()(x.double()).detach().numpy()
    assert np.abs(actual.astype(np.float64) - expected).max() < 2**-7 * np.abs(expected).max()
