"""Loops, sequences and masked writes, whose sizes the importer settles."""

import numpy as np
import pytest
from graph_tools import normal, op_names
from onnx_tools import assert_outputs, parse, run_imported

import ascforge as af
from ascforge import onnx_backend
from ascforge.compiler.frontend.onnx import import_onnx
from ascforge.ir.builder import Builder
from ascforge.ir.errors import AscforgeError

X = normal(2, 3, 4)
CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 three = {3}, int64 last = {-1}, bool yes = {1},
    int64[1] flat = {-1}, int64[1] first = {0}, int64[3] whole = {2, 3, 4}, int64[1] row = {4},
    float nil = {0}, float[4] ramp = {1, 2, 3, 4}, int64[2] sizes = {1, 3}>"""
ROWS = """s = Gather<axis = 2>(x, zero)  m = Greater(s, nil)  u = Unsqueeze(m, flat)  e = Expand(u, whole)
    n = NonZero(e)  at = Transpose(n)  f = Reshape(m, flat)  i = Cast<to = 7>(f)  count = ReduceSum(i)
    shape = Concat<axis = 0>(count, row)  r = Expand(%s, shape)  v = Reshape(r, flat)
    y = ScatterND(x, at, v)"""
BODIES = {
    "a loop that fills a sequence": """e = SequenceEmpty()
        h, s = Loop(three, yes, nil, e) <body = b (int64 i, bool c, a, seq(float) t) => (bool d, h2, t2) {
            d = Identity(c)  r = Gather<axis = 1>(x, i)  p = Add(a, r)  h2 = Tanh(p)
            t2 = SequenceInsert(t, h2) }>
        y = ConcatFromSequence<axis = -1, new_axis = 1>(s)""",
    "a loop that counts for itself": """h, y = Loop("", yes, x)
        <body = b (int64 i, bool c, a) => (bool d, h2, o) {
            d = Less(i, three)  h2 = Add(a, x)  o = Neg(a) }>""",
    "a scan backwards": """h, y = Scan(ramp, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (a, r) => (h2, o) {
                p = ReduceMax<keepdims = 0>(r, first)  h2 = Add(a, p)  o = Mul(r, a) }>""",
    "unbinding": """s = SplitToSequence<axis = 1, keepdims = 0>(x)  t = SequenceErase(s, zero)
        n = SequenceLength(t)  k = Sub(n, one)  y = SequenceAt(t, k)""",
    "chunks": """s = SplitToSequence<axis = 2>(x, three)  t = SequenceInsert(s, x, last)
        y = ConcatFromSequence<axis = 2>(t)""",
    "sizes": """s = SplitToSequence<axis = -1>(x, sizes)  a = SequenceAt(s, last)  t = SequenceConstruct(a, x)
        y = ConcatFromSequence<axis = 2>(t)""",
    "a masked fill": """m = Greater(x, nil)  n = NonZero(m)  at = Transpose(n)  f = Reshape(m, flat)
        i = Cast<to = 7>(f)  count = ReduceSum(i)  r = Expand(nil, count)  v = Reshape(r, flat)
        y = ScatterND(x, at, v)""",
    "masked rows": ROWS % "ramp",
    "a masked scatter": """m = Greater(x, nil)  n = NonZero(m)  at = Transpose(n)  s = Shape(at)
        c = Gather(s, zero)  count = Unsqueeze(c, first)  f = Reshape(x, flat)  v = Slice(f, first, count)
        y = ScatterND(x, at, v)""",
}


def model_of(body):
    return parse(f"g (float[2, 3, 4] x) => (y) {CONSTANTS} {{ {body} }}")


@pytest.mark.parametrize("name", BODIES)
def test_kernels_match_onnxruntime(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = model_of(BODIES[name])
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})
    assert_outputs(onnx_backend.run_model(model, X), expected, atol=1e-6)


def test_masked_rows_are_one_select():
    assert op_names(import_onnx(model_of(ROWS % "ramp")))[-2:] == ["broadcast", "select"]


def test_each_masked_row_may_have_its_own_update():
    x = np.abs(X) * np.float32([[1, -1, -1], [-1, 1, 1]])[..., None]
    expected = x.copy()
    expected[x[..., 0] > 0] = x[0]
    assert_outputs(run_imported(model_of("w = Gather(x, zero)  " + ROWS % "w"), {"x": x}), [expected])


LOOP = 'y = Loop("", yes, x) <body = b (int64 i, bool c, a) => (bool d, h) { %s }>'


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            LOOP % "h = Neg(a)  m = ReduceMax<keepdims = 0>(h)  d = Less(m, nil)",
            "condition that depends on data",
        ),
        (LOOP % "h = Identity(a)  d = Identity(c)", "over 4,096 steps"),
        (LOOP % "h = Det(a)  d = Identity(c)", "'Det': 1 node"),
        ("y = SequenceConstruct(x)", "output 'y': a sequence stands where only a tensor can"),
        ("s = SequenceConstruct(x)  y = Shrink(s)", "a sequence stands where only a tensor can"),
        ("s = SequenceConstruct(x)  y = SequenceAt(s, one)", "position 1 is outside a sequence of 1"),
        ("y = SequenceAt(x, one)", "must be a sequence"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(AscforgeError, match=message):
        import_onnx(model_of(body))


LONG_BODY = "h0 = Asin(ay) " + " ".join(f"h{i + 1} = Acos(h{i})" for i in range(8)) + " hy = Atan(h8)"


def counted(name, source, body):
    """The body makes `h` and the name from `a` and the name. The state grows, so it cannot stay rolled."""
    head = f"b (int64 i{name}, bool c{name}, s{name}) => (bool d{name}, h{name})"
    body = f"a{name} = Concat <axis = 0> (s{name}, x) {body}"
    return f"{name} = Loop(n, yes, {source}) <body = {head} {{ d{name} = Identity(c{name}) {body} }}>"


@pytest.mark.parametrize(
    ("trips", "body", "message"),
    [
        (
            1000,
            counted("y", "x", counted("hy", "ay", "hhy = Neg(ahy)")),
            "would take the graph over the limit",
        ),
        (4000, counted("y", "x", LONG_BODY), "3,998 more iterations"),
        (10**9, counted("y", "x", "hy = Neg(ay)"), "over 4,096 steps"),
    ],
)
def test_a_loop_over_a_limit_is_refused_before_it_is_unrolled(monkeypatch, trips, body, message):
    built, op = [], Builder.op
    monkeypatch.setattr(Builder, "op", lambda *args, **attrs: built.append(1) or op(*args, **attrs))
    with pytest.raises(AscforgeError, match=message):
        import_onnx(parse(f"g (float[2] x) => (y) <int64 n = {{{trips}}}, bool yes = {{1}}> {{ {body} }}"))
    assert len(built) < min(5 * trips, 20_000)  # one try at keeping the outer loop rolled


def branches(taken, other):
    return parse(f"""g (float[3] x, int64[2] at, bool c) => (float[?] y) <float[4, 3] w = {{{"1," * 11}1}}> {{
        y = If(c) <then_branch = t () => (a) {{ {taken} }}, else_branch = e () => (b) {{ {other} }}> }}""")


def test_a_branch_that_is_not_taken_reads_nothing_out_of_range():
    model = branches("g = Gather(x, at) a = Softmax(g)", "b = Cast<to=1>(at)")
    inputs = {"x": np.float32([1, 2, 3]), "at": np.int64([7, -900]), "c": np.array(False)}
    program = af.compile(model)
    assert program.run(inputs)["y"].tolist() == [7, -900]
    with pytest.raises(AscforgeError, match="out of range"):
        program.run(inputs | {"c": np.array(True)})


def test_a_branch_that_is_not_taken_puts_no_nan_in_a_gradient():
    program = af.compile(branches("r = Sqrt(x) l = Log(r) a = Softmax(l)", "b = Neg(x)"), grad=True)
    inputs = {"x": np.float32([-1, 0, 4]), "at": np.int64([0, 0]), "c": np.array(False)}
    assert program.run(inputs | {"grad_y": np.float32([1, 2, 3])})["grad_x"].tolist() == [-1, -2, -3]


def test_a_branch_that_suits_other_shapes_needs_its_condition():
    model = branches("a = MatMul(x, w)", "b = Neg(x)")
    (y,) = onnx_backend.run_model(model, [np.float32([1, 2, 3]), np.int64([0, 0]), np.array(False)])
    assert y.tolist() == [-1, -2, -3]
    with pytest.raises(AscforgeError, match=r"one branch cannot be compiled .*MatMul.* input 'c'.*--weights"):
        af.compile(model)
    with pytest.raises(AscforgeError, match="cannot be multiplied"):
        af.compile(model, weights={"c": np.array(True)})
