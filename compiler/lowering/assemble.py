"""Lowers a schedule to a whole program: names the tensors, lowers each plan, plans the workspace."""

from dataclasses import replace

from ascforge.compiler.lowering.allocate import first_fit
from ascforge.compiler.lowering.launch import Lowered, lower_kernel, rings
from ascforge.compiler.lowering.sequence import join_kernels
from ascforge.compiler.tiling.plan import Schedule
from ascforge.ir.expr import round_up
from ascforge.ir.graph import Graph, Node
from ascforge.ir.kernel import Kernel
from ascforge.ir.limits import check_stored
from ascforge.ir.names import Names
from ascforge.ir.program import GM_ALIGNMENT, GlobalTensor, LoweredProgram, Role
from ascforge.ir.sizes import upper
from ascforge.ir.target import Target


def assemble(model: Graph, schedule: Schedule, target: Target) -> LoweredProgram:
    tensors, listed = _declare_tensors(model, schedule)
    digits = len(str(len(schedule.launches) - 1))
    lowered: Lowered = {}
    kernels = tuple(
        join_kernels(
            [lower_kernel(f"k{number:0{digits}}", plan, tensors, target, lowered) for plan in launch]
        )
        for number, launch in enumerate(schedule.launches)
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
        within = tensors[schedule.owner(node)].name if node.inputs and schedule.owner(node).is_input else None
        type = model.outputs[label].type
        listed.append(GlobalTensor(names.fresh(label), label, type, Role.OUTPUT, within=within))
        if node.inputs:
            tensors.setdefault(schedule.owner(node), listed[-1])
    for plan in schedule.plans:
        for node in (*plan.reads, *plan.writes):
            check_stored(node)
            if node in schedule.overwrites:
                tensors[node] = tensors[schedule.owner(node)]
            if node not in tensors:
                role, data = (Role.WEIGHT, node.data) if node.is_constant else (Role.WORKSPACE, None)
                label = graph.names.get(node, f"{node.origin.op} {'out' if data is None else 'weight'}")
                tensors[node] = GlobalTensor(names.fresh(label), label, node.type, role, data=data)
                listed.append(tensors[node])
        for node, type in rings(plan).items():
            label = f"{plan.work.names.get(node, node.origin.op)} ring"
            tensors[node] = GlobalTensor(names.fresh(label), label, type, Role.WORKSPACE)
            listed.append(tensors[node])
    return tensors, listed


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
            if tensors[name].role is Role.WORKSPACE and name not in live:
                size = round_up(upper(tensors[name].type.nbytes), GM_ALIGNMENT)
                live[name] = first_fit(sorted(live.values()), size), size
                placed[name] = replace(tensors[name], offset=live[name][0])
        live = {name: place for name, place in live.items() if last_use[name] > number}
    return placed
