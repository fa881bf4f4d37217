"""Overlapping windows, whose taps come from a tile that is loaded once with its halo."""

import numpy as np
import pytest
from host_tools import needs_compiler

import ascforge as af
from ascforge.compiler.tiling import search
from ascforge.ir.tile.map import Halo

torch = pytest.importorskip("torch")
RNG = np.random.default_rng(0)


@pytest.fixture
def halo(request, monkeypatch):
    """Only tiles with this halo are proposed, wherever there are some."""
    propose = search.propose_tiles

    def only(*arguments, **options):
        tiles = propose(*arguments, **options)
        return [tile for tile in tiles if tile.halo is request.param] or tiles

    monkeypatch.setattr(search, "propose_tiles", only)
    search._rank_tiles.cache_clear()
    yield request.param
    search._rank_tiles.cache_clear()


@pytest.mark.parametrize(
    ("halo", "dtype", "stride", "dilation", "target", "backend"),
    [
        (Halo.ROWS, af.DT_FP16, 1, 2, "a2", "sim"),
        (Halo.ROWS, af.DT_BF16, 2, 1, "950pr", "sim"),
        (Halo.BOTH, af.DT_FP16, 2, 3, "950pr", "sim"),
        pytest.param(Halo.BOTH, af.DT_FP32, 2, 1, "a2", "host", marks=needs_compiler),
    ],
    indirect=["halo"],
)
def test_a_depthwise_convolution_loads_fewer_taps(halo, dtype, stride, dilation, target, backend):
    @af.jit
    def blurred(x: af.Tensor([1, 3, 93, 75], dtype), w: af.Tensor([3, 1, 5, 3], dtype)):
        return af.conv(af.relu(x), w, None, [stride] * 2, [2, 2, 1, 1], [dilation] * 2, groups=3)

    x, w = (RNG.integers(-4, 4, shape).astype(np.float32) for shape in ((1, 3, 93, 75), (3, 1, 5, 3)))
    x[0, 1, 0, 0] = x[0, 2, -1, -1] = np.inf
    program = af.compile(blurred, target, cores=2, ub_bytes=64 * 1024)
    found = program.run({"x": x.astype(dtype.numpy), "w": w.astype(dtype.numpy)}, backend)["output"]
    wanted = torch.conv2d(torch.tensor(x).relu(), torch.tensor(w), None, stride, (2, 1), dilation, 3)
    np.testing.assert_array_equal(found.astype(np.float32), wanted)
    assert program.kernels[-1].moved_bytes < (5 if halo is Halo.ROWS else 3) * x.size * dtype.size
