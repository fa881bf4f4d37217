"""What is public, and how it answers mistakes."""

import importlib

import numpy as np
import pytest

import ascforge as af
from ascforge import AscforgeError

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_nothing_is_public_by_accident():
    assert public(importlib.import_module("ascforge.init")) == set(af.init.__all__)
    assert public(af.SymbolicScalar(1)) == {
        *("concrete", "max", "min", "simplify", "as_variable"),
        *("is_concrete", "is_immediate", "is_symbol", "is_expression"),
    }
    assert not any(hasattr(af, name) for name in ("equal", "less", "select", "copy", "round_away"))


def test_a_tensor_of_one_element_is_a_number():
    total = af.sum(X)
    assert (total.item(), f"{total:.1f}", af.tensor(X).tolist()) == (66, "66.0", X.tolist())
    with pytest.raises(AscforgeError, match=r"f32\[3,4\] is not one number"):
        bool(af.tensor(X))


@pytest.mark.parametrize("backend", ["sim", "reference"])
@pytest.mark.parametrize(("axis", "index"), [(0, 3), (1, 4), (1, -5)])
def test_an_index_out_of_range_is_bad_input(backend, axis, index):
    take = af.jit(lambda x, at: af.index_select(x[:2] * 2 if axis else x, axis, at), backend=backend)
    with pytest.raises(AscforgeError, match=rf"test_surface.py:\d+: index_select: index {index} is out of"):
        take(X, np.int32([0, index]))


def test_weights_that_miss_their_parameters_do_not_go_unnoticed():
    def layer(x):
        return x * af.param("scale", [4]) + af.param("bias", [4], dtype=af.DT_INT32).cast(af.DT_FP32)

    with pytest.raises(AscforgeError, match=r"layer: no weight, such as 'bais'.* 'scale', 'bias'"):
        af.jit(layer, weights={"bais": X[0]})(X)
    with pytest.raises(AscforgeError, match=r"must be i32.* 0\.5 would not survive"):
        af.jit(layer, weights={"bias": X[1] / 8})(X)
    jitted = af.jit(layer, weights={"scale": X[0], "bais": X[0]})
    np.testing.assert_array_equal(jitted(X), X * X[0])
    assert jitted.notes == [
        "the weight 'bais' is not used",
        "the weights lack 'bias', so it comes from its initialiser",
    ]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: af.grad(3), "3 is not a function"),
        (lambda: af.init.he("fan_in"), "the slope is a str"),
        (lambda: af.init.constant("a"), "the constant is a str"),
        (lambda: af.init.he().initialize("w", (3, 4), axes=(0, 1)), "pass FanAxes"),
        (lambda: af.init.constant(1).initialize("w", (3,), seed="a"), "the seed is 'a'"),
        (lambda: af.init.FanAxes(0, 1).append_axis(axis_type="batch"), "axis_type is 'batch'"),
        (lambda: af.init.DefaultInitializer({"(": af.init.he()}), "no regular expression"),
        (lambda: af.init.DefaultInitializer({"w": 0.5}), "0.5 is not an initialiser"),
    ],
)
def test_refusals(mistake, message):
    with pytest.raises(AscforgeError, match=message):
        mistake()
