"""What it takes to run a build folder of format 1: its manifest is migrated, and the model fitted to it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ascforge.driver.model import Model, SecondOpinion
from ascforge.driver.state import State
from ascforge.ir.builder import Builder
from ascforge.ir.graph import Node
from ascforge.ir.names import DEFAULT_NAME, Names
from ascforge.ir.value import Value


def migrate_manifest(manifest: Any) -> Any:
    """Adds each argument's `id` and each launch's `reads`.

    Workspace tensors that agree in name, type and place cannot be told apart, and get one id. So where such
    a tensor follows a launch's last certain read, it counts as written, which lets the kernel read it too.
    """
    names, ids = Names(), dict[str, str]()

    def identified(argument: Any) -> Any:
        if repr(argument) not in ids:
            ids[repr(argument)] = names.fresh(argument["name"])
        return {**argument, "id": ids[repr(argument)]}

    kernels, written, read = [], set[str](), set[str]()
    for kernel in manifest["kernels"]:
        arguments = list(map(identified, kernel["arguments"]))
        reads = _certain_reads(arguments, written, read)
        read.update(argument["id"] for argument in arguments[:reads])
        written.update(argument["id"] for argument in arguments[reads:])
        kernels.append({**kernel, "arguments": arguments, "reads": reads, "updates": [], "work": None})
    return {**manifest, "name": DEFAULT_NAME, "kernels": kernels, "state": [], "sizes": [], "variants": []}


def _certain_reads(arguments: Sequence[Any], written: set[str], read: set[str]) -> int:
    """Reads come first. A result keeps its bytes until it has been read, but nothing ever reads a ring."""

    def is_read(argument: Any) -> bool:
        if argument["role"] in ("input", "weight"):
            return True
        awaited = argument["id"] not in read and not argument["name"].endswith(" ring")
        return argument["id"] in written and (argument["role"] == "output" or awaited)

    return max((count for count, argument in enumerate(arguments, 1) if is_read(argument)), default=0)


def without_state(model: Model, saved_outputs: Collection[str]) -> Model:
    """A written buffer is a weight there. So its output is dropped, and it is fixed at its first value."""
    lacking = {new: name for new, name in model.state.inputs.items() if new not in saved_outputs}
    if not lacking:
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
