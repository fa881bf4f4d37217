"""What the loader of each kind of model is told, and what it gives back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ascforge._arrays import Arrays
from ascforge._inputs import by_name, check_names
from ascforge._options import Options
from ascforge.ir.dtypes import Array, Shape
from ascforge.ir.graph import Graph

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class Model:
    graph: Graph
    options: Options
    """Those that it was loaded with, less any shapes and dims that were meant for other models."""
    data: Arrays | None = None
    """The given inputs, less any that became constants."""
    notes: tuple[str, ...] = ()
    onnx: "Path | onnx.ModelProto | None" = None
    constants: Mapping[str, Array] = field(default_factory=dict)
    """What onnxruntime can run in its place, and the inputs of that which the graph holds as constants."""


@dataclass(frozen=True)
class Hints:
    """Sources of input shapes that, unlike `Options.shapes`, may name what the model lacks."""

    data: Arrays | None = None
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    shared_options: bool = False
    """Whether the options' shapes and dims are meant for several models."""

    def own_options(self, options: Options, inputs: Collection[str], axes: Collection[object]) -> Options:
        if not self.shared_options:
            return options
        shapes = {name: shape for name, shape in options.shapes.items() if name in inputs}
        return replace(options, shapes=shapes, dims={k: n for k, n in options.dims.items() if k in axes})

    def named_data(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """`inputs` describes each input of the model, for the message about a missing one."""
        if self.data is None:
            return {}
        given = by_name(self.data, list(inputs))
        check_names(given, inputs, "input", self.data.where, spare=given)
        return given

    def input_shapes(self, inputs: Mapping[str, object]) -> dict[str, Shape]:
        shapes = {**self.shapes, **{name: array.shape for name, array in self.named_data(inputs).items()}}
        return {name: shape for name, shape in shapes.items() if name in inputs}
