"""State: outputs that are the next run's inputs. The graph stays pure, and the driver hands the values on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ascforge.driver.inputs import by_name
from ascforge.ir.dtypes import Array
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph
from ascforge.runtime.array_files import Arrays


@dataclass(frozen=True)
class State:
    inputs: Mapping[str, str] = field(default_factory=dict)
    """For each state output, the input that it becomes."""
    initial: Mapping[str, Array] = field(default_factory=dict)
    """By input, for those that do not start as zeros."""
    unreturned: frozenset[str] = frozenset()
    """The state outputs that `Program.run` keeps to itself."""

    def with_pairs(self, pairs: Mapping[str, str], graph: Graph) -> "State":
        """Adds the user's `pairs` to those that the model has of itself."""
        inputs = dict(self.inputs)
        for output, name in pairs.items():
            problem = _problem(graph, inputs, output, name)
            if problem:
                raise AscforgeError(f"state {output}={name}: {problem}", graph.name)
            inputs[output] = name
        return replace(self, inputs=inputs)

    def at_start(self, graph: Graph) -> dict[str, Array]:
        """By input."""
        zeros = {name: graph.inputs[name].type for name in self.inputs.values() if name not in self.initial}
        return {**self.initial, **{name: np.zeros(t.shape, t.dtype.numpy) for name, t in zeros.items()}}

    def after(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """By input. They are copies, which the caller cannot change through `outputs`."""
        return {name: outputs[output].copy() for output, name in self.inputs.items()}


def with_state(given: Arrays, wanted: Collection[str], held: Mapping[str, Array]) -> Arrays:
    """`given`, with the `held` value for each state tensor among the `wanted` that it leaves out."""
    return Arrays({**held, **named_without(given, wanted, held)}, given.where) if held else given


def named_without(given: Arrays, wanted: Collection[str], state: Collection[str]) -> dict[str, Array]:
    """As `by_name`. Arrays that go by their order may leave out all of the `state`."""
    others = [name for name in wanted if name not in state]
    return by_name(given, others if len(given.named) == len(others) else list(wanted))


def _problem(graph: Graph, taken: Mapping[str, str], output: str, name: str) -> str | None:
    if output not in graph.outputs and output in graph.inputs and name in graph.outputs:
        return f"the output comes first; write {name}={output}"
    for role, wanted, known in (("output", output, graph.outputs), ("input", name, graph.inputs)):
        if wanted not in known:
            return f"the model has no {role} {wanted!r}; use one of {', '.join(map(repr, known)) or 'none'}"
    for other, other_name in taken.items():
        if (other == output) != (other_name == name):
            return f"{other}={other_name} is state already; pair each output with one input"
    new, old = graph.outputs[output].type, graph.inputs[name].type
    if new != old:
        return f"the output is {new} but the input is {old}; pair tensors of one dtype and shape"
    return None
