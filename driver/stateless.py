"""Fits a model to a build folder of format 1, which has no state: a written buffer is a weight there."""

from dataclasses import replace

from ascforge.driver.model import Model, SecondOpinion
from ascforge.driver.saved_build import SavedBuild
from ascforge.driver.state import State
from ascforge.ir.builder import Builder
from ascforge.ir.graph import Node
from ascforge.ir.program import Role
from ascforge.ir.value import Value


def without_state(model: Model, saved: SavedBuild) -> Model:
    """Drops the state outputs that such a folder lacks, and fixes their buffers at their first values."""
    labels = {(tensor.role, tensor.label) for tensor in saved.tensors.values()}
    lacking = {new: name for new, name in model.state.inputs.items() if (Role.OUTPUT, new) not in labels}
    if not lacking or any(launch.work is not None for launch in saved.launches):
        return model
    fixed = {name: x for name, x in model.state.initial.items() if name in lacking.values()}
    builder, values = Builder(model.graph.name), dict[Node, Value]()
    for name, node in model.graph.inputs.items():
        values[node] = builder.const(fixed[name]) if name in fixed else builder.input(name, node.type)
    for node in model.graph.nodes:
        if node not in values:
            with builder.at(node.origin):
                values[node] = builder.replay(node, [values[operand] for operand in node.inputs])
    outputs = {name: values[node] for name, node in model.graph.outputs.items() if name not in lacking}
    opinion = model.second_opinion
    if opinion:
        run = opinion.run
        opinion = SecondOpinion(opinion.name, lambda x: {k: v for k, v in run(x).items() if k in outputs})
    return replace(
        model,
        graph=builder.finish(outputs),
        constants={**model.constants, **fixed},
        second_opinion=opinion,
        state=State({new: name for new, name in model.state.inputs.items() if new not in lacking}),
    )
