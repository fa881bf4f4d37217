"""ONNX's loops and recurrent layers stay rolled, and give what onnxruntime gives."""

from dataclasses import replace

import numpy as np
import pytest
from graph_tools import normal
from host_tools import needs_compiler
from onnx_tools import assert_outputs, one_node, parse

import ascforge as af
from ascforge.compiler.frontend.onnx import import_onnx
from ascforge.compiler.pipeline import compile_graph
from ascforge.driver.backends import launch_all
from ascforge.ir.target import find_target
from ascforge.runtime.diff.check import compare_launch
from ascforge.testing import assert_matches

ort = pytest.importorskip("onnxruntime")

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, steps, batch, hidden, directions=1, dtype=np.float32, lengths=None, **attrs):
    rows = GATES[op] * hidden
    shapes = [(steps, batch, 5), (directions, rows, 5), (directions, rows, hidden), (directions, 2 * rows)]
    x, w, r, b = (normal(*shape, seed=n) / 2 for n, shape in enumerate(shapes))
    first = normal(directions, batch, hidden, seed=7).astype(dtype)
    operands = (*(a.astype(dtype) for a in (x, w, r / hidden**0.5, b)), lengths, first)
    attrs |= {"direction": "bidirectional"} if directions == 2 else {}
    return one_node(op, *operands, fixed=(1, 2, 3), outputs=2 + (op == "LSTM"), hidden_size=hidden, **attrs)


def checked(model, feed, target="a2", backend="sim", atol=1e-5, **options):
    program = af.compile(model, target, **options)
    expected = ort.InferenceSession(model.SerializeToString()).run(None, feed)
    assert_outputs(list(program.run(feed, backend).values()), expected, atol, atol)
    return program


def notes(program):
    return " ".join(note for kernel in program._lowered.kernels for note in kernel.notes)


@pytest.mark.parametrize(
    ("op", "sizes", "attrs", "target", "backend"),
    [
        ("LSTM", (7, 3, 13), {}, "a2", "sim"),
        ("LSTM", (3, 37, 41, 2), {"lengths": np.arange(37, dtype=np.int32) % 4}, "950pr", "sim"),
        ("GRU", (5, 1, 4, 2), {"linear_before_reset": 1}, "950pr", "sim"),
        ("GRU", (5, 2, 131), {"direction": "reverse"}, "a2", "sim"),
        ("RNN", (3, 2, 7, 2), {"activations": ["Tanh", "Relu"]}, "a2", "sim"),
        pytest.param("LSTM", (5, 3, 13, 2), {}, "a2", "host", marks=needs_compiler),
    ],
)
def test_a_recurrent_layer_is_its_input_product_and_one_loop(op, sizes, attrs, target, backend):
    program = checked(*layer(op, *sizes, **attrs), target, backend)
    assert len(program.kernels) <= 2 + ("lengths" in attrs)


def test_a_single_step_is_one_kernel():
    assert len(checked(*layer("GRU", 1, 3, 8, linear_before_reset=1)).kernels) == 1


def test_f16_is_carried_in_f32():
    assert len(checked(*layer("LSTM", 11, 2, 9, dtype=np.float16), atol=2e-3).kernels) <= 3


def test_the_source_does_not_grow_with_the_sequence():
    short, long = (
        af.compile(layer("RNN", steps, 2, 16)[0], fuse=False).kernels[-1].source for steps in (11, 53)
    )
    assert len(short.splitlines()) == len(long.splitlines())


def test_mixed_precision_reaches_the_recurrent_product():
    model, feed = layer("LSTM", 5, 2, 16)
    program = checked(model, feed, atol=1e-2, amp="f16")
    assert "half" in program.kernels[-1].source and len(program.kernels) <= 3
    assert_matches(program, feed)


def scan(body, state="float[3,7]", row="float[3,7]", out="float[3,7]", attrs=""):
    """`body` makes `next` and `y` from `h`, `x` and the matrix `w`."""
    model = parse(
        f"""g ({state} first, {row.replace("[", "[5,")} xs, float[7,7] w) => (last, ys) {{
            last, ys = Scan <num_scan_inputs = 1, {attrs}
                body = b ({state} h, {row} x) => ({state} next, {out} y)
                {{ {body} }}> (first, xs)
        }}"""
    )
    shapes = {x.name: [d.dim_value for d in x.type.tensor_type.shape.dim] for x in model.graph.input}
    return model, {name: normal(*shape, seed=len(name)) / 2 for name, shape in shapes.items()}


