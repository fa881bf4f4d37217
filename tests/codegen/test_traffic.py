import pytest

import ascforge as af
from ascforge.ir.expr import CORE, evaluate
from ascforge.ir.isa.base import Instruction
from ascforge.ir.kernel import If, Let, Loop
from ascforge.ir.traffic import copied_bytes, moved_bytes

CASES = [
    "tail_unaligned_rows",
    "fusion_conv_prelu_maxpool_batch",
    "fusion_reads_own_transpose",
    "ub_row_larger_than_buffer",
    "avgpool_ceil_mode_divisor",
    "slice_negative_steps",
]


def walked_bytes(block, values):
    """Walks every trip."""
    total, values = 0, dict(values)
    for statement in block:
        if isinstance(statement, Let):
            values[statement.var.name] = evaluate(statement.value, values)
        elif isinstance(statement, Loop):
            trips = range(evaluate(statement.count, values))
            total += sum(walked_bytes(statement.body, {**values, statement.var.name: trip}) for trip in trips)
        elif isinstance(statement, If) and evaluate(statement.condition, values):
            total += walked_bytes(statement.body, values)
        elif isinstance(statement, Instruction):
            total += evaluate(copied_bytes(statement), values)
    return total


@pytest.mark.parametrize("limits", [{}, {"cores": 3, "ub_bytes": 8192}])
@pytest.mark.parametrize("case", CASES)
def test_moved_bytes_equal_a_walk_of_every_trip(data, case, limits):
    for kernel in af.compile(data / "cases" / case / "model.onnx", **limits)._lowered.kernels:
        walked = sum(
            walked_bytes(s.body, {CORE.name: core}) for s in kernel.sections for core in range(s.cores)
        )
        assert moved_bytes(kernel) == walked > 0


def test_a_huge_ragged_tensor_is_counted_to_the_byte():
    elements = 2**30 + 77
    (kernel,) = af.compile(lambda x: af.exp(x), shapes={"x": [elements]}).kernels
    assert kernel.moved_bytes == kernel.footprint_bytes == 2 * 4 * elements
