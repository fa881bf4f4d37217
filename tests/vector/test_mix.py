"""Vector work as the prologue and epilogue of a cube kernel."""

import gc
import weakref

import pytest
from graph_tools import normal
from program_tools import checked, compiled

from ascforge.ir.dtypes import DType
from ascforge.ir.isa.sync import CrossCoreWaitFlag
from ascforge.ir.kernel import instructions
from ascforge.ir.program import Role


def conv(x, outputs, size, groups=1, stride=1):
    w = x.builder.const(normal(outputs, x.shape[1] // groups, size, size, dtype=x.dtype))
    pads = ((size // 2, size // 2),) * 2
    return x.op("conv", w, strides=(stride, stride), dilations=(1, 1), pads=pads, groups=groups)


def prelu(x):
    return x.op("prelu", x.builder.const(normal(x.shape[1], 1, 1, dtype=x.dtype)))


def pool(x):
    return x.op("max_pool", sizes=(2, 2), strides=(2, 2), dilations=(1, 1), pads=((0, 1), (0, 1)))


def channels_last(block):
    return lambda x: block(x.transpose((0, 3, 1, 2))).transpose((0, 2, 3, 1))


BLOCKS = {
    "edge transposes": lambda x: prelu(conv(x, 10, 3)),
    "depthwise then 1x1": channels_last(lambda x: prelu(conv(conv(x, 24, 3, groups=24), 24, 1) + x)),
    "pool then strided conv": channels_last(lambda x: prelu(conv(pool(prelu(x)), 20, 3, stride=2))),
}


@pytest.mark.parametrize(("target", "cores"), [("a2", None), ("a2", 6), ("950pr", 6)])
@pytest.mark.parametrize("dtype", [DType.F32, DType.F16])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_one_mix_kernel(name, dtype, target, cores):
    program = checked(BLOCKS[name], target, cores, x=normal(3, 3, 13, 24, dtype=dtype))
    assert [kernel.unit for kernel in program.kernels] == ["mix"]


@pytest.mark.parametrize("target", ["a2", "950pr"])
def test_the_ring_stays_small_and_is_handed_back(target):
    def layer(x, w, slope):
        return x.op("matmul", w).op("prelu", slope)

    program = checked(layer, target, x=normal(45_000, 40), w=normal(40, 48), slope=normal(48))
    (kernel,) = program.kernels
    assert program.arena_bytes(Role.WORKSPACE) < 45_000 * 48 * 4 / 2
    assert any(isinstance(i, CrossCoreWaitFlag) for i in instructions(kernel.sections[0].body))


def test_a_row_reduction_follows_a_matmul():
    def attention(q, k):
        return q.op("matmul", k.transpose((0, 2, 1))).op("softmax", axes=(2,))

    assert len(checked(attention, q=normal(4, 48, 32), k=normal(4, 48, 32, seed=1)).kernels) == 1


def test_one_vector_core_is_too_few_for_a_pair():
    program = checked(BLOCKS["edge transposes"], cores=1, x=normal(1, 3, 8, 8))
    assert "mix" not in [kernel.unit for kernel in program.kernels]
    assert any("two vector cores" in refusal.reason for refusal in program.refusals)


@pytest.mark.parametrize("height", [2, 3, 4, 5, 7])
def test_a_block_that_can_span_the_whole_image_stays_in_its_slot(height):
    program = checked(lambda x: conv(x.op("exp"), 5, 5), x=normal(2, 3, height, 20))
    assert [kernel.unit for kernel in program.kernels] == ["mix"]


def test_a_tile_is_no_wider_than_the_bias_table():
    def layer(x):
        w, bias, slope = (x.builder.const(normal(*shape)) for shape in ((32, 400), (400,), (400,)))
        return (x.op("abs").op("matmul", w) + bias).op("prelu", slope)

    program = checked(layer, "a2", 4, x=normal(300, 32))
    assert [kernel.unit for kernel in program.kernels] == ["mix"]


def test_a_finished_mix_kernel_does_not_keep_its_weights_alive():
    stages = compiled(BLOCKS["edge transposes"], x=normal(1, 3, 8, 8))
    weights = [weakref.ref(node) for node in stages.fused.graph.nodes if node.constant is not None]
    assert weights
    del stages
    gc.collect()
    assert not any(weight() for weight in weights)
