"""Long sums with few results are shared out between the cores, and still give the same numbers."""

import pytest
from graph_tools import graph_of, normal
from program_tools import checked, compiled

from ascforge.compiler.passes.split_products import split_products
from ascforge.compiler.passes.split_reductions import split_reductions
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.target import find_target

A2 = find_target("a2")


def shapes_of(graph, op):
    return [node.shape for node in graph.nodes if node.op == op]


@pytest.mark.parametrize(
    ("shape", "axes", "sums"),
    [
        ((4_800_000,), (0,), [(48, 1), (1, 1)]),
        ((4_800_023,), (0,), [(48, 1), (1, 1)]),
        ((9600, 256), (0,), [(48, 1, 256), (1, 1, 256)]),
        ((9601, 256), (0,), [(1, 256)]),
        ((96, 4, 4096), (0, 2), [(12, 1, 4, 1), (1, 1, 4, 1)]),
        ((96, 64, 4096), (0, 2), [(1, 64, 1)]),
        ((512, 64), (0,), [(1, 64)]),
    ],
)
def test_which_reductions_are_split(shape, axes, sums):
    graph = graph_of(lambda x: x.reduce("sum", axes), x=TensorType(DType.F32, shape))
    assert shapes_of(split_reductions(graph, A2), "reduce_sum") == sums


@pytest.mark.parametrize("shape", [(2400, 130), (30_011, 5)])
@pytest.mark.parametrize("kind", ["sum", "max"])
def test_a_split_reduction_beside_another_reader(shape, kind):
    def model(x):
        y = x.op("abs") - 3
        return y * 2, y.reduce(kind, [0])

    assert len(checked(model, x=normal(*shape)).kernels) > 1


def test_partial_sums_share_a_kernel_with_the_other_readers_of_their_terms():
    def model(x):
        y = x.op("exp")
        return y.reduce("sum", [0]), y * 2, (y * y).reduce("sum", [0])

    x = TensorType(DType.F32, (9600, 256))
    first, last = compiled(model, x=x).program.kernels
    assert (len(first.params), len(last.params)) == (4, 4)


@pytest.mark.parametrize(
    ("m", "k", "n", "split"),
    [(64, 65536, 64, True), (64, 65537, 64, False), (64, 1024, 64, False), (2048, 65536, 2048, False)],
)
def test_which_products_are_split(m, k, n, split):
    a, b = TensorType(DType.F16, (m, k)), TensorType(DType.F16, (k, n))
    graph = graph_of(lambda a, b: a.op("cube_matmul", b, dtype=DType.F16), a=a, b=b)
    assert bool(shapes_of(split_products(graph, A2), "reduce_sum")) == split


@pytest.mark.parametrize("target", ["a2", "950pr"])
@pytest.mark.parametrize(
    ("a", "b", "flip", "dtype"),
    [
        ((1, 24576), (24576, 10), False, DType.F16),
        ((2, 17, 24576), (24576, 32), False, DType.BF16),
        ((24576, 32), (24576, 20), True, DType.F32),
    ],
)
def test_a_split_product_with_its_bias(target, a, b, flip, dtype):
    def model(a, b):
        product = (a.transpose((1, 0)) if flip else a).op("matmul", b)
        return product + a.builder.const(normal(b.shape[-1], dtype=dtype))

    program = checked(model, target, a=normal(*a, dtype=dtype), b=normal(*b, dtype=dtype))
    assert any(node.op == "reduce_sum" for kernel in program.kernels for node in kernel.reference.nodes)
