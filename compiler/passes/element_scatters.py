"""Chooses how a scatter with an index for each element is carried out."""

from collections.abc import Callable, Sequence
from functools import partial

from ascforge.compiler.tiling.indexed.slabs import scatter_widths
from ascforge.ir.builder import expanded
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.expr import ceil_div
from ascforge.ir.graph import Node
from ascforge.ir.ops.elements import SLAB_SCATTERS
from ascforge.ir.ops.scatter import around
from ascforge.ir.sizes import is_fixed, typical
from ascforge.ir.target import REPEAT_BYTES, Arch, Target
from ascforge.ir.timing import launch_us
from ascforge.ir.timing.constants import chip_of
from ascforge.ir.value import Value

MOST_COMPARED = 16
"""The updates along the axis that `by_comparing` takes. Each is a few more ops."""
_CALLS_PER_COMPARISON = 6
"""With those that spread an index and an update along the axis."""
_NARROW = 32
"""A slab of fewer columns is worth three transposes that widen it."""


def lower_element_scatter(node: Node, operands: Sequence[Value], target: Target) -> Value:
    """Takes the quickest of three ways, by a rough estimate. Only the first leaves the other elements alone.

    - A store for each update, at its position in the flattened data.
    - Comparing each index with every position of the axis.
    - On 950, `Scatter` within a slab in UB.
    """
    data, indices, updates = operands
    axis, fold, chip, cores = node.attrs["axis"], node.attrs["fold"], chip_of(target), target.vector_cores
    (outer, extent, inner), count = around(data.shape, axis), indices.shape[axis]
    lines, per_us = typical(outer * inner), target.clock_mhz * cores
    launch = launch_us(target, "vector", cores)
    one_pass = launch + 2 * typical(data.type.nbytes) / chip.hbm_rate

    stores = typical(indices.type.size) * chip.least_copy / per_us + launch
    ways: list[tuple[float, Callable[[], Value]]] = [
        (stores * (1 if fold == "add" else 3) + launch, partial(expanded, node, operands))
    ]
    covers = all(
        n == most for own, (n, most) in enumerate(zip(indices.shape, data.shape, strict=True)) if own != axis
    )
    if not is_fixed((extent, count) if covers else (data.shape, indices.shape)):
        return ways[0][1]()

    def whole(way: Callable[..., Value]) -> Value:
        return way(
            data, _covering(indices, data, axis, extent), _covering(updates, data, axis, 0), axis, fold
        )

    if can_compare(data.type, count, axis):
        repeats = lines * extent * count * 4 / REPEAT_BYTES
        ways.append((one_pass + repeats * _CALLS_PER_COMPARISON / per_us, partial(whole, by_comparing)))
    turns = typical(inner) < _NARROW and outer != 1
    held = TensorType(_held(data.dtype, fold), (1, extent, outer * inner if turns else inner))
    if target.arch is Arch.A950 and is_fixed(held.shape) and not (fold and held.dtype is DType.I64):
        for width in scatter_widths(held, target.ub_bytes):
            calls = ceil_div(ceil_div(lines, width), cores) * count * (3 if fold else 1)
            calling = calls * (chip.vector["Scatter"].fixed + width / 4) / target.clock_mhz
            passes = 1 + 3 * turns + 2 * (held.dtype is not data.dtype)
            ways.append((passes * one_pass + calling, partial(whole, partial(_in_slab, turns=turns))))
    return min(ways, key=lambda way: way[0])[1]()


def can_compare(data: TensorType, count: int, axis: int) -> bool:
    """Positions are compared as f32, and i64 data would be selected on the scalar unit."""
    fixed = is_fixed((count, data.shape[axis]))
    return fixed and count <= MOST_COMPARED and data.shape[axis] < 2**24 and data.dtype is not DType.I64


def by_comparing(
    data: Value, indices: Value, updates: Value, axis: int, fold: str | None, *, wraps: bool = True
) -> Value:
    """Elementwise work, which fuses with its neighbours. The indices may broadcast along the other axes."""
    extent, at = data.shape[axis], indices.cast(DType.F32)
    at = (at < 0).select(at + extent, at) if wraps else at
    positions = data.builder.iota(extent, DType.F32).reshape((extent, *(1,) * (data.rank - axis - 1)))
    result, updates = (x.cast(_held(x.dtype, fold)) if fold else x for x in (data, updates))
    for turn in range(indices.shape[axis]):
        new = updates.slice(axis, turn, 1)
        result = (
            at.slice(axis, turn, 1)
            .op("equal", positions)
            .select(result.op(fold, new) if fold else new, result)
        )
    return result.cast(data.dtype)


def _in_slab(
    data: Value, indices: Value, updates: Value, axis: int, fold: str | None, *, turns: bool
) -> Value:
    """With `turns`, the axis goes first, so that all the others make up the columns."""
    if turns:
        turned = _in_slab(
            data.move_axis(axis, 0),
            indices.move_axis(axis, 0),
            updates.move_axis(axis, 0),
            0,
            fold,
            turns=False,
        )
        return turned.move_axis(0, axis)
    held = _held(data.dtype, fold)
    base, *others = (x.reshape(around(x.shape, axis)) for x in (data.cast(held), indices, updates.cast(held)))
    return base.op(SLAB_SCATTERS[fold], *others, axis=1, drops=True).reshape(data.shape).cast(data.dtype)


def _held(dtype: DType, fold: str | None) -> DType:
    """Sums and products of 16-bit floats are rounded once."""
    if dtype.size == 1:
        return DType.I32
    return DType.F32 if dtype.is_float and fold in ("add", "mul") else dtype


def _covering(x: Value, data: Value, axis: int, fill: int) -> Value:
    """As long as the data along every other axis."""
    widths = [(0, 0 if own == axis else data.shape[own] - n) for own, n in enumerate(x.shape)]
    return x.pad(widths, fill) if any(high for _, high in widths) else x
