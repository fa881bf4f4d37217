"""The side of `where` that is not taken does no harm."""

import numpy as np
import pytest

import ascforge as af
from ascforge import AscforgeError

X = np.float32([[-1, 0, 4], [9, -2, 1]])
TAKEN = X > 0
SAFE = np.where(TAKEN, X, 1)
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.mark.parametrize(
    ("branch", "slope"),
    [
        (af.sqrt, 0.5 / np.sqrt(SAFE)),
        (af.rsqrt, -0.5 * SAFE**-1.5),
        (lambda x: x * af.log(x), np.log(SAFE) + 1),
        (lambda x: af.log(x.T.reshape([6])).reshape([3, 2]).T, 1 / SAFE),
    ],
)
def test_a_gradient_has_no_nan_from_the_other_side(branch, slope):
    for chosen in (lambda x: af.where(x > 0, branch(x), x), lambda x: af.where(x <= 0, x, branch(x))):
        gradient = af.grad(af.jit(lambda x, f=chosen: af.sum(f(x)), backend="reference"))(X)
        np.testing.assert_allclose(gradient, np.where(TAKEN, slope, 1), rtol=1e-6)


def test_a_broadcast_weight_sums_only_what_is_taken():
    gradient = af.grad(lambda w, x: af.sum(af.where(x > 0, w * af.log(x), 0.0)))(np.ones(3, np.float32), X)
    np.testing.assert_allclose(gradient, np.log(SAFE).sum(0), rtol=1e-5)


def test_one_condition_guards_a_whole_branch():
    def loss(x, on):
        return af.sum(af.where(on, af.softmax(af.sqrt(x) @ x.T, 1), x[:, :2]))

    np.testing.assert_array_equal(af.grad(loss)(X, np.array(False)), [[1, 1, 0]] * 2)


def test_a_nan_that_is_taken_stays():
    gradient = af.grad(lambda x: af.sum(af.where(x > 0, af.sqrt(x), 0.0) + af.sqrt(x)))(X)
    np.testing.assert_array_equal(np.isnan(gradient), X < 0)


@pytest.mark.parametrize("backend", ["sim", "reference"])
def test_an_index_is_read_only_where_it_is_taken(backend):
    @af.jit(backend=backend)
    def rows(table, at):
        return af.where((at < 4).unsqueeze(1), af.relu(table[at]) + 1, -1.0)

    np.testing.assert_array_equal(rows(TABLE, np.int32([2, 99])), [TABLE[2] + 1, [-1] * 3])
    with pytest.raises(AscforgeError, match="out of range"):
        rows(TABLE, np.int32([-9, 99]))


def test_a_read_that_is_also_used_elsewhere_is_checked():
    def both(table, at):
        picked = af.gather(table, 0, at)
        return af.where(at < 4, picked, 0.0), picked

    at = np.int32([[1, 7, 3]])
    np.testing.assert_array_equal(af.jit(lambda table, at: both(table, at)[0])(TABLE, at), [[3, 0, 11]])
    with pytest.raises(AscforgeError, match="out of range"):
        af.jit(both)(TABLE, at)
