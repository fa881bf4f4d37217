"""Files as people have them: damaged, incomplete, or with their weights elsewhere."""

import random

import numpy as np
import onnx
import pytest
from onnx_tools import parse, run_imported

from ascforge.compiler.frontend.onnx import declared_inputs, import_onnx
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph_verify import verify_graph

WEIGHTS = np.array([3, 4], np.float32)
INVALID = {
    "slope_does_not_broadcast": ["'activation'", "[3]", "[1,3,4,5]", "[3,1,1]"],
    "graph_has_cycle": ["cycle", "'merge'", "'activation'"],
    "unknown_operator": ["'WarpedRelu'", "'com.example'", "'custom'"],
    "external_data_missing": ["'slope'", "'not_shipped.bin'", "beside the model"],
    "truncated_file": ["not a complete ONNX model", "cut-off"],
    "git_lfs_pointer": ["Git LFS pointer", "git lfs pull"],
}


@pytest.mark.parametrize("name", INVALID)
def test_invalid_models(data, name):
    with pytest.raises(AscforgeError) as refusal:
        import_onnx(data / "invalid" / f"{name}.onnx")
    assert [part for part in [f"{name}.onnx", *INVALID[name]] if part not in str(refusal.value)] == []


def test_a_missing_or_empty_file(tmp_path):
    with pytest.raises(AscforgeError, match="cannot read the model"):
        import_onnx(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").touch()
    with pytest.raises(AscforgeError, match="not a complete ONNX model"):
        import_onnx(tmp_path / "m.onnx")


def save_with_external_data(path, dims=(2,), **entries):
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    tensor = model.graph.initializer.add(name="w", dims=dims, data_type=1, data_location=1)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def weights_of(path):
    return run_imported(path, {"x": np.zeros(2, np.float32)})[0].tolist()


def test_spaces_accents_and_capitals_in_paths(tmp_path):
    path = save_with_external_data(tmp_path / "mes modèles" / "é 1.ONNX", location="./é data", offset=4)
    (path.parent / "é data").write_bytes(b"skip" + WEIGHTS.tobytes())
    assert weights_of(path) == [3, 4]


def test_a_download_cache_may_link_both_files_into_its_store(tmp_path):
    stored = save_with_external_data(tmp_path / "blobs" / "1f", location="w.bin")
    WEIGHTS.tofile(tmp_path / "blobs" / "2e")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "m.onnx").symlink_to(stored)
    (tmp_path / "snapshot" / "w.bin").symlink_to("../blobs/2e")
    assert weights_of(tmp_path / "snapshot" / "m.onnx") == [3, 4]


@pytest.mark.parametrize("location", ["../other.bin", "sub/../../other.bin", "{}/other.bin", "link.bin"])
def test_external_data_stays_in_the_folder(tmp_path, location):
    WEIGHTS.tofile(tmp_path / "other.bin")
    path = save_with_external_data(tmp_path / "model" / "m.onnx", location=location.format(tmp_path))
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(AscforgeError, match="outside the model's folder"):
        import_onnx(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"offset": 4, "length": 8}, "bytes 4 to 12, but that file has 8"),
        ({"offset": 4}, "holds another amount of data"),
        ({"offset": "four"}, "cannot be read"),
        ({"dims": (10**6, 10**6)}, "over the limit"),
    ],
)
def test_external_data_that_does_not_fit(tmp_path, entries, message):
    WEIGHTS.tofile(tmp_path / "w.bin")
    with pytest.raises(AscforgeError, match=message):
        import_onnx(save_with_external_data(tmp_path / "m.onnx", location="w.bin", **entries))


def test_a_model_in_memory_has_no_folder(tmp_path):
    path = save_with_external_data(tmp_path / "m.onnx", location="w.bin")
    with pytest.raises(AscforgeError, match="pass the model's path"):
        import_onnx(onnx.load(path, load_external_data=False))


def test_damaged_files_give_a_graph_or_a_refusal(data, tmp_path):
    originals = [path.read_bytes() for path in sorted(data.glob("cases/*/model.onnx"))]
    originals = [content for content in originals if len(content) < 2000]
    rng, path, imported = random.Random(0), tmp_path / "m.onnx", 0
    for _ in range(1500):
        content = bytearray(rng.choice(originals))
        for _ in range(rng.randint(1, 2)):
            content[rng.randrange(len(content))] = rng.choice([0, 1, 2, 7, 127, 255, rng.randrange(256)])
        path.write_bytes(content)
        try:
            inputs = declared_inputs(path).items()
            shapes = {name: tuple(n if isinstance(n, int) else 2 for n in axes) for name, (_, axes) in inputs}
            verify_graph(import_onnx(path, shapes=shapes))
            imported += 1
        except AscforgeError as error:
            assert error.where == "m.onnx" or error.where.startswith("m.onnx: ")
    assert 100 < imported < 1400
