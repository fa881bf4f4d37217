"""Sizes at which a field of a call runs out, and hazards that only a chip would show."""

import gc
import weakref

import numpy as np
import pytest
from graph_tools import normal
from program_tools import checked, compiled

from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.graph import Origin
from ascforge.ir.isa.arrange import CreateVecIndex, Gather
from ascforge.ir.isa.copies import DataCopyPad
from ascforge.ir.isa.sync import Event, PipeBarrier, WaitFlag
from ascforge.ir.isa.vector import Elementwise
from ascforge.ir.kernel import Loop, instructions
from ascforge.ir.target import Pipe


def tiled(tile, function):
    def with_tile(*values):
        with values[0].builder.at(Origin("block", "model.py:3", tile=tile)):
            return function(*values)

    return with_tile


def only_section(program):
    (kernel,) = program.kernels
    (section,) = kernel.sections
    return section


def calls(program, kind):
    return [call for call in instructions(only_section(program).body) if isinstance(call, kind)]


def test_a_gather_on_a2_stays_within_255_repeats():
    def pool(x):
        taps = x.op("window", axes=(0,), sizes=(128,), strides=(2,), dilations=(3,))
        return taps.transpose([1, 0]).op("abs").reduce("max", [0])

    program = checked(tiled((128, 130), pool), x=normal(640))
    assert [call.count for call in calls(program, Gather)] == [255 * 64, 128 * 136 - 255 * 64]


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.I8], ids=str)
@pytest.mark.parametrize(("tile", "step"), [((1, 8400), 8), ((64, 80), 16)], ids=str)
def test_a_16_bit_gather_on_950_stays_within_its_reach(tile, step, dtype):
    x = (normal(tile[0], tile[1] * step + 3) * 9).astype(dtype.numpy)
    checked(tiled(tile, lambda x: x.slice(1, 0, tile[1], step).cast(DType.F32)), "950pr", x=x)


def test_a_store_never_needs_a_gap_beyond_32_bits():
    types = {"x": TensorType(DType.F32, (2, 2**31)), "bias": TensorType(DType.F32, (2**31,))}
    program = compiled(tiled((2, 4096), lambda x, bias: x + bias), **types).program
    assert {(call.src_gap, call.dst_gap) for call in calls(program, DataCopyPad)} == {(0, 0)}


def test_each_trip_of_an_accumulating_loop_waits_for_the_last():
    program = checked(lambda x: x.broadcast((1024, 2048)).reduce("sum", [0]), cores=1, x=normal(1, 2048))
    (loop,) = (s for s in only_section(program).body if isinstance(s, Loop) and s.var.name == "part")
    assert [type(call) for call in instructions(loop.body)] == [PipeBarrier, Elementwise]


def test_an_index_seed_waits_only_for_bytes_that_were_in_use():
    def shuffle(x, y):
        return x.transpose([1, 0]) + y.slice(1, 0, 40, 3).pad([(0, 0), (3, 5)])

    section = only_section(checked(tiled((40, 48), shuffle), x=normal(48, 40), y=normal(40, 120)))
    touched, seeds, previous = [], [], None
    for call in instructions(section.body):
        if isinstance(call, CreateVecIndex):
            seed = section.buffers[call.dst.name]
            reused = any(
                b.address < seed.address + seed.nbytes and seed.address < b.address + b.nbytes
                for b in touched
            )
            seeds.append((reused, previous == WaitFlag(Event(Pipe.V, Pipe.S), 0)))
        touched += [section.buffers[w.name] for w in call.writes if w.name in section.buffers]
        previous = previous if isinstance(call, PipeBarrier) else call
    assert set(seeds) == {(False, False), (True, True)}


def test_a_finished_compilation_does_not_keep_its_weights_alive():
    stages = compiled(lambda x: x * x.builder.const(np.arange(1237, dtype=np.float32)), x=normal(11, 1237))
    (weight,) = (weakref.ref(node) for node in stages.fused.graph.nodes if node.constant is not None)
    del stages
    gc.collect()
    assert weight() is None


def test_a_tensor_that_grows_by_many_concats_is_built_in_stages():
    def grow(x):
        y = x
        for _ in range(12):
            y = y.op("concat", x, -x, x, axis=1)
        return y

    program = checked(grow, x=normal(1, 8))
    assert any("over 32 parts" in refusal.reason for refusal in program.refusals)
