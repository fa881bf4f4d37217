"""Large everyday ops stay near their limit in the time model, which is deterministic."""

import numpy as np
import pytest
from product_cases import conv
from program_tools import compiled

from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.timing import time_program


def f16(*shape):
    return TensorType(DType.F16, shape)


def filtered(*shape, **options):
    return lambda x: conv(x, x.builder.const(np.ones(shape, np.float16)), **options)


WORK = {
    "transpose": (lambda x: x.transpose((1, 0)), f16(4096, 4096)),
    "column sums": (lambda x: x.reduce("sum", [0]), f16(65536, 512)),
    "a long summed axis": (lambda x: x.transpose((1, 0)).op("matmul", x.slice(1, 0, 64)), f16(262144, 128)),
    "sequence-first rows": (
        lambda x: x.transpose((1, 0, 2)).op("matmul", x.builder.const(np.ones((768, 2304), np.float16))),
        f16(8, 512, 768),
    ),
    "short 1-D images": (filtered(256, 256, 3, pads=1), f16(256, 256, 20)),
    "patch embedding": (filtered(768, 3, 16, 16, strides=16), f16(32, 3, 224, 224)),
}


@pytest.mark.parametrize("target", ["a2", "950pr"])
@pytest.mark.parametrize("name", WORK)
def test_within_twice_the_limit(name, target):
    function, x = WORK[name]
    times = time_program(compiled(function, target, x=x).program)
    assert sum(time.estimated_us for time in times) <= 2 * sum(time.limit_us for time in times)


def test_a_channels_first_pointwise_convolution_keeps_its_activation():
    def model(x):
        return filtered(256, 64, 1, 1)(x).op("maximum", 0)

    assert len(compiled(model, x=f16(8, 64, 56, 56)).program.kernels) == 1
