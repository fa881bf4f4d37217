"""A pass means right, and right kernels pass."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from cli_tools import cli, cli_json, refused

import ascforge as af
from ascforge.compiler import pipeline
from ascforge.ir.builder import rewrite
from ascforge.ir.ops.schema import REGISTRY
from ascforge.testing import assert_matches

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="the host backend needs a C++ compiler")


def model(text, **weights):
    """A weight is an array, or the shape of a random one."""
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> m {text}')
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        array = rng.standard_normal(value, "f4") / 4 if isinstance(value, tuple) else value
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return parsed


def saved(text, **weights):
    onnx.save(model(text, **weights), "m.onnx")
    return "m.onnx"


def edit_build(old, new):
    (source,) = (path for path in Path("build/kernels").iterdir() if old in path.read_text())
    source.write_text(source.read_text().replace(old, new))


def test_a_mask_constant_excuses_no_other_element():
    text = "(float[8,32] x, bool[50] keep) => (y) { l = MatMul(x, w)  y = Where(keep, l, low) }"
    masked = model(text, w=(32, 50), low=np.float32(-1e9))
    inputs = {"x": np.random.default_rng(1).standard_normal((8, 32), "f4"), "keep": np.arange(50) > 0}
    (y,) = onnxruntime.InferenceSession(masked.SerializeToString()).run(None, inputs)
    assert_matches(masked, inputs, {"y": y})
    y[3, 7] += 0.01
    with pytest.raises(AssertionError, match=r"y\[3,7\]"):
        assert_matches(masked, inputs, {"y": y})
    assert_matches(masked, inputs, {"y": y}, atol=0.02)


def test_tolerances_on_the_command_line():
    path = saved("(float[4,40] x) => (y) { y = MatMul(x, w) }", w=(40, 16))
    words = ("diff", path, "--amp", "bf16")
    cli(*words, "--rtol", 0.1, "--atol", 0.1)
    assert f"{path} --amp bf16 --rtol 1e-06" in cli(*words, "--rtol", 1e-6, status=1).stdout
    assert "not a tolerance" in refused(*words, "--atol", "nan")


@pytest.mark.parametrize(
    "body",
    [
        "p = Log(a)  u = Sub(one, a)  q = Log(u)  t = Mul(p, q)",
        "p = Acos(a)  q = Atanh(b)  t = Add(p, q)",
        "d = Sub(a, b)  t = Log(d)",
        "p = Acosh(a)  q = Asin(b)  t = Mul(p, q)",
    ],
)
def test_drawn_inputs_keep_the_outputs_finite(body):
    path = saved(f"(float[4,64] a, float[4,64] b) => (y) {{ {body}  y = ReduceMean(t) }}", one=np.float32(1))
    words = ("diff", path, "--backend", "reference", "--against", "onnxruntime")
    assert "1 of 1 elements compared" in cli(*words).stdout


def test_a_model_that_is_always_nan_does_not_pass():
    path = saved("(float[8] x) => (y) { e = Exp(x)  n = Neg(e)  y = Sqrt(n) }")
    assert "nothing of output 'y' was compared" in cli("diff", path, status=1).stdout


@needs_compiler
def test_an_edit_to_a_loss_that_needs_probabilities_is_caught():
    body = "a = Log(p)  q = Sub(one, p)  b = Log(q)  e = Add(a, b)  y = ReduceMean(e, last)"
    path = saved(f"(float[8,64] p) => (y) {{ {body} }}", one=np.float32(1), last=np.int64([1]))
    af.compile(path).save("build")
    edit_build("0.015625f", "-123.0f")
    assert "departs from its reference" in cli("diff", path, "--build", "build", status=1).stdout


@needs_compiler
def test_the_small_set_catches_a_wrong_epsilon():
    def norm(x: af.Tensor([4, 768], af.DT_FP16)):
        y = x.cast(af.DT_FP32)
        return (y * af.rsqrt(af.mean(y * y, -1, keepdim=True) + 1e-5)).cast(af.DT_FP16)

    af.compile(norm).save("build")
    edit_build("1e-05f", "2e-05f")
    assert_matches(norm, build="build")
    with pytest.raises(AssertionError, match="small inputs"):
        assert_matches(norm, build="build", input_sets="all")


@pytest.mark.parametrize("amp", [None, "bf16"])
def test_a_gradient_that_is_exactly_zero_passes(amp):
    body = "k = Gemm(x, w, b)  t = Transpose(k)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x)"
    assert_matches(model(f"(float[16,32] x) => (y) {{ {body} }}", w=(32, 32), b=(32,)), grad=True, amp=amp)


@pytest.mark.parametrize("amp", [None, "f16"])
def test_extremes_after_a_sum_pass(amp):
    text = (
        "(float[2,4,12,12] x) => (y) { c = Conv<pads=[1,1,1,1]>(x, w)  y = InstanceNormalization(c, g, b) }"
    )
    program = af.compile(model(text, w=(8, 4, 3, 3), g=(8,), b=(8,)), amp=amp)
    for seed in range(3):
        assert_matches(program, input_sets="extremes", seed=seed)


def test_a_small_probability_that_onnxruntime_rounds_passes():
    assert_matches(model("(float[1] x) => (y) { y = Sigmoid(x) }"), {"x": [-12.05]}, against="onnxruntime")


def test_onnxruntime_may_be_further_from_float64_but_our_import_may_not(monkeypatch):
    path, honest = saved("(float[40] x) => (y) { y = Exp(x) }"), onnxruntime.InferenceSession.run
    words = ("diff", path, "--against", "onnxruntime", "--backend", "reference")
    with monkeypatch.context() as patch:
        patch.setattr(
            onnxruntime.InferenceSession,
            "run",
            lambda *given: [x * 1.001 if i == 0 else x for i, x in enumerate(honest(*given))],
        )
        assert "onnxruntime is further from float64" in cli(*words).stdout
    monkeypatch.setitem(REGISTRY, "exp", replace(REGISTRY["exp"], numpy=lambda x: np.exp(x) * 1.001))
    assert "disagree" in cli(*words, status=1).stdout


def test_codes_that_cancel_exactly_pass_against_onnxruntimes_sum_of_floats(monkeypatch):
    rng = np.random.default_rng(0)
    x, w = rng.integers(-40, 40, (2, 8, 16), np.int8), rng.integers(-40, 40, (16, 8), np.int8)
    text = """(int8[8,32] x) => (y) {
        a = DequantizeLinear(x, s)  b = DequantizeLinear(w, t)  y = MatMul(a, b) }"""
    product = model(text, w=np.vstack([w, -3 * w]), s=np.float32(0.013), t=np.float32(0.007))
    inputs = {"x": np.hstack([3 * x[0], x[0]])}
    assert_matches(product, inputs, against="onnxruntime")
    wrong = replace(REGISTRY["mul"], numpy=lambda a, b: a * b * np.float32(1.001))
    monkeypatch.setitem(REGISTRY, "mul", wrong)
    with pytest.raises(AssertionError, match="disagree"):
        assert_matches(product, {"x": np.hstack(list(x))}, against="onnxruntime", backend="reference")


def quantised_layers():
    """Its convolutions sum whole numbers and halve them, so that many elements are ties."""
    body, weights = "", {"step": np.float32(0.1), "zero": np.int8(0)}
    rng = np.random.default_rng(0)
    for x, y in zip("xabc", "abcy", strict=True):
        weights[f"w{y}"] = (rng.integers(-3, 4, (16, 16, 3, 3)) / 20).astype("f4")
        body += f" {y}1 = Conv<pads=[1,1,1,1]>({x}, w{y})  {y}2 = QuantizeLinear({y}1, step, zero)"
        body += f" {y} = DequantizeLinear({y}2, step, zero)"
    return model(f"(float[1,16,8,8] x) => (y) {{ {body} }}", **weights)


@pytest.mark.parametrize("against", [None, "onnxruntime"])
def test_ties_that_spread_through_a_quantised_network_pass(against):
    onnx.save(quantised_layers(), "m.onnx")
    (result,) = cli_json("diff", "m.onnx", *(("--against", against) if against else ()))["results"]
    assert result["outputs"][0]["compared"] == 1024


def test_ties_pass_whichever_way_they_fall():
    program = af.compile(quantised_layers())
    for seed in range(1, 11):
        assert_matches(program, seed=seed)


@pytest.mark.parametrize("layer", ["b", "c"])
def test_a_restart_hides_no_wrong_rewrite(monkeypatch, layer):
    """The fault moves the outputs less than the ties do. Unfused, each layer stores its result."""

    def spoil(builder, node, operands):
        hit = node.op == "conv" and f"'{layer}1'" in node.origin.where
        return builder.replay(node, [operands[0], operands[1] * 1.002]) if hit else None

    monkeypatch.setattr(pipeline, "fold_scales", lambda graph: rewrite(graph, spoil))
    with pytest.raises(AssertionError, match="output 'y' departs"):
        assert_matches(quantised_layers(), fuse=False)


def test_parameters_at_one_or_zero_are_noted():
    text = "(float[4,8] x) => (y) { y = LayerNormalization(x, g, b) }"
    printed = cli("diff", saved(text, g=np.ones(8, "f4"), b=np.zeros(8, "f4"))).stdout
    assert "'g' is all 1, 'b' is all 0" in printed
    assert "note" not in cli("diff", saved(text, g=(8,), b=(8,))).stdout


def test_a_folder_names_every_jit_function():
    def broken(name, decorator="@af.jit"):
        return f"{decorator}\ndef {name}(x: af.Tensor([4], af.DT_FP32)):\n    return af.lacks_{name}(x)\n"

    def indented(text):
        return re.sub(r"(?m)^(?=.)", "    ", text)

    ours = "import ascforge as af\n"
    files = {
        "common": f"{ours}npu = af.jit(target='a3')\ndef helper(x): ...\n",
        "shadowed": ours
        + broken("gate")
        + broken("glu").replace("(x:", "(gate, x:").replace("lacks_glu(x)", "relu(gate())"),
        "assigned": ours + broken("plain", "") + "model = af.jit(plain)\n" + broken("beside"),
        "borrowed": "from common import af, npu\n" + broken("direct") + broken("preset", "@npu"),
        "renamed": f"{ours}from ascforge import jit as fast\nif True:\n"
        + indented(broken("guarded", "@fast")),
        "factory": f"{ours}def make():\n{indented(broken('made'))}    return made\nmodel = make()\n",
        "nested": f"{ours}class Net:\n" + indented(broken("method")),
    }
    Path("models").mkdir()
    for name, text in files.items():
        Path(f"models/{name}.py").write_text(text)
    text = str(cli_json("diff", "models", status=2)["results"])
    for name in ("gate", "plain", "beside", "direct", "preset", "guarded", "made"):
        assert f"lacks_{name}" in text
    assert "nested.py:method: this jit function is defined inside Net" in text
    assert "for want of a jit function: models/common.py" in text
