"""Prints a tile program."""

from collections.abc import Iterator, Mapping, Sequence

from ascforge.ir.affine import grouped
from ascforge.ir.dtypes import Shape, format_shape
from ascforge.ir.expr import Expr, format_expr
from ascforge.ir.graph import Node
from ascforge.ir.kernel import Let
from ascforge.ir.sizes import upper
from ascforge.ir.tile.dot import Dot, Fractals, Image, JoinedRows, Matrix
from ascforge.ir.tile.indexed import IndexedStage
from ascforge.ir.tile.map import Map
from ascforge.ir.tile.nest import Choose, GroupReduce, Guards, Load, Reduce, Splat, Term
from ascforge.ir.tile.program import POINT, For, Read, Statement, TileProgram
from ascforge.ir.tile.ranges import Range


def format_tile_program(program: TileProgram, numbers: Mapping[Node, str] | None = None) -> str:
    """`numbers` names the graph's values. Blocks that it lacks are numbered apart."""
    names = dict(numbers or {})
    unnamed = (node for node in (*program.reads, *program.writes, *program.blocks) if node not in names)
    names |= {node: f"%b{n}" if numbers else f"%{n}" for n, node in enumerate(list(unnamed))}
    grid = program.grid
    lines = [f"grid {POINT.name} < {grid.points} on {grid.cores} {program.units[0].value} core(s)"]
    lines += [f"block {names[x]}: {x.dtype}{_room(shape)}" for x, shape in program.blocks.items()]
    return "\n".join([*lines, *_statements(program.body, names)])


def _statements(body: Sequence[Statement], names: Mapping[Node, str]) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, Let):
            yield f"{statement.var.name} = {format_expr(statement.value)}"
            continue
        if isinstance(statement, Read):
            yield f"{statement.var.name} = load {names[statement.source]}[{format_expr(statement.offset)}]"
            continue
        if isinstance(statement, For):
            carried = (names[x] + ("" if v is None else f" = {v}") for x, v in statement.carried.items())
            carrying = f" carrying {', '.join(carried)}" if statement.carried else ""
            if statement.restarts is not None:
                carrying += f", afresh if {format_expr(statement.restarts)}"
            head = f"for {statement.index.name} < {format_expr(statement.count)}{carrying}"
            inner = _statements(statement.body, names)
        elif isinstance(statement, IndexedStage):
            head = f"{statement.keyword} {', '.join(map(_range, 'oai', statement.box))}"
            inner = iter([statement.describe(names)])
        else:
            head, inner = _map(statement, names) if isinstance(statement, Map) else _dot(statement, names)
        yield f"{head}:"
        yield from (f"  {line}" for line in inner)


def _room(shape: Shape) -> str:
    return format_shape(tuple(map(upper, shape)))


def _range(name: str, part: Range) -> str:
    if part.start == 0 and part.count == part.size:
        return f"{name} < {part.size}"
    start = f"{name} = {format_expr(part.start)}"
    if part.count == part.size:
        return start if part.size == 1 else f"{start} : +{part.size}"
    return f"{start} : +{format_expr(part.count, 4)} of {upper(part.size)}"


def _map(stage: Map, names: Mapping[Node, str]) -> tuple[str, Iterator[str]]:
    nest = stage.nest
    axes = ", ".join(_range(f"i{axis}", stage.range(axis)) for axis in nest.extents)
    pieces = format_shape(tuple(map(stage.tile.size, nest.extents)))
    condition = "" if stage.condition == 1 else f" if {format_expr(stage.condition)}"
    condition += "".join(f", {names[x]} from {format_expr(at)}" for x, at in stage.origins.items())
    condition += "" if stage.stored_if == 1 else f", storing globally if {format_expr(stage.stored_if)}"
    condition += "".join(f", or {x.tile.width} wide if {format_expr(x.condition)}" for x in stage.narrower)
    condition += f", with a halo of {stage.tile.halo.value}" if stage.tile.halo.value else ""
    condition += ", in runs" * stage.in_runs
    values = {term: f"t{n}" for n, term in enumerate(t for t in nest.terms if not isinstance(t, Splat))}
    shown = {term: str(term.value) for term in nest.terms if isinstance(term, Splat)} | values

    def lines() -> Iterator[str]:
        yield from (f"{name} = {_term(term, shown, names)}" for term, name in values.items())
        yield from (f"store {names[s.node]}[{s.address}] = {shown[s.term]}" for s in nest.stores)

    return f"map {axes or 'once'} in pieces of {pieces}{condition}", lines()


