"""The forms that PyPTO's own programs take, from files that say `import pypto`."""

import textwrap
from pathlib import Path

import numpy as np
import pytest
from cli_tools import cli, refused, save_model
from host_tools import needs_compiler
from onnx import helper

import ascforge as af
from ascforge import AscforgeError
from ascforge.compiler.frontend.tracer import open_python
from ascforge.testing import assert_matches

X = np.random.default_rng(0).standard_normal((8, 32), np.float32)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(source):
    Path("kernel.py").write_text("import pypto\n" + textwrap.dedent(source))
    return Path("kernel.py")


def called(source, *arguments):
    """The result and the notes."""
    with open_python(saved(source)) as function:
        jitted = af.jit(function._function)
        return jitted(*arguments), jitted.notes


def test_an_annotation_without_a_dtype_takes_the_arguments():
    def double(x: af.Tensor([af.DYNAMIC, af.STATIC])):
        return x + x

    assert af.jit(double)(X.astype(np.float16)).dtype == np.float16


def test_move_takes_on_the_dtype():
    def positive(x):
        tile = af.view(x, [8, 32], [0, 0])
        tile.move(af.gt(tile, 0.0))
        return tile

    np.testing.assert_array_equal(af.jit(positive)(X), X > 0)


def test_the_int8_idiom():
    def narrow(x):
        whole = af.cast(x * 99, af.DT_INT32, af.CastMode.CAST_RINT)
        return af.cast(af.cast(whole, af.DT_FP16, af.CastMode.CAST_ROUND), af.DT_INT8)

    np.testing.assert_array_equal(af.jit(narrow)(X), np.rint(X * 99).clip(-128, 127))


def test_a_bias_belongs_to_the_product_and_weights_may_be_nz():
    @af.jit
    def layer(x, w: af.Tensor([2, 4, 32], af.DT_FP32, format=af.TileOpFormat.TILEOP_NZ)):
        af.set_vec_tile_shapes(8, 8)
        bias = {"bias_tensor": x[:1, :4]}
        return af.matmul(x.reshape([2, 4, 32]), w, af.DT_FP32, b_trans=True, extend_params=bias)

    a = X.reshape(2, 4, 32)
    np.testing.assert_allclose(layer(X, a), a @ a.swapaxes(1, 2) + X[0, :4], atol=1e-5)
    assert layer.notes == [
        "the kernels take 'w' row-major, as it is given; for NZ memory, give it as [2,4,1,16,8]"
    ]


def test_an_open_slice_only_says_where_a_block_starts():
    def corner(x):
        y = af.zeros(8, 32)
        y[0:, :] = x[:, :8]
        return y

    np.testing.assert_array_equal(af.jit(corner)(X), np.pad(X[:, :8], [(0, 0), (0, 24)]))


def test_an_op_of_lower_rank_takes_the_last_entries_of_the_tile():
    @af.jit
    def kernel(x):
        af.set_vec_tile_shapes(2, 16)
        return af.exp(x)

    traced = kernel.trace_example([X[0]])
    assert traced.graph.outputs["output"].origin.tile == (16,) and "so [16] is used" in traced.notes[0]


def test_half_sums_and_products_are_rounded_once():
    x = X.astype(np.float16)
    result, _ = called("def f(x): return (x * (x + x * x) - x) * x", x)
    wide = x.astype(np.float32)
    np.testing.assert_array_equal(result, ((wide * (wide + wide * wide) - wide) * wide).astype(np.float16))


def test_padding_counts_as_zero_with_a_note():
    source = """
        def f(x):
            buffer = pypto.tensor([8, 32], pypto.DT_FP32)
            buffer[:4, :] = x[:4]
            return buffer + 1.0, pypto.reshape(pypto.view(x, [8, 32], valid_shape=[2, 30]), [256])
    """
    (filled, flat), notes = called(source, X)
    np.testing.assert_array_equal(filled, np.pad(X[:4], [(0, 4), (0, 0)]) + 1)
    np.testing.assert_array_equal(flat, np.pad(X[:2, :30], [(0, 0), (0, 2)]).ravel())
    assert len(notes) == 2
    with pytest.raises(AscforgeError, match="nothing was written"):
        called("def f(x): return x + pypto.tensor([8, 32], pypto.DT_FP32)", X)


