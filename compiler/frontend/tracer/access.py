"""Reads and writes part of a tensor, through whatever rolled loops lie between it and the caller."""

from collections.abc import Sequence

from ascforge.compiler.frontend.loops import LoopBuilder
from ascforge.compiler.frontend.tracer.body import AxisSlice, BlockWrite, Box, RolledBody
from ascforge.compiler.frontend.tracer.scalar import SymbolicScalar
from ascforge.compiler.frontend.tracer.state import current
from ascforge.compiler.frontend.tracer.storage import region_at
from ascforge.compiler.frontend.tracer.tensor import Tensor
from ascforge.ir.builder import Builder
from ascforge.ir.dtypes import Shape, format_shape
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import upstream
from ascforge.ir.sizes import lower
from ascforge.ir.value import Value


def box_at(offsets: Sequence[SymbolicScalar], shape: Shape) -> Box:
    return tuple(
        AxisSlice(start, SymbolicScalar(extent)) for start, extent in zip(offsets, shape, strict=True)
    )


def origin_of(tensor: Tensor) -> list[SymbolicScalar]:
    return [SymbolicScalar(0)] * tensor.dim


def loops_around(tensor: Tensor) -> list[RolledBody]:
    """The running loops that began after the tensor was made, innermost first."""
    if tensor._scope:
        tensor._scope.check_open()
    loops = current().iterations
    start = tensor._scope.depth + 1 if isinstance(tensor._scope, RolledBody) else 0
    return [loop for loop in reversed(loops[start:]) if isinstance(loop, RolledBody)]


def rolling_around(tensor: Tensor) -> RolledBody | None:
    """The innermost of those loops, if it is sure to make a trip."""
    loops = loops_around(tensor)
    return loops[0] if loops and lower(loops[0].trips) > 0 else None


def read(builder: Builder, tensor: Tensor, box: Box | None = None) -> Value:
    """`box` lies within the tensor's valid elements, and is all of them by default."""
    loops = loops_around(tensor)
    for alias in tensor._aliases:
        alias._was_read = True
    if nest := current().nest:
        box = box or box_at(origin_of(tensor), tensor._contents.type.shape)
        return nest.read(tensor, tuple(x.start._size() for x in box), tuple(x.extent._size() for x in box))
    if box is None and not loops:
        return tensor._contents.read(builder)
    if box and not loops and isinstance(tensor._scope, RolledBody) and any(span.start._loops for span in box):
        tensor = _hoisted(builder, tensor)
        loops = loops_around(tensor)
    return _read(builder, tensor, box or box_at(origin_of(tensor), tensor._contents.type.shape), loops)


def load_element(table: Tensor, index: Sequence[SymbolicScalar]) -> SymbolicScalar:
    trace, table._was_read = current(), True
    for loop in trace.iterations[:1]:
        loop.unroll(f"it reads a count or an offset from {table.name!r}")
    trace.loop = trace.loop or LoopBuilder(trace.builder)
    at = tuple(x._size() for x in index)
    return SymbolicScalar((trace.nest or trace.loop).lookup(table._contents.read(trace.builder), at))


def as_loaded(index: Tensor) -> Tensor | SymbolicScalar:
    """In a nest, an element of a table places a block, where it would otherwise be gathered by."""
    nest = current().nest
    size = nest.element(read(nest.builder, index)) if nest else None
    return index if size is None else SymbolicScalar(size)


def is_loaded(scalar: SymbolicScalar) -> bool:
    loop = current().loop
    return bool(loop and scalar._is_open and loop.is_loaded(scalar._size()))


def _hoisted(builder: Builder, tensor: Tensor) -> Tensor:
    """A tensor that every iteration computes alike might as well have been made before the loops."""
    node = tensor._contents.read(builder).node
    if any(source.op == "block" for source in upstream([node])):
        return tensor
    outside = Tensor._of(node)
    outside._scope = current().scope
    return outside


def _read(builder: Builder, tensor: Tensor, box: Box, loops: list[RolledBody]) -> Value:
    if loops:
        loop, *outer = loops
        if loop.has_written(tensor):
            loop.unroll("it reads a tensor after writing to it")
        footprint = loop.footprint(box)
        loop.track(tensor, footprint)
        return loop.block(_read(builder, tensor, footprint.box, outer), footprint)
    starts = tuple(span.start._size() for span in box)
    return tensor._contents.read(builder, region_at(starts, settle(builder, tensor, [x.extent for x in box])))


def settle(builder: Builder, tensor: Tensor, extents: Sequence[SymbolicScalar]) -> Shape:
    """Valid extents of a tensor of the current iteration, as numbers."""
    loop = tensor._scope
    if not isinstance(loop, RolledBody) or not any(extent._loops for extent in extents):
        return tuple(extent._size() for extent in extents)
    node = tensor._contents.read(builder).node
    return tuple(loop.settle(node, axis, extent) for axis, extent in enumerate(extents))


def write(tensor: Tensor, offsets: Sequence[SymbolicScalar], value: Value) -> None:
    loops = loops_around(tensor)
    if current().scope and not tensor._scope:
        raise AscforgeError("the destination was made outside this function; pass it as a parameter")
    nest = current().nest
    tensor._about_to_change()
    if not value.type.size or (nest and nest.takes_write(tensor, tuple(x._size() for x in offsets), value)):
        _mark_written(tensor)
    elif loops:
        loop = loops[0]
        footprint = loop.footprint(box_at(offsets, value.shape))
        if footprint.axis is None:
            loop.unroll("every iteration writes to the same place")
        loop.track(tensor, footprint)
        loop.writes.append(BlockWrite(tensor, footprint, value.node, value.builder.origin))
    else:
        _store(tensor, tuple(offset._size() for offset in offsets), value)


def _store(tensor: Tensor, offsets: Shape, value: Value) -> None:
    storage = tensor._contents
    ends = zip(offsets, value.shape, storage.type.shape, strict=True)
    if any(start < 0 or start + extent > limit for start, extent, limit in ends):
        raise AscforgeError(
            f"{value.type} at {format_shape(offsets)} does not fit in {storage.type}; "
            "check the offsets, and give a tail block its valid_shape"
        )
    storage.write(offsets, value.node)
    _mark_written(tensor)
    for alias in tensor._aliases:
        if alias is not tensor:
            whole = storage.read(value.builder).reshape(alias._contents.type.shape)
            alias._contents.write((0,) * alias.dim, whole.node)


def _mark_written(tensor: Tensor) -> None:
    for alias in tensor._aliases:
        alias._was_written = True
