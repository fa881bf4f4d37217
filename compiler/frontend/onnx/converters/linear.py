"""Matrix products."""

import math
import string
from collections import Counter

from ascforge.compiler.frontend.compositions import matmul
from ascforge.compiler.frontend.onnx.call import Call, converts
from ascforge.compiler.frontend.onnx.qdq import matmul_of_codes
from ascforge.ir.errors import AscforgeError
from ascforge.ir.value import Value

_BROADCAST_LABELS = "0123456789!#$%&*"
"""Stand for the axes under an einsum's ellipsis, one for each axis that a tensor can have."""


@converts("MatMul")
def matmul_(call: Call) -> Value:
    return matmul_of_codes(call) or matmul(*call.operands())


@converts("Gemm")
def gemm(call: Call) -> Value:
    a, b = (
        x.move_axis(x.rank - 1, x.rank - 2) if call.attr(flag) and x.rank > 1 else x
        for x, flag in ((call.operand(0), "transA"), (call.operand(1), "transB"))
    )
    product = matmul_of_codes(call, (call.attr("transA"), call.attr("transB"))) or matmul(a, b)
    result = scaled(product, call.attr("alpha"))
    if not call.has(2) or call.attr("beta") == 0:
        return result
    total = result + scaled(call.operand(2), call.attr("beta"))
    if total.shape != result.shape:
        raise AscforgeError(
            f"C is {call.operand(2).type} but the product is {result.type}; make C broadcast to it"
        )
    return total


def scaled(x: Value, factor: float) -> Value:
    if not x.dtype.is_float and factor != int(factor):
        raise AscforgeError(f"{x.type} cannot be scaled by {factor} exactly; cast the operands to float")
    return x if factor == 1 else x * factor


@converts("Einsum")
def einsum(call: Call) -> Value:
    """Multiplies from left to right, summing each label as soon as nothing later needs it."""
    operands = call.operands()
    terms, wanted = _parse_equation(call.attr("equation"), operands)
    result, labels = _diagonals(operands[0], terms[0])
    for index in range(1, len(operands)):
        needed = wanted + "".join(terms[index + 1 :])
        result, labels = _contract(result, labels, *_diagonals(operands[index], terms[index]), needed)
    result, labels = _sum_others(result, labels, wanted)
    return result.transpose([labels.index(label) for label in wanted])


def _parse_equation(equation: str, operands: list[Value]) -> tuple[list[str], str]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = []
    for term, x in zip(left.split(","), operands, strict=False):
        hidden = max(x.rank - len(term.replace("...", "")), 0)
        terms.append(term.replace("...", _BROADCAST_LABELS[:hidden][::-1], 1))
    counts = Counter("".join(terms))
    broadcast = "".join(label for label in reversed(_BROADCAST_LABELS) if label in counts)
    once = "".join(sorted(label for label in counts if counts[label] == 1 and label not in broadcast))
    wanted = right.replace("...", broadcast, 1) if arrow else broadcast + once
    if (
        [len(term) for term in terms] != [x.rank for x in operands]
        or left.count(",") != len(operands) - 1
        or not set(wanted) <= set(counts) <= set(string.ascii_letters + broadcast)
        or len(set(wanted)) < len(wanted)
    ):
        types = ", ".join(str(x.type) for x in operands)
        raise AscforgeError(f"equation {equation!r} does not suit {types}; give one letter for each axis")
    return terms, wanted


def _diagonals(x: Value, labels: str) -> tuple[Value, str]:
    """Merges the axes of a repeated label into their diagonal."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [labels.index(repeated[0]), labels.rindex(repeated[0])]
        others = [axis for axis in range(x.rank) if axis not in pair]
        extent = x.shape[pair[0]]
        x = x.transpose(others + pair).reshape([*(x.shape[axis] for axis in others), extent * extent])
        x = x.slice(len(others), 0, extent, extent + 1)
        labels = "".join(labels[axis] for axis in others) + repeated[0]
    return x, labels


def _sum_others(x: Value, labels: str, needed: str) -> tuple[Value, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return x.reduce("sum", axes, keepdims=False), "".join(label for label in labels if label in needed)


def _contract(a: Value, a_labels: str, b: Value, b_labels: str, needed: str) -> tuple[Value, str]:
    a, a_labels = _sum_others(a, a_labels, needed + b_labels)
    b, b_labels = _sum_others(b, b_labels, needed + a_labels)
    extents = dict(zip(a_labels, a.shape, strict=True))
    extents |= {label: n for label, n in zip(b_labels, b.shape, strict=True) if extents.get(label, 1) == 1}
    batch = [label for label in a_labels if label in b_labels and label in needed]
    inner = [label for label in a_labels if label not in needed]
    rows = [label for label in a_labels if label not in b_labels]
    columns = [label for label in b_labels if label not in a_labels]

    def as_matrices(x: Value, labels: str, first: list[str], second: list[str]) -> Value:
        x = x.broadcast([extents[label] for label in labels])
        x = x.transpose([labels.index(label) for label in batch + first + second])
        return x.reshape(
            [*x.shape[: len(batch)], *(math.prod(map(extents.__getitem__, g)) for g in (first, second))]
        )

    left, right = as_matrices(a, a_labels, rows, inner), as_matrices(b, b_labels, inner, columns)
    labels = "".join(batch + rows + columns)
    return (left.op("matmul", right) if inner else left * right).reshape([extents[n] for n in labels]), labels
