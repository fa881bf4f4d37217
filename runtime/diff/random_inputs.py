"""Draws inputs that suit a model, judging by what its graph does with each of them."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ascforge.ir import ops
from ascforge.ir.dtypes import Array, DType, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph, Node
from ascforge.ir.loop_nest import LOOKUP_RANGE
from ascforge.ir.ops import Kind
from ascforge.ir.ops.loops import tables_of, with_tables
from ascforge.runtime.diff.interval import float_info
from ascforge.runtime.diff.slabs import slabs
from ascforge.runtime.reference import evaluate_node, interpret

KINDS = ("normal", "zeros", "signed-zeros", "extremes", "infinities", "nan", "small")

_INTEGER_REACH = 100
_PLANTED = 12
"""Few enough special values that most rows of a reduction stay free of them."""
_MASKING_SCALE = 1000
_SMALL = 1e-3
_RANGES = ((0.05, 0.95), (1.05, 3.0), (-0.1, 0.1), (-0.95, -0.05), (10.0, 20.0), (0.001, 0.01))
"""Where a float input is drawn from instead, if normal values leave outputs that are not finite."""
_MOST_RANGED = 6
"""Inputs whose ranges are tried one by one."""


@dataclass
class _Domain:
    below: int | None = None
    """Whole numbers from 0 up to this, as indices and masks are."""
    mask: bool = False
    divisor: bool = False
    positive: bool = False
    within: tuple[float, float] | None = None

    def limit(self, count: int) -> None:
        self.below = min(count, self.below or count)


def draw_inputs(graph: Graph, seed: int, kind: str = "normal") -> dict[str, Array]:
    """The same seed gives the same values. Indices, masks and integer divisors stay valid in every kind."""
    if kind not in KINDS:
        raise AscforgeError(f"there is no input set {kind!r}; use one of {', '.join(KINDS)}")
    needs = {name: _needs(graph, name) for name in graph.inputs}
    for loop in filter(tables_of, graph.nodes):
        for table, most in _greatest_entries(loop).items():
            if table.is_input:
                needs[table.attrs["name"]].limit(most + 1)
    _fit_indices(graph, needs, seed)
    if kind != "zeros":
        needs = _with_finite_outputs(graph, needs, seed)
    return _draw_all(graph, needs, seed, kind)


def _draw_all(
    graph: Graph, needs: Mapping[str, _Domain], seed: int, kind: str = "normal"
) -> dict[str, Array]:
    return {
        name: _draw(node.type, needs[name], kind, np.random.default_rng([seed % 2**64, position]))
        for position, (name, node) in enumerate(graph.inputs.items())
    }


def _greatest_entries(loop: Node) -> dict[Node, int]:
    """For each of a loop's lengths and tables: the last that keeps its blocks whole and in their tensors."""
    most = dict.fromkeys(tables_of(loop), 0)

    def work(table: Node, entry: int) -> tuple[int, int]:
        full = {x: np.broadcast_to(n, x.shape) for x, n in (most | {table: entry}).items()}
        try:
            return with_tables(
                loop, {x: y if x.constant is None else x.constant for x, y in full.items()}
            ).first_work()
        except AscforgeError:
            return -1, -1

    for table in most:
        entries, least = range(int(min(LOOKUP_RANGE[1], table.dtype.extremes[1]))), max(work(table, 0)[0], 0)
        end = bisect.bisect(entries, False, key=lambda n: work(table, n)[0] < least)
        if end == len(entries):  # a length that is cut short wherever it is too long
            end = 1 + bisect.bisect(entries, False, key=lambda n: work(table, n) == work(table, entries[-1]))
        most[table] = max(end - 1, 0)
    return most


def _fit_indices(graph: Graph, needs: Mapping[str, _Domain], seed: int) -> None:
    """The range of an index that goes through arithmetic is unknown: try 0 and 1, then settle for 0."""
    sources = _index_sources(graph)
    feeding = [name for name, node in graph.inputs.items() if node in sources and not needs[name].below]
    for name in feeding:
        needs[name].limit(2)
    if feeding and _losses(graph, needs, seed) is None:
        for name in feeding:
            needs[name].limit(1)


