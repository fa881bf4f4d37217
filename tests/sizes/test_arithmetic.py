"""Sizes against Python's own integers."""

import itertools
import operator
import random

import numpy as np
import pytest

from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.expr import as_expr, ceil_div, evaluate
from ascforge.ir.sizes import Dim, FixedSizeNeeded, bind, dim, gcd, larger, lower, smaller, upper
from ascforge.runtime.reference import run_graph

N, H, W = dim("N", 1, 8), dim("H", 12, 256), dim("W", 12, 256)
OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, smaller, larger]


def formula(rng, depth):
    if not depth:
        leaf = rng.choice(["a", "b", rng.randint(-4, 9)])
        return lambda values: values.get(leaf, leaf)
    operation, left, right = (
        rng.choice(OPERATIONS),
        formula(rng, depth - 1),
        formula(rng, rng.randrange(depth)),
    )
    if operation in (operator.floordiv, operator.mod):
        return lambda values: operation(left(values), larger(right(values), 1))
    return lambda values: operation(left(values), right(values))


@pytest.mark.parametrize("seed", range(6))
def test_random_formulas_keep_their_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(25):
        compute = formula(rng, 3)
        size = compute({"a": dim("a", 0, 5), "b": dim("b", 2, 9)})
        for a, b in itertools.product(range(6), range(2, 10)):
            wanted = compute({"a": a, "b": b})
            assert bind(size, {"a": a, "b": b}) == wanted == evaluate(as_expr(size), {"dim_a": a, "dim_b": b})
            assert lower(size) <= wanted <= upper(size)


def test_one_quantity_has_one_form():
    assert (H - 1) // 2 + 1 == ceil_div(H, 2) == (H + 1) // 2
    assert ceil_div(ceil_div(H, 2), 2) == ceil_div(H, 4)
    assert N * (H - 2) * (W - 2) * 10 // (W - 2) == 10 * N * (H - 2)
    assert (N * W - 1) // W == N - 1
    assert N * 384 % 16 == 0
    assert gcd(10 * (W - 2), 4 * H * (W - 2)) == 2 * (W - 2)
    assert upper(512 // W * W) == 512


def test_a_remainder_is_bounded_in_a_range_of_any_width():
    wide = dim("L", 1, 2**30)
    padding = ceil_div(wide, 24) * 24 - wide
    assert (lower(padding), upper(padding), lower(wide % 7), upper(wide % 7)) == (0, 23, 0, 6)


def test_the_upper_halves_of_two_axes_have_their_least_area():
    assert lower((H - H // 2) * (W - W // 2)) == 36


def test_a_quotient_by_a_size_ends_where_both_have_one_leading_term():
    rounds = -((W // 2 - W) // 7)
    quotient = (W + 47 * -rounds) // (48 * rounds)
    assert [bind(quotient, {"W": w}) for w in (12, 200)] == [(12 - 47) // 48, (200 - 47 * 15) // (48 * 15)]


def test_nothing_takes_a_value_unnoticed():
    assert N >= 1 and H > N and N != 1
    for needs_value in (int, float, range, np.zeros, lambda n: n > 1, lambda n: n / 2, lambda n: n * 0.5):
        with pytest.raises(FixedSizeNeeded, match=r"N = 1\.\.8.*--dim N=8"):
            needs_value(N)


def test_names_stay_apart_in_c():
    names = ["n", "N", "a b", "a_b", "a-b", "批", "长"]
    assert len({Dim(name, 1, 2).identifier for name in names}) == len(names)


def test_a_graph_is_fixed_at_a_size():
    builder = Builder()
    x = builder.input("x", TensorType(DType.F32, (N, H)))
    y = (x + builder.iota(H, DType.F32)).reshape([-1]).reduce("mean", [0]) * N
    graph = builder.finish({"y": y})
    data = np.arange(39, dtype=np.float32).reshape(3, 13)
    found = run_graph(graph.at({"N": 3, "H": 13}), {"x": data})["y"]
    np.testing.assert_allclose(found, (data + np.arange(13)).mean() * 3)
