"""The build folder's PyTorch ops, in their twin for CPU tensors."""

import shutil
import subprocess
import sys

import pytest
from host_tools import CMAKE_OPTIONS, needs_compiler

import ascforge as af

torch = pytest.importorskip("torch")
pytestmark = [needs_compiler, pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")]


def test_the_ops_match_eager_pytorch_and_refuse_bad_tensors(tmp_path):
    torch.manual_seed(0)
    w, x, count = torch.randn(24, 8), torch.randn(24, 5).T, torch.tensor(7)

    def model(
        x: af.Tensor([5, 24], af.DT_FP32), w: af.Tensor([24, 8], af.DT_FP32), n: af.Tensor([], af.DT_INT64)
    ):
        return af.softmax(x @ w, -1), n + 1

    af.compile(model, shapes={"n": []}, weights={"w": w.numpy()}).save(tmp_path / "build", name="twin")
    options = (*CMAKE_OPTIONS, "-DASCFORGE_TORCH=ON", f"-DPython3_EXECUTABLE={sys.executable}")
    for arguments in (
        ("-S", "build", "-B", "out", *options),
        ("--build", "out", "--target", "twin_torch", "-j2"),
    ):
        done = subprocess.run(
            ["cmake", *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout + done.stderr
    torch.ops.load_library(next(tmp_path.glob("out/libtwin_torch.*")))
    weights = torch.frombuffer(bytearray((tmp_path / "build/weights.bin").read_bytes()), dtype=torch.uint8)

    torch.ops.twin.check_weights(weights)
    torch.testing.assert_close(torch.ops.twin.run(weights, [x, count]), [(x @ w).softmax(-1), count + 1])
    with pytest.raises(RuntimeError, match="another build's"):
        torch.ops.twin.check_weights(weights.flip(0))
    with pytest.raises(RuntimeError, match=r"'x' must be Float\[5, 24\] on cpu, not Half"):
        torch.ops.twin.run(weights, [x.half(), count])
    with pytest.raises(RuntimeError, match="takes 2 inputs, not 1"):
        torch.ops.twin.run(weights, [x])
