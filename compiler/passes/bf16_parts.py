"""Multiplies f32 as bf16, where the cube is so much faster at it that six products cost less than one.

Three bf16 *parts* hold all 24 bits of an f32. Each is what those before it leave, scaled up by `_STEP` so
that it does not underflow. Products of equal scale share a sum, and the three smallest of the nine, which
lie below f32's last bit, are left out.
"""

import math

from ascforge.compiler.tiling.strided import resolve
from ascforge.ir.builder import Builder, rewrite
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Graph, Node
from ascforge.ir.isa.cube import FRACTAL_ROWS, block_elements
from ascforge.ir.ops.cube import PACKED_RANK, multiplies_of
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.target import Target
from ascforge.ir.timing import launch_us
from ascforge.ir.timing.constants import chip_of
from ascforge.ir.value import Value

_PARTS, _PRODUCTS = 3, 6
_STEP = 2.0**7
"""No scaled part is over half of the one before it, so their sums overflow no sooner than the whole."""
_GREATEST, _LEAST = (2 - 2**-7) * 2.0**127, 2.0**-133
"""Of the positive bf16 numbers."""
_BLOCK = block_elements(DType.BF16)
_LAUNCHES = 6
_PASSES = 6
"""About how often each operand and the result go through L2 on the way."""
_MARGIN = 1.25
"""The one product could have shared its kernel with the work around it."""


def multiply_in_parts(graph: Graph, target: Target) -> Graph:
    """
    %2 = cube_matmul(%0, %1)    ->    %2 = cube_matmul(a0, b0)
                                      %3 = cube_matmul(concat(a0, a1), concat(b1, b0))
                                      %4 = cube_matmul(concat(a0, a1, a2), concat(b2, b1, b0))
                                      %5 = %2 + (%3 + %4 / 128) / 128

    An infinity or a NaN among the factors is all in the first part, so the first product alone gives it.
    """
    chosen = set() if graph.dims else {node for node in graph.nodes if _gains(node, target)}

    def multiply(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node not in chosen:
            return None
        a, b, *bias = operands
        if node.op == "cube_conv":
            b = _in_wide_blocks(b)
            a = pad_axis(a, 3, 0, b.shape[1] * _BLOCK - a.shape[3])
            lefts, rights = _runs_of_parts(a, 3, rising=True), _runs_of_parts(b, 1, rising=False)
        else:
            lefts = _of_matrix(a, a.rank - 1, rising=True)
            rights = _of_matrix(b, b.rank - 2, rising=False)
        attrs = {**node.attrs, "dtype": DType.F32}
        first = lefts[0].op(node.op, rights[0], *bias, **attrs)
        second, third = (x.op(node.op, y, **attrs) for x, y in zip(lefts[1:], rights[1:], strict=True))
        rest = (second + third * (1 / _STEP)) * (1 / _STEP)
        return (first + (rest.op("abs") < math.inf).select(rest, 0)).cast(node.dtype)

    return rewrite(graph, multiply) if chosen else graph


def _gains(node: Node, target: Target) -> bool:
    if node.op not in ("cube_matmul", "cube_conv") or node.inputs[0].dtype is not DType.F32:
        return False
    chip, (a, b, *_) = chip_of(target), node.inputs
    if node.attrs.get("groups", 1) > 1 or (node.op == "cube_conv" and a.shape[-1] < _BLOCK):
        return False
    one_term_us = multiplies_of(node) / FRACTAL_ROWS**2 / target.cube_cores / target.clock_mhz
    moving_us = _PASSES * sum(x.type.nbytes for x in (a, b, node)) / chip.l2_rate
    in_parts = (
        _PRODUCTS * one_term_us / _BLOCK + moving_us + _LAUNCHES * launch_us(target, "mix", target.cube_cores)
    )
    return _MARGIN * in_parts < one_term_us / chip.f32_depth


def _parts(x: Value) -> list[Value]:
    """The first is finite and not 0 wherever `x` is, so that it meets an infinity as `x` would."""
    x = x.op("as_stored") if x.is_constant else x  # a weight stays at four bytes
    inside = (x.op("abs") > _GREATEST).select(x * (1 - 2**-8), x)
    parts = [(inside + (x * 2.0**16).op("maximum", -_LEAST).op("minimum", _LEAST)).cast(DType.BF16)]
    while len(parts) < _PARTS:
        x = (x - parts[-1].cast(DType.F32)) * _STEP
        parts.append(x.cast(DType.BF16))
    return parts


def _runs_of_parts(x: Value, axis: int, *, rising: bool) -> list[Value]:
    """The first one, two and three parts side by side along an axis, as views of one tensor."""
    first, *others = _parts(x)[:: 1 if rising else -1]
    joined, extent = first.op("concat", *others, axis=axis), x.shape[axis]
    counts = range(1, _PARTS + 1)
    return [joined.slice(axis, 0 if rising else (_PARTS - n) * extent, n * extent) for n in counts]


def _of_matrix(x: Value, axis: int, *, rising: bool) -> list[Value]:
    """The parts lie as the matrix does, transposed or not."""
    if (view := resolve(x.node)) is None or view.strides[-1] == 1:
        return _runs_of_parts(x, axis, rising=rising)
    last = x.rank - 1
    runs = _runs_of_parts(x.move_axis(last, last - 1), 2 * last - 1 - axis, rising=rising)
    return [run.move_axis(last, last - 1) for run in runs]


def _in_wide_blocks(w: Value) -> Value:
    """Filters with the channels of two blocks of f32 in one."""
    if w.rank == PACKED_RANK:
        w = w.move_axis(4, 1).reshape((-1, *w.shape[1:4], w.shape[5]))
    outputs, blocks, *taps, _ = w.shape
    pairs = pad_axis(w, 1, 0, blocks % 2).reshape((outputs, -1, 2, *w.shape[2:]))
    return pairs.move_axis(2, 4).reshape((outputs, -1, *taps, _BLOCK))
