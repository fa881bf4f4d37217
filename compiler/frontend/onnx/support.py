"""Which ONNX ops can be compiled, and the one message that lists those of a model that cannot."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx

from ascforge.compiler.frontend.onnx.converters import CONVERTERS
from ascforge.compiler.frontend.onnx.folding import CONSTANT_ONLY
from ascforge.compiler.frontend.onnx.functions import FunctionKey, function_key
from ascforge.compiler.frontend.onnx.ordering import node_name, reads
from ascforge.compiler.frontend.onnx.schemas import domain_of
from ascforge.ir.errors import AscforgeError

INLINED = frozenset(
    """AffineGrid Attention BlackmanWindow CausalConvWithState Celu CenterCropPad DynamicQuantizeLinear GeGLU
    GroupedMatMul HammingWindow HannWindow MeanVarianceNormalization NegativeLogLikelihoodLoss
    RotaryEmbedding Shrink SoftmaxCrossEntropyLoss Softsign SwiGLU Swish ThresholdedRelu""".split()  # noqa: SIM905
)
"""Ops that are compiled from the function body in their schema."""


def supported_ops() -> dict[str, str]:
    """Each supported op type, in alphabetical order, with its family."""
    families = {name: converter.__module__.rpartition(".")[2] for name, converter in CONVERTERS.items()}
    families |= {name: "function" for name in INLINED if onnx.defs.has(name)}
    families |= dict.fromkeys(CONSTANT_ONLY, "constants only")
    return dict(sorted((families | {"If": "control"}).items()))


def check_support(
    nodes: Iterable[onnx.NodeProto],
    varies: Callable[[str], bool],
    functions: Mapping[FunctionKey, onnx.FunctionProto],
) -> None:
    """`nodes` are in running order, and `varies` says which values given to them are run-time data."""
    missing: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in _unsupported(nodes, varies, functions):
        missing[domain_of(node), node.op_type].append(node_name(node))
    if not missing:
        return
    lines = [_describe(domain, op_type, names) for (domain, op_type), names in sorted(missing.items())]
    count = "1 operator is" if len(lines) == 1 else f"{len(lines)} operators are"
    remedy = "Rewrite these with the ops that 'ascforge ops' lists, or cut the model before them."
    raise AscforgeError("\n".join([f"{count} not supported:", *lines, remedy]))


def _describe(domain: str, op_type: str, names: list[str]) -> str:
    kind = f" of domain {domain!r}" if domain else " on run-time data" if op_type in CONSTANT_ONLY else ""
    nodes = "1 node," if len(names) == 1 else f"{len(names)} nodes, such as"
    return f"  {op_type!r}{kind}: {nodes} {names[0]!r}"


def _unsupported(
    nodes: Iterable[onnx.NodeProto],
    varies: Callable[[str], bool],
    functions: Mapping[FunctionKey, onnx.FunctionProto],
) -> Iterator[onnx.NodeProto]:
    data: set[str] = set()
    called: dict[FunctionKey, None] = {}
    for node in nodes:
        constant = not any(name in data or varies(name) for name in reads(node))
        if not constant and not _may_hide_data(node, functions):
            data.update(node.output)
        if function_key(node) in functions:
            called[function_key(node)] = None
        elif not _is_supported(node, constant):
            yield node
    pending = list(called)
    while pending:
        for node in functions[pending.pop()].node:
            if (key := function_key(node)) not in functions:
                if not _is_supported(node, constant=True):
                    yield node
            elif key not in called:
                called[key] = None
                pending.append(key)


def _may_hide_data(node: onnx.NodeProto, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> bool:
    """Whether the results can be constants although an operand is not."""
    return node.op_type in ("Shape", "Size", "CastLike", "EyeLike", "If") or function_key(node) in functions


def _is_supported(node: onnx.NodeProto, constant: bool) -> bool:
    if domain_of(node):
        return False
    name = node.op_type
    return name in CONVERTERS or name in INLINED or name == "If" or (constant and name in CONSTANT_ONLY)
