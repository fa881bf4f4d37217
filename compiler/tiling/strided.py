"""Follows a chain of views down to the dense tensor that it reads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from ascforge.ir import ops
from ascforge.ir.affine import Affine
from ascforge.ir.dtypes import Shape, dense_strides
from ascforge.ir.graph import Node


@dataclass(frozen=True)
class Strided:
    """Element `index` lies `offset + sum(index * strides)` elements into `base`."""

    base: Node
    shape: Shape
    strides: Shape
    offset: int = 0

    def reshape(self, shape: Shape) -> "Strided | None":
        """Axes can merge only where one steps over the whole of the next."""
        strides = [0] * len(shape)
        for old, new in reshape_groups(self.shape, shape):
            if any(self.strides[a] != self.strides[b] * self.shape[b] for a, b in pairwise(old)):
                return None
            stride = self.strides[old[-1]]
            for axis in reversed(new):
                strides[axis] = stride
                stride *= shape[axis]
        return replace(self, shape=shape, strides=tuple(strides))


def reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same elements. Axes of length 1 are in none."""
    sources = (axis for axis, extent in enumerate(old) if extent > 1)
    results = (axis for axis, extent in enumerate(new) if extent > 1)
    for axis in sources:
        taken, made, have, need = [axis], [], old[axis], 1
        while have != need:
            if need < have:
                made.append(next(results))
                need *= new[made[-1]]
            else:
                taken.append(next(sources))
                have *= old[taken[-1]]
        yield taken, made


def view_chain(node: Node) -> list[Node]:
    """The stored tensor beneath `node`, then each view up to `node` itself."""
    chain = [node]
    while chain[-1].inputs and ops.lookup(chain[-1].op).kind is ops.Kind.VIEW:
        chain.append(chain[-1].inputs[0])
    return chain[::-1]


def resolve(node: Node) -> Strided | None:
    """None if no strides describe the views."""
    base, *views = view_chain(node)
    strided: Strided | None = Strided(base, base.shape, dense_strides(base.shape))
    for view in views:
        strided = _through(strided, view) if strided else None
    return strided


def _through(source: Strided, view: Node) -> Strided | None:
    source_index = ops.lookup(view.op).source_index
    if source_index is None:
        return source.reshape(view.shape)
    axes = range(len(view.shape))
    index = source_index(tuple(map(Affine.axis, axes)), source.shape, **view.attrs)
    position = sum(
        (at * stride for at, stride in zip(index, source.strides, strict=True)), Affine(source.offset)
    )
    return Strided(source.base, view.shape, tuple(map(position.stride, axes)), position.constant)
