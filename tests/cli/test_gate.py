"""`diff` and `assert_matches` as a CI gate."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import numpy as np
import pytest
from cli_tools import block, cli, cli_json, refused, sample, save_block, save_model
from onnx import helper

import ascforge as af
from ascforge.codegen.outcome import Status
from ascforge.driver import run as runner
from ascforge.driver.diff.job import DiffJob
from ascforge.driver.diff.many import run_jobs
from ascforge.driver.options import Options
from ascforge.ir.isa.vector import Elementwise
from ascforge.ir.kernel import If, Loop
from ascforge.runtime.diff.random_inputs import KINDS
from ascforge.testing import assert_matches

X = sample()
BLOCK = ("block.onnx", "--dim", "N=2")


@pytest.fixture
def miscompiled(monkeypatch):
    """Makes the compiler turn every Add into a Sub."""

    def spoil(statement):
        if isinstance(statement, Loop | If):
            return replace(statement, body=tuple(map(spoil, statement.body)))
        adds = isinstance(statement, Elementwise) and statement.name == "Add"
        return replace(statement, name="Sub") if adds else statement

    def lower(graph, options, state, honest=runner.lower):
        compilation = honest(graph, options)
        kernels = tuple(
            replace(
                kernel, sections=tuple(replace(s, body=tuple(map(spoil, s.body))) for s in kernel.sections)
            )
            for kernel in compilation.program.kernels
        )
        return replace(compilation, program=replace(compilation.program, kernels=kernels))

    monkeypatch.setattr(runner, "lower", lower)


def test_a_failure_names_the_kernel_and_a_command_that_repeats_it(miscompiled):
    model = shutil.copy("block.onnx", "my block.onnx")
    options = ("--shape", "x=[2, 3, 8]", "--seed", 5, "--cores", 2, "--no-fuse", "--target", "a3")
    zeros, nan = cli_json("diff", model, *options, "--input-set", "zeros", "--input-set", "nan", status=1)[
        "results"
    ]
    assert zeros["status"] == "passed" and "add" in nan["failure"]["kernel"]
    assert cli_json(*shlex.split(nan["repeat"])[1:], status=1)["results"] == [nan]
    assert "repeat: ascforge diff 'my block.onnx'" in cli("diff", model, *options, status=1).stdout


def test_every_input_set_is_run():
    results = cli_json("diff", *BLOCK, "--input-set", "all")["results"]
    assert [result["case"] for result in results] == [f"{kind} inputs, seed 0" for kind in KINDS]


@pytest.mark.parametrize("backend", ["sim", "reference"])
def test_expected_outputs(backend):
    wanted = block(X)
    np.savez("right.npz", y=wanted)
    cli("diff", "block.onnx", "--inputs", "in.npz", "--expected", "right.npz", "--backend", backend)
    wanted[1, 2, 3] += 0.01
    np.save("wrong.npy", wanted)
    failed = cli(
        "diff", "block.onnx", "--inputs", "in.npz", "--expected", "wrong.npy", "--backend", backend, status=1
    )
    assert "y[1,2,3]" in failed.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--expected", "in.npz"], "--inputs"),
        (["--inputs", "in.npz", "--expected", "in.npz"], "no value for 'y'"),
        (["--expected", "in.npz", "--against", "onnxruntime"], "drop one"),
        (["--inputs", "in.npz", "--input-set", "nan"], "drop one"),
        (["--grad", "--against", "onnxruntime"], "forward pass"),
        (["--build", ".", "--backend", "sim"], "drop --backend sim"),
        (["--backend", "reference"], "cannot fail"),
        (["--backend", "reference", "--against", "reference"], "cannot fail"),
        (["--max-us", "nan"], "not a budget"),
        (["--max-us", "inf"], "not a budget"),
    ],
)
def test_options_that_contradict_each_other(words, message):
    assert message in refused("diff", *BLOCK, *words)


def test_the_kernel_budget_counts_launches():
    nodes = [helper.make_node("Exp", [a], [b]) for a, b in ("xh", "hy")]
    save_model("twice.onnx", nodes, {"x": [8]}, ["y"])
    result = cli("diff", "twice.onnx", "--no-fuse", "--max-kernels", 1, status=1)
    assert "2 launches of 1 kernel, over the budget of 1" in result.stdout
    assert "2 launches of 1 kernel for a2" in result.stdout


def test_each_verdict_is_given_before_the_next_case_runs(monkeypatch):
    outcomes = run_jobs([DiffJob("block.onnx", Options(dims={"N": 2}), input_sets=("normal", "zeros"))])
    assert next(outcomes).status is Status.PASSED
    monkeypatch.setattr(runner, "launch_all", Mock(side_effect=MemoryError))
    assert next(outcomes).status is Status.REFUSED


def test_one_job_out_of_memory_is_not_told_to_lower_its_jobs(monkeypatch):
    monkeypatch.setattr(runner, "lower", Mock(side_effect=MemoryError))
    assert "out of memory; free some" in refused("diff", *BLOCK)


def test_the_kernel_budget_catches_a_lost_fusion():
    cli("diff", *BLOCK, "--max-kernels", 1)
    assert (
        "2 kernels, over the budget of 1"
        in cli("diff", *BLOCK, "--max-kernels", 1, "--no-fuse", status=1).stdout
    )


def test_the_time_budget_catches_a_lost_fusion():
    fused = cli_json("inspect", *BLOCK)["estimated_us"]
    cli("diff", *BLOCK, "--max-us", fused)
    assert "us modelled, over" in cli("diff", *BLOCK, "--max-us", fused, "--no-fuse", status=1).stdout


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_folder_is_checked_to_its_end(data, jobs):
    Path("models/sub").mkdir(parents=True)
    Path("models/a broken.onnx").write_bytes(b"\xff" * 40)
    Path("models/helper.py").write_text("raise SystemExit\n")
    save_block("models/sub/fine.ONNX")
    shutil.copytree(data / "cases" / "prelu_common_slope_shapes", "models/case")
    hostile = "</script><b>\x01]]>"
    save_block("models/odd.onnx", y=hostile)
    report = cli_json("diff", "models", "--dim", "N=2", "--jobs", jobs, "--junit", "out/junit.xml", status=2)
    assert [(Path(result["model"]).name, result["status"]) for result in report["results"]] == [
        ("a broken.onnx", "refused"),
        ("model.onnx", "passed"),
        ("odd.onnx", "passed"),
        ("fine.ONNX", "passed"),
    ]
    assert "--expected" in report["results"][1]["repeat"] and "--dim" not in report["results"][1]["repeat"]
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("4", "0", "1")


def test_a_name_stays_text_in_junit(miscompiled):
    save_block("odd.onnx", y="</script><b>\x01]]>")
    cli("diff", "odd.onnx", "--dim", "N=2", "--junit", "junit.xml", status=1)
    (failure,) = ElementTree.parse("junit.xml").iter("failure")
    assert "</script><b>\\x01]]>" in failure.text and "repeat: ascforge diff" in failure.text


def jit_function(name, body="x + 1", decorator="@af.jit"):
    return f"{decorator}\ndef {name}(x: af.Tensor([4, 8], af.DT_FP32)):\n    return {body}\n"


def test_a_folder_passes_over_no_model():
    Path("models").mkdir()
    Path("elsewhere").mkdir()
    save_block("elsewhere/linked.onnx")
    Path("models/link").symlink_to("../elsewhere")
    Path("models/loop").symlink_to(".")
    Path("models/lost.onnx").symlink_to("gone.onnx")
    header = "import ascforge as af\n"
    functions = jit_function("inner") + jit_function("one", "inner(x)") + jit_function("two")
    Path("models/pair.py").write_text(header + functions, "utf-8-sig", newline="\r\n")
    Path("models/wrapped.py").write_text(header + jit_function("f", decorator="") + "f = af.jit(f)\n")
    Path("models/theirs.py").write_text("import numba\n@numba.jit\ndef f(x): ...\n")
    results = cli_json("diff", "models", "--dim", "N=2", status=2)["results"]
    assert {Path(result["model"]).name: result["status"] for result in results} == {
        "linked.onnx": "passed",
        "lost.onnx": "refused",
        "pair.py:one": "passed",
        "pair.py:two": "passed",
        "wrapped.py": "passed",
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--dim", "Nn=8"], "--dim 'Nn': no model has an axis of that name; the names are 'N'"),
        (
            ["--shape", "X=2x3x8"],
            "--shape 'X': no model has an input of that name; the names are 'image', 'x'",
        ),
    ],
)
def test_a_name_that_no_model_has_is_refused(words, message):
    Path("models").mkdir()
    Path("models/f.py").write_text("import ascforge as af\n" + jit_function("f"))
    save_block("models/g.onnx", x="image")
    cli("diff", "models", "--shape", "image=2x3x8", "--shape", "x=4x8")
    *models, last = cli_json("diff", "models", "--dim", "N=2", *words, status=2)["results"]
    assert [result["status"] for result in models] == ["passed", "passed"]
    assert (last["case"], last["status"], last["message"]) == ("options", "refused", message)


def test_a_model_that_the_slip_stopped_still_gives_its_names():
    Path("broken.onnx").write_bytes(b"\xff" * 40)
    unbound, _, last = cli_json("diff", "block.onnx", "broken.onnx", "--dim", "n=2", status=2)["results"]
    assert unbound["repeat"] == "ascforge diff block.onnx"
    assert "no model that could be read" in last["message"] and "the names are 'N'" in last["message"]


def test_a_folder_of_one_model_refuses_a_name_as_a_folder_of_many_does():
    Path("models").mkdir()
    Path("models/only.py").write_text("import ascforge as af\n" + jit_function("f"))
    assert "drop the option" in cli("diff", "models", "--dim", "N=1", status=2).stderr


def test_an_empty_folder_is_not_a_pass():
    Path("empty").mkdir()
    assert "holds no" in refused("diff", "empty")


def test_assert_matches():
    program = af.compile("block.onnx", dims={"N": 2})
    assert_matches(program, {"x": X}, {"y": block(X)}, max_kernels=1)
    assert_matches("block.onnx", dims={"N": 3}, input_sets="all", against="onnxruntime")
    with pytest.raises(AssertionError, match="departs from the expected values"):
        assert_matches(program, {"x": X}, {"y": -X})
    with pytest.raises(af.AscforgeError, match="compiled already"):
        assert_matches(program, target="a3")


def test_assert_matches_catches_a_wrong_kernel(miscompiled):
    with pytest.raises(AssertionError, match=r"(?s)departs from its reference.*repeat: ascforge diff"):
        assert_matches("block.onnx", dims={"N": 2})
