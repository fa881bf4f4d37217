from dataclasses import replace

import numpy as np
import pytest
from cube_tools import check_products, cube_plans, edited, program_of
from graph_tools import graph_of, normal
from product_cases import CASES, conv

from ascforge.codegen.emit import emit_kernel
from ascforge.compiler.passes.decompose import decompose
from ascforge.compiler.tiling.blocking import candidates, fill_tile, neighbours
from ascforge.compiler.tiling.plan import PlanError
from ascforge.compiler.tiling.product import describe
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.errors import KernelError
from ascforge.ir.isa.cube import Fixpipe, Mmad
from ascforge.ir.isa.cube_loads import Load3D, Nd2Nz
from ascforge.ir.isa.sync import PipeBarrier
from ascforge.ir.target import find_target
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.sim import run_sim

A2, A950 = find_target("a2"), find_target("950pr")
both_architectures = pytest.mark.parametrize("target", [A2, A950], ids=["a2", "950"])


def matmul_case(a, b, dtype=DType.F32):
    inputs = {"a": normal(*a, dtype=dtype), "b": normal(*b, dtype=dtype, seed=1)}
    return graph_of(lambda a, b: a.op("matmul", b), **inputs), inputs


def conv_case(x, w, dtype=DType.F32, **options):
    """`x` is channels-last."""

    def model(x):
        y = conv(x.move_axis(3, 1), x.builder.const(normal(*w), dtype), **options)
        return y + x.builder.const(normal(w[0], 1, 1), dtype)

    inputs = {"x": normal(*x, dtype=dtype)}
    return graph_of(model, **inputs), inputs


def source(graph, target):
    program = program_of(cube_plans(graph, target)[1][0], target)
    return emit_kernel(program.kernels[0], program)


@both_architectures
@pytest.mark.parametrize("case", CASES)
def test_random_products(case, target):
    ran = sum(len(check_products(*case(seed), target.limited([1, 3, None][seed % 3]))) for seed in range(60))
    assert ran > 40


@both_architectures
@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        pytest.param((1, 9000), (9000, 48), DType.F16, id="gemv"),
        pytest.param((3, 1, 70), (3, 70, 20), DType.F32, id="batched gemv"),
        pytest.param((257, 64), (64, 32), DType.BF16, id="one row over"),
        pytest.param((5, 70000), (70000, 16), DType.F16, id="k beyond a pitch"),
        pytest.param((20, 30), (30, 70000), DType.F16, id="n beyond a pitch"),
        pytest.param((600, 1100), (1100, 520), DType.F16, id="full buffers"),
    ],
)
def test_extreme_matmuls(a, b, dtype, target):
    assert check_products(*matmul_case(a, b, dtype), target.limited(2))


@both_architectures
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        pytest.param((1, 64, 64, 3), (64, 3, 7, 7), {"strides": 2, "pads": 3}, id="stem"),
        pytest.param((1, 4, 2049, 8), (16, 8, 3, 3), {"pads": 1}, id="wide"),
        pytest.param((1, 257, 1, 8), (16, 8, 3, 1), {"pads": ((1, 1), (0, 0))}, id="narrow"),
        pytest.param((1, 3, 3, 8200), (16, 8200, 3, 3), {"pads": 1}, id="deep"),
        pytest.param((1, 65, 65, 8), (16, 8, 3, 3), {"pads": 36, "dilations": 36}, id="atrous"),
        pytest.param((1, 62, 62, 8), (16, 8, 14, 16), {"pads": 13, "dilations": 4}, id="largest window"),
        pytest.param((2, 7, 7, 256), (300, 256, 3, 3), {"pads": 1}, id="many filters"),
    ],
)
def test_extreme_convolutions(x, w, options, target):
    assert check_products(*conv_case(x, w, **options), target.limited(2))


