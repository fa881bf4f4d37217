"""The cube's HF32 mode: what it rounds, what it gains, and what `diff` allows for it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from cli_tools import cli
from graph_tools import graph_of
from host_tools import needs_compiler

from ascforge.compiler.pipeline import compile_graph
from ascforge.ir.isa.cube import round_to_hf32
from ascforge.ir.target import find_target
from ascforge.ir.timing import time_program
from ascforge.runtime.diff.check import diff
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.sim import run_sim

MODEL = """
import ascforge as af

@af.jit
def dense(x: af.Tensor([40, 24], af.DT_FP32), w: af.Tensor([24, 32], af.DT_FP32)):
    return x @ w
"""


def product(target, hf32, **inputs):
    graph = graph_of(lambda a, b: a.op("matmul", b), **inputs)
    return compile_graph(graph, replace(find_target(target), hf32=hf32)).program


def factors(m, k, n):
    generator = np.random.default_rng(0)
    return {
        name: generator.standard_normal(shape, np.float32) for name, shape in (("a", (m, k)), ("b", (k, n)))
    }


def test_ten_bits_round_as_f16_does_within_its_range():
    values = np.append(np.arange(2**10, 2**14, dtype=np.float32) / -8, np.float32([np.inf, np.nan, 0]))
    np.testing.assert_array_equal(round_to_hf32(values, 10), values.astype(np.float16).astype(np.float32))


@pytest.mark.parametrize(("target", "kept"), [("a2", 2**-11), ("950pr", 2**-10)])
def test_each_chip_keeps_its_own_bits(target, kept):
    inputs = {"a": np.full((16, 16), 1 + 1.25 * kept, np.float32), "b": np.eye(16, dtype=np.float32)}
    program = product(target, True, **inputs)
    (result,) = collect_outputs(program, run_sim(program, inputs)).values()
    assert (result == 1 + kept).all()


@pytest.mark.parametrize("target", ["a2", "950pr"])
def test_diff_allows_the_rounding_only_when_it_was_asked_for(target):
    inputs = factors(64, 48, 64)
    program = product(target, True, **inputs)
    assert diff(program, run_sim(program, inputs), inputs).passed
    unasked = replace(program, target=find_target(target))
    assert diff(unasked, run_sim(unasked, inputs), inputs).failure.check == "kernel"


def test_diff_does_not_allow_a_coarser_rounding():
    inputs = factors(64, 16, 16) | {"b": np.eye(16, dtype=np.float32)}
    program = product("950pr", True, **inputs)
    finer = replace(program, target=replace(find_target("a2"), hf32=True))
    assert diff(finer, run_sim(program, inputs), inputs).failure.check == "kernel"


def test_a_large_product_is_several_times_faster_on_950():
    inputs = {name: np.broadcast_to(np.float32(0), (1024, 1024)) for name in "ab"}
    plain, fast = (
        sum(x.estimated_us for x in time_program(product("950pr", hf32, **inputs))) for hf32 in (False, True)
    )
    assert fast < plain / 3


@needs_compiler
def test_a_build_folder_remembers_the_option(tmp_path):
    (tmp_path / "dense.py").write_text(MODEL)
    model, folder = tmp_path / "dense.py", tmp_path / "build"
    cli("compile", model, "--hf32", "-o", folder)
    assert json.loads((folder / "manifest.json").read_text())["options"]["hf32"] is True
    cli("diff", model, "--build", folder, "--input-set", "normal")
    cli("diff", model, "--build", folder, "--rtol", "1e-5", "--atol", "1e-5", status=1)
