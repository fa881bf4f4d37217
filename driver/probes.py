"""Looks inside a run, for `--dump`, `pass_verify_print` and `pass_verify_save`, through further outputs."""

import difflib
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TextIO

import numpy as np

from ascforge.compiler.frontend.tracer import Traced
from ascforge.ir.dtypes import Array, DType, format_shape, widen
from ascforge.ir.errors import AscforgeError
from ascforge.ir.files import explained
from ascforge.ir.graph import Graph


def with_dumps(graph: Graph, names: Sequence[str]) -> Graph:
    """Makes an output of each value that the model calls by one of these names."""
    known = {name: node for node, name in graph.names.items()} | graph.inputs | graph.outputs
    for name in names:
        if name not in known:
            nearest = ", ".join(map(repr, difflib.get_close_matches(name, known, 5, 0)))
            raise AscforgeError(
                f"no value that the outputs need is called {name!r}; the nearest are {nearest}", graph.name
            )
        if known[name].is_constant and name not in graph.outputs:  # it may have been transposed or padded
            raise AscforgeError(
                f"{name!r} is a constant, which no kernel computes; read it from the model", graph.name
            )
    outputs = graph.outputs | {name: known[name] for name in names}
    return Graph(graph.name, graph.nodes, graph.inputs, outputs, graph.names)


def show_probes(traced: Traced, outputs: Mapping[str, Array], stream: TextIO) -> dict[str, Array]:
    """Returns the other outputs. Files go where PyPTO puts them."""
    folder = Path("output", f"output_{datetime.now():%Y%m%d_%H%M%S_%f}", "tensor")
    for probe in traced.probes:
        parts = [part if isinstance(part, str) else outputs[traced.probed[part]] for part in probe.parts]
        if probe.file is None:
            print("".join(part if isinstance(part, str) else _text(part) for part in parts), file=stream)
        else:
            _save(np.asarray(parts[0]), folder / probe.file)
    return {name: array for name, array in outputs.items() if name not in traced.probed.values()}


def _text(array: Array) -> str:
    return f"{DType.of(array.dtype)}{format_shape(array.shape)}\n{widen(array)}"


def _save(array: Array, stem: Path) -> None:
    with explained("save the tensor", stem):
        stem.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{stem}.data").write_bytes(array.tobytes())
        Path(f"{stem}.csv").write_text(f"dtype,{array.dtype.name}\nshape,{','.join(map(str, array.shape))}\n")
