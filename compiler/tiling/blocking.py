"""Proposes pieces for a product, and chunks and steps that fit L1 and L0."""

from collections.abc import Iterator
from dataclasses import replace

from ascforge.compiler.tiling.plan import PlanError
from ascforge.compiler.tiling.product import Product
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.isa.cube import FRACTAL_ROWS, block_elements
from ascforge.ir.isa.cube_loads import MAX_DILATION, MAX_PADDING, MAX_STRIDE
from ascforge.ir.sizes import is_fixed, larger, map_sizes, typical, upper
from ascforge.ir.target import Memory, Target
from ascforge.ir.tile.dot import CUBE_SLOTS, Blocking, Dot, FilterAxis, Matrix, sum_bytes
from ascforge.ir.timing.constants import chip_of

_PIXELS = (512, 256, 128, 64, 32, 16)
_COLUMNS = (256, 128, 64, 32, 16)
_BYTE_COLUMNS = 512
"""Rows of bytes are as long at this many as those of 16-bit types are at 256."""
_STEPS_PER_CHUNK = 4
_SHORTEST_READ_BYTES = 128
_CHUNK_SCALES = (1, 2, 1 / 2, 1 / 4)
_L2_SHARES = (1 / 2, 1 / 4)
# Two slots of one block of channels, for the smallest tile and 16 filters, fit L1 within these.
_MAX_TAPS = 224
_MAX_REACH = 4096


def window_fits(down: FilterAxis, across: FilterAxis) -> bool:
    """Whether the img2col load takes this filter, and some blocking fits it into L1."""
    down, across = (map_sizes(sweep, lambda size: size.bounds[1]) for sweep in (down, across))
    for sweep in (down, across):
        if sweep.stride > MAX_STRIDE or sweep.dilation > MAX_DILATION:
            return False
        if max(sweep.before, sweep.after) > MAX_PADDING:
            return False
    height, width = _tile(down.positions, across.positions, _PIXELS[-1])
    return down.size * across.size <= _MAX_TAPS and down.reach(height) * across.reach(width) <= _MAX_REACH


def _weights_stay(product: Product, columns: int, chunk: int) -> bool:
    """Whether every tile uses the same block of the right operand, which is then loaded once."""
    whole = product.groups == 1 and columns >= upper(product.columns) and chunk >= upper(product.channels)
    return whole and not any(axis.b_stride for axis in product.batch)


