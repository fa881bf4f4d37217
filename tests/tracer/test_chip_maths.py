"""The chip's crude formulas, and the steps that kernels take around them."""

import re

import numpy as np
import pytest

import ascforge as af
from ascforge.ir import ops
from ascforge.ir.isa import formulas
from ascforge.ir.target import Arch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TARGETS = pytest.mark.parametrize("target", ["a2", "950pr"])
SPECIAL = np.float32([0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -1.5, 0.3, 100, 1001, np.inf, -np.inf, np.nan])


def true_power(x, y):
    x, y = (np.array(side, np.float64) for side in np.broadcast_arrays(x, y))
    return np.power(x, y).astype(np.float32)


def assert_same_power(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-38)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def test_the_bare_calls_are_as_crude_as_the_vendors():
    def one(x):
        return np.float32([x])

    assert formulas.power(one(49), one(0.5), arch=Arch.A2) < 7
    assert formulas.tanh(one(1e-9), arch=Arch.A2) == 0
    assert abs(formulas.sin(one(1e7), arch=Arch.A2) - np.sin(1e7)) > 0.01
    assert formulas.power(one(np.nan), one(3), arch=Arch.A2) == 1
    assert np.isnan(formulas.power(one(np.nan), one(3), arch=Arch.A950))


@pytest.mark.parametrize("exponent", [0.5, -0.5, -1, 3, 4, -2, 1.5, 0.75, 7])
def test_a_plain_exponent_takes_products_and_roots(exponent):
    x = np.float32([*SPECIAL, 16, 81, 625])
    program = af.compile(lambda x: x**exponent, shapes={"x": x.shape})
    assert not re.search(r"\bPower[(<]", program.kernels[0].source)
    (actual,) = program.run({"x": x}).values()
    assert_same_power(actual, true_power(x, exponent))
    if exponent < 7:
        np.testing.assert_array_equal(actual[-3:-1], true_power(x, exponent)[-3:-1])


@TARGETS
def test_a_run_time_power_is_exact_where_it_can_be(target):
    whole = [(x, y) for x in (3, -5, 7, 10, 1.5) for y in range(16) if abs(x) ** y < 2**24 and y < 15]
    twos = [(x, y) for x in (2, -2, 0.5) for y in range(-126, 127, 9)]
    roots = [(49, 0.5), (81, 0.25), (81, 0.75), (9, 2.5), (4, -1.5), (10, -2)]
    x, y = np.float32([*whole, *twos, *roots]).T
    np.testing.assert_array_equal(af.jit(lambda x, y: x**y, target=target)(x, y), true_power(x, y))


@TARGETS
def test_a_power_has_the_special_cases_of_c(target):
    x, y = SPECIAL[:, None], SPECIAL[None]
    assert_same_power(af.jit(lambda x, y: x**y, target=target)(x, y), true_power(x, y))
    for exponent in (0, 2.2, 101):
        actual = af.jit(lambda x, exponent=exponent: x**exponent, target=target)(SPECIAL)
        assert_same_power(actual, true_power(SPECIAL, np.float32(exponent)))


def test_exp2_is_exact_at_whole_numbers_and_close_between():
    whole, between = np.arange(-160, 140, dtype=np.float32), np.linspace(-126, 127.9, 999, dtype=np.float32)
    np.testing.assert_array_equal(af.exp2(whole).numpy(), true_power(2, whole))
    np.testing.assert_allclose(af.exp2(between).numpy(), true_power(2, between), rtol=3e-7)


@TARGETS
def test_sines_hold_up_to_2_to_the_24_and_stay_within_1_beyond(target):
    sizes = np.geomspace(1e-3, 2**24, 5000)
    x = np.float32([*sizes, *-sizes, 65504, 65505, 131071, *np.arange(1, 99) * np.pi / 2])
    beyond = np.float32([*np.geomspace(2**24, 3e38, 500), -3e38])
    results = af.jit(lambda x: (af.sin(x), af.cos(x)), target=target)(
        np.hstack([x, beyond, np.inf, np.nan], dtype="f")
    )
    for name, actual in zip(("sin", "cos"), results, strict=True):
        exact = getattr(np, name)(x.astype(np.float64))
        error = np.abs(actual[: x.size] - exact)
        assert error.max() < 5e-7
        assert (error <= np.abs(exact) * 2**-21 + ops.lookup(name).error(exact, x.astype(np.float64))).all()
        assert np.abs(actual[:-2]).max() <= 1 and np.isnan(actual[-2:]).all()


def test_tan_follows_them():
    x = np.float32([1e-30, 0.3, -1.5, 88, 5000, 131071, 1e7])
    np.testing.assert_allclose(af.tan(x).numpy(), np.tan(x.astype(np.float64)), rtol=2e-6)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 5e-7), (np.float16, 5e-4)])
def test_tanh_does_not_cancel_near_0(dtype, rtol):
    x = np.geomspace(1e-4, 12, 4000).astype(dtype)
    np.testing.assert_allclose(af.tanh(-x).numpy(), np.tanh(-x.astype(np.float64)), rtol=rtol)


def test_every_cube_section_keeps_infinities():
    (kernel,) = af.compile(lambda a, b: a @ b, shapes={"a": [64, 64], "b": [64, 64]}).kernels
    assert "Mmad" in kernel.source and "SetCtrlSpr<48, 48>(1);" in kernel.source
