"""The quick estimate of a tile program's time, to rank tilings and merges before any is lowered.

Each stage is charged for its busiest pipe on the busiest core, plus what nothing can overlap.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields, replace
from functools import lru_cache

from ascforge.compiler.lowering.registers.estimate import register_cycles
from ascforge.compiler.lowering.vector.transfers import is_transposed
from ascforge.compiler.tiling.halo import Tap, with_taps
from ascforge.ir import ops
from ascforge.ir.dtypes import DType
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.graph import Graph, Node
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.isa.transpose import SIDE
from ascforge.ir.ops.schema import Round, trace_steps
from ascforge.ir.sizes import is_fixed, typical
from ascforge.ir.target import BLOCK_BYTES, REPEAT_BYTES, Arch, Target, Unit
from ascforge.ir.tile.dot import Dot, Fractals, Image, JoinedRows, Matrix
from ascforge.ir.tile.map import Map, Tile
from ascforge.ir.tile.nest import Apply, Axes, Choose, GroupReduce, Load, Reduce, Splat, Store, Term
from ascforge.ir.tile.program import Stage, TileProgram
from ascforge.ir.timing import core_load_rate, launch_us
from ascforge.ir.timing.constants import L0_LOAD_FIXED, L0A_RATE, MMAD_FIXED, Chip, chip_of
from ascforge.ir.timing.vector_rates import LISTED_BLOCKS, TRANSPOSE_CYCLES

_COPY_CALL = 25
"""The least cycles that a copy holds its pipe for."""
_STEP_ISSUE = 45
"""The scalar cycles of one step of a dot: three calls, their flags and their index arithmetic."""

_WORD_CALLS = 12
"""About what an op on i64 takes on A2, where it is worked out on 32-bit words."""
_ONE_BY_ONE = ("Mul", "Div", "Prelu", "ShiftLeft", "ShiftRight")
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
        elif isinstance(stage, Dot):
            busy[stage.unit] += round(_dot_cycles(program, stage, target))
    trips = max(_runs(program, stage) for stage in program.stages)
    slower = max(busy.values())
    running = (slower + (busy.total() - slower) / trips) / target.clock_mhz
    return launch_us(target, program.kind, typical(program.grid.started)) + running


def _runs(program: TileProgram, stage: Stage) -> int:
    """On the busiest core."""
    return typical(program.grid.steps * (program.loop.most if program.loop and program.in_loop(stage) else 1))


@dataclass
class _Copies:
    """Those of one pipe of one core."""

    calls: float = 0
    bursts: float = 0
    nbytes: float = 0

    def add(self, calls: int, bursts: int, burst_bytes: int) -> None:
        self.calls += calls
        self.bursts += bursts
        self.nbytes += bursts * round_up(burst_bytes, BLOCK_BYTES)

    def cycles(self, rate: float, chip: Chip) -> float:
        """`rate` is in bytes a cycle."""
        return max(self.calls * _COPY_CALL, self.bursts, self.bursts * chip.row_cycles + self.nbytes / rate)


def map_cycles(program: TileProgram, stage: Map, target: Target, landed: Collection[Node] = ()) -> float:
    """`stage` may be a stage of the program with another tile."""
    stage, chip = with_taps(stage, frozenset(program.blocks)), chip_of(target)
    in_ub = {x for x in program.blocks if x in landed or all(isinstance(s, Map) for s in program.users(x))}
    grid, pieces = typical((program.grid, stage.pieces))
    turns = ceil_div(pieces, program.team(Unit.VECTOR))
    cores = grid.points * pieces / (grid.steps * turns)
    loads, stores, vector, from_hbm = _Copies(), _Copies(), 0.0, 0.0
    counts = [(stage.tile, *found) for found in _trips(stage, _runs(program, stage) * turns)]
    in_registers = target.arch is Arch.A950
    fused = register_cycles(stage.nest, stage.tile) if in_registers else _summed_products(stage, chip)
    for tap, trips in [(item, trips) for _, item, trips in counts if isinstance(item, Tap)]:
        tile, halos = tap.tile(stage.tile), ceil_div(trips, stage.count(tap.tap_axes))
        counts += [(tile, term, halos) for term in tap.source.terms if not isinstance(term, Splat)]
        fused |= register_cycles(tap.source, tile) if in_registers else {}
        fused[tap] = _tap_cycles(stage.tile, tap, chip)
    for tile, item, trips in counts:
        if isinstance(item, Store):
            axes = tile.spanned(item.address.axes)
            run = tile.size(axes[-1]) if axes and item.address.stride(axes[-1]) == 1 else 1
            if tile.interleaves(item):
                run *= tile.height * tile.width
                vector += trips * _gather_cycles(run, chip)
            if item.node not in in_ub:
                bursts = math.prod(map(tile.size, axes)) // run
                stores.add(trips, trips * bursts, run * item.node.dtype.size)
        elif not isinstance(item, Load):
            vector += trips * (
                fused[item] if item in fused else _compute_cycles(tile, item, chip, target.arch)
            )
        elif item.node not in in_ub:
            before = loads.nbytes
            _add_load(loads, tile, item, trips)
            if item.node not in program.blocks and _starts_in_hbm(item.node, chip):
                from_hbm += min(loads.nbytes - before, typical(item.node.type.nbytes) / cores)
            if is_transposed(tile, item, target.arch):
                vector += trips * _transpose_cycles(tile, max(item.dtype.size, 2), chip)
            elif not tile.is_direct(item):
                vector += trips * _gather_cycles(tile.elements(item.axes), chip)
    load_rate = core_load_rate(target, Unit.VECTOR, cores, from_hbm / max(loads.nbytes, 1)) / target.clock_mhz
    loading = loads.cycles(load_rate, chip)
    storing = stores.cycles(min(chip.store_rate, chip.l2_rate / cores / target.clock_mhz), chip)
    shared = cores * (from_hbm / chip.hbm_rate + (loads.nbytes - from_hbm + stores.nbytes) / chip.l2_rate)
    trips = max(trips for *_, trips in counts)
    # With two slots, two loads are under way. Only the first and last trips fail to overlap the pipes.
    busiest = max(loading, vector, storing)
    steady = max(
        busiest, shared * target.clock_mhz, (loading + vector + trips * chip.load_latency * (loading > 0)) / 2
    )
    return steady + (loading + vector + storing - busiest) / trips + chip.load_latency + chip.store_latency


def _gather_cycles(elements: int, chip: Chip) -> float:
    return chip.vector["Gather"].fixed + elements * 4 / REPEAT_BYTES * chip.vector["Gather"].slope


def _tap_cycles(tile: Tile, tap: Tap, chip: Chip) -> float:
    elements = tile.elements(tap.axes)
    if tile.columns in tap.shifts:
        return _gather_cycles(elements, chip)
    is_view = all(shift.stride == 1 for shift in tap.shifts.values())
    return 0 if is_view else chip.simple_call.fixed + elements * tap.dtype.size / REPEAT_BYTES


def _transpose_cycles(tile: Tile, size: int, chip: Chip) -> float:
    """Rows that are a multiple of four blocks apart share banks."""
    down, across = ceil_div(tile.height * size, BLOCK_BYTES), ceil_div(tile.pitch, SIDE)
    sharing = max(math.gcd(tile.pitch * size // BLOCK_BYTES, 16) // 2, 1)
    return (
        chip.simple_call.fixed
        + min(down, across) * LISTED_BLOCKS
        + down * across * TRANSPOSE_CYCLES * sharing
    )


def _summed_products(stage: Map, chip: Chip) -> dict[Term, float]:
    """The cycles of the terms that one `MulAddDst` stands for."""
    cycles: dict[Term, float] = {}
    for term in filter(stage.half_factors, stage.nest.reductions):
        (product,), call = term.operands, chip.vector["MulAddDst"]
        repeats = stage.tile.elements(product.axes) * DType.F32.size / REPEAT_BYTES
        cycles |= dict.fromkeys((product, *product.operands), 0.0) | {term: call.fixed + repeats * call.slope}
    return cycles


def _starts_in_hbm(node: Node, chip: Chip) -> bool:
    """What an earlier kernel wrote is taken to be in L2, if it fits."""
    return not node.inputs or typical(node.type.nbytes) > chip.l2_bytes


def _trips(stage: Map, pieces: int) -> list[tuple[Term | Store, int]]:
    """How often a core does each step of the nest.

    A term counts once for each loop that it is computed in.
    """
    nest = stage.nest
    found: dict[tuple[Term | Store, _Loops], int] = {}

    def enter(loops: _Loops, axes: Axes) -> _Loops:
        return (*loops, (axes, loops[-1][1] * typical(stage.count(axes))))

    def visit(term: Term, loops: _Loops) -> None:
        while len(loops) > 1 and loops[-1][0].isdisjoint(term.axes):
            loops = loops[:-1]
        if (term, loops) not in found and not isinstance(term, Splat):
            inner = enter(loops, stage.looped(term.over)) if isinstance(term, Reduce) else loops
            found[term, loops] = inner[-1][1]
            for operand in term.operands:
                visit(operand, inner)

    outer: _Loops = ((frozenset(), 1), (stage.looped(nest.parallel).union(stage.ranges), pieces))
    for store in nest.stores:
        loops = enter(outer, stage.looped(store.address.axes - nest.parallel))
        visit(store.term, loops)
        found[store, loops] = loops[-1][1]
    return [(item, trips) for (item, _), trips in found.items()]


def _add_load(loads: _Copies, tile: Tile, load: Load, trips: int) -> None:
    run = tile.run(load)
    span = 1 + sum((tile.size(axis) - 1) * abs(load.address.stride(axis)) for axis in run)
    others = [axis for axis in tile.spanned(load.axes) if axis not in run]
    bursts = math.prod(map(tile.size, others))
    in_one_call = others and not load.operands and typical(load.address.stride(others[-1])) >= span
    calls = bursts // tile.size(others[-1]) if in_one_call else bursts
    loads.add(trips * calls, trips * bursts, span * load.dtype.size // (1 + load.int4))


def _compute_cycles(tile: Tile, term: Term, chip: Chip, arch: Arch) -> float:
    source = term.operands[0]
    elements = tile.elements(term.axes | term.over if isinstance(term, Reduce) else term.axes)
    repeats = elements * max(source.dtype.size, term.dtype.size, 2) / REPEAT_BYTES
    if rounds := ops.schema_of(term.node).rounds:
        operands = tuple(x.dtype for x in term.operands)
        return _cycles_of(_calls_of_rounds(tuple(rounds(**term.node.attrs)), operands), repeats, chip)
    call, wide = ops.schema_of(term.node).call, source.dtype is DType.I64
    if arch is Arch.A2 and wide and isinstance(term, Apply) and call not in _ONE_BY_ONE:
        return 2 * _gather_cycles(elements, chip) + _WORD_CALLS * (chip.simple_call.fixed + repeats)
    if arch is Arch.A2 and (wide or (call == "Div" and term.dtype.is_integer)):
        return elements * chip.scalar_element
    if isinstance(term, GroupReduce):
        add = chip.simple_call.fixed + repeats * chip.simple_call.slope
        return sum(length * _gather_cycles(elements, chip) + (length - 1) * add for _, length in term.over)
    if isinstance(term, Choose):
        by_lanes = any(tile.columns in guard.position.axes for guard in term.guards)
        calls = ["Compare", "Compare", "And", "Select"] if by_lanes else ["Duplicate"]
    elif isinstance(term, Reduce):
        lines = tile.height if tile.rows in source.axes and tile.columns in term.over else 1
        halvings, last = math.log2(max(repeats / lines, 1)), chip.vector["WholeReduce"]
        folds = halvings * chip.simple_call.fixed + 2 * repeats * chip.simple_call.slope
        return folds + last.fixed + lines * last.slope
    else:
        calls = list(
            _calls(term.node.op, tuple(x.value if isinstance(x, Splat) else None for x in term.operands))
        )
        if source.dtype is DType.BF16 and term.node.op != "cast":
            calls, repeats = [*calls, *["Cast"] * (len(term.operands) + 1)], 2 * repeats
        calls += ["Brcb" for x in term.operands if tile.columns in term.axes - x.axes and x.axes]
    return _cycles_of(calls, repeats, chip)


def _cycles_of(calls: Iterable[str], repeats: float, chip: Chip) -> float:
    costs = [chip.vector.get(call, chip.simple_call) for call in calls]
    return sum(cost.fixed + repeats * cost.slope for cost in costs)


@lru_cache(maxsize=1024)
def _calls(op: str, operands: tuple[float | None, ...]) -> tuple[str, ...]:
    """About what an elementwise op is selected as, given those of its operands that are constants."""
    schema = ops.lookup(op)
    if schema.refine is None:
        return ("Mul", "Compare", "Select") if schema.call == "Prelu" else (schema.call or op.title(),)
    return _calls_in(
        trace_steps(schema.refine, [DType.F32 if x is None else (x, DType.F32) for x in operands])
    )


@lru_cache(maxsize=16)
def _calls_of_rounds(rounds: tuple[Round, ...], operands: tuple[DType, ...]) -> tuple[str, ...]:
    calls: tuple[str, ...] = ()
    for compose, times in rounds:
        steps = trace_steps(compose, operands)
        calls += _calls_in(steps) * (1 if times is None else times)
        operands = tuple(node.dtype for node in steps.outputs.values())
    return calls


def _calls_in(steps: Graph) -> tuple[str, ...]:
    return tuple(ops.lookup(node.op).call or node.op.title() for node in steps.nodes if node.inputs)


def _at_typical_sizes(dot: Dot) -> Dot:
    ranges = (dot.down, dot.across, dot.columns, dot.channels)
    if is_fixed(
        [*(part.size for part in ranges), dot.left.base.shape, dot.right.base.shape, dot.result.pitch]
    ):
        return dot
    return replace(dot, **typical({field.name: getattr(dot, field.name) for field in fields(dot)}))


def _dot_cycles(program: TileProgram, dot: Dot, target: Target) -> float:
    trips, keeps_right = _runs(program, dot) * typical(dot.pieces), program.keeps_right(dot)
    dot, grid = _at_typical_sizes(dot), typical(program.grid)
    chip, size, blocking = chip_of(target), dot.dtype.size, dot.blocking
    rows, columns, depth = (
        round_up(blocking.rows, FRACTAL_ROWS),
        blocking.columns,
        dot.left.depth(dot.channels.size),
    )
    chunks = ceil_div(dot.channels.size, blocking.chunk)
    steps = chunks * ceil_div(dot.left.depth(blocking.chunk), blocking.step)

    cores = grid.points / grid.steps
    bus = _Bus(target, chip, cores)
    left, right = _fetch_cycles(dot, bus, trips * cores)
    fetch = left / (dot.pieces if dot.keeps_left else 1) + (0 if keeps_right else right)
    feed = depth * size * (rows / L0A_RATE + columns / chip.l0b_rate) + steps * 2 * L0_LOAD_FIXED
    terms = chip.f32_depth if dot.dtype is DType.F32 else BLOCK_BYTES // size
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

    target: Target
    chip: Chip
    cores: float

    def load(self, rows: int, length: int, pitch: int, missed: float) -> float:
        """`missed` is the share that comes from HBM."""
        rate = core_load_rate(self.target, Unit.CUBE, self.cores, missed, self.chip)
        return self._copy(rows, length, pitch, self.target.clock_mhz / rate)

    def store(self, rows: int, length: int, pitch: int) -> float:
        per_byte = max(1 / self.chip.store_rate, self.cores * self.target.clock_mhz / self.chip.l2_rate)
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

    Each element that starts in HBM is taken to come from there once.
    """
    a, blocking, size = dot.left, dot.blocking, dot.dtype.size
    chunk = min(blocking.chunk, dot.channels.size)
    chunks = dot.channels.size / chunk

    def matrix(operand: Matrix, lines: int, terms: int) -> float:
        loaded = pieces * chunks * lines * terms
        missed = (
            min(typical(operand.base.type.size) / loaded, 1) if _starts_in_hbm(operand.base, bus.chip) else 0
        )
        rows, length = (lines, terms) if operand.k_contiguous else (terms, lines)
        if isinstance(operand, Fractals):
            strip = bus.load(1, rows * BLOCK_BYTES, operand.pitch * size, missed)
            return length * size // BLOCK_BYTES * max(strip, bus.chip.least_copy)
        joined = operand.joined if isinstance(operand, JoinedRows) else 1
        return bus.load(rows // joined, joined * length * size, joined * operand.pitch * size, missed)

    if isinstance(a, Image):
        pixels = a.down.reach(blocking.height) * a.across.reach(blocking.width)
        left = matrix(Matrix(a.base, a.offset, a.pitch, k_contiguous=True), pixels, chunk)
    else:
        left = matrix(a, blocking.width, chunk)
    return left * chunks, matrix(dot.right, blocking.columns, a.depth(chunk)) * chunks
