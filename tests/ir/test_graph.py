import random
from dataclasses import replace
from operator import add, mul, sub

import numpy as np
import pytest
from graph_tools import graph_of, op_names

from ascforge.ir.affine import Affine, divide
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, TensorType, saturate
from ascforge.ir.errors import AscforgeError, VerifyError
from ascforge.ir.expr import Var, evaluate, format_expr, less, minimum
from ascforge.ir.graph import Graph
from ascforge.ir.graph_text import format_graph
from ascforge.ir.graph_verify import verify_graph
from ascforge.ir.names import Names
from ascforge.ir.target import find_target

X = TensorType(DType.F16, (8, 64))


def test_the_printer_numbers_values_and_keeps_both_operands_of_a_square():
    assert format_graph(graph_of(lambda x: (x * x).op("prelu", 0.25), x=X)).splitlines() == [
        "%0: f16[8,64] = input(name='x')",
        "%1: f16[8,64] = mul(%0, %0)",
        "%2: f16[] = const(0.25)",
        "%3: f16[8,64] = prelu(%1, %2)",
        "return 'y': %3",
    ]


def test_repeated_dead_and_constant_nodes_go():
    def block(x):
        x.op("log")
        return x.op("exp") + x.op("exp") * (x.full(2) + 1)

    assert op_names(graph_of(block, x=X)) == ["exp", "mul", "add"]


def test_the_two_zeros_are_not_shared():
    graph = graph_of(lambda x: (x.pad([(0, 1), (0, 0)], 0.0), x.pad([(0, 1), (0, 0)], -0.0)), x=X)
    assert op_names(graph) == ["pad", "pad"]


def test_an_error_names_the_line_and_the_shapes():
    with pytest.raises(
        AscforgeError, match=r"model.py:3: block: f16\[8,64\] and f16\[64,8\] do not broadcast"
    ):
        graph_of(lambda x: x + x.transpose((1, 0)), x=X)


def test_a_huge_tensor_is_refused_before_it_exists():
    with pytest.raises(AscforgeError, match="over the limit"):
        Builder().const(1.0, DType.F32).broadcast((10**6, 10**6))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x, y: [y, x], "not defined before"),
        (lambda x, y: [x, y, y], "listed twice"),
        (lambda x, y: [x], "'y' is not a node"),
        (lambda x, y: [x, replace(x), y], "not among the graph's inputs"),
        (lambda x, y: [x, y, replace(y, op="warp")], "no schema"),
        (lambda x, y: [x, y, replace(y, type=TensorType(DType.F32, (8, 64)))], "operands give f16"),
        (lambda x, y: [x, y, replace(y, op="invert")], "not supported"),
        (lambda x, y: [x, y, replace(x, op="const", attrs={"value": np.zeros(3)})], "value is not"),
    ],
)
def test_the_verifier_notices(damage, message):
    graph = graph_of(lambda x: x.op("exp"), x=X)
    verify_graph(graph)
    with pytest.raises(VerifyError, match=message):
        verify_graph(Graph("damaged", damage(*graph.nodes), graph.inputs, graph.outputs, {}))


def test_floats_saturate_to_integers():
    result = saturate(np.array([np.nan, np.inf, -np.inf, 2.0**63, -5.0]), DType.I64)
    assert result.tolist() == [0, 2**63 - 1, -(2**63), 2**63 - 1, -5]


def test_an_index_divides_only_where_the_remainder_cannot_carry():
    position = Affine.of(7, {0: 12, 1: 1})
    assert divide(position, 6, {0: 4, 1: 5}) == (Affine.of(1, {0: 2}), Affine.of(1, {1: 1}))
    assert divide(position, 6, {0: 4, 1: 6}) is None


def test_expressions_print_as_they_evaluate():
    i = Var("i")
    expr = minimum(10 - (i - 3), (i + 1) * 4 // 2) * less(i % 2, 1)
    assert format_expr(expr) == "IMin(13 - i, (i + 1) * 2) * (i % 2 < 1)"
    assert [evaluate(expr, {"i": value}) for value in (2, 3, 8)] == [6, 0, 5]


def test_expressions_divide_as_cpp_does_for_numbers_and_arrays_alike():
    i = Var("i")
    for expr, wanted in [(i // 4, [-1, 0, 1]), (i % 4, [-3, -1, 3]), (less(minimum(i, 0), 0), [1, 1, 0])]:
        assert [evaluate(expr, {"i": value}) for value in (-7, -1, 7)] == wanted
        assert evaluate(expr, {"i": np.array([-7, -1, 7])}).tolist() == wanted


def test_names_that_collide_once_cleaned_stay_apart():
    names = Names()
    assert [names.fresh(text) for text in ("a/b", "A.B", "a_b2", "é*/", "", "9")] == [
        *("a_b", "a_b2", "a_b2_2", "e", "t", "t9")
    ]


def test_targets_are_found_in_any_case_and_limited():
    assert find_target("950PR").vector_cores == 64
    assert find_target("ascend910b4").limited(cores=30, ub_bytes=10**6).ub_bytes == 188416
    with pytest.raises(AscforgeError, match="use one of a2"):
        find_target("a100")


def test_a_huge_constant_made_from_small_ones_is_not_folded():
    column = Builder().const(np.ones((2**15, 1), np.float32))
    assert (column + column.transpose((1, 0))).constant is None
    assert (column + column).constant.shape == (2**15, 1)


def test_sums_are_flattened_without_changing_their_value():
    i, j = Var("i"), Var("j")
    assert format_expr(j * 8 + (0 - i * 16) + i * 16) == "j * 8"
    assert format_expr(i - 7 + (j * 2 + i)) == "i * 2 + j * 2 - 7"
    rng = random.Random(0)
    for _ in range(500):
        pairs = [(i, 5), (j, -3), (2, 2), (-4, -4)]
        for _ in range(6):
            (a, x), (b, y), combine = *rng.choices(pairs, k=2), rng.choice([add, sub, add, sub, mul])
            pairs.append((combine(a, b), combine(x, y)))
        expr, value = pairs[-1]
        assert evaluate(expr, {"i": 5, "j": -3}) == eval(format_expr(expr), {"i": 5, "j": -3}) == value
