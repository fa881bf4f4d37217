"""Runs torch code on tensors without elements, to get its ATen graph."""

import io
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from ascforge.compiler.frontend.torch.symbols import TorchSizes
from ascforge.compiler.frontend.torch.tensors import TensorMeta

SILENT_WRITERS = (torch.ops.aten.batch_norm.default, torch.ops.aten.instance_norm.default)
# Functionalisation knows the views of ATen, but not those of prims.
_PRIM_VIEWS = {
    op: op.impl_aten
    for op in (
        getattr(torch.ops.prims, name).default
        for name in (
            *("as_strided", "broadcast_in_dim", "collapse_view", "split_dim", "squeeze", "transpose"),
            "view_of",
        )
    )
}


def trace(
    function: Callable[..., Any], metas: Sequence[TensorMeta | int], sizes: TorchSizes, *, lines: bool = False
) -> torch.fx.GraphModule:
    """The graph is free of writes. With `lines`, each node has the stack that made it.

    An argument is a tensor or a run-time size. The graph's `meta["symbols"]` has our sizes for its symbols.
    """
    with FakeTensorMode(shape_env=sizes.env, allow_non_fake_inputs=True, static_shapes=True):
        fakes = [x.empty(sizes) if isinstance(x, TensorMeta) else sizes(x) for x in metas]
    # With oneDNN, torch would hide an LSTM in one opaque op.
    plain = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with plain, enable_python_dispatcher(), torch.fx.traceback.preserve_node_meta(lines):
        graph = make_fx(function, _PRIM_VIEWS, "fake", record_stack_traces=lines)(*fakes)
        if lines:
            _share_lines(graph.graph)
        if has_writes(graph.graph):
            pure = torch.func.functionalize(torch.fx.Interpreter(graph).run)
            graph = make_fx(lambda *tensors: pure(*tensors), tracing_mode="fake")(*fakes)
    sizes.check()
    graph.meta["symbols"] = sizes.symbols
    return graph


def _share_lines(graph: torch.fx.Graph) -> None:
    """A backward node takes the stack of its forward node, which has the same number in autograd."""
    stacks: dict[int, str] = {}
    for node in graph.nodes:
        if node.op == "call_function" and "seq_nr" in node.meta:
            if "in forward" in (node.stack_trace or ""):
                stacks.setdefault(node.meta["seq_nr"], node.stack_trace)
            else:
                node.stack_trace = stacks.get(node.meta["seq_nr"])


def has_writes(graph: torch.fx.Graph) -> bool:
    """A batch norm writes its statistics without saying so."""
    ops = [node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    return any(op._schema.is_mutable or op in SILENT_WRITERS for op in ops)


@contextmanager
def quietly() -> Iterator[None]:
    """torch warns of its own internals, and prints whole graphs and tracebacks when a trace fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)


def attributes_of(module: torch.nn.Module) -> dict[torch.nn.Module, dict[str, Any]]:
    return {layer: dict(vars(layer)) for layer in module.modules()}


@contextmanager
def with_attributes(attributes: Mapping[torch.nn.Module, dict[str, Any]]) -> Iterator[None]:
    """Puts a module in the mode that `attributes` record, and afterwards undoes what it assigns to itself."""

    def assign(values: Mapping[torch.nn.Module, dict[str, Any]]) -> None:
        for layer, own in values.items():
            vars(layer).clear()
            vars(layer).update(own)

    before = {layer: dict(vars(layer)) for layer in attributes}
    assign(attributes)
    try:
        yield
    finally:
        assign(before)


class _Aliases(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._homes = {
            id(buffer): (buffer, layer, name)
            for layer in module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
        }

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if any(id(x) in self._homes for x in pytree.tree_leaves((args, kwargs))):
            args, kwargs = pytree.tree_map(self._current, (args, kwargs))
        return function(*args, **(kwargs or {}))

    def _current(self, x: Any) -> Any:
        return getattr(*self._homes[id(x)][1:]) if id(x) in self._homes else x


@contextmanager
def following_aliases(module: torch.nn.Module) -> Iterator[None]:
    """An object such as a static cache may hold a module's buffers too. torch swaps only the module's own
    for its stand-ins, so while `forward` runs, this swaps the others whenever an op is given one."""
    aliases, running = _Aliases(module), ExitStack()
    with (
        module.register_forward_pre_hook(lambda *_: running.enter_context(aliases) and None),
        module.register_forward_hook(lambda *_: running.close()),
        running,  # an export runs no hook after an error
    ):
        yield


_Slot = tuple[dict[str, Any], str]
"""A layer's buffers, and the name of one."""


@contextmanager
def replaced_twins(module: torch.nn.Module) -> Iterator[list[_Slot]]:
    """Lists the buffers that start as one tensor with another, and to which `forward` assigns a new one.

    An export takes that for a write into the tensor, which the other would see.
    """
    slots = [(layer._buffers, name) for layer in module.modules() for name in layer._buffers]
    holders = Counter(id(buffers[name]) for buffers, name in slots if buffers[name] is not None)
    twins = [(buffers, name) for buffers, name in slots if holders[id(buffers[name])] > 1]
    before: list[torch.Tensor] = []
    replaced: list[_Slot] = []

    def compare(*_: object) -> None:
        replaced.extend(slot for slot, x in zip(twins, before, strict=False) if slot[0][slot[1]] is not x)

    with (
        module.register_forward_pre_hook(lambda *_: before.extend(buffers[name] for buffers, name in twins)),
        module.register_forward_hook(compare),
    ):
        yield replaced


@contextmanager
def with_own_copies(slots: Sequence[_Slot]) -> Iterator[None]:
    with ExitStack() as undo:
        for buffers, name in slots:
            undo.callback(buffers.__setitem__, name, buffers[name])
            buffers[name] = buffers[name].clone()
        yield
