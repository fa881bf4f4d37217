import json
import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import onnx
import pytest
from cli_tools import cli, cli_json, refused, save_block, save_model
from onnx.helper import make_node

BLOCK = ("block.onnx", "--dim", "N=2")


def test_the_table_lists_each_kernel_with_its_figures():
    (kernel,) = cli_json("inspect", *BLOCK)["kernels"]
    assert (kernel["ops"], kernel["unit"], kernel["footprint_bytes"]) == (["PRelu", "Add"], "vector", 396)
    row = next(line for line in cli("inspect", *BLOCK).stdout.splitlines() if line.startswith(kernel["name"]))
    assert "PRelu, Add" in row and "396 B" in row


def test_one_kernel_shows_its_buffers_and_source():
    kernel = cli_json("inspect", *BLOCK, "--kernel", 0)
    (ub,) = kernel["memories"]
    assert max(buffer["address"] + buffer["bytes"] for buffer in ub["buffers"]) == kernel["ub_bytes"]
    shown = cli("inspect", *BLOCK, "--kernel", kernel["name"]).stdout
    assert shown.endswith(kernel["text"]) and f"UB: {kernel['ub_bytes']:,} of 188,416 bytes" in shown
    assert kernel["name"] in refused("inspect", *BLOCK, "--kernel", 7)


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ("graph", "= input("),
        ("shapes", ": f32[2,3,8] = "),
        ("tiles", "tile"),
        ("fused", "tile"),
        ("kernel", "MTE2 DataCopy"),
        ("source", "__global__ __vector__"),
    ],
)
def test_each_stage_prints(stage, words):
    text = cli("inspect", *BLOCK, "--stage", stage).stdout
    assert words in text
    assert cli_json("inspect", *BLOCK, "--stage", stage)["text"].strip() == text.strip()


def test_an_edge_that_did_not_fuse_has_its_reason():
    nodes = [
        make_node("MatMul", ["x", "w"], ["a"], "first"),
        make_node("MatMul", ["w", "a"], ["y"], "second"),
    ]
    save_model("two.onnx", nodes, {"x": [256, 256]}, ["y"], {"w": np.eye(256, dtype=np.float32)})
    (edge,) = cli_json("inspect", "two.onnx")["refusals"]
    assert edge["producer"]["kernel"] != edge["consumer"]["kernel"]
    shown = cli("inspect", "two.onnx").stdout
    assert edge["reason"] in shown and "MatMul ('first') -> MatMul ('second')" in shown


def test_scalar_loops_are_pointed_out():
    type = (onnx.TensorProto.INT64, [40])
    save_model("div.onnx", [make_node("Div", ["a", "b"], ["y"])], {"a": type, "b": type}, ["y"])
    assert "div on i64" in cli_json("inspect", "div.onnx")["kernels"][0]["scalar_loops"]
    assert "scalar loops" in cli("inspect", "div.onnx").stdout
    assert "scalar loops" not in cli("inspect", *BLOCK).stdout


def test_names_are_neither_markup_nor_escape_codes():
    save_block("odd.onnx", x="[/bold]:smile:", y="\x1b[2J")
    shown = cli("inspect", "odd.onnx", "--dim", "N=1").stdout
    assert "[/bold]:smile:" in shown and "\x1b" not in shown


def test_a_terminal_gets_a_progress_bar_and_json_stays_clean():
    ours, theirs = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-m", "ascforge", "diff", *BLOCK, "--json"]
    environment = {**os.environ, "TERM": "xterm", "TTY_COMPATIBLE": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
        assert json.load(process.stdout)["passed"]
    os.close(ours)
    assert b"Running on sim" in shown
    assert cli("diff", *BLOCK).stderr == ""


def test_ops_and_targets():
    listing = cli_json("ops")
    schemas = {schema["name"]: schema for schema in listing["ops"]}
    assert schemas["prelu"]["amp"] == "KeepInput" and "PRelu" in listing["onnx"]
    assert (schemas["ceil"]["has_gradient"], schemas["ceil"]["saves"]) == (False, "nothing")
    assert "KeepInput" in cli("ops").stdout
    targets = cli_json("targets")["targets"]
    assert [target["name"] for target in targets[:4]] == ["a2", "a3", "950pr", "950dt"]
    assert all(target["part"] in cli("targets").stdout for target in targets)


def test_an_error_is_one_json_document_too():
    assert "no such file" in cli_json("inspect", "absent.onnx", status=2)["error"]


def test_a_model_without_kernels_has_none_to_show():
    save_model("empty.onnx", [make_node("Abs", ["x"], ["y"])], {"x": [0]}, ["y"])
    assert "needs no kernel; drop --kernel" in refused("inspect", "empty.onnx", "--kernel", 0)
