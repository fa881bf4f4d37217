"""Runs torch code on tensors without elements, to get its ATen graph."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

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
