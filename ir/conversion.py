"""The one rule by which a user's array becomes a model's input or weight."""

from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from ascforge.ir.constants import Constant, Deferred, Rows, from_blocks
from ascforge.ir.dtypes import Array, DType, Shape, format_shape, widen
from ascforge.ir.errors import AscforgeError

ArrayLike = TypeVar("ArrayLike", Array, Constant)


def check_array(name: str, array: Constant, shape: Shape, wanted: object, where: str | None = None) -> None:
    """`wanted` is the model's type, for the message."""
    if not _holds_numbers(array.dtype):
        raise AscforgeError(f"{name!r} holds {array.dtype.name} values; give it as {wanted}", where)
    if array.shape != shape:
        raise AscforgeError(
            f"{name!r} has the shape {format_shape(array.shape)} but the model's is {wanted}; "
            "give an array of that shape",
            where,
        )


def convert(
    name: str, array: ArrayLike, dtype: np.dtype[Any], notes: list[str], where: str | None = None
) -> ArrayLike:
    """Floats may be rounded to another float type, short of overflow. No other conversion may change a value.

    A weight that stays on disk is converted, and so checked, when it is read.
    """
    if array.dtype == dtype:
        return array
    notes.append(f"{name!r} was converted from {array.dtype.name} to {dtype.name}")
    if isinstance(array, Deferred) and array.shape:
        return cast(ArrayLike, _Converted(dtype, array.shape, array, name, where))
    return _checked_cast(name, np.asarray(array), dtype, where)


def _holds_numbers(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" or dtype == DType.BF16.numpy


def _checked_cast(name: str, array: Array, dtype: np.dtype[Any], where: str | None) -> Array:
    wide = widen(array)
    with np.errstate(all="ignore"):
        converted = wide.astype(dtype)
        if wide.dtype.kind == "f" and "float" in dtype.name:
            lost = np.isfinite(wide) & ~np.isfinite(converted)
        else:
            # Raw bf16 bits are often kept as uint16, and taking those for numbers would be a silent misread.
            lost = (widen(converted) != wide) | (array.dtype == np.uint16 and dtype == DType.BF16.numpy)
    if lost.any():
        short = next((known.short for known in DType if known.numpy == dtype), dtype.name)
        raise AscforgeError(
            f"{name!r} must be {short} but is {array.dtype.name}, and its value {wide[lost][0]} would not "
            f"survive the conversion; give it as {dtype.name}",
            where,
        )
    return converted


@dataclass(frozen=True, eq=False)
class _Converted(Deferred):
    source: Deferred
    name: str
    where: str | None

    def read(self) -> Array:
        return from_blocks(self)

    def rows(self) -> Rows:
        source = self.source.rows()
        return lambda rows: _checked_cast(self.name, source(rows), self.dtype, self.where)
