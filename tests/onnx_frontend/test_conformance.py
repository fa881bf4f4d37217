"""ONNX's own node tests, at their own tolerances."""

import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx_tools import assert_outputs

from ascforge import onnx_backend
from ascforge.compiler.frontend.onnx import NotConstantError, declared_inputs, import_onnx, supported_ops
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph_text import format_graph
from ascforge.ir.lengths import trimmed
from ascforge.runtime.reference import run_graph

IN_SCOPE = Path(__file__).parents[1] / "data/conformance.txt"
GROUPS = 12
REFUSED_IN_SCOPE = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "disagree on the divisor",
    "test_reduce_log_sum_exp_empty_set_expanded": "float64 is not supported",
    "test_reduce_log_sum_exp_float16_large_sum_expanded": "float64 is not supported",
}
# The stored answers round the exponentials and their sum inside a Softmax to f16, and we only its result. Two
# of 192 elements then differ by 1.2e-3 where 1e-3 is allowed, so these are held against the exact result.
ROUNDED_DIFFERENTLY = {"test_attention_4d_causal_fp16", "test_attention_4d_causal_fp16_expanded"}
# Ten stored elements hold a rounding error of 1.9e-7, where the exact result is 0 and 1e-7 is allowed.
STORED_INEXACTLY = {"test_dft_inverse", "test_dft_inverse_opset19"}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


@pytest.fixture(scope="module", autouse=True)
def equal_graphs_are_compiled_once():
    """A quarter of the cases differ from another only in their data or in how they spell the same graph."""
    programs, compile_traced = {}, onnx_backend.compile_traced

    def remembered(graph, target):
        constants = (np.asarray(node.data).tobytes() for node in graph.nodes if node.is_constant)
        key = (target, format_graph(graph, types=True), *constants)
        if key not in programs:
            programs[key] = compile_traced(graph, target)
        return programs[key]

    with mock.patch.object(onnx_backend, "compile_traced", remembered):
        yield


def model_of(case):
    if case.model is None:
        pytest.skip("this version of onnx keeps its node tests in files")
    return case.model


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(case, run):
    """Gives the refusal, if there is one."""
    try:
        names = declared_inputs(model_of(case))
        for inputs, outputs in case.data_sets:
            actual = run(case.model, dict(zip(names, map(as_array, inputs), strict=True)))
            # ONNX's runner has the same floor for bfloat16.
            rtol = max(case.rtol, 2**-6) if any(x.dtype.name == "bfloat16" for x in actual) else case.rtol
            assert_outputs(actual, list(map(as_array, outputs)), rtol, case.atol)
    except AscforgeError as refusal:
        return str(refusal)
    except Exception as error:
        error.add_note(f"in {case.name}")
        raise
    return None


def run_reference(model, feed):
    constants = {}
    while True:
        try:
            graph = import_onnx(
                model, shapes={name: x.shape for name, x in feed.items()}, constants=constants
            )
            return list(trimmed(graph, run_graph(graph, feed)).values())
        except NotConstantError as error:
            constants |= {name: feed[name] for name in error.inputs}


def check_in_scope(cases, part, target):
    names = IN_SCOPE.read_text().split()[part]
    for name in names:
        refusal = check(cases[name], lambda model, feed: onnx_backend.run_model(model, feed, target=target))
        if name in REFUSED_IN_SCOPE:
            assert REFUSED_IN_SCOPE[name] in refusal
        else:
            assert refusal is None, name


@pytest.mark.parametrize("group", range(GROUPS))
def test_in_scope_through_kernels_on_a2(cases, group):
    check_in_scope(cases, slice(group, None, GROUPS), "a2")


def test_a_share_through_kernels_on_950(cases):
    check_in_scope(cases, slice(None, None, 7), "950pr")


def test_every_node_test_is_right_or_refused(cases):
    passed = set()
    for name, case in cases.items():
        if name not in ROUNDED_DIFFERENTLY | STORED_INEXACTLY and check(case, run_reference) is None:
            passed.update(node.op_type for node in case.model.graph.node)
    tested = {node.op_type for case in cases.values() for node in case.model.graph.node}
    # The tests of the ops on sequences all have one as an input or an output of the model.
    listed = {name for name, family in supported_ops().items() if family != "sequences"}
    assert listed & tested - passed == set()


@pytest.mark.parametrize("name", sorted(ROUNDED_DIFFERENTLY))
def test_f16_attention_is_within_tolerance_of_the_exact_result(cases, name):
    case = cases[name]
    inputs = case.data_sets[0][0]
    query, key, value = (x.astype(np.float64) for x in inputs)
    scores = query @ key.swapaxes(-1, -2) / np.sqrt(query.shape[-1])
    weights = np.tril(np.exp(scores))
    (actual,) = onnx_backend.run_model(model_of(case), inputs)
    np.testing.assert_allclose(actual, weights / weights.sum(-1, keepdims=True) @ value, rtol=case.rtol)


def test_f16_attention_rounds_once_at_each_node(cases):
    name = "test_attention_4d_causal_fp16_expanded"

    def rounded(x):
        return np.float16(x).astype(np.float64)

    inputs = cases[name].data_sets[0][0]
    query, key, value = map(rounded, inputs)
    scale = rounded(query.shape[-1] ** -0.25)
    weights = np.tril(np.exp(rounded(rounded(query * scale) @ rounded(key * scale).swapaxes(-1, -2))))
    expected = rounded(rounded(weights / weights.sum(-1, keepdims=True)) @ value)
    np.testing.assert_array_equal(onnx_backend.run_model(model_of(cases[name]), inputs)[0], expected)


@pytest.mark.parametrize("name", sorted(STORED_INEXACTLY))
def test_the_inverse_dft_is_within_tolerance_of_the_exact_result(cases, name):
    case = cases[name]
    inputs = case.data_sets[0][0]
    exact = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
    (actual,) = onnx_backend.run_model(model_of(case), inputs)
    np.testing.assert_allclose(actual, np.stack([exact.real, exact.imag], -1), case.rtol, case.atol)
