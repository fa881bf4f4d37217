"""Generated projects in an application, built by CMake for this CPU with all warnings and both sanitizers."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli_tools import cli
from host_tools import CMAKE_OPTIONS, needs_compiler
from onnx import TensorProto, helper, numpy_helper

import ascforge as af

pytestmark = [needs_compiler, pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")]

FLAGS = "-Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
IMAGE, COUNTS = 'x "quoted" */ \\\n#error ??/', "../${HOME};\u65e5\u672c1"
OUTPUTS = ("class", "a.b", "a/b", "%s%n \U0001f600")
RNG = np.random.default_rng(0)
INPUTS = (RNG.standard_normal((1, 3, 9, 11), np.float32), np.int64([7, -8, 9]))
LAYERS = {
    "encoder": (0.5, RNG.standard_normal((32, 32), np.float32)),
    "text_decoder": (-0.25, RNG.standard_normal((32, 32), np.float32)),
}


def layer(scale):
    def function(x: af.Tensor([4, 32], af.DT_FP32), w: af.Tensor([32, 32], af.DT_FP32)):
        return af.sin((x * scale) @ w * scale)

    return function


def decoder(scale, weight):
    """A layer for 3 to 8 rows, which sums its results in state."""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 18]>
        decoder (float[N, 32] x, float[N, 32] sum) => (float[N, 32] output, float[N, 32] new_sum) {{
            scale = Constant<value_float = {scale}>()
            a = Mul(x, scale)  b = MatMul(a, w)  c = Mul(b, scale)  output = Sin(c)
            new_sum = Add(sum, output)
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return af.compile(model, dims={"N": (3, 8)}, state={"new_sum": "sum"}, fuse=False)


def hostile_model():
    """A convolution, vector work, scalar work and an empty output, all under awkward names."""
    weights = {
        "int": RNG.standard_normal((5, 3, 3, 3), np.float32),
        "/*": RNG.standard_normal((5, 1, 1), np.float32),
        "\\": np.int64([2]),
        "zero": np.int64([0]),
    }
    nodes = [
        helper.make_node("Conv", [IMAGE, "int"], ["main"], name="*/ exit(1); /*", pads=[1] * 4),
        helper.make_node("PRelu", ["main", "/*"], [OUTPUTS[0]], name="line\nbreak\\"),
        helper.make_node("Softmax", [OUTPUTS[0]], [OUTPUTS[1]]),
        helper.make_node("Div", [COUNTS, "\\"], [OUTPUTS[2]]),
        helper.make_node("Slice", [COUNTS, "zero", "zero"], [OUTPUTS[3]]),
    ]
    image, count = (TensorProto.FLOAT, (1, 5, 9, 11)), TensorProto.INT64
    describe = helper.make_tensor_value_info
    inputs = [describe(IMAGE, TensorProto.FLOAT, INPUTS[0].shape), describe(COUNTS, count, (3,))]
    types = (image, image, (count, (3,)), (count, (0,)))
    outputs = [describe(name, *type) for name, type in zip(OUTPUTS, types, strict=True)]
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, ')\nmessage(FATAL_ERROR "', inputs, outputs, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def call(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project") / "with space"
    shutil.copytree(Path(__file__).parent / "embedding", folder)
    scale, weight = LAYERS["encoder"]
    af.compile(layer(scale), weights={"w": weight}, fuse=False).save(folder / "encoder", name="encoder")
    decoder(*LAYERS["text_decoder"]).save(folder / "text_decoder", name="text_decoder")
    onnx.save(hostile_model(), folder / "model.onnx")
    cli("compile", folder / "model.onnx", "-o", folder / "build")
    for command in (
        (
            "cmake",
            "-S",
            folder,
            "-B",
            folder / "out",
            *CMAKE_OPTIONS,
            f"-DCMAKE_C_FLAGS={FLAGS}",
            f"-DCMAKE_CXX_FLAGS={FLAGS}",
        ),
        ("cmake", "--build", folder / "out", "--parallel", 2, "--target", "run_model", "serve", "released"),
    ):
        done = call(*command)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder


def run_model(folder, scratch, inputs=INPUTS, weights="build/weights.bin"):
    for at, array in enumerate(inputs):
        np.save(scratch / f"input_{at}.npy", array)
    return call(folder / "out/build/run_model", folder / weights, scratch, scratch / "outputs")


def diff_expected(folder, scratch, status=0):
    cli("diff", folder / "model.onnx", "--inputs", scratch, "--expected", scratch / "outputs", status=status)


def test_its_outputs_pass_diff(folder, tmp_path):
    done = run_model(folder, tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    diff_expected(folder, tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "outputs/output_2.npy"), [3, -4, 4])
    np.save(tmp_path / "outputs/output_2.npy", np.int64([3, -4, 5]))
    diff_expected(folder, tmp_path, status=1)


def test_it_reads_any_order_of_axes_and_bytes(folder, tmp_path):
    assert (
        run_model(folder, tmp_path, (np.asfortranarray(INPUTS[0]), INPUTS[1].astype(">i8"))).returncode == 0
    )
    diff_expected(folder, tmp_path)


@pytest.mark.parametrize(
    ("inputs", "weights", "words"),
    [
        (INPUTS[:1], "build/weights.bin", "input_1.npy: No such file"),
        ((INPUTS[0].astype(np.float64), INPUTS[1]), "build/weights.bin", "holds <f8 (1,3,9,11)"),
        ((INPUTS[0], INPUTS[1][:2]), "build/weights.bin", f"the input is '{COUNTS}', <i8 (3,)"),
        (INPUTS, "model.onnx", "the weights have"),
    ],
)
def test_it_refuses_bad_files(folder, tmp_path, inputs, weights, words):
    done = run_model(folder, tmp_path, inputs, weights)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "outputs").exists()


def test_it_refuses_weights_of_the_right_size_in_another_order(folder, tmp_path):
    (tmp_path / "other.bin").write_bytes(
        np.roll(np.fromfile(folder / "build/weights.bin", "u4"), 1).tobytes()
    )
    done = run_model(folder, tmp_path, weights=tmp_path / "other.bin")
    assert (done.returncode, "another build's" in done.stderr) == (2, True), done.stderr


def test_a_program_written_against_the_release_runs_unchanged(folder, tmp_path):
    given = b"".join(array.tobytes() for array in INPUTS)
    command = [folder / "out/released", folder / "build/weights.bin"]
    done = subprocess.run(command, input=given, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"120 <f4 4 1\n46 <i8 1 3\n")
    assert run_model(folder, tmp_path).returncode == 0
    assert done.stdout == b"".join(np.load(path).tobytes() for path in sorted(tmp_path.glob("outputs/*")))


def test_two_builds_in_one_library_decode_from_a_second_thread(folder):
    def apply(name, x):
        scale, weight = LAYERS[name]
        return np.sin((x * scale) @ weight * scale)

    x = np.random.default_rng(1).standard_normal((4, 32), np.float32)
    command = [folder / "out/serve", *(folder / name / "weights.bin" for name in LAYERS)]
    done = subprocess.run(command, input=x.tobytes(), capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
    decoded, encoded, total, kept = np.frombuffer(done.stdout, np.float32).reshape(4, 4, 32)
    np.testing.assert_allclose(encoded, apply("encoder", x), atol=1e-5)
    np.testing.assert_allclose(kept, 2 * apply("text_decoder", x), atol=1e-5)
    steps = [x := apply("text_decoder", apply("encoder", x)) for _ in range(3)]
    np.testing.assert_allclose(decoded, x, atol=1e-5)
    np.testing.assert_allclose(total, sum(steps), atol=1e-5)
    weights, no_device, other_device, no_output, *others = done.stderr.decode().splitlines()
    assert [message.partition(";")[0] for message in others] == [
        "N is 9, outside its range 3..8",
        "'sum' is <f4 [5,32], but the model takes <f4 [4,32] where N is 4",
        "'sum' is <f2 [4,32], but the model takes <f4 [8,32] at most",
        "the state 'sum' is <f4 [3,32], but these sizes make it <f4 [4,32]",
    ]
    assert "another build's" in weights and no_output == "the pointer for 'output' is NULL"
    assert no_device.startswith("launching k0_mul failed with ACL error 107002; make the stream's device")
    assert "107003" in other_device


def test_its_header_is_c(folder):
    done = call(
        "cc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", "-xc", folder / "build/include/model.h"
    )
    assert done.returncode == 0, done.stderr


def test_the_host_backend_takes_the_same_folder(folder):
    cli("diff", folder / "model.onnx", "--build", folder / "build")
