"""Walks an ONNX model and builds its graph."""

from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from ascforge.compiler.frontend.data_lengths import DataLengths
from ascforge.compiler.frontend.free_axes import UnboundError, with_tied_axes
from ascforge.compiler.frontend.onnx import folding, functions
from ascforge.compiler.frontend.onnx.call import Call, Item, NotConstantError, as_value
from ascforge.compiler.frontend.onnx.converters import CONVERTERS
from ascforge.compiler.frontend.onnx.inputs import (
    bind_inputs,
    declared_inputs,
    fitted,
    replaced_weights,
    trained_names,
)
from ascforge.compiler.frontend.onnx.loading import OnnxModel, Source, load_model
from ascforge.compiler.frontend.onnx.ordering import needed_nodes, node_name, outer_reads, reads
from ascforge.compiler.frontend.onnx.schemas import (
    Opsets,
    checked_schema,
    opsets_of,
    qualified_name,
    standard_opset,
)
from ascforge.compiler.frontend.onnx.support import WIDE, check_support
from ascforge.compiler.frontend.onnx.tensors import TensorReader, is_graph_dtype
from ascforge.compiler.frontend.size_arithmetic import simplified
from ascforge.compiler.passes.branches import guard_reads
from ascforge.ir.builder import Builder
from ascforge.ir.constants import Constant, Deferred
from ascforge.ir.dtypes import DType, Shape, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node, Origin
from ascforge.ir.limits import check_node_count, check_unrolling
from ascforge.ir.sizes import Binding, bind, is_fixed
from ascforge.ir.value import Value


def import_onnx(
    model: Source,
    *,
    shapes: Mapping[str, Shape] = {},
    dims: Mapping[str, int] = {},
    constants: Mapping[str, Constant] = {},
) -> Graph:
    """`shapes` and `dims` bind free axes. `constants` replace initializers, or fix inputs, which then go."""
    model = load_model(model)
    return with_tied_axes(lambda ties: _Importer(model).run(shapes, dims, constants, ties))


def import_with_parameters(
    model: Source,
    *,
    shapes: Mapping[str, Shape] = {},
    dims: Mapping[str, int] = {},
    constants: Mapping[str, Constant] = {},
) -> tuple[Graph, dict[str, Constant]]:
    """As `import_onnx`, but trained weights stay inputs, to be differentiated. Also gives their values."""
    model = load_model(model)
    names = set(trained_names(model))

    def run(ties: Binding) -> tuple[Graph, dict[str, Constant]]:
        importer = _Importer(model, names)
        return importer.run(shapes, dims, constants, ties), importer.parameters

    while True:
        try:
            return with_tied_axes(run)
        except NotConstantError as error:  # such as Resize's scales, which only look like a weight
            if names.isdisjoint(error.inputs):
                raise
            names.difference_update(error.inputs)


def check_importable(model: Source) -> None:
    """Raises what an import would, as far as that shows without the inputs' shapes and values."""
    with suppress(UnboundError, NotConstantError):
        import_onnx(model)


@dataclass(frozen=True)
class _Scope:
    """The values that the nodes of one graph or function body can name."""

    values: MutableMapping[str, Item | None]
    opsets: Opsets
    callers: tuple[str, ...] = ()
    """The nodes whose bodies enclose this one."""
    visible: bool = True
    """False inside the standard's definition of an op, whose nodes and names the user never wrote."""
    repeats: int = 1
    """How many more times, at the least, the enclosing loops will import these nodes."""


