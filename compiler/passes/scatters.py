"""Brings each scatter of rows to a form that a kernel carries out."""

from collections.abc import Callable, Sequence

import numpy as np

from ascforge.compiler.passes.element_scatters import by_comparing, can_compare
from ascforge.ir import ops
from ascforge.ir.dtypes import DType
from ascforge.ir.graph import Node
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.ops.reductions import identity
from ascforge.ir.ops.scatter import SEGMENT_FOLDS, around, places, scatter
from ascforge.ir.sizes import is_fixed, typical, upper
from ascforge.ir.value import Value

_WIDE_ROW = 512
"""The elements from which a row takes longer to add than to ask for."""
_MANY_ELEMENTS = 2**19
"""From which two passes over the data take longer than a sort of the indices."""
_MOST_PAIRS = 2**22
_FEW_PAIRS = 32


def lower_scatter(node: Node, operands: Sequence[Value], last_writes: Callable[[Value, int], Value]) -> Value:
    """A scatter that is left sets positions that do not repeat, or adds f32, or adds or compares i32."""
    data, indices, updates = operands
    axis, drops, fold = node.attrs["axis"], node.attrs["drops"], ops.lookup(node.op).fold
    extent, count = data.shape[axis], indices.type.size
    if fold is None:
        if not (node.attrs["unique"] or _are_distinct(indices, extent)):
            indices, drops = last_writes(places(indices, extent, drops=drops), extent), True
        return scatter(data, indices, updates, axis, drops=drops, unique=True)

    def atomic(base: Value, terms: Value, fold: str) -> Value:
        return scatter(base, indices, terms, axis, fold, drops=drops)

    dtype = data.dtype
    if dtype.is_float and (dtype.size == 2 or fold != "add"):  # atomic stores would need passes around them
        outer, _, inner = around(data.shape, axis)
        rows, terms = data.reshape((outer, extent, inner)), updates.reshape((outer, count, inner))
        if can_compare(data.type, count, axis) and count * extent <= _FEW_PAIRS:
            at = indices.reshape((1, count, 1))
            return by_comparing(rows, at, terms, 1, fold, wraps=not drops).reshape(data.shape)
        large = typical(inner) >= _WIDE_ROW and typical(data.type.size) >= _MANY_ELEMENTS
        if fold in SEGMENT_FOLDS and large and is_fixed((extent, count, inner)):
            at = places(indices, extent, drops=drops).reshape([count])
            return _by_segments(rows, at, terms, fold).reshape(data.shape)
    if fold == "mul" or dtype is DType.I64 or (dtype is DType.U32 and fold != "add"):
        return _fold_first(data, places(indices, extent, drops=drops), updates, axis, fold)
    base, terms = (x.cast(DType.F32 if dtype.is_float else DType.I32) for x in (data, updates))
    if fold == "add" or not dtype.is_float:
        return atomic(base, terms, fold).cast(dtype)
    # What an atomic comparison makes of NaN is not documented, so those are counted apart.
    nans = atomic(base.op("isnan").cast(DType.F32), terms.op("isnan").cast(DType.F32), "add")
    base, terms = (x.op("isnan").select(0, x) for x in (base, terms))
    return (nans > 0).select(np.nan, atomic(base, terms, fold)).cast(dtype)


def _are_distinct(indices: Value, extent: int) -> bool:
    """Whether they are one index, known ones that differ, or a run of positions from a run-time start."""
    if indices.type.size == 1:
        return True
    if indices.constant is not None:
        return is_fixed(extent) and np.unique(indices.constant % extent).size == indices.type.size
    operands = indices.operands
    if indices.node.op == "add":
        operands = [x for x in operands if x.type.size != 1]
    elif indices.node.op not in ("reshape", "transpose", "slice", "cast"):
        return False
    return (
        len(operands) == 1
        and operands[0].dtype in (DType.I32, DType.I64)
        and _are_distinct(operands[0], extent)
    )


def _by_segments(rows: Value, at: Value, terms: Value, fold: str) -> Value:
    """Sorting tells each row of the result which updates to fetch, so each byte moves once."""
    extent, count = rows.shape[1], at.type.size
    keys = at.cast(DType.F32)
    order = keys.op("argsort", axes=(0,), k=count, descending=False)
    if extent * count <= _MOST_PAIRS:
        earlier = keys < rows.builder.iota(extent + 1, DType.F32).reshape((-1, 1))
        starts = earlier.cast(DType.F32).reduce("sum", [1], keepdims=False).cast(DType.I32)
    else:
        lengths = scatter(at.full(0, [extent + 1]), at + 1, at.full(1, [count]), 0, "add", drops=True)
        starts = lengths.op("cumsum", axes=(0,))
    base = () if ops.view_chain(rows.node)[0].splat == identity(fold, rows.dtype) else (rows,)
    return terms.op(SEGMENT_FOLDS[fold], order, starts, *base, axis=1)


def _fold_first(data: Value, at: Value, updates: Value, axis: int, fold: str) -> Value:
    """For what no atomic store does. Sorting makes neighbours of each position's updates, which are folded in
    steps that each reach twice as far back. The last of them stores the total.
    """
    extent, count, after = data.shape[axis], at.type.size, data.shape[axis + 1 :]
    at, terms = at.reshape([count]), updates.reshape((*data.shape[:axis], count, *after)).widen()
    if count != 1:
        keys = at.cast(DType.F32) if upper(extent) < 2**24 else at
        order = keys.op("argsort", axes=(0,), k=count, descending=False)
        at, terms = at.op("gather", order, axis=0), terms.op("gather", order, axis=axis)
    for step in (2**power for power in range((upper(count) - 1).bit_length())):
        same = at.op("equal", pad_axis(at, 0, step, 0, -1).slice(0, 0, count))
        earlier = pad_axis(terms, axis, step, 0).slice(axis, 0, count)
        terms = same.reshape((count, *(1,) * len(after))).select(earlier.op(fold, terms), terms)
    last = at.op("equal", pad_axis(at, 0, 0, 1, -1).slice(0, 1, count)).select(extent, at)
    before = data.op("gather", at.op("minimum", extent - 1), axis=axis).widen()
    return scatter(data, last, before.op(fold, terms).cast(data.dtype), axis, drops=True, unique=True)
