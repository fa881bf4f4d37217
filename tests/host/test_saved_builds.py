"""`--build` launches what the manifest lists, whatever this compiler would make of the model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli_tools import cli, cli_json, refused
from host_tools import needs_compiler
from onnx import numpy_helper

import ascforge as af
from ascforge.compiler import pipeline
from ascforge.ir.errors import AscforgeError
from ascforge.ir.program import Role
from ascforge.ir.target import Target

pytestmark = needs_compiler

MODELS = {"chain_a2": "chain.py", "net_a2": "net.onnx", "net_950_f16": "net.onnx"}


@pytest.fixture(autouse=True)
def folders(data, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(data / "builds", tmp_path / "builds"))


def retile(monkeypatch):
    """The tiler gets other cores and another UB to fill."""
    real = pipeline.compile_graph
    monkeypatch.setattr(
        pipeline,
        "compile_graph",
        lambda graph, target, **rest: real(graph, Target.limited(target, 1, 65536), **rest),
    )


def repack(monkeypatch):
    """Each weight comes out in another order and shape, as if packed for other kernels."""
    real = pipeline.compile_graph

    def compile_graph(*arguments, **options):
        compilation = real(*arguments, **options)
        tensors = {
            name: replace(
                t, type=replace(t.type, shape=(t.type.size,)), data=np.asarray(t.data).ravel()[::-1]
            )
            if t.role is Role.WEIGHT
            else t
            for name, t in compilation.program.tensors.items()
        }
        return replace(compilation, program=replace(compilation.program, tensors=tensors))

    monkeypatch.setattr(pipeline, "compile_graph", compile_graph)


def refuse(monkeypatch):
    def compile_graph(*_, **__):
        raise AscforgeError("this version cannot lower the model")

    monkeypatch.setattr(pipeline, "compile_graph", compile_graph)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def save_net(path, change):
    model = onnx.load("net.onnx")
    change(model.graph)
    onnx.save(model, path)
    return path


def change_weight(name, function):
    def change(graph):
        (weight,) = (tensor for tensor in graph.initializer if tensor.name == name)
        weight.CopyFrom(numpy_helper.from_array(function(numpy_helper.to_array(weight)), name))

    return change


def verdict(*words, status=0):
    (result,) = cli_json("diff", *words, status=status)["results"]
    return result


@pytest.mark.parametrize("folder", MODELS)
@pytest.mark.parametrize("compiler", [retile, repack, refuse])
def test_a_released_folder_passes_under_another_compiler(monkeypatch, folder, compiler):
    compiler(monkeypatch)
    result = verdict(MODELS[folder], "--build", folder)
    assert result["outputs"]
    assert any("no reference" in note for note in result["notes"]) or (folder, compiler) == (
        "chain_a2",
        repack,
    )


def test_a_released_folder_runs_with_its_hand_edit(monkeypatch):
    retile(monkeypatch)
    x = np.random.default_rng(0).standard_normal((6, 40), np.float32)
    np.savez("in.npz", x=x)
    result = cli("run", "chain.py", "--build", "chain_a2", "--inputs", "in.npz", "-o", "out.npz")
    assert "k3_add had a hand edit" in " ".join(result.stderr.split())
    for _ in range(4):
        x = x + np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    np.testing.assert_allclose(np.load("out.npz")["output"], x, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("-1.0f", "1.0f", "k3_add had a hand edit"),
        ("WaitFlag<HardEvent::V_MTE3>(v_mte3[0]);", "", "kernel k3_add"),
        (
            "DataCopyPad(add_out2_gm[row], add_ub, DataCopyExtParams(1, 120",
            "DataCopyPad(add_out2_gm[row], add_ub, DataCopyExtParams(1, 116",
            "never written",
        ),
    ],
    ids=["output", "race", "unwritten"],
)
def test_outputs_and_rules_are_checked_without_any_reference(monkeypatch, old, new, words):
    refuse(monkeypatch)
    edit("chain_a2/kernels/k3_add.cpp", old, new)
    assert words in json.dumps(verdict("chain.py", "--build", "chain_a2", status=1))


def test_a_wrong_edit_is_a_failure_though_the_weights_are_packed_otherwise(monkeypatch):
    repack(monkeypatch)
    edit("net_a2/kernels/k2_matmul_softmax.cpp", " Div(", " Mul(")
    assert "output 'y'" in verdict("net.onnx", "--build", "net_a2", status=1)["message"]


@pytest.mark.parametrize("compiler", [retile, refuse])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (change_weight("v", lambda v: v * 1.01), "other weights"),
        (change_weight("u", lambda u: u[::-1]), "weights"),
        (lambda graph: setattr(graph.node[-1], "op_type", "Sigmoid"), "computes Softmax"),
        (lambda graph: graph.node[-1].attribute.append(onnx.helper.make_attribute("axis", 0)), "this build"),
    ],
    ids=["values", "order", "op", "attribute"],
)
def test_a_released_folder_of_another_model_is_refused(monkeypatch, compiler, change, words):
    compiler(monkeypatch)
    assert words in refused("diff", save_net("other.onnx", change), "--build", "net_a2")


def test_without_its_weights_a_folder_runs_only_if_they_can_be_packed_again(monkeypatch):
    af.compile("net.onnx").save("new")
    Path("new/weights.bin").unlink()
    cli("diff", "net.onnx", "--build", "new")
    refuse(monkeypatch)
    assert "restore that file" in refused("diff", "net.onnx", "--build", "new")


def test_a_kernel_that_is_tiled_otherwise_keeps_its_reference(monkeypatch):
    af.compile("chain.py", fuse=False).save("new")
    retile(monkeypatch)
    assert verdict("chain.py", "--build", "new")["notes"] == []
    edit("new/kernels/k1_add.cpp", " Add(", " Sub(")
    assert "kernel k1_add (add) departs" in verdict("chain.py", "--build", "new", status=1)["message"]


def test_equal_names_lend_no_reference():
    """The two models have kernels of the same names over the same tensors, and the same outputs."""
    text = "import ascforge as af\ndef f(x: af.Tensor([64], af.DT_FP32)):\n    return x * {} * {}\n"
    Path("one.py").write_text(text.format(2.0, 4.0))
    Path("other.py").write_text(text.format(4.0, 2.0))
    af.compile("one.py", fuse=False).save("new")
    (note,) = verdict("other.py", "--build", "new")["notes"]
    assert "no reference for 2 of" in note


def test_the_budgets_are_the_folders_own(monkeypatch):
    refuse(monkeypatch)
    total = sum(k["estimated_us"] for k in json.loads(Path("net_a2/manifest.json").read_text())["kernels"])
    cli("diff", "net.onnx", "--build", "net_a2", "--max-kernels", 3, "--max-us", total + 0.01)
    cli("diff", "net.onnx", "--build", "net_a2", "--max-us", total - 0.01, status=1)


def test_equal_launches_share_a_source_and_keep_their_own_names():
    program = af.compile("chain.py", fuse=False)
    program.save("new")
    launches = json.loads(Path("new/manifest.json").read_text())["kernels"]
    assert [Path(k["source"]).stem for k in launches] == ["k0_softmax", "k1_add"] * 4
    assert len({k["name"] for k in launches}) == 8
    assert len([*Path("new/kernels").iterdir()]) == len([*Path("new/launch").iterdir()]) == 2
    assert [k.source for k in program.kernels] == [Path("new", k["source"]).read_text() for k in launches]
    assert "8 launches of 2 kernels" in cli("compile", "chain.py", "--no-fuse", "-o", "new").stdout
    assert "as k3_add, k5_add, k7_add" in program.kernels[1].source
    assert verdict("chain.py", "--build", "new")["notes"] == []


def test_a_fault_in_a_shared_source_is_blamed_on_the_launch_that_shows_it():
    lines = [
        "import ascforge as af",
        "def f(x: af.Tensor([64], af.DT_FP32)):",
        "    y = af.relu(af.abs(x) * 2)",
    ]
    Path("two.py").write_text("\n".join([*lines, "    return af.relu(af.sin(y * 9))"]))
    af.compile("two.py", fuse=False).save("new")
    edit("new/kernels/k2_relu.cpp", "0.0f", "-1.0f")
    message = verdict("two.py", "--build", "new", status=1)["message"]
    assert all(word in message for word in ("kernel k5_relu", "two.py:4", "kernels/k2_relu.cpp:"))
