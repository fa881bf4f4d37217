"""The limit holds for the kernels whose arithmetic is not one plain product of floats."""

import numpy as np
import pytest
from product_cases import conv
from program_tools import compiled

from ascforge.compiler.frontend.compositions import attention
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.timing import time_program


def typed(dtype, **shapes):
    return {name: TensorType(dtype, shape) for name, shape in shapes.items()}


def strided_chain(x):
    wide, narrow = (x.builder.const(np.ones((128, 128, size, size), np.float32)) for size in (3, 1))
    return conv(conv(x, wide, pads=1).op("relu"), narrow, strides=2)


WORK = {
    "a chain that skips rows": (strided_chain, typed(DType.F32, x=(2, 128, 64, 64))),
    "causal attention": (
        lambda q, k, v: attention(q, k, v, causal=True),
        typed(DType.F32, **dict.fromkeys("qkv", (1, 8, 512, 128))),
    ),
    "bytes": (
        lambda a, b: a.op("cube_matmul_i8", b),
        typed(DType.I8, a=(4096, 4096), b=(4096, 4096)),
    ),
    "a chain": (
        lambda x, a, b: x.op("matmul", a).op("relu").op("matmul", b),
        typed(DType.F32, x=(16384, 64), a=(64, 64), b=(64, 64)),
    ),
}


@pytest.mark.parametrize("part", ["Ascend910B4-1", "950pr"])
@pytest.mark.parametrize("name", WORK)
def test_no_product_beats_its_limit(name, part):
    function, inputs = WORK[name]
    shares = [time.share for time in time_program(compiled(function, part, **inputs).program)]
    assert 0.25 < max(shares) <= 1