@both_architectures
@pytest.mark.parametrize(
    "case",
    [
        lambda: matmul_case((150, 300), (300, 270)),
        lambda: conv_case((2, 9, 37, 70), (140, 70, 3, 2), DType.F16, pads=1, strides=(2, 1)),
    ],
)
def test_every_candidate_blocking_gives_the_same_result(case, target):
    (plan,) = cube_plans(case()[0], target)[1]
    inputs = {f"x{i}": np.round(normal(*node.shape, dtype=node.dtype)) for i, node in enumerate(plan.reads)}
    results, (product,) = [], plan.work.products
    for blocking in dict.fromkeys(
        (*candidates(product, target), *neighbours(product, *plan.tiling.blockings, target))
    ):
        program = program_of(plan.tiled(blockings=(blocking,), cores=7, panel=0), target)
        results.append(collect_outputs(program, run_sim(program, inputs))["y"])
    assert len(results) > 10
    for result in results:
        np.testing.assert_array_equal(result, results[0])


@both_architectures
@pytest.mark.parametrize("panel", [1, 2, 3])
def test_panels_only_change_the_order_of_the_tiles(panel, target):
    graph, _ = conv_case((2, 9, 11, 20), (96, 10, 3, 3), pads=1, groups=2)
    (plan,) = cube_plans(graph, target)[1]
    inputs = {f"x{i}": normal(*node.shape) for i, node in enumerate(plan.reads)}
    plain = fill_tile(*plan.work.products, 4, 11, 32, target)
    programs = [
        program_of(plan.tiled(blockings=(plain,), cores=5, panel=size), target) for size in (0, panel)
    ]
    assert programs[0].kernels[0].sections != programs[1].kernels[0].sections
    np.testing.assert_array_equal(*(collect_outputs(p, run_sim(p, inputs))["y"] for p in programs))


@pytest.mark.parametrize(("target", "tile"), [(A2, (128, 256, 64)), (A950, (256, 256, 64))])
def test_a_large_f16_matmul_takes_the_vendors_blocking(target, tile):
    square = TensorType(DType.F16, (8192, 8192))
    (plan,) = cube_plans(graph_of(lambda a, b: a.op("matmul", b), a=square, b=square), target)[1]
    assert (plan.tile, plan.program.grid.cores) == (tile, target.cube_cores)


def test_source_does_not_grow_with_the_batch():
    small, large = (source(conv_case((n, 56, 56, 64), (64, 64, 3, 3), pads=1)[0], A2) for n in (8, 80))
    assert abs(small.count("\n") - large.count("\n")) < 20


def test_an_operand_that_needs_a_copy_is_refused():
    graph = decompose(graph_of(lambda x: conv(x, x.builder.const(normal(16, 4, 3, 3))), x=normal(1, 4, 8, 8)))
    (node,) = (node for node in graph.nodes if node.op == "cube_conv")
    with pytest.raises(PlanError, match="cannot read an operand through its views"):
        describe(node)


def damaged(kind, change):
    """A runner that changes each instruction of one kind first. None drops it."""
    return lambda program, inputs: run_sim(edited(program, kind, change), inputs)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (PipeBarrier, lambda barrier: None, "race"),
        (Fixpipe, lambda store: replace(store, n=10), "nSize is 10"),
        (Nd2Nz, lambda load: replace(load, src_pitch=70000), "srcDValue"),
        (Nd2Nz, lambda load: replace(load, rows=load.rows - 1), "junk"),
        (Load3D, lambda load: replace(load, rows=load.rows + 16), "mStartPt and mExtension reach"),
        (Load3D, lambda load: replace(load, dst_stride=1), "dstStride on 950, and only there"),
        (Mmad, lambda mmad: replace(mmad, bias=None), "junk"),
    ],
)
def test_planted_faults_are_named(kind, change, message):
    case = conv_case((1, 5, 5, 200), (16, 200, 3, 3), pads=1)
    with pytest.raises(KernelError, match=message):
        check_products(*case, A2.limited(1), damaged(kind, change))