def candidates(product: Product, target: Target) -> Iterator[Blocking]:
    """Every one fits. Larger tiles come first, and so win a tie."""
    usual = typical(product)
    limits = _COLUMNS if product.b.k_contiguous or product.dtype.size > 1 else (_BYTE_COLUMNS, *_COLUMNS)
    widths = {_even_split(usual.columns, most, _column_unit(product)) for most in limits}
    for columns in sorted(
        widths.union(_divisors(usual.columns, _COLUMNS[0], _column_unit(product))), reverse=True
    ):
        fullest = target.capacity(Memory.L0C) // sum_bytes(FRACTAL_ROWS, columns) * FRACTAL_ROWS
        others = product.groups * ceil_div(usual.columns, columns) * usual.images
        share = ceil_div(usual.height * usual.width, max(target.cube_cores // others, 1))
        sizes = [
            most
            for most in (fullest, round_up(share, FRACTAL_ROWS), *_PIXELS)
            if most <= min(fullest, _PIXELS[0])
        ]
        tiles = (tile for most in sorted(sizes, reverse=True) for tile in _tiles(product, most))
        for height, width in dict.fromkeys(tiles):
            if blocking := fill_tile(product, height, width, columns, target):
                yield blocking


def _even_split(extent: int, most: int, multiple: int) -> int:
    """The smallest piece that makes no more pieces than `most` does."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), multiple)


def _tiles(product: Product, most: int) -> Iterator[tuple[int, int]]:
    """Of an image whose width is known only at run time, a tile can take as many whole rows as then fit."""
    height, width = product.height, product.width
    if is_fixed((height, width)):
        yield _tile(height, width, most)
        return
    if not isinstance(product.a, Matrix) and upper(width) <= _PIXELS[0] and typical(width) <= most:
        usual, _ = _tile(typical(height), typical(width), most)
        yield larger(usual * typical(width) // width, 1), width
    if isinstance(product.a, Matrix) or upper(width) > most:
        yield 1, _even_split(typical(width), most, FRACTAL_ROWS) if width != 1 else 1


def _tile(height: int, width: int, most: int) -> tuple[int, int]:
    """At most `most` pixels."""
    if width > most:
        return 1, _even_split(width, most, FRACTAL_ROWS)
    return _even_split(height, most // width, 1), width


def fill_tile(
    product: Product, height: int, width: int, columns: int, target: Target, l1_share: float = 1
) -> Blocking | None:
    """The deepest step and chunk that suit a tile, if it fits."""
    if height * width == 1 and not product.is_gemv:
        return None
    if product.bias and columns * DType.F32.size > target.capacity(Memory.BT):
        return None
    step = _deepest_step(product, height * width, columns, target)
    if not step or sum_bytes(height * width, columns) > target.capacity(Memory.L0C):
        return None
    unit, room = _chunk_unit(product), int(target.capacity(Memory.L1) * l1_share)
    whole = round_up(upper(product.channels), unit)
    if _weights_stay(product, columns, whole) and _fits_l1(product, height, width, columns, whole, room):
        chunk = whole
    else:
        chunk = max(_STEPS_PER_CHUNK * step // product.a.taps, _SHORTEST_READ_BYTES // product.dtype.size)
        chunk = chunk // unit * unit
        while chunk and not _fits_l1(product, height, width, columns, min(chunk, whole), room):
            chunk = chunk // 2 // unit * unit
        if not chunk:
            return None
        chunk = _even_split(whole, chunk, unit)
    step = _even_split(product.depth(chunk), step, _step_unit(product))
    return Blocking(height, width, columns, chunk, step)


def piece_of(product: Product, dot: Dot, target: Target, sharing: int) -> Blocking:
    """For a dot that covers part of a product, and is one of `sharing` in L1 and L0C."""
    part = replace(product, height=dot.down.size, width=dot.across.size)
    half = target.capacity(Memory.L0C) // CUBE_SLOTS
    for most in _COLUMNS[typical(product.height * product.width) > 64 :]:
        columns = _even_split(upper(product.columns), most, _column_unit(product))
        fullest = half // sum_bytes(FRACTAL_ROWS, columns) * FRACTAL_ROWS
        for pixels in (size for size in _PIXELS if size <= fullest):
            for tile in _tiles(part, pixels):
                if blocking := fill_tile(part, *tile, columns, target, 1 / sharing):
                    return blocking
    raise PlanError("the operands of both products do not fit L1 together")


def neighbours(product: Product, blocking: Blocking, target: Target) -> Iterator[Blocking]:
    """The same tile with other chunks and steps. Every one fits."""
    unit, terms = _chunk_unit(product), _step_unit(product)
    deepest = _deepest_step(product, blocking.rows, blocking.columns, target)
    for scale in _CHUNK_SCALES:
        most = round_up(max(int(blocking.chunk * scale), 1), unit)
        chunk = _even_split(round_up(upper(product.channels), unit), most, unit)
        if _fits_l1(
            product, blocking.height, blocking.width, blocking.columns, chunk, target.capacity(Memory.L1)
        ):
            depth = round_up(product.depth(chunk), terms)
            for step in (_even_split(depth, deepest, terms), _divisors(depth, deepest, terms)[0]):
                yield replace(blocking, chunk=chunk, step=step)


def _divisors(extent: int, most: int, unit: int) -> list[int]:
    """Those that are multiples of `unit`, the largest first."""
    return [size for size in range(most, 0, -unit) if extent % size == 0]


def _step_unit(product: Product) -> int:
    """The terms in a fractal, whether it is transposed or not."""
    return max(FRACTAL_ROWS, block_elements(product.dtype))


def _column_unit(product: Product) -> int:
    """A right operand that is transposed on its way to L0B comes in squares."""
    return FRACTAL_ROWS if product.b.k_contiguous else _step_unit(product)


def _chunk_unit(product: Product) -> int:
    return _step_unit(product) if isinstance(product.a, Matrix) else block_elements(product.dtype)


def _deepest_step(product: Product, rows: int, columns: int, target: Target) -> int:
    widest, unit = max(round_up(upper(rows), FRACTAL_ROWS), columns), _step_unit(product)
    return target.capacity(Memory.L0A) // (CUBE_SLOTS * widest * product.dtype.size) // unit * unit


def panels(product: Product, blocking: Blocking, target: Target) -> list[int]:
    """The orders that are worth trying, the likeliest first."""
    return list(dict.fromkeys(_panel(product, blocking.columns, share, target) for share in _L2_SHARES))


def _panel(product: Product, columns: int, share: float, target: Target) -> int:
    """As many strips of the right operand as stay in this share of L2 while the left one streams past."""
    strips = product.groups * ceil_div(typical(product.columns), columns)
    strip_bytes = columns * product.depth(typical(product.channels)) * product.dtype.size
    most = max(int(share * chip_of(target).l2_bytes) // strip_bytes, 1)
    return 0 if most >= strips else _even_split(strips, most, 1)


def _fits_l1(product: Product, height: int, width: int, columns: int, chunk: int, room: int) -> bool:
    left = CUBE_SLOTS * upper(product.a.held(height, width, chunk))
    right = (1 if _weights_stay(product, columns, chunk) else CUBE_SLOTS) * columns * product.depth(chunk)
    bias = CUBE_SLOTS * columns * DType.F32.size if product.bias else 0
    return (left + right) * product.dtype.size + bias <= room
