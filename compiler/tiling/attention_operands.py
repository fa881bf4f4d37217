"""Operands of attention that are never stored.

The cube reads the two parts of a concat along the depth where they lie. Other keys and values, such as
gathered ones or those of a quantised cache, are computed block by block by a *prologue* on the vector cores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ascforge.compiler.tiling.inline import inline
from ascforge.compiler.tiling.online_softmax import OnlineSoftmax
from ascforge.compiler.tiling.plan import PlanError
from ascforge.compiler.tiling.regions import Region, narrow
from ascforge.compiler.tiling.strided import Strided, resolve_among
from ascforge.ir.dtypes import Shape, TensorType
from ascforge.ir.expr import Expr
from ascforge.ir.graph import Node
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.sizes import is_fixed, lower
from ascforge.ir.tile.dot import Matrix
from ascforge.ir.tile.map import Map, Tile
from ascforge.ir.tile.nest import Nest
from ascforge.ir.tile.ranges import Namer, Range

ONLY_KEYS = "attention runs alone on the cube, and can compute only its keys and values on the way"
_SMALLEST_BYTES = 2**22
"""Fewer are stored in about the time of a launch."""

Parts = tuple[Strided, ...]
"""An operand's columns, in one or two tensors."""


@dataclass(frozen=True, eq=False)
class Prologue:
    """It sees its result as [matrices, keys, heads, row], and a block is some keys' rows for one head."""

    result: Node
    nest: Nest
    shape: Shape

    @property
    def row(self) -> int:
        return self.shape[3]

    def stage(self, matrix: Matrix, keys: Range, tile: Tile, let: Namer) -> Map:
        """Computes these keys of a matrix."""
        which: Expr = matrix.offset // math.prod(self.shape[1:])
        head: Expr = matrix.offset // self.row % self.shape[2]
        ranges = (Range.at(which), keys, Range.at(head), Range.whole(self.row))
        return narrow(self.nest, self.result, Region(self.shape, ranges, (1, 1, 1, self.row)), tile, let)

    def in_block(self, matrix: Matrix, keys: Range, column: int) -> Matrix:
        return replace(matrix, offset=column - keys.start * self.row, pitch=self.row)


def unstored(nodes: Sequence[Node], op: OnlineSoftmax) -> tuple[list[Parts], list[Prologue]]:
    """Where the queries, the keys and the values are read, if the kernel takes in the `nodes` before it."""
    found: list[Parts] = [(view,) for view in op.views[:3]]
    prologues = []
    for base in dict.fromkeys(view.base for view in op.views[:3] if view.base in nodes):
        views = {position: view for position, view in enumerate(op.views[:3]) if view.base is base}
        parts = {position: _concat_parts(view, nodes) for position, view in views.items()}
        if op.extra("table") or not all(map(_lies_in_rows, views.values())):
            raise PlanError("attention does not read the rows that the vector work stores")
        if all(parts.values()) and len(parts.get(2, ())) < 2:
            found = [parts.get(position, old) for position, old in enumerate(found)]
        elif 0 in views:
            raise PlanError(ONLY_KEYS)
        else:
            shape = _as_matrices(*views.values())
            prologues.append(Prologue(base, _inline_as(nodes, base, shape), shape))
    return found, prologues


def _inline_as(nodes: Sequence[Node], result: Node, shape: Shape) -> Nest:
    """A nest that stores `result`, with its axes split so that regions of `shape` can cut it."""
    view = Node("reshape", (result,), TensorType(result.dtype, shape), result.origin, {"shape": shape})
    nest = inline({*nodes, view}, [view])
    return replace(nest, stores=(replace(nest.stores[0], node=result),))


def _lies_in_rows(view: Strided) -> bool:
    row = view.base.shape[-1] if view.base.shape else 1
    if not is_fixed((row, view.offset)) or view.strides[-1] != 1 or view.offset + view.shape[-1] > row:
        return False
    steps = zip(view.shape[:-1], view.strides, strict=False)
    return all(extent == 1 or (lower(stride) >= 0 and stride % row == 0) for extent, stride in steps)


def _concat_parts(view: Strided, nodes: Sequence[Node]) -> Parts:
    """Empty unless the view is of a concat of two stored tensors, whose rows the cube can follow."""
    concat, parts = view.base, []
    if concat.op != "concat" or len(concat.inputs) != 2 or concat.attrs["axis"] != concat.type.rank - 1:
        return ()
    row, first = concat.shape[-1], view.offset
    for operand in concat.inputs:
        stored, width = resolve_among(operand, nodes), operand.shape[-1]
        rows = stored and stored.reshape((concat.type.size // row, width))
        if rows is None or rows.strides[1] != 1 or lower(rows.strides[0]) <= 0 or rows.base in nodes:
            return ()
        start, stop = max(first, 0), min(first + view.shape[-1], width)
        if start < stop:
            strides = (*(stride // row * rows.strides[0] for stride in view.strides[:-1]), 1)
            parts.append(Strided(rows.base, (*view.shape[:-1], stop - start), strides, rows.offset + start))
        first -= width
    return tuple(parts) if len(parts) == 1 or parts[0].shape[-1] % FRACTAL_ROWS == 0 else ()


def _as_matrices(view: Strided, *others: Strided) -> Shape:
    """The keys and the values may be columns of the same rows."""
    base, pitch = view.base, view.strides[-2]
    if not is_fixed((base.shape, view.shape)) or base.type.nbytes < _SMALLEST_BYTES:
        raise PlanError("keys are computed block by block only if they are many, and their number is fixed")
    matrix = max(view.shape[-2] * pitch, 1)
    steps = zip(view.shape[:-2], view.strides, strict=False)
    heads = sum((extent - 1) * stride for extent, stride in steps if stride % matrix)
    if heads >= pitch or base.type.size % matrix or any(x.strides[:-1] != view.strides[:-1] for x in others):
        raise PlanError("attention does not read whole matrices of what the vector work stores")
    return base.type.size // matrix, view.shape[-2], pitch // base.shape[-1], base.shape[-1]
