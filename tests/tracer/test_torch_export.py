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


def test_weights_gradients_and_amp_go_by_the_modules_own_names(torch, tmp_path):
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.PReLU(4))
            # These two start out equal, and must not be merged.
            self.first, self.second = nn.LayerNorm(6), nn.LayerNorm(6)
            self.head = nn.Linear(6, 5)

        def forward(self, x):
            a, b = torch.split(self.stem(x), [2, 2], 1)
            return self.head(self.first(a) * self.second(b))

    torch.manual_seed(0)
    x, path, other = torch.randn(2, 3, 8, 8), tmp_path / "net.pt2", Net().eval()
    torch.export.save(torch.export.export(Net().eval(), (x,)), path)
    weights = {
        name: (value.add_(torch.rand_like(value)) if value.is_floating_point() else value).numpy()
        for name, value in other.state_dict().items()
    }
    expected = other(x)
    seed = torch.randn_like(expected)
    expected.backward(seed)

    program = af.compile(path, weights=weights, grad=True)
    outputs = program.run({"x": x.numpy(), "grad_linear": seed.numpy()})
    gradients = {f"grad_{name}": value.grad for name, value in other.named_parameters()}
    assert set(outputs) == {"linear", "grad_x", *gradients}
    for name, value in {"linear": expected.detach(), **gradients}.items():
        np.testing.assert_allclose(outputs[name], value, atol=1e-4 * float(value.abs().max()), err_msg=name)

    narrow = af.compile(path, weights=weights, amp="f16").run({"x": x.numpy()})["linear"]
    assert 0 < np.abs(narrow - outputs["linear"]).max() < 0.02 * np.abs(narrow).max()
