"""What the passes know about matmuls and convolutions as models write them."""

import numpy as np

from ascforge.ir import ops
from ascforge.ir.dtypes import Array
from ascforge.ir.graph import Node


def is_product(node: Node) -> bool:
    return ops.schema_of(node).channel_axis is not None


def channel_axis(product: Node) -> int:
    axis = ops.lookup(product.op).channel_axis
    assert axis is not None
    return axis % product.type.rank


def per_channel(constant: Node, value: Node, axis: int) -> Array | None:
    """A constant that varies along no other axis of `value`, as one number for each channel."""
    if not constant.is_constant or constant.type.rank > value.type.rank:
        return None
    shape = (1,) * (value.type.rank - constant.type.rank) + constant.shape
    if constant.type.size != shape[axis] or shape[axis] not in (1, value.shape[axis]):
        return None
    return np.broadcast_to(np.ravel(constant.data), value.shape[axis]).astype(np.float64)
