"""Several products in one kernel: one after another, or side by side on one operand."""

from dataclasses import replace

import numpy as np
import pytest
from graph_tools import normal
from host_tools import needs_compiler
from program_tools import compiled

from ascforge.compiler.fusion import fuse
from ascforge.compiler.lowering.assemble import assemble
from ascforge.driver.backends import launch_all
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.graph import Origin
from ascforge.ir.tile.dot import Dot
from ascforge.runtime.launch import collect_outputs

torch = pytest.importorskip("torch")
F = torch.nn.functional


def weights(*shape):
    return normal(*shape, seed=sum(shape)) / np.float32(np.sqrt(np.prod(shape[1:])))


def conv(outputs, size, stride=1, pad=0, groups=1):
    """Each layer is a pair: ours on a `Value`, and PyTorch's."""

    def ours(x):
        w = x.builder.const(weights(outputs, x.shape[1] // groups, size, size))
        y = x.op("conv", w, strides=(stride,) * 2, dilations=(1, 1), pads=((pad, pad),) * 2, groups=groups)
        return y + x.builder.const(weights(outputs, 1, 1))

    def theirs(x):
        w, b = weights(outputs, x.shape[1] // groups, size, size), weights(outputs, 1, 1).ravel()
        return F.conv2d(x, torch.from_numpy(w), torch.from_numpy(b), stride, pad, groups=groups)

    return ours, theirs


def linear(outputs):
    return (
        lambda x: x.op("matmul", x.builder.const(weights(outputs, x.shape[-1]).T)),
        lambda x: x @ torch.from_numpy(weights(outputs, x.shape[-1]).T),
    )


RELU = lambda x: x.op("relu"), F.relu
NORM = lambda x: x.op("layer_norm", axes=(x.rank - 1,), epsilon=1e-5), lambda x: F.layer_norm(x, x.shape[-1:])
WINDOW = {"sizes": (3, 3), "strides": (2, 2), "dilations": (1, 1), "pads": ((1, 1), (1, 1))}
POOL = lambda x: x.op("max_pool", **WINDOW), lambda x: F.max_pool2d(x, 3, 2, 1)
GLU = lambda x: x.slice(1, 0, 24) * x.slice(1, 24, 24).op("sigmoid"), F.glu

CHAINS = {
    "a halo of a halo": ((2, 5, 23, 9), [conv(16, 3, pad=1), RELU, conv(20, 3, stride=2, pad=1), RELU]),
    "no work between": ((3, 16, 13, 7), [conv(16, 3), conv(32, 3, pad=2)]),
    "a pool between": ((2, 8, 19, 11), [conv(24, 3), RELU, POOL, conv(16, 2)]),
    "depthwise between": (
        (1, 16, 17, 6),
        [conv(16, 3), conv(32, 1), RELU, conv(32, 3, pad=1, groups=32), conv(16, 1)],
    ),
    "three products": ((101, 40), [linear(72), RELU, linear(300), RELU, linear(16)]),
    "low rank": ((2, 67, 40), [linear(16), linear(48)]),
    "two halves": ((131, 20), [linear(48), GLU, linear(16)]),
    "a norm over wide rows": ((53, 24), [linear(1200), NORM]),
}


def through(layers, side):
    def model(x):
        for layer in layers:
            if side:
                x = layer[1](x)
                continue
            with x.builder.at(Origin("layer", "model.py:1")):
                x = layer[0](x)
        return x

    return model


@pytest.mark.parametrize(
    ("name", "target", "backend", "cores"),
    [
        *((name, target, "sim", cores) for name in CHAINS for target, cores in (("a2", 6), ("950pr", None))),
        *(pytest.param("a halo of a halo", x, "host", 6, marks=needs_compiler) for x in ("a2", "950pr")),
    ],
)
def test_every_tiling_of_a_chain_gives_pytorchs_result(name, target, backend, cores, monkeypatch):
    monkeypatch.setattr(fuse, "_allowance", lambda parts: 1e6)
    shape, layers = CHAINS[name]
    x = normal(*shape)
    stages = compiled(through(layers, 0), target, cores, x=x)
    plans, chip = stages.fused.plans, stages.program.target
    (number,) = (n for n, plan in enumerate(plans) if any(isinstance(s, Dot) for s in plan.program.stages))
    variants = plans[number].variants(chip, chip.ub_bytes // 2)
    for variant in variants[: 1 if backend == "host" else None]:
        schedule = replace(stages.fused, plans=(*plans[:number], variant, *plans[number + 1 :]))
        program = assemble(stages.program.model, schedule, chip)
        result = collect_outputs(program, launch_all(program, {"x": x}, backend))["y"]
        np.testing.assert_allclose(result, through(layers, 1)(torch.from_numpy(x)).numpy(), atol=2e-5)


def test_a_chain_is_formed_only_where_it_is_faster():
    def kernels(*shape, hidden):
        model = through([linear(hidden), RELU, linear(shape[-1])], 0)
        return compiled(model, x=TensorType(DType.F32, shape)).program

    assert len(kernels(64, 32, hidden=32).kernels) == 1
    wide = kernels(16, 1024, hidden=1024)
    assert len(wide.kernels) > 1
    assert any("one kernel is" in refusal.reason for refusal in wide.refusals)


def test_products_of_one_operand_share_a_launch():
    x, layers = normal(37, 40), [linear(10), linear(16), linear(4)]
    program = compiled(lambda x: tuple(through([layer, RELU], 0)(x) for layer in layers), x=x).program
    assert len(program.kernels) == 1
    results = collect_outputs(program, launch_all(program, {"x": x}, "sim")).values()
    for result, layer in zip(results, layers, strict=True):
        np.testing.assert_allclose(result, F.relu(layer[1](torch.from_numpy(x))).numpy(), atol=1e-5)
