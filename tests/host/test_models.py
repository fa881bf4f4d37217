"""Emitted source, built and run: stored cases, pretrained networks and random products."""

import shutil
import subprocess
from pathlib import Path

import pytest
from cli_tools import cli
from host_tools import TARGETS, needs_compiler
from product_cases import CASES

from ascforge.compiler.pipeline import compile_graph
from ascforge.driver.backends import launch_all
from ascforge.driver.compile import compile
from ascforge.ir.target import find_target
from ascforge.runtime.diff.check import diff
from ascforge.runtime.host.build import INCLUDE

pytestmark = needs_compiler

DATA = Path(__file__).parent.parent / "data"
GRAPHS = sorted((DATA / "graphs").glob("*.onnx"))
STORED = sorted(path.parent for path in (DATA / "cases").glob("*/model.onnx"))


def alternating(paths):
    return [pytest.param(path, TARGETS[at % 2], id=path.stem) for at, path in enumerate(paths)]


def assert_passes(*arguments):
    result = cli("diff", *arguments, "--backend", "host")
    assert "on host" in result.output


@pytest.mark.parametrize(("folder", "target"), alternating(STORED))
def test_a_stored_case(folder, target):
    assert_passes(folder, "--target", target)


@pytest.mark.parametrize(("graph", "target"), alternating(GRAPHS))
def test_a_graph(graph, target):
    assert_passes(graph, "--target", target, "--dim", "N=1")


@pytest.mark.parametrize(
    ("name", "shape", "target"), [("pnet", "input_1=1x37x45x3", "a2"), ("rnet", "input_2=2x24x24x3", "950pr")]
)
def test_mtcnn(shared, name, shape, target):
    """Kernel by kernel. tests/networks holds the outputs of all three on the host, for both architectures."""
    assert_passes(shared / f"models/mtcnn_{name}.onnx", "--target", target, "--shape", shape)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("case", CASES)
def test_a_random_product(case, seed):
    graph, inputs = case(seed)
    program = compile_graph(graph, find_target(TARGETS[seed // 2])).program
    assert diff(program, launch_all(program, inputs, "host"), inputs).failure is None


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize(("target", "arch"), [("a2", 2201), ("950pr", 3510)])
def test_kernels_compile_without_a_warning(target, arch, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    programs = [compile(graph, target, dims={"N": 1}) for graph in GRAPHS[:3]]
    programs += [compile(DATA / f"cases/{name}/model.onnx", target) for name in ("int_div_and_mod_signs",)]
    programs += [compile(DATA / "cases/fusion_conv_prelu_maxpool_batch/model.onnx", target, amp="bf16")]
    sources = [kernel.source.replace('extern "C" ', "") for program in programs for kernel in program.kernels]
    unit = "".join(f"namespace file{at} {{\n{source}}}\n" for at, source in enumerate(sources))
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-D__NPU_ARCH__={arch}"]
    command = [compiler, *flags, f"-I{INCLUDE}", "-include", "kernel_operator.h", "-xc++", "-"]
    done = subprocess.run(command, input=unit, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
