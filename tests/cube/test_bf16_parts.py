"""Large f32 products on 950 run as six bf16 products, and are no less accurate for it."""

import numpy as np
import pytest
from host_tools import needs_compiler

import ascforge as af
from ascforge.compiler.passes import bf16_parts
from ascforge.testing import assert_matches

F32 = np.finfo(np.float32)


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(bf16_parts, "_MARGIN", 0)


def in_parts(function, *arrays, backend="sim"):
    jitted = af.jit(function, target="950pr", backend=backend)
    assert any("bfloat16_t" in kernel.source for kernel in jitted.compile(*arrays).kernels)
    return jitted(*arrays)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("backend", ["sim", pytest.param("host", marks=needs_compiler)])
def test_each_pair_of_factors_gives_f32s_product_over_the_whole_range(always, backend):
    """All but one term of each sum are 0."""
    special = [0, np.inf, np.nan, F32.max, F32.tiny, F32.smallest_subnormal, 0.99, 1]
    spread = np.ldexp(np.random.default_rng(0).uniform(0.5, 1, 93), np.arange(-148, 129, 3))
    numbers = np.float32([*special, *spread, *np.negative(special)])
    a = np.pad(numbers[:, None], ((0, 0), (3, 1)))
    found = in_parts(lambda a, b: a @ b, a, a.T.copy(), backend=backend)
    with np.errstate(all="ignore"):
        exact, sizes = np.outer(numbers, numbers), np.abs(numbers, dtype=np.float64)
        error = np.abs(found - exact.astype(np.float64))
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(found[~finite], exact[~finite])
    # The parts hold a factor to within four times the least subnormal.
    allowed = 2.0**-22 * np.abs(exact) + 2.0**-147 * (1 + np.add.outer(sizes, sizes))
    assert (error <= allowed)[finite].all()


@pytest.mark.parametrize("flipped", [False, True])
def test_a_ragged_batch_of_matmuls(always, flipped):
    a, b = normal(2, 37, 83), normal(83, 21)
    if flipped:
        arrays = a.swapaxes(1, 2).copy(), b.T.copy()
        found = in_parts(lambda a, b: a.transpose(1, 2) @ b.transpose(0, 1), *arrays)
    else:
        found = in_parts(lambda a: a @ b, a)
    error = np.abs(found - a.astype(np.float64) @ b)
    assert (error < 2.0**-22 * (np.abs(a) @ np.abs(b))).all()


def test_a_convolution_matches_pytorch_and_passes_diff_on_every_input_set(always):
    torch = pytest.importorskip("torch")
    x, w, bias = normal(2, 19, 9, 11), normal(21, 19, 3, 2), normal(21)
    function = lambda x, w: af.conv(x, w, None, [2, 1], [1, 1, 0, 0], [1, 2], bias=bias)  # noqa: E731
    doubles = (torch.from_numpy(array).double() for array in (x, w, bias))
    expected = torch.nn.functional.conv2d(*doubles, (2, 1), (1, 0), (1, 2))
    np.testing.assert_allclose(in_parts(function, x, w), expected, atol=8e-6)
    assert_matches(af.jit(function, target="950pr").compile(x, w), input_sets="all")


@pytest.mark.parametrize(
    ("target", "hf32", "gains"), [("950pr", False, True), ("950pr", True, False), ("a2", False, False)]
)
def test_it_is_used_only_where_it_gains_and_weights_keep_their_size(target, hf32, gains, tmp_path):
    w = normal(1024, 1024)

    @af.jit
    def dense(x: af.Tensor([4096, 1024], af.DT_FP32)):
        return x @ w

    program = af.compile(dense, target, hf32=hf32)
    assert (len(program.kernels) > 1) == gains
    program.save(tmp_path)
    assert (tmp_path / "weights.bin").stat().st_size == w.nbytes
