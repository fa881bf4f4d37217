"""Weights stay in their files, are stored once, and all convert by one rule."""

import json
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from cli_tools import cli, contents, refused
from onnx_tools import parse

import ascforge as af
from ascforge.ir.constants import DataFile

RNG = np.random.default_rng(0)
WIDTH = 1024
X = RNG.standard_normal((4, WIDTH), np.float32)
WEIGHTS = {name: RNG.standard_normal((WIDTH, WIDTH), np.float32) / 32 for name in ("u", "v")}
Y = np.maximum(X @ WEIGHTS["u"].T, 0) @ WEIGHTS["v"].T * 0.5


def with_weights(model, weights):
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def two_layers(weights=WEIGHTS):
    body = "h = Gemm<transB = 1>(x, u) r = Relu(h) g = Gemm<transB = 1>(r, v) y = Mul(g, half)"
    return with_weights(parse(f"m (float[4,{WIDTH}] x) => (y) <float half = {{0.5}}> {{ {body} }}"), weights)


def two_layers_in_python(x: af.Tensor([4, WIDTH], af.DT_FP32)):
    u, v = (af.param(name, [WIDTH, WIDTH]) for name in "uv")
    return af.matmul(af.relu(af.matmul(x, u, b_trans=True)), v, b_trans=True) * 0.5


@pytest.fixture
def external():
    onnx.save(two_layers(), "m.onnx", save_as_external_data=True, location="m.data")
    return Path("m.onnx")


@pytest.fixture
def reads(monkeypatch):
    """The length of each read from a file of weights."""
    lengths, mapped = [], DataFile.mapped
    monkeypatch.setattr(DataFile, "mapped", lambda file, at, n: lengths.append(n) or mapped(file, at, n))
    return lengths


def test_inspect_reads_no_weight(external, reads):
    safetensors.numpy.save_file({k: x.astype(np.float16) for k, x in WEIGHTS.items()}, "w.safetensors")
    cli("inspect", external, "--html", "report.html")
    cli("inspect", external, "--json", "--weights", "w.safetensors")
    assert reads == []
    cli("compile", external, "-o", "build")
    assert set(reads) == {WEIGHTS["u"].nbytes}


def test_weights_on_disk_give_the_build_that_weights_in_the_model_do(external):
    cli("compile", external, "-o", "from_disk")
    onnx.save(two_layers(), external)
    cli("compile", external, "-o", "from_memory")
    assert contents(Path("from_disk")) == contents(Path("from_memory"))


@pytest.mark.parametrize("python", [False, True])
def test_a_program_does_not_hold_the_weights_of_a_safetensors_file(python):
    safetensors.numpy.save_file(WEIGHTS, "w.safetensors")
    model = two_layers_in_python if python else two_layers({k: 0 * x for k, x in WEIGHTS.items()})
    program = af.compile(model, weights="w.safetensors")
    Path("w.safetensors").unlink()
    tracemalloc.start()
    (y,) = program.run({"x": X}).values()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    np.testing.assert_allclose(y, Y, atol=1e-4)
    assert held < WEIGHTS["u"].nbytes


def test_weights_that_change_under_a_program_are_refused(external):
    program = af.compile(external)
    Path("m.data").write_bytes(b"shorter")
    with pytest.raises(af.AscforgeError, match=r"m\.data: this file has changed"):
        program.save("build")
    assert not Path("build").exists()


def test_a_cut_off_safetensors_file(external):
    Path("w.safetensors").write_bytes(safetensors.numpy.save(WEIGHTS)[:-1])
    assert "lacks the data of 'v'" in refused("inspect", external, "--weights", "w.safetensors")


@pytest.mark.parametrize(("words", "rows"), [(512, 8), (501, 8), (512, 1)])
def test_an_embedding_that_is_also_the_output_projection_is_stored_once(words, rows):
    table = RNG.standard_normal((words, 64), np.float32)
    body = "h = Gather(table, ids) r = Relu(h) t = Transpose(table) y = MatMul(r, t)"
    program = af.compile(
        with_weights(parse(f"m (int32[1,{rows}] ids) => (y) {{ {body} }}"), {"table": table})
    )
    ids = np.int32([[-1, 0, 5, words - 1, -words, 7, 8, 9][:rows]])
    np.testing.assert_allclose(program.run({"ids": ids})["y"], np.maximum(table[ids], 0) @ table.T, atol=1e-4)
    program.save("build")
    assert Path("build/weights.bin").stat().st_size == 512 * 64 * 4


