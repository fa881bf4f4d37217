"""`diff`, fed with launches whose results the tests choose."""

import json
from dataclasses import replace

import numpy as np
import pytest
from graph_tools import graph_of, normal

from ascforge.compiler.frontend.compositions import arg_extremum
from ascforge.ir.dtypes import FLOATS, DType
from ascforge.ir.errors import AscforgeError, KernelError
from ascforge.ir.graph import Origin
from ascforge.ir.kernel import Kernel
from ascforge.ir.program import GlobalTensor, LoweredProgram, Role
from ascforge.ir.target import find_target
from ascforge.runtime.diff.check import diff, without_kernels
from ascforge.runtime.diff.outputs import Criteria
from ascforge.runtime.launch import Launch
from ascforge.runtime.reference import run_graph

F32 = np.float32


def one_kernel(graph, target="a2"):
    tensors = {
        name: GlobalTensor(name, name, node.type, role)
        for role, nodes in ((Role.INPUT, graph.inputs), (Role.OUTPUT, graph.outputs))
        for name, node in nodes.items()
    }
    origins = (Origin("block", "model.py:3"),)
    kernel = Kernel("k0", (), tuple(graph.inputs), tuple(graph.outputs), graph, origins, (), ())
    return LoweredProgram(find_target(target), graph, tensors, (kernel,))


def check(function, result, *, target="a2", model=None, expected=None, **inputs):
    """The report on a kernel that should compute `function` and gave `result`."""
    program = one_kernel(graph_of(function, **inputs), target)
    if model:
        program = replace(program, model=graph_of(model, **inputs))
    result = np.asarray(result, program.tensors["y"].type.dtype.numpy)
    launch = Launch(program.kernels[0], inputs, {"y": result}, lambda _, at: f"core 0, tile {at // 100}")
    return diff(program, [launch], inputs, expected, Criteria.for_inputs(inputs, None))


def accepts(function, result, **options):
    return check(function, result, **options).kernels[0].passed


def reference(function, **inputs):
    return run_graph(graph_of(function, **inputs), inputs)["y"]


def softmax(x):
    return x.op("softmax", axes=(1,))


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_zeroed_softmax_element_fails(dtype):
    x = normal(4, 300, dtype=dtype)
    y = reference(softmax, x=x)
    assert check(softmax, y, x=x).passed
    index = np.unravel_index(y.argmin(), y.shape)
    y[index] = 0
    failure = check(softmax, y, x=x).failure
    assert (failure.check, failure.mismatch.index, failure.mismatch.wrong) == ("kernel", index, 1)


def test_a_failure_names_kernel_op_tile_index_and_values():
    x = np.arange(600, dtype=F32).reshape(2, 300)
    y = x * 2
    y[1, 297:] = np.nan
    report = check(lambda x: x * 2, y, x=x)
    assert report.failure.message == (
        "kernel k0 (block) departs from its reference\n"
        "model.py:3: block\n"
        "core 0, tile 5: y[1,297] is nan, expected 1194\n"
        "3 of 600 elements are wrong"
    )
    mismatch = json.loads(json.dumps(report.to_json(), allow_nan=False))["failure"]["mismatch"]
    assert mismatch["actual"] == "nan"
    assert mismatch["errors"]["tiles"] == {"core 0, tile 5": 3}
    assert np.argwhere(mismatch["errors"]["cells"]).tolist() == [[1, 59]]


