"""Fan axes, initialisers and parameters, against values worked with AXLearn and JAX."""

import dataclasses
import pickle

import numpy as np
import pytest

import ascforge as af
from ascforge import AscforgeError, init
from ascforge.compiler.frontend.tracer import Function

F, Axis = init.FanAxes, init.FanAxes.AxisType


def test_fan_axes_is_a_named_tuple():
    axes = F(0, (2, 1))
    assert tuple(axes) == ((0,), (1, 2), ()) and tuple(axes._asdict()) == (
        "in_axis",
        "out_axis",
        "batch_axis",
    )
    assert axes._replace(in_axis=3) == F(3, (1, 2)) == dataclasses.replace(axes, in_axis=3)
    assert axes._insert_axis(0, axis_type=Axis.BATCH_AXIS) == F(1, (2, 3), 0)
    assert pickle.loads(pickle.dumps(axes)) == axes != tuple(axes)


@pytest.mark.parametrize("axes", [F(0, 0), F((1, 1), 0), F(0, 1, -2)])
def test_a_repeated_axis_has_no_fans(axes):
    with pytest.raises(AscforgeError, match="twice"):
        init.compute_fans((3, 4), axes)


def test_canonical_form():
    axes = F(0, (1,), (2, 1)).canonicalize()
    assert (axes.in_axis, axes.out_axis, axes.batch_axis) == ((0,), (1,), (1, 2))
    assert F(None, 1, None).in_axis == ()


def test_equality_inequality_and_hash_agree():
    a, b = F(0, 1), F((0,), (1,))
    assert (a == b, a != b, hash(a) == hash(b)) == (True, False, True)
    assert (a == F(1, 0), a != F(1, 0), a == (0, 1, ())) == (False, True, False)


@pytest.mark.parametrize("axis", [[0], np.int64(0), (0, "1")])
def test_only_ints_and_tuples_name_axes(axis):
    with pytest.raises(TypeError, match="give an int, a tuple of ints or None"):
        F(axis, 1)


@pytest.mark.parametrize(
    ("result", "wanted"),
    [
        (F(0, 1, -1).prepend_axis(axis_type=Axis.OUT_AXIS), F((1,), (0, 2), (-1,))),
        (F(0, 1, -1).prepend_axis(axis_type=Axis.NONE), F((1,), (2,), (-1,))),
        (F(-2, -1).prepend_axis(axis_type=Axis.BATCH_AXIS), F((-2,), (-1,), (0,))),
        (F(-1, -2, 0).append_axis(axis_type=Axis.OUT_AXIS), F((-2,), (-1, -3), (0,))),
        (F(0, (1, 2)).append_axis(axis_type=Axis.OUT_AXIS), F((0,), (1, -1, 2), ())),
        (init.maybe_prepend_axis(F(0, 1), axis_type=Axis.IN_AXIS), F((0, 1), 2)),
        (init.maybe_prepend_axis(None, axis_type=Axis.IN_AXIS), None),
    ],
)
def test_inserting_an_axis(result, wanted):
    assert result == wanted


@pytest.mark.parametrize(
    ("shape", "axes", "fans"),
    [
        ((3, 3, 16, 32), F(-2, -1), (144, 288)),
        ((64, 3, 7, 7), F(1, 0), (147, 3136)),
        ((6, 128, 256), F(-2, -1, 0), (128, 256)),
        ((6, 128, 256), F(-2, -1), (768, 1536)),
        ((512, 8, 64), F(0, (1, 2)), (512, 512)),
    ],
)
def test_fans(shape, axes, fans):
    assert init.compute_fans(shape, axes) == fans


@pytest.mark.parametrize(
    ("initializer", "shape", "std", "bound"),
    [
        (init.WeightInitializer(), (400, 600), 0.04472, 0.07746),
        (init.DefaultInitializer(), (400, 600), 0.04472, 0.07746),
        (init.xavier("normal"), (400, 600), 0.04472, None),
        (init.WeightInitializer(2, "fan_in", "truncated_normal"), (800, 600), 0.05, 0.11368),
        (init.WeightInitializer(2, "fan_out", "normal"), (600, 800), 0.05, None),
        (init.WeightInitializer(0.02, None, "uniform"), (800, 600), 0.02 / 3**0.5, 0.02),
        (init.WeightInitializer(0.02, None, "normal"), (800, 600), 0.02, None),
        (init.WeightInitializer(0.02, None, "truncated_normal"), (800, 600), 0.02, 0.04547),
        (init.lecun(), (400, 900), 0.05, 0.11368),
        (init.he(slope=0.25), (800, 600), 0.04851, None),
    ],
)
def test_statistics(initializer, shape, std, bound):
    values = initializer.initialize("weight", shape, axes=F(-2, -1))
    assert values.std() == pytest.approx(std, rel=0.004)
    assert abs(values.mean()) < std / 100
    if bound:
        assert np.abs(values).max() == pytest.approx(bound, rel=0.001)
    else:
        assert np.abs(values).max() > 4 * std


