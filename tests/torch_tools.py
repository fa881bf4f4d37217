"""Small torch modules, and eager PyTorch as their oracle."""

import numpy as np
import torch

import ascforge as af


class Module(torch.nn.Module):
    """`forward(module, x)` or `forward(module, x, y)` as a module. A plain tensor in `parts` is a buffer."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            if isinstance(part, torch.nn.Module | torch.nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, x, y=None):
        return self.function(self, x) if y is None else self.function(self, x, y)


def named(tensors):
    return dict(zip("xy", tensors, strict=False))


def assert_close(actual, expected, tolerance=1e-5):
    expected = expected.detach().numpy()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=10 * tolerance, atol=tolerance)


def assert_as_eager(module, *inputs, backend="sim"):
    """Of a module that returns a list."""
    outputs = af.compile(module, example_inputs=inputs).run(named(inputs), backend)
    for actual, expected in zip(outputs.values(), module(*inputs), strict=True):
        assert_close(actual, expected)
