"""Ordinary files and spellings work, and wrong ones get the right names and shapes."""

import shutil
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from cli_tools import SLOPE, block, cli, cli_json, refused, sample, save_block, save_model
from onnx.helper import make_node

from ascforge.runtime.array_files import read_arrays, write_arrays

X = sample()


def run(*words, model="block.onnx"):
    result = cli("run", model, *words, "-o", "out.npz")
    return read_arrays(Path("out.npz")).named, result.stderr


def folder_of(name, write):
    Path("data").mkdir()
    write(Path("data") / name)
    return "data"


def saved(name, write):
    with open(name, "wb") as file:
        write(file)
    return name


FILES = {
    "npz": lambda: "in.npz",
    "compressed": lambda: saved("c.npz", lambda f: np.savez_compressed(f, x=X)),
    "positional": lambda: saved("p.npz", lambda f: np.savez(f, X)),
    "with outputs": lambda: saved("o.npz", lambda f: np.savez(f, y=X, x=X)),
    "npy": lambda: saved("frame 1.NPY", lambda f: np.save(f, X)),
    "misnamed": lambda: saved("in.bin", lambda f: np.savez(f, x=X)),
    "fortran": lambda: saved("f.npy", lambda f: np.save(f, np.asfortranarray(X))),
    "big-endian": lambda: saved("b.npy", lambda f: np.save(f, X.astype(">f4"))),
    "safetensors": lambda: saved("s.safetensors", lambda f: f.write(safetensors.numpy.save({"x": X}))),
    "pb folder": lambda: folder_of(
        "input_0.pb", lambda p: onnx.save_tensor(onnx.numpy_helper.from_array(X), p)
    ),
    "numbered npy folder": lambda: folder_of("input_0.npy", lambda p: np.save(p, X)),
    "named npy folder": lambda: folder_of("x.npy", lambda p: np.save(p, X)),
}


@pytest.mark.parametrize("kind", FILES)
def test_each_kind_of_file_gives_the_same_result(kind):
    outputs, notes = run("--inputs", FILES[kind]())
    np.testing.assert_array_equal(outputs["y"], block(X), strict=True)
    assert notes == ""


def test_float64_is_converted_with_a_note():
    np.savez("wide.npz", x=X.astype(np.float64))
    outputs, notes = run("--inputs", "wide.npz", "--backend", "reference")
    np.testing.assert_array_equal(outputs["y"], block(X), strict=True)
    assert "'x' was converted from float64 to float32" in notes


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"image": X}, "no value for 'x', and the model has no input 'image'; its inputs are 'x' f32[N,3,8]"),
        ({"x": X, "slop": SLOPE}, "no input 'slop'"),
        ({"x": X[:, :2]}, "[N,3,8] but was given [2,2,8]"),
        ({"x": np.full(X.shape, 1e300)}, "1e+300 would not survive"),
        ({"x": X.astype(object)}, "pickled objects"),
        ({"x": X.astype(str)}, "plain array of numbers"),
    ],
)
def test_wrong_data_is_refused(arrays, words):
    np.savez("wrong.npz", **arrays)
    assert words in refused("run", "block.onnx", "--inputs", "wrong.npz", "-o", "out.npz")
    assert not Path("out.npz").exists()


@pytest.mark.parametrize("name", ["in.npz", "block.onnx"])
def test_an_output_does_not_replace_what_was_read(name):
    before = Path(name).read_bytes()
    assert "write to another" in refused("run", "block.onnx", "--inputs", "in.npz", "-o", f"./{name}")
    assert "write to another" in refused("diff", "block.onnx", "--inputs", "in.npz", "--junit", name)
    assert Path(name).read_bytes() == before


def test_a_header_cannot_claim_memory():
    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**32,)}
        )
    assert "0 of its 17,179,869,184 bytes" in refused(
        "run", "block.onnx", "--inputs", "huge.npz", "-o", "o.npz"
    )


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_awkward_names_and_types_round_trip(suffix):
    values = [X.astype(ml_dtypes.bfloat16), X.T, np.array(3), np.zeros((0, 2), np.float16), X > 0, X[0]]
    arrays = dict(zip(["file", "allow_pickle", "../a/b:0", "名 é", "a.npy", "/"], values, strict=True))
    write_arrays(Path(f"out{suffix}"), arrays)
    read = read_arrays(Path(f"out{suffix}")).named
    assert read.keys() == arrays.keys()
    for name, array in arrays.items():
        assert (read[name].dtype, read[name].shape) == (array.dtype, array.shape)
        assert read[name].tobytes() == array.tobytes()


