"""Modules and .pt2 files: their names, weights, free axes, witnesses and refusals."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_tools import cli, refused
from torch import nn
from torch_tools import Module, assert_close

import ascforge as af
from ascforge import AscforgeError
from ascforge.compiler.frontend.torch.call import CONVERTERS, AtenConverter
from ascforge.testing import assert_matches


@pytest.fixture(autouse=True)
def seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def test_a_stack_of_layers_matches_torch_and_prints_nothing(capfd):
    x = torch.randn(2, 3, 8, 8)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.PReLU(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5))
    program, expected = af.compile(module, example_inputs=[x.numpy()]), module(x)
    nn.init.zeros_(module[4].weight)  # which the program must not see
    assert_close(program.run({"input": x})["linear"], expected)
    assert capfd.readouterr() == ("", "")


def test_names_are_those_of_the_first_release():
    """It took them from torch's ONNX exporter, which decomposes RMSNorm and keeps softmax whole."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.scale = nn.RMSNorm(4), nn.Parameter(torch.ones(4))

        def forward(self, Image, count, pair, *rest):  # noqa: N803
            y = self.norm(Image) * count
            return y, y, None, pair["k"].max(0), self.scale, rest[0], (y + 1).softmax(0), y.reshape(-1)

    x = torch.randn(3, 4)
    program = af.compile(Net(), example_inputs=[x, 2, {"k": x}, x])
    outputs = program.run({"image": x, "pair_k": x + 1, "rest_0": x + 2}, "reference")
    assert list(outputs) == ["mul_2", "getitem", "getitem_1", "scale", "rest_0", "softmax", "view"]
    assert_close(outputs["getitem"], (x + 1).amax(0))


def test_weights_gradients_and_amp_go_by_the_modules_own_names():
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

    x, other = torch.randn(2, 3, 8, 8), Net().eval()
    torch.export.save(torch.export.export(Net().eval(), (x,)), "net.pt2")
    weights = {
        name: (value.add_(torch.rand_like(value)) if value.is_floating_point() else value).numpy()
        for name, value in other.state_dict().items()
    }
    expected = other(x)
    seed = torch.randn_like(expected)
    expected.backward(seed)

    outputs = af.compile("net.pt2", weights=weights, grad=True).run({"x": x, "grad_linear": seed})
    gradients = {f"grad_{name}": value.grad for name, value in other.named_parameters()}
    assert set(outputs) == {"linear", "grad_x", *gradients}
    for name, value in {"linear": expected.detach(), **gradients}.items():
        np.testing.assert_allclose(outputs[name], value, atol=1e-4 * float(value.abs().max()), err_msg=name)

    narrow = af.compile("net.pt2", weights=weights, amp="f16").run({"x": x})["linear"]
    assert 0 < np.abs(narrow - outputs["linear"]).max() < 0.02 * np.abs(narrow).max()


def test_tied_weights_answer_to_each_name():
    module = Module(
        lambda m, x: m.head(m.table(x).tanh()), table=nn.Embedding(7, 4), head=nn.Linear(4, 7, False)
    )
    module.head.weight = module.table.weight
    x, seed, weight = torch.tensor([[1, 2, 1]]), torch.randn(1, 3, 7), torch.randn(7, 4)
    torch.export.save(torch.export.export(module, (x,)), "tied.pt2")
    module.head.weight.data = weight
    module(x).backward(seed)

    program = af.compile("tied.pt2", weights={"head.weight": weight}, grad=True)
    outputs = program.run({"x": x, "grad_linear": seed}, "reference")
    assert_close(outputs["linear"], module(x))
    assert_close(outputs["grad_table.weight"], module.head.weight.grad)
    assert_close(outputs["grad_head.weight"], module.head.weight.grad)
    assert_close(af.compile("tied.pt2", weights=module.state_dict()).run({"x": x})["linear"], module(x))
    with pytest.raises(AscforgeError, match=r"'table.weight' and 'head.weight' are tied"):
        af.compile("tied.pt2", weights={"table.weight": weight, "head.weight": -weight})


