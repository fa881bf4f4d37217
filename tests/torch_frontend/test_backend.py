"""torch.compile(module, backend="ascforge")."""

import copy
import json
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

GROUP = "torch_dynamo_backends"


@pytest.fixture
def backend():
    """By the entry point that an installation would have."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    torch.manual_seed(0)
    torch.compiler.reset()
    return EntryPoint("ascforge", project["entry-points"][GROUP]["ascforge"], GROUP).load()


def test_training_follows_eager_pytorch(backend, tmp_path):
    ours = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3))
    theirs = copy.deepcopy(ours)
    x, labels = torch.randn(6, 4), torch.randint(3, (6,))
    for module in (torch.compile(ours, backend=backend, options={"save": tmp_path, "target": "a3"}), theirs):
        optimiser = torch.optim.SGD(module.parameters(), 0.5)
        for _ in range(3):
            optimiser.zero_grad()
            nn.functional.cross_entropy(module(x), labels).backward()
            optimiser.step()
    assert_close(ours.state_dict(), theirs.state_dict())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0_forward", "1_backward"]
    assert json.loads((tmp_path / "1_backward" / "manifest.json").read_text())["options"]["fuse"]


def test_a_dynamic_shape_is_compiled_once_until_it_outgrows_its_range(backend, tmp_path):
    def function(x, scale):
        return (x.T.softmax(0) * scale / x.shape[0]).T, x.shape[0] + 1

    compiled = torch.compile(function, backend=backend, dynamic=True, options={"save": tmp_path})
    for rows in (3, 5, 40, 1500, 2000):
        x = torch.randn(rows, 4)
        assert_close(compiled(x, 0.5), function(x, 0.5), check_stride=True)
    assert len(list(tmp_path.iterdir())) == 2
    assert_close(compiled(x, 0.25), function(x, 0.25))


def test_refusals(backend):
    def invert(x):
        return torch.linalg.inv(x)

    line = invert.__code__.co_firstlineno + 1
    with pytest.raises(
        Exception, match=rf"test_backend.py:{line}: linalg_inv: aten\.linalg_inv_ex on float32"
    ):
        torch.compile(invert, backend=backend)(torch.eye(2))
    with pytest.raises(Exception, match="there is no option 'folder'; use target"):
        torch.compile(lambda x: x + 1, backend=backend, options={"folder": "."})(torch.eye(2))


def test_results_that_share_memory_still_do_after_the_graph(backend):
    def function(x):
        y = x * 2
        return y, y[1:, 1], y[0].expand(3, -1)

    x = torch.randn(3, 4)
    ours, theirs = torch.compile(function, backend=backend)(x), function(x)
    for whole, column, _ in (ours, theirs):
        column.add_(1)
        whole.mul_(3)
    assert_close(ours, theirs)


@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layer_without_gradients(backend, norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0, activation, batch_first=True, norm_first=norm_first).eval()
    x, hidden = torch.randn(3, 3, 4), torch.ones(3, 3).triu(1).bool()
    mask = {"src_mask" if norm_first else "src_key_padding_mask": hidden}
    with torch.no_grad():
        compiled = torch.compile(lambda: layer(x, **mask), backend=backend, options={"backend": "reference"})
        assert_close(compiled(), layer(x, **mask))
