"""One description of a cube primitive, matmul or convolution, down to where its operands lie."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from ascforge.compiler.tiling.plan import PlanError
from ascforge.compiler.tiling.strided import Strided, resolve
from ascforge.ir.dtypes import DType, Shape, TensorType, dense_strides
from ascforge.ir.expr import ceil_div, round_up
from ascforge.ir.graph import Node, Origin
from ascforge.ir.isa.cube import FRACTAL_ROWS, block_elements
from ascforge.ir.ops.cube import PACKED_RANK
from ascforge.ir.sizes import lower
from ascforge.ir.tile.dot import Blocking, FilterAxis, Fractals, Image, Matrix


@dataclass(frozen=True)
class BatchAxis:
    extent: int
    a_stride: int
    b_stride: int


@dataclass(frozen=True)
class Product:
    """The result is [batch..., height, width, groups * columns]. A matmul has one row of M pixels."""

    node: Node
    a: Matrix | Image
    b: Matrix
    bias: Node | None
    batch: tuple[BatchAxis, ...]
    height: int
    width: int
    groups: int
    columns: int
    channels: int
    """Of one group. A matmul's K."""

    @property
    def dtype(self) -> DType:
        """That of the operands."""
        return self.a.base.dtype

    @property
    def images(self) -> int:
        return math.prod(axis.extent for axis in self.batch)

    @property
    def is_gemv(self) -> bool:
        return self.height * self.width == 1

    def depth(self, channels: int) -> int:
        """The terms that this many channels add to each sum."""
        return self.a.depth(channels)

    def grid(self, blocking: Blocking) -> tuple[int, int, int]:
        """The tiles of one image and group, along its height, width and columns."""
        return (
            ceil_div(self.height, blocking.height),
            ceil_div(self.width, blocking.width),
            ceil_div(self.columns, blocking.columns),
        )

    def tiles(self, blocking: Blocking) -> int:
        return self.images * self.groups * math.prod(self.grid(blocking))

    @cached_property
    def outline(self) -> "Product":
        """Equal for products that tile alike. It holds on to no node of the model, and so to no weight."""

        def blank(node: Node) -> Node:
            return _stand_in(node.type, bool(node.inputs))

        return replace(
            self,
            node=_stand_in(self.node.type, computed=True),
            a=replace(self.a, base=blank(self.a.base), offset=0),
            b=replace(self.b, base=blank(self.b.base), offset=0),
            bias=self.bias and blank(self.bias),
        )


@lru_cache(maxsize=4096)
def _stand_in(type: TensorType, computed: bool) -> Node:
    return Node("input", (_stand_in(type, False),) if computed else (), type, Origin("", ""))


def can_read(op: str, position: int, operand: Node) -> bool:
    """Whether the cube's loads can take this operand of a primitive from where its views lead."""
    if op == "loop":
        view = resolve(operand)
        strides = [by for by, n in zip(view.strides, view.shape, strict=True) if n != 1] if view else [0]
        return strides[-1:] in ([], [1]) and all(lower(stride) > 0 for stride in strides)
    if op == "flash_attention":
        if position == 1:  # keys may lie as [depth, keys]
            return _matrix(resolve(operand), -1) is not None
        return _along_k(operand) is not None if position < 3 else resolve(operand) is not None
    if position == 2:
        return resolve(operand) == Strided(operand, operand.shape, (1,))
    return _READERS[op][position](operand) is not None


def _matrix(view: Strided | None, k_axis: int) -> Matrix | None:
    """`k_axis` is -1 or -2."""
    if view is None:
        return None
    for inner, outer in ((k_axis, -3 - k_axis), (-3 - k_axis, k_axis)):
        pitch = view.strides[outer] if view.shape[outer] != 1 else view.shape[inner]
        if (view.strides[inner] == 1 or view.shape[inner] == 1) and lower(pitch) > 0:
            return Matrix(view.base, view.offset, pitch, inner == k_axis)
    return None


def _left_matrix(operand: Node) -> Matrix | None:
    matrix = _matrix(resolve(operand), -1)
    if matrix is None or matrix.k_contiguous:
        return matrix
    # A transposing load fills L0A in steps of 16 along k, and makes fractals, which GEMV does not read.
    m, k = operand.shape[-2:]
    return matrix if m != 1 and round_up(k, block_elements(operand.dtype)) % FRACTAL_ROWS == 0 else None


def _right_matrix(operand: Node) -> Matrix | None:
    return _matrix(resolve(operand), -2) or _strips(operand, -2)


