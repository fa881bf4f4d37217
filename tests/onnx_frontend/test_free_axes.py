"""One import for a range of sizes, held against onnxruntime at several of them."""

import itertools

import numpy as np
import onnxruntime
import pytest
from onnx_tools import assert_outputs, parse

from ascforge import AscforgeError
from ascforge.compiler.frontend.onnx import import_onnx
from ascforge.ir.graph_verify import verify_graph
from ascforge.ir.sizes import dim
from ascforge.runtime.reference import run_graph

N, M = dim("N", 1, 9), dim("M", 2, 7)
SETTINGS = """int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] minus = {-1},
    int64[1] most = {9223372036854775807}, int64[1] least = {-9223372036854775808}, int64 i0 = {0},
    int64 i1 = {1}, int64 i2 = {2}, int64 back = {-1}, float half = {0.5}, float three = {3},
    float[9] table = {1, 2, 3, 4, 5, 6, 7, 8, 9}, float[4] by_three = {1, 1, 3, 2}"""
PRELUDE = """s = Shape(x) n = Gather(s, i0) m = Gather(s, i1) n1 = Unsqueeze(n, zero) m1 = Unsqueeze(m, zero)
    f = Cast<to = 1>(n1) lead = Concat<axis = 0>(zero, one) image = Unsqueeze(x, lead)"""


def model_of(body, inputs="float[N, M] x", result="float"):
    return parse(f"g ({inputs}) => ({result}[] y) <{SETTINGS}> {{ {PRELUDE} {body} }}", 19)


def assert_as_onnxruntime(model, graph):
    verify_graph(graph)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, rng = onnxruntime.InferenceSession(model.SerializeToString(), options), np.random.default_rng(0)
    for sizes in itertools.product(*({x.low, x.low + 1, x.high} for x in graph.dims.values())):
        fixed = graph.at(dict(zip(graph.dims, sizes, strict=True)))
        feed = {name: rng.standard_normal(x.shape, np.float32) for name, x in fixed.inputs.items()}
        assert_outputs(list(run_graph(fixed, feed).values()), session.run(None, feed), 1e-5, 1e-5)


BODIES = {
    "reshape": "t = Concat<axis = 0>(m1, minus) y = Reshape(x, t)",
    "kept axis": "t = Concat<axis = 0>(zero, minus, one) y = Reshape(x, t)",
    "product": "t = ReduceProd(s) y = Reshape(x, t)",
    "expand": """t = Concat<axis = 0>(n1, minus, m1) e = Equal(t, minus) w = Where(e, one, t)
        y = Expand(x, w)""",
    "fill": "t = Add(s, one) y = ConstantOfShape<value = float[1] {2}>(t)",
    "range": "e = Add(n, m) r = Range(n, e, i2) y = Cast<to = 1>(r)",
    "range downwards": "r = Range(n, i2, back) y = Cast<to = 1>(r)",
    "tile": "y = Tile(x, s)",
    "trilu": "k = Sub(m, n) y = Trilu(x, k)",
    "slice to the end": "y = Slice(x, two, most, zero, two)",
    "slice backwards": "y = Slice(x, minus, least, one, minus)",
    "slice from the end": "t = Neg(m1) y = Slice(x, t, minus, zero)",
    "slice of a constant": "y = Slice(table, zero, n1)",
    "last row": "y = Gather(x, back)",
    "row by size": "t = Sub(n, i1) y = Gather(x, t)",
    "halves": "d = Concat<axis = 0>(x, x, x) a, y = Split<num_outputs = 2, axis = 0>(d)",
    "pad to even": "r = Mod(s, two) z = Sub(s, s) p = Concat<axis = 0>(z, r) y = Pad(x, p)",
    "pad by a mirror": 'p = Concat<axis = 0>(zero, one, zero, one) y = Pad<mode = "reflect">(x, p)',
    "floats": "h = Mul(f, half) c = Ceil(h) t = Cast<to = 7>(c) y = Slice(x, zero, t)",
    "thirds": "h = Div(f, three) t = Cast<to = 7>(h) y = Slice(x, t, most)",
    "size as a number": "r = Sqrt(f) y = Div(x, r)",
    "open comparison": "c = Greater(n1, m1) t = Where(c, n1, two) y = ConstantOfShape(t)",
    "eye": "y = EyeLike<k = 1>(x)",
    "max pool": "y = MaxPool<kernel_shape = [1, 2], strides = [2, 2], ceil_mode = 1>(image)",
    "average pool": """y = AveragePool<kernel_shape = [3, 3], strides = [2, 3], pads = [1, 1, 1, 1],
        ceil_mode = 1>(image)""",
    "same padding": 'y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER">(image)',
    **{mode: f'y = Resize<mode = "{mode}">(image, , by_three)' for mode in ("nearest", "linear", "cubic")},
    "resize to sizes": "d = Mul(s, two) t = Concat<axis = 0>(one, one, d) y = Resize(image, , , t)",
}


@pytest.mark.parametrize("name", BODIES)
def test_arithmetic_on_shapes(name):
    model = model_of(BODIES[name])
    graph = import_onnx(model, dims={"N": N, "M": M})
    assert set(graph.dims) == {"N", "M"}
    assert_as_onnxruntime(model, graph)


def test_what_only_a_shape_needs_leaves_no_node():
    graph = import_onnx(model_of(BODIES["reshape"]), dims={"N": N, "M": M})
    assert [node.op for node in graph.nodes] == ["input", "reshape"]


@pytest.mark.parametrize("total", ["total", '"N + P"'])
def test_a_mask_as_long_as_the_past_and_the_new(total):
    body = "k = Concat<axis = 0>(past, x) y = Add(k, mask)"
    model = model_of(body, f"float[N, M] x, float[P, M] past, float[{total}, 1] mask")
    given = {"total": dim("total", 1, 20)} if total == "total" else {}
    graph = import_onnx(model, dims={"N": N, "M": M, "P": dim("P", 0, 5)} | given)
    assert str(graph.inputs["mask"].type) == "f32[N+P,1]"
    assert_as_onnxruntime(model, graph)


def test_a_range_takes_the_name_of_its_axis_and_wins_over_sample_data():
    model = model_of("y = Add(x, z)", "float[N, M] x, float[N, ?] z")
    graph = import_onnx(model, shapes={"x": (3, dim("x_1", 2, 7)), "z": (dim("z_0", 1, 9), dim("z_1", 1, 8))})
    assert graph.inputs["x"].shape == graph.inputs["z"].shape == (N, M)


@pytest.mark.parametrize(
    "body",
    [
        "y = Squeeze(x)",
        "r = Sqrt(f) t = Cast<to = 7>(r) y = Slice(x, zero, t)",
        'y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(image, , by_three)',
    ],
)
def test_an_op_without_a_rule_names_the_axis(body):
    with pytest.raises(AscforgeError, match="as with --dim N=9"):
        import_onnx(model_of(body), dims={"N": N, "M": 4})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "y = Gather(x, two)",
            "index 2 is out of range where N = 1..9 makes its axis as short as 1; .* N at 3",
        ),
        (
            "y = MaxPool<kernel_shape = [5, 1], pads = [1, 0, 0, 0]>(image)",
            "short as 2 with the pad.* N at 4",
        ),
    ],
)
def test_a_range_that_starts_too_low_is_told_where_to_start(body, message):
    with pytest.raises(AscforgeError, match=message):
        import_onnx(model_of(body), dims={"N": N, "M": 4})
