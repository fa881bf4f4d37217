"""Python model files: the PyPTO examples, and files as people save them."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ascforge as af
from ascforge import AscforgeError
from ascforge.compiler.frontend.tracer import open_python
from ascforge.driver.load import load_model
from ascforge.driver.options import Options

EXAMPLES = Path(__file__).parents[2] / "examples" / "pypto"


def prelu(x, w):
    return np.where(x >= 0, x, x * w)


@pytest.mark.parametrize("rows", [1, 32, 1009])
def test_the_sample_is_one_kernel(rows):
    rng = np.random.default_rng(0)
    x, slope = rng.standard_normal((rows, 256), np.float32), rng.standard_normal(256, np.float32)
    program = af.compile(EXAMPLES / "act_residual.py", shapes={"x": (rows, 256)})
    assert len(program.kernels) == 1
    np.testing.assert_array_equal(program.run({"x": x, "slope": slope})["y"], prelu(x, slope) + x)


def test_the_source_does_not_grow_with_the_trips():
    programs = (af.compile(EXAMPLES / "act_residual.py", shapes={"x": (n, 256)}) for n in (10_009, 1_000_009))
    short, long = (len(program.kernels[0].source.splitlines()) for program in programs)
    assert long <= short + 2


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def rms_norm(x, residual, gamma):
    return (x + residual) / np.sqrt(np.square(x + residual).mean(-1, keepdims=True) + 1e-6) * gamma


PROGRAMS = {
    "softmax": (softmax, [(10, 3, 50)], [(10, 3, 50)]),
    "rms_norm": (rms_norm, [(37, 512), (37, 512), (512,)], [(37, 512)] * 2),
    "swiglu": (lambda x: x[:, :512] / (1 + np.exp(-x[:, :512])) * x[:, 512:], [(70, 1024)], [(70, 512)]),
    "matmul_bias_prelu": (
        lambda x, w, b, s: prelu(x @ w.T + b, s),
        [(150, 96), (128, 96), (128,), (128,)],
        [(150, 128)],
    ),
}


@pytest.mark.parametrize(
    ("dtype", "error"), [(np.float32, 2**-17), (np.float16, 2**-10), (ml_dtypes.bfloat16, 2**-7)]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_example(name, dtype, error):
    reference, input_shapes, output_shapes = PROGRAMS[name]
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype(dtype) for shape in input_shapes]
    outputs = [np.zeros(shape, dtype) for shape in output_shapes]
    with open_python(EXAMPLES / f"{name}.py") as kernel:
        kernel(*inputs, *outputs)
    wanted = reference(*(x.astype(np.float64) for x in inputs))
    np.testing.assert_allclose(
        outputs[0].astype(np.float64), wanted, rtol=error, atol=1e-6 * abs(wanted).max()
    )
    assert not any("unrolled" in note for note in kernel.notes)


MODEL = """\
from __future__ import annotations
from dataclasses import dataclass
import pypto
from pypto.frontend import jit
from helpers import FACTOR

@dataclass
class Config:
    größe: int = 4

@jit
def inner(x):
    return x * FACTOR

@jit
def outer(x: pypto.Tensor([pypto.frontend.dynamic("N"), Config().größe], pypto.DT_FP32)):
    return inner(x)

if __name__ == "__main__":
    raise SystemExit("not when it is compiled")
