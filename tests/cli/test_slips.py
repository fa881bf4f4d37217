"""Slips on the command line lose nothing, and --json stays one document."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from cli_tools import cli, cli_json, contents, refused, sample, save_block, save_model
from onnx import helper

import ascforge as af
from ascforge.driver.diff import job
from ascforge.driver.options import Options
from ascforge.runtime import array_files

BLOCK = ("block.onnx", "--dim", "N=2")
MODEL = """
import os
import ascforge as af
{}
@af.jit
def f(x: af.Tensor([2, 3, 8], af.DT_FP32)):
    return x + 1
"""


@pytest.mark.parametrize(
    "words",
    [
        ("diff", "--junit", "other.onnx", *BLOCK),
        ("diff", "model.py:f", "--html", "model.py"),
        ("diff", *BLOCK, "--junit", "in.npz"),
        ("diff", *BLOCK, "--junit", "data"),
        ("diff", ""),
        ("inspect", *BLOCK, "--trace", "kernel.cpp"),
        ("run", "model.py:f", "--inputs", "in.npz", "-o", "model.py"),
        ("run", "block.onnx", "--inputs", "data", "-o", "data/input_0.npy"),
        ("run", "block.onnx", "--inputs", "in.npz", "-o", "out.pb"),
        ("run", "block.onnx", "--inputs", "in.npz", "-o", "results/"),
        ("run", "block.onnx", "--inputs", "x" * 300, "-o", "out.npz"),
        ("diff", "block.onnx", "--build", "x" * 300),
        ("compile", *BLOCK, "-o", ""),
        ("compile", *BLOCK, "-o", "out", "--check", "--force"),
    ],
    ids=lambda words: " ".join(words)[:60],
)
def test_a_slip_is_refused_and_changes_nothing(workdir, words):
    save_block("other.onnx")
    Path("model.py").write_text(MODEL.format(""))
    Path("kernel.cpp").write_text("// mine")
    Path("data").mkdir()
    np.save("data/input_0.npy", sample())
    before = contents(workdir)
    refused(*words)
    assert contents(workdir) == before


def test_outputs_may_be_written_again_beside_the_inputs():
    Path("data").mkdir()
    np.save("data/input_0.npy", sample())
    for _ in range(2):
        cli("run", "block.onnx", "--inputs", "data", "-o", "data/output_0.npy")
    cli("diff", "block.onnx", "--inputs", "data", "--expected", "data")


@pytest.mark.parametrize("words", [("--bogus",), ("--cores", "many"), ("--junit", "in.npz/junit.xml")])
def test_json_is_one_document_whatever_goes_wrong(words):
    assert list(cli_json("diff", *BLOCK, *words, status=2)) == ["error"]


def test_a_model_file_can_neither_print_into_json_nor_move_the_output():
    Path("elsewhere").mkdir()
    Path("model.py").write_text(MODEL.format("os.system('echo noise'); os.chdir('elsewhere')"))
    command = [sys.executable, "-m", "ascforge", "compile", "model.py", "-o", "out", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout) == json.loads(Path("out/manifest.json").read_text())
    assert "noise" in result.stderr


def save_numbered(*arrays):
    Path("data").mkdir()
    Path("data/._input_0.npy").write_bytes(b"metadata")
    for number, array in enumerate(arrays):
        np.save(f"data/input_{number}.npy", np.float32(array))


def test_files_that_could_be_positions_or_names_are_not_guessed_at():
    save_numbered([5], [1])
    names = ["input_1", "input_0"]
    save_model("sub.onnx", [helper.make_node("Sub", names, ["y"])], {name: [1] for name in names}, ["y"])
    assert "positions or names" in refused("run", "sub.onnx", "--inputs", "data", "-o", "y.npy")


def test_numbered_files_go_by_position_though_a_name_coincides():
    save_numbered([[5, 6]], [1])
    Path("sub.py").write_text("def f(input_1, input_2):\n    return input_1 - input_2\n")
    cli("run", "sub.py", "--inputs", "data", "-o", "y.npy")
    assert np.load("y.npy").tolist() == [[4, 5]]


def test_a_folder_of_arrays_may_come_from_a_mac():
    Path("data").mkdir()
    Path("data/._x.npy").write_bytes(b"metadata")
    np.save("data/x.npy", sample())
    cli("diff", "block.onnx", "--inputs", "data")


def test_a_model_too_large_to_simulate_is_refused_before_inputs_are_drawn(monkeypatch):
    monkeypatch.setattr(job, "draw_inputs", lambda *_: pytest.fail("inputs were drawn"))
    assert "at most 4 GiB" in refused("diff", "block.onnx", "--dim", "N=26000000")


def test_an_archive_is_measured_before_it_is_unpacked(monkeypatch):
    monkeypatch.setattr(array_files, "MAX_UNPACKED_BYTES", 1000)
    np.savez("plain.npz", x=sample(100))
    np.savez_compressed("packed.npz", x=0 * sample(100))
    cli("diff", "block.onnx", "--inputs", "plain.npz")
    assert "unpacks to" in refused("diff", "block.onnx", "--inputs", "packed.npz")


def test_a_file_in_the_way_of_a_build_is_named():
    Path("out").mkdir()
    Path("out/src").write_text("mine")
    assert "src: this is a file" in refused("compile", *BLOCK, "-o", "out", "--force")


def test_on_a_terminal_a_verdict_does_not_share_its_line_with_the_bar():
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "ascforge", "diff", *BLOCK, "--input-set", "nan", "--input-set", "zeros"]
    shown = b""
    with subprocess.Popen(command, stdout=writer, stderr=writer, env={**os.environ, "TERM": "xterm"}):
        os.close(writer)
        with suppress(OSError):  # how Linux ends a terminal's output
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    lines = [re.sub(r"\x1b\[[\d;?]*\w", "", line) for line in re.split(r"\n|\x1b\[2K", shown.decode())]
    assert b"Running on sim" in shown
    assert [line.split()[0] for line in lines if "PASS" in line] == ["PASS", "PASS"]


def test_an_interrupt_is_not_taken_for_a_mismatch(monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(Options, "chip", interrupt)
    cli("diff", *BLOCK, status=130)


@pytest.mark.parametrize(
    "option", [{"cores": "3"}, {"cores": 2.5}, {"target": 3}, {"shapes": [1]}, {"fuse": "no"}]
)
def test_an_option_of_the_wrong_type_is_named(option):
    with pytest.raises(af.AscforgeError, match=f"{next(iter(option))} cannot be"):
        af.compile("block.onnx", dims={"N": 2}, **option)


def test_compile_imports_nothing_that_only_other_commands_need():
    script = "import atexit, sys, ascforge.cli as c; atexit.register(lambda: print(*sys.modules)); c.main()"
    command = [sys.executable, "-c", script, "compile", *BLOCK, "-o", "out"]
    imported = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "jinja2" in imported
    assert not imported & {"rich", "torch", "onnxruntime", "ascforge.codegen.report", "ascforge.runtime.sim"}
