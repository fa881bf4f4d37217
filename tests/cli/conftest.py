import numpy as np
import pytest
from cli_tools import sample, save_block


@pytest.fixture(autouse=True)
def workdir(tmp_path, monkeypatch):
    """Each test starts in a folder that holds block.onnx and in.npz."""
    monkeypatch.chdir(tmp_path)
    save_block(tmp_path / "block.onnx")
    np.savez(tmp_path / "in.npz", x=sample())
    return tmp_path
