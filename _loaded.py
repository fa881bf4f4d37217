"""What the loader of each kind of model is told, and what it gives back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ascforge._arrays import Arrays
from ascforge._options import Options
from ascforge.ir.dtypes import Array, Shape
from ascforge.ir.graph import Graph

if TYPE_CHECKING:
    from ascforge.compiler.frontend.onnx.loading import Model as OnnxModel


@dataclass(frozen=True)
class Model:
    graph: Graph
    options: Options
    """Those to compile it with: a jit function adds its own, and other models' shapes are gone."""
    data: Arrays | None = None
    """The given inputs, less any that became constants."""
    notes: tuple[str, ...] = ()
    onnx: "OnnxModel | None" = None
    constants: Mapping[str, Array] = field(default_factory=dict)
    """What onnxruntime can run in its place, and the values given to its inputs and initializers."""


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

    def input_shapes(self, inputs: Collection[str], arrays: Mapping[str, Array]) -> dict[str, Shape]:
        shapes = {**self.shapes, **{name: array.shape for name, array in arrays.items()}}
        return {name: shape for name, shape in shapes.items() if name in inputs}


def with_backward(graph: Graph, parameters: Mapping[str, Array]) -> Graph:
    """The parameters are inputs until they have their gradients, and constants from then on."""
    from ascforge.compiler.passes.autodiff import differentiate
    from ascforge.compiler.passes.bind import bind_inputs

    return bind_inputs(differentiate(graph), parameters)
