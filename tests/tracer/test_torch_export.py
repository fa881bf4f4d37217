import sys

import numpy as np
import pytest

import ascforge as af
from ascforge import AscforgeError
from ascforge.compiler.frontend.torch_export import export_onnx


@pytest.fixture
def torch():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("torch")


def test_a_module_and_its_pt2_file_match_torch(torch, tmp_path, capfd):
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(2, 3, 8, 8)
    module = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.PReLU(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)
    ).eval()
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "net.pt2")
    for program in (af.compile(module, example_inputs=[x.numpy()]), af.compile(tmp_path / "net.pt2")):
        (result,) = program.run({"input": x.numpy()}).values()
        np.testing.assert_allclose(result, module(x).detach(), atol=1e-5)
    assert capfd.readouterr() == ("", "")


def test_refusals(torch, tmp_path):
    (tmp_path / "net.pt2").write_text("no archive")
    with pytest.raises(AscforgeError, match=r"net.pt2: torch cannot load it"):
        export_onnx(tmp_path / "net.pt2")
    with pytest.raises(AscforgeError, match=r"Linear: .* pass example_inputs"):
        export_onnx(torch.nn.Linear(2, 2))
    with pytest.raises(AscforgeError, match="Linear: torch cannot export it"):
        export_onnx(torch.nn.Linear(2, 2).eval(), [torch.ones(3)])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(AscforgeError, match=r"needs onnxscript; run `pip install 'ascforge\[torch\]'`"):
        export_onnx("net.pt2")
