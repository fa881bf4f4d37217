from pathlib import Path

import numpy as np
import onnx
import pytest
from cli_tools import SLOPE, block, cli, cli_json, refused, sample

import ascforge as af

X = sample()
MODEL = """\
import pypto
from sizes import CHANNELS

print("loading")

@pypto.jit(target="950pr")
def act(x: pypto.Tensor([pypto.DYNAMIC, CHANNELS, 8], pypto.DT_FP32)):
    return pypto.prelu(x, pypto.param("slope", [CHANNELS])) + x
"""


@pytest.fixture(autouse=True)
def model(workdir):
    Path("sizes.py").write_text("CHANNELS = 3\n")
    Path("act.py").write_bytes(b"\xef\xbb\xbf" + MODEL.replace("\n", "\r\n").encode())
    np.savez("weights.npz", slope=SLOPE.ravel())


@pytest.mark.parametrize("name", ["act.py", "act.py:act"])
def test_a_file_with_a_bom_crlf_and_a_sibling_runs_on_shapes_from_its_data(name):
    np.save("frame.npy", X)
    cli("run", name, "--inputs", "frame.npy", "--weights", "weights.npz", "-o", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), block(X))


def test_the_decorators_options_hold_unless_the_command_line_differs():
    assert cli_json("inspect", "act.py", "--shape", "x=2x3x8")["target"] == "950pr"
    assert cli_json("inspect", "act.py", "--shape", "x=2x3x8", "--target", "a2")["target"] == "a2"


def test_grad_includes_parameters():
    report = cli_json("diff", "act.py", "--shape", "x=2x3x8", "--grad")
    assert [output["name"] for output in report["results"][0]["outputs"]] == [
        "output",
        "grad_x",
        "grad_slope",
    ]


def test_misnamed_weights_are_not_silently_drawn():
    np.savez("typo.npz", slop=SLOPE.ravel())
    assert "'slope'" in refused("diff", "act.py", "--inputs", "in.npz", "--weights", "typo.npz")


def test_a_misnamed_input_gets_the_right_names():
    np.savez("typo.npz", image=X)
    assert "no value for 'x'" in refused("diff", "act.py", "--inputs", "typo.npz")


def test_an_exception_shows_the_users_frames():
    Path("sizes.py").write_text("CHANNELS = 3 // 0\n")
    message = refused("inspect", "act.py")
    assert "sizes.py:1: ZeroDivisionError" in message and "act.py:2" in message and "cli.py" not in message


@pytest.mark.parametrize("model", ["block.onnx", Path("block.onnx"), None], ids=["str", "path", "proto"])
def test_compile_takes_an_onnx_model(model):
    program = af.compile(model or onnx.load("block.onnx"), shapes={"x": (2, 3, 8)})
    assert "__global__" in program.kernels[0].source and program.kernels[0].ops == ("PRelu", "Add")
    for backend in ("sim", "reference"):
        np.testing.assert_array_equal(program.run({"x": X}, backend)["y"], block(X))
    with pytest.warns(UserWarning, match="float64"):
        program.run({"x": X.astype(np.float64)})
    with pytest.raises(af.AscforgeError, match=r"its inputs are 'x' f32\[2,3,8\]"):
        program.run({"z": X})


def test_compile_takes_a_function_with_shapes_or_examples():
    def act(x, slope):
        return af.prelu(x, slope) + x

    by_example = af.compile(af.jit(act), example_inputs=(X, SLOPE.ravel()))
    np.testing.assert_array_equal(by_example.run({"x": X, "slope": SLOPE.ravel()})["output"], block(X))
    by_shape = af.compile(act, shapes={"x": "2x3x8"}, weights="weights.npz")
    np.testing.assert_array_equal(by_shape.run({"x": X})["output"], block(X))


def test_a_torch_module_and_its_pt2_file():
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    module, x = torch.nn.PReLU(3).eval(), torch.from_numpy(X)
    (output,) = af.compile(module, example_inputs=(x,)).run({"input": x}).values()
    np.testing.assert_array_equal(output, module(x).detach().numpy())
    torch.export.save(torch.export.export(module, (x,)), "module.pt2")
    cli("diff", "module.pt2", "--against", "onnxruntime")
