"""Modelled times against the vendor's published kernels. The model is deterministic, so nothing is timed."""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from program_tools import compiled

from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.timing import time_program, unroll

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from calibration.rows import find_row, rebuild

MARGINS = {
    "add-a2-case6": 1.10,
    "add-950-case5": 1.10,
    "matmul-api-a2-case8": 1.10,
    "matmul-api-950pr-case8": 1.10,
    "pto-conv2d-a3-c128": 1.25,
    "pto-conv2d-a3-c512": 1.25,
    "pto-conv2d-a3-c640": 1.25,
}
BEHIND = {
    "add-a2-case6": "0.6% behind; the published tile needs the UB that we leave reserved",
}


def f16(*shape):
    return TensorType(DType.F16, shape)


def conv(x, filters):
    w = x.builder.const(np.zeros((filters, x.shape[1], 3, 3), np.float16))
    return x.op("conv", w, strides=(1, 1), dilations=(1, 1), pads=((1, 1), (1, 1)), groups=1)


def model_of(row):
    """The row's work, in the layout nearest to its own: [N, K] on the right, and channels-last images."""
    setup = row.setup
    if row.builder == "add":
        return lambda a, b: a + b, dict.fromkeys("ab", f16(*setup["shape"]))
    if row.builder == "matmul":
        m, n, k = setup["shape"]
        return lambda a, b: a.op("matmul", b.transpose((1, 0))), {"a": f16(m, k), "b": f16(n, k)}
    batch, blocks, height, width = setup["image"]
    image = f16(batch, height, width, 16 * blocks)
    return lambda x: conv(x.move_axis(3, 1), setup["filters"]).move_axis(1, 3), {"x": image}


def modelled_us(function, target, inputs):
    return sum(time.estimated_us for time in time_program(compiled(function, target, **inputs).program))


@cache
def our_us(id):
    row = find_row(id)
    function, inputs = model_of(row)
    return modelled_us(function, row.target, inputs)


@pytest.mark.parametrize("id", MARGINS)
def test_within_the_margin_of_the_published_time(id):
    assert our_us(id) <= MARGINS[id] * find_row(id).time_us


@pytest.mark.parametrize(
    "id",
    [
        pytest.param(id, marks=pytest.mark.xfail(id in BEHIND, reason=BEHIND.get(id, ""), strict=True))
        for id in MARGINS
    ],
)
def test_no_slower_than_the_published_schedule_under_the_same_model(id):
    assert our_us(id) <= rebuild(find_row(id)).time().estimated_us


@pytest.mark.parametrize("id", ["matmul-api-a2-case8", "matmul-api-950pr-case8"])
def test_a_row_major_right_operand_is_as_fast(id):
    row = find_row(id)
    ours = modelled_us(lambda a, b: a.op("matmul", b), row.target, dict.fromkeys("ab", f16(8192, 8192)))
    assert ours <= min(MARGINS[id] * row.time_us, rebuild(row).time().estimated_us)


@pytest.mark.parametrize("id", [id for id in MARGINS if "conv" in id])
def test_the_transposes_of_a_channels_first_convolution_stay_within_the_margin(id):
    row = find_row(id)
    batch, blocks, height, width = row.setup["image"]
    inputs = {"x": f16(batch, 16 * blocks, height, width)}
    assert (
        modelled_us(lambda x: conv(x, row.setup["filters"]), row.target, inputs) <= MARGINS[id] * row.time_us
    )


@pytest.mark.parametrize("height", [7, 13, 15, 19])
def test_short_tiles_that_come_round_are_timed_at_their_share(height, monkeypatch):
    def function(x):
        return conv(x.move_axis(3, 1), 7680).move_axis(1, 3)

    program = compiled(function, "a3", x=f16(4, height, 128, 640)).program
    (quick,) = time_program(program)
    monkeypatch.setattr(unroll, "_CYCLE_TRIPS", 6000)  # a window longer than the loop, so all is played
    assert quick.estimated_us == pytest.approx(time_program(program)[0].estimated_us, rel=0.01)
    assert quick.limit_us <= quick.estimated_us
