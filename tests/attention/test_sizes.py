"""Attention in one kernel for a range of batches and lengths, against NumPy."""

import math

import numpy as np
import pytest
from graph_tools import graph_of, normal
from host_tools import needs_compiler
from tile_tools import run

from ascforge.compiler import variants
from ascforge.compiler.frontend.compositions import attention
from ascforge.compiler.passes.attention import form_attention
from ascforge.compiler.pipeline import compile_graph
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.sizes import bind, dim
from ascforge.ir.target import find_target

B, S, P = dim("B", 1, 3), dim("S", 2, 300), dim("P", 0, 700)
FEW = dim("S", 1, 3)
LEAST = float(np.finfo(np.float32).min)


def in_numpy(q, k, v, seen=True):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.where(seen, q.astype(np.float64) @ k.swapaxes(2, 3) / math.sqrt(q.shape[3]), -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights / weights.sum(3, keepdims=True) @ v


def ahead(q, k):
    """How far each key lies after each query, when the last query stands at the last key."""
    queries, keys = q.shape[2], k.shape[2]
    if isinstance(q, np.ndarray):
        return np.arange(keys) - np.arange(keys - queries, keys)[:, None]
    query = q.builder.iota(queries, DType.I32) + q.builder.size(keys - queries, DType.I32)
    return q.builder.iota(keys, DType.I32) - query.reshape((queries, 1))


def windowed(q, k):
    return (ahead(q, k) <= 0) & (ahead(q, k) > -50)


def types(queries, keys, batch=B):
    shapes = {"q": (batch, 4, queries, 24), "k": (batch, 2, keys, 24), "v": (batch, 2, keys, 24)}
    return {name: TensorType(DType.F32, shape) for name, shape in shapes.items()}


CASES = {
    "padded": (
        types(S, S) | {"bias": TensorType(DType.F32, (B, 1, 1, S))},
        lambda q, k, v, bias: attention(q, k, v, bias > -9),
        lambda q, k, v, bias: in_numpy(q, k, v),
    ),
    "causal": (
        types(S, S, 1),
        lambda q, k, v: attention(q, k, v, causal=True),
        lambda q, k, v: in_numpy(q, k, v, ahead(q, k) <= 0),
    ),
    "window after a past": (
        types(S, P + S, 1),
        lambda q, k, v: attention(q, k, v, windowed(q, k)),
        lambda q, k, v: in_numpy(q, k, v, windowed(q, k)),
    ),
    "a static cache": (
        types(FEW, P + 3, 1) | {"at": TensorType(DType.F32, (FEW, 1))},
        lambda q, k, v, at: attention(
            q, k, v, q.builder.iota(P + 3, DType.I32) <= (at * at * 99).cast(DType.I32)
        ),
        lambda q, k, v, at: in_numpy(q, k, v, np.arange(k.shape[2]) <= (at * at * 99).astype(np.int32)),
    ),
    "a few tokens after many": (
        types(FEW, P + FEW, 1),
        lambda q, k, v: attention(q, k, v, ahead(q, k) <= 0),
        lambda q, k, v: in_numpy(q, k, v, ahead(q, k) <= 0),
    ),
    "grouped heads as rows": (
        types(5, P + 5, 1),
        lambda q, k, v: attention(q, k, v, windowed(q, k)),
        lambda q, k, v: in_numpy(q, k, v, windowed(q, k)),
    ),
}


@pytest.mark.parametrize(
    ("name", "target", "backend"),
    [
        *((name, ("a2", "950pr")[number % 2], "sim") for number, name in enumerate(CASES)),
        pytest.param("causal", "a2", "host", marks=needs_compiler),
    ],
)
@pytest.mark.usefixtures("short_search")
def test_one_kernel_serves_every_size(name, target, backend, monkeypatch):
    monkeypatch.setattr(variants, "_MOST_VARIANTS", 2)
    if "rows" in name:
        monkeypatch.setattr("ascforge.compiler.passes.attention._heads_are_better_rows", lambda *_: True)
    inputs, function, oracle = CASES[name]
    chip = find_target(target).limited(None if "few" in name else 4, 65536)
    built = compile_graph(graph_of(function, **inputs), chip).variants
    assert any(x.op == "flash_attention" for k in built.programs[-1].kernels for x in k.reference.nodes)
    for b, s, p in (
        ((1, 2, 0), (3, 300, 700), (2, 17, 1), (1, 129, 311)) if backend == "sim" else [(1, 97, 0)]
    ):
        sizes = {x.name: min({"B": b, "S": s, "P": p}[x.name], x.high) for x in built.dims.values()}
        arrays = {x: normal(*bind(t.shape, sizes), seed=ord(x[0])) for x, t in inputs.items()}
        found = run(built.at(sizes), arrays, backend)["y"]
        np.testing.assert_allclose(found, oracle(**arrays), atol=1e-5)


def corner(q, k):
    return q.builder.const(np.tri(1000, dtype=bool)).slice(0, P, S).slice(1, 0, P + S)


def added(seen, number):
    return seen.select(seen.builder.const(0, DType.F32), number)


@pytest.mark.parametrize(
    ("mask", "band"),
    [
        (windowed, (P - 49, P)),
        (lambda q, k: ~(ahead(q, k) > 0), (None, P)),
        (corner, (None, P)),
        (lambda q, k: added(ahead(q, k) < 1, LEAST), (None, P)),
        (lambda q, k: added(ahead(q, k) < 0, LEAST), (None, None)),  # which may leave the first query blind
        (lambda q, k: added(ahead(q, k) < 0, -math.inf), (None, P - 1)),
        (lambda q, k: ahead(q, k) + ahead(q, k) <= 0, (None, None)),
    ],
)
def test_a_mask_of_positions_becomes_a_band(mask, band):
    graph = graph_of(lambda q, k, v: attention(q, k, v, mask(q, k)), **types(S, P + S))
    (node,) = (x for x in form_attention(graph, find_target("a2")).nodes if x.op == "flash_attention")
    assert node.attrs["band"] == band
    assert any(x.shape[-2:] == (S, P + S) for x in node.inputs) == (band == (None, None))
