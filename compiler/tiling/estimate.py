"""The quick estimate of a tile program's time, to rank tilings and merges before any is lowered.

Each stage is charged for its busiest pipe on the busiest core, plus what nothing can overlap.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.target import BLOCK_BYTES, REPEAT_BYTES, Target, Unit
from ascforge.ir.tile.dot import Dot, Fractals, Image, Matrix
from ascforge.ir.tile.map import Map, Tile
from ascforge.ir.tile.nest import Apply, Axes, Choose, Load, Reduce, Splat, Term
from ascforge.ir.tile.program import Stage, TileProgram
from ascforge.ir.timing.constants import L0_LOAD_FIXED, L0A_RATE, LAUNCH_US, MMAD_FIXED, Chip, chip_of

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

_STEP_ISSUE = 45
"""The scalar cycles of one step of a dot: three calls, their flags and their index arithmetic."""

_Loops = tuple[tuple[Axes, int], ...]
"""Nested loops, outermost first: the axes that each one binds, and how often its body runs on a core."""


def estimate_us(program: TileProgram, target: Target, landed: Collection[Node] = ()) -> float:
    """The slower kind of core runs all the time, and waits for one trip of the other.

    `landed` holds the blocks that the cube puts straight in UB.
    """
    busy: Counter[Unit] = Counter()
    for stage in program.stages:
        if isinstance(stage, Map):
            busy[stage.unit] += round(map_cycles(program, stage, target, landed))
        else:
            busy[stage.unit] += round(_dot_cycles(program, stage, target))
    trips = max(_runs(program, stage) for stage in program.stages)
    slower = max(busy.values())
    return LAUNCH_US + (slower + (busy.total() - slower) / trips) / target.clock_mhz


def _runs(program: TileProgram, stage: Stage) -> int:
    """On the busiest core."""
    return program.grid.steps * (program.loop.most if program.loop and program.in_loop(stage) else 1)


@dataclass
class _Load:
    """What a map puts on the pipes of one core."""

    copy_cycles: float = 0
    vector_cycles: float = 0
    moved_bytes: float = 0
    most_trips: int = 1


def map_cycles(program: TileProgram, stage: Map, target: Target, landed: Collection[Node] = ()) -> float:
    """`stage` may be a stage of the program with another tile."""
    tile, nest, work = stage.tile, stage.nest, _Load()
    seen: set[tuple[Term, _Loops]] = set()
    in_ub = {x for x in program.blocks if x in landed or all(isinstance(s, Map) for s in program.users(x))}

    def enter(loops: _Loops, axes: Axes) -> _Loops:
        return (*loops, (axes, loops[-1][1] * stage.count(axes)))

    def visit(term: Term, loops: _Loops) -> None:
        while len(loops) > 1 and loops[-1][0].isdisjoint(term.axes):
            loops = loops[:-1]
        if (term, loops) in seen or isinstance(term, Splat):
            return
        seen.add((term, loops))
        if isinstance(term, Reduce):
            loops = enter(loops, stage.looped(term.over))
        for operand in term.operands:
            visit(operand, loops)
        if not isinstance(term, Load):
            work.vector_cycles += loops[-1][1] * _compute_cycles(tile, term)
        elif term.node not in in_ub:
            _add_load(work, tile, term, loops[-1][1])

    turns = ceil_div(stage.pieces, program.team(Unit.VECTOR))
    varying = stage.looped(nest.parallel).union(stage.ranges)
    outer: _Loops = ((frozenset(), 1), (varying, _runs(program, stage) * turns))
    for store in nest.stores:
        loops = enter(outer, stage.looped(store.address.axes - nest.parallel))
        visit(store.term, loops)
        axes = tile.spanned(store.address.axes)
        run = tile.size(axes[-1]) if axes and store.address.stride(axes[-1]) == 1 else 1
        if store.node not in in_ub:
            _add_copy(
                work, loops[-1][1], 1, math.prod(map(tile.size, axes)) // run, run * store.node.dtype.size
            )
    cores = program.grid.points * stage.pieces / (program.grid.steps * turns)
    rate = (
        chip_of(target).l2_rate / target.clock_mhz
        if program.blocks
        else _MEMORY_BYTES_PER_US / target.clock_mhz
    )
    copying = max(work.copy_cycles, work.moved_bytes * cores / rate)
    # Only the first and last trips fail to overlap copying with computing.
    exposed = min(copying, work.vector_cycles) / work.most_trips
    waiting = _COPY_LATENCY * work.most_trips / 2  # with two slots, two loads are under way
    return max(copying, work.vector_cycles, waiting) + exposed + _COPY_LATENCY


def _add_load(work: _Load, tile: Tile, load: Load, trips: int) -> None:
    run = tile.run(load)
    span = 1 + sum((tile.size(axis) - 1) * abs(load.address.stride(axis)) for axis in run)
    others = [axis for axis in tile.spanned(load.axes) if axis not in run]
    bursts = math.prod(map(tile.size, others))
    in_one_call = others and not load.operands and load.address.stride(others[-1]) >= span
    calls = bursts // tile.size(others[-1]) if in_one_call else bursts
    _add_copy(work, trips, calls, bursts, span * load.dtype.size)
    if not tile.is_direct(load):
        work.vector_cycles += trips * (_VECTOR_CALL + tile.elements(load.axes) * _GATHERED)


def _add_copy(work: _Load, trips: int, calls: int, bursts: int, burst_bytes: int) -> None:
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


def _dot_cycles(program: TileProgram, dot: Dot, target: Target) -> float:
    chip, size, blocking = chip_of(target), dot.dtype.size, dot.blocking
    rows, columns, depth = (
        round_up(blocking.rows, FRACTAL_ROWS),
        blocking.columns,
        dot.left.depth(dot.channels.size),
    )
    trips = _runs(program, dot) * dot.pieces
    chunks = ceil_div(dot.channels.size, blocking.chunk)
    steps = chunks * ceil_div(dot.left.depth(blocking.chunk), blocking.step)

    cores = program.grid.points / program.grid.steps
    bus = _Bus(chip, cores * target.clock_mhz)
    left, right = _fetch_cycles(dot, bus, trips * cores)
    fetch = left + (0 if program.keeps_right(dot) else right)
    feed = depth * size * (rows / L0A_RATE + columns / chip.l0b_rate) + steps * 2 * L0_LOAD_FIXED
    terms = chip.f32_depth if dot.dtype is DType.F32 else FRACTAL_ROWS
    multiply = rows * columns * depth / FRACTAL_ROWS**2 / terms + steps * MMAD_FIXED
    result_bytes = dot.result.base.dtype.size
    store = bus.store(blocking.rows, columns * result_bytes, dot.result.pitch * result_bytes)

    # A chunk's last step may be too short to hide the loads of the step after it.
    last = ((dot.left.depth(blocking.chunk) - 1) % blocking.step + 1) / blocking.step
    stalls = chunks * max(min(feed, multiply) - last * max(feed, multiply), 0) / steps
    # Two slots of L1 keep two chunks under way, and each has to land and be used before it is refilled.
    work = max(max(feed, multiply) + stalls, steps * _STEP_ISSUE)
    busy = max(fetch, work, (fetch + work + chunks * chip.load_latency) / 2)
    if blocking.overlaps_stores(target):
        trip = max(busy, store)
    elif dot.whole_fractals:
        trip = max(busy, work + store - 2 * multiply / steps)
    else:
        trip = max(busy, work + store + chip.store_latency)
    first = chip.load_latency + min(feed, multiply) / steps + (left + right + work) / chunks
    return first + busy * (chunks - 1) / chunks + (trips - 1) * trip + store + chip.store_latency


@dataclass(frozen=True)
class _Bus:
    """Prices a copy of `rows` of `length` bytes, `pitch` apart, while the other cores copy too."""

    chip: Chip
    cycles_per_us: float
    """Of all the working cores together."""

    def load(self, rows: int, length: int, pitch: int, missed: float) -> float:
        """`missed` is the share that comes from HBM."""
        shared = missed / self.chip.hbm_rate + (1 - missed) / self.chip.l2_rate
        return self._copy(rows, length, pitch, max(1 / self.chip.load_rate, shared * self.cycles_per_us))

    def store(self, rows: int, length: int, pitch: int) -> float:
        per_byte = max(1 / self.chip.store_rate, self.cycles_per_us / self.chip.l2_rate)
        return self._copy(rows, length, pitch, per_byte)

    def _copy(self, rows: int, length: int, pitch: int, per_byte: float) -> float:
        line, nbytes = self.chip.line_bytes, float(length)
        if length < pitch:
            alignment = math.gcd(length, pitch, line)
            straddled = (length - alignment) / line + 1 - ceil_div(length, line)
            nbytes = round_up(length, BLOCK_BYTES) + max(straddled, 0) * self.chip.straddle_bytes
        return rows * max(nbytes * per_byte + self.chip.row_cycles, 1)


def _fetch_cycles(dot: Dot, bus: _Bus, pieces: float) -> tuple[float, float]:
    """For the left and right operands of one of all the `pieces`.

    Each element of an input or a weight comes from HBM once. What a kernel wrote is taken to be in L2.
    """
    a, blocking, size = dot.left, dot.blocking, dot.dtype.size
    chunk = min(blocking.chunk, dot.channels.size)
    chunks = dot.channels.size / chunk

    def matrix(operand: Matrix, lines: int, terms: int) -> float:
        loaded = pieces * chunks * lines * terms
        missed = 0 if operand.base.inputs else min(operand.base.type.size / loaded, 1)
        if isinstance(operand, Fractals):
            strip = bus.load(1, lines * BLOCK_BYTES, operand.pitch * size, missed)
            return terms * size // BLOCK_BYTES * max(strip, bus.chip.least_copy)
        rows, length = (lines, terms) if operand.k_contiguous else (terms, lines)
        return bus.load(rows, length * size, operand.pitch * size, missed)

    if isinstance(a, Image):
        pixels = a.down.reach(blocking.height) * a.across.reach(blocking.width)
        left = matrix(Matrix(a.base, a.offset, a.pitch, k_contiguous=True), pixels, chunk)
    else:
        left = matrix(a, blocking.width, chunk)
    return left * chunks, matrix(dot.right, blocking.columns, a.depth(chunk)) * chunks
