"""Turns an export's writes into new values.

torch's way is a second trace, which is slow where sizes are symbols. So plain writes are renamed instead:

    index_copy_ = index_copy_(cache, 2, at, rows)      index_copy_ = index_copy(cache, 2, at, rows)
    y = attention(q, cache)                       ->   y = attention(q, index_copy_)
    return y                                           return index_copy_, y

That is right only if nothing else sees the written memory. Any other export is `retraced`, with
the faults of that trace worked around.
"""

import copy
import operator
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import networkx as nx
import torch
from torch._dispatch.python import no_python_dispatcher
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Node

from ascforge.compiler.frontend.torch.call import CONVERTERS, find_by_op
from ascforge.compiler.frontend.torch.tracing import SILENT_WRITERS, has_writes

_PLACING = (
    "copy_",
    "detach_",
    "fill_",
    "index_add_",
    "index_copy_",
    "index_put_",
    "masked_fill_",
    "scatter_",
    "zero_",
)
_COMPUTING = ("add_", "clamp_", "div_", "mul_", "relu_", "sigmoid_", "silu_", "sub_", "tanh_")
"""Without the underscore these would promote their operands, so those must have one dtype."""
_WRITTEN = {
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
}


def with_writes_as_results(exported: Any) -> Any:
    """A copy of the program, with the signature that torch would give it. None if it takes a trace."""
    parts = [part for part in exported.graph_module.modules() if hasattr(part, "graph")]
    if any(has_writes(part.graph) for part in parts[1:]) or any(map(_casts_inside, parts)):
        return None
    graph = _copied(exported.graph)
    order = {node: place for place, node in enumerate(graph.nodes)}
    sources: dict[Node, Node] = {}
    for node in [node for node in graph.nodes if _writes(node)]:
        if not _is_private(node, order, sources):
            return None
        target = node.args[0]
        name, overload = node.target.__name__.split(".")
        node.target = getattr(getattr(torch.ops.aten, name.removesuffix("_")), overload)
        target.replace_all_uses_with(node, lambda user, node=node: order[user] > order[node])
        sources[node] = sources.pop(target, target)
    written = {source.name: node for node, source in sources.items() if source.op == "placeholder"}
    specs = [spec for spec in exported.graph_signature.input_specs if spec.arg.name in written]
    if not all(spec.kind in _WRITTEN for spec in specs) or any(_sharers(exported, x.target) for x in specs):
        return None
    results = graph.output_node().args[0]
    graph.output_node().args = ((*(written[spec.arg.name] for spec in specs), *results),)
    outputs = [
        *(
            OutputSpec(_WRITTEN[x.kind], TensorArgument(written[x.arg.name].name), x.target or x.arg.name)
            for x in specs
        ),
        *exported.graph_signature.output_specs,
    ]
    program = copy.copy(exported)
    program._graph_module = torch.fx.GraphModule(exported.graph_module, graph)
    program._graph_signature = ExportGraphSignature(exported.graph_signature.input_specs, outputs)
    return program


def _copied(graph: torch.fx.Graph) -> torch.fx.Graph:
    """torch's copy renames a node that has a builtin's name, such as `input`, and the signature would not."""
    twin = copy.deepcopy(graph)
    for node, original in zip(twin.nodes, graph.nodes, strict=True):
        node.name = original.name
    return twin


def with_aliases_shown(exported: Any) -> Any:
    """For torch's second trace, which takes a whole op's result for a copy even where it is a view.

    Where that memory is written later, the op's own code runs instead. The op stays, unused, so that those
    after it keep their names.
    """
    graph = _copied(exported.graph)
    order = {node: place for place, node in enumerate(graph.nodes)}
    sharing: nx.utils.UnionFind[Node] = nx.utils.UnionFind()
    for node in graph.nodes:
        if _hides_alias(node):
            sharing.union(node, *node.all_input_nodes[: None if isinstance(node.args[0], list) else 1])
        elif node.all_input_nodes and (node.target is operator.getitem or _declares_alias(node)):
            sharing.union(node, node.all_input_nodes[0])
    last_writes = {sharing[x.all_input_nodes[0]]: order[x] for x in order if _writes(x)}
    hiding = [x for x in order if _hides_alias(x) and last_writes.get(sharing[x], 0) > order[x]]
    for node in hiding:
        with graph.inserting_after(node):
            shown = graph.call_function(_run_composite, (node.target, *node.args))
        node.replace_all_uses_with(shown, propagate_meta=True)
    if not hiding:
        return exported
    program = copy.copy(exported)
    program._graph_module = torch.fx.GraphModule(exported.graph_module, graph)
    return program


@contextmanager
def keeping_needed_copies() -> Iterator[None]:
    """After its second trace torch takes `x` for the new value of `buffer.copy_(x)`.

    That is wrong if the copy broadcasts or casts, and fails if `x` goes to two buffers.
    """
    home, name = torch.export.exported_program, "_remove_unnecessary_copy_op_pass"
    remove = getattr(home, name, None)

    def remove_if_idle(module: torch.fx.GraphModule, signature: Any) -> Any:
        results = module.graph.output_node().all_input_nodes
        copies = [x for x in results if x.target is torch.ops.aten.copy.default]
        sources = [x.args[1] for x in copies]
        is_idle = len(set(sources)) == len(copies) and list(map(_type, sources)) == list(map(_type, copies))
        return remove(module, signature) if remove and is_idle else (module, signature)

    with mock.patch.object(home, name, remove_if_idle, create=True):
        yield