"""


def test_a_bom_crlf_and_siblings_work_and_leave_nothing_behind(tmp_path):
    path_before = list(sys.path)
    for factor in (2, 3):
        folder = tmp_path / f"modèle {factor}"
        folder.mkdir()
        (folder / "helpers.py").write_text(f"FACTOR = {factor}")
        (folder / "net.py").write_text(MODEL, encoding="utf-8-sig", newline="\r\n")
        program = af.compile(folder / "net.py", dims={"N": 1})
        assert program.run({"x": np.ones((1, 4), np.float32)})["output"].tolist() == [[factor] * 4]
        assert sorted(file.name for file in folder.iterdir()) == ["helpers.py", "net.py"]
    assert not {"pypto", "helpers"} & sys.modules.keys()
    assert sys.path == path_before


def test_an_exception_shows_the_users_own_frames(tmp_path):
    (tmp_path / "layers.py").write_text("def scale(x):\n    return x * (1 / 0)\n")
    (tmp_path / "net.py").write_text(
        "import pypto, layers\n@pypto.jit\ndef net(x):\n    return layers.scale(x)\n"
    )
    with pytest.raises(AscforgeError) as caught:
        af.compile(tmp_path / "net.py", shapes={"x": (2,)})
    assert str(caught.value).splitlines() == [
        "layers.py:2: ZeroDivisionError: division by zero",
        "  net.py:4, in net: return layers.scale(x)",
        "  layers.py:2, in scale: return x * (1 / 0)",
    ]


TWO = """import pypto
@pypto.jit
def a(x: pypto.Tensor([pypto.DYN, 3])): return -x
@pypto.jit
def b(x): return x
"""


@pytest.mark.parametrize(
    ("source", "function", "options", "message"),
    [
        ("def f(:\n", None, {}, "net.py:1: this is not valid Python"),
        ("\0", None, {}, "this is not valid Python"),
        ("", None, {}, "it defines no function"),
        ("import sys\nsys.exit(0)", None, {}, "net.py:2: the file exits while it is loaded"),
        ("import missing_package", None, {}, "net.py:1: ModuleNotFoundError"),
        ("import pypto\npypto.init.xavier('flat')", None, {}, "net.py:2: 'flat' is unknown"),
        ("import pypto\npypto.distributed.shmem_put()", None, {}, "net.py:2: distributed is not supported"),
        (TWO, None, {}, "it defines a, b; choose one, as in net.py:a"),
        (TWO, "c", {}, "there is no function 'c'; use one of a, b"),
        (TWO, "a", {}, r"net.py:2: a: 'x' is \[DYNAMIC,3\].* --shape x=8x3"),
        (TWO, "a", {"shapes": {"z": (1, 3)}}, "there is no tensor 'z'; use one of x"),
        (TWO, "a", {"shapes": {"x": (1, 4)}}, r"declared as \[DYNAMIC,3\] but is given f32\[1,4\]"),
        (TWO, "a", {"dims": {"N": 1}}, "there is no named axis 'N'"),
    ],
)
def test_refusals(tmp_path, source, function, options, message):
    (tmp_path / "net.py").write_text(source)
    with pytest.raises(AscforgeError, match=message):
        af.compile(f"{tmp_path / 'net.py'}:{function or ''}", **options)


@pytest.mark.parametrize(
    ("first_line", "rebinds"), [("import pypto", True), ("import ascforge as pypto", False)]
)
@pytest.mark.parametrize("step", ["h += b", "h = increased(h, b)"])
def test_augmented_assignment_follows_the_files_import(tmp_path, first_line, rebinds, step):
    (tmp_path / "helpers.py").write_text("def increased(h, b):\n    h += b\n    return h\n")
    (tmp_path / "residual.py").write_text(f"""{first_line}
from helpers import increased

T = pypto.Tensor([4, 8], pypto.DT_FP32)

@pypto.frontend.jit
def residual(x: T, b: T, y: T):
    skip = h = x
    {step}
    y[:] = h * 2.0 + skip
""")
    x = np.ones((4, 8), np.float32)
    outputs = af.compile(tmp_path / "residual.py").run({"x": x, "b": x * 10}, "reference")
    assert {name: y.max() for name, y in outputs.items()} == ({"y": 23} if rebinds else {"x": 11, "y": 33})


def test_the_second_opinion_has_the_files_imports(tmp_path, capsys):
    (tmp_path / "rows.py").write_text("""
def rows(x, y):
    import pypto
    print("traced")
    for i in pypto.loop(4):
        y[i] = x[i] * 2
""")
    opinion = load_model(tmp_path / "rows.py", Options.parse({"x": (4, 8)})).second_opinion
    assert (opinion.run({"x": np.ones((4, 8), np.float32)})["y"] == 2).all()
    assert not capsys.readouterr().out