def test_the_older_style_runs_through_the_runtime():
    x, y = af.tensor([8, 32], af.DT_FP32, "x"), af.tensor([8, 32], af.DT_FP32, "y")
    af.runtime._device_init()
    with af.function("main", x, y) as body:
        for _ in body:
            for i in af.loop(2, name="rows", unroll_level=2):
                y[4 * i :] = x[4 * i : 4 * i + 4] * 2
    flat = np.zeros(256, np.float32)
    af.runtime._device_run_once_data_from_host(af.from_torch(X), af.from_torch(flat))
    np.testing.assert_array_equal(flat, X.ravel() * 2)
    with pytest.raises(AscforgeError, match="no function of 1 tensors to run; pass x, y"):
        af.runtime._device_run_once_data_from_host(af.from_torch(X))


PAGED = """
    @pypto.jit
    def paged(x: pypto.Tensor([8, 32]), table: pypto.Tensor([2, 2], pypto.DT_INT32),
              lengths: pypto.Tensor([2], pypto.DT_INT32), y: pypto.Tensor([2, 32])):
        for b in pypto.loop(2):
            total = pypto.zeros(1, 32)
            for page in pypto.loop((lengths[b] + 1) // 2):
                rows = (lengths[b] - 2 * page).min(2)
                total += pypto.view(x, [2, 32], [table[b, page] * 2, 0], valid_shape=[rows, 32]).sum(0, True)
            y[b : b + 1] = total
"""
TABLE = np.int32([[3, 1], [0, -1]])


def test_a_call_compiles_for_the_lengths_that_it_is_given():
    y = np.zeros((2, 32), np.float32)
    with open_python(saved(PAGED)) as paged:
        for lengths, rows in [([3, 1], ([6, 7, 2], [0])), ([2, 2], ([6, 7], [0, 1]))]:
            paged(X, TABLE, np.int32(lengths), y)
            np.testing.assert_allclose(y, [X[own].sum(0) for own in rows], atol=1e-6)
    assert any("'lengths', so its given value is compiled in" in note for note in paged.notes)


def test_the_command_line_says_where_lengths_can_come_from():
    assert "give 'lengths' with --inputs or --weights" in refused("compile", saved(PAGED), "-o", "out")
    known = {"table": TABLE, "lengths": np.int32([1, 2])}
    assert_matches("kernel.py", {"x": X, **known}, {"y": np.stack([X[6], X[0] + X[1]])})
    assert af.compile("kernel.py", weights=known).run({"x": X})["y"][0, 0] == X[6, 0]


def test_a_parameter_that_is_read_and_written_is_state():
    program = af.compile(saved("def f(x: pypto.Tensor([8, 32]), y: pypto.Tensor([8, 32])): y[:] = y + x"))
    program.run({"x": X})
    np.testing.assert_array_equal(program.run({"x": X})["y"], X * 2)


WATCHED = """
    @pypto.jit
    def watched(x: pypto.Tensor([8, 32]), y: pypto.Tensor([8, 32])):
        doubled = x * 2.0
        for i in pypto.loop(4):
            part = pypto.relu(doubled[2 * i : 2 * i + 2])
            pypto.pass_verify_print("rows of ", i, ": ", part[:, :1] > 0, cond=i == 3)
            pypto.pass_verify_save(part, "part_$trip", i < 2, trip=i)
            y[2 * i :] = part
"""


def test_probes_show_what_the_kernels_computed(capsys):
    called(WATCHED, X, X.copy())
    assert capsys.readouterr().out == f"rows of 3: bool[2,1]\n{X[6:, :1] > 0}\n"
    files = {path.name: path for path in Path("output").glob("output_*/tensor/*")}
    assert sorted(files) == ["part_0.csv", "part_0.data", "part_1.csv", "part_1.data"]
    np.testing.assert_array_equal(np.fromfile(files["part_1.data"], "f4"), (X[2:4] * 2).clip(0).ravel())
    assert list(af.compile("kernel.py").run({"x": X})) == ["y"]


def test_run_dumps_the_variables_of_a_function():
    np.savez("in.npz", x=X)
    run = ("run", saved(WATCHED), "--inputs", "in.npz", "-o", "out.npz", "--dump")
    assert "rows of 3" in cli(*run, "doubled", "--dump", "part").stderr
    with np.load("out.npz") as out:
        assert out.files == ["y", "doubled", "part"]
        assert (out["doubled"] == X * 2).all() and (out["part"] == out["y"][6:]).all()
    assert "dump one of x, y, doubled, part" in refused(*run, "twice")


