"""Lowers a schedule to a whole program: names the tensors, lowers each plan, plans the workspace."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ascforge.compiler.lowering.allocate import first_fit
from ascforge.compiler.tiling.plan import Plan, Schedule
from ascforge.ir.expr import round_up
from ascforge.ir.graph import Graph, Node
from ascforge.ir.kernel import Kernel
from ascforge.ir.names import Names, identifier
from ascforge.ir.program import GM_ALIGNMENT, GlobalTensor, LoweredProgram, Role
from ascforge.ir.target import Target

_OPS_IN_A_NAME = 4


def assemble(model: Graph, schedule: Schedule, target: Target) -> LoweredProgram:
    tensors, listed = _declare_tensors(model, schedule)
    digits = len(str(len(schedule.plans) - 1))
    kernels = tuple(
        _lower_kernel(f"k{number:0{digits}}", plan, tensors, target)
        for number, plan in enumerate(schedule.plans)
    )
    placed = _place_workspace(_place_weights({tensor.name: tensor for tensor in listed}), kernels)
    return LoweredProgram(target, model, placed, kernels, schedule.refusals)


def _declare_tensors(model: Graph, schedule: Schedule) -> tuple[dict[Node, GlobalTensor], list[GlobalTensor]]:
    graph, names = schedule.graph, Names()
    tensors = {
        node: GlobalTensor(names.fresh(label), label, node.type, Role.INPUT)
        for label, node in graph.inputs.items()
    }
    listed = list(tensors.values())
    for label, node in graph.outputs.items():
        listed.append(GlobalTensor(names.fresh(label), label, model.outputs[label].type, Role.OUTPUT))
        if node.inputs:
            tensors[node] = listed[-1]
    for plan in schedule.plans:
        for node in (*plan.reads, *plan.writes):
            if node not in tensors:
                role, data = Role.WORKSPACE, node.constant
                if data is not None:
                    role, data = Role.WEIGHT, np.ascontiguousarray(data).reshape(node.shape)
                label = graph.names.get(node, f"{node.origin.op} {'out' if data is None else 'weight'}")
                tensors[node] = GlobalTensor(names.fresh(label), label, node.type, role, data=data)
                listed.append(tensors[node])
        for node, type in plan.rings.items():
            label = f"{node.origin.op} ring"
            tensors[node] = GlobalTensor(names.fresh(label), label, type, Role.WORKSPACE)
            listed.append(tensors[node])
    return tensors, listed


def _lower_kernel(prefix: str, plan: Plan, tensors: Mapping[Node, GlobalTensor], target: Target) -> Kernel:
    origins = tuple(dict.fromkeys(node.origin for node in plan.nodes))
    ops = list(dict.fromkeys(identifier(origin.op) for origin in origins))
    return Kernel(
        name="_".join([prefix, *ops[:_OPS_IN_A_NAME]]),
        sections=plan.lower(tensors, target),
        reads=tuple(tensors[node].name for node in plan.reads),
        writes=tuple(tensors[node].name for node in (*plan.writes, *plan.rings)),
        reference=_reference(plan, tensors),
        origins=origins,
        space=plan.space,
        tile=plan.tile,
        notes=plan.notes,
    )


def _reference(plan: Plan, tensors: Mapping[Node, GlobalTensor]) -> Graph:
    """The plan's nodes as a graph of their own."""
    new: dict[Node, Node] = {}
    inputs: dict[str, Node] = {}
    for node in plan.nodes:
        for operand in node.inputs:
            if operand in new:
                continue
            if operand.constant is not None:
                new[operand] = operand
            elif operand in plan.reads:
                name = tensors[operand].name
                new[operand] = inputs[name] = Node("input", (), operand.type, operand.origin, {"name": name})
            else:  # padding or a slice hides all of it, so the kernel never reads it
                value = np.broadcast_to(np.zeros((), operand.dtype.numpy), operand.shape)
                new[operand] = Node("const", (), operand.type, operand.origin, {"value": value})
        new[node] = replace(node, inputs=tuple(new[operand] for operand in node.inputs))
    return Graph("kernel", new.values(), inputs, {tensors[node].name: new[node] for node in plan.writes}, {})


def _place_weights(tensors: dict[str, GlobalTensor]) -> dict[str, GlobalTensor]:
    placed, end = dict(tensors), 0
    for name, tensor in tensors.items():
        if tensor.role is Role.WEIGHT:
            placed[name] = replace(tensor, offset=end)
            end += round_up(tensor.type.nbytes, GM_ALIGNMENT)
    return placed


def _place_workspace(
    tensors: dict[str, GlobalTensor], kernels: tuple[Kernel, ...]
) -> dict[str, GlobalTensor]:
    """A tensor's bytes are free again after the last kernel that touches it."""
    last_use = {name: number for number, kernel in enumerate(kernels) for name in kernel.params}
    placed = dict(tensors)
    live: dict[str, tuple[int, int]] = {}
    for number, kernel in enumerate(kernels):
        for name in kernel.writes:
            if tensors[name].role is Role.WORKSPACE:
                size = round_up(tensors[name].type.nbytes, GM_ALIGNMENT)
                live[name] = first_fit(sorted(live.values()), size), size
                placed[name] = replace(tensors[name], offset=live[name][0])
        live = {name: place for name, place in live.items() if last_use[name] > number}
    return placed
