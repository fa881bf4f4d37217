"""Pretrained networks, whole, against onnxruntime."""

import numpy as np
import pytest
from host_tools import needs_compiler
from suite.models import network

import ascforge as af

onnxruntime = pytest.importorskip("onnxruntime")

TOLERANCE = 1e-4
"""Of each output's largest value."""

# The larger networks take one chip each, to keep the suite short.
CASES = [
    ("mtcnn_pnet", "a2", {}),
    ("mtcnn_pnet", "950pr", {"N": 3, "M1": 37, "M2": 53}),
    ("mtcnn_rnet", "950pr", {}),
    ("mtcnn_rnet", "a2", {"N": 3}),
    ("mtcnn_onet", "a2", {}),
    ("mtcnn_onet", "950pr", {"N": 3}),
    ("fsrcnn_x2", "950pr", {}),
    ("fsrcnn_x2", "a2", {"N": 3, "H": 17, "W": 29}),
    ("face_landmark", "a2", {}),
    ("iris_landmark", "a2", {}),
]


def assert_matches(workload, program, inputs, backend):
    session = onnxruntime.InferenceSession(workload.path, providers=["CPUExecutionProvider"])
    outputs = program.run(inputs, backend)
    assert list(outputs) == [output.name for output in session.get_outputs()]
    for (name, actual), expected in zip(outputs.items(), session.run(None, inputs), strict=True):
        bound = TOLERANCE * np.abs(expected).max()
        assert bound > 0
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=name, strict=True)


@pytest.mark.parametrize("backend", ["sim", pytest.param("host", marks=needs_compiler)])
@pytest.mark.parametrize(("name", "target", "dims"), CASES, ids=[f"{case[0]}-{case[1]}" for case in CASES])
def test_a_network(shared, compiled_once, name, target, dims, backend):
    workload = network(shared / "models", name).with_dims(**dims)
    assert_matches(workload, compiled_once(workload, target), workload.float_inputs(), backend)


def test_gtcrn(shared, compiled_once):
    """Only in the tile runtime, since its hundreds of kernels take long to build."""
    workload = network(shared / "models", "gtcrn_simple")
    assert_matches(workload, compiled_once(workload, "950pr"), workload.float_inputs(), "sim")


@pytest.mark.parametrize(("target", "width", "lengths"), [("a2", 128, [125]), ("950pr", 17, [14, 17, 5])])
def test_minilm(minilm, target, width, lengths):
    rng, shape = np.random.default_rng(0), (len(lengths), width)
    inputs = {
        "input_ids": rng.integers(0, 30522, shape),
        "attention_mask": (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64),
        "token_type_ids": rng.integers(0, 2, shape),
    }
    program = af.compile(minilm.path, target, shapes=dict.fromkeys(inputs, shape))
    assert_matches(minilm, program, inputs, "sim")


def test_resnet18(resnet18):
    assert_matches(resnet18, af.compile(resnet18.path), resnet18.float_inputs(), "sim")
