"""Sampling at the points of a grid, where the many short rows of a small image are gathered in UB."""

import numpy as np
import pytest

import ascforge as af

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("target", "mode", "padding", "image", "points"),
    [
        ("950pr", "bilinear", "zeros", (5, 6, 7), (11, 9, 11)),
        ("a2", "bicubic", "reflection", (9, 13), (23, 25)),
    ],
)
def test_a_small_image_is_sampled_from_ub(target, mode, padding, image, points):
    class Sample(torch.nn.Module):
        def forward(self, x, grid):
            return torch.nn.functional.grid_sample(x, grid, mode, padding, False)

    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 9, *image), np.float32)
    grid = rng.uniform(-1.4, 1.4, (2, *points, len(image))).astype(np.float32)
    examples = [torch.tensor(x), torch.tensor(grid)]
    program = af.compile(Sample(), target, example_inputs=examples, cores=4)
    (found,) = program.run({"x": x, "grid": grid}).values()
    np.testing.assert_allclose(found, Sample()(*examples), atol=2e-5)
    assert any("slab" in kernel.source for kernel in program.kernels)