def _right_bytes(operand: Node) -> Matrix | None:
    """Bytes are transposed in whole squares."""
    matrix = _matrix(resolve(operand), -1) or _strips(operand, -1)
    axes = operand.shape[-2:] if isinstance(matrix, Fractals) else operand.shape[-2:-1]
    whole = all(extent % block_elements(operand.dtype) == 0 for extent in axes)
    return matrix if matrix and (matrix.k_contiguous or whole) else None


def _strips(operand: Node, k_axis: int) -> Fractals | None:
    """A matrix as a view of [K / C0, N, C0] or of [N / C0, K, C0]."""
    if operand.type.rank == 2 and operand.op == "transpose":
        return _strips(operand.inputs[0], -3 - k_axis)
    if operand.op != "reshape" or operand.type.rank != 2 or (view := resolve(operand.inputs[0])) is None:
        return None
    (rows, columns), side = operand.shape, block_elements(operand.dtype)
    forms: dict[tuple[Shape, Shape], tuple[int, bool]] = {
        ((rows, columns // side, side), (side, rows * side, 1)): (rows * side, k_axis == -1),
        ((rows // side, side, columns), (columns * side, 1, side)): (columns * side, k_axis == -2),
    }
    found = forms.get((view.shape, view.strides)) if operand.dtype.size < 4 else None
    return Fractals(view.base, view.offset, *found) if found else None


def _filters(operand: Node) -> Matrix | None:
    view = resolve(operand)
    if operand.type.rank == PACKED_RANK:
        dense = view == Strided(operand, operand.shape, dense_strides(operand.shape))
        return Fractals(operand, 0, math.prod(operand.shape[-2:]), k_contiguous=True) if dense else None
    matrix = _matrix(view.reshape((view.shape[0], math.prod(view.shape[1:]))) if view else None, -1)
    return matrix if matrix and matrix.k_contiguous else None


def _along_k(operand: Node) -> Matrix | None:
    """The last axis is summed, and has to be contiguous."""
    matrix = _matrix(resolve(operand), -1)
    return matrix if matrix and matrix.k_contiguous else None


_READERS = {
    "cube_matmul": (_left_matrix, _right_matrix),
    "cube_matmul_i8": (_along_k, _right_bytes),
    "cube_conv": (_along_k, _filters),
}


def describe(node: Node) -> Product:
    a, b = (read(operand) for read, operand in zip(_READERS[node.op], node.inputs, strict=False))
    if a is None or b is None:
        raise PlanError("the cube cannot read an operand through its views; it needs a copy")
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    return (_describe_conv if node.op == "cube_conv" else _describe_matmul)(node, a, b, bias)


def _batch_strides(operand: Node, rank: int) -> list[int]:
    if operand.type.rank == 2:
        return [0] * (rank - 2)
    view = resolve(operand)
    assert view is not None
    strides = [stride if extent != 1 else 0 for extent, stride in zip(view.shape, view.strides, strict=True)]
    return [0] * (rank - len(strides)) + strides[:-2]


def _describe_matmul(node: Node, a: Matrix, b: Matrix, bias: Node | None) -> Product:
    """Batch axes that share one right operand and continue the left one's rows count as more rows."""
    *extents, rows, columns = node.shape
    strides = (_batch_strides(operand, node.type.rank) for operand in node.inputs[:2])
    batch = [BatchAxis(*axis) for axis in zip(extents, *strides, strict=True) if axis[0] != 1]
    while batch and a.k_contiguous and batch[-1].b_stride == 0 and lower(batch[-1].a_stride) > 0:
        if rows == 1:
            a = Matrix(a.base, a.offset, batch[-1].a_stride, k_contiguous=True)
        elif batch[-1].a_stride != rows * a.pitch:
            break
        rows *= batch.pop().extent
    return Product(node, a, b, bias, tuple(batch), 1, rows, 1, columns, node.inputs[0].shape[-1])


def _describe_conv(node: Node, pixels: Matrix, filters: Matrix, bias: Node | None) -> Product:
    x, w = node.inputs[:2]
    attrs, groups = node.attrs, node.attrs["groups"]
    down, across = (
        FilterAxis(
            x.shape[1 + i], w.shape[2 + i], attrs["strides"][i], attrs["dilations"][i], *attrs["pads"][i]
        )
        for i in range(2)
    )
    image_stride, row_pitch = _batch_strides(x, 4)
    return Product(
        node,
        Image(pixels.base, pixels.offset, row_pitch, pixels.pitch, down, across, attrs.get("fill", 0)),
        filters,
        bias,
        batch=(BatchAxis(x.shape[0], image_stride, 0),),
        height=down.positions,
        width=across.positions,
        groups=groups,
        columns=node.shape[3] // groups,
        channels=x.shape[3] // groups,
    )
