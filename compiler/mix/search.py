"""Proposes blockings on which the cube and the vector work agree, and ranks them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from ascforge.compiler.cube.ranking import running_us
from ascforge.compiler.mix.handover import operand_blocks, result_blocks
from ascforge.compiler.mix.landing import find_landing
from ascforge.compiler.mix.sections import SLOTS, Design, Half
from ascforge.compiler.mix.stage import Stage, narrow, row_strides
from ascforge.compiler.tiling.blocking import Blocking, candidates, fill_tile, neighbours
from ascforge.compiler.tiling.plan import PlanError
from ascforge.compiler.tiling.product import Image, Product
from ascforge.compiler.tiling.search import rank_tiles
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.graph import Node
from ascforge.ir.target import Arch, Target
from ascforge.ir.tile.nest import Nest
from ascforge.ir.timing.constants import LAUNCH_US, chip_of

_WEIGHED, _WEIGHED_THOROUGHLY = 3, 6
"""How many of the blockings that the cube likes best are weighed together with their vector work."""
_LEAST_ROOM = 1 / 4
"""The share of UB that landed blocks must leave for the work on them."""


def rank_designs(
    product: Product,
    prologue: Nest | None,
    epilogue: Nest | None,
    target: Target,
    ub_bytes: int,
    *,
    thorough: bool = False,
) -> list[tuple[float, Design]]:
    """Each with its estimated time, the fastest first. Raises PlanError if there is none.

    A `thorough` search also varies the cube's chunks, and on 950 lets the result land in UB.
    """
    cores = min(target.cube_cores, target.vector_cores // 2)
    if not cores:
        raise PlanError("a mix kernel takes two vector cores for each cube core")
    target = replace(target, cube_cores=cores)
    budget = ub_bytes // (bool(prologue) + bool(epilogue))
    found = _through_rings(product, prologue, epilogue, target, budget)
    designs = list(islice(found, _WEIGHED_THOROUGHLY if thorough else _WEIGHED))
    if thorough:
        designs = [replace(design, blocking=_best_neighbour(design, target)) for design in designs]
        if target.arch is Arch.A950:
            designs += [landed for design in designs if (landed := _landed(design, target, budget))]
    return sorted(((_estimate_us(design, target), design) for design in designs), key=lambda pair: pair[0])


def _through_rings(
    product: Product, prologue: Nest | None, epilogue: Nest | None, target: Target, budget: int
) -> Iterator[Design]:
    work = [(product.a.base, prologue, operand_blocks), (product.node, epilogue, result_blocks)]
    found, failure = False, PlanError("no tile suits both the cube and the vector work")
    for blocking in _blockings(product, prologue, epilogue, target):
        try:
            stages = [
                narrow(nest, node, blocks(product, blocking)) if nest else None for node, nest, blocks in work
            ]
        except PlanError as error:
            failure = error
            continue
        before, after = (
            _half(node, stage, target, budget) if stage else None
            for (node, _, _), stage in zip(work, stages, strict=True)
        )
        found = True
        yield Design(product, blocking, min(target.cube_cores, blocking.tiles(product)), before, after)
    if not found:
        raise failure


def _half(node: Node, stage: Stage, target: Target, budget: int) -> Half:
    time, tile = rank_tiles(stage.nest, replace(target, vector_cores=2), budget)[0]
    return Half(node, stage, tile, time - LAUNCH_US)


def _best_neighbour(design: Design, target: Target) -> Blocking:
    choices = dict.fromkeys((design.blocking, *neighbours(design.product, design.blocking, target)))
    return min(choices, key=lambda blocking: running_us(design.product, blocking, target))


def _landed(design: Design, target: Target, budget: int) -> Design | None:
    """The same design without the epilogue's ring, if UB has room for the blocks beside the work on them."""
    ring = design.epilogue
    if ring is None:
        return None
    block_bytes = design.blocking.rows * design.blocking.columns * ring.node.dtype.size
    for slots in range(min(SLOTS, design.steps), 0, -1):
        room = budget - slots * block_bytes // 2
        if room < budget * _LEAST_ROOM:
            continue
        half = _half(ring.node, ring.stage, target, room)
        if landing := find_landing(half.tile, ring.node, design.blocking.columns):
            chip = chip_of(target)
            loading = (chip.load_latency + block_bytes / 2 / chip.load_rate) / target.clock_mhz
            time = max(half.block_us - loading, half.block_us / 2)
            return replace(
                design,
                epilogue=Half(ring.node, ring.stage, landing.tile, time, replace(landing, slots=slots)),
            )
    return None


def _estimate_us(design: Design, target: Target) -> float:
    """Whichever unit is the slower runs all the time, and waits for one tile of the other."""
    cube = running_us(design.product, design.blocking, target)
    faster, slower = sorted((cube, sum(half.block_us for half in design.halves) * design.steps))
    return LAUNCH_US + slower + faster / design.steps


def _blockings(
    product: Product, prologue: Nest | None, epilogue: Nest | None, target: Target
) -> list[Blocking]:
    """The cube's own candidates, and their neighbours that end on whole steps of the vector work."""
    own = list(candidates(product, target))
    if not own:
        return []
    whole = replace(own[0], height=product.height, width=product.width)
    strides = {1}
    if prologue and not isinstance(product.a, Image):
        strides.update(row_strides(prologue, product.a.base, operand_blocks(product, whole).shape))
    if epilogue:
        strides.update(row_strides(epilogue, product.node, result_blocks(product, whole).shape))
    shapes = {(b.height, b.width, b.columns): None for b in own}
    for height, width, columns in list(shapes):
        for rows in _agreeing(height * width, sorted(strides)):
            size = (rows // product.width, product.width) if rows >= product.width else (1, rows)
            shapes.update(dict.fromkeys([(*size, columns), (*size, product.columns)]))
    found = (fill_tile(product, *shape, target) for shape in shapes if shape[0] <= product.height)
    # A prologue is repeated for each strip of columns, and vector work is shared out by the tile.
    return sorted(
        filter(None, found),
        key=lambda b: running_us(product, b, target) * _waste(product, b, bool(prologue), target),
    )


def _waste(product: Product, blocking: Blocking, has_prologue: bool, target: Target) -> float:
    strips = blocking.grid(product)[2] if has_prologue else 1
    return strips * round_up(blocking.tiles(product), target.cube_cores) / blocking.tiles(product)


def _agreeing(rows: int, strides: list[int]) -> Iterator[int]:
    """Counts near `rows` that are a multiple or a divisor of each stride."""
    for stride in strides:
        if stride <= 2 * rows:
            yield max(rows // stride, 1) * stride
            yield ceil_div(rows, stride) * stride
        else:
            yield next(count for count in range(rows, 0, -1) if stride % count == 0)
