"""The stored cases, the benchmark graphs and the pretrained networks, through the command line."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli_tools import cli, cli_json, refused

DATA = Path(__file__).parent.parent / "data"
CASES = {
    f"{folder}/{name}": case
    for folder in ("cases", "faults")
    for name, case in json.loads((DATA / folder / "index.json").read_text()).items()
}
FLOORS = {
    "bias_prelu_residual": 19_268_096,
    "batchnorm_prelu": 12_846_336,
    "prelu_ceil_quant": 12_845_324,
    "softmax": 6_291_456,
    "softmax_spelled_out": 6_291_464,
    "residual_layernorm": 9_443_328,
    "layernorm_residual": 9_443_328,
    "rmsnorm_swiglu": 9_440_264,
}
"""Inputs, outputs and weights, each counted once, at N = 8."""
INVALID = {
    "slope_does_not_broadcast": ["'activation'", "[3]", "[1,3,4,5]", "[3,1,1]"],
    "graph_has_cycle": ["cycle", "'merge'", "'activation'"],
    "unknown_operator": ["'WarpedRelu'", "com.example", "'custom'"],
    "external_data_missing": ["'slope'", "not_shipped.bin", "beside the model"],
    "truncated_file": ["truncated_file.onnx", "not a complete ONNX model", "cut-off"],
    "git_lfs_pointer": ["Git LFS pointer", "git lfs pull"],
}
NETWORKS = [
    ("mtcnn_pnet", "input_1=1x128x128x3", "950dt"),
    ("mtcnn_pnet", "input_1=1x37x53x3", "a3"),
    ("mtcnn_rnet", "input_2=1x24x24x3", "a2"),
    ("mtcnn_rnet", "input_2=5x24x24x3", "950pr"),
    ("mtcnn_onet", "input_3=1x48x48x3", "950dt"),
    ("mtcnn_onet", "input_3=5x48x48x3", "a3"),
]
"""tests/networks has each of these sizes, or one like it, on the other architecture."""


@pytest.mark.parametrize("limits", [(), ("--cores", 1, "--ub-bytes", 16384)], ids=["whole chip", "cramped"])
@pytest.mark.parametrize("case", CASES)
def test_a_case_gives_its_stored_result(case, limits):
    model, data = DATA / case / "model.onnx", DATA / case / "test_data_set_0"
    cli("run", model, "--inputs", data, "-o", "out.npz", *limits)
    names = [output.name for output in onnx.load(model, load_external_data=False).graph.output]
    tolerance = CASES[case]["tolerance"]
    with np.load("out.npz") as outputs:
        assert outputs.files == names
        for number, name in enumerate(names):
            stored = onnx.numpy_helper.to_array(onnx.load_tensor(data / f"output_{number}.pb"))
            if stored.dtype.kind == "f":
                np.testing.assert_allclose(outputs[name], stored, tolerance, tolerance, strict=True)
            else:
                np.testing.assert_array_equal(outputs[name], stored, strict=True)


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_model_is_refused(name):
    message = refused("compile", DATA / "invalid" / f"{name}.onnx", "-o", "out")
    assert [words for words in INVALID[name] if words not in message] == []
    assert len(message.splitlines()) <= 4 and not Path("out").exists()


@pytest.mark.parametrize("name", FLOORS)
def test_a_graph_is_one_kernel_that_moves_little_more_than_the_floor(name):
    model = DATA / "graphs" / f"{name}.onnx"
    (kernel,) = cli_json("inspect", model, "--dim", "N=8")["kernels"]
    assert kernel["footprint_bytes"] == pytest.approx(FLOORS[name], rel=0.01)
    assert kernel["moved_bytes"] == pytest.approx(FLOORS[name], rel=0.05)
    small, large = (cli("inspect", model, "--dim", f"N={n}", "--stage", "source").stdout for n in (8, 80))
    assert len(large) == pytest.approx(len(small), rel=0.15)


@pytest.mark.parametrize(("name", "shape", "target"), NETWORKS)
def test_a_face_detector_matches_onnxruntime(shared, name, shape, target):
    model = shared / "models" / f"{name}.onnx"
    report = cli_json("diff", model, "--shape", shape, "--target", target, "--against", "onnxruntime")
    (result,) = report["results"]
    assert result["kernels"] and len(result["outputs"]) >= 2
