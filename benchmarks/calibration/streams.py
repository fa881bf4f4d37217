"""A plain elementwise kernel, to stand for the library's, whose tiling is not published."""

import math
from collections.abc import Sequence

from ascforge.compiler.lowering.finish import finish_section
from ascforge.compiler.lowering.writer import SectionWriter
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import CORE, Expr, ceil_div, chunks, maximum, minimum, round_up
from ascforge.ir.isa.base import Scalar, Window
from ascforge.ir.isa.calls import CALLS, cast_modes
from ascforge.ir.isa.copies import DataCopyPad
from ascforge.ir.isa.vector import Cast, Elementwise
from ascforge.ir.target import KIB, Arch, Memory, Target, Unit

from .rebuilt import Rebuilt, Tensors

DTYPES = {dtype.short: dtype for dtype in DType}
BINARY_CALLS = {"add": "Add", "mul": "Mul", "maximum": "Max"}
_TILE_BYTES = 16 * KIB
_ALIGNED_ELEMENTS = 512


def stream(target: Target, op: str, dtypes: Sequence[str], result: str, size: int, blocks: int) -> Rebuilt:
    """Each block takes a run of the `size` elements, in double-buffered tiles. Nothing bypasses L2."""
    *sources, last = (DType.U8 if name == "bool" else DTYPES[name] for name in (*dtypes, result))
    tensors, writer = Tensors(), SectionWriter(Unit.VECTOR, blocks)
    inputs = [tensors.input(f"x{number}", dtype, size) for number, dtype in enumerate(sources)]
    output = tensors.output("y", last, size)
    share = round_up(ceil_div(size, blocks), _ALIGNED_ELEMENTS if size >= blocks * _ALIGNED_ELEMENTS else 1)
    tile = min(share, _TILE_BYTES // max(dtype.size for dtype in (*sources, last, DType.F32)))
    own = writer.let("own", maximum(minimum(size - CORE * share, share), 0))
    with writer.loop("step", chunks(own, tile)) as step:
        start = writer.let("start", CORE * share + step * tile)
        count = writer.let("count", minimum(own - step * tile, tile))
        values = [writer.buffer(x.name, Memory.UB, x.dtype, tile) for x in inputs]
        for value, x in zip(values, inputs, strict=True):
            writer.emit(DataCopyPad(value, x[start], 1, count * x.dtype.size))
        steps = _TileSteps(writer, target.arch, tile, count)
        writer.emit(
            DataCopyPad(output[start], steps.cast(steps.apply(op, values), last), 1, count * last.size)
        )
    return tensors.launch(op, target, [finish_section(writer.finish(), target, depth=2)])


def is_stream(op: str, shapes: Sequence[Sequence[int]], dtype: str, arch: Arch) -> bool:
    """Whether `stream` can stand for it: no operand is broadcast, and the vector unit has the arithmetic."""
    if op in BINARY_CALLS:
        return len({math.prod(shape) for shape in shapes}) == 1 and (dtype != "i64" or arch is not Arch.A2)
    return op in ("cast", "sigmoid")


class _TileSteps:
    def __init__(self, writer: SectionWriter, arch: Arch, tile: int, count: Expr) -> None:
        self.writer, self.arch, self.tile, self.count = writer, arch, tile, count

    def apply(self, op: str, values: Sequence[Window]) -> Window:
        if op == "cast":
            return values[0]
        dtype = values[0].dtype
        if not CALLS[BINARY_CALLS.get(op, "Exp")].types.allow(dtype, self.arch):
            dtype = DType.F16 if dtype.size == 1 else DType.F32
        wide = tuple(self.cast(value, dtype) for value in values)
        result = self._buffer(dtype)
        if op in BINARY_CALLS:
            self.writer.emit(Elementwise(result, wide, BINARY_CALLS[op], self.count))
            return result
        grown, one = self._buffer(dtype), Scalar(1.0, dtype)
        self.writer.emit(
            Elementwise(grown, wide, "Exp", self.count),
            Elementwise(result, (grown, one), "Adds", self.count),
            Elementwise(result, (grown, result), "Div", self.count),
        )
        return result

    def cast(self, value: Window, dtype: DType) -> Window:
        if value.dtype is dtype:
            return value
        if not (modes := cast_modes(value.dtype, dtype, self.arch)):
            return self.cast(self.cast(value, DType.F16), dtype)
        result = self._buffer(dtype)
        self.writer.emit(Cast(result, (value,), modes[0], self.count))
        return result

    def _buffer(self, dtype: DType) -> Window:
        return self.writer.buffer("value", Memory.UB, dtype, self.tile)