def test_the_prelu_gain():
    assert init.prelu_gain(0.25) == pytest.approx(1.371989)
    assert init.he(0.25).scale == pytest.approx(1.882353)


def test_defaults_by_name():
    def draw(name, **rules):
        return init.DefaultInitializer(rules).initialize(name, (4, 4), axes=F(0, 1))

    assert [np.unique(draw(name)).tolist() for name in ("fc/bias", "norm/scale", "act/slope")] == [
        [0],
        [1],
        [0.25],
    ]
    np.testing.assert_array_equal(
        draw("myweight"), init.xavier().initialize("myweight", (4, 4), axes=F(0, 1))
    )
    assert (draw("fc/bias", **{".*bias$": init.constant(3)}) == 3).all()
    with pytest.raises(AscforgeError, match="no initialiser matches 'weights'"):
        draw("weights")


def test_refusals():
    with pytest.raises(AscforgeError, match="'fan_all' is unknown"):
        init.WeightInitializer(fan="fan_all")
    with pytest.raises(AscforgeError, match="'cauchy' is unknown"):
        init.xavier("cauchy")
    with pytest.raises(AscforgeError, match="has no fan_avg; give its FanAxes"):
        init.xavier().initialize("w", (3, 3))


def weights_of(model, shape, given=None, seed=0):
    return Function(model).trace_declared({"x": shape}, {}).weights(given or {}, seed)


@pytest.mark.parametrize(
    ("model", "shape", "fan_in"),
    [
        (lambda x: x @ af.param("w", [100, 400], init.he()), (2, 100), 100),
        (lambda x: af.matmul(x, af.param("w", [400, 100], init.he()), b_trans=True), (2, 100), 100),
        (lambda x: af.param("w", [400, 100], init.he()) @ x, (100, 2), 100),
        (lambda x: x @ af.param("w", [8, 50, 100], init.he()), (8, 2, 50), 50),
        (lambda x: af.conv(x, af.param("w", [256, 16, 3, 3], init.he())), (1, 16, 5, 5), 144),
        (lambda x: x * af.param("w", [400, 100], init.he(), fan_axes=F(1, 0)), (400, 100), 100),
    ],
)
def test_fan_axes_follow_from_the_op_that_uses_the_weight(model, shape, fan_in):
    assert weights_of(model, shape)["w"].std() == pytest.approx((2 / fan_in) ** 0.5, rel=0.02)


def layer(x):
    return af.prelu(x @ af.param("fc.weight", [4, 3]) + af.param("fc.bias", [3]), af.param("act.weight", [3]))


def test_weights_come_from_a_mapping_or_the_seed():
    first, again, other = (weights_of(layer, (2, 4), {"fc.bias": [1.0, 2, 3]}, seed) for seed in (0, 0, 1))
    assert first["fc.bias"].tolist() == [1, 2, 3]
    assert first["act.weight"].tolist() == [0.25] * 3
    assert first["fc.weight"].tolist() == again["fc.weight"].tolist() != other["fc.weight"].tolist()
    x = np.ones((2, 4), np.float32)
    linear = x @ other["fc.weight"] + other["fc.bias"]
    out = af.jit(layer, weights={"fc.bias": other["fc.bias"]}, seed=1)(x)
    np.testing.assert_allclose(out, np.where(linear >= 0, linear, linear / 4), rtol=1e-5)


def test_a_weight_of_the_wrong_shape_or_a_clash_of_names_is_refused():
    with pytest.raises(
        AscforgeError, match=r"test_init.py:\d+: param: 'fc.bias' is f32\[3\] but its weight is \[2\]"
    ):
        weights_of(layer, (2, 4), {"fc.bias": np.zeros(2)})
    with pytest.raises(AscforgeError, match="'w' is declared differently"):
        weights_of(lambda x: x * af.param("w", [2], 1) + af.param("w", [2], 0), (2,))


def test_a_parameter_is_a_gradient_target():
    def model(x: af.Tensor([3])):
        return x * af.param("scale", [3]) * af.param("scale", [3])

    x, ones = np.array([1, 2, 3], np.float32), np.ones(3, np.float32)
    out = af.compile(af.jit(model), grad=True, weights={"scale": 2 * ones}).run({"x": x, "grad_output": ones})
    assert {name: array.tolist() for name, array in out.items()} == {
        "output": [4, 8, 12],
        "grad_x": [4, 4, 4],
        "grad_scale": [4, 8, 12],
    }
