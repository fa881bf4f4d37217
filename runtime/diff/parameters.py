"""Points out parameters whose values would let a wrong kernel pass."""

from ascforge.ir import ops
from ascforge.ir.constants import blocks
from ascforge.ir.graph import Graph, Node

_ARITHMETIC = ("add", "sub", "mul", "div", "prelu")
_LISTED = 4


def neutral_parameter_notes(graph: Graph) -> list[str]:
    """A scale of all ones or a bias of all zeros is the same at any offset, and may be left out unnoticed."""
    found = [
        f"{_name(graph, operand, node)} is all {number}"
        for node in graph.nodes
        if node.op in _ARITHMETIC or (ops.schema_of(node).sums)
        for operand in node.inputs
        if (number := _uniform_value(operand)) is not None
    ]
    if not (found := list(dict.fromkeys(found))):
        return []
    more = f", as are {len(found) - _LISTED} more" if len(found) > _LISTED else ""
    return [
        f"{', '.join(found[:_LISTED])}{more}, so a kernel that skips or misplaces it passes too; "
        "check with trained or random values, from --weights or in the model"
    ]


def _uniform_value(node: Node) -> int | None:
    if not node.is_constant or not node.dtype.is_float or node.type.size < 2:
        return None
    return next((x for x in (0, 1) if all((block == x).all() for block in blocks(node.data))), None)


def _name(graph: Graph, parameter: Node, user: Node) -> str:
    if parameter in graph.names:
        return repr(graph.names[parameter])
    return f"a parameter of {user.origin.op} ({user.origin.where})"
