"""The vector work of attention, as three loop nests over blocks.

The *peak* is a row's greatest score so far. Weights are taken against it, so when it rises the *sums* of
values and the *total* of the weights so far are *rescaled*. The result is the one over the other.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from ascforge.compiler.tiling.strided import Strided, resolve
from ascforge.ir.affine import Affine, flatten
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import DType, Shape, TensorType
from ascforge.ir.expr import round_up
from ascforge.ir.graph import Node
from ascforge.ir.isa.cube import FRACTAL_ROWS
from ascforge.ir.ops.attention import LEAST_PEAK, Band, apply_steps, normalise
from ascforge.ir.sizes import upper
from ascforge.ir.tile.nest import Apply, Choose, Guard, Load, Nest, Reduce, Splat, Store, Term
from ascforge.ir.value import Value

ROW, KEY, DEPTH, LENGTH, PART, BATCH = range(6)
"""The axes of the nests. Those of the batch count on from the last."""
_BLOCKS = ("scores", "weights", "rescale", "row_sum", "part", "peak", "total", "sums")


@dataclass(frozen=True, eq=False)
class OnlineSoftmax:
    node: Node
    epilogue: Nest | None = None
    """Work on the result, which walks it once, element by element."""

    @cached_property
    def views(self) -> list[Strided]:
        found = [view for operand in self.node.inputs if (view := resolve(operand))]
        assert len(found) == len(self.node.inputs), "the layout pass copies what cannot be read in place"
        return found

    def extra(self, name: str) -> Strided | None:
        place = self.node.attrs.get(name)
        return None if place is None else self.views[3 + place]

    @property
    def parts(self) -> int:
        count: int = self.node.attrs.get("parts", 1)
        return count

    @property
    def band(self) -> Band:
        band: Band = self.node.attrs.get("band", (None, None))
        return band

    @property
    def group(self) -> int:
        """The neighbouring rows that the band takes for one query."""
        rows: int = self.node.attrs.get("group", 1)
        return rows

    @property
    def batch(self) -> Shape:
        return self.node.shape[: -2 - (self.parts > 1)]

    @property
    def queries(self) -> int:
        return self.node.shape[-2]

    @property
    def keys(self) -> int:
        table = self.extra("table")
        return self.views[1].shape[-2] * (table.shape[1] if table else 1)

    @property
    def depth(self) -> int:
        """Of the values."""
        return self.views[2].shape[-1]

    @cached_property
    def blocks(self) -> dict[str, Node]:
        dtypes = {"scores": self.node.attrs["products"], "weights": self.node.inputs[2].dtype}
        types = {name: TensorType(dtypes.get(name, DType.F32), ()) for name in _BLOCKS}
        origins = dict.fromkeys(_BLOCKS, self.node.origin)
        origins |= zip(("scores", "part"), self.node.origin.products, strict=False)
        return {name: Node(name, (self.node,), type, origins[name]) for name, type in types.items()}

    @property
    def carried(self) -> dict[Node, float | None]:
        return {self.blocks["peak"]: LEAST_PEAK, self.blocks["total"]: 0, self.blocks["sums"]: 0}

    def block_shapes(self, height: int, width: int) -> dict[str, Shape]:
        """`Fixpipe` writes whole strips of columns."""
        shapes: dict[str, Shape] = dict.fromkeys(_BLOCKS, (height,))
        shapes |= dict.fromkeys(("scores", "weights"), (height, round_up(width, FRACTAL_ROWS)))
        return shapes | dict.fromkeys(("part", "sums"), (height, round_up(self.depth, FRACTAL_ROWS)))

    def _compose(self, function: Callable[..., Value], *operands: Term) -> Term:
        """An elementwise function as terms."""
        builder = Builder()
        with builder.at(self.node.origin):
            given = [builder.input(str(n), TensorType(x.dtype, ())) for n, x in enumerate(operands)]
            result = function(*given)
        terms = {value.node: operand for value, operand in zip(given, operands, strict=True)}
        for node in builder.finish({"result": result}).nodes:
            if node.inputs:
                terms[node] = Apply(node, tuple(terms[operand] for operand in node.inputs))
            elif node.splat is not None:
                terms[node] = Splat(node, (), node.splat)
        return terms[result.node]

    def _along_keys(self, op: str, term: Term) -> Term:
        return Reduce(Node(op, (), TensorType(DType.F32, ()), self.node.origin), (term,), frozenset([KEY]))

    def _load(self, name: str, pitch: int = 0, row: int = ROW, column: int = KEY) -> Load:
        return Load(
            self.blocks[name], (), Affine.of(0, {row: pitch, column: 1}) if pitch else Affine.axis(row)
        )

    def _store(self, name: str, term: Term, pitch: int = 0, column: int = KEY) -> Store:
        return Store(self.blocks[name], term, self._load(name, pitch, column=column).address)

    def _scores(self, pitch: int) -> Term:
        axes = (*range(BATCH, BATCH + len(self.batch)), ROW, KEY)
        operands: list[Term] = [self._load("scores", pitch)]
        for operand, view in zip(self.node.inputs[3:], self.views[3:], strict=True):
            strides = zip(axes[::-1], view.strides[::-1], view.shape[::-1], strict=False)
            address = Affine.of(view.offset, {axis: stride for axis, stride, n in strides if n != 1})
            splat = operand.splat
            operands.append(Load(view.base, (), address) if splat is None else Splat(operand, (), splat))
        scores = self._compose(lambda *values: apply_steps(values, self.node.attrs["steps"]), *operands)
        low, high = self.band
        if (low, high) == (None, None):
            return scores
        group, reach = self.group, upper(self.queries + self.keys)
        ahead = Affine.of(0, {KEY: group, ROW: -1})
        if self.extra("lengths"):
            ahead += Affine.of(self.queries, {LENGTH: -group})
        low, high = -reach if low is None else low, reach if high is None else high
        low, high = group * (low - 1) + 1, group * high
        masked = Node("select", (), TensorType(scores.dtype, ()), self.node.origin)
        hidden = Splat(masked, (), -math.inf)
        return Choose(masked, (scores, hidden), (Guard(ahead + -low, high - low + 1),))

    def softmax(self, pitch: int, *, carries: bool = True) -> Nest:
        """Unless it `carries` a peak from block to block, one block holds all the keys."""
        scores, least = self._scores(pitch), Splat(self.blocks["peak"], (), LEAST_PEAK)
        earlier = self._load("peak") if carries else least
        peak = self._compose(lambda a, b: a.op("maximum", b), earlier, self._along_keys("reduce_max", scores))
        weights, rescale = (
            self._compose(lambda x, top: (x - top).op("exp"), x, peak) for x in (scores, earlier)
        )
        stores = (
            self._store(
                "weights", self._compose(lambda x: x.cast(self.blocks["weights"].dtype), weights), pitch
            ),
            self._store("row_sum", self._along_keys("reduce_sum", weights)),
            self._store("rescale", rescale),
            self._store("peak", peak),
        )
        extents = {ROW: self.queries, KEY: self.keys, LENGTH: self.keys + 1}
        extents |= dict(enumerate(self.batch, BATCH))
        used = Nest(extents, stores if carries else stores[:2], {})
        axes = {ROW, KEY}.union(*(affine.axes for affine in used.maps()))
        return replace(used, extents={axis: extents[axis] for axis in sorted(axes)})

    @cached_property
    def update(self) -> Nest:
        pitch, rescale = round_up(self.depth, FRACTAL_ROWS), self._load("rescale")
        sums, part = (self._load(name, pitch, column=DEPTH) for name in ("sums", "part"))
        pairs = ((self._load("total"), self._load("row_sum")), (sums, part))
        total, summed = (
            self._compose(lambda x, by, more: x * by + more, x, rescale, more) for x, more in pairs
        )
        stores = (self._store("total", total), self._store("sums", summed, pitch, DEPTH))
        return Nest({ROW: self.queries, DEPTH: self.depth}, stores, {})

    @cached_property
    def results(self) -> dict[bool, tuple[Nest, dict[int, int]]]:
        """By whether sums are carried from block to block."""
        return {True: self._result("sums", "total"), False: self._result("part", "row_sum")}

    def _result(self, dividend: str, divisor: str) -> tuple[Nest, dict[int, int]]:
        """The nest that stores the result, and its own axis for each of the program's."""
        ours = (*range(BATCH, BATCH + len(self.batch)), *[PART] * (self.parts > 1), ROW, DEPTH)
        axes, extents = {axis: axis for axis in ours}, dict(zip(ours, self.node.shape, strict=True))
        if self.epilogue:
            spare = max(self.epilogue.extents) + 1
            placed = zip(ours, self.epilogue.coordinates, strict=True)
            axes = {axis: min(at.axes, default=spare + axis) for axis, at in placed}
        extents = {axes[axis]: extent for axis, extent in (extents | {DEPTH: self.depth}).items()}
        sums = self._load(dividend, round_up(self.depth, FRACTAL_ROWS), axes[ROW], axes[DEPTH])
        peak, total = (self._load(name, row=axes[ROW]) for name in ("peak", divisor))
        index = [Affine.axis(axes[axis]) for axis in ours]
        address, attrs = flatten(index, self.node.shape), self.node.attrs
        stores: tuple[Store, ...]
        if self.parts > 1:
            row = flatten([*index[:-1], Affine(self.depth)], self.node.shape)
            stores = (
                Store(self.node, sums, address),
                Store(self.node, peak, row),
                Store(self.node, total, row + 1),
            )
            return Nest(extents, stores, {}), axes
        result = self._compose(
            lambda x, by: normalise(x, by, attrs["blind"]).cast(attrs["dtype"]), sums, total
        )
        if self.epilogue is None:
            return Nest(extents, (Store(self.node, result, address),), {}), axes
        nest = self.epilogue.map_terms(lambda x: result if isinstance(x, Load) and x.node is self.node else x)
        # An axis of length 1 moves no address, but a tile's rows must be told from its columns.
        stores = tuple(
            replace(x, address=x.address + Affine.of(0, {axes[ROW]: self.depth * (self.queries == 1)}))
            for x in nest.stores
        )
        return Nest(extents, stores, {}), axes
