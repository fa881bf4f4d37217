"""Joins the front ends to the compiler."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ascforge._models import load_model
from ascforge._options import DEFAULT_TARGET, Options
from ascforge._program import Program
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Graph

if TYPE_CHECKING:
    from ascforge.compiler.pipeline import Compilation


def compile(
    model: object,
    target: str | None = None,
    *,
    shapes: Mapping[str, Sequence[int] | str] | None = None,
    dims: Mapping[str, int] | None = None,
    example_inputs: Sequence[Any] | None = None,
    cores: int | None = None,
    ub_bytes: int | None = None,
    fuse: bool = True,
    amp: str | DType | None = None,
    grad: bool = False,
    weights: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Program:
    """Compiles a model into AscendC kernels.

    `model` is the path of an .onnx or .pt2 file, "file.py" or "file.py:function", an ONNX `ModelProto`,
    a `jit` function, or a torch module with its `example_inputs`. `shapes` and `dims` bind free axes, by
    input and by the axis's name. `cores` and `ub_bytes` withhold part of the chip. `amp` is "f16" or
    "bf16", and `grad` adds the backward pass. Parameters that `weights` lacks are drawn from `seed`.
    The target is a2, unless a `jit` function names another.
    """
    options = Options.parse(
        shapes,
        dims,
        amp,
        target=target,
        cores=cores,
        ub_bytes=ub_bytes,
        fuse=fuse,
        grad=grad,
        weights=weights,
        seed=seed,
    )
    loaded = load_model(model, options, example_inputs=example_inputs)
    return Program(lower(loaded.graph, loaded.options).program, loaded.options)


def compile_traced(
    graph: Graph,
    target: str = DEFAULT_TARGET,
    *,
    cores: int | None = None,
    ub_bytes: int | None = None,
    fuse: bool = True,
    amp: str | DType | None = None,
) -> Program:
    options = Options.parse(target=target, cores=cores, ub_bytes=ub_bytes, fuse=fuse, amp=amp)
    return Program(lower(graph, options).program, options)


def lower(graph: Graph, options: Options) -> "Compilation":
    from ascforge.compiler.pipeline import compile_graph

    return compile_graph(graph, options.chip(), fuse=options.fuse, amp=options.amp)
