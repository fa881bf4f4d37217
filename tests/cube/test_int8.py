"""Products of bytes on the cube, against NumPy and onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from host_tools import TARGETS, needs_compiler
from onnx_tools import assert_outputs, one_node

import ascforge as af
from ascforge.ir.errors import AscforgeError

I8, U8 = np.int8, np.uint8
BACKENDS = ("sim", pytest.param("host", marks=needs_compiler))


def codes(dtype, *shape, low=None, high=None):
    limits = np.iinfo(dtype)
    rng = np.random.default_rng([len(shape), *shape, limits.max])
    return rng.integers(low or limits.min, high or limits.max + 1, shape, dtype)


def scales(*shape):
    return np.random.default_rng(shape).uniform(0.01, 0.02, shape).astype(np.float32)


def on_cube(model, target):
    program = af.compile(model, target)
    assert any(kernel.unit != "vector" for kernel in program.kernels)
    return program


def from_onnxruntime(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


MATMULS = {
    "ragged": (codes(I8, 37, 70), codes(I8, 70, 41), None, None, (1,)),
    "one row": (codes(U8, 1, 1100), codes(I8, 1100, 48), U8(3), None, (1, 2)),
    "a vector": (codes(U8, 45), codes(U8, 2, 45, 20), U8(200), U8(7), ()),
    "zero points by row and column": (
        codes(U8, 20, 33),
        codes(U8, 33, 17),
        codes(U8, 20),
        codes(U8, 17),
        (1,),
    ),
    "run-time weights": (codes(I8, 2, 3, 18, 48), codes(U8, 3, 48, 32), I8(-128), U8(255), (2, 3)),
    "sums beyond f32": (codes(U8, 17, 4099, low=240), codes(U8, 4099, 16, low=240), None, None, (1,)),
    "split along K": (codes(I8, 16, 32768), codes(I8, 32768, 16), I8(5), None, (1, 2)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", MATMULS)
def test_matmul_integer_is_exact(case, target):
    a, b, a_zero, b_zero, fixed = MATMULS[case]
    model, feed = one_node("MatMulInteger", a, b, a_zero, b_zero, fixed=fixed)
    left = a.astype(np.int64) - (0 if a_zero is None else a_zero[:, None] if a_zero.ndim else a_zero)
    right = b.astype(np.int64) - (0 if b_zero is None else b_zero)
    np.testing.assert_array_equal(on_cube(model, target).run(feed)["y0"], left @ right)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("target", TARGETS)
def test_a_requantised_matmul_is_one_kernel(target, backend):
    operands = (codes(I8, 70, 200), scales(), I8(-9), codes(I8, 200, 48, low=-63, high=64), scales(48))
    model, feed = one_node(
        "QLinearMatMul", *operands, np.zeros(48, I8), np.float32(0.25), I8(4), fixed=range(1, 8)
    )
    program = on_cube(model, target)
    assert len(program.kernels) == 1
    assert_outputs(list(program.run(feed, backend).values()), from_onnxruntime(model, feed))


def test_a_zero_point_may_not_vary_along_the_sum():
    model, _ = one_node("MatMulInteger", codes(U8, 4, 8), codes(U8, 8, 4), codes(U8, 4, 8))
    with pytest.raises(AscforgeError, match=r"zero point of shape \[4, 8\] varies along an axis"):
        af.compile(model)
