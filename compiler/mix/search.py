"""Proposes blockings on which the cube and the vector work agree, and ranks them."""

from collections.abc import Iterator
from dataclasses import replace

from ascforge.compiler.cube.blocking import Blocking, candidates, fill_tile
from ascforge.compiler.cube.product import Image, Product
from ascforge.compiler.cube.ranking import running_us
from ascforge.compiler.mix.handover import operand_blocks, result_blocks
from ascforge.compiler.mix.sections import Design, Half
from ascforge.compiler.mix.stage import narrow, row_strides
from ascforge.compiler.tiling.plan import PlanError
from ascforge.compiler.tiling.search import rank_tiles
from ascforge.compiler.tiling.terms import Nest
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.target import Target
from ascforge.ir.timing.constants import LAUNCH_US

_WEIGHED = 6
"""How many of the blockings that the cube likes best are weighed together with their vector work."""


def rank_designs(
    product: Product, prologue: Nest | None, epilogue: Nest | None, target: Target, ub_bytes: int
) -> list[tuple[float, Design]]:
    """Each with its estimated time, the fastest first. Raises PlanError if there is none."""
    cores = min(target.cube_cores, target.vector_cores // 2)
    if not cores:
        raise PlanError("a mix kernel takes two vector cores for each cube core")
    target = replace(target, cube_cores=cores)
    pair = replace(target, vector_cores=2)
    work = [(product.a.base, prologue, operand_blocks), (product.node, epilogue, result_blocks)]
    budget = ub_bytes // (bool(prologue) + bool(epilogue))
    ranked: list[tuple[float, Design]] = []
    failure = PlanError("no tile suits both the cube and the vector work")
    for alone, blocking in _blockings(product, prologue, epilogue, target):
        try:
            stages = [
                narrow(nest, node, blocks(product, blocking)) if nest else None for node, nest, blocks in work
            ]
        except PlanError as error:
            failure = error
            continue
        halves: list[Half | None] = [None, None]
        vector = 0.0
        for side, stage in enumerate(stages):
            if stage:
                time, tile = rank_tiles(stage.nest, pair, budget)[0]
                halves[side] = Half(work[side][0], stage, tile)
                vector += time - LAUNCH_US
        design = Design(product, blocking, min(cores, blocking.tiles(product)), *halves)
        # Whichever unit is the slower runs all the time, and waits for one tile of the other.
        totals = sorted((alone, vector * design.steps))
        ranked.append((LAUNCH_US + totals[1] + totals[0] / design.steps, design))
        if len(ranked) == _WEIGHED:
            break
    if not ranked:
        raise failure
    return sorted(ranked, key=lambda pair: pair[0])


def _blockings(
    product: Product, prologue: Nest | None, epilogue: Nest | None, target: Target
) -> list[tuple[float, Blocking]]:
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
    timed = [(running_us(product, blocking, target), blocking) for blocking in found if blocking]
    # A prologue is repeated for each strip of columns, and vector work is shared out by the tile.
    return sorted(timed, key=lambda pair: pair[0] * _waste(product, pair[1], bool(prologue), target))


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
