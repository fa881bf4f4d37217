"""Whole launches: control flow, buffers, the workspace, and cube cores paired with vector cores."""

from dataclasses import replace

import numpy as np
import pytest
from kernel_tools import SYNC, KernelBuilder, copy, event, handoff, ramp
from numpy.testing import assert_array_equal

from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError, KernelError
from ascforge.ir.expr import CORE, Var, chunks, less, minimum
from ascforge.ir.isa.arrange import Duplicate
from ascforge.ir.isa.base import Scalar
from ascforge.ir.isa.copies import DataCopy
from ascforge.ir.isa.sync import CrossCoreSetFlag, CrossCoreWaitFlag, SetFlag, WaitFlag
from ascforge.ir.isa.vector import Elementwise
from ascforge.ir.kernel import Comment, If, Let, Loop
from ascforge.ir.program import Role
from ascforge.ir.target import Memory, Pipe, Unit

F32 = DType.F32
STEP, TILE, SLOT, COUNT = map(Var, ("step", "tile", "slot", "count"))


def doubler(b, size, cores, extra=0):
    """The usual ping-pong over tiles of 16, dealt out in turn."""
    x, y = b.input("x", ramp(size)), b.tensor("y", F32, size)
    xs, ys = (b.buffer(name, F32, 16, slots=2, slot=SLOT) for name in ("xs", "ys"))
    free = [(event(name), slot) for name in ("V_MTE2", "MTE3_V") for slot in (0, 1)]
    body = (
        Let(TILE, CORE + STEP * cores),
        Let(SLOT, STEP % 2),
        Let(COUNT, minimum(16, size + extra - TILE * 16)),
        Comment("Add at model.py:3"),
        WaitFlag(event("V_MTE2"), SLOT),
        copy(xs, x[TILE * 16], COUNT),
        *handoff("MTE2_V", SLOT),
        WaitFlag(event("MTE3_V"), SLOT),
        Elementwise(ys, (xs, xs), "Add", 16),
        SetFlag(event("V_MTE2"), SLOT),
        *handoff("V_MTE3", SLOT),
        copy(y[TILE * 16], ys, COUNT),
        SetFlag(event("MTE3_V"), SLOT),
    )
    loop = Loop(STEP, chunks(chunks(size, 16) - CORE, cores), body)
    primed, drained = ([flag(*pair) for pair in free] for flag in (SetFlag, WaitFlag))
    return b.kernel(b.section(*primed, loop, *drained, cores=cores))


@pytest.mark.parametrize(("size", "cores"), [(301, 1), (301, 4), (301, 7), (35, 48), (256, 8)])
def test_tiles_with_a_tail_over_cores_with_unequal_shares(size, cores):
    b = KernelBuilder()
    (launch,) = b.launch(doubler(b, size, cores))
    assert_array_equal(launch.outputs["y"], 2 * ramp(size))
    assert_array_equal(launch.inputs["x"], ramp(size))
    tile = (size - 1) // 16
    assert launch.locate("y", size - 1) == f"core {tile % cores}, tile {tile}"


def test_a_fault_names_its_core_tile_loop_instruction_and_op():
    b = KernelBuilder()
    with pytest.raises(KernelError) as error:
        b.launch(doubler(b, 301, 4, extra=1))
    assert str(error.value) == (
        "kernel k, core 2, tile 18, step=4, DataCopyPad(xs <- x) for 'Add at model.py:3': "
        "bounds: it touches bytes 1152 to 1208 of x, which has 1204"
    )