def test_a_sum_is_judged_by_its_terms():
    x = F32([[1e4, 1e-3, -1e4]])
    assert accepts(lambda x: x.reduce("sum", [1]), [[0]], x=x)
    assert not accepts(lambda x: x.reduce("sum", [1]), [[3]], x=x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_product_may_be_reordered_but_not_lose_its_tail(dtype):
    a, b = normal(30, 200, dtype=dtype), normal(200, 20, dtype=dtype)
    terms = a.astype(F32)[:, :, None] * b.astype(F32)
    assert accepts(lambda a, b: a.op("matmul", b), terms[:, ::-1].cumsum(1)[:, -1], a=a, b=b)
    assert not accepts(lambda a, b: a.op("matmul", b), terms[:, :-1].sum(1), a=a, b=b)


def test_cancellation_keeps_the_error_of_its_operands():
    x = F32([1e-4])
    above = np.nextafter(np.exp(x), F32(2)) - 1
    assert accepts(lambda x: x.op("exp") - 1, above, x=x)
    assert not accepts(lambda x: x.op("exp") - 1, above * 1.1, x=x)


@pytest.mark.parametrize(
    ("step", "near", "far"),
    [
        (lambda v: v.op("ceil"), 4, 3),
        (lambda v: v.cast(DType.I32), 2, 3),
        (lambda v: v > 3, True, True),
        (lambda v: v.op("equal", 3), False, True),
        (lambda v: (v > 3).select(v, -v), 3, 1.5),
    ],
)
def test_a_step_is_forgiven_only_next_to_it(step, near, far):
    assert accepts(lambda x: step(x * 0.3), [near], x=F32([10]))
    assert not accepts(lambda x: step(x * 0.3), [far], x=F32([5]))
    assert not accepts(step, [near], x=F32([3]))


def test_a_step_is_forgiven_only_towards_its_other_side():
    assert not accepts(lambda x: (x * 0.3).op("ceil"), [2], x=F32([10]))


def test_a_value_is_never_in_doubt_against_itself():
    assert not accepts(lambda x: (x * 0.3).op("not_equal", x * 0.3), [True], x=F32([10]))


def test_an_index_in_doubt_may_fetch_another_element():
    def lookup(x, table):
        return table.op("gather", (x * 0.3).cast(DType.I32), axis=0)

    inputs = {"x": F32([10, 5]), "table": F32([10, 11, 12, 13])}
    assert accepts(lookup, [12, 11], **inputs)
    assert not accepts(lookup, [13, 12], **inputs)


@pytest.mark.parametrize("wrong", [[np.inf, np.inf, np.nan], [np.inf, -np.inf, 0], [3e38, -np.inf, np.nan]])
def test_infinities_and_nan_must_match(wrong):
    x = F32([np.inf, -np.inf, np.nan])
    assert check(lambda x: x * 0.3, x, x=x).passed
    assert not accepts(lambda x: x * 0.3, wrong, x=x)


def test_an_infinite_term_does_not_excuse_a_sum():
    x = F32([[1, np.inf], [1, 2]])
    assert not accepts(lambda x: (x * 0.3).reduce("sum", [1]), [[5], [0.9]], x=x)


def test_a_result_at_the_edge_may_overflow():
    x = np.float16([65504, 8])
    assert accepts(lambda x, y: x + y, [np.inf], x=x[:1], y=x[1:])
    assert not accepts(lambda x, y: x + y, [np.inf], x=np.float16([60000]), y=x[1:])


def test_subnormals_may_be_flushed_only_where_the_chip_does():
    x = F32([-95])
    assert accepts(lambda x: x.op("exp"), [0], x=x, target="950pr")
    assert not accepts(lambda x: x.op("exp"), [0], x=x, target="a2")
    assert not accepts(lambda x: x * 1e-42, [0], x=x, target="950pr")


def test_large_integers_are_exact():
    x = np.int64([2**60])
    assert not accepts(lambda x: x + 1, x, x=x)
    assert not accepts(lambda x: (x.broadcast([2]) + 1).reduce("sum", [0]), x * 2, x=x)


def test_a_broken_rule_is_a_failed_check():
    def launches():
        raise KernelError("race", "two cores write y", "k0")
        yield

    x = normal(3)
    failure = diff(one_kernel(graph_of(lambda x: -x, x=x)), launches(), {"x": x}).failure
    assert (failure.check, failure.kernel, failure.rule) == ("rule", "k0", "race")


def test_a_wrong_rewrite_fails_against_the_model():
    x = normal(50)
    report = check(lambda x: x * 1.001, x * F32(1.001), model=lambda x: x * 1.0, x=x)
    assert report.kernels[0].passed
    assert report.failure.check == "output"
    assert report.outputs[0].error == pytest.approx(1e-3, rel=0.01)


def test_the_narrowest_float_on_the_way_sets_the_tolerance():
    def halved(x):
        return x.cast(DType.F16).cast(DType.F32)

    x = normal(50)
    report = check(halved, x.astype(np.float16), model=lambda x: x * 1.0, x=x)
    assert report.passed
    assert report.outputs[0].error > 1e-4


def test_a_quantum_is_forgiven_only_at_a_step():
    def quantise(x):
        return (x * 0.3).op("ceil")

    x = F32([10, 5, 1, 2])
    assert check(quantise, [4, 2, 1, 1], x=x).passed
    assert not check(quantise, [3, 2, 1, 1], x=x, expected={"y": F32([3, 3, 1, 1])}).passed


@pytest.mark.parametrize(("kind", "scale"), [("max", 0.3), ("min", -0.3)])
def test_an_argmax_may_differ_only_where_its_rivals_are_close(kind, scale):
    def position(x):
        return arg_extremum(x * scale, kind, 1).reshape((4,))

    x = F32([[7.000001, 7, 1], [9, 2, 3], [1, 8, 2], [7, 1, 2]])
    assert check(position, [1, 0, 1, 0], x=x).passed
    assert not accepts(position, [0, 2, 1, 0], x=x)


def test_a_flushed_subnormal_may_move_a_quantum_on_the_950():
    def quantise(x):
        return (x / 0.05).op("ceil")

    x = F32([1e-45, 0.07, 0.12, 0.17])
    assert check(quantise, [0, 2, 3, 4], x=x, target="950pr").passed
    assert not check(quantise, [0, 2, 3, 4], x=x, target="a2").passed


def test_an_output_that_mixed_precision_loses_fails_with_a_note():
    def narrow(x):
        return ((x + 5000).cast(DType.F16) - 5000).cast(DType.F32)

    x = normal(50)
    report = check(narrow, reference(narrow, x=x), model=lambda x: (x + 5000) - 5000, x=x)
    assert report.failure.check == "output"
    assert "the kernels work in f16" in report.notes[0]


def test_expected_values_must_suit_the_outputs():
    x = normal(3)
    run = without_kernels(graph_of(lambda x: -x, x=x), {"x": x}, {"y": -x})
    assert run.against({"y": -x.astype(np.float64)}).passed
    with pytest.raises(AscforgeError, match="hold 'z' but not the output 'y'"):
        run.against({"z": x})
    with pytest.raises(AscforgeError, match=r"is f32\[3\] but .* \[2\]"):
        run.against({"y": x[:2]})
