"""Finds attention, however it is spelled, and makes it one op that never stores its scores."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import networkx as nx

from ascforge.compiler.passes.hidden_keys import find_limit, find_masks, intersect, keeps_matrices
from ascforge.compiler.tiling.strided import resolve
from ascforge.ir import ops
from ascforge.ir.builder import Builder, expanded, rewrite
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.expr import ceil_div
from ascforge.ir.graph import Graph, Node, Origin
from ascforge.ir.ops import view_chain
from ascforge.ir.ops.attention import STATISTICS, Band, Blind, ScoreStep, normalise, part_length
from ascforge.ir.sizes import is_fixed, typical, upper
from ascforge.ir.target import KIB, Target
from ascforge.ir.timing import launch_us
from ascforge.ir.timing.constants import chip_of
from ascforge.ir.value import Value

_LEAST_UB = 32 * KIB
_MOST_DEPTH = 512
_MOST_EXTRAS = 4
"""Within these, the smallest blocks fit."""
_SHORTEST_PART = 256
_BLOCK_ROWS = 128
_LONG_CACHE = 512
"""With fewer keys, working out how many are in use takes as long as reading them all."""


@dataclass
class _Match:
    """From the first product to the node that gives the result."""

    first: Node
    scores: list[Node]
    """The elementwise ops and reshapes between that product and the softmax."""
    softmax: Node
    second: Node
    result: Node
    blind: Blind
    covered: list[Node] = field(default_factory=list)
    """All of its nodes."""


def form_attention(graph: Graph, target: Target, *, across_ops: bool = True) -> Graph:
    """
    %3 = matmul(%0, transpose(%1))
    %4 = select(mask, mul(%3, 0.125), -inf)    ->    %6 = flash_attention(%0, %1, %2, 0.125, band=(None, 0))
    %6 = matmul(softmax(%4), %2)

    Where the target has no room for it, the op is spelled out again.
    """
    while pointwise := _composites_on_scores(graph):
        graph = rewrite(
            graph, lambda _, node, operands: expanded(node, operands) if node in pointwise else None
        )
    found = (_match(graph, node) for node in graph.nodes if node.op == "softmax")
    matches = {
        match.result: match
        for match in filter(None, found)
        if across_ops or match.first.origin is match.second.origin
    }
    new: dict[Node, Value] = {}

    def form(builder: Builder, node: Node, operands: list[Value]) -> Value:
        if node in matches:
            with builder.at(_origin(matches[node])):
                new[node] = _rewrite(matches[node], new)
        elif node.op == "cached_attention":
            new[node] = expanded(node, operands)
        else:
            new[node] = builder.replay(node, operands)
        return new[node]

    def fit(builder: Builder, node: Node, operands: list[Value]) -> Value | None:
        if node.op != "flash_attention":
            return None
        return (
            _fit(operands, dict(node.attrs), target) if _has_room(node, target) else expanded(node, operands)
        )

    if not matches and not any(node.op in ("cached_attention", "flash_attention") for node in graph.nodes):
        return graph
    return rewrite(rewrite(graph, form), fit)


def _origin(match: _Match) -> Origin:
    at = match.covered.index(match.softmax)
    before, after = ([node.origin for node in part] for part in (match.covered[:at], match.covered[at + 1 :]))
    whole = match.softmax.origin.absorbing(before, after)
    return replace(whole, products=(match.first.origin, match.second.origin)) if whole.covers else whole


# Matching


def _composites_on_scores(graph: Graph) -> set[Node]:
    """Those between a matmul and a softmax that work element by element, such as a sigmoid."""
    found: set[Node] = set()
    for softmax in (node for node in graph.nodes if node.op == "softmax"):
        chain = _score_like(softmax.inputs[0], _is_pointwise)
        for first in (node for node in chain if node.op == "matmul"):
            found.update(
                x for x in nx.descendants(graph.dag.subgraph(chain), first) if ops.lookup(x.op).expand
            )
    return found


def _is_primitive_step(node: Node) -> bool:
    schema = ops.lookup(node.op)
    return keeps_matrices(node) or (schema.kind is ops.Kind.ELEMENTWISE and not schema.expand)


def _is_pointwise(node: Node) -> bool:
    if not ops.lookup(node.op).expand or ops.lookup(node.op).tiled_whole:
        return _is_primitive_step(node)
    builder = Builder()
    operands = [builder.input(str(n), x.type, stored=False) for n, x in enumerate(node.inputs)]
    return all(_is_pointwise(x) for x in builder.finish({"": expanded(node, operands)}).nodes if x.inputs)


def _match(graph: Graph, softmax: Node) -> _Match | None:
    rank = softmax.type.rank
    if rank < 2 or softmax.attrs["axes"] != (rank - 1,) or not softmax.type.size:
        return None
    scores, blind_rows = _without_blind_rows(softmax.inputs[0])
    first = next((node for node in _score_like(scores) if node.op == "matmul"), None)
    weights, blind, second = _to_second_product(graph, softmax)
    if first is None or second is None:
        return None
    between = nx.descendants(graph.dag.subgraph(_score_like(scores)), first)
    steps = list(nx.lexicographical_topological_sort(graph.dag.subgraph(between), graph.nodes.index))
    result = second
    if blind_rows:
        result = graph.users(second)[0] if graph.users(second) else second
        if (
            result.op != "select"
            or result.inputs[1].splat != 0
            or result.inputs[::2] != (blind_rows[1], second)
        ):
            return None
        blind = "zero"
    covered = list(dict.fromkeys([first, *steps, *blind_rows, softmax, *weights, second, result]))
    escapes = any(graph.is_output(x) or not set(graph.users(x)) <= set(covered) for x in covered[:-1])
    operands = (*first.inputs, second.inputs[1])
    suits = all(x.dtype.is_float and x.type.size for x in operands) and first.dtype.is_float
    broadcasts = math.prod(second.shape[:-2]) != math.prod(softmax.shape[:-2])
    # With one column the products are vector work.
    if escapes or not suits or broadcasts or 1 in (*first.inputs[1].shape[-2:], second.shape[-1]):
        return None
    if second.inputs[1] in covered or first.inputs[0].dtype is not second.inputs[1].dtype:
        return None
    return _Match(first, steps, softmax, second, result, blind, covered)


def _without_blind_rows(scores: Node) -> tuple[Node, list[Node]]:
    """Looks through `select(max(x) == -inf, 0, x)`, and gives its three nodes too."""
    if scores.op == "select" and scores.inputs[1].splat == 0 and scores.inputs[0].op == "equal":
        blind, _, x = scores.inputs
        peak, least = blind.inputs
        of_rows = peak.op == "reduce_max" and peak.attrs["axes"] == (x.type.rank - 1,)
        if of_rows and peak.inputs[0] is x and least.splat == -math.inf:
            return x, [peak, blind, scores]
    return scores, []


def _score_like(scores: Node, is_step: Callable[[Node], bool] = _is_primitive_step) -> list[Node]:
    """The values of the same size from which the scores are computed element by element, the nearest
    first."""
    found = [scores]
    for node in found:
        if node.inputs and is_step(node):
            alike = (
                x
                for x in node.inputs
                if x.type.size == scores.type.size and x.shape[-2:] == scores.shape[-2:]
            )
            found += [x for x in dict.fromkeys(alike) if x not in found]
    return found


def _to_second_product(graph: Graph, softmax: Node) -> tuple[list[Node], Blind, Node | None]:
    """The casts, reshapes and guards against NaN that the weights pass through, and the matmul after them."""
    passed: list[Node] = []
    node, blind = softmax, False
    while True:
        users = sorted(graph.users(node), key=lambda user: user.op)
        if [user.op for user in users] == ["isnan", "select"] and users[1].inputs[::2] == (users[0], node):
            if users[1].inputs[1].splat != 0:
                break
            blind = True
        elif len(users) != 1:
            break
        elif users[0].op == "matmul" and users[0].inputs[0] is node is not users[0].inputs[1]:
            return passed, "guarded" if blind else "nan", users[0]
        elif not (keeps_matrices(users[0]) or (users[0].op == "cast" and users[0].dtype.is_float)):
            break
        passed += users
        node = users[-1]
    return passed, "nan", None


# Rewriting


def _rewrite(match: _Match, new: Mapping[Node, Value]) -> Value:
    first, second = match.first, match.second
    batch = max((node.shape[:-2] for node in (first, *match.scores, second)), key=len)

    def aligned(x: Value, user: Node) -> Value:
        if x.type.size == 1:
            return x.reshape(())
        x = x.with_rank(user.type.rank)
        if user.shape[:-2] == batch:
            return x
        if math.prod(x.shape[:-2]) == 1:
            return x.reshape((*(1,) * len(batch), *x.shape[-2:]))
        return x.broadcast((*user.shape[:-2], *x.shape[-2:])).reshape((*batch, *x.shape[-2:]))

    (q, q_scale), (k, k_scale) = (_unscaled(new[operand]) for operand in first.inputs)
    band, needless = _find_band(match)
    extras: dict[tuple[Node, Shape], Value] = {}
    for node in match.scores:
        outside = (
            [] if node in needless else [x for x in node.inputs if x is not first and x not in match.scores]
        )
        extras |= {(x, node.shape): aligned(new[x], node) for x in outside}
    limit = _find_length(match, new) if band == (None, None) else None
    numbers = {key: number for number, key in enumerate(extras, 1)}
    given, places, products = list(extras.values()), {first: 0}, first.dtype
    steps: list[ScoreStep] = []
    lengths = {"lengths": len(given)} if limit else {}
    given += [limit] if limit else []
    if (scale := q_scale * k_scale) != 1:
        given.append(q.builder.const(scale, DType.F32))
        steps.append(ScoreStep("mul", (0, len(given))))
        if products is not DType.F32:
            steps.append(ScoreStep("cast", (len(given) + 1,), (("dtype", products),)))
        places[first], products = len(given) + len(steps), DType.F32
    for node in match.scores:
        if node in needless or node.op == "reshape":
            places[node] = next(places[x] for x in node.inputs if x in places)
            continue
        sources = tuple(places[x] if x in places else numbers[x, node.shape] for x in node.inputs)
        steps.append(ScoreStep(node.op, sources, tuple(sorted(node.attrs.items()))))
        places[node] = len(given) + len(steps)
    k = k.move_axis(k.rank - 1, k.rank - 2)
    operands = [aligned(q, first), aligned(k, first), aligned(new[second.inputs[1]], second), *given]
    attrs = {"products": products, "steps": tuple(steps), "blind": match.blind, "dtype": second.dtype}
    return (
        operands[0]
        .op("flash_attention", *operands[1:], **attrs, **lengths, band=band)
        .reshape(match.result.shape)
    )


def _unscaled(x: Value) -> tuple[Value, float]:
    """Exporters scale both the queries and the keys, which would take a copy of each."""
    base, *views = view_chain(x.node)
    factors = (
        [(a, b.splat) for a, b in (base.inputs, base.inputs[::-1]) if b.splat] if base.op == "mul" else []
    )
    if not factors or factors[0][0].shape != base.shape or not 1e-4 < abs(factors[0][1]) <= 1:
        return x, 1
    result = Value(x.builder, factors[0][0])
    for view in views:
        result = x.builder.replay(view, [result])
    return result, factors[0][1]


def _find_band(match: _Match) -> tuple[Band, set[Node]]:
    """The keys that no mask is known to hide, and the steps that do no more than hide the others."""
    inside, needless = {match.first, *match.scores}, set()
    shape = (match.first.shape[-2], match.first.shape[-1])
    varying = [x for node in match.scores for x in node.inputs if x not in inside and x.splat is None]
    bands: list[Band] = []
    for node, mask, hides_where_true in _masking_steps(match):
        options = {"additive": node.op == "add", "finite": len(varying) == 1, "inverted": hides_where_true}
        for found in find_masks(mask, shape, **options):
            if shape[0] != 1 or found.band == (None, None):  # heads may become the rows of a lone query
                bands.append(found.band)
                needless |= {node} if found.is_band else set()
    return intersect(bands), needless


def _find_length(match: _Match, new: Mapping[Node, Value]) -> Value | None:
    """How many keys any query sees, if a mask says so at run time."""
    keys = match.first.shape[-1]
    for _, mask, hides_where_true in _masking_steps(match) if upper(keys) > _LONG_CACHE else ():
        if not hides_where_true and (found := find_limit(mask, keys)):
            bound = new[found[0]].reshape([-1]).op("clip", -1, upper(keys)).cast(DType.I32)
            return bound.reduce("max", [0], keepdims=False) + found[1]
    return None


def _masking_steps(match: _Match) -> Iterator[tuple[Node, Node, bool]]:
    """Back from the softmax, for as long as a score of -inf stays -inf: each step that may hide keys."""
    inside = {match.first, *match.scores}
    node = match.scores[-1] if match.scores else match.first
    while node is not match.first:
        scores, *others = sorted(node.inputs, key=lambda x: x not in inside)
        if not inside.isdisjoint(others):
            return
        if node.op == "add":
            yield node, others[0], False
        elif node.op == "select" and scores is not node.inputs[0] and others[1].splat == -math.inf:
            yield node, others[0], scores is node.inputs[2]
        elif node.op in ("mul", "div"):
            if not 0 < (others[0].splat or 0) < math.inf or (node.op == "div" and scores is node.inputs[1]):
                return
        elif node.op != "reshape" and not (node.op == "cast" and scores.dtype.is_float):
            return
        node = scores


# Fitting the op to the target


def _has_room(node: Node, target: Target) -> bool:
    q, _, v, *extras = node.inputs
    streamed = [x for x in extras if x.type.size != 1]
    # The kernel holds what it loads of these as tiles, which the narrow integers never are.
    plain = all(x.dtype.size != 2 or x.dtype.is_float for x in extras)
    depths = q.shape[-1], v.shape[-1]
    fits = is_fixed(depths) and depths[1] <= _MOST_DEPTH and len(streamed) <= _MOST_EXTRAS
    return fits and plain and target.vector_cores > 1 and target.ub_bytes >= _LEAST_UB


def _fit(operands: list[Value], attrs: dict[str, Any], target: Target) -> Value:
    """Lets grouped heads read their keys in place, and gives the cores enough to share."""
    q, k, v = operands[:3]
    batches = (x.shape[:-2] for x in operands if x.rank == q.rank)
    shape = tuple(max(extents, key=upper) for extents in zip(*batches, strict=True))
    paged = attrs.get("table") is not None
    if paged:
        shape = (q.shape[0], *shape[1:])
    result_shape = (*shape, q.shape[-2], v.shape[-1])
    table = operands[3 + attrs["table"]] if paged else None
    if paged and (pages := resolve(k.node)) and pages.strides[-1] != 1:  # a page is loaded key by key
        operands[1] = k = k.op("copy")

    def each(change: Callable[[Value], Value], of_keys: Callable[[Value], Value] | None = None) -> None:
        for number, x in enumerate(operands):
            if x is not table and x.rank:
                operands[number] = (of_keys if of_keys and number in (1, 2) else change)(x)

    if shape and is_fixed(shape[-1]) and None in (resolve(k.node), resolve(v.node)):
        heads = shape[-1]
        for group in (size for size in range(2, heads) if heads % size == 0):
            if all(resolve(_split_heads(x, group).node) for x in (k, v)):
                each(partial(_split_heads, group=group))
                shape = (*shape[:-1], heads // group, group)
                break
    last = len(shape) - 1
    shares_keys = shape and operands[0].shape[-3] != 1 and all(_is_shared(x, last) for x in operands[1:3])
    keys = typical(operands[2].shape[-2] * (table.shape[1] if table else 1))
    group, queries = 1, q.shape[-2]
    if shares_keys and not (paged and last == 0) and _heads_are_better_rows(shape, q, v, keys, target):
        group, shape = shape[-1], (*shape[:-1], 1)
        each(lambda x: _heads_as_rows(x, group, queries), lambda x: x.slice(last, 0, 1))
        if attrs.get("band", (None, None)) != (None, None):
            attrs["group"] = group
    points = typical(math.prod(shape) * ceil_div(operands[0].shape[-2], _BLOCK_ROWS))
    parts = min(target.cube_cores // points, keys // _SHORTEST_PART)
    low, high = typical(attrs.get("band", (None, None)))
    # A band is worth splitting only where nearly all keys lie within it, as for a few tokens after many.
    wide = low is None and (high is None or attrs.get("lengths") is not None or 2 * high >= keys)
    if parts < 2 or not wide:
        result = operands[0].op("flash_attention", *operands[1:], **attrs)
    else:
        parts = ceil_div(keys, part_length(keys, parts))
        shares = operands[0].op("flash_attention", *operands[1:], **attrs, parts=parts)
        result = _join_parts(shares, attrs["blind"]).cast(attrs["dtype"])
    if group != 1 and queries != 1:
        result = result.reshape((*shape[:-1], queries, group, -1)).move_axis(last, last + 1)
    return result.reshape(result_shape)


def _heads_are_better_rows(batch: Shape, q: Value, v: Value, keys: int, target: Target) -> bool:
    """Whether the heads that share their keys should be the rows of one product, which loads those once.

    With several queries to a head, that may take a kernel to reorder the queries and one for the result.
    """
    group, queries = batch[-1], q.shape[-2]
    if queries == 1 or not is_fixed((group, queries)):
        return queries == 1
    spared = group * ceil_div(queries, _BLOCK_ROWS) - ceil_div(group * queries, _BLOCK_ROWS)
    row_bytes = (q.shape[-1] + v.shape[-1]) * q.dtype.size * typical(math.prod(batch[:-1]))
    gain_us = (spared * keys - 2 * group * queries) * row_bytes / chip_of(target).l2_rate
    return gain_us > 2 * launch_us(target, "vector", target.vector_cores)


def _heads_as_rows(x: Value, group: int, queries: int) -> Value:
    """[..., group, queries, columns] as [..., 1, queries * group, columns], if it varies along either."""
    *outer, heads, rows, columns = x.shape
    if heads == rows == 1:
        return x
    by_query = x.broadcast((*outer, group, queries, columns)).move_axis(x.rank - 3, x.rank - 2)
    return by_query.reshape((*outer, 1, queries * group, columns))


def _split_heads(x: Value, group: int) -> Value:
    *outer, heads, rows, columns = x.shape
    return x.reshape((*outer, *((heads // group, group) if heads != 1 else (1, 1)), rows, columns))


def _is_shared(x: Value, axis: int) -> bool:
    strided = resolve(x.node)
    return x.shape[axis] == 1 or (strided is not None and strided.strides[axis] == 0)


def _join_parts(shares: Value, blind: Blind) -> Value:
    last, depth = shares.rank - 1, shares.shape[-1] - STATISTICS
    sums, peak, total = (shares.slice(last, *part) for part in ((0, depth), (depth, 1), (depth + 1, 1)))
    weights = (peak - peak.reduce("max", [last - 2])).op("exp")
    return normalise(
        (sums * weights).reduce("sum", [last - 2]), (total * weights).reduce("sum", [last - 2]), blind
    )
