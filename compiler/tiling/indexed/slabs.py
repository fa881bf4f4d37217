"""Plans the gathers and scatters that hold a *slab* in UB: the whole indexed axis, for some columns."""

from collections.abc import Iterable, Sequence

from ascforge.compiler.tiling.indexed.work import IndexedWork, halvings, padded_bytes
from ascforge.ir.dtypes import Shape, TensorType
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.isa.copies import MAX_BURSTS
from ascforge.ir.ops import lookup
from ascforge.ir.ops.elements import SLAB_SCATTERS
from ascforge.ir.sizes import is_fixed, upper
from ascforge.ir.target import BLOCK_BYTES, REPEAT_BYTES
from ascforge.ir.tile.indexed import AxisRanges, SlabGather, SlabScatter
from ascforge.ir.timing.constants import Chip

MOST_SLAB_BYTES = 2**17
"""Of one position of the first axis. 950 gathers 16-bit elements from no further."""
_DOUBLED_BYTES = 48 * 1024
"""A larger slab has one slot."""
_BYTES_PER_INDEX = 44
"""In UB: two slots for it and for its element, and its offset in the making."""
_PIECES = (64, 256, 1024, 2048, 4096)
"""The indices of one piece, at most."""


def slab_widths(data: TensorType) -> list[int]:
    """The columns that a slab may have: all, or a power of two of blocks."""
    _, extent, inner = data.shape
    if not is_fixed(inner):
        return []
    lanes = BLOCK_BYTES // data.dtype.size
    widths = (inner, *(lanes << power for power in range(8) if lanes << power < inner))
    return [width for width in widths if upper(extent) * width * data.dtype.size <= MOST_SLAB_BYTES]


def least_ub_bytes(data: TensorType, width: int) -> int:
    slab = padded_bytes(upper(data.shape[1]) * width, data.dtype.size)
    piece = max(width, _PIECES[1])
    return _slots(slab) * slab + piece * _BYTES_PER_INDEX if width <= _PIECES[-1] else 2**31


def _slots(slab_bytes: int) -> int:
    return 1 if slab_bytes > _DOUBLED_BYTES else 2


class SlabGatherWork(IndexedWork):
    ops = ("slab_gather",)

    @property
    def space(self) -> Shape:
        return self.node.shape

    def stage(self, box: AxisRanges, block: Shape) -> SlabGather:
        sources = tuple(self.source(x, x.shape, dense_rows=True) for x in self.node.inputs)
        packs = self._packs(block) and sources[1].outer_stride == block[1] * block[2]
        return SlabGather(self.node, sources, box, self._piece(block), _slots(self._slab_bytes(block)), packs)

    def _packs(self, block: Shape) -> bool:
        whole = (self._piece(block), block[2]) == self.space[1:] and self.node.inputs[1].shape[0] != 1
        short = block[0] > 1 and block[1] * block[2] * 4 < REPEAT_BYTES
        return whole and short and self._slab_bytes(block) <= MOST_SLAB_BYTES

    def choices(self) -> Sequence[Iterable[int]]:
        outer, count, _ = map(upper, self.space)
        return (
            halvings(min(outer, MAX_BURSTS)),
            halvings(count, 64),
            slab_widths(self.node.inputs[0].type),
            _PIECES,
        )

    def _piece(self, block: Shape) -> int:
        return min(block[1], max(block[3] // (block[0] * block[2]), 1))

    def _slab_bytes(self, block: Shape) -> int:
        return block[0] * padded_bytes(upper(self.node.inputs[0].shape[1]) * block[2], self.node.dtype.size)

    def ub_bytes(self, block: Shape) -> int:
        elements = block[0] * padded_bytes(self._piece(block) * block[2], 2) // 2
        slab = self._slab_bytes(block)
        fits = (block[0] == 1 or block[2] == self.space[2]) and elements <= 2 * _PIECES[-1]
        return _slots(slab) * slab + elements * _BYTES_PER_INDEX if fits else 2**31

    def cost(self, block: Shape, chip: Chip) -> tuple[float, int]:
        rows, count, width, _ = block
        data, indices = self.node.inputs
        gather, call, pieces = chip.vector["Gather"], chip.simple_call, ceil_div(count, self._piece(block))
        repeats, loaded = count * width * 4 / REPEAT_BYTES, 1 if indices.shape[0] == 1 else rows
        work = rows * repeats * gather.slope + 6 * loaded * repeats * call.slope
        work += pieces * max(
            6 * call.fixed + rows * call.fixed / 3 * (not self._packs(block)), chip.load_latency / 2
        )
        bursts = (upper(data.shape[1]) + 2 * count) * (width != self.space[2])
        nbytes = self._slab_bytes(block) + count * width * (
            rows * data.dtype.size + loaded * indices.dtype.size
        )
        return work + bursts * chip.row_cycles, nbytes


def scatter_widths(data: TensorType, ub_bytes: int) -> list[int]:
    """The columns that the slab of a scatter may have, the most first."""
    widths = halvings(data.shape[2], BLOCK_BYTES // data.dtype.size)
    return [width for width in widths if _scatter_bytes(data, width, 1) <= ub_bytes]


def _scatter_slab(data: TensorType, width: int) -> int:
    return (data.shape[1] + 2) * padded_bytes(width, data.dtype.size)


def _scatter_bytes(data: TensorType, width: int, piece: int) -> int:
    slab = _scatter_slab(data, width)
    if data.dtype.size == 2 and slab > MOST_SLAB_BYTES:
        return 2**31
    lanes = round_up(piece * round_up(width, BLOCK_BYTES // 2), REPEAT_BYTES)
    return _slots(slab) * slab + lanes * (_BYTES_PER_INDEX + 2 * data.dtype.size)


class SlabScatterWork(IndexedWork):
    ops = tuple(SLAB_SCATTERS.values())

    @property
    def space(self) -> Shape:
        return self.node.inputs[1].shape

    def stage(self, box: AxisRanges, block: Shape) -> SlabScatter:
        sources = tuple(self.source(x, x.shape) for x in self.node.inputs)
        slots = _slots(_scatter_slab(self.node.type, block[2]))
        return SlabScatter(self.node, sources, box, lookup(self.node.op).fold, block[3], slots)

    def choices(self) -> Sequence[Iterable[int]]:
        count = self.space[1]
        return [1], [count], scatter_widths(self.node.type, 2**30), halvings(min(count, MAX_BURSTS))

    def ub_bytes(self, block: Shape) -> int:
        return _scatter_bytes(self.node.type, *block[2:])

    def cost(self, block: Shape, chip: Chip) -> tuple[float, int]:
        _, count, width, piece = block
        call, size = chip.vector["Scatter"], self.node.dtype.size
        calls, repeats = 3 if lookup(self.node.op).fold else 1, ceil_div(width * 4, REPEAT_BYTES)
        work = (
            count * calls * (call.fixed + repeats * call.slope)
            + 8 * count * width * 4 / REPEAT_BYTES * call.slope
        )
        work += ceil_div(count, piece) * max(9 * call.fixed, chip.load_latency / 2)
        streamed = count * width * (size + self.node.inputs[1].dtype.size)
        return work, 2 * _scatter_slab(self.node.type, width) + streamed
