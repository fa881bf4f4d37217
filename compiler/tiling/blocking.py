"""The ways in which a product can be cut up for the cores and for L1 and L0."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ascforge.compiler.cube.slots import SLOTS
from ascforge.compiler.tiling.product import FilterAxis, Image, Matrix, Product
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.isa.cube import FRACTAL_BYTES, FRACTAL_ROWS, block_elements
from ascforge.ir.isa.cube_loads import MAX_DILATION, MAX_PADDING, MAX_STRIDE
from ascforge.ir.target import Memory, Target
from ascforge.ir.timing.constants import chip_of

_PIXELS = (512, 256, 128, 64, 32, 16)
_COLUMNS = (256, 128, 64, 32, 16)
_STEPS_PER_CHUNK = 4
_SHORTEST_READ_BYTES = 128
_CHUNK_SCALES = (1, 2, 1 / 2, 1 / 4)
_L2_SHARES = (1 / 2, 1 / 4)
# Two slots of one block of channels, for the smallest tile and 16 filters, fit L1 within these.
_MAX_TAPS = 224
_MAX_REACH = 4096


@dataclass(frozen=True)
class Blocking:
    """A tile is `height` x `width` pixels by `columns`: whole rows of one image, or part of one row."""

    height: int
    width: int
    columns: int
    chunk: int
    """The channels that are in L1 at a time."""
    step: int
    """The terms of each sum that are in L0 at a time."""
    panel: int = 0
    """How many strips of columns are finished, for all rows, before the next ones. 0 stands for all."""

    @property
    def rows(self) -> int:
        return self.height * self.width

    def shape(self, product: Product) -> tuple[int, int, int]:
        """M, N and K of one `Mmad`."""
        return self.rows, self.columns, min(self.step, product.depth(product.channels))

    def grid(self, product: Product) -> tuple[int, int, int]:
        """The tiles of one image and group, along its height, width and columns."""
        return (
            ceil_div(product.height, self.height),
            ceil_div(product.width, self.width),
            ceil_div(product.columns, self.columns),
        )

    def tiles(self, product: Product) -> int:
        down, across, deep = self.grid(product)
        return product.images * down * across * product.groups * deep

    def overlaps_stores(self, target: Target) -> bool:
        """Whether L0C holds two tiles, so that one is summed while the other is stored."""
        return SLOTS * _sum_bytes(self.rows, self.columns) <= target.capacity(Memory.L0C)

    def interlocks(self, product: Product, target: Target) -> bool:
        """Whether a tile that fills L0C is handed to `Fixpipe` and back by unit flags, block by block.

        Every block that is summed has to be stored, so no tile may end in part of a fractal.
        """
        whole = self.rows % FRACTAL_ROWS == _last_rows(product, self.height, self.width) % FRACTAL_ROWS == 0
        return whole and not self.overlaps_stores(target)


def window_fits(down: FilterAxis, across: FilterAxis) -> bool:
    """Whether the img2col load takes this filter, and some blocking fits it into L1."""
    for sweep in (down, across):
        if sweep.stride > MAX_STRIDE or sweep.dilation > MAX_DILATION:
            return False
        if max(sweep.before, sweep.after) > MAX_PADDING:
            return False
    height, width = _tile(down.positions, across.positions, _PIXELS[-1])
    return down.size * across.size <= _MAX_TAPS and down.reach(height) * across.reach(width) <= _MAX_REACH


def weights_stay(product: Product, columns: int, chunk: int) -> bool:
    """Whether every tile uses the same block of the right operand, which is then loaded once."""
    whole = product.groups == 1 and columns >= product.columns and chunk >= product.channels
    return whole and not any(axis.b_stride for axis in product.batch)


def left_elements(product: Product, height: int, width: int, chunk: int) -> int:
    """The size of one slot of the left operand in L1."""
    if isinstance(product.a, Image):
        return product.a.down.reach(height) * product.a.across.reach(width) * chunk
    if product.is_gemv:  # the load to L0A takes whole fractals, wherever it starts
        return chunk + FRACTAL_BYTES // product.dtype.size
    return round_up(width, FRACTAL_ROWS) * chunk


def candidates(product: Product, target: Target) -> Iterator[Blocking]:
    """Every one fits. Larger tiles come first, and so win a tie."""
    widths = {_even_split(product.columns, most, FRACTAL_ROWS) for most in _COLUMNS}
    for columns in sorted(widths.union(_divisors(product.columns, _COLUMNS[0])), reverse=True):
        fullest = target.capacity(Memory.L0C) // _sum_bytes(FRACTAL_ROWS, columns) * FRACTAL_ROWS
        others = product.groups * ceil_div(product.columns, columns) * product.images
        share = ceil_div(product.height * product.width, max(target.cube_cores // others, 1))
        sizes = [
            most
            for most in (fullest, round_up(share, FRACTAL_ROWS), *_PIXELS)
            if most <= min(fullest, _PIXELS[0])
        ]
        tiles = (_tile(product.height, product.width, most) for most in sorted(sizes, reverse=True))
        for height, width in dict.fromkeys(tiles):
            if blocking := fill_tile(product, height, width, columns, target):
                yield blocking


def _even_split(extent: int, most: int, multiple: int) -> int:
    """The smallest piece that makes no more pieces than `most` does."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), multiple)


