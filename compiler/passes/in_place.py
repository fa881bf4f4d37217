"""Decides which results take over the memory of an earlier value. The graph itself stays pure."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import networkx as nx

from ascforge.ir import ops
from ascforge.ir.graph import Graph, Node, Origin


def write_in_place(graph: Graph, state: Mapping[str, str]) -> tuple[Graph, dict[Node, Node]]:
    """
    %2 = scatter(%cache, ...)           %2 = scatter(%cache, ...)      over %cache, which is state
    %3 = scatter(%x, ...)         ->    %4 = copy(%x)
                                        %3 = scatter(%4, ...)          over %4

    Returns the graph and, for each such result, the value that it overwrites. A scatter always overwrites its
    base, and a state output its input. Where the old value is needed later, a copy stands between the two.
    `state` names, for an output, its input.
    """
    pairs = {graph.outputs[new]: graph.inputs[old] for new, old in state.items()}
    owners = _Owners(graph, {new: old for new, old in pairs.items() if new.inputs})
    copied = {node for node in graph.nodes if ops.overwrites(node) and not owners.take_base(node)}
    late = {
        node: Origin("Identity", f"state {name!r}")
        for name, node in graph.outputs.items()
        if node in owners.state and not owners.take_state(node)
    }

    made: dict[Node, Node] = {}
    stored: dict[Node, Node] = {}
    nodes: list[Node] = []
    overwrites: dict[Node, Node] = {}

    def copy(node: Node, origin: Origin) -> Node:
        nodes.append(Node("copy", (node,), node.type, origin))
        return nodes[-1]

    position = {node: number for number, node in enumerate(graph.nodes)}
    for node in nx.lexicographical_topological_sort(owners.order, position.__getitem__):
        operands = [made[operand] for operand in node.inputs]
        if node in copied:
            operands[0] = copy(operands[0], node.origin)
        made[node] = node if tuple(operands) == node.inputs else replace(node, inputs=tuple(operands))
        nodes.append(made[node])
        if ops.overwrites(node):
            overwrites[made[node]] = ops.base_of(made[node])
        if node in late and ops.is_view(node):  # what it shows may be overwritten before the end
            stored[node] = copy(made[node], late[node])
    outputs = {name: made[node] for name, node in graph.outputs.items()}
    for name, node in graph.outputs.items():
        if node in late:
            outputs[name] = copy(stored.get(node, made[node]), late[node])
        if node in owners.replaced:
            overwrites[outputs[name]] = made[owners.replaced[node]]
    names = {made[node]: name for node, name in graph.names.items() if node in made}
    return Graph(graph.name, nodes, graph.inputs, outputs, names), overwrites


class _Owners:
    """Hands memory from value to value, for as long as each one's readers can all run before its heir."""

    def __init__(self, graph: Graph, state: Mapping[Node, Node]) -> None:
        self.graph, self.state = graph, state
        self.order = graph.dag.copy()
        self.heirs: dict[Node, Node] = {}
        self.replaced: dict[Node, Node] = {}
        """For each state output that no scatter brings there: the last value in its input's memory."""

    def take_base(self, scatter: Node) -> bool:
        base = ops.base_of(scatter)
        if base.is_input:
            free = any(old is base and scatter in self._lineage(new) for new, old in self.state.items())
        else:
            free = bool(base.inputs) and not ops.is_view(base) and not self.graph.is_output(base)
        apart = all(ops.view_chain(operand)[0] is not base for operand in scatter.inputs[1:])
        return free and apart and base not in self.heirs and self._take(base, scatter)

    def take_state(self, new: Node) -> bool:
        """Whether the output can be written straight to its input's memory, and not by a copy at the end."""
        old = self.state[new]
        while old in self.heirs:
            old = self.heirs[old]
        if old is new:
            return True
        self.replaced[new] = old
        direct = not ops.is_view(new) and not ops.overwrites(new) and _reads_in_step(new, old)
        return direct and self._take(old, new)

    def _lineage(self, node: Node) -> Iterator[Node]:
        """The scatters that end in this output and in no other."""
        while ops.overwrites(node):
            yield node
            node = ops.base_of(node)
            if self.graph.is_output(node):
                return

    def _take(self, old: Node, heir: Node) -> bool:
        readers = set(self._readers(old)) - {heir}
        if readers and not readers.isdisjoint(nx.descendants(self.order, heir)):
            return False
        self.order.add_edges_from((reader, heir) for reader in readers)
        self.heirs[old] = heir
        return True

    def _readers(self, node: Node) -> Iterator[Node]:
        for user in self.graph.users(node):
            yield user
            if ops.is_view(user):
                yield from self._readers(user)


def _reads_in_step(node: Node, old: Node) -> bool:
    """Whether each element of the result needs no element of `old` but the one that it replaces."""
    elementwise = ops.lookup(node.op).kind is ops.Kind.ELEMENTWISE
    return all(elementwise and x is old for x in node.inputs if ops.view_chain(x)[0] is old)