@pytest.mark.parametrize("shape", ["2x3x8", "2X3X8", "2,3,8", "[2, 3, 8]", "(2,3,8,)", " 2 x 3 x 8", "2 3 8"])
def test_shapes_as_people_type_them(shape):
    assert cli_json("inspect", "block.onnx", "--shape", f"x={shape}")["inputs"][0]["shape"] == [2, 3, 8]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--shape", "x=2xx8"], "'2xx8' is not a shape"),
        (["--shape", "x=-1x3x8"], "not a shape"),
        (["--shape", "x="], "not a shape"),
        (["--shape", "2x3x8"], "has no name in front"),
        (["--dim", "N", "--dim", "8"], "--dim N has no = in it"),
        (["--dim", "N=1,H=2"], "give --dim again before H=2"),
        (["--shape", "x=2,3,8 y=4"], "give --shape again before y=4"),
        (["--shape", "X=2x3x8"], "use 'x'"),
        (["--dim", "N=two"], "not the length of an axis"),
        (["--dim", "N=1", "--dim", "N=2"], "both 1 and 2"),
        ([], "--dim N=1"),
        (["--dim", f"N={10**12}"], "over the limit"),
        (["--target", "a4"], "a2, a3, 950pr"),
        (["--amp", "f8"], "f16 or bf16"),
        (["--cores", "0"], "at least 1"),
    ],
)
def test_wrong_options_are_refused(words, message):
    assert message in refused("inspect", "block.onnx", *words)


def test_a_run_too_large_for_memory_is_refused_before_it_starts():
    assert "GiB" in refused("diff", "block.onnx", "--dim", f"N={10**8}")


def test_paths_and_targets_as_people_write_them():
    Path("mes modèles").mkdir()
    model = shutil.copy("block.onnx", "mes modèles/Bloc: 1.ONNX")
    assert cli_json("inspect", model, "--dim", "N=1", "--target", "950PR")["target"] == "950pr"


def test_weights_replace_initializers_for_every_witness():
    np.savez("weights.npz", slope=SLOPE * 3)
    outputs, _ = run("--inputs", "in.npz", "--weights", "weights.npz")
    np.testing.assert_array_equal(outputs["y"], block(X, SLOPE * 3))
    cli("diff", "block.onnx", "--dim", "N=2", "--weights", "weights.npz", "--against", "onnxruntime")


def test_an_input_that_decides_a_shape_is_compiled_in():
    inputs = {"x": [2, 3, 8], "to": (onnx.TensorProto.INT64, [2])}
    save_model("reshape.onnx", [make_node("Reshape", ["x", "to"], ["y"])], inputs, ["y"])
    np.savez("both.npz", x=X, to=[6, 8])
    outputs, notes = run("--inputs", "both.npz", model="reshape.onnx")
    np.testing.assert_array_equal(outputs["y"], X.reshape(6, 8))
    assert "a shape depends on 'to'" in notes
    cli("diff", "reshape.onnx", "--inputs", "both.npz", "--against", "onnxruntime")
    assert "--weights" in refused("inspect", "reshape.onnx")


def test_grad_gives_inputs_and_initializers_their_gradients():
    np.savez("seeded.npz", x=X, grad_y=np.ones_like(X))
    outputs, _ = run("--inputs", "seeded.npz", "--grad")
    assert list(outputs) == ["y", "grad_x", "grad_slope"]
    np.testing.assert_allclose(outputs["grad_x"], np.where(X > 0, 1, SLOPE) + 1)
    np.testing.assert_allclose(outputs["grad_slope"], np.minimum(X, 0).sum((0, 2))[:, None], rtol=1e-5)


def test_a_name_may_hold_an_equals_sign():
    save_block("odd.onnx", x="a=b")
    assert cli_json("inspect", "odd.onnx", "--shape", "a=b=1x3x8")["inputs"][0]["name"] == "a=b"
