"""Proposes pieces for a map: which two axes, and how much of each."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

from ascforge.compiler.tiling.halo import find_shifts
from ascforge.compiler.tiling.plan import PlanError
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.sizes import is_fixed, typical, upper
from ascforge.ir.target import MAX_REPEATS
from ascforge.ir.tile.map import MAX_GAP_BYTES, Halo, Map, Tile, lanes
from ascforge.ir.tile.nest import Nest, Term

_SMALLEST = 256
"""Elements below which another core costs more than it brings."""
_FEW_ADJACENT = 8
_GATHER_BYTES = 12
"""For each element: two tables of offsets, and a gathered copy."""
_HALO_BYTES = 12
"""For each element that a stride adds to a halo: two slots, and a masked copy."""
_LINE_BLOCKS = 16
"""Split rows start on a multiple of this many blocks, which is a 512-byte line of global memory."""


def as_tuned(nest: Nest) -> Nest:
    """With fixed extents to choose tiles by. A reduction is best done in one, however long it turns out."""
    if is_fixed(nest.extents):
        return nest
    extents = {axis: typical(n) if axis in nest.parallel else upper(n) for axis, n in nest.extents.items()}
    return replace(nest, extents=extents)


def propose_tiles(nest: Nest, cores: int, ub_bytes: int, *, thorough: bool) -> list[Tile]:
    """Tiles that should fit `ub_bytes`, when `cores` share the whole nest."""
    step = lanes(nest)
    nest = as_tuned(nest)
    tiles: dict[Tile, None] = {}
    for rows, columns in _axis_pairs(nest):
        # A reduction that meets no column, such as one over a row's partial sums, takes no room from them.
        walked = (*(term.axes for term in nest.terms), *(term.axes | term.over for term in nest.reductions))
        beside = rows is not None and columns in nest.parallel and rows not in nest.parallel
        beside = beside and not any({rows, columns} <= axes for axes in walked)
        sized = None if beside else rows
        room = max(ub_bytes // bytes_per_element(nest, sized, columns), step)
        for height, width in _sizes(nest, sized, columns, step, room, cores, thorough):
            if beside and rows is not None:
                height = min(nest.extents[rows], MAX_REPEATS)
            tiles[Tile(rows if height > 1 else None, columns, height, width, step)] = None
        tiles |= dict.fromkeys(_with_halos(nest, rows, columns, step, ub_bytes, cores, thorough))
    for rows, columns in _interleaved_pairs(nest):
        height, room = (
            nest.extents[rows],
            ub_bytes // (bytes_per_element(nest, rows, columns) + _GATHER_BYTES),
        )
        others = math.prod(nest.extents[axis] for axis in nest.parallel - {rows, columns})
        longest = min(room // height, round_up(ceil_div(nest.extents[columns] * others, cores), step))
        if longest >= step:
            tiles[Tile(rows, columns, height, _cut(1, nest.extents[columns], step, 1, longest)[1], step)] = (
                None
            )
    pairs = [load.address for load in nest.loads if load.int4]
    whole = [x for x in tiles if all(at.stride(x.columns) == 1 and x.width % 2 == 0 for at in pairs)]
    if not whole:
        raise PlanError("no tile runs along the pairs of int4")
    whole = [x for x in whole if all(x.columns == y and x.width >= nest.extents[y] for y in nest.grouped)]
    if not whole:
        raise PlanError("no tile holds all the elements that a reduction mixes")
    return whole


def _with_halos(
    nest: Nest, rows: int | None, columns: int | None, step: int, ub_bytes: int, cores: int, thorough: bool
) -> Iterator[Tile]:
    """One along the columns seldom wins by much, so only a `thorough` search tries it."""
    halos = (Halo.ROWS, Halo.BOTH) if thorough else (Halo.ROWS,)
    for halo in halos if nest.reductions and columns is not None else ():
        if not (shifts := find_shifts(nest, rows, columns, halo)):
            continue
        more = _HALO_BYTES * (math.prod(shift.stride for shift in shifts.values()) - 1)
        more += _GATHER_BYTES * (halo is Halo.BOTH)
        room = max(ub_bytes // (bytes_per_element(nest, rows, columns) + more), step)
        for height, width in _sizes(nest, rows, columns, step, room, cores, thorough):
            if rows in shifts:
                most = max((MAX_REPEATS - shifts[rows].reach(1)) // shifts[rows].stride + 1, 1)
                height = ceil_div(nest.extents[rows], ceil_div(nest.extents[rows], min(height, most)))
            if height > 1 or halo is Halo.BOTH:
                yield Tile(rows if height > 1 else None, columns, height, width, step, halo)


def even_share(nest: Nest, tile: Tile, cores: int) -> int | None:
    """Large tiles leave cores idle in the last round, unless each core takes one run of this length."""
    whole = Map(nest, tile)
    axes = list(whole.looped(nest.parallel))
    if len(axes) != 1 or tile.size(axes[0]) == 1 or whole.pieces <= cores or nest.requested:
        return None
    unit = _LINE_BLOCKS * tile.lanes if axes[0] == tile.columns else 1
    share = round_up(ceil_div(nest.extents[axes[0]], cores), unit)
    return share if share > tile.size(axes[0]) else None


def _axis_pairs(nest: Nest) -> list[tuple[int | None, int | None]]:
    """Never empty: a tile with no column axis suits any nest."""
    axes = [axis for axis in reversed(list(nest.extents)) if nest.extents[axis] > 1]
    near = [axis for axis in axes if any(address.stride(axis) == 1 for address in nest.maps())]
    pairs = [
        (rows, columns)
        for columns in (*near, None)
        if _suits_columns(nest, columns)
        for rows in (*axes, None)
        if rows is None or (rows != columns and _suits_rows(nest, rows))
        if not any({rows, columns} <= guard.position.axes for guard in nest.guards)
    ]
    wide = sorted(axis for axis, size in nest.requested.items() if size > 1)
    asked = (None, None, *wide)[-2:]
    if wide and asked in pairs:
        return [pair for pair in pairs if pair == asked]
    has_rows = {columns for rows, columns in pairs if rows is not None}
    has_columns = any(columns is not None for _, columns in pairs)
    return [
        (rows, columns)
        for rows, columns in pairs
        if (rows is not None or columns not in has_rows)
        if columns is not None or not has_columns or rows in near
    ]


def _interleaved_pairs(nest: Nest) -> Iterator[tuple[int, int]]:
    """A few adjacent elements as the rows, and the long axis around them as the columns.

    `Gather` takes them apart and puts them together, so that copies and calls are long.
    """
    for rows, columns in permutations(nest.extents, 2):
        count, tile = nest.extents[rows], Tile(rows, columns, nest.extents[rows], _SMALLEST, 1)
        if not 1 < count <= _FEW_ADJACENT or nest.extents[columns] < _SMALLEST or nest.requested:
            continue
        plain = [x for x in nest.stores if not (tile.interleaves(x) and x.node.dtype.size in (2, 4))]
        if (
            len(plain) < len(nest.stores)
            and columns in nest.parallel
            and all(x.address.stride(columns) == 1 and rows not in x.address.axes for x in plain)
            and not any(columns in guard.position.axes for guard in nest.guards)
        ):
            yield rows, columns


def _suits_rows(nest: Nest, axis: int) -> bool:
    """A store takes all its rows in one call."""
    return all(
        upper(store.address.stride(axis)) * store.node.dtype.size <= MAX_GAP_BYTES for store in nest.stores
    )


def _suits_columns(nest: Nest, axis: int | None) -> bool:
    """A store copies whole rows, and only floats can be reduced across the lanes of one."""
    return all(store.address.stride(axis) in (0, 1) for store in nest.stores) and not any(
        axis in term.over and term.dtype.is_integer for term in nest.reductions
    )


def _sizes(
    nest: Nest, rows: int | None, columns: int | None, step: int, room: int, cores: int, thorough: bool
) -> Iterator[tuple[int, int]]:
    height, width = (1 if axis is None else nest.extents[axis] for axis in (rows, columns))
    if nest.requested:
        height = min(height, nest.requested.get(-1 if rows is None else rows, height))
        width = min(width, nest.requested.get(-1 if columns is None else columns, width))
        yield _cut(height, width, step, room, room)
        return
    spanned = nest.parallel | {axis for axis in (rows, columns) if axis is not None}
    share = math.prod(nest.extents[axis] for axis in spanned) // width * round_up(width, step) // cores
    fewest = ceil_div(max(share, 1), room)
    for steps in (fewest, fewest + 1, fewest + 2, 2 * fewest + 2, 4 * fewest + 4) if thorough else (fewest,):
        for slack in (1.0, 1.15, 1.4) if thorough else (1.15,):
            elements = min(max(int(share * slack) // steps, _SMALLEST), room)
            yield _cut(height, width, step, elements, elements if columns in nest.parallel else room)
    if thorough and rows in nest.parallel and columns not in nest.parallel and fewest == 1:
        yield _cut(height, width, step, min(round_up(share, round_up(width, step)), room), room)
    if rows is not None and columns in nest.parallel:
        for length in _short_rows(nest, rows, width, step, room, cores):
            tall, wide = _cut(height, width, step, room, round_up(length, step))
            # Where rows are bursts too, a power of two keeps them from straddling lines of global memory.
            aligned = 1 << tall.bit_length() - 1
            in_bursts = any(x.stride(rows) == 1 and columns in x.axes for x in nest.maps())
            yield aligned if in_bursts and tall < height and height % aligned == 0 else tall, wide
    if thorough or rows not in nest.parallel:
        yield _cut(height, width, step, room, room)


def _short_rows(nest: Nest, rows: int, width: int, step: int, room: int, cores: int) -> Iterator[int]:
    """Row lengths for the nests in which whole rows do harm."""
    if any(address.stride(rows) == 1 for address in nest.maps()):  # a transpose has bursts both ways
        yield 1 << room.bit_length() // 2
        yield 1 << room.bit_length() // 2 - 1
    if rows not in nest.parallel:  # the cores can only share the columns
        others = math.prod(nest.extents[axis] for axis in nest.parallel) // width
        yield min(ceil_div(width, max(cores // others, 1)), room)


def _cut(height: int, width: int, step: int, elements: int, longest_row: int) -> tuple[int, int]:
    """Near-equal pieces of at most `elements`, keeping rows whole up to `longest_row`."""
    if round_up(width, step) > longest_row:
        unit = _LINE_BLOCKS * step if longest_row >= 2 * _LINE_BLOCKS * step else step
        width = round_up(ceil_div(width, ceil_div(width, longest_row // unit * unit)), unit)
    most = min(max(elements // round_up(width, step), 1), MAX_REPEATS)
    return ceil_div(height, ceil_div(height, most)), width


def bytes_per_element(nest: Nest, rows: int | None, columns: int | None) -> int:
    """UB for each element of the tile: double buffers for what is copied, and the live temporaries."""
    spanned = {rows, columns} - {None}
    copied = sum(2 * load.dtype.size for load in nest.loads if spanned <= load.axes)
    copied += sum(2 * store.node.dtype.size for store in nest.stores if spanned <= store.address.axes)
    waiting = Counter(operand for term in nest.terms for operand in term.operands)
    live: set[Term] = set()
    peak = 0
    for term in nest.terms:
        if term.operands and spanned <= term.axes and waiting[term]:
            live.add(term)
        peak = max(peak, sum(value.dtype.size for value in live))
        waiting.subtract(term.operands)
        live.difference_update(operand for operand in term.operands if not waiting[operand])
    return copied + peak + 4
