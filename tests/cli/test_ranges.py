"""One build for a range of sizes, as users meet it: from Python, from the commands and from its folder."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli_tools import cli, cli_json, refused
from host_tools import needs_compiler

import ascforge as af

HEAD = '<ir_version: 10, opset_import: ["" : 18]>'
RANGE = ("--dim", "N=1..600")
RNG = np.random.default_rng(0)


def parse(text):
    return onnx.parser.parse_model(HEAD + text)


def draw(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.fixture
def model(workdir):
    text = "m (float[N, 40] x, float[N, 40] r) => (float[N, 40] y) { s = Add(x, r) y = Tanh(s) }"
    onnx.save(parse(text), "m.onnx")
    return "m.onnx"


def test_a_program_takes_its_sizes_from_the_inputs_and_refuses_others(model):
    program = af.compile(model, dims={"N": (2, 600)})
    for n in (2, 37, 600):
        x, r = draw(n, 40), draw(n, 40)
        np.testing.assert_allclose(program.run({"x": x, "r": r})["y"], np.tanh(x + r), atol=1e-6)
    assert "int64_t dim_N" in program.kernels[0].source
    for x, r, message in (
        ((601, 40), (601, 40), r"'x' has the shape \[601,40\], which makes N 601, outside its range 2..600"),
        ((1, 40), (1, 40), r"compile for N=1..600"),
        ((3, 40), (4, 40), r"'r' has the shape \[4,40\] but the model's is f32\[N,40\], and 'x' makes N 3"),
        ((3, 41), (3, 40), r"'x' has the shape \[3,41\]"),
        ((40,), (3, 40), r"'x' has the shape \[40\]"),
    ):
        with pytest.raises(af.AscforgeError, match=message):
            program.run({"x": draw(*x), "r": draw(*r)})


def test_diff_tries_both_ends_and_a_prime_unless_it_has_inputs(model):
    cases = [result["case"] for result in cli_json("diff", model, *RANGE)["results"]]
    assert {case.rpartition("N=")[2] for case in cases} >= {"1", "599", "600"}
    np.savez("in.npz", x=draw(17, 40), r=draw(17, 40))
    (result,) = cli_json("diff", model, "--shape", "x=1..600x40", "--inputs", "in.npz")["results"]
    assert result["case"] == "in.npz, N=17"
    assert "N 17, outside its range 1..16" in refused("diff", model, "--dim", "N=1..16", "--inputs", "in.npz")


def test_a_case_of_diff_is_repeated_at_its_size_alone(model):
    results = cli_json("diff", model, "--dim", "N=1..8")["results"]
    assert len(results) > 1
    assert cli_json(*results[-1]["repeat"].split()[1:])["results"] == results[-1:]
    assert "outside its range 1..8" in refused("diff", model, "--dim", "N=1..8", "--at", "N=9")
    assert "drop one" in refused("diff", model, "--inputs", "in.npz", "--at", "N=2")
    assert "one model" in refused("diff", model, "block.onnx", "--at", "N=2")


def test_inspect_shows_one_size(model):
    small, large = (cli_json("inspect", model, *RANGE, *at) for at in (("--at", "N=17"), ()))
    assert [x["inputs"][0]["shape"] for x in (small, large)] == [[17, 40], [600, 40]]
    assert small["moved_bytes"] == 3 * 17 * 40 * 4
    assert "N = 1..600, shown at 17" in cli("inspect", model, *RANGE, "--at", "N=17").stdout
    assert "outside its range" in refused("inspect", model, *RANGE, "--at", "N=0")
    assert "names no run-time size; use N" in refused("inspect", model, *RANGE, "--at", "M=1")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (("--dim", "N=9..2"), "write 2..9"),
        (("--dim", "N=1.."), "give both of its ends"),
        (("--dim", "N=1..2..3"), "is not a range"),
        (("--shape", "x=1..ax40"), "is not a shape"),
    ],
)
def test_bad_ranges(model, option, message):
    assert message in refused("inspect", model, *option)


@needs_compiler
def test_a_folder_runs_at_every_size_from_its_manifest(model):
    cli("compile", model, *RANGE, "-o", "build")
    manifest = json.loads(Path("build/manifest.json").read_text())
    assert (manifest["inputs"][0]["shape"], manifest["sizes"][0]["high"]) == ([600, 40], 600)
    results = cli_json("diff", model, "--build", "build")["results"]
    assert len(results) >= 3 and not any(result["notes"] for result in results)
    x, r = draw(23, 40), draw(23, 40)
    np.savez("in.npz", x=x, r=r)
    cli("run", model, "--build", "build", "--inputs", "in.npz", "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], np.tanh(x + r), atol=1e-6)
    assert "not compiled for N=1..9" in refused("diff", model, "--build", "build", "--dim", "N=1..9")
    for option in ("--dim=N=900", "--shape=x=900x40"):
        assert "compiled for a range" in refused("diff", model, "--build", "build", option)
    manifest["variants"][0]["kernels"][0]["cores_formula"] = "exit(1)"
    Path("build/manifest.json").write_text(json.dumps(manifest))
    assert "not a formula" in refused("diff", model, "--build", "build")


def test_a_cache_grows_by_concat_until_its_range_ends():
    text = """m (float[S, 8] x, float[P, 8] past) => (float[T, 8] present, float[1, 8] total) {
        present = Concat<axis = 0>(past, x)
        axes = Constant<value_ints = [0]>()
        total = ReduceSum(present, axes)
    }"""
    program = af.compile(parse(text), dims={"S": (1, 4), "P": (0, 6)}, state={"present": "past"})
    x = draw(8, 8)
    for start, end in ((0, 4), (4, 5), (5, 7)):
        outputs = program.run({"x": x[start:end]})
        np.testing.assert_array_equal(outputs["present"], x[:end])
        np.testing.assert_allclose(outputs["total"][0], x[:end].sum(0), atol=1e-5)
    with pytest.raises(af.AscforgeError, match=r"P 7, outside its range 0\.\.6.*left 'past'; reset\(\)"):
        program.run({"x": x[7:]})
    with pytest.raises(af.AscforgeError, match=r"S 8, outside its range 1\.\.4; [^;]*$"):
        program.run({"x": x})


def test_an_op_whose_result_may_be_empty_by_two_sizes_is_named():
    text = """m (float[N] x, float[M] skipped) => (float[K] rest) {
        start = Shape(skipped)
        end = Shape(x)
        rest = Slice(x, start, end)
    }"""
    with pytest.raises(af.AscforgeError, match=r"node 'rest'.*--dim M=6 --dim N=5"):
        af.compile(parse(text), dims={"N": (1, 5), "M": (1, 6)})
