"""Estimates how far a model's constants push each value from the size of ordinary data.

Mixed precision asks, so as not to narrow a mask of -3e38 or a variance that only its epsilon keeps above 0.
An op needs no rule: its NumPy meaning is tried on its operands' magnitudes.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import ml_dtypes
import numpy as np

from ascforge.ir import ops
from ascforge.ir.builder import Builder
from ascforge.ir.constants import Constant, blocks
from ascforge.ir.dtypes import DType, TensorType, widen
from ascforge.ir.graph import Node
from ascforge.ir.ops import Kind

_ORDINARY = 4.0
"""The size that is assumed of a model's inputs, and of products."""
_LARGEST_F32 = float(np.finfo(np.float32).max)


class Magnitude(NamedTuple):
    peak: float = _ORDINARY
    """Of a value's largest elements."""
    offset: float = 0.0
    """Of what is left where the data is 0, if the narrow type cannot hold that; else 0."""


class Magnitudes:
    """The estimates for one narrow type. Each node's is made when first asked for."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        limits = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
        self._least, self._most = float(limits.smallest_normal), float(limits.max)
        self._known: WeakKeyDictionary[Node, Magnitude] = WeakKeyDictionary()

    def suit(self, op: str, operands: Sequence[Node], attrs: Mapping[str, Any]) -> bool:
        """Whether the narrow type holds the operands and the result of this op."""
        given = [self._of(operand) for operand in operands]
        if ops.lookup(op).kind is Kind.CUBE:  # an offset is lost in its sums anyway
            given = [Magnitude(x.peak) for x in given]
        found = [*given, self._of_op(op, operands, attrs)]
        return all(self._holds(x.peak) and not x.offset for x in found)

    def _holds(self, size: float) -> bool:
        return size == 0 or self._least <= size <= self._most

    def _of(self, result: Node) -> Magnitude:
        pending = [result]
        while pending:
            node = pending[-1]
            if node in self._known:
                pending.pop()
            elif node.is_constant and node.dtype.is_float:
                self._known[node] = self._of_constant(node.data)
            elif not node.dtype.is_float or node.op not in ops.REGISTRY:
                self._known[node] = Magnitude()
            elif unknown := [operand for operand in node.inputs if operand not in self._known]:
                pending += unknown
            else:
                self._known[node] = self._of_op(node.op, node.inputs, node.attrs)
        return self._known[result]

    def _of_constant(self, constant: Constant) -> Magnitude:
        """A weight's small elements do not count, since its large ones decide the sums that it is part of."""
        sizes = (np.abs(widen(block)) for block in blocks(constant))
        peak = max(float(size.max(initial=0, where=size < np.inf)) for size in sizes)
        return Magnitude(peak, offset=peak if peak < self._least else 0)

    def _of_op(self, op: str, operands: Sequence[Node], attrs: Mapping[str, Any]) -> Magnitude:
        schema = ops.lookup(op)
        floats = [x for x in operands if x.dtype.is_float]
        given = [self._of(x) for x in floats]
        if not given:
            return Magnitude()
        if schema.kind is Kind.COMPOSITE:
            return self._of_composite(schema, operands, attrs)
        if schema.kind is Kind.CUBE:
            peak = given[0].peak * given[1].peak
            return Magnitude() if self._holds(peak) else Magnitude(peak)
        if schema.kind is not Kind.ELEMENTWISE:
            fills = [self._of_constant(np.asarray(x)) for x in attrs.values() if isinstance(x, float)]
            return Magnitude(*map(max, zip(*given, *fills, strict=True)))
        return self._of_elementwise(partial(schema.numpy, **attrs), operands)

    def _of_elementwise(self, meaning: Callable[..., Any], operands: Sequence[Node]) -> Magnitude:
        peak = max(self._sizes(meaning, operands, lambda x: x.peak), default=_ORDINARY)
        if peak < self._least:  # a quotient is largest where its divisor is not
            peak = max([peak, *self._sizes(meaning, operands, lambda x: min(x.peak, _ORDINARY))])
        data = [self._of(x).peak for x in operands if x.dtype.is_float and not x.is_constant]
        if len(data) > 1 and self._holds(peak):  # or a deep network's estimates would drift without bound
            peak = min(max(peak, min(_ORDINARY, *data)), max(_ORDINARY, *data))
        offsets = self._sizes(meaning, operands, lambda x: x.offset)
        return Magnitude(peak, max((size for size in offsets if not self._holds(size)), default=0))

    def _sizes(
        self, meaning: Callable[..., Any], operands: Sequence[Node], size: Callable[[Magnitude], float]
    ) -> list[float]:
        """Of the results, other than 0 and infinity, where the data has that size and either sign."""

        def samples(node: Node) -> Sequence[Any]:
            if not node.dtype.is_float:
                return list(np.array([0, 1], node.dtype.numpy))
            if node.splat is not None:
                return [float(node.splat)]
            end = self._of(node).peak if node.is_constant else size(self._of(node))
            return [-float(end), float(end)]

        columns = map(np.array, zip(*itertools.product(*map(samples, operands)), strict=True))
        with np.errstate(all="ignore"):
            results = np.abs(np.asarray(meaning(*columns), np.float64))
        return [min(result, _LARGEST_F32) for result in results.tolist() if 0 < result < np.inf]

    def _of_composite(
        self, schema: ops.OpSchema, operands: Sequence[Node], attrs: Mapping[str, Any]
    ) -> Magnitude:
        assert schema.expand is not None
        builder, values = Builder(), []
        for number, operand in enumerate(operands):
            dtype = DType.F32 if operand.dtype.is_float else operand.dtype
            values.append(builder.input(str(number), TensorType(dtype, operand.shape)))
            self._known[values[-1].node] = self._of(operand)
        return self._of(schema.expand(*values, **attrs).node)
