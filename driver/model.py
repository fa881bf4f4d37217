"""What the loader of each kind of model is told, and what it gives back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ascforge.driver.inputs import check_names
from ascforge.driver.options import Options
from ascforge.driver.state import State, named_without
from ascforge.ir.constants import Constant
from ascforge.ir.dtypes import Array, Shape
from ascforge.ir.graph import Graph
from ascforge.runtime.array_files import Arrays

if TYPE_CHECKING:
    from ascforge.compiler.frontend.onnx.loading import OnnxModel


@dataclass(frozen=True)
class SecondOpinion:
    """The model as its author runs it. It shares nothing with our import, so it can show that to be wrong."""

    name: str
    """Such as "eager PyTorch"."""
    run: Callable[[Mapping[str, Array]], Mapping[str, Array]]
    """From the graph's inputs to some or all of its outputs, by name. Raises `AscforgeError` if it cannot."""


@dataclass(frozen=True)
class Model:
    graph: Graph
    options: Options
    """Those to compile it with: a jit function adds its own, and other models' shapes are gone."""
    data: Arrays | None = None
    """The given inputs, less any that became constants."""
    notes: tuple[str, ...] = ()
    onnx: "Callable[[], OnnxModel] | None" = None
    constants: Mapping[str, Constant] = field(default_factory=dict)
    """What onnxruntime can run in its place, and the values given to its inputs and initializers."""
    second_opinion: SecondOpinion | None = None
    state: State = field(default_factory=State)
    show: Callable[[Mapping[str, Array]], dict[str, Array]] = dict
    """Prints or saves the outputs that the model's own code asked to see, and returns the others."""


@dataclass
class Declared:
    """The names that `--shape` and `--dim` may use. A loader fills them in before it can refuse a shape."""

    inputs: list[str] = field(default_factory=list)
    axes: list[str] = field(default_factory=list)
    known: bool = False

    def narrow(self, options: Options) -> Options:
        """Without the shapes and dims that are meant for other models."""
        if not self.known:
            return options
        shapes = {name: shape for name, shape in options.shapes.items() if name in self.inputs}
        return replace(options, shapes=shapes, dims={k: n for k, n in options.dims.items() if k in self.axes})


@dataclass(frozen=True)
class Hints:
    """Sources of input shapes that, unlike `Options.shapes`, may name what the model lacks."""

    data: Arrays | None = None
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    declared: Declared | None = None
    """Given if the options' shapes and dims are meant for several models."""
    dump: tuple[str, ...] | None = None
    """The values that `run` wants as further outputs. None if the outputs must be the model's own."""

    def own_options(self, options: Options, inputs: Collection[str], axes: Collection[object]) -> Options:
        if self.declared is None:
            return options
        self.declared.inputs = list(inputs)
        self.declared.axes = [axis for axis in axes if isinstance(axis, str)]
        self.declared.known = True
        return self.declared.narrow(options)

    def named_data(self, inputs: Mapping[str, str], state: Collection[str]) -> dict[str, Array]:
        """A missing input that is not `state` is named here, before an importer can ask for its shape."""
        if self.data is None:
            return {}
        given = named_without(self.data, inputs, state)
        needed = {name: text for name, text in inputs.items() if name not in state}
        check_names(given, needed, "input", self.data.where, spare=given)
        return given

    def input_shapes(self, inputs: Collection[str], arrays: Mapping[str, Constant]) -> dict[str, Shape]:
        shapes = {**self.shapes, **{name: array.shape for name, array in arrays.items()}}
        return {name: shape for name, shape in shapes.items() if name in inputs}


def with_backward(graph: Graph, parameters: Mapping[str, Constant]) -> Graph:
    """The parameters are inputs until they have their gradients, and constants from then on."""
    from ascforge.compiler.passes.autodiff import differentiate
    from ascforge.compiler.passes.bind import bind_inputs

    return bind_inputs(differentiate(graph), parameters)
