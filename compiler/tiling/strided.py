"""Follows a chain of views down to the dense tensor that it reads."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import pairwise

from ascforge.ir import ops
from ascforge.ir.affine import Affine, Index, Misfit, flatten, reshape_groups, unreshape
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


def resolve(node: Node) -> Strided | None:
    """None if no strides describe the views. Each axis is carried back through them to the base."""
    base, *views = ops.view_chain(node)
    extents = dict(enumerate(node.shape))
    index: Index = tuple(Affine.axis(axis) if extent != 1 else Affine() for axis, extent in extents.items())
    for view in reversed(views):
        source_index, (source,) = ops.lookup(view.op).source_index, view.inputs
        if source_index:
            index = source_index(index, source.shape, **view.attrs)
        elif source is base:
            return _strided(base, node.shape, flatten(index, view.shape))
        elif isinstance(found := unreshape(index, view.shape, source.shape, extents), Misfit):
            return None
        else:
            index = found
    return _strided(base, node.shape, flatten(index, base.shape))


def resolve_among(operand: Node, nodes: Collection[Node]) -> Strided | None:
    """A view that is not among `nodes` has been stored."""
    chain = ops.view_chain(operand)
    start = max((number for number, node in enumerate(chain) if node not in nodes), default=0)
    view = replace(chain[start], inputs=())
    for node in chain[start + 1 :]:
        view = replace(node, inputs=(view,))
    found = resolve(view)
    return replace(found, base=chain[start]) if found else None


def _strided(base: Node, shape: Shape, address: Affine) -> Strided:
    """An axis of length 1 gets the stride that it would have in a dense tensor."""
    dense = dense_strides(shape)
    strides = tuple(address.stride(axis) if extent != 1 else dense[axis] for axis, extent in enumerate(shape))
    return Strided(base, shape, strides, address.constant)
