"""Top-k, as a tournament: each round ranks short groups by counting, and keeps the best k of each."""

from ascforge.compiler.frontend.arrange import align, counting_dtype, positions
from ascforge.compiler.frontend.compositions import gather_elements
from ascforge.ir.dtypes import NUMBERS, DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.ops.moves import pad_axis
from ascforge.ir.ops.schema import common_dtype
from ascforge.ir.value import Value

_SHORTEST_GROUP = 64
_KEPT_ONE_IN = 4


def top_k(x: Value, axis: int, k: int, *, largest: bool) -> list[Value]:
    """The k best along an axis, in order, and their positions. Of equal elements the earlier comes first."""
    common_dtype([x.type], NUMBERS)
    if not 0 <= k <= x.shape[axis]:
        raise AscforgeError(f"k is {k} but axis {axis} of {x.type} has {x.shape[axis]}; ask for at most that")
    rows = x.move_axis(axis, x.rank - 1)
    if not k or not x.type.size:
        found = x.builder.const(0, DType.I32).broadcast((*rows.shape[:-1], k))
    else:
        found = _best(rows.reshape((-1, rows.shape[-1])), k, largest)
        found = found.reshape((*rows.shape[:-1], k))
    values = gather_elements(rows, found, x.rank - 1)
    return [result.move_axis(x.rank - 1, axis) for result in (values, found.cast(DType.I64))]


def _best(rows: Value, k: int, largest: bool) -> Value:
    """The positions of each row's k best, in order. NaN counts as above infinity, as in PyTorch."""
    count, extent = rows.shape
    # Of two equal keys the one with the lower turn wins. Padding takes the turn after all real ones.
    turns = positions(rows, extent, counting_dtype(2 * extent)).broadcast(rows.shape)
    keys = rows.widen() if rows.dtype.size > 1 else rows.cast(DType.F32)
    if rows.dtype.is_float:
        nan = keys.op("isnan")
        keys = nan.select(keys.dtype.extremes[1], keys)
        turns = (~nan if largest else nan).select(turns + extent, turns)
    if not largest:
        keys = -keys if keys.dtype.is_float else ~keys
    group = max(_KEPT_ONE_IN * k, _SHORTEST_GROUP)
    while True:
        left = keys.shape[1]
        groups = -(-left // group)
        size = -(-left // groups)
        spare = groups * size - left
        keys = pad_axis(keys, 1, 0, spare, keys.dtype.extremes[0]).reshape((-1, size))
        turns = pad_axis(turns, 1, 0, spare, 2 * extent).reshape((-1, size))
        keys, turns = (x.reshape((count, groups * k)) for x in _winners(keys, turns, k, 2 * extent))
        if groups == 1:
            return (turns >= extent).select(turns - extent, turns).cast(DType.I32)


def _winners(keys: Value, turns: Value, k: int, last_turn: int) -> list[Value]:
    """The keys and turns of each row's k best. An element's place is the number of rivals that beat it."""
    count, size = keys.shape
    rival_keys, rival_turns = (x.reshape((count, 1, size)) for x in (keys, turns))
    own_keys, own_turns = align(keys, 0, 3), align(turns, 0, 3)
    beaten = (rival_keys > own_keys) | (rival_keys.op("equal", own_keys) & (rival_turns < own_turns))
    places = beaten.cast(DType.F32).reduce("sum", [2]).reshape((count, 1, size))
    taken = places.op("equal", align(positions(keys, k, DType.F32), 0, 2))
    return [
        taken.select(rival_keys, keys.dtype.extremes[0]).reduce("max", [2]),
        taken.select(rival_turns, last_turn).reduce("min", [2]),
    ]
