"""What `diff` says when right kernels and their witness part."""

import numpy as np
import pytest
from cli_tools import save_model
from onnx import helper

from ascforge.testing import assert_matches


@pytest.mark.parametrize("seed", [3, 4])
def test_quantised_layers_with_group_norms_pass(seed):
    rng, nodes, x = np.random.default_rng(0), [], "x"
    weights = {"step": np.float32(0.02), "zero": np.int8(0)}
    for y in "abc":
        weights[f"{y}_filter"] = rng.normal(0, 1 / 17, (32, 32, 3, 3)).astype(np.float32)
        nodes += [
            helper.make_node("Conv", [x, f"{y}_filter"], [f"{y}_conv"], pads=[1] * 4),
            helper.make_node(
                "GroupNormalization", [f"{y}_conv", "scale", "bias"], [f"{y}_norm"], num_groups=4
            ),
            helper.make_node("QuantizeLinear", [f"{y}_norm", "step", "zero"], [f"{y}_steps"]),
            helper.make_node("DequantizeLinear", [f"{y}_steps", "step", "zero"], [y]),
        ]
        x = y
    weights |= {"scale": np.float32([1, 1.1, 0.9, 1.2]), "bias": np.float32([0, 0.1, -0.2, 0.3])}
    save_model("quantised.onnx", nodes, {"x": [1, 32, 24, 24]}, [x], weights)
    assert_matches("quantised.onnx", seed=seed)