def _with_finite_outputs(graph: Graph, needs: dict[str, _Domain], seed: int) -> dict[str, _Domain]:
    """Tries other ranges for all floats at once, then for each alone, and keeps what leaves most finite."""
    floats = [name for name, node in graph.inputs.items() if node.dtype.is_float and not needs[name].below]
    best = _losses(graph, needs, seed) if floats else None
    groups = [floats, *([name] for name in floats[:_MOST_RANGED] if len(floats) > 1)]
    for group, within in itertools.product(groups, _RANGES):
        if best is None or not best[0]:
            break
        tried = needs | {name: replace(needs[name], within=within) for name in group}
        if (losses := _losses(graph, tried, seed)) and losses < best:
            needs, best = tried, losses
    return needs


def _losses(graph: Graph, needs: Mapping[str, _Domain], seed: int) -> tuple[float, int] | None:
    """On normal inputs, the shares of the outputs that are not finite, and the NaNs on the way to them.

    A sum hides any progress until its last NaN is gone, which is why those count. None if an index is
    out of range.
    """
    lost, nans = 0.0, 0

    def counting(node: Node, operands: list[Array]) -> Array:
        nonlocal nans
        value = evaluate_node(node, operands)
        if operands and node.dtype.is_float:
            nans += int(np.count_nonzero(np.isnan(value)))
        return value

    try:
        for slab in slabs(graph, _draw_all(graph, needs, seed)):
            for name, array in interpret(slab.graph, slab.inputs, counting).items():
                lost += np.count_nonzero(~np.isfinite(array)) / max(graph.outputs[name].type.size, 1)
    except AscforgeError:
        return None
    return lost, nans


def _needs(graph: Graph, name: str) -> _Domain:
    source, needs = graph.inputs[name], _Domain()
    for value, user in _uses(graph, source):
        first, last = user.inputs[0] is value, user.inputs[-1] is value
        if ops.indices_of(user) is value and source.dtype.is_integer:
            needs.limit(user.inputs[0].shape[user.attrs["axis"]])
        elif source.dtype.is_integer and (classes := _one_hot_classes(graph, user)):
            needs.limit(classes)
        elif _uses_as_mask(graph, source, user):
            needs.mask = True
        needs.divisor |= user.op == "reciprocal" or (user.op == "div" and last)
        needs.positive |= first and _wants_positive(graph, user)
    # Token ids that are compared with their padding id are indices still.
    named = source.dtype.is_integer and "mask" in name.lower()
    needs.mask = named or (needs.mask and not needs.below)
    if needs.mask:
        needs.limit(2)
    return needs


def _uses(graph: Graph, source: Node) -> Iterator[tuple[Node, Node]]:
    """Each node that holds the elements of `source`, moved or cast, with each of its users."""
    pending, seen = [source], {source}
    while pending:
        value = pending.pop()
        for user in graph.users(value):
            yield value, user
            moves = ops.lookup(user.op).kind in (Kind.VIEW, Kind.MOVE) or user.op in ("cast", "copy")
            moves |= user.op == "select" and value.dtype.is_integer and _is_guarded(user, value)
            if moves and user not in seen and ops.indices_of(user) is not value:
                seen.add(user)
                pending.append(user)


def _is_guarded(select: Node, value: Node) -> bool:
    """As an index is replaced by a constant inside a branch that is not taken."""
    return all(choice is value or choice.is_constant for choice in select.inputs[1:])


def _one_hot_classes(graph: Graph, user: Node) -> int | None:
    """A one-hot code compares with 0, 1, 2..., perhaps after a select that wraps negative indices."""
    for node in graph.users(user) if user.op == "select" else [user]:
        table = node.inputs[1].constant if node.op == "equal" else None
        if table is not None and table.size > 1 and np.array_equal(table.ravel(), np.arange(table.size)):
            return table.size
    return None


def _uses_as_mask(graph: Graph, source: Node, user: Node) -> bool:
    """A mask is cast to bool, tested against 0 or 1, or turned into a bias by `(1 - mask) * -huge`."""
    if user.op == "cast":
        return user.dtype is DType.BOOL
    if user.op in ("equal", "not_equal"):
        return source.dtype.is_integer and any(_scalar(x) in (0, 1) for x in user.inputs)
    if user.op != "sub" or _scalar(user.inputs[0]) != 1:
        return False
    scales = (_scalar(x) or 0 for later in graph.users(user) if later.op == "mul" for x in later.inputs)
    return source.dtype.is_integer or any(abs(scale) >= _MASKING_SCALE for scale in scales)