def _tile(height: int, width: int, most: int) -> tuple[int, int]:
    """At most `most` pixels. No tail is a single pixel, which would switch `Mmad` to GEMV mode."""
    if width > most:
        return 1, _without_lone_tail(width, _even_split(width, most, FRACTAL_ROWS))
    rows = _even_split(height, most // width, 1)
    return _without_lone_tail(height, rows) if width == 1 else rows, width


def _without_lone_tail(extent: int, piece: int) -> int:
    while extent % piece == 1:
        piece -= 1
    return piece


def _sum_bytes(rows: int, columns: int) -> int:
    return round_up(rows, FRACTAL_ROWS) * columns * DType.F32.size


def fill_tile(product: Product, height: int, width: int, columns: int, target: Target) -> Blocking | None:
    """The deepest step and chunk that suit a tile, if it fits and leaves no tail of a single pixel."""
    if _last_rows(product, height, width) == 1 and not product.is_gemv:
        return None
    if product.bias and columns * DType.F32.size > target.capacity(Memory.BT):
        return None
    step = _deepest_step(product, height * width, columns, target)
    if not step or _sum_bytes(height * width, columns) > target.capacity(Memory.L0C):
        return None
    unit = _chunk_unit(product)
    whole = round_up(product.channels, unit)
    if weights_stay(product, columns, whole) and _fits_l1(product, height, width, columns, whole, target):
        chunk = whole
    else:
        chunk = max(_STEPS_PER_CHUNK * step // product.taps, _SHORTEST_READ_BYTES // product.dtype.size)
        chunk = chunk // unit * unit
        while chunk and not _fits_l1(product, height, width, columns, min(chunk, whole), target):
            chunk = chunk // 2 // unit * unit
        if not chunk:
            return None
        chunk = _even_split(whole, chunk, unit)
    step = _even_split(product.depth(chunk), step, FRACTAL_ROWS)
    return Blocking(height, width, columns, chunk, step, _panel(product, columns, _L2_SHARES[0], target))


def neighbours(product: Product, blocking: Blocking, target: Target) -> Iterator[Blocking]:
    """The same tile in other orders, and with other chunks and steps. Every one fits."""
    for share in _L2_SHARES:
        yield replace(blocking, panel=_panel(product, blocking.columns, share, target))
    unit = _chunk_unit(product)
    deepest = _deepest_step(product, blocking.rows, blocking.columns, target)
    for scale in _CHUNK_SCALES:
        most = round_up(max(int(blocking.chunk * scale), 1), unit)
        chunk = _even_split(round_up(product.channels, unit), most, unit)
        if _fits_l1(product, blocking.height, blocking.width, blocking.columns, chunk, target):
            depth = round_up(product.depth(chunk), FRACTAL_ROWS)
            for step in (_even_split(depth, deepest, FRACTAL_ROWS), _divisors(depth, deepest)[0]):
                yield replace(blocking, chunk=chunk, step=step)


def _divisors(extent: int, most: int) -> list[int]:
    """Those that are whole fractals, the largest first."""
    return [size for size in range(most, 0, -FRACTAL_ROWS) if extent % size == 0]


def _last_rows(product: Product, height: int, width: int) -> int:
    return ((product.height - 1) % height + 1) * ((product.width - 1) % width + 1)


def _chunk_unit(product: Product) -> int:
    return FRACTAL_ROWS if isinstance(product.a, Matrix) else block_elements(product.dtype)


def _deepest_step(product: Product, rows: int, columns: int, target: Target) -> int:
    widest = max(round_up(rows, FRACTAL_ROWS), columns)
    return target.capacity(Memory.L0A) // (SLOTS * widest * product.dtype.size) // FRACTAL_ROWS * FRACTAL_ROWS


def _panel(product: Product, columns: int, share: float, target: Target) -> int:
    """As many strips of the right operand as stay in this share of L2 while the left one streams past."""
    strips = product.groups * ceil_div(product.columns, columns)
    strip_bytes = columns * product.depth(product.channels) * product.dtype.size
    most = max(int(share * chip_of(target).l2_bytes) // strip_bytes, 1)
    return 0 if most >= strips else _even_split(strips, most, 1)


def _fits_l1(product: Product, height: int, width: int, columns: int, chunk: int, target: Target) -> bool:
    left = SLOTS * left_elements(product, height, width, chunk)
    right = (1 if weights_stay(product, columns, chunk) else SLOTS) * columns * product.depth(chunk)
    bias = SLOTS * columns * DType.F32.size if product.bias else 0
    return (left + right) * product.dtype.size + bias <= target.capacity(Memory.L1)
