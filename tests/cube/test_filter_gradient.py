"""A convolution's weight gradient reads its patches in place."""

import numpy as np
import pytest

import ascforge as af
from ascforge.compiler.passes import layout
from ascforge.ir.ops import filter_gradient

torch = pytest.importorskip("torch")


def gradient_program(x_shape, w_shape, g_shape, pads, dilations, groups, target):
    @af.jit
    def gradient(x: af.Tensor(x_shape, af.DT_FP32), g: af.Tensor(g_shape, af.DT_FP32)):
        def energy(w):
            return (af.conv(x, w, None, [1] * len(dilations), pads, dilations, groups=groups) * g).sum()

        return af.grad(energy)(af.zeros(w_shape, dtype=af.DT_FP32))

    return af.compile(gradient, target)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "pads", "dilations", "groups", "target"),
    [
        ([2, 17, 4, 7, 9], [5, 17, 3, 3, 3], [1] * 6, [1, 1, 1], 1, "a2"),
        ([2, 32, 11, 13], [6, 16, 3, 2], [2, 0, 1, 3], [2, 3], 2, "950pr"),
        ([9, 16, 9, 10], [4, 16, 2, 3], [0, 1, 3, 3], [1, 1], 1, "a2"),
        ([9, 16, 5, 9], [4, 16, 9, 3], [4, 4, 1, 1], [1, 1], 1, "a2"),
        ([3, 16, 41], [7, 16, 4], [5, 0], [2], 1, "a2"),
    ],
)
def test_shifted_products_give_pytorchs_gradient(
    monkeypatch, x_shape, w_shape, pads, dilations, groups, target
):
    monkeypatch.setattr(filter_gradient, "_MANY_PATCH_ELEMENTS", 0)
    shifted, calls = filter_gradient._by_shifts, []
    monkeypatch.setattr(filter_gradient, "_by_shifts", lambda *args: calls.append(1) or shifted(*args))
    torch.manual_seed(0)
    x, w = torch.randn(x_shape), torch.zeros(w_shape, requires_grad=True)
    padded = torch.nn.functional.pad(x, np.reshape(pads, (-1, 2))[::-1].ravel().tolist())
    y = getattr(torch, f"conv{len(dilations)}d")(padded, w, dilation=dilations, groups=groups)
    y.backward(g := torch.randn(y.shape))
    program = gradient_program(x_shape, w_shape, list(g.shape), pads, dilations, groups, target)
    (found,) = program.run({"x": x.numpy(), "g": g.numpy()}).values()
    assert calls
    np.testing.assert_allclose(found, w.grad.numpy(), atol=2e-4)


def test_no_kernel_writes_the_patches_out():
    shape = [2, 32, 64, 64]
    program = gradient_program(shape, [32, 32, 5, 5], shape, [2] * 4, [1, 1], 1, "a2")
    assert max(kernel.footprint_bytes for kernel in program.kernels) < 5 * 4 * np.prod(shape)


def test_an_operand_whose_rows_lie_too_far_apart_for_one_copy_is_transposed(monkeypatch):
    monkeypatch.setattr(layout, "MAX_PITCH", 500)
    monkeypatch.setattr(layout, "_MANY_USES", 64)
    a, b = torch.randn(24, 608), torch.randn(608, 80)
    jitted = af.jit(lambda a, b: af.relu(a) @ b, fuse=False)
    assert len(jitted.compile(a, b).kernels) == 3
    np.testing.assert_allclose(jitted(a, b), a.relu() @ b, atol=2e-4)
