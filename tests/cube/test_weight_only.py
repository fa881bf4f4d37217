"""Weights that stay int8 or int4 in `weights.bin`, against onnxruntime and plain NumPy."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from host_tools import TARGETS, needs_compiler
from onnx import helper, numpy_helper

import ascforge as af
from ascforge.testing import assert_matches

CODES = {"i8": np.int8, "u8": np.uint8, "i4": ml_dtypes.int4, "u4": ml_dtypes.uint4}


def codes(kind, shape, seed=0):
    limits = ml_dtypes.iinfo(CODES[kind])
    return (
        np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape, np.int16).astype(CODES[kind])
    )


def scales(shape, dtype=np.float32):
    return np.random.default_rng(1).uniform(0.001, 0.01, shape).astype(dtype)


def normal(shape, dtype=np.float32):
    return np.random.default_rng(2).normal(size=shape).astype(dtype)


def model(nodes, inputs, weights):
    given = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    stored = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    graph = helper.make_graph(nodes, "m", given, [helper.make_empty_tensor_value_info("y")], stored)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def dequantised(kind, shape, axis, block=0, zero=False, dtype=np.float32, name="w"):
    spread = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :]) if block else (shape[axis],)
    weights = {f"{name}_q": codes(kind, shape, ord(name)), f"{name}_s": scales(spread, dtype)}
    weights |= {f"{name}_z": codes(kind, spread, 3)} if zero else {}
    return helper.make_node("DequantizeLinear", list(weights), [name], axis=axis, block_size=block), weights


def linear(kind, x, columns, block=0, zero=False):
    node, weights = dequantised(kind, (x.shape[-1], columns), 0 if block else 1, block, zero, x.dtype)
    return model([node, helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, weights), weights


def stored_bytes(weights):
    return sum(x.size // 2 if "int4" in x.dtype.name else x.nbytes for x in weights.values())


def weight_bytes(program, folder):
    program.save(folder / "out")
    return (folder / "out" / "weights.bin").stat().st_size


def from_onnxruntime(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def agrees(proto, inputs, target="a2", backend="sim", **options):
    program = af.compile(proto, target, **options)
    (wanted,) = from_onnxruntime(proto, inputs)
    tolerance = (2e-3 if wanted.dtype == np.float16 else 1e-5) * np.abs(wanted).max()
    np.testing.assert_allclose(program.run(inputs, backend=backend)["y"], wanted, atol=tolerance)
    return program


F16, F32 = np.float16, np.float32
LINEARS = {
    "int8 by channel, one token": ("i8", (1, 384), F16, 200, 0, False),
    "uint8 with zero points, ragged": ("u8", (1, 301), F32, 77, 0, True),
    "int4 in long blocks": ("i4", (1, 1, 512), F16, 130, 128, False),
    "uint4 in short blocks, which are interleaved": ("u4", (1, 1024), F16, 48, 16, True),
    "a short last block": ("i4", (1, 200), F32, 64, 32, True),
    "int8 on the cube": ("i8", (3, 11, 256), F16, 100, 0, True),
    "int4 in long blocks on the cube": ("u4", (40, 320), F32, 96, 64, True),
    "int4 in short blocks on the cube": ("i4", (35, 608), F16, 80, 16, False),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", LINEARS)
def test_a_dequantised_weight_gives_onnxruntimes_product(case, target):
    kind, shape, dtype, columns, block, zero = LINEARS[case]
    x = normal(shape, dtype)
    proto, _ = linear(kind, x, columns, block, zero)
    agrees(proto, {"x": x}, target)


@needs_compiler
def test_the_host_backend_widens_int4():
    x = normal((1, 1024), F16)
    assert_matches(linear("u4", x, 48, 16, zero=True)[0], {"x": x}, backend="host", against="onnxruntime")


def test_one_token_is_modelled_faster_than_in_f16():
    x = normal((1, 4096), F16)
    weights = {"w": np.resize(scales(4099, F16), (4096, 4096))}
    models = [model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, weights)]
    models += [linear("i8", x, 4096)[0], linear("i4", x, 4096, 128)[0]]
    in_f16, *quantised = (sum(k.estimated_us for k in af.compile(proto).kernels) for proto in models)
    assert max(quantised) <= 0.75 * in_f16


@pytest.mark.parametrize(
    ("kind", "block", "zero", "rows"), [("i8", 0, False, 1), ("i4", 128, True, 1), ("u4", 32, True, 40)]
)
def test_weights_keep_their_size(kind, block, zero, rows, tmp_path):
    proto, weights = linear(kind, normal((rows, 2048), F16), 128, block, zero)
    assert weight_bytes(af.compile(proto), tmp_path) <= 1.05 * stored_bytes(weights)


def test_the_variants_of_a_range_share_one_copy(tmp_path):
    proto, weights = linear("u4", normal((1, 1024), F16), 128, 16)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    program = af.compile(proto, dims={"rows": (1, 40)})
    assert weight_bytes(program, tmp_path) <= 1.05 * stored_bytes(weights)
    for rows in (1, 37):
        inputs = {"x": normal((rows, 1024), F16)}
        np.testing.assert_allclose(program.run(inputs)["y"], from_onnxruntime(proto, inputs)[0], atol=4e-3)


@pytest.mark.parametrize("rows", [1, 20])
def test_joined_products_stay_packed(rows, tmp_path):
    nodes, weights = [], {}
    for name in "abc":
        stored = {f"{name}_q": codes("u8", (64, 8, 16), ord(name)), f"{name}_s": scales((64, 8))}
        stored[f"{name}_z"] = codes("u8", (64, 4))
        attrs = {"domain": "com.microsoft", "K": 256, "N": 64, "bits": 4, "block_size": 32}
        nodes.append(helper.make_node("MatMulNBits", ["x", *stored], [name], **attrs))
        weights |= stored
    inputs = {"x": normal((rows, 256))}
    program = agrees(model([*nodes, helper.make_node("Sum", list("abc"), ["y"])], inputs, weights), inputs)
    assert weight_bytes(program, tmp_path) <= 1.05 * stored_bytes(weights)


@pytest.mark.parametrize(("kind", "axis", "block"), [("i8", 0, 0), ("u4", 1, 32)])
def test_an_embedding_widens_only_its_rows(kind, axis, block, tmp_path):
    node, weights = dequantised(kind, (500, 96), axis, block, zero=True)
    inputs = {"ids": np.array([[3, 499, -1], [0, 77, 3]])}
    program = agrees(model([node, helper.make_node("Gather", ["w", "ids"], ["y"])], inputs, weights), inputs)
    assert len(program.kernels) == 1
    assert weight_bytes(program, tmp_path) <= 1.05 * stored_bytes(weights)


def test_gathered_blocks_stay_packed(tmp_path):
    weights, inputs = {"q": codes("u4", (400, 128)), "s": scales((400, 4))}, {"ids": np.array([5, 399, 0])}
    node = helper.make_node(
        "GatherBlockQuantized", ["q", "ids", "s"], ["y"], domain="com.microsoft", block_size=32
    )
    assert weight_bytes(agrees(model([node], inputs, weights), inputs), tmp_path) <= 1.05 * stored_bytes(
        weights
    )


@pytest.mark.parametrize("kind", ["i8", "i4"])
def test_a_convolutions_filters_stay_packed(kind, tmp_path):
    node, weights = dequantised(kind, (48, 64, 3, 3), 0)
    inputs = {"x": normal((1, 64, 7, 6))}
    conv = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    program = agrees(model([node, conv], inputs, weights), inputs)
    assert weight_bytes(program, tmp_path) <= 1.05 * stored_bytes(weights)


@pytest.mark.parametrize("dtype", [af.DT_FP16, af.DT_BF16])
@pytest.mark.parametrize("scaled_after", [False, True])
def test_python_spells_it_as_a_cast_and_a_product(dtype, scaled_after, tmp_path):
    numpy = F16 if dtype is af.DT_FP16 else ml_dtypes.bfloat16
    q, s, x = codes("i8", (256, 192)), scales(192, numpy), normal((1, 256), numpy)

    @af.jit
    def layer(x: af.Tensor([1, 256], dtype)):
        return x @ af.cast(q, dtype) * s if scaled_after else x @ (af.cast(q, dtype) * s)

    program = af.compile(layer)
    wanted = x.astype(F32) @ q.astype(F32) * s.astype(F32)
    np.testing.assert_allclose(program.run({"x": x})["output"].astype(F32), wanted, atol=0.15, rtol=0.01)
    assert weight_bytes(program, tmp_path) <= 1.05 * q.size


def experts(kind, rows, columns, picks, transposed=False):
    """A stack of five matrices, of which `picks` names some, and each gets rows of its own."""
    shape = (5, columns, 128) if transposed else (5, 128, columns)
    inputs = {"x": normal((*picks.shape, rows, 128), F16), "ids": picks}
    nodes, weights = [], {"w": normal(shape, F16)}
    if kind == "i8 x i8":
        inputs["x"], weights["w"] = codes("i8", inputs["x"].shape), codes("i8", shape)
    elif kind != "f16":
        node, weights = dequantised(kind, shape, 1 + transposed, 64, zero=True, dtype=F16)
        nodes.append(node)
    nodes.append(helper.make_node("Gather", ["w", "ids"], ["picked"]))
    perm = [*range(picks.ndim), *([picks.ndim, picks.ndim + 1][:: -1 if transposed else 1])]
    nodes.append(helper.make_node("Transpose", ["picked"], ["right"], perm=perm))
    nodes.append(helper.make_node("MatMulInteger" if kind == "i8 x i8" else "MatMul", ["x", "right"], ["y"]))
    return model(nodes, inputs, weights), inputs, weights


EXPERTS = {
    "one": ("f16", 7, 96, np.array(3)),
    "two for each token": ("f16", 1, 64, np.array([[4, 0], [-1, 2], [0, 0]]), True),
    "ragged columns": ("f16", 20, 41, np.array([1, 4], np.int32)),
    "bytes": ("i8 x i8", 18, 48, np.array([2, 0, 4])),
    "int4, one token": ("u4", 1, 80, np.array([[4, -3]])),
    "int8 on the cube": ("i8", 17, 64, np.array([3, 1]), True),
}


@pytest.mark.parametrize(("case", "target"), list(zip(EXPERTS, TARGETS * 3, strict=True)))
def test_picked_experts_are_read_where_they_lie(case, target):
    proto, inputs, _ = experts(*EXPERTS[case])
    program = agrees(proto, inputs, target)
    assert len(program.kernels) <= 1 + (case == "ragged columns")


@needs_compiler
def test_the_host_backend_picks_experts():
    agrees(*experts(*EXPERTS["two for each token"])[:2], backend="host")


def test_an_expert_beyond_the_stack_is_refused():
    proto, inputs, _ = experts(*EXPERTS["one"])
    with pytest.raises(af.AscforgeError, match="index 5 is out of range"):
        af.compile(proto).run(inputs | {"ids": np.array(5)})


def test_codes_that_are_picked_before_they_are_scaled_stay_packed(tmp_path):
    q, s = codes("i4", (6, 128, 256)).astype(np.int8), scales((6, 1, 256), F16)
    x, ids = normal((2, 1, 128), F16), np.array([5, 2], np.int32)

    @af.jit
    def layer(x: af.Tensor([2, 1, 128], af.DT_FP16), ids: af.Tensor([2], af.DT_INT32)):
        return x @ (af.cast(af.index_select(q, 0, ids), af.DT_FP16) * af.index_select(s, 0, ids))

    program = af.compile(layer)
    wanted = x.astype(F32) @ (q[ids] * s[ids]).astype(F32)
    np.testing.assert_allclose(program.run({"x": x, "ids": ids})["output"], wanted, atol=1e-3)
    assert len(program.kernels) == 1
    assert weight_bytes(program, tmp_path) <= 1.05 * (q.size // 2 + s.nbytes)


@pytest.mark.parametrize("picked", [False, True])
def test_four_bit_weights_may_be_inputs_or_picked(picked):
    stacks = {"q": codes("u8", (3, 48, 4, 16)), "s": scales((3, 48, 4))}
    attrs = {"domain": "com.microsoft", "K": 128, "N": 48, "bits": 4, "block_size": 32}
    nodes = [helper.make_node("MatMulNBits", ["x", "q1", "s1"], ["y"], **attrs)]
    nodes += [helper.make_node("Gather", [name, "i"], [f"{name}1"]) for name in stacks if picked]
    inputs = {"x": normal((3, 128))} | (
        {"i": np.array(1)} if picked else {"q1": stacks["q"][1], "s1": stacks["s"][1]}
    )
    program = agrees(model(nodes[::-1], inputs, stacks if picked else {}), inputs)
    assert len(program.kernels) == 1 or not picked


@pytest.mark.parametrize(("kind", "op"), [("i4", "MatMul"), ("u4", "MatMul"), ("i4", "Conv")])
def test_a_qdq_product_keeps_weights_of_four_bits(kind, op, tmp_path):
    shapes = {"MatMul": ((9, 512), (512, 96), 1), "Conv": ((1, 64, 6, 5), (32, 64, 3, 3), 0)}[op]
    node, weights = dequantised(kind, *shapes[1:], zero=kind == "u4")
    inputs, weights = {"q": codes("u8", shapes[0])}, weights | {"s": np.float32(0.02), "z": np.uint8(121)}
    nodes = [
        node,
        helper.make_node("DequantizeLinear", list("qsz"), ["x"]),
        helper.make_node(op, ["x", "w"], ["y"]),
    ]
    program = agrees(model(nodes, inputs, weights), inputs)
    assert weight_bytes(program, tmp_path) <= 1.05 * stored_bytes(weights) + 1024


def test_a_recurrent_layer_takes_quantised_weights():
    (first, w), (second, r) = (dequantised("i8", (1, 128, 32), 1, name=name) for name in "wr")
    inputs = {"x": normal((12, 2, 32))}
    lstm = helper.make_node("LSTM", list("xwr"), ["y"], hidden_size=32)
    agrees(model([first, second, lstm], inputs, w | r), inputs)


@pytest.mark.parametrize("equation", ["tk,tank->tan", "tk,takn->tan"])
def test_an_einsum_over_experts_copies_none(equation):
    inputs = {"x": normal((3, 80)), "ids": np.array([[4, 0], [1, 2], [0, 0]])}
    nodes = [
        helper.make_node("Gather", ["w", "ids"], ["picked"]),
        helper.make_node("Einsum", ["x", "picked"], ["y"], equation=equation),
    ]
    program = agrees(model(nodes, inputs, {"w": normal((5, 80, 80))}), inputs)
    assert [kernel.unit for kernel in program.kernels] == ["cube"]


def test_the_stack_and_the_indices_may_be_views():
    x, w, ids = normal((2, 5, 48)), normal((2, 4, 48, 32)), np.array([[3, 0, 1], [0, 1, 2]], np.int32)
    layer, inputs = af.jit(lambda x, w, ids: x @ w[1][ids[:, 2]]), {"x": x, "w": w, "ids": ids}
    assert_matches(layer, inputs, {"output": x @ w[1][ids[:, 2]]}, max_kernels=2)


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_run_time_weight_is_widened_in_the_kernel_of_a_split_product(batch, by_columns):
    x, scale = normal((*batch, 3, 8192), np.float16), scales(64, np.float16)
    w = codes("i8", (*batch, 64, 8192) if by_columns else (*batch, 8192, 64))

    @af.jit
    def dense(x: af.Tensor(x.shape, af.DT_FP16), w: af.Tensor(w.shape, af.DT_INT8)):
        if by_columns:
            return af.matmul(x, w.cast(af.DT_FP16) * scale[:, None], af.DT_FP16, b_trans=True)
        return x @ (w.cast(af.DT_FP16) * scale)

    program = af.compile(dense)
    assert program.kernels[0].unit == "mix"
    weight = (w.swapaxes(-1, -2) if by_columns else w).astype(np.float16) * scale
    (got,) = program.run({"x": x, "w": w}).values()
    np.testing.assert_allclose(got, x.astype(np.float64) @ weight.astype(np.float64), rtol=2e-3, atol=1e-3)