def test_run_dumps_the_values_of_an_onnx_model():
    nodes = [helper.make_node("Neg", ["x"], ["negated"]), helper.make_node("Relu", ["negated"], ["y"])]
    save_model("model.onnx", nodes, {"x": [8, 32]}, ["y"])
    np.savez("in.npz", x=X)
    run = ("run", "model.onnx", "--inputs", "in.npz", "-o", "out.npz", "--dump")
    cli(*run, "negated")
    with np.load("out.npz") as out:
        assert out.files == ["y", "negated"] and (out["negated"] == -X).all()
    assert "the nearest are 'negated'" in refused(*run, "negate")
    product = helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)
    save_model("model.onnx", [product], {"x": [8, 32]}, ["y"], {"w": X})
    assert "'w' is a constant" in refused(*run, "w")


def in_fractals(matrix):
    width = 32 // matrix.itemsize
    padded = np.pad(matrix, [(0, -matrix.shape[0] % 16), (0, -matrix.shape[1] % width)])
    return padded.reshape(-1, 16, padded.shape[1] // width, width).transpose(2, 0, 1, 3).copy()


@pytest.mark.parametrize(
    ("dtype", "shape", "b_trans", "kernels"),
    [
        ("f2", (64, 48), False, 1),
        ("f2", (48, 64), True, 1),
        ("i1", (64, 96), False, 1),
        ("f2", (40, 20), False, 2),
        ("i1", (48, 64), False, 2),
    ],
)
def test_an_nz_matrix_may_be_given_as_it_lies_in_memory(dtype, shape, b_trans, kernels):
    @af.jit
    def layer(x, w: af.Tensor(shape, dtype=np.dtype(dtype), format=af.TileOpFormat.TILEOP_NZ)):
        return af.matmul(x, w, b_trans=b_trans)

    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, each).astype(dtype) for each in [(5, shape[b_trans]), shape])
    np.testing.assert_array_equal(
        layer(x, in_fractals(w)), x.astype(int) @ (w.T if b_trans else w).astype(int)
    )
    assert len(layer.compile(x, in_fractals(w)).kernels) <= kernels and not layer.notes


def test_probes_in_a_loop_that_carries_a_value(capsys):
    source = """
        @pypto.jit(verify_options={"enable_pass_verify": True})
        def total(x: pypto.Tensor([-1, 32]), n):
            kept = pypto.zeros(1, 32)
            for i in pypto.loop(n[0]):
                kept = kept + x[i : i + 1]
                pypto.pass_verify_print(i, " of ", x.shape[0], " ", kept[0, :1])
            pypto.pass_verify_save(kept, n[0])
            return kept
    """
    result, notes = called(source, np.ones((8, 32), np.float32), np.int32([2]))
    assert capsys.readouterr().out == "0 of 8 f32[1]\n[1.]\n1 of 8 f32[1]\n[2.]\n"
    assert next(Path("output").glob("*/tensor/2.data")).read_bytes() == result.tobytes()
    assert not any("ignored" in note for note in notes)


def test_names_from_the_examples_of_its_manual():
    source = """
        @pypto.jit
        def padded(x: pypto.Tensor([8, 32]), y):
            pypto.set_pass_default_config(pypto.PassConfigKey.KEY_DUMP_GRAPH, True)
            block = pypto.view(x, [8, 32], [0, 0], valid_shape=[8, 30])
            y.move(other=pypto.fillpad(block, "constant", "-inf"))
            y.assemble(input=x[:, :1], offsets=[0, 31])
    """
    called(source, X, y := X.copy())
    np.testing.assert_array_equal(y, np.c_[X[:, :30], np.full(8, -np.inf), X[:, 0]])
    with pytest.raises(af.error.FeError, match="declared as"):
        called(source, X[:2], y)
    assert af.ConvReLuType.RELU is af.ReLuType.RELU


@needs_compiler
def test_a_build_for_a_range_runs_without_a_sample_of_its_output():
    source = "def f(x: pypto.Tensor([-1, 32]), y: pypto.Tensor([-1, 32])): y[:] = x * 2"
    np.savez("in.npz", x=X)
    cli("compile", saved(source), "--shape", "x=1..20x32", "-o", "build")
    cli("run", "kernel.py", "--build", "build", "--inputs", "in.npz", "-o", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["y"], X * 2)