def _guards(guards: Guards) -> str:
    return " and ".join(f"0 <= {guard.position} < {guard.extent}" for guard in guards)


def _term(term: Term, shown: Mapping[Term, str], names: Mapping[Node, str]) -> str:
    operands = [shown[operand] for operand in term.operands]
    if isinstance(term, Load):
        index = f" + {term.stride}*{operands[0]}" if operands else ""
        where = f" where {_guards(term.guards)}" if term.guards else ""
        return f"load {'int4 ' * term.int4}{names[term.node]}[{term.address}{index}]{where}"
    if isinstance(term, Choose):
        return f"{operands[0]} if {_guards(term.guards)} else {operands[1]}"
    if isinstance(term, Reduce):
        return f"{term.node.op}({operands[0]}) over {', '.join(f'i{axis}' for axis in sorted(term.over))}"
    if isinstance(term, GroupReduce):
        return f"{term.node.op}({operands[0]}) over " + ", ".join(
            f"i{term.axis} / {stride} % {length}" for stride, length in term.over
        )
    retyped = f": {term.dtype}" if term.dtype is not term.operands[-1].dtype else ""
    return f"{term.node.op}({', '.join(operands)}){retyped}"


def _address(offset: Expr, **strides: int) -> str:
    terms = [
        axis if stride == 1 else f"{grouped(stride)}*{axis}" for axis, stride in strides.items() if stride
    ]
    return " + ".join(terms if offset == 0 else [format_expr(offset), *terms])


def _operand(operand: Matrix | Image, other: str, names: Mapping[Node, str]) -> str:
    name = names[operand.base]
    if isinstance(operand, Image):
        pixels = _address(operand.offset, row=operand.row_pitch, column=operand.pitch, k=1)
        return f"{operand.down.size}x{operand.across.size} windows of {name}[{pixels}]"
    if isinstance(operand, Fractals):
        return f"fractals of {name}[{format_expr(operand.offset)}]"
    outer, inner = (other, "k") if operand.k_contiguous else ("k", other)
    pages = operand.pages
    paged = f" in pages of {pages.size} by {names[pages.table]}[{format_expr(pages.offset)}]" if pages else ""
    if isinstance(operand, JoinedRows):
        paged += f", {operand.joined} rows at a time"
    if operand.tail:
        paged += f" and from k = {operand.tail[0]} on {_operand(operand.tail[1], other, names)}"
    return f"{name}[{_address(operand.offset, **{outer: operand.pitch, inner: 1})}]{paged}"


def _dot(stage: Dot, names: Mapping[Node, str]) -> tuple[str, Iterator[str]]:
    piece, result, is_conv = stage.blocking, stage.result, isinstance(stage.left, Image)
    ranges = {"y": stage.down} if is_conv else {}
    ranges |= {"x": stage.across, "n": stage.columns, "k": stage.channels}
    head = f"dot {', '.join(_range(*item) for item in ranges.items())}"
    place = _address(result.offset, y=result.row_pitch * is_conv, x=result.pitch, n=1)
    bias = f"{names[stage.bias.base]}[{_address(stage.bias.offset, n=1)}] + " if stage.bias else ""
    product = f"{_operand(stage.left, 'x', names)} * {_operand(stage.right, 'n', names)}"
    line = f"store {names[result.base]}[{place}] = {bias}sum of {product}"
    head += f" in pieces of {_room((piece.rows, piece.columns, piece.step))}"
    return head if stage.condition == 1 else f"{head} if {format_expr(stage.condition)}", iter([line])
