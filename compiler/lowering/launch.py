"""Lowers one plan to one kernel."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ascforge.compiler.lowering.channels import ring_types
from ascforge.compiler.lowering.program import lower_program
from ascforge.compiler.lowering.sizes import declare_sizes
from ascforge.compiler.tiling.plan import Plan
from ascforge.ir.dtypes import TensorType
from ascforge.ir.graph import Graph, Node
from ascforge.ir.isa.base import Window
from ascforge.ir.isa.cache import SetL2CacheHint
from ascforge.ir.kernel import (
    Block,
    Comment,
    Kernel,
    Section,
    Statement,
    instructions,
    map_statements,
)
from ascforge.ir.program import GlobalTensor
from ascforge.ir.sizes import Dim, dims_of, is_fixed
from ascforge.ir.target import Memory, Target

Lowered = dict[Hashable, tuple[Plan, tuple[str, ...], tuple[Section, ...], tuple[Dim, ...]]]
"""For each kind of plan, the first that was lowered, with its tensors, its sections and their sizes."""


def lower_kernel(
    name: str,
    plan: Plan,
    tensors: Mapping[Node, GlobalTensor],
    target: Target,
    lowered: Lowered | None = None,
) -> Kernel:
    """With `lowered`, a plan that repeats an earlier one takes over its instructions."""
    origins = tuple(dict.fromkeys(origin for node in plan.nodes for origin in node.origin.parts))
    reads = tuple(tensors[node].name for node in plan.reads)
    writes = tuple(tensors[node].name for node in (*plan.writes, *rings(plan)))
    ours, lowered = reads + writes, {} if lowered is None else lowered
    key = plan.signature, tuple(map(ours.index, ours))
    if key not in lowered:
        lowered[key] = plan, ours, *_sections(plan, tensors, target)
    first, theirs, sections, sizes = lowered[key]
    if first is not plan:
        changes = dict(_comments(first, plan)), dict(zip(theirs, ours, strict=True))
        sections = tuple(replace(x, body=_moved(x.body, *changes)) for x in sections)
    kernel = Kernel(
        name=name,
        sections=sections,
        reads=tuple(name for name in reads if name not in writes),
        writes=writes,
        reference=_reference(plan, tensors),
        origins=origins,
        space=plan.work.space,
        tile=plan.tile,
        notes=plan.notes,
        sizes=sizes,
        updates=tuple(name for name in writes if name in reads),
    )
    return _bypass_l2(kernel, {tensors[node].name for node in plan.uncached} - {*writes})


def _sections(
    plan: Plan, tensors: Mapping[Node, GlobalTensor], target: Target
) -> tuple[tuple[Section, ...], tuple[Dim, ...]]:
    names = {**plan.work.names, **{x: plan.names[x] for x in (*plan.nodes, *plan.reads) if x in plan.names}}
    options = {"depth": plan.tiling.depth, "landing_slots": plan.tiling.landing_slots}
    sections = lower_program(plan.program, tensors, target, names, **options)
    if is_fixed([(node.shape, node.attrs) for node in (*plan.nodes, *plan.reads) if not node.is_constant]):
        return sections, ()
    sizes = dims_of([(x.cores, x.body) for x in sections])
    return tuple(map(declare_sizes, sections)), tuple(sizes[name] for name in sorted(sizes))


def _comments(first: Plan, later: Plan) -> Iterator[tuple[str, str]]:
    for old, new in ((a.origin, b.origin) for a, b in zip(first.nodes, later.nodes, strict=True)):
        yield from zip(map(str, old.products), map(str, new.products or (new, new)), strict=False)
        yield str(old), str(new)


def _moved(block: Block, comments: Mapping[str, str], tensors: Mapping[str, str]) -> Block:
    """The same statements, for other ops and on other global tensors."""

    def move(statement: Statement) -> Statement:
        if isinstance(statement, Comment):
            return Comment(comments.get(statement.text, statement.text))
        windows: dict[str, Any] = {
            field: replace(x, name=tensors[x.name])
            for field, x in vars(statement).items()
            if isinstance(x, Window) and x.memory is Memory.GM
        }
        return replace(cast(Any, statement), **windows) if windows else statement

    return map_statements(block, move)


def rings(plan: Plan) -> dict[Node, TensorType]:
    return ring_types(plan.program, plan.tiling.landing_slots)


def _bypass_l2(kernel: Kernel, names: set[str]) -> Kernel:
    def hinted(section: Section) -> Section:
        read = (window for instruction in instructions(section.body) for window in instruction.reads)
        whole = (replace(w, offset=0) for w in read if w.memory is Memory.GM and w.name in names)
        return replace(section, body=(*map(SetL2CacheHint, dict.fromkeys(whole)), *section.body))

    return replace(kernel, sections=tuple(map(hinted, kernel.sections))) if names else kernel


def _reference(plan: Plan, tensors: Mapping[Node, GlobalTensor]) -> Graph:
    """The plan's nodes as a graph of their own, whose `names` are those of its weights."""
    new: dict[Node, Node] = {}
    inputs: dict[str, Node] = {}
    for node in plan.nodes:
        for operand in node.inputs:
            if operand in new:
                continue
            if operand.is_constant:
                new[operand] = operand
            elif operand in plan.reads:
                name = tensors[operand].name
                new[operand] = inputs[name] = Node("input", (), operand.type, operand.origin, {"name": name})
            else:  # padding or a slice hides all of it, so the kernel never reads it
                value = np.broadcast_to(np.zeros((), operand.dtype.numpy), operand.shape)
                new[operand] = Node("const", (), operand.type, operand.origin, {"value": value})
        new[node] = replace(node, inputs=tuple(new[operand] for operand in node.inputs))
    outputs = {tensors[node].name: new[node] for node in plan.writes}
    weights = {node: tensors[node].name for node in plan.reads if node.is_constant and node in new}
    return Graph("kernel", new.values(), inputs, outputs, weights)