def _type(node: Any) -> object:
    """As text, since to compare symbols would make torch assume the answer."""
    traced = node.meta["val"] if isinstance(node, Node) else node
    return (traced.dtype, str(traced.shape)) if torch.is_tensor(traced) else None


def retraced(exported: Any, decompositions: dict[Any, Any]) -> Any:
    """torch's second trace fails on a written buffer with two names, as in a layer that is used twice.

    The export reads it by one name alone, so meanwhile the others stand for copies.
    """
    unread = {x.name for x in exported.graph.find_nodes(op="placeholder") if not x.users}
    buffers = exported.graph_signature.inputs_to_buffers
    stores = exported.state_dict, exported.constants
    holders = Counter(_home(x) for store in stores for x in store.values() if torch.is_tensor(x))
    stored = {**stores[0], **stores[1]}
    spare = {name for node, name in buffers.items() if node in unread and holders[_home(stored[name])] > 1}
    originals = [{name: store[name] for name in spare & store.keys()} for store in stores]
    program = copy.copy(exported)
    program._state_dict, program._constants = (
        {**store, **{name: x.clone() for name, x in own.items()}}
        for store, own in zip(stores, originals, strict=True)
    )
    program = program.run_decompositions(decompositions)
    for store, own in zip((program.state_dict, program.constants), originals, strict=True):
        store.update(own)
    return program


def _run_composite(op: Any, *args: Any) -> Any:
    """By its C++ code, as in eager PyTorch. A trace puts other rules in Python's dispatcher."""
    with no_python_dispatcher():
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def _hides_alias(node: Node) -> bool:
    """Of the ops that stay whole."""
    aten = torch.ops.aten
    if node.target is aten.dropout.default:
        return not (node.args[2] and node.args[1])
    if node.target is aten.einsum.default:
        return len(node.args[1]) == 1
    if node.target is aten.type_as.default:
        return bool(node.meta["val"].dtype is node.args[0].meta["val"].dtype)
    return node.target in (aten.atleast_1d.Sequence, aten.atleast_2d.Sequence, aten.atleast_3d.Sequence)


def _declares_alias(node: Node) -> bool:
    op = node.target
    return isinstance(op, torch._ops.OpOverload) and any(result.alias_info for result in op._schema.returns)


def _casts_inside(module: torch.fx.GraphModule) -> bool:
    """Under autocast, only a trace shows the casts."""
    regions = module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.wrap_with_autocast)
    return any(node.args[2] for node in regions)


def _writes(node: Node) -> bool:
    if node.target in SILENT_WRITERS:
        return bool(node.args[5] and node.args[3])
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _may_alias(node: Node) -> bool:
    """A composite op, such as `dropout`, may return its operand without saying so."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return bool(node.op == "call_function")
    return bool(
        _declares_alias(node)
        or _hides_alias(node)
        or (op._can_decompose() and not find_by_op(CONVERTERS, op))
    )


def _is_private(write: Node, order: dict[Node, int], earlier: dict[Node, Node]) -> bool:
    """Whether it is a plain write to a tensor that is no view, and of which no view is read afterwards."""
    name, target = write.target.overloadpacket.__name__, write.args[0]
    dtypes = {x.meta["val"].dtype for x in write.all_input_nodes if torch.is_tensor(x.meta.get("val"))}
    if name not in _PLACING and (name not in _COMPUTING or len(dtypes) > 1):
        return False
    if target.op == "get_attr" or (target not in earlier and _may_alias(target)):
        return False

    def views(node: Node) -> list[Node]:
        return [user for user in node.users if order[user] < order[write] and _may_alias(user)]

    aliases = [view for _, view in nx.generic_bfs_edges(nx.DiGraph(), target, views, len(order))]
    return all(order[user] <= order[write] for alias in aliases for user in alias.users)


def _home(x: torch.Tensor) -> int:
    return int(x.untyped_storage().data_ptr()) if x.layout is torch.strided else id(x)


def _sharers(exported: Any, name: str | None) -> list[str]:
    """The other weights in the memory of this one."""
    stored = {**exported.state_dict, **exported.constants}
    homes = {key: _home(x) for key, x in stored.items() if torch.is_tensor(x)}
    return [other for other, home in homes.items() if other != name and home == homes.get(name)]


def write_refusal(exported: Any) -> str | None:
    """For an export that torch cannot rid of its writes: the reason, if it is one that is known."""
    written = {node.all_input_nodes[0].name for node in exported.graph.nodes if _writes(node)}
    for spec in (spec for spec in exported.graph_signature.input_specs if spec.arg.name in written):
        if spec.kind is InputKind.CONSTANT_TENSOR:
            return (
                f"it writes into {spec.target!r}, which torch exported as a constant; make that tensor a "
                "buffer, or export with strict=True if it is one that another object holds too"
            )
        if others := _sharers(exported, spec.target):
            return (
                f"it writes into {spec.target!r}, which shares its memory with {others[0]!r}; "
                "register a .clone() for each, or one buffer that forward slices"
            )
    return None
