"""`ascforge.compile`, which joins the front ends to the compiler."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ascforge.driver.load import load_model
from ascforge.driver.options import UNSET, Extent, Options
from ascforge.driver.program import Program, lower_model, rare_collections
from ascforge.driver.user_files import files_read
from ascforge.ir.dtypes import DType


def compile(
    model: object,
    target: str | None = None,
    *,
    shapes: Mapping[str, Sequence[Extent] | str] | None = None,
    dims: Mapping[str, Extent] | None = None,
    example_inputs: Sequence[Any] | None = None,
    cores: int | None = UNSET,
    ub_bytes: int | None = UNSET,
    fuse: bool = UNSET,
    amp: str | DType | None = UNSET,
    grad: bool = False,
    weights: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    seed: int = UNSET,
    state: Mapping[str, str] | None = None,
    hf32: bool = UNSET,
) -> Program:
    """Compiles a model into AscendC kernels.

    `model` is the path of an .onnx or .pt2 file, "file.py" or "file.py:function", an ONNX `ModelProto`,
    a `jit` function, or a torch module with its `example_inputs`. `shapes` and `dims` bind free axes, by
    input and by the axis's name. A pair such as (1, 64) leaves an axis free within that range.
    `cores` and `ub_bytes` withhold part of the chip. `amp` is "f16" or
    "bf16", and `grad` adds the backward pass. Parameters that `weights` lacks are drawn from `seed`.
    An option that is left out is the `jit` function's, or else: target a2, the whole chip, fusion on,
    no mixed precision, seed 0.
    `state` names, for an output, the input that it becomes in the next run.
    `hf32` lets f32 products use the cube's HF32 mode, which is faster and rounds their factors.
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
        state=state,
        hf32=hf32,
    )
    with rare_collections():
        with files_read() as sources:
            loaded = load_model(model, options, example_inputs=example_inputs)
        variants = lower_model(loaded).variants
    return Program(variants, loaded.options, loaded.second_opinion, loaded.state, sources)
