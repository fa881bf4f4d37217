"""Plans running sums and extremes: the cores share out the lines, and each walks its own from end to end."""

from collections.abc import Iterable, Sequence

from ascforge.compiler.tiling.indexed.work import IndexedWork, halvings
from ascforge.ir.dtypes import DType, Shape, TensorType
from ascforge.ir.expr import ceil_div
from ascforge.ir.ops import lookup
from ascforge.ir.ops.scans import SCANS
from ascforge.ir.sizes import typical, upper
from ascforge.ir.target import REPEAT_BYTES
from ascforge.ir.tile.indexed import AxisRanges, Scan
from ascforge.ir.timing.constants import Chip

_PIECES = [2**power for power in range(1, 12)]
_MOST_ELEMENTS = 8192
"""Of one piece, which keeps a `Gather` within its repeats."""


class ScanWork(IndexedWork):
    ops = (*SCANS.values(), "cumarg")

    @property
    def space(self) -> Shape:
        return self.node.shape

    @property
    def _terms(self) -> TensorType:
        return self.node.inputs[0].type

    @property
    def _positions(self) -> bool:
        return self.node.op == "cumarg"

    def stage(self, box: AxisRanges, block: Shape) -> Scan:
        source, fold = self.source(self.node.inputs[0], self.space), lookup(self.node.op).fold
        return Scan(self.node, (source,), box, block[3], fold or self.node.attrs["fold"], self._positions)

    def choices(self) -> Sequence[Iterable[int]]:
        outer, extent, inner = map(upper, self.space)
        if Scan.transposes(self._terms):
            pieces = [piece for piece in _PIECES if 16 <= piece < max(2 * extent, 32)]
            return [rows for rows in _PIECES if 8 <= rows < max(2 * outer, 16)], [extent], [1], pieces
        return [1], [extent], halvings(inner, 16), [piece for piece in _PIECES if piece < max(2 * extent, 4)]

    def _elements(self, block: Shape) -> int:
        return Scan.lanes(self._terms, block[0], block[2]) * block[3]

    def ub_bytes(self, block: Shape) -> int:
        elements = self._elements(block)
        words = 10 if Scan.transposes(self._terms) else 8
        words += 8 * self._positions
        return elements * 4 * words if elements <= _MOST_ELEMENTS else 2**31

    def cost(self, block: Shape, chip: Chip) -> tuple[float, int]:
        pieces, elements = ceil_div(typical(self.space[1]), block[3]), self._elements(block)
        repeats, call, gather = elements * 4 / REPEAT_BYTES, chip.simple_call, chip.vector["Gather"]
        calls = (block[3].bit_length() + 2) * (1 + self._positions) + 4 * self._positions
        each = calls * (call.fixed + 2 * repeats * call.slope)
        if self._terms.dtype is DType.I64:
            each = block[2] * block[3] * chip.scalar_element
        elif Scan.transposes(self._terms):
            each += 2 * (gather.fixed + repeats * gather.slope)
        nbytes = pieces * elements * (self._terms.dtype.size + self.node.dtype.size)
        return pieces * max(each, chip.load_latency / 2), nbytes
