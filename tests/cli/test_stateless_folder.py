"""The first release compiled a buffer that `forward` writes as a weight. Its folders still run."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from ascforge.cli import main

torch = pytest.importorskip("torch")


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("n", torch.zeros(8))

    def forward(self, x):
        self.n.add_(1)
        return torch.relu(x) + self.n


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_it_runs_and_passes_diff(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "data/builds/buffer_a2", tmp_path / "old")
    monkeypatch.chdir(tmp_path)
    x = np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)
    np.savez("in.npz", x=x)
    torch.export.save(torch.export.export(Counter(), (torch.tensor(x),)), "m.pt2")
    for command in ("diff m.pt2 --build old", "run m.pt2 --build old --inputs in.npz -o out.npz"):
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 0, result.output
    (y,) = np.load("out.npz").values()
    np.testing.assert_array_equal(y, np.maximum(x, 0) + 1)