@pytest.mark.parametrize("second", ["MatMul(r, w)", "Gemm<transB = 1>(r, w)"])
def test_a_weight_of_two_layers_is_stored_once(second):
    w, x = RNG.standard_normal((64, 64), np.float32), RNG.standard_normal((8, 64), np.float32)
    model = parse(f"m (float[8,64] x) => (y) {{ h = MatMul(x, w) r = Relu(h) y = {second} }}")
    program = af.compile(with_weights(model, {"w": w}))
    wanted = np.maximum(x @ w, 0) @ (w.T if "Gemm" in second else w)
    np.testing.assert_allclose(program.run({"x": x})["y"], wanted, atol=1e-3)
    program.save("build")
    assert json.loads(Path("build/manifest.json").read_text())["weight_bytes"] == w.nbytes


BF16_BITS = np.array([1.5, 2], ml_dtypes.bfloat16).view(np.uint16)


@pytest.mark.parametrize(
    ("name", "dtype", "given"),
    [
        ("float16", af.DT_FP16, np.float32([1e5, 1])),
        ("bfloat16", af.DT_BF16, BF16_BITS),
        ("float", af.DT_FP32, np.int64([2**24 + 1, 1])),
    ],
)
def test_every_way_in_refuses_the_same_values(name, dtype, given):
    def scaled(x: af.Tensor([2], dtype)):
        return x * af.param("w", [2], dtype=dtype)

    ones = np.ones(2, dtype.numpy)
    stored = with_weights(parse(f"m ({name}[2] x) => (y) {{ y = Mul(x, w) }}"), {"w": ones})
    fed = parse(f"m ({name}[2] x, {name}[2] w) => (y) {{ y = Mul(x, w) }}")
    for attempt in (
        lambda: af.compile(stored, weights={"w": given}),
        lambda: af.compile(fed, weights={"w": given}),
        lambda: af.compile(fed).run({"x": ones, "w": given}),
        lambda: af.compile(scaled, weights={"w": given}),
        lambda: af.jit(scaled, weights={"w": given})(ones),
    ):
        with pytest.raises(af.AscforgeError, match=r"'w' must be .* would not survive"):
            attempt()


def test_a_weight_on_disk_is_checked_when_it_is_read():
    weight = np.ones((WIDTH, WIDTH), np.float32)
    weight[-1, -1] = 1e5
    safetensors.numpy.save_file({"w": weight}, "w.safetensors")
    onnx.save(
        parse(f"m (float16[4,{WIDTH}] x, float16[{WIDTH},{WIDTH}] w) => (y) {{ y = MatMul(x, w) }}"), "m.onnx"
    )
    assert "100000.0 would not survive" in refused(
        "compile", "m.onnx", "--weights", "w.safetensors", "-o", "build"
    )
    assert not Path("build").exists()


@pytest.mark.parametrize(
    "text",
    [
        "(float16[16,128,56,56] x, float16[128,1,31,31] w) => (y) "
        "{ y = Conv<group=128, pads=[15,15,15,15]>(x, w) }",
        "(float16[32,512,40,40] x) => (y) { y = MaxPool<kernel_shape=[13,13], pads=[6,6,6,6]>(x) }",
        "(float[8192,1,128] a, float[8192,128] b) => (y) <int64[1] k = {2}> "
        "{ d = Sub(a, b) y = ReduceL1(d, k) }",
    ],
)
@pytest.mark.usefixtures("short_search")
def test_values_that_are_never_stored_may_pass_the_limit_on_elements(text):
    assert sum(kernel.footprint_bytes for kernel in af.compile(parse(f"m {text}")).kernels) < 2**30


def test_a_stored_value_may_not():
    with pytest.raises(
        af.AscforgeError, match=r"Add: .* f32\[131072,65536\], over the limit of 4,294,967,296"
    ):
        af.compile(parse("m (float[131072,1] a, float[65536] b) => (y) { y = Add(a, b) }"))


@pytest.mark.parametrize(
    ("suffix", "encoding"), [(".onnxtxt", "utf-8"), (".json", "utf-8-sig"), (".TEXTPROTO", "utf-16")]
)
def test_text_forms_of_onnx(suffix, encoding):
    path = Path(f"m{suffix.lower()}")
    onnx.save(parse("m (float[2] x) => (float[2] y) <float[2] w = {3, 4}> { y = Add(x, w) }"), path)
    text, path = path.read_text(), path.rename(f"m{suffix}")
    path.write_text(text, encoding, newline="\r\n")
    assert af.compile(path).run({"x": np.float32([1, 1])})["y"].tolist() == [4, 5]
    cli("diff", path)
    path.write_text(text[: len(text) // 2])
    assert "not an ONNX model in" in refused("inspect", path)