LAST_AXIS = "last = Constant <value = int64[1] {-1}> ()"
SCANS = {
    "a running sum": scan("next = Add(h, x)  y = Mul(next, h)"),
    "backwards": scan(
        "next = Sub(x, h)  y = Abs(h)", attrs="scan_input_directions = [1], scan_output_directions = [1],"
    ),
    "two products": scan("a = MatMul(h, w)  t = Tanh(a)  next = MatMul(t, w)  y = Add(t, x)"),
    "a product off the recurrence": scan("a = MatMul(x, w)  next = Max(h, a)  y = Sub(a, h)"),
    "a softmax": scan("a = MatMul(h, w)  s = Add(a, x)  next = Softmax(s)  y = Identity(h)"),
    "a state with three axes": scan(
        f"{LAST_AXIS} u = Unsqueeze(x, last)  d = Sigmoid(u)  next = Mul(h, d)"
        "  y = ReduceSum <keepdims = 0> (next, last)",
        state="float[3,7,5]",
    ),
    "a state that is joined to the input": scan(
        "both = Concat <axis = 1> (h, x)  ww = Concat <axis = 0> (w, w)  next = MatMul(both, ww)  y = Neg(h)"
    ),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_is_one_kernel(name):
    program = checked(*SCANS[name])
    assert not notes(program) and len(program.kernels) <= 1 + ("joined" in name)


def test_a_loop_reads_by_its_counter():
    model = parse(
        """g (float[3,7] first, float[6,3,7] xs) => (last, ys) <int64 n = {5}, int64 one = {1}> {
            last, ys = Loop <body = b (int64 i, bool on, float[3,7] h)
                => (bool go, float[3,7] next, float[3,7] y) {
                go = Identity(on)  j = Add(i, one)  x = Gather(xs, j)
                next = Mul(h, x)  y = Neg(next)
            }> (n, , first)
        }"""
    )
    assert len(checked(model, {"first": normal(3, 7), "xs": normal(6, 3, 7, seed=1)}).kernels) == 1


def test_a_body_that_mixes_the_rows_is_unrolled_with_a_note():
    body = "zero = Constant <value = int64[1] {0}> ()  m = ReduceSum(h, zero)  next = Add(m, x)  y = Neg(h)"
    assert "the loop is unrolled because its ReduceSum does not run along" in notes(checked(*scan(body)))


def test_without_a_second_vector_core_it_is_unrolled():
    assert "two vector cores" in notes(checked(*layer("RNN", 3, 2, 8), cores=1))


def test_the_text(golden):
    compiled = compile_graph(import_onnx(SCANS["two products"][0]), find_target("a2"))
    golden("tile/scan.txt", f"{compiled.text('shapes')}\n\n{compiled.text('tile')}\n")


def test_a_loop_that_would_leave_most_of_the_chip_idle_is_unrolled():
    assert "us on the whole chip" in notes(af.compile(layer("LSTM", 2, 1, 1024)[0]))


def test_diff_blames_the_loop_for_an_error_on_its_last_trip():
    """By then the intervals of the reference allow anything."""
    model, feed = layer("RNN", 24, 2, 32)
    program = af.compile(model, fuse=False)._lowered
    *_, launch = launch_all(program, feed, "sim")
    assert compare_launch(program, launch) is None
    name = launch.kernel.writes[0]
    spoilt = launch.outputs[name].copy()
    spoilt.flat[-1] += 1e-3
    failure = compare_launch(program, replace(launch, outputs={**launch.outputs, name: spoilt}))
    assert failure.check == "kernel" and "y0[23,0,1,31]" in failure.message


def test_a_loop_reads_its_count_and_its_rows_from_tensors():
    model = parse(
        """g (int64 n, int32[4] picks, float[3,7] first, float[6,3,7] xs) => (last) {
            last = Loop <body = b (int64 i, bool on, float[3,7] h) => (bool go, float[3,7] next) {
                go = Identity(on)  j = Gather(picks, i)  x = Gather(xs, j)  t = Tanh(h)  next = Add(t, x)
            }> (n, , first)
        }"""
    )
    feed = {"picks": np.int32([5, -2, 0, 99]), "first": normal(3, 7), "xs": normal(6, 3, 7, seed=1)}
    for count in (0, 3):
        assert len(checked(model, feed | {"n": np.array(count)}).kernels) == 1


def test_the_length_of_a_sequence_may_be_a_run_time_size():
    model, feed = layer("GRU", 5, 2, 8, 2, linear_before_reset=1)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "T"
    assert len(checked(model, feed, dims={"T": (2, 30)}).kernels) <= 2