def _wants_positive(graph: Graph, user: Node) -> bool:
    if user.op == "add" and (_scalar(user.inputs[1]) or 0) > 0:  # a variance and its epsilon
        return any(ops.lookup(later.op).positive for later in graph.users(user))
    if user.op == "pow":
        exponent = _scalar(user.inputs[1])
        return exponent is None or not exponent.is_integer()
    return ops.lookup(user.op).positive


def _scalar(node: Node) -> float | None:
    return float(node.constant.item()) if node.type.size == 1 and node.constant is not None else None


def _index_sources(graph: Graph) -> set[Node]:
    """Every node from which integer work alone leads to the indices of a gather."""
    sources: set[Node] = set()
    for node in reversed(graph.nodes):
        if indices := ops.indices_of(node):
            sources.add(indices)
        if node in sources:
            sources.update(operand for operand in node.inputs if operand.dtype.is_integer)
    return sources


def _draw(type: TensorType, needs: _Domain, kind: str, rng: np.random.Generator) -> Array:
    if type.dtype is DType.BOOL or needs.below:
        values = _draw_below(needs.below or 2, type, kind, rng)
    elif type.dtype.is_float:
        values = _draw_floats(type, needs, kind, rng)
    else:
        values = _draw_integers(type, needs, kind, rng)
    if needs.divisor and type.dtype.is_integer:
        # -1 is left out as well: dividing the lowest integer by it traps in other runtimes.
        # But it is the only divisor that is an index into a single element.
        only_last = needs.below == 1 and not type.dtype.is_unsigned
        values[(values == 0) | (values == -1)] = -1 if only_last else 1
    values = values.astype(type.dtype.numpy, copy=False).reshape(type.shape)
    if needs.mask and needs.below == 2 and kind != "zeros" and _holds_sequences(type):
        # With nothing to attend to, a softmax is NaN or rounding noise. A causal one sees only the first.
        values[..., 0] = 1
    return values


def _holds_sequences(type: TensorType) -> bool:
    """Of a mask in which 1 keeps a position. In a bool one it may as well hide it."""
    return type.dtype is not DType.BOOL and len(type.shape) > 1 and type.shape[-1] > 1


def _draw_below(count: int, type: TensorType, kind: str, rng: np.random.Generator) -> Array:
    if kind == "zeros":
        return np.zeros(type.size, np.int64)
    count = int(min(count, type.dtype.extremes[1] + 1))
    return _plant(rng.integers(count, size=type.size), [count - 1, 0] if kind == "extremes" else [], rng)


def _draw_integers(type: TensorType, needs: _Domain, kind: str, rng: np.random.Generator) -> Array:
    if kind == "zeros":
        return np.zeros(type.size, np.int64)
    lowest, highest = map(int, type.dtype.extremes)
    low, high = (lowest, highest) if type.dtype.size == 1 else (-_INTEGER_REACH, _INTEGER_REACH)
    values = rng.integers(1 if needs.positive else low, high, type.size, endpoint=True)
    return _plant(values, [highest, lowest] if kind == "extremes" else [], rng)


def _draw_floats(type: TensorType, needs: _Domain, kind: str, rng: np.random.Generator) -> Array:
    if kind == "zeros":
        return np.zeros(type.size, np.float32)
    values = rng.standard_normal(type.size, np.float32)
    if needs.positive or needs.divisor:
        values += np.copysign(np.float32(0.25), values)
    if needs.positive:
        values = np.abs(values)
    if needs.within:
        low, high = needs.within
        values = rng.random(type.size, np.float32) * (high - low) + low
    if kind == "small" and not (needs.within and needs.within[0] > 1):
        values *= _SMALL
    if kind == "signed-zeros":
        return np.where(rng.random(type.size) < 0.5, np.copysign(np.float32(0), values), values)
    info = float_info(type.dtype)
    edges = [float(edge) for edge in (info.max, info.smallest_normal, info.smallest_subnormal)]
    specials = {
        "extremes": [sign * edge for edge in edges for sign in (1, -1)],
        "infinities": [np.inf, -np.inf],
        "nan": [np.nan],
    }
    return _plant(values, specials.get(kind, []), rng)


def _plant(values: Array, specials: Sequence[float], rng: np.random.Generator) -> Array:
    """Scatters special values, the first of them into the last element, where a tail ends."""
    if specials and values.size:
        others = rng.choice(values.size - 1, min(_PLANTED - 1, values.size // 2), replace=False)
        places = np.append(values.size - 1, others).astype(np.int64)
        values[places] = np.resize(np.array(specials, values.dtype), places.size)
    return values
