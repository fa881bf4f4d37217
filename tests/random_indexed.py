"""Random graphs in which every other step is a scatter, a sort, a scan or a gather of elements."""

import random

from random_graphs import DTYPES, _Generator

from ascforge.compiler.frontend.arrange import replaced
from ascforge.compiler.frontend.sorting import top_k
from ascforge.ir.dtypes import DType
from ascforge.ir.ops.scans import SCANS
from ascforge.ir.ops.scatter import SCATTERS, scatter


def random_indexed_graph(seed, *, free_axes=False):
    generator = _IndexedGenerator(random.Random(seed), (*DTYPES, DType.U32, DType.I16), 20_000)
    generator.known_indices = 0 if free_axes else 0.3
    steps = (
        generator.scatter,
        generator.top_k,
        generator.cumsum,
        generator.gather_elements,
        generator.scatter_elements,
        generator.extremes,
    )
    generator.steps |= dict.fromkeys(steps, 12)
    return generator.graph(4)


class _IndexedGenerator(_Generator):
    def indices(self, extent, shape):
        """Inputs of their own, so that they are drawn within the axis, or constants."""
        dtype = self.rng.choice((DType.I32, DType.I64))
        if self.rng.random() >= self.known_indices:
            self.input(dtype, shape)
            return self.values.pop()
        known = self.constant(DType.I32, shape).constant
        return self.builder.const(known % (2 * extent) - extent, dtype)

    def scatter(self, x):
        if not x.rank:
            return None
        rng, axis = self.rng, self.rng.randrange(x.rank)
        picks = rng.choice(((), (1,), (5,), (2, 3), (33,), (300,)))
        shape = replaced(x.shape, axis, *picks)
        if x.type.size // x.shape[axis] * max(picks, default=1) > self.max_elements:
            return None
        fold = rng.choice([None, "maximum"] if x.dtype is DType.BOOL else [None, "add", *SCATTERS])
        at, updates = self.indices(x.shape[axis], picks), self.operand(x.dtype, shape)
        return scatter(x, at, updates, axis, fold, drops=rng.random() < 0.3)

    def top_k(self, x):
        if not x.rank or x.dtype is DType.BOOL:
            return None
        rng, axis = self.rng, self.rng.choice((x.rank - 1, self.rng.randrange(x.rank)))
        k = rng.choice((1, x.shape[axis], rng.randint(1, x.shape[axis])))
        return rng.choice(top_k(x, axis, k, largest=rng.random() < 0.5))

    def cumsum(self, x):
        return x.op("cumsum", axes=self.axes(x)[:2]) if x.rank and x.dtype is not DType.BOOL else None

    def gather_elements(self, x):
        if not x.rank:
            return None
        axis = self.rng.randrange(x.rank)
        count = self.rng.choice((1, 7, x.shape[axis], 5000 * x.shape[axis] // x.type.size + 1))
        return x.op("gather_elements", self.indices(x.shape[axis], replaced(x.shape, axis, count)), axis=axis)

    def scatter_elements(self, x):
        if not x.rank:
            return None
        rng, axis = self.rng, self.rng.randrange(x.rank)
        shape = replaced(x.shape, axis, rng.choice((1, 3, 20, x.shape[axis])))
        if x.type.size // x.shape[axis] * shape[axis] > self.max_elements:
            return None
        fold = rng.choice([None, "maximum"] if x.dtype is DType.BOOL else [None, *SCATTERS])
        at, updates = self.indices(x.shape[axis], shape), self.operand(x.dtype, shape)
        return x.op("scatter_elements", at, updates, axis=axis, fold=fold, drops=rng.random() < 0.5)

    def extremes(self, x):
        if not x.rank:
            return None
        axes, fold = (self.rng.randrange(x.rank),), self.rng.choice(("maximum", "minimum"))
        return (
            x.op(SCANS[fold], axes=axes) if self.rng.random() < 0.5 else x.op("cumarg", axes=axes, fold=fold)
        )
