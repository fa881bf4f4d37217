"""How compile time grows with the length of a graph."""

from collections.abc import Iterator
from functools import partial

import onnx

import ascforge as af
from suite.measure import time_call
from suite.models import Setup
from suite.table import Table

LENGTHS = (1_000, 10_000)
_STEPS = [("Add", ["y"]), ("Relu", []), ("Mul", ["y"]), ("Abs", [])]


def make_chain(length: int) -> onnx.ModelProto:
    nodes = []
    for at in range(length):
        op, others = _STEPS[at % len(_STEPS)]
        nodes.append(onnx.helper.make_node(op, [f"x{at}", *others], [f"x{at + 1}"]))
    first, other, last = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (64, 1024))
        for name in ("x0", "y", f"x{length}")
    )
    graph = onnx.helper.make_graph(nodes, "chain", [first, other], [last])
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)])


def measure_chain(setup: Setup) -> Iterator[Table]:
    """Compile time of a chain of 10,000 nodes against one of 1,000."""
    af.compile(make_chain(len(_STEPS)))  # Imports would otherwise flatter the ratio.
    rows, costs = [], []
    for length in LENGTHS:
        program, cost = time_call(partial(af.compile, make_chain(length)))
        costs.append(cost)
        rows.append([f"{length:,}", f"{len(program._lowered.kernels):,}", cost.seconds()])
    short, long = costs
    wall, cpu = long.wall / short.wall, long.cpu / short.cpu
    note = f"The ratio is {wall:.1f} ({cpu:.1f})."
    yield Table("Compiling a chain", ["Nodes", "Kernels", "Time, s"], rows, note)
