"""A quick estimate of a tiled nest's time and UB, to rank tiles and merges before any is lowered."""

import math
from collections import Counter
from dataclasses import dataclass

from ascforge.compiler.tiling.tile import Tile
from ascforge.ir.dtypes import DType
from ascforge.ir.target import BLOCK_BYTES, REPEAT_BYTES, Target
from ascforge.ir.tile.nest import Apply, Axes, Choose, Load, Nest, Reduce, Splat, Term
from ascforge.ir.timing.constants import LAUNCH_US

# Round figures from the vendor's measurements, in cycles or bytes a cycle.
_MEMORY_BYTES_PER_US = 1.5e6
_CORE_BYTES = 60
_COPY_LATENCY = 700
_COPY_CALL = 40
_BURST = 4
_VECTOR_CALL = 25
_GATHERED = 0.2
_SCALAR = 34
_CALLS = {
    "prelu": 4,
    "div": 4,
    "exp": 2,
    "log": 2,
    "sqrt": 2,
    "erf": 20,
    "tanh": 10,
    "sin": 20,
    "cos": 20,
    "pow": 20,
}

_Loops = tuple[tuple[Axes, int], ...]
"""Nested loops, outermost first: the axes that each one binds, and how often its body runs on a core."""


@dataclass
class _Work:
    copy_cycles: float = 0
    vector_cycles: float = 0
    moved_bytes: float = 0
    most_trips: int = 1


def estimate_us(tile: Tile, target: Target) -> float:
    work = _Work()
    seen: set[tuple[Term, _Loops]] = set()

    def enter(loops: _Loops, axes: Axes) -> _Loops:
        return (*loops, (axes, loops[-1][1] * tile.count(axes)))

    def visit(term: Term, loops: _Loops) -> None:
        while len(loops) > 1 and loops[-1][0].isdisjoint(term.axes):
            loops = loops[:-1]
        if (term, loops) in seen or isinstance(term, Splat):
            return
        seen.add((term, loops))
        if isinstance(term, Reduce):
            loops = enter(loops, tile.looped(term.over))
        for operand in term.operands:
            visit(operand, loops)
        if isinstance(term, Load):
            _add_load(work, tile, term, loops[-1][1])
        else:
            work.vector_cycles += loops[-1][1] * _compute_cycles(tile, term)

    outer: _Loops = ((frozenset(), 1), (tile.looped(tile.nest.parallel), tile.steps))
    for store in tile.nest.stores:
        loops = enter(outer, tile.looped(store.address.axes - tile.nest.parallel))
        visit(store.term, loops)
        sizes = [tile.size(axis) for axis in tile.spanned(store.address.axes)]
        run = sizes[-1] if sizes and store.address.stride(tile.spanned(store.address.axes)[-1]) == 1 else 1
        _add_copy(work, loops[-1][1], 1, math.prod(sizes) // run, run * store.node.dtype.size)
    shared = work.moved_bytes * tile.count(tile.nest.parallel) / tile.steps / _MEMORY_BYTES_PER_US
    copying = max(work.copy_cycles, shared * target.clock_mhz)
    # Only the first and last trips fail to overlap copying with computing.
    exposed = min(copying, work.vector_cycles) / work.most_trips
    waiting = _COPY_LATENCY * work.most_trips / 2  # with two slots, two loads are under way
    cycles = max(copying, work.vector_cycles, waiting) + exposed + _COPY_LATENCY
    return LAUNCH_US + cycles / target.clock_mhz


def _add_load(work: _Work, tile: Tile, load: Load, trips: int) -> None:
    run = tile.run(load)
    span = 1 + sum((tile.size(axis) - 1) * abs(load.address.stride(axis)) for axis in run)
    others = [axis for axis in tile.spanned(load.axes) if axis not in run]
    bursts = math.prod(map(tile.size, others))
    in_one_call = others and not load.operands and load.address.stride(others[-1]) >= span
    calls = bursts // tile.size(others[-1]) if in_one_call else bursts
    _add_copy(work, trips, calls, bursts, span * load.dtype.size)
    if not tile.is_direct(load):
        work.vector_cycles += trips * (_VECTOR_CALL + tile.elements(load.axes) * _GATHERED)


def _add_copy(work: _Work, trips: int, calls: int, bursts: int, burst_bytes: int) -> None:
    moved = bursts * max(burst_bytes, BLOCK_BYTES)
    work.copy_cycles += trips * (calls * _COPY_CALL + bursts * _BURST + moved / _CORE_BYTES)
    work.moved_bytes += trips * moved
    work.most_trips = max(work.most_trips, trips)


def _compute_cycles(tile: Tile, term: Term) -> float:
    source = term.operands[0]
    elements = tile.elements(term.axes | term.over if isinstance(term, Reduce) else term.axes)
    if source.dtype is DType.I64 or (term.node.op == "div" and term.dtype.is_integer):
        return elements * _SCALAR
    calls = _CALLS.get(term.node.op, 1) if isinstance(term, Apply) else 2
    if isinstance(term, Choose) and any(tile.columns in guard.position.axes for guard in term.guards):
        calls = 5
    return calls * (_VECTOR_CALL + elements * max(source.dtype.size, 2) / REPEAT_BYTES)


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
