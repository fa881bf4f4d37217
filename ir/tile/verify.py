"""The verifier for tile programs."""

import math
from collections.abc import Iterable, Sequence

from ascforge.ir.errors import VerifyError
from ascforge.ir.expr import Expr, variables
from ascforge.ir.graph import Node
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.kernel import Let
from ascforge.ir.sizes import gcd, lower, upper
from ascforge.ir.target import MAX_REPEATS, Unit
from ascforge.ir.tile.dot import Dot
from ascforge.ir.tile.indexed import IndexedStage
from ascforge.ir.tile.map import Map, lanes
from ascforge.ir.tile.program import POINT, For, Read, Statement, TileProgram
from ascforge.ir.tile.ranges import Range


def verify_tile_program(program: TileProgram) -> None:
    grid = program.grid
    _require(
        1 <= grid.cores <= upper(grid.points),
        f"{grid.cores} cores cannot each get one of {grid.points} points",
    )
    _require(sum(isinstance(s, For) for s in program.body) <= 1, "a program has at most one loop")
    _require(bool(program.writes), "the program stores nothing to global memory")
    _require(set(program.reads).isdisjoint(program.writes), "what one stage hands another must be a block")
    _check_body(program, program.body, {POINT.name}, set())
    carried = program.loop.carried if program.loop else {}
    for block in program.blocks:
        users = program.users(block)
        _require(any(block in stage.reads for stage in users), f"no stage reads the block {block}")
        if block in carried:
            _require(
                any(map(program.in_loop, users)), f"the loop does not use the block {block} that it carries"
            )
            _require(all(s.unit is Unit.VECTOR for s in users), f"a dot uses the carried block {block}")
        else:
            _require(sum(block in s.writes for s in users) == 1, f"two stages write the block {block}")
    _require(program.blocks.keys() >= carried.keys(), "the loop carries something that is not a block")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise VerifyError(message)


def _check_defined(expressions: Iterable[Expr], names: set[str]) -> None:
    for expression in expressions:
        if missing := variables(expression) - names:
            raise VerifyError(f"{min(missing)} is used where it is not defined")


def _check_body(program: TileProgram, body: Sequence[Statement], names: set[str], ready: set[Node]) -> None:
    """`ready` holds the blocks that have a value. A loop's own end with it, unless it carries them."""
    for statement in body:
        if isinstance(statement, Let | Read):
            _check_defined([statement.value if isinstance(statement, Let) else statement.offset], names)
            _require(statement.var.name not in names, f"{statement.var.name} is defined twice")
            names.add(statement.var.name)
        elif isinstance(statement, For):
            _check_defined([statement.count], names)
            _check_count(statement.count, statement.most)
            ready.update(block for block, initial in statement.carried.items() if initial is not None)
            _require(ready >= statement.carried.keys(), "a carried block has no first value")
            _check_body(program, statement.body, names | {statement.index.name}, set(ready))
        else:
            _check_defined(statement.expressions(), names)
            for node in program.blocks.keys() & statement.reads:
                _require(node in ready, f"the block {node} is read where it has no value")
            ready.update(statement.writes)
            if isinstance(statement, Map):
                _check_map(program, statement)
            elif isinstance(statement, IndexedStage):
                _check_ranges(statement.box)
                _require(len(program.stages) == 1, "an indexed stage is not alone in its program")
            else:
                _check_dot(program, statement)


def _check_count(count: Expr, most: int) -> None:
    if isinstance(count, int):
        _require(0 < count <= upper(most), f"a count of {count} lies outside 1 to {most}")


def _check_ranges(ranges: Iterable[Range]) -> None:
    for part in ranges:
        _check_count(part.count, part.size)


def _check_map(program: TileProgram, stage: Map) -> None:
    nest, tile = stage.nest, stage.tile
    for form in stage.narrower:
        _require(
            form.nest is nest and form.tile.height == tile.height, "a map's narrower form has other rows"
        )
        _check_map(program, form)
    if stage.in_runs:
        even = tile.rows is not None and stage.range(tile.rows).size % (2 * tile.height) == 0
        dense = stage.trips.keys() == {tile.rows} and tile.height % tile.lanes == 0
        _require(even and dense, "a map in runs does not give each core whole pieces of adjacent rows")
    _check_ranges(stage.ranges.values())
    axes = {*stage.ranges, tile.rows, tile.columns} - {None}
    _require(axes <= nest.extents.keys(), "a map is cut along an axis that its nest lacks")
    _require(tile.height <= MAX_REPEATS, f"a piece has {tile.height} rows, over {MAX_REPEATS}")
    _require(tile.lanes % lanes(nest) == 0, "the rows of a piece do not all start on a block of UB")
    whole_rows = nest.grouped <= {tile.columns} and not stage.looped(nest.grouped)
    _require(whole_rows, "a reduction over groups does not have them in one whole row of a piece")
    sizes = {axis: stage.range(axis).size for axis in nest.extents}
    plain = [(x.node, x.address) for x in nest.loads if not (x.guards or x.operands or x.int4)]
    for node, address in (*plain, *((store.node, store.address) for store in nest.stores)):
        if node not in program.blocks or node in stage.origins:
            low, high = address.bounds(nest.extents)
            _require(_inside(low, high, node.type.size), f"a map reaches outside {node}")
        else:
            low, high = address.bounds(sizes)
            _require(_inside(low, high, math.prod(program.blocks[node])), f"a map overruns the block {node}")


def _inside(low: int, high: int, size: int) -> bool:
    """Bounds of several run-time sizes can be loose, so only what is sure to lie outside counts."""
    return upper(low) >= 0 and lower(high - size) < 0


def _check_dot(program: TileProgram, stage: Dot) -> None:
    _check_ranges((stage.down, stage.across, stage.columns, stage.channels))
    _require(stage.dtype is stage.right.base.dtype, "the operands of a dot differ in dtype")
    whole = stage.result.pitch if stage.result.base in program.blocks else stage.columns.grain
    columns = gcd(whole, stage.blocking.columns)
    _require(columns % FRACTAL_ROWS == 0, f"a dot stores columns that are no multiple of {FRACTAL_ROWS}")
    if upper(stage.blocking.height) > 1:
        dense = stage.across.count == stage.blocking.width == stage.result.row_pitch // stage.result.pitch
        _require(dense, "a piece of several rows of pixels must take them whole")
