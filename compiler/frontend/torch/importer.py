"""Walks an ATen graph and builds ours."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import astuple, replace
from typing import Any

import networkx as nx
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from ascforge.compiler.frontend.arrange import check_table
from ascforge.compiler.frontend.data_lengths import DataDependentError, DataLengths
from ascforge.compiler.frontend.torch import complex_numbers, control, converters, special  # noqa: F401
from ascforge.compiler.frontend.torch.call import CONVERTERS, WIDE, AtenCall, AtenConverter, find_by_op
from ascforge.compiler.frontend.torch.decompositions import find_decomposition
from ascforge.compiler.frontend.torch.locations import Origins, refusal
from ascforge.compiler.frontend.torch.symbols import NoFormulaError, TorchSizes, solve
from ascforge.compiler.frontend.torch.tensors import (
    TORCH_DTYPES,
    AtenTensor,
    TensorMeta,
    graph_dtype,
    map_tensors,
    metas_of,
    tensors_in,
    traced_bound,
    traced_results,
    traced_sizes,
)
from ascforge.compiler.frontend.torch.tracing import trace
from ascforge.ir.builder import Builder
from ascforge.ir.errors import AscforgeError
from ascforge.ir.sizes import FixedSizeNeeded, Size, dim, dims_of, is_fixed
from ascforge.ir.value import Value

aten = torch.ops.aten

_SIZE_QUERIES: dict[Any, Callable[..., int]] = {
    aten.sym_size.int: lambda meta, dim: meta.shape[dim],
    aten.sym_stride.int: lambda meta, dim: meta.strides[dim],
    aten.sym_numel.default: lambda meta: math.prod(meta.shape),
    aten.sym_storage_offset.default: lambda meta: meta.offset,
}
_ROW_OPS = (aten.select.int, aten.select_scatter.default, aten.select_backward.default)


class AtenImporter:
    """Arguments and results are trees of `AtenTensor` and of Python's own values."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.lengths = DataLengths()
        self._fake_mode = FakeTensorMode()
        self._traces: dict[object, torch.fx.GraphModule] = {}
        self._decomposing: list[object] = []

    def run(self, module: torch.fx.GraphModule, arguments: Sequence[Any], *, visible: bool = True) -> Any:
        """Unless `visible`, the graph is the inside of one op, whose nodes the user never wrote."""
        graph, origins = module.graph, Origins(self.builder.name)
        placeholders = graph.find_nodes(op="placeholder")
        symbols = module.meta.get("symbols") or solve(traced_sizes(placeholders, metas_of(list(arguments))))
        # With fixed sizes for its symbols, a program may be run outside what torch assumed of them.
        symbols = {} if is_fixed(symbols) else symbols
        pairs = zip(placeholders, arguments, strict=True)
        values = {x: _as_traced(given, traced_results(x, symbols)) for x, given in pairs}
        for node in _needed(graph):
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                values[node] = AtenTensor.of(found.detach()) if isinstance(found, torch.Tensor) else found
            elif node.op == "call_function":
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                with (
                    self.builder.at(origins.of(node) if visible else self.builder.origin),
                    self.lengths.explaining(),
                ):
                    metas = traced_results(node, symbols)
                    result = self.apply(node.target, args, kwargs, metas, traced_bound(node))
                    result = _as_traced(result, metas)
                if visible and isinstance(result, AtenTensor) and isinstance(result.data, Value):
                    self.builder.label(result.data, node.name)
                values[node] = result
        return torch.fx.node.map_arg(graph.output_node().args[0], values.__getitem__)

    def apply(
        self, op: Any, args: Sequence[Any], kwargs: Any = None, results: Any = None, bound: int | None = None
    ) -> Any:
        """The metas of the op's `results`, and the `bound` of their length, are those that a trace tells."""
        # Some decompositions change their lists, and those of fx are immutable.
        args, kwargs = tuple(list(x) if isinstance(x, list) else x for x in args), dict(kwargs or {})
        if not isinstance(op, torch._ops.OpOverload):
            return control.apply(self, op, args, kwargs)
        if op in _SIZE_QUERIES:
            return _SIZE_QUERIES[op](args[0].meta, *args[1:])
        operands, converter = tensors_in((args, kwargs)), find_by_op(CONVERTERS, op)
        dtypes = {x.meta.dtype for x in operands} | {meta.dtype for meta in _metas(results)}
        ours = converter and results is not None and dtypes.issubset(TORCH_DTYPES.values())
        known = all(x.is_known for x in operands) and is_fixed((args, kwargs))
        if known and not (ours and converter.takes_constants) and not _is_random(op):
            return self._fold(op, args, kwargs, results)
        if op is aten._local_scalar_dense.default or op is aten.item.default:
            return control.as_number(args[0].data.reshape(()))
        _check_numbers(op, args, kwargs)
        origin = self.builder.origin
        widened = op.overloadpacket.__name__ in WIDE and not origin.wide
        with self.builder.at(replace(origin, wide=True) if widened else origin):
            if any(dtype.is_complex for dtype in dtypes) or find_by_op(complex_numbers.RULES, op):
                result = complex_numbers.apply(self, op, _in_schema_order(op, args, kwargs))
            else:
                result = converter and self._convert(converter, op, args, kwargs, results, bound)
            return self._decompose(op, args, kwargs) if result is None else result

    def inline(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Imports a function of torch code."""
        leaves, tree = pytree.tree_flatten((args, kwargs))
        operands = [x for x in leaves if isinstance(x, AtenTensor | Size)]
        structure = []

        def flat(*tensors: torch.Tensor) -> list[Any]:
            given = iter(tensors)
            args, kwargs = tree.unflatten(
                [next(given) if isinstance(x, AtenTensor | Size) else x for x in leaves]
            )
            results, shape = pytree.tree_flatten(function(*args, **kwargs))
            structure.append(shape)
            return list(results)

        key = (function, repr(metas_of((args, kwargs))))
        if key not in self._traces:
            self._traces[key] = trace(flat, metas_of(operands), TorchSizes(self.lengths.counts))
            self._traces[key].meta["structure"] = structure[0]
        graph = self._traces[key]
        return graph.meta["structure"].unflatten(self.run(graph, operands, visible=False))

    def _fold(self, op: Any, args: Any, kwargs: Any, results: Any) -> Any:
        """torch computes what is known, so there any op and any dtype will do."""
        if not tensors_in((args, kwargs)):
            check_table(sum(math.prod(meta.shape) for meta in _metas(results)))
        args, kwargs = map_tensors(AtenTensor.known, (args, kwargs))
        try:
            folded = _for_any_strides(op)(*args, **kwargs)
        except Exception as error:
            raise refusal(error, "torch cannot compute it", "check the model in eager PyTorch") from None
        return pytree.tree_map_only(torch.Tensor, AtenTensor.of, folded)

    def _convert(
        self, converter: AtenConverter, op: Any, args: Any, kwargs: Any, results: Any, bound: int | None
    ) -> Any:
        if converter.selects:
            results = []
            graph_dtype(args[0].meta.dtype)  # a known operand may have one that no result can
        elif results is None:
            results = self._infer(op, args, kwargs)
        metas = [results] if isinstance(results, TensorMeta) else list(results)
        ordered = _in_schema_order(op, args, kwargs)
        call = AtenCall(self.builder, op, metas_of(ordered), metas, self.lengths, bound)
        if not converter.selects and all(meta is None or 0 in meta.shape for meta in metas):
            made = [self.builder.const(0)] * len(metas)
        else:
            values = map_tensors(lambda x: x.value(self.builder), ordered[: converter.arity])
            made = converter.function(call, *values)
        if made is None or converter.selects:
            return pytree.tree_map_only(Value, AtenTensor.of, made)
        pairs = zip([made] if isinstance(made, Value) else made, metas, strict=True)
        tensors = [meta and AtenTensor(meta, _fitted(value, meta)) for value, meta in pairs]
        return tensors[0] if isinstance(results, TensorMeta) else tensors

    def _infer(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The metas of the results, where the trace does not tell them."""
        sizes, mode = TorchSizes(self.lengths.counts), self._fake_mode
        if not is_fixed(metas_of((args, kwargs))):
            mode = FakeTensorMode(shape_env=sizes.env)

        def stand_in(x: Any) -> Any:
            if not isinstance(x, AtenTensor):
                return sizes(x)
            return (0.0 if x.meta.dtype.is_floating_point else 0) if x.is_number else x.meta.empty(sizes)

        try:
            with mode, enable_python_dispatcher() if mode.shape_env else nullcontext():
                fakes, keywords = pytree.tree_map(stand_in, (args, kwargs))
                results = _for_any_strides(op)(*fakes, **keywords)
            sizes.check()
            return pytree.tree_map_only(torch.Tensor, lambda x: TensorMeta.of(x, sizes.symbols), results)
        except (DynamicOutputShapeException, NoFormulaError):
            raise _dynamic_shape(op, args) from None
        except Exception as error:
            raise self._refusal(error, args, "torch refuses its operands", "check the input shapes") from None

    def _decompose(self, op: Any, args: Any, kwargs: Any) -> Any:
        if _is_random(op) and not op._can_decompose():
            raise AscforgeError(
                f"{_name(op)} is random, and kernels draw no random numbers; "
                "call .eval() on the module, or pass the noise as an input"
            )
        function, key = find_decomposition(op), (op, repr(metas_of((args, kwargs))))
        if function is None or key in self._decomposing:
            dynamic = torch.Tag.dynamic_output_shape in op.tags
            raise _dynamic_shape(op, args) if dynamic else _unsupported(op, args)
        self._decomposing.append(key)
        try:
            return self.inline(function, *args, **kwargs)
        except Exception as error:
            what = f"torch cannot decompose {_name(op)}"
            raise self._refusal(error, args, what, "write it with other ops") from None
        finally:
            self._decomposing.pop()

    def _refusal(self, error: Exception, operands: Any, what: str, remedy: str) -> AscforgeError:
        lengths = [x for name, x in dims_of(metas_of(operands)).items() if name in self.lengths.counts]
        if lengths and isinstance(error, GuardOnDataDependentSymNode):
            return FixedSizeNeeded(sum(dim(*astuple(x)) for x in lengths))
        return error if isinstance(error, AscforgeError) else refusal(error, what, remedy)


def _unsupported(op: Any, args: Any) -> AscforgeError:
    dtypes = dict.fromkeys(str(x.meta.dtype).removeprefix("torch.") for x in tensors_in(args))
    operands = f" on {' and '.join(dtypes)}" if dtypes else ""
    return AscforgeError(
        f"{_name(op)}{operands} is not supported; write it with other ops, or run it outside the model"
    )


def _dynamic_shape(op: Any, operands: Any) -> AscforgeError:
    return DataDependentError(
        f"{_name(op)} gives a shape that depends on the data; keep a fixed shape, as torch.where does",
        _unknown_values(operands),
    )


def _unknown_values(operands: Any) -> list[Value]:
    return [x.data for x in tensors_in(operands) if not x.is_known]


def _for_any_strides(op: Any) -> Any:
    """A `view` was traced for strides that its operand need not have here."""
    return aten.reshape.default if op is aten.view.default else op


def _check_numbers(op: Any, args: Any, kwargs: Any) -> None:
    """A number that is known only at run time can be an operand, or pick a row, but cannot be a size."""
    if not any(x.is_number for x in tensors_in((args, kwargs))) or op in _ROW_OPS:
        return
    for formal, given in zip(op._schema.arguments, _in_schema_order(op, args, kwargs), strict=True):
        numbers = [x for x in tensors_in(given) if x.is_number]
        if numbers and not any(kind in str(formal.type) for kind in ("Tensor", "number")):
            raise DataDependentError(
                f"the {formal.name} of {_name(op)} depends on the data; index with a tensor instead",
                _unknown_values(numbers),
            )


def _name(op: Any) -> str:
    return str(op.overloadpacket)


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _needed(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Run-time assertions have no results, so they go too."""
    dag = nx.DiGraph((operand, node) for node in graph.nodes for operand in node.all_input_nodes)
    dag.add_node(graph.output_node())
    live = nx.ancestors(dag, graph.output_node())
    return [node for node in graph.nodes if node in live]


def _in_schema_order(op: Any, args: Any, kwargs: Any) -> list[Any]:
    return [*args, *(kwargs.get(x.name, x.default_value) for x in op._schema.arguments[len(args) :])]


def _metas(results: Any) -> list[TensorMeta]:
    return [leaf for leaf in pytree.tree_leaves(results) if leaf is not None]


def _as_traced(result: Any, meta: Any) -> Any:
    """With the strides that later nodes were traced for."""
    if not isinstance(result, AtenTensor) or not isinstance(meta, TensorMeta):
        return result
    same = (meta.dtype, meta.shape) == (result.meta.dtype, result.meta.shape)
    return replace(result, meta=meta) if same else result


def _fitted(value: Value, meta: TensorMeta) -> Value:
    type = meta.type
    value = value.cast(type.dtype)
    if not type.size:
        return value.full(0, type.shape)
    return value.reshape(type.shape) if value.type.size == type.size else value.broadcast(type.shape)