def test_names_are_scoped_and_division_is_that_of_cpp():
    b = KernelBuilder()
    y, ub = b.tensor("y", F32, 4), b.buffer("ub", F32, 1)
    result = b.run(
        Let(COUNT, (CORE - 3) // 2),
        If(less(CORE, 2), (Let(COUNT, 100),)),
        Loop(STEP, COUNT, (copy(ub, y[99], 1),)),
        Duplicate(ub, (Scalar(COUNT, F32),), 1),
        SYNC,
        copy(y[CORE], ub, 1),
        cores=4,
    )
    assert_array_equal(result, [-1, -1, 0, 0])


def test_buffers_may_take_turns_with_the_same_bytes_but_not_share_them():
    b = KernelBuilder()
    out = b.wanted(F32, 8)
    first, second = (b.buffer(name, F32, 8, address=64) for name in ("first", "second"))
    fill_first, fill_second = (Duplicate(window, (Scalar(-2.0, F32),), 8) for window in (first, second))
    use_first, use_second = (Elementwise(out, (window,), "Abs", 8) for window in (first, second))
    assert_array_equal(b.compute(fill_first, use_first, fill_second, use_second), [2] * 8)
    with pytest.raises(KernelError, match=r"overlap: .*first, which was live when second was written"):
        b.compute(fill_first, fill_second, use_first)
    with pytest.raises(KernelError, match=r"junk: .*bytes of second that were not written"):
        b.compute(fill_first, use_second)


def relay(offset):
    """x goes to a and to b; then a, which must have survived, goes to y."""
    b = KernelBuilder()
    x, y, ub = b.input("x", ramp(8)), b.tensor("y", F32, 8), b.buffer("ub", F32, 8)
    first, second = b.tensor("a", F32, 8, Role.WORKSPACE), b.tensor("b", F32, 8, Role.WORKSPACE, offset)
    kernels = [
        b.kernel(b.section(copy(ub, src, 8), SYNC, copy(dst, ub, 8)), reads=(src.name,), writes=(dst.name,))
        for dst, src in ((first, x), (second, x), (y, first))
    ]
    return b.launch(*kernels)[-1].outputs["y"]


def test_a_workspace_tensor_dies_when_its_bytes_are_reused():
    assert_array_equal(relay(32), ramp(8))
    with pytest.raises(KernelError, match="overlap: a is still live, but b is written over it"):
        relay(28)


def test_too_much_memory_is_refused_before_anything_is_allocated():
    b = KernelBuilder()
    b.tensor("y", F32, 2**32)
    with pytest.raises(AscforgeError, match=r"needs 16\.0 GiB .* at most 4 GiB"):
        b.run()


def test_an_input_of_the_wrong_type_is_refused():
    b = KernelBuilder()
    b.input("x", ramp(8))
    b.inputs["x"] = ramp(9)
    with pytest.raises(AscforgeError, match=r"input 'x' is float32\[9\]; pass f32\[8\]"):
        b.run()


def test_a_cube_core_has_three_ids_for_m_mte1():
    b = KernelBuilder()
    assert b.launch(b.kernel(b.section(*handoff("M_MTE1", 2), *handoff("MTE1_M", 5), unit=Unit.CUBE)))
    for name, index in (("M_MTE1", 3), ("MTE1_M", 6)):
        with pytest.raises(KernelError, match="event id"):
            b.launch(b.kernel(b.section(*handoff(name, index), unit=Unit.CUBE)))


def ring_kernel(b, drop=None):
    """Each vector core passes rows through a ring of two, where its cube core reads them.

    Clusters take different numbers of rows, so that the batches of both sections split.
    """
    x, ring = b.input("x", ramp(8)), b.tensor("ring", F32, 3 * 2 * 16, Role.WORKSPACE)
    y, ub, l1 = b.tensor("y", F32, 6 * 8), b.buffer("ub", F32, 8), b.buffer("l1", F32, 16, Memory.L1)

    flags = {
        "filled": (CrossCoreSetFlag(Pipe.MTE3, 0), CrossCoreWaitFlag(0)),
        "freed": (CrossCoreSetFlag(Pipe.MTE2, 1), CrossCoreWaitFlag(1)),
    }
    (fill, await_fill), (free, await_free) = (
        (Comment(""), Comment("")) if name == drop else pair for name, pair in flags.items()
    )
    take = (await_fill, DataCopy(l1, ring[(CORE * 2 + STEP % 2) * 16], 16), free, SYNC)
    cube = b.section(free, free, Loop(STEP, 3 + CORE, take), cores=3, unit=Unit.CUBE)
    mine = ring[(CORE // 2 * 2 + STEP % 2) * 16 + CORE % 2 * 8]
    give = (await_free, copy(mine, ub, 8), fill, SYNC)
    last = (await_free, await_free, copy(ub, ring[CORE // 2 * 32 + (1 - CORE % 2) * 8], 8), SYNC)
    body = (copy(ub, x, 8), SYNC, Loop(STEP, 3 + CORE // 2, give), *last, copy(y[CORE * 8], ub, 8))
    return b.kernel(cube, b.section(*body, cores=6), scratch=("ring",))


def test_cross_core_flags_order_a_ring():
    b = KernelBuilder()
    (launch,) = b.launch(ring_kernel(b))
    assert list(launch.outputs) == ["y"]
    assert_array_equal(launch.outputs["y"], np.tile(ramp(8), 6))
    assert launch.locate("y", 47) == "vector core 5"


@pytest.mark.parametrize("flag", ["filled", "freed"])
def test_a_ring_without_one_of_its_flags_races(flag):
    b = KernelBuilder()
    with pytest.raises(KernelError, match=r"race: .* of ring, .*nothing orders the two cores"):
        b.launch(ring_kernel(b, drop=flag))


def test_a_vector_core_that_never_signals_deadlocks_its_cube_core():
    b = KernelBuilder()
    kernel = ring_kernel(b)
    cube, vector = kernel.sections
    vector = replace(vector, body=(If(less(CORE, 5), vector.body),))
    with pytest.raises(KernelError, match=r"cube core 2, .*deadlock: it waits for cross-core flag 0"):
        b.launch(replace(kernel, sections=(cube, vector)))
