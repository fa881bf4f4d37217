from dataclasses import replace

import numpy as np
import pytest
from graph_tools import normal
from program_tools import checked, compiled

from ascforge.compiler.fusion import tune
from ascforge.compiler.tiling.plan import verify_schedule
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.errors import VerifyError
from ascforge.ir.graph import Origin
from ascforge.ir.timing import time_program

POOL = {"sizes": (3, 3), "strides": (2, 2), "dilations": (1, 1), "pads": ((1, 1), (0, 1))}


def step(op, x, *operands, **attrs):
    """An op with an origin of its own, as a front end gives it."""
    with x.builder.at(Origin(op, "model.py:4")):
        return x.op(op, *operands, **attrs)


def block(x, w):
    return step("softmax", step("prelu", step("add", x, 1), w), axes=(1,))


def test_the_schedule_before_and_after(golden):
    stages = compiled(block, x=TensorType(DType.F32, (512, 200)), w=TensorType(DType.F32, (200,)))
    golden("passes/partition.txt", stages.text("tiles") + "\n")
    golden("passes/fuse.txt", stages.text("fused") + "\n")


def test_without_fusion_each_model_op_is_one_kernel():
    program = checked(block, fuse=False, x=normal(40, 200), w=normal(200))
    assert [[origin.op for origin in k.origins] for k in program.kernels] == [["add"], ["prelu"], ["softmax"]]
    assert {refusal.reason for refusal in program.refusals} == {"fusion is off"}


@pytest.mark.parametrize("target", ["a2", "950pr"])
@pytest.mark.parametrize(
    "neighbour",
    [
        lambda p: p.transpose((0, 2, 3, 1)) * 2,
        lambda p: p.reshape((2, 6 * 9 * 11)).op("exp"),
        lambda p: p.slice(3, 10, 5, -2).pad([(0, 0), (1, 2), (0, 0), (3, 0)]),
        lambda p: p.op("concat", p * 2, axis=3),
        lambda p: p.reduce("sum", (0, 2, 3)),
        lambda p: p.op("layer_norm", axes=(2, 3), epsilon=1e-5),
        lambda p: p.op("max_pool", **POOL),
        lambda p: (p, p.reduce("max", (3,))),
    ],
)
def test_prelu_fuses_with_its_producer_and_any_consumer(neighbour, target):
    inputs = {"x": normal(2, 6, 9, 11), "b": normal(11), "w": normal(6, 1, 1)}
    program = checked(lambda x, b, w: neighbour(step("prelu", step("add", x, b), w)), target, **inputs)
    assert len(program.kernels) == 1


def test_maps_that_do_not_agree_are_the_reason_given():
    def shuffled(x):
        return step("exp", step("abs", x).reshape((4, 6)).transpose((1, 0)))

    program = checked(shuffled, x=normal(6, 4))
    assert [refusal.reason for refusal in program.refusals] == [
        "their index maps do not agree across the reshape from [6,4] to [4,6]"
    ]


def test_no_merge_closes_a_cycle():
    def residual(x, w):
        t = step("exp", x)
        return step("add", step("matmul", w, step("matmul", w, t)), t)

    program = checked(residual, x=normal(32, 32), w=normal(32, 32))
    reasons = {(refusal.producer.op, refusal.consumer.op): refusal.reason for refusal in program.refusals}
    assert reasons["exp", "add"] == "the kernel of matmul has to run between them"


def test_a_merge_that_does_not_fit_is_undone():
    arrays = {f"x{i}": normal(40, 300, seed=i) for i in range(24)}
    program = checked(lambda *xs: sum(xs[1:], xs[0]), cores=2, ub_bytes=4096, **arrays)
    assert len(program.kernels) > 1


def test_a_long_reduction_is_shared_among_the_cores():
    program = checked(lambda x: x.reduce("sum", (0,)), x=normal(1_000_003, dtype=DType.F16))
    assert program.kernels[0].blocks >= 16


def test_an_output_needs_no_copy_for_a_reshape_but_one_for_a_repeat():
    x = np.arange(12, dtype=np.int32)
    assert len(checked(lambda x: (x * 2).reshape((3, 4)), fuse=False, x=x).kernels) == 1
    assert len(checked(lambda x: (x * 2, x * 2, x), fuse=False, x=x).kernels) == 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plans: plans[::-1], "no earlier plan writes"),
        (lambda plans: (*plans, plans[0]), "already there"),
        (lambda plans: plans[:-1], "no plan writes output"),
        (lambda plans: (replace(plans[0], nodes=()), *plans[1:]), "does not compute"),
    ],
)
def test_the_schedule_verifier_notices(damage, message):
    schedule = compiled(block, x=normal(4, 8), w=normal(8)).tiled
    with pytest.raises(VerifyError, match=message):
        verify_schedule(replace(schedule, plans=damage(schedule.plans)))


@pytest.mark.parametrize("target", ["a2", "950pr"])
def test_little_work_starts_few_cores(target):
    program = compiled(lambda x: x.op("relu"), target, x=TensorType(DType.F32, (1031,))).program
    assert program.kernels[0].blocks <= 4
    assert time_program(program)[0].estimated_us < 2.5


def test_equal_layers_are_tuned_once(monkeypatch):
    def layers(count):
        def model(x):
            for layer in range(count):
                x = step("relu", step("matmul", x, x.builder.const(normal(64, 64, seed=layer))))
            return x

        return model

    tuned = []
    monkeypatch.setattr(tune, "tune", lambda *args, honest=tune.tune: tuned.append(args) or honest(*args))
    compiled(layers(8), x=normal(4096, 64))
    for_eight = len(tuned)
    compiled(layers(16), x=normal(4096, 64))
    assert len(tuned) == 2 * for_eight < 16


def test_a_small_table_of_sums_is_made_once_and_the_large_value_is_never_stored():
    def route(weights, at, rows):
        starts = weights.reduce("sum", [1], keepdims=False)
        return rows.op("gather", (at >= starts).select(starts, 0).reduce("sum", [1]).cast(DType.I32), axis=0)

    shapes = {"weights": (64, 64), "at": (1024, 1), "rows": (1024, 32)}
    plans = compiled(route, **{name: TensorType(DType.F32, x) for name, x in shapes.items()}).fused.plans
    assert [x.type.size for plan in plans for x in plan.writes] == [64, 1024, 1024 * 32]
