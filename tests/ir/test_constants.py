"""Folding: deferred, a block at a time, and the same on every CPU."""

import hashlib
import os
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest

from ascforge.ir.builder import Builder
from ascforge.ir.constants import Deferred, blocks
from ascforge.ir.dtypes import DType

RNG = np.random.default_rng(0)


def test_blocks_join_to_what_numpy_computes():
    weight, scale = RNG.standard_normal((1100, 1001), np.float32), RNG.standard_normal(1100, np.float32)
    builder = Builder()
    folded = (builder.const(weight).transpose((1, 0)) * builder.const(scale)).cast(DType.F16)
    parts = list(blocks(folded.node.data))
    assert isinstance(folded.node.data, Deferred) and len(parts) > 1
    wanted = (weight.T * scale).astype(np.float16)
    assert b"".join(part.tobytes() for part in parts) == folded.constant.tobytes() == wanted.tobytes()


def test_the_same_steps_on_the_same_memory_are_one_constant():
    weight, builder = RNG.standard_normal((64, 65), np.float32), Builder()
    first, second = (builder.const(weight[:]).transpose((1, 0)).pad([(0, 0), (0, 3)]) for _ in range(2))
    assert first.node is second.node
    assert first.node is not builder.const(weight).transpose((1, 0)).pad([(0, 0), (0, 3)], 1).node


def test_a_splat_is_known_without_reading():
    builder = Builder()
    assert builder.const(2.5, DType.F32).broadcast((4096, 64)).transpose((1, 0)).node.splat == 2.5
    assert builder.const(np.ones(4096, np.float32)).node.splat is None


def test_a_long_chain_of_folds_stays_cheap():
    x = Builder().const(np.ones(2048, np.float32))
    for _ in range(1500):
        x = (x + x) * 0.5
    assert (x.constant == 1).all()


def test_a_folded_product_is_the_exact_sum_whatever_the_order():
    angles = 2 * np.pi * np.outer(np.arange(8), np.arange(96)) / 96
    a, b = np.cos(angles).astype(np.float32), np.sin(angles.T).astype(np.float32)  # all sums cancel

    def folded(order):
        builder = Builder()
        return builder.const(a[:, order]).op("matmul", builder.const(b[order])).constant

    exact = [
        [float(sum(Fraction(float(x)) * Fraction(float(y)) for x, y in zip(u, v, strict=True))) for v in b.T]
        for u in a
    ]
    np.testing.assert_allclose(folded(np.arange(96)), exact, rtol=1e-6, atol=1e-18)
    assert folded(np.arange(96)).tobytes() == folded(RNG.permutation(96)).tobytes()


FOLD_TABLES = """
import sys, numpy as np, onnx.parser
from ascforge.compiler.frontend.onnx import import_onnx
ops = "Cos Sin Exp Log Tanh Sigmoid Softmax Softplus Gelu Atan Asin Acos Sinh Cosh Tan".split()
body = " ".join(f"{op}_y = {op}(x)" for op in ops)
model = onnx.parser.parse_model(f'''<ir_version: 10, opset_import: ["" : 20]>
    g () => ({", ".join(f"{op}_y" for op in ops)}, power, product)
    <float a = {{0.001}}, float b = {{0.9995}}, float c = {{0.001}}, int64[2] s = {{27, 37}}>
    {{ x = Range(a, b, c) {body} power = Pow(x, x) m = Reshape(x, s) product = Gemm<transB = 1>(m, m) }}''')
for name, node in import_onnx(model).outputs.items():
    print(name, node.constant.tobytes().hex())
"""


@pytest.mark.skipif(
    not np._core._multiarray_umath.__cpu_features__.get("X86_V3"),
    reason="needs an x86 with AVX2 to switch off",
)
def test_folded_tables_do_not_depend_on_the_cpu():
    def digests(**env):
        text = subprocess.check_output([sys.executable, "-c", FOLD_TABLES], env=os.environ | env)
        return {line.split()[0]: hashlib.sha256(line).hexdigest() for line in text.splitlines()}

    older = {
        "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
        "OPENBLAS_CORETYPE": "NEHALEM",
    }
    here = digests()
    assert len(here) == 17 and here == digests(**older)
