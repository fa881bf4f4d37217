"""Our own kernels for the library's held-out rows. These times depend on the search as well as the model."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from onnx import ModelProto, helper
from suite.table import Table

import ascforge as af

from .library import LibraryRow
from .report import BANDS, band_of
from .streams import DTYPES

_NODES = {"add": "Add", "mul": "Mul", "maximum": "Max", "sigmoid": "Sigmoid"}


def compare_compiled(library: Sequence[LibraryRow]) -> Table:
    ratios = defaultdict[str, list[float]](list)
    for row in library:
        if row.use == "check":
            kernels = af.compile(_model(row), row.part, cores=row.blocks).kernels
            kind = "Matmul" if row.op == "matmul" else "Broadcast, or i64 on A2"
            if row.is_plain:
                sizes = sum(DTYPES[name].size for name in (*(dtype for dtype, _ in row.inputs), row.result))
                kind = f"Elementwise, {band_of(sizes * math.prod(row.shapes[0]))}"
            ratios[kind].append(sum(kernel.estimated_us for kernel in kernels) / row.time_us)
    kinds = [*(f"Elementwise, {band}" for band in BANDS), "Broadcast, or i64 on A2", "Matmul"]
    rows = [
        [
            kind,
            str(len(ratios[kind])),
            *(f"{pick(ratios[kind]):.2f}" for pick in (min, statistics.median, max)),
        ]
        for kind in kinds
        if ratios[kind]
    ]
    title = "Our kernels' modelled time over the library's measured one"
    return Table(title, ["Rows", "Held out", "Least", "Median", "Most"], rows)


def _model(row: LibraryRow) -> ModelProto:
    def element(name: str) -> int:
        return int(helper.np_dtype_to_tensor_dtype(DTYPES[name].numpy))

    names = [f"x{number}" for number in range(len(row.inputs))]
    if row.op == "cast":
        nodes = [helper.make_node("Cast", names, ["y"], to=element(row.result))]
    elif row.op == "matmul":
        transposed = row.shapes[1][-1] == row.shapes[0][-1]
        nodes = [helper.make_node("Gemm", names, ["y"], transB=int(transposed))]
        if len(names) > 2:
            nodes.insert(0, helper.make_node("Cast", names[2:], ["bias"], to=element(row.result)))
            nodes[1].input[2] = "bias"
    else:
        nodes = [helper.make_node(_NODES[row.op], names, ["y"])]
    inputs = [
        helper.make_tensor_value_info(name, element(dtype), shape)
        for name, (dtype, shape) in zip(names, row.inputs, strict=True)
    ]
    output = helper.make_tensor_value_info("y", element(row.result), None)
    graph = helper.make_graph(nodes, row.op, inputs, [output])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