def test_symbolic_sizes_are_bound_by_name_by_shape_or_by_the_data():
    module = Module(lambda m, x, y: x.flatten() / x.shape[0] + y)
    batch = torch.export.Dim("batch", max=8)
    exported = torch.export.export(
        module, (torch.ones(3, 2), torch.ones(6)), None, dynamic_shapes=({0: batch}, {0: 2 * batch})
    )
    torch.export.save(exported, "free.pt2")
    axis = str(next(iter(exported.range_constraints)))
    x, y = torch.randn(5, 2), torch.randn(10)
    assert_close(af.compile(exported, dims={axis: 5}).run({"x": x, "y": y})["add_4"], module(x, y))
    np.savez("in.npz", x=x[:1], y=y[:2])
    cli("run", "free.pt2", "--inputs", "in.npz", "-o", "out.npz")
    assert_close(*np.load("out.npz").values(), module(x[:1], y[:2]))
    cli("compile", "free.pt2", "-o", "built")
    assert f"{axis} = 1..8" in cli("inspect", "free.pt2").output
    assert json.loads(Path("built/manifest.json").read_text())["options"]["dims"] == {axis: "1..8"}
    assert "exported for lengths from 0 to 8" in refused("inspect", "free.pt2", "--shape", "x=9x2")


def test_diff_holds_the_import_against_eager_pytorch(monkeypatch):
    module = Module(lambda m, x: x.exp() * m.scale, scale=torch.randn(4))
    exported = torch.export.export(module, (torch.ones(4),))
    assert_matches(exported, weights={"scale": torch.randn(4)}, grad=True)
    monkeypatch.setitem(CONVERTERS, "exp", AtenConverter(lambda call, x: x.op("exp2"), 1))
    with pytest.raises(AssertionError, match=r"the import is at fault.* eager PyTorch"):
        assert_matches(exported)


def test_onnxruntime_is_a_witness_of_outputs_and_state():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    module = Module(lambda m, x: m.layer(m.total.add_(x)), layer=nn.Linear(4, 2), total=torch.ones(4))
    exported = torch.export.export(module, (torch.ones(4),))
    assert_matches(exported, against="onnxruntime", weights={"layer.bias": torch.randn(2)})


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: torch.linalg.inv(x), r"linalg_inv: aten\.linalg_inv_ex on float32 is not supported"),
        (lambda m, x: x[0].long().bincount(), r"bincount: aten\.bincount gives a shape that depends on"),
        (lambda m, x: x[x > 0] + x, r"add: f32\[len\(index\)\] and .* decides len\(index\) at test_loading"),
        (
            lambda m, x: x.repeat_interleave(x[0].long(), 0),
            r"repeat_interleave: nothing limits .* torch\._check",
        ),
        (lambda m, x: nn.functional.dropout(x), r"dropout: aten\.\w+ is random.* call \.eval\(\)"),
        (lambda m, x: x if x.sum() > 0 else -x, r"torch cannot export it \(GuardOnDataDependentSymNode"),
    ],
)
def test_a_refusal_names_the_op_and_the_users_line(forward, message):
    forward.__code__ = forward.__code__.replace(co_name="forward")  # torch keeps no other frames
    with pytest.raises(AscforgeError, match=f"^test_loading.py:{forward.__code__.co_firstlineno}: {message}"):
        af.compile(Module(forward), example_inputs=[torch.ones(2, 2)])
    assert not torch.overrides.has_torch_function([torch.ones(1)]), "a mode of the trace is still entered"


def test_bad_files_and_arguments(tmp_path, monkeypatch):
    (tmp_path / "net.pt2").write_text("no archive")
    with pytest.raises(AscforgeError, match=r"net.pt2: torch cannot load it"):
        af.compile("net.pt2")
    with pytest.raises(AscforgeError, match=r"Linear: .* pass example_inputs"):
        af.compile(nn.Linear(2, 2))
    with pytest.raises(
        AscforgeError, match="Linear: the model has no weight or input named 'bais'; use 'weight'"
    ):
        af.compile(nn.Linear(2, 2), example_inputs=[torch.ones(2)], weights={"bais": torch.ones(2)})
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "needs torch; run `pip install 'ascforge[torch]'`" in refused("inspect", "net.pt2")
