"""What an annotation such as `Tensor([DYNAMIC, 256], DT_FP32)` says about a tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np

from ascforge.compiler.frontend.tracer.dtypes import DYNAMIC, STATIC, Axis, TileOpFormat
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar, as_size
from ascforge.compiler.frontend.tracer.state import follows_pypto
from ascforge.ir.dtypes import DType, Shape, TensorType, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.isa.cube import FRACTAL_ROWS, block_elements
from ascforge.ir.sizes import Size, dim, is_fixed, lower, upper
from ascforge.ir.value import Value


def is_shape(items: Any) -> bool:
    """A flat list of integers and axis markers is a shape. Anything else is a value."""
    kinds = int | np.integer | SymbolicScalar | Size | Axis | EllipsisType
    return isinstance(items, list | tuple) and all(
        isinstance(item, kinds) and not isinstance(item, bool) for item in items
    )


@dataclass(frozen=True)
class Declaration:
    axes: tuple[int | Axis, ...] = ()
    open: bool = True
    """Whether more axes may follow."""
    dtype: DType | None = None
    format: TileOpFormat = TileOpFormat.TILEOP_ND
    implied: bool = False
    """Whether the dtype is only the default, which gives way to an argument's own."""

    @staticmethod
    def of(shape: Sequence[Any], dtype: DType | None, format: TileOpFormat) -> "Declaration":
        open = not shape or shape[-1] is ...
        items = shape[:-1] if open else shape
        if any(item is ... for item in items):
            raise AscforgeError("`...` stands for the remaining axes; put it last")
        axes = tuple(item if isinstance(item, Axis) else as_size(item, "an axis") for item in items)
        if -1 in axes and follows_pypto():
            axes = tuple(DYNAMIC if axis == -1 else axis for axis in axes)
        if any(isinstance(axis, int) and axis < 0 for axis in axes):
            raise AscforgeError(
                f"{list(axes)} is read as a shape, in which no axis can be negative; "
                "write DYNAMIC for a free axis, or pass floats or a NumPy array for values"
            )
        return Declaration(axes, open, dtype, format)

    @property
    def shape(self) -> Shape | None:
        """The shape, if it leaves nothing free."""
        fixed = tuple(axis for axis in self.axes if not isinstance(axis, Axis))
        return fixed if len(fixed) == len(self.axes) and not self.open else None

    def axis(self, number: int) -> int | Axis:
        return self.axes[number] if number < len(self.axes) else STATIC

    @property
    def is_nz_matrix(self) -> bool:
        """Only a declared rank can tell fractals from further axes."""
        return self.format is TileOpFormat.TILEOP_NZ and not self.open and len(self.axes) >= 2

    def logical(self, type: TensorType) -> TensorType:
        """An NZ matrix may be given as it lies in memory: [columns / C0, rows / 16, 16, C0], padded."""
        fractal = (FRACTAL_ROWS, block_elements(type.dtype))
        if not (self.is_nz_matrix and type.rank == len(self.axes) + 2 and type.shape[-2:] == fractal):
            return type
        *batch, strips, row_groups = type.shape[:-2]
        matrix = (
            axis if isinstance(axis, int) and -(-axis // side) == count else count * side
            for axis, count, side in zip(self.axes[-2:], (row_groups, strips), fractal, strict=True)
        )
        return TensorType(type.dtype, (*batch, *matrix))

    def layout_note(self, name: str, type: TensorType) -> str | None:
        """If an NZ tensor is given by rows, the device's own pointer to it would be misread."""
        if self.format is not TileOpFormat.TILEOP_NZ or self.logical(type) != type:
            return None
        way_out = "declare its axes"
        if self.is_nz_matrix:
            (*batch, rows, columns), width = type.shape, block_elements(type.dtype)
            counts = (-(-columns // width), -(-rows // FRACTAL_ROWS))
            way_out = f"give it as {format_shape((*batch, *counts, FRACTAL_ROWS, width))}"
        return f"the kernels take {name!r} row-major, as it is given; for NZ memory, {way_out}"

    def check(self, name: str, type: TensorType, dims: dict[str, int]) -> None:
        """`dims` collects the lengths of named axes, which must agree between tensors."""
        type = self.logical(type)
        fits = type.rank >= len(self.axes) if self.open else type.rank == len(self.axes)
        pairs = list(zip(self.axes, type.shape, strict=False))
        fits = fits and all(isinstance(axis, Axis) or axis == extent for axis, extent in pairs)
        if not fits or self.dtype not in (None, type.dtype):
            raise AscforgeError(f"{name!r} is declared as {self} but is given {type}; change one of the two")
        for axis, extent in pairs:
            if isinstance(axis, Axis) and axis.name and dims.setdefault(axis.name, extent) != extent:
                raise AscforgeError(
                    f"axis {axis.name} is {dims[axis.name]} elsewhere but {extent} in {name!r}; "
                    "make them equal"
                )

    def __str__(self) -> str:
        return f"{self.dtype or ''}[{','.join([*map(str, self.axes), *['...'] * self.open])}]"


def by_rows(argument: Value, declaration: Declaration) -> Value:
    """The argument, or a view of it by row and column if it is given in fractals."""
    shape = declaration.logical(argument.type).shape
    if shape == argument.shape:
        return argument
    *batch, strips, row_groups, height, width = argument.shape
    rows, columns = len(batch), len(batch) + 1
    padded = argument.reshape((*batch, strips, row_groups * height, width)).move_axis(rows, columns)
    padded = padded.reshape((*batch, row_groups * height, strips * width))
    return padded.slice(rows, 0, shape[rows]).slice(columns, 0, shape[columns])


def bind_free_axes(
    declared: Mapping[str, Declaration],
    shapes: Mapping[str, Shape],
    dims: Mapping[str, int],
    dtypes: Mapping[str, DType],
) -> dict[str, TensorType]:
    """A tensor with no shape of its own borrows its free axes, so that an output follows its input."""
    named = {axis.name for x in declared.values() for axis in x.axes if isinstance(axis, Axis) and axis.name}
    for what, given, known in (("tensor", shapes, list(declared)), ("named axis", dims, sorted(named))):
        if unknown := [name for name in given if name not in known]:
            way_out = f"use one of {', '.join(known)}" if known else "give whole shapes with --shape"
            raise AscforgeError(f"there is no {what} {unknown[0]!r}; {way_out}")
    lengths = _named_lengths(declared, shapes, dims)
    types: dict[str, TensorType] = {}
    for name in sorted(declared, key=lambda name: name not in shapes):
        declaration = declared[name]
        lenders = [
            (declared[other], declared[other].logical(types[other])) for other in types if other in shapes
        ]
        if name in shapes:
            named_axes = (
                lengths.get(getattr(declaration.axis(i), "name", "")) for i in range(len(shapes[name]))
            )
            shape = tuple(
                n if is_fixed(own) else own or n for n, own in zip(shapes[name], named_axes, strict=True)
            )
        else:
            shape = _borrowed_shape(name, declaration, lengths, lenders)
        # A tensor that declares its axes is taken for data, so tables and lengths lend it no dtype.
        lent = [
            x.dtype for _, x in lenders if name not in shapes and (x.dtype.is_float or not declaration.axes)
        ]
        dtype = declaration.dtype or dtypes.get(name) or next(iter(lent), DType.F32)
        types[name] = TensorType(dtype, shape)
        declaration.check(name, types[name], lengths)
    return {name: types[name] for name in declared}


def _named_lengths(
    declared: Mapping[str, Declaration], shapes: Mapping[str, Shape], dims: Mapping[str, int]
) -> dict[str, int]:
    """A range in a shape holds for a named axis in every tensor, where it wins over a sample's length."""
    ranges = {
        axis.name: dim(axis.name, lower(n), upper(n))
        for name, shape in shapes.items()
        for axis, n in zip(declared[name].axes, shape, strict=False)
        if isinstance(axis, Axis) and axis.name and not is_fixed(n)
    }
    return ranges | dict(dims)


def _borrowed_shape(
    name: str,
    declaration: Declaration,
    lengths: Mapping[str, int],
    lenders: list[tuple[Declaration, TensorType]],
) -> Shape:
    """An unnamed free axis takes the length on which the same axis of the other tensors agrees."""
    alike = {type.shape for other, type in lenders if other.open and other.axes == declaration.axes}
    if declaration.open and len(alike) == 1:
        return alike.pop()
    choices = []
    for number, axis in enumerate(declaration.axes):
        if isinstance(axis, int) or axis.name in lengths:
            choices.append({axis if isinstance(axis, int) else lengths[axis.name or ""]})
        else:
            choices.append(
                {x.shape[number] for other, x in lenders if number < x.rank and other.axis(number) == axis}
            )
    if declaration.open or any(len(choice) != 1 for choice in choices):
        example = "x".join(str(axis) if isinstance(axis, int) else "8" for axis in declaration.axes or (8, 8))
        raise AscforgeError(
            f"{name!r} is {declaration}, which leaves an axis free; bind it, as in --shape {name}={example}"
        )
    return tuple(choice.pop() for choice in choices)
