"""Reading and writing blocks of a tensor: view, assemble, move, and indexing."""

from collections.abc import Sequence
from typing import Any

from ascforge.compiler.frontend.bits import bitcast
from ascforge.compiler.frontend.tracer.access import is_loaded, origin_of, read, rolling_around, write
from ascforge.compiler.frontend.tracer.body import AxisSlice, RolledBody
from ascforge.compiler.frontend.tracer.declaration import Declaration
from ascforge.compiler.frontend.tracer.dtypes import as_dtype
from ascforge.compiler.frontend.tracer.operation import TensorLike, apply, as_tensor, method, operation
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar, as_sizes, surely, symbolic
from ascforge.compiler.frontend.tracer.state import current, follows_pypto, user_call
from ascforge.compiler.frontend.tracer.tensor import METHODS, Tensor
from ascforge.compiler.frontend.tracer.views import reshape, valid_extents
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.sizes import bind


def _offsets(offsets: Any, tensor: Tensor) -> list[SymbolicScalar]:
    if not isinstance(offsets, list | tuple) or len(offsets) != tensor.dim:
        raise AscforgeError(f"offsets {offsets} do not suit {tensor._contents.type}; give one for each axis")
    starts = [symbolic(offset, "an offset") for offset in offsets]
    if any(surely(start < 0) for start in starts):
        raise AscforgeError(
            f"offsets {starts} reach before the start of {tensor._contents.type}; keep them at 0 or more"
        )
    return starts


def block_of(
    tensor: Tensor, starts: Sequence[SymbolicScalar], extents: Sequence[SymbolicScalar], shape: Shape
) -> Tensor:
    """What lies outside the tensor is not valid."""
    box = tuple(map(_valid_part, starts, extents, shape, tensor._contents.type.shape))
    builder = current().builder
    with user_call("view") as origin, builder.at(origin):
        return Tensor._of(read(builder, tensor, box).node, shape)


def _valid_part(start: SymbolicScalar, extent: SymbolicScalar, full: int, limit: int) -> AxisSlice:
    """A loaded offset that counts whole blocks leaves no tail. A run refuses one beyond the last block."""
    if is_loaded(start) and full and start._size() % full == 0 == limit % full:
        return AxisSlice(start, extent)
    return AxisSlice(start.min(limit), extent.min(limit - start).max(0))


@method
def view(
    input: TensorLike,
    shape: Sequence[int] | None = None,
    offsets: Sequence[Any] | None = None,
    *,
    valid_shape: Sequence[Any] | None = None,
    dtype: Any = None,
) -> Tensor:
    """The block of this shape at `offsets`. Ops see only its `valid_shape`, and only what lies in `input`.

    With `dtype`, its bytes are read as that type.
    """
    tensor = as_tensor(input)
    if dtype is not None and as_dtype(dtype) is not tensor.dtype:
        part = view(tensor, shape, offsets, valid_shape=valid_shape)
        return apply(lambda x: bitcast(x, as_dtype(dtype)), part, tiled=False)
    full = tensor._shape if shape is None else as_sizes(shape, "shape")
    if len(full) != tensor.dim or any(n < 0 for n in full):
        raise AscforgeError(
            f"shape {list(full)} does not suit {tensor._contents.type}; "
            "give a length for each axis, or use reshape"
        )
    starts = origin_of(tensor) if offsets is None else _offsets(offsets, tensor)
    return block_of(tensor, starts, valid_extents(full if valid_shape is None else valid_shape, full), full)


def as_destination(dst: Any) -> Tensor:
    if not isinstance(dst, Tensor):
        raise AscforgeError(f"the destination is a {type(dst).__name__}; pass a Tensor")
    return dst


def put(dst: Tensor, starts: Sequence[SymbolicScalar], src: Tensor) -> None:
    builder = current().builder
    with user_call("assemble") as origin, builder.at(origin):
        value = read(builder, src)
        floats = value.dtype.is_float and dst.dtype.is_float
        widens = value.dtype.size < dst.dtype.size and (
            floats or (value.dtype, dst.dtype) == (DType.I32, DType.I64)
        )
        if (floats and current().amp) or (widens and follows_pypto()):
            value = value.cast(dst.dtype)
        if (value.dtype, value.rank) != (dst.dtype, dst.dim):
            remedy = "cast it" if value.rank == dst.dim else f"reshape it to {dst.dim} axes"
            raise AscforgeError(f"{value.type} cannot be written to {dst._contents.type}; {remedy}")
        write(dst, starts, value)


@operation
def assemble(*args: Any, parallel: bool = False) -> None:
    """`assemble(src, offsets, dst)` or `assemble([(src, offsets), ...], dst)`."""
    if args and isinstance(args[-1], bool):
        args = args[:-1]
    if len(args) not in (2, 3) or (len(args) == 2 and not isinstance(args[0], list | tuple)):
        raise AscforgeError(
            "the arguments do not suit; pass (src, offsets, dst) or ([(src, offsets), ...], dst)"
        )
    dst = as_destination(args[-1])
    for src, offsets in args[0] if len(args) == 2 else [args[:2]]:
        put(dst, _offsets(offsets, dst), as_tensor(src, dst.dtype))


def _assemble_method(dst: Tensor, src: Any = None, offsets: Any = None, *, input: Any = None) -> None:
    """PyPTO calls the source `input`."""
    assemble(input if src is None else src, offsets, dst)


@method
def move(dst: Tensor, src: TensorLike) -> None:
    """Gives `dst` the value of `src`. One that is no parameter takes on its dtype and shapes too."""
    source = as_tensor(src, as_destination(dst).dtype)
    type = source._contents.type
    if (loop := rolling_around(dst)) and (scatter := loop.scatter_to(source)):
        scatter.copies.append(dst)
        return
    dst._about_to_change()
    if nest := current().nest:
        nest.save(dst)
    own = None if dst._storage is None else dst._contents.type
    converts = bool(current().amp) and type.dtype.is_float and dst.dtype.is_float
    fits = own and own.size == type.size and (converts or own.dtype is type.dtype)
    keeps_shape = source._shape == dst._shape or not follows_pypto()
    if not (fits and keeps_shape) and not dst._is_argument and len(dst._aliases) == 1:
        if current().innermost is not dst._scope and isinstance(body := current().innermost, RolledBody):
            body.unroll("every iteration writes to the same place")
        dst._hold(read(current().builder, source).node, source._shape)
        dst._declaration = Declaration()
        return
    if own and own.size == type.size:
        source = source if type.shape == own.shape else reshape(source, dst._shape)
    elif source._shape != dst._shape and not (follows_pypto() and type.rank == dst.dim):
        raise AscforgeError(f"{type} cannot replace {dst._contents.type}; use assemble to write a part")
    put(dst, origin_of(dst), source)


def _valid_shape(tensor: Tensor) -> list[SymbolicScalar]:
    if isinstance(tensor._scope, RolledBody):
        tensor._scope.forbid_tail("it asks a block for its valid_shape")
    nest, shape = current().nest, tensor._contents.type.shape
    return [SymbolicScalar(extent) for extent in (bind(shape, nest.loop.extents) if nest else shape)]


METHODS.update(assemble=_assemble_method, _valid_shape=_valid_shape)
