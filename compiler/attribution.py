"""Says which of the model's ops each kernel serves.

Lowering an op leaves views, pads, copies and casts that carry its origin, and they may end up in a
neighbour's kernel or be shared with another op. A kernel lists an op only where it does that op's own work.
Anything less is a *chore*, listed as `Pad for Conv`, and a mere view is not listed.
"""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import replace

import networkx as nx

from ascforge.ir import ops
from ascforge.ir.graph import Graph, Node, Origin
from ascforge.ir.kernel import Block, Comment, Kernel, map_statements
from ascforge.ir.names import identifier
from ascforge.ir.program import LoweredProgram, Refusal

_OPS_IN_A_NAME = 4


class _WorkKind(enum.IntEnum):
    """An op's own work is the highest of these among its nodes."""

    VIEW = 0
    COPY = 1
    CAST = 2
    PAD = 3
    GATHER = 4
    ARITHMETIC = 5


_WORK_BY_OP = {
    "copy": _WorkKind.COPY,
    "cast": _WorkKind.CAST,
    "pad": _WorkKind.PAD,
    "gather": _WorkKind.GATHER,
    "slab_gather": _WorkKind.GATHER,
}
_WORK_BY_KIND = {ops.Kind.VIEW: _WorkKind.VIEW, ops.Kind.MOVE: _WorkKind.PAD}

_Listed = dict[Origin, Origin]
"""For each op that a kernel serves: the op itself, or the chore that the kernel does for it."""


def attribute_ops(program: LoweredProgram) -> LoweredProgram:
    """
    k15_conv: Conv             ->    k15_pad_for_conv: Pad for Conv
    k16_conv: Conv, Conv             k16_conv: Conv      (it only read the first one's result through a view)
    """
    work = [dict(sorted(_work_in(kernel.reference), key=lambda item: item[1])) for kernel in program.kernels]
    homes: dict[Origin, tuple[_WorkKind, int]] = {}
    for number, found in enumerate(work):
        homes |= {op: (kind, number) for op, kind in found.items() if op not in homes or kind > homes[op][0]}
    listed = [_list_ops(kernel, found, homes) for kernel, found in zip(program.kernels, work, strict=True)]
    flow = _op_graph(program.model)
    refusals = [_reattribute(refusal, listed, homes, flow) for refusal in program.refusals]
    kernels = tuple(map(_relabel, program.kernels, listed))
    return _with_notes(replace(program, kernels=kernels, refusals=tuple(dict.fromkeys(refusals))))


def _with_notes(program: LoweredProgram) -> LoweredProgram:
    """Each note of an op goes to the first kernel that does some of that op."""
    told: set[str] = set()
    kernels = []
    for kernel in program.kernels:
        found = (op.note for node in kernel.reference.nodes if node.inputs for op in node.origin.parts)
        notes = [note for note in dict.fromkeys(found) if note and note not in told]
        told.update(notes)
        kernels.append(replace(kernel, notes=(*kernel.notes, *notes)) if notes else kernel)
    return replace(program, kernels=tuple(kernels))


def _work_in(graph: Graph) -> Iterator[tuple[Origin, _WorkKind]]:
    for node in graph.nodes:
        if node.inputs:
            yield from ((op, _work_of(node, graph)) for op in node.origin.parts)


def _work_of(node: Node, graph: Graph) -> _WorkKind:
    kind = _WORK_BY_OP.get(node.op, _WORK_BY_KIND.get(ops.lookup(node.op).kind, _WorkKind.ARITHMETIC))
    return max(kind, _WorkKind.COPY) if graph.is_output(node) else kind


def _list_ops(
    kernel: Kernel, work: Mapping[Origin, _WorkKind], homes: Mapping[Origin, tuple[_WorkKind, int]]
) -> _Listed:
    listed: _Listed = {}
    for origin in dict.fromkeys(node.origin for node in kernel.reference.nodes if node.inputs):
        for op in origin.parts:
            if work[op] == homes[op][0]:
                listed[op] = op
            elif work[op] > _WorkKind.VIEW and (op.op, op.where) == (origin.op, origin.where):
                listed[op] = Origin(f"{work[op].name.title()} for {op.op}", op.where, serves=op)
    return listed


def _op_graph(model: Graph) -> "nx.DiGraph[Origin]":
    return nx.DiGraph([(a.origin, b.origin) for a, b in model.dag.edges if a.inputs])


def _reattribute(
    refusal: Refusal,
    listed: list[_Listed],
    homes: Mapping[Origin, tuple[_WorkKind, int]],
    flow: "nx.DiGraph[Origin]",
) -> Refusal:
    """A value that two ops share is the reader's own, and makes no edge between them."""
    (first, second), maker, reader = refusal.kernels, refusal.producer, refusal.consumer
    producer = listed[first].get(maker, maker)
    prepares = producer.serves is not None and first < homes[maker][1]
    unrelated = maker in flow and reader in flow and not nx.has_path(flow, maker, reader)
    if unrelated and not prepares and (joined := _joined_with(maker, listed[first], flow, reader)):
        producer = joined
    elif maker is not reader and (prepares or unrelated):
        chore = producer.op.removesuffix(f" for {maker.op}") if producer.serves else "Work"
        shared = Origin(f"{chore} for {reader.op}", reader.where, serves=reader)
        producer = listed[first].setdefault(reader, shared)
    return replace(refusal, producer=producer, consumer=listed[second].get(reader, reader))


def _joined_with(maker: Origin, listed: _Listed, flow: "nx.DiGraph[Origin]", reader: Origin) -> Origin | None:
    """Products of one operand become one node. Of those, the one that the reader takes its part from."""
    alike = (op for op, shown in listed.items() if op is shown and op.op == maker.op and op in flow)
    return next((op for op in alike if nx.has_path(flow, op, reader)), None)


def _relabel(kernel: Kernel, listed: _Listed) -> Kernel:
    name = "_".join([kernel.name.partition("_")[0], *_name_words(kernel, listed)])
    comments = {Comment(str(op)): Comment(str(chore)) for op, chore in listed.items() if chore.serves}
    sections = [replace(s, body=_reworded(s.body, comments)) for s in kernel.sections if comments]
    return replace(
        kernel, name=name, origins=tuple(listed.values()), sections=tuple(sections or kernel.sections)
    )


def _name_words(kernel: Kernel, listed: _Listed) -> list[str]:
    """Where the ops are too many, products keep their place and views lose it."""
    named = [origin for origin in listed.values() if not origin.serves] or listed.values()
    words = list(dict.fromkeys(identifier(origin.op) for origin in named))
    if len(words) <= _OPS_IN_A_NAME:
        return words
    schemas = ((x, ops.lookup(x.op)) for x in kernel.reference.nodes if x.inputs)
    products = {identifier(x.origin.op) for x, schema in schemas if schema.on_cube or schema.multiplies}
    working = {identifier(op.op) for op, kind in _work_in(kernel.reference) if kind > _WorkKind.COPY}
    words = [word for word in words if word in working] or words
    kept = sorted(words, key=lambda word: word not in products)[:_OPS_IN_A_NAME]
    return [word for word in words if word in kept]


def _reworded(block: Block, comments: Mapping[Comment, Comment]) -> Block:
    return map_statements(block, lambda x: comments.get(x, x) if isinstance(x, Comment) else x)
