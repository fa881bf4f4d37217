"""Which ONNX ops can be compiled, and the one message that lists those of a model that cannot."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

import onnx

from ascforge.compiler.frontend.onnx.converters import CONVERTERS
from ascforge.compiler.frontend.onnx.functions import MAX_NESTING, FunctionKey, function_key
from ascforge.compiler.frontend.onnx.ordering import needed_in_subgraph, needed_nodes, node_name, reads
from ascforge.compiler.frontend.onnx.schemas import domain_of, qualified_name
from ascforge.ir.errors import AscforgeError

INLINED = frozenset(
    """AffineGrid BlackmanWindow CausalConvWithState CenterCropPad GeGLU GroupedMatMul HammingWindow
    HannWindow LinearAttention NegativeLogLikelihoodLoss RotaryEmbedding Shrink SoftmaxCrossEntropyLoss
    SwiGLU Swish""".split()  # noqa: SIM905
)
"""Ops that are compiled from the function body in their schema."""
WIDE = frozenset(
    """Acos AffineGrid Asin Atan ConvInteger DFT DequantizeLinear DynamicQuantizeLinear DynamicQuantizeMatMul
    GridSample LRN LpNormalization LpPool MatMulInteger MatMulIntegerToFloat MeanVarianceNormalization
    NegativeLogLikelihoodLoss OneHot QAttention QGemm QuantizeLinear ReduceL1 ReduceLogSum ReduceLogSumExp
    NonMaxSuppression ReduceSumSquare STFT SoftmaxCrossEntropyLoss TopK Unique""".split()  # noqa: SIM905
) | {name.rpartition(".")[2] for name in CONVERTERS if "QLinear" in name}
"""Ops that mixed precision leaves in f32, because their steps would overflow or must count exactly."""
_MAY_HIDE_DATA = ("Shape", "Size", "CastLike", "EyeLike", "SequenceAt", "SequenceLength")
"""Their results can be constants although an operand is not."""


def supported_ops() -> dict[str, str]:
    """Each supported op type, in alphabetical order, with its family."""
    families = {name: converter.__module__.rpartition(".")[2] for name, converter in CONVERTERS.items()}
    families |= {name: "function" for name in INLINED if onnx.defs.has(name)}
    return dict(sorted(families.items()))


def check_support(
    nodes: Iterable[onnx.NodeProto],
    varies: Callable[[str], bool],
    functions: Mapping[FunctionKey, onnx.FunctionProto],
) -> None:
    """`nodes` are in running order, and `varies` says which values given to them are run-time data."""
    missing: dict[tuple[str, str], list[str]] = defaultdict(list)
    survey = _Survey(functions)
    survey.walk(nodes, varies)
    for node in survey.unsupported.values():
        missing[domain_of(node), node.op_type].append(node_name(node))
    if not missing:
        return
    lines = [_describe(domain, op_type, names) for (domain, op_type), names in sorted(missing.items())]
    count = "1 operator is" if len(lines) == 1 else f"{len(lines)} operators are"
    remedy = "Rewrite these with the ops that 'ascforge ops' lists, or cut the model before them."
    raise AscforgeError("\n".join([f"{count} not supported:", *lines, remedy]))


def _describe(domain: str, op_type: str, names: list[str]) -> str:
    kind = f" of domain {domain!r}" if domain else ""
    nodes = "1 node," if len(names) == 1 else f"{len(names)} nodes, such as"
    return f"  {op_type!r}{kind}: {nodes} {names[0]!r}"


class _Survey:
    """Follows run-time data through a graph, its functions and its branches, noting unsupported nodes."""

    def __init__(self, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
        self.functions = functions
        self.unsupported: dict[Hashable, onnx.NodeProto] = {}
        """By their place in the file, so that a function's nodes count once however often it is called."""
        self._calls: dict[Hashable, set[str]] = {}
        self._depth = 0

    def walk(
        self, nodes: Iterable[onnx.NodeProto], varies: Callable[[str], bool], place: Hashable = None
    ) -> set[str]:
        """The results of `nodes` that are sure to be run-time data."""
        data: set[str] = set()

        def is_data(name: str) -> bool:
            return name in data or varies(name)

        for node in nodes:
            here, constant = (place, tuple(node.output)), not any(map(is_data, reads(node)))
            if function_key(node) in self.functions:
                data.update(self._call(node, is_data))
            elif qualified_name(node) not in CONVERTERS and qualified_name(node) not in INLINED:
                self.unsupported[here] = node
                data.update(() if constant else node.output)
            elif node.op_type == "If":
                # A condition that may turn out constant runs one branch, which is checked once it is known.
                if any(map(is_data, node.input)):
                    self._subgraphs(node, is_data, here)
                    data.update(node.output)
            elif node.op_type in ("Loop", "Scan"):
                self._subgraphs(node, is_data, here)
            elif not constant and node.op_type not in _MAY_HIDE_DATA:
                data.update(node.output)
        return data

    def _subgraphs(self, node: onnx.NodeProto, varies: Callable[[str], bool], place: Hashable) -> None:
        for attribute in node.attribute:
            nodes = needed_in_subgraph(attribute.g, [info.name for info in attribute.g.output])
            self.walk(nodes, varies, (place, attribute.name))

    def _call(self, node: onnx.NodeProto, varies: Callable[[str], bool]) -> list[str]:
        key = function_key(node)
        function = self.functions[key]
        data = frozenset(
            formal for formal, name in zip(function.input, node.input, strict=False) if varies(name)
        )
        results = {formal: name for formal, name in zip(function.output, node.output, strict=False) if name}
        call = key, data, tuple(results)
        if call not in self._calls and self._depth < MAX_NESTING:
            self._calls[call] = set()  # what a function that calls itself finds
            self._depth += 1
            nodes = needed_nodes(function.node, set(function.input), results)
            self._calls[call] = self.walk(nodes, data.__contains__, key) | data
            self._depth -= 1
        return [name for formal, name in results.items() if formal in self._calls.get(call, ())]
