"""Keeps the side of a `select` that is not taken from doing harm, although it is computed.

A *guard* of a node is a bool value that broadcasts to its shape: where a guard is false, the node's element
reaches no result. Autodiff uses guards to keep NaN out of gradients, and `guard_reads` to keep indices
in range.
"""

from collections.abc import Iterable, Reversible

import networkx as nx

from ascforge.ir import ops
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Graph, Node
from ascforge.ir.value import Value

Guards = tuple[Value, ...]


def find_guards(builder: Builder, nodes: Reversible[Node], results: Iterable[Node]) -> dict[Node, Guards]:
    """Those that all uses of a node have in common. `nodes` has operands first, and may end at any leaf."""
    guards: dict[Node, Guards] = dict.fromkeys(results, ())
    for node in reversed(nodes):
        if node in guards and node.inputs:
            y = Value(builder, node)
            with builder.at(node.origin):
                for x, own in zip(y.operands, operand_guards(y, guards[node]), strict=True):
                    here = tuple(_narrowed(guard, x) for guard in own)
                    guards[x.node] = tuple(guard for guard in guards.get(x.node, here) if guard in here)
    return guards


def operand_guards(y: Value, guards: Guards) -> list[Guards]:
    """The guards of each operand as `y` uses it. An elementwise op's may be larger than the operand."""
    if y.node.op == "select":
        condition = y.operands[0]
        return [guards, (*guards, condition), (*guards, ~condition)]
    if not guards or ops.lookup(y.node.op).kind is ops.Kind.ELEMENTWISE:
        return [guards] * len(y.node.inputs)
    if not _is_pointwise(y.node):
        guards = tuple(moved for guard in guards if (moved := _through(y, guard)))
    return [tuple(_narrowed(guard, x) for guard in guards) for x in y.operands]


def _is_pointwise(node: Node) -> bool:
    """Whether each element comes from the same position of the operands, as they are broadcast."""
    schema = ops.lookup(node.op)
    if schema.kind is not ops.Kind.COMPOSITE or schema.expand is None:
        return schema.kind is ops.Kind.ELEMENTWISE or node.op == "broadcast"
    apart = Builder()
    result = schema.expand(*(apart.input(str(i), x.type) for i, x in enumerate(node.inputs)), **node.attrs)
    return all(_is_pointwise(part) for part in apart.finish({"y": result}).nodes if part.inputs)


def _through(y: Value, guard: Value) -> Value | None:
    if guard.type.size == 1:
        return guard.reshape(())
    match y.node.op:
        case "reshape":
            return guard.broadcast(y.shape).reshape(y.operands[0].shape)
        case "transpose":
            perm = y.node.attrs["perm"]
            return guard.with_rank(y.rank).transpose([perm.index(axis) for axis in range(y.rank)])
    if "axes" in y.node.attrs and [x.rank for x in y.operands] == [y.rank]:
        return _anywhere(guard.with_rank(y.rank), y.node.attrs["axes"])
    return None


def _anywhere(guard: Value, axes: Iterable[int]) -> Value:
    along = [axis for axis in axes if guard.shape[axis] != 1]
    return guard.cast(DType.F32).reduce("sum", along) > 0 if along else guard


def _narrowed(guard: Value, x: Value) -> Value:
    """For an operand that was broadcast, whose element counts if any of its copies does."""
    extra = max(guard.rank - x.rank, 0)
    shape = (1,) * extra + x.shape[max(x.rank - guard.rank, 0) :]
    reduced = _anywhere(guard, [axis for axis, extent in enumerate(shape) if extent == 1])
    return reduced.reshape(reduced.shape[extra:])


def guard_reads(graph: Graph) -> Graph:
    """Gives a gather the index 0 where its result is not used.

    %3 = gather(%0, %1)          %3 = select(%2, %1, 0)
    %4 = select(%2, %3, 0)  ->   %4 = gather(%0, %3)
                                 %5 = select(%2, %4, 0)
    """
    reads = [node for node in graph.nodes if (at := ops.indices_of(node)) and not at.is_constant]
    scratch = Builder()
    guards = find_guards(scratch, graph.nodes, graph.outputs.values()) if reads else {}
    safe = {}
    for node in filter(guards.get, reads):
        with scratch.at(node.origin):
            safe[node] = (
                node.inputs[0],
                _safe_indices(Value(scratch, node), guards[node]).node,
                *node.inputs[2:],
            )
    if not safe:
        return graph
    # A condition may now be needed earlier than it was computed.
    dag: nx.DiGraph[Node] = nx.DiGraph()
    dag.add_nodes_from(graph.nodes)
    pending = list(graph.nodes)
    for node in pending:
        operands = safe.get(node, node.inputs)
        pending.extend(operand for operand in operands if operand not in dag)
        dag.add_edges_from((operand, node) for operand in operands)
    builder = Builder(graph.name)
    new: dict[Node, Value] = {}
    for node in nx.lexicographical_topological_sort(dag, key={x: i for i, x in enumerate(dag)}.__getitem__):
        with builder.at(node.origin):
            new[node] = builder.replay(node, [new[operand] for operand in safe.get(node, node.inputs)])
        if node in graph.names:
            builder.label(new[node], graph.names[node])
    return builder.finish({name: new[node] for name, node in graph.outputs.items()})


def _safe_indices(y: Value, guards: Guards) -> Value:
    indices, first = y.operands[1], y.node.attrs["axis"]
    own = range(first, first + indices.rank)
    scatters = len(y.operands) > 2
    if scatters or ops.lookup(y.node.op).kind is ops.Kind.COMPOSITE:
        for guard in guards:  # a scatter needs all its indices or none, and `gather_elements` one for each
            whole = _anywhere(guard, range(guard.rank)).reshape(()) if scatters else guard
            indices = whole.select(indices, 0)
        return indices
    for guard in guards:
        used = _anywhere(guard.with_rank(y.rank), [axis for axis in range(y.rank) if axis not in own])
        indices = used.reshape([used.shape[axis] for axis in own]).select(indices, 0)
    return indices