class _Importer:
    def __init__(self, model: OnnxModel, trained: Container[str] = ()) -> None:
        self.model = model
        self.trained = trained
        self.parameters: dict[str, Constant] = {}
        self.builder = Builder(model.name)
        ends = (*model.proto.graph.input, *model.proto.graph.output)
        self.declared = {end.name: end.type.tensor_type.shape for end in ends}
        self.dequantized: dict[Node, tuple[Value, Value, Value | None]] = {}
        self.lengths = DataLengths()
        self.functions = functions.local_functions(model.proto)
        self.tensors = TensorReader(model.path)
        self.converted = 0
        self.has_sizes = False

    def run(
        self,
        shapes: Mapping[str, Shape],
        dims: Mapping[str, int],
        constants: Mapping[str, Constant],
        ties: Binding,
    ) -> Graph:
        graph = self.model.proto.graph
        with self.builder.at(Origin("", self.model.where)):
            inputs = declared_inputs(self.model)
            nodes = self._needed(graph, set(inputs))
            # Missing ops come first: no option that the user could add would get past them.
            check_support(nodes, lambda name: name in inputs and name not in constants, self.functions)
            weights = replaced_weights(self.model, inputs, constants)
            scope = _Scope({}, opsets_of(self.model.proto.opset_import))
            for node in nodes:
                if functions.function_key(node) not in self.functions:
                    with self.builder.at(self._origin(node, scope)):
                        checked_schema(node, standard_opset(scope.opsets))
            fixed = {name: array for name, array in constants.items() if name in inputs}
            shapes = {**shapes, **{name: array.shape for name, array in fixed.items()}}
            self._define_inputs(scope, bind(bind_inputs(self.model, shapes, dims), ties), fixed)
            results = self._run_graph(graph, nodes, scope, weights)
        names = [info.name for info in graph.output]
        built = self.lengths.finish(
            self.builder, dict(zip(names, map(self._output, names, results), strict=True))
        )
        return guard_reads(built) if any(node.origin.op == "If" for node in built.nodes) else built

    def _define_inputs(
        self, scope: _Scope, types: Mapping[str, TensorType], fixed: Mapping[str, Constant]
    ) -> None:
        self.has_sizes = not is_fixed(types)
        for name, type in types.items():
            if name in fixed:
                self._define(scope, name, fitted(name, fixed[name], type.dtype.numpy, type.shape))
            else:
                value = self.builder.input(name, type)
                # Nothing about an empty input is unknown, so whatever is computed from it alone folds.
                self._define(
                    scope,
                    name,
                    value if type.size else self.builder.const(0, type.dtype).broadcast(type.shape),
                )

    def _output(self, name: str, tensor: Item) -> Value:
        with self.builder.at(Origin("", f"{self.model.where}: output {name!r}")):
            return as_value(self.builder, tensor)

    def _needed(self, graph: onnx.GraphProto, outer: set[str]) -> list[onnx.NodeProto]:
        if graph.sparse_initializer:
            raise AscforgeError("sparse initializers are not supported; save the weights dense")
        given = outer | {tensor.name for tensor in graph.initializer}
        return needed_nodes(graph.node, given, [info.name for info in graph.output])

    def _run_graph(
        self,
        graph: onnx.GraphProto,
        nodes: Sequence[onnx.NodeProto],
        scope: _Scope,
        weights: Mapping[str, Constant] = {},
    ) -> list[Item]:
        results = [info.name for info in graph.output]
        used = {name for node in nodes for name in reads(node)}.union(results)
        for name, stored in {
            tensor.name: tensor for tensor in graph.initializer if tensor.name in used
        }.items():
            array = weights[name] if name in weights else self.tensors.open(stored)
            if name in self.trained and not scope.callers:
                self.parameters[name] = array
                self._define(
                    scope, name, self.builder.input(name, TensorType(DType.of(array.dtype), array.shape))
                )
            else:
                self._define(scope, name, array)
        return self._run_nodes(nodes, scope, results)

    def _run_nodes(
        self, nodes: Sequence[onnx.NodeProto], scope: _Scope, results: Sequence[str]
    ) -> list[Item]:
        if len(scope.callers) > functions.MAX_NESTING:
            raise AscforgeError(
                f"functions nest over {functions.MAX_NESTING} deep; one of them probably calls itself"
            )
        for node in nodes:
            self.converted += 1
            check_node_count(self.converted)
            with self.builder.at(self._origin(node, scope)):
                tensors = self._convert(node, scope)
                if any(node.output[len(tensors) :]):
                    raise AscforgeError(
                        f"only {len(tensors)} output(s) can be computed; leave the others out"
                    )
                for name, tensor in zip(node.output, tensors, strict=False):
                    if name:
                        self._define(scope, name, tensor)
        found = [result for name in results if (result := scope.values[name]) is not None]
        if len(found) < len(results):
            raise AscforgeError("a result is an input that was left out; pass that input")
        return found

    def _origin(self, node: onnx.NodeProto, scope: _Scope) -> Origin:
        if not scope.visible:
            return self.builder.origin
        where = f"{self.model.where}: node {'/'.join((*scope.callers, node_name(node)))!r}"
        return Origin(node.op_type, where, wide=node.op_type in WIDE, note=self.builder.origin.note)

    def _define(self, scope: _Scope, name: str, tensor: Item | Deferred) -> None:
        if isinstance(tensor, np.ndarray | np.generic | Deferred):
            tensor = self.builder.const(tensor) if is_graph_dtype(tensor.dtype) else np.asarray(tensor)
        if isinstance(tensor, Value) and (self.has_sizes or self.lengths.counts):
            tensor = simplified(tensor)
        if isinstance(tensor, Value) and not scope.callers:
            self.builder.label(tensor, name)
        scope.values[name] = tensor

    def _convert(self, node: onnx.NodeProto, scope: _Scope) -> Sequence[Item]:
        inputs = [scope.values[name] if name else None for name in node.input]
        inner = replace(scope, callers=(*scope.callers, node_name(node)))
        if function := self.functions.get(functions.function_key(node)):
            return self._inline(function, node, inputs, inner)
        opset = standard_opset(scope.opsets)
        run = partial(self._run_subgraph, inner)
        call = Call(
            self.builder,
            node,
            checked_schema(node, opset),
            opset,
            inputs,
            self.model.path,
            run,
            self.dequantized,
            self.lengths,
            self.declared,
        )
        if folding.needs_folding(call):
            return folding.fold(call)
        if qualified_name(node) not in CONVERTERS:
            return self._inline(functions.standard_body(call), node, inputs, replace(inner, visible=False))
        with _malformed_as_bad_input(call), self.lengths.explaining():
            result = CONVERTERS[qualified_name(node)](call)
        return result if isinstance(result, Sequence) else [result]

    def _inline(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Item | None],
        scope: _Scope,
    ) -> list[Item]:
        if len(inputs) > len(function.input):
            raise AscforgeError(f"the function takes {len(function.input)} input(s), not {len(inputs)}")
        values: dict[str, Item | None] = dict.fromkeys(function.input)
        values.update(zip(function.input, inputs, strict=False))
        scope = replace(scope, values=values, opsets={**scope.opsets, **opsets_of(function.opset_import)})
        wanted = [formal for formal, actual in zip(function.output, node.output, strict=False) if actual]
        nodes = needed_nodes(functions.bound_nodes(function, node), values, wanted)
        self._check_support(nodes, scope)
        results = dict(zip(wanted, self._run_nodes(nodes, scope, wanted), strict=True))
        return [results.get(formal, np.empty(0)) for formal in function.output]

    def _run_subgraph(
        self, scope: _Scope, graph: onnx.GraphProto, inputs: Sequence[Item], trips_left: int = 0
    ) -> list[Item]:
        names = [info.name for info in graph.input]
        if len(names) != len(inputs):
            raise AscforgeError(f"its body takes {len(names)} input(s), not {len(inputs)}; export it again")
        scope = replace(scope, values=ChainMap(dict(zip(names, inputs, strict=True)), scope.values))
        scope = replace(scope, repeats=scope.repeats * trips_left or 1)
        nodes = self._needed(graph, {*outer_reads(graph), *names})
        check_unrolling(self.converted, len(nodes), scope.repeats)
        self._check_support(nodes, scope)
        return self._run_graph(graph, nodes, scope)

    def _check_support(self, nodes: Sequence[onnx.NodeProto], scope: _Scope) -> None:
        check_support(
            nodes,
            lambda name: name in scope.values and not folding.is_known(scope.values[name]),
            self.functions,
        )


@contextmanager
def _malformed_as_bad_input(call: Call) -> Iterator[None]:
    """Converters explain the mistakes that people make. A damaged file can hold any other."""
    try:
        with np.errstate(all="ignore"):
            yield
    except MemoryError:
        raise AscforgeError("its constants do not fit in memory; compile a smaller shape") from None
    except (ValueError, IndexError, ArithmeticError) as error:
        operands = ", ".join(str(x.type) for x in call.inputs if isinstance(x, Value))
        raise AscforgeError(
            f"its operands ({operands}) and attributes do not agree ({error}); "
            "check the input shapes, and the model with onnx.checker"
        ) from error
