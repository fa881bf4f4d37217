"""Words the failure in which onnxruntime and our reference part, and no kernel is at fault."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import networkx as nx
import numpy as np

from ascforge.driver.diff.onnxruntime import run_onnxruntime
from ascforge.driver.model import Model
from ascforge.ir.dtypes import Array, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph
from ascforge.runtime.diff import compare
from ascforge.runtime.diff.interval import Interval
from ascforge.runtime.diff.mismatch import find_mismatch
from ascforge.runtime.diff.report import Failure, Mismatch, format_number
from ascforge.runtime.reference import run_graph

_MAX_TRACED_BYTES = 2**30


def explain(model: Model, inputs: Mapping[str, Array], failure: Failure, *, kernels: bool) -> Failure:
    """`failure` holds the reference against onnxruntime. With `kernels`, those match the reference."""
    assert failure.mismatch is not None
    output = failure.mismatch.tensor
    first, special = _first_departure(model, inputs, output) or (
        failure.mismatch,
        not _all_finite(inputs.values()),
    )
    cleared = "; the kernels agree with the reference" if kernels else ""
    cause = (
        "NaN or infinity goes in there, and runtimes differ on those, above all in maxima and minima; "
        "use --against reference for such inputs, and onnxruntime for finite ones"
        if special
        else "one of the two reads this op otherwise, or rounds it otherwise; "
        "check it against a third with --expected, or the kernels alone with --against reference"
    )
    message = (
        f"onnxruntime and ascforge's reference disagree on output {output!r}{cleared}\n"
        f"{first.source}: {first.op}\n"
        f"{first.tensor}{format_shape(first.index)} is {format_number(first.expected)} in onnxruntime "
        f"and {format_number(first.actual)} in the reference\n{cause}"
    )
    return replace(failure, message=message)


def _first_departure(model: Model, inputs: Mapping[str, Array], output: str) -> tuple[Mismatch, bool] | None:
    """The first value on the way to `output` where they part, and whether its op reads NaN or infinity."""
    assert model.onnx is not None
    graph = model.graph
    made = {name for node in model.onnx.proto.graph.node for name in node.output}
    way = nx.ancestors(graph.dag, graph.outputs[output]) | {graph.outputs[output]}
    named = {graph.names[n]: n for n in graph.nodes if n in way and n.inputs and graph.names.get(n) in made}
    if sum(node.type.nbytes for node in named.values()) > _MAX_TRACED_BYTES:
        return None
    try:
        theirs = run_onnxruntime(model, inputs, list(named))
    except AscforgeError:  # it cannot hand over every type, such as bf16
        return None
    ours = run_graph(Graph(graph.name, graph.nodes, graph.inputs, named, {}), inputs)
    known = {node: ours[name] for name, node in named.items()}
    known |= {node: inputs[name] for name, node in graph.inputs.items()}
    for name, node in named.items():
        if theirs[name].shape != node.shape:
            continue
        before = nx.ancestors(graph.dag, node)
        share = compare.output_share(n.dtype for n in (node, *before))
        wrong = compare.departs(ours[name], theirs[name], share * compare.largest_finite(theirs[name]))
        if wrong.any():
            mismatch = find_mismatch(
                name, node.origin, ours[name], Interval.exactly(theirs[name]), wrong, None
            )
            read = {x for part in (node, *before) if part.origin is node.origin for x in part.inputs}
            return mismatch, not _all_finite(known[x] for x in read if x in known)
    return None


def _all_finite(arrays: Iterable[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
