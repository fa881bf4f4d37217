"""The products that the cube unit computes, in the layouts that it takes.

Floats are summed in f32 and rounded once, and i8 is summed exactly in i32. The optional bias that the sums
start from has their type. Results have a multiple of 16 columns, which is all that `Fixpipe`
promises to write.
"""

import functools

import numpy as np

from ascforge.ir.dtypes import FLOATS, Array, DType, Shape, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Node
from ascforge.ir.ops.elementwise import broadcast_shape
from ascforge.ir.ops.linear import exactly
from ascforge.ir.ops.moves import Widths, pad_array
from ascforge.ir.ops.schema import Amp, Kind, OpSchema, common_dtype, register, schema_of
from ascforge.ir.ops.views import sliding_windows, window_count

COLUMN_MULTIPLE = 16
PACKED_RANK = 6


def sum_dtype(operands: DType) -> DType:
    return DType.F32 if operands.is_float else DType.I32


def _check_columns(operands: DType, columns: int, groups: int, bias: TensorType | None) -> None:
    if columns % (groups * COLUMN_MULTIPLE):
        raise AscforgeError(
            f"{columns} columns in {groups} group(s) are not multiples of 16; pad the weights"
        )
    if bias is not None and bias != (wanted := TensorType(sum_dtype(operands), (columns,))):
        raise AscforgeError(f"bias {bias} does not suit {columns} columns; pass {wanted}")


def _matmul_type(a: TensorType, b: TensorType, bias: TensorType | None = None, *, dtype: DType) -> TensorType:
    """[..., M, K] by [..., K, N]. Batch axes broadcast."""
    common_dtype([a, b], FLOATS)
    return _product_type(a, b, bias, dtype)


def _i8_matmul_type(a: TensorType, b: TensorType, bias: TensorType | None = None) -> TensorType:
    """[..., M, K] by [..., N, K]: constant weights then need no transposing load."""
    common_dtype([a, b], (DType.I8,))
    return _product_type(a, TensorType(b.dtype, b.shape[:-2] + b.shape[:-3:-1]), bias, DType.I32)


def _product_type(a: TensorType, b: TensorType, bias: TensorType | None, dtype: DType) -> TensorType:
    if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
        raise AscforgeError(f"{a} and {b} cannot be multiplied; pass [..., M, K] and [..., K, N]")
    _check_columns(a.dtype, b.shape[-1], 1, bias)
    batch = broadcast_shape([TensorType(x.dtype, x.shape[:-2]) for x in (a, b)])
    return TensorType(dtype, (*batch, a.shape[-2], b.shape[-1]))


def _matmul(a: Array, b: Array, bias: Array | None = None, *, dtype: DType) -> Array:
    product: Array = a @ b
    return product if bias is None else product + bias


def _i8_matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    product = exactly(np.matmul, a, b.swapaxes(-1, -2))
    return product if bias is None else product + bias


def _matmul_terms(a: TensorType, *others: TensorType, **attrs: object) -> int:
    return a.shape[-1]


register(OpSchema("cube_matmul", Kind.CUBE, _matmul_type, _matmul, Amp.KEEP_INPUT, terms=_matmul_terms))
register(
    OpSchema("cube_matmul_i8", Kind.CUBE, _i8_matmul_type, _i8_matmul, Amp.KEEP_INPUT, terms=_matmul_terms)
)


def _conv_type(
    x: TensorType,
    w: TensorType,
    bias: TensorType | None = None,
    *,
    strides: Shape,
    dilations: Shape,
    pads: Widths,
    groups: int,
    fill: int = 0,
    dtype: DType | None = None,
) -> TensorType:
    """[N, H, W, C] by [O, C1, Kh, Kw, C0], where C1 blocks of C0 cover one group's channels.

    Filters that are packed in fractals are [groups, C1, Kh, Kw, O / groups, C0]. The padding is `fill`.
    """
    operands = common_dtype([x, w], (*FLOATS, DType.I8))
    if w.rank == PACKED_RANK and w.shape[0] == groups:
        w = TensorType(operands, (groups * w.shape[4], *w.shape[1:4], w.shape[5]))
    suits = (x.rank, w.rank) == (4, 5) and x.shape[3] % groups == 0
    if not suits or not 0 <= w.shape[1] * w.shape[4] - x.shape[3] // groups < w.shape[4]:
        raise AscforgeError(
            f"input {x} and weight {w} do not suit; pass [N, H, W, C] and [O, C1, Kh, Kw, C0]"
        )
    _check_columns(operands, w.shape[0], groups, bias)
    extents = [n + low + high for n, (low, high) in zip(x.shape[1:3], pads, strict=True)]
    positions = map(window_count, extents, w.shape[2:4], strides, dilations)
    return TensorType(
        dtype or (operands if operands.is_float else DType.I32), (x.shape[0], *positions, w.shape[0])
    )


def _conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    strides: Shape,
    dilations: Shape,
    pads: Widths,
    groups: int,
    fill: int = 0,
    dtype: DType | None = None,
) -> Array:
    if w.ndim == PACKED_RANK:
        w = np.moveaxis(w, 4, 1).reshape(-1, *w.shape[1:4], w.shape[5])
    sizes = w.shape[2:4]
    filters = w.transpose(0, 2, 3, 1, 4).reshape(len(w), *sizes, -1)[..., : x.shape[3] // groups]
    padded = pad_array(x, widths=((0, 0), *pads, (0, 0)), value=fill)
    windows = sliding_windows(padded, axes=(1, 2), sizes=sizes, strides=strides, dilations=dilations)
    parts = zip(np.split(windows, groups, 3), np.split(filters, groups), strict=True)
    contract = functools.partial(np.tensordot, axes=((4, 5, 3), (1, 2, 3)))
    product = np.concatenate([exactly(contract, a, b) for a, b in parts], -1)
    return product if bias is None else product + bias


def _conv_terms(x: TensorType, w: TensorType, *bias: TensorType, groups: int, **attrs: object) -> int:
    return x.shape[3] // groups * w.shape[2] * w.shape[3]


register(OpSchema("cube_conv", Kind.CUBE, _conv_type, _conv, Amp.KEEP_INPUT, terms=_conv_terms))


def terms_of(node: Node) -> int:
    """The products that each element sums, or 0 for anything but a cube primitive."""
    terms = schema_of(node).terms
    return terms(*(operand.type for operand in node.inputs), **node.attrs) if terms else 0


def multiplies_of(node: Node) -> int:
    """All the products that the cube has to work out for a node."""
    count = schema_of(node).multiplies
    return count(*(x.type for x in node.inputs), **node.attrs) if count else node.type.size * terms_of(node)
