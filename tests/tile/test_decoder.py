"""The products of a decoder layer, with the vector work around them."""

import numpy as np
import pytest
from graph_tools import graph_of, normal
from host_tools import needs_compiler
from program_tools import compiled
from tile_tools import run

from ascforge.compiler.frontend.compositions import attention
from ascforge.compiler.fusion import fuse
from ascforge.compiler.pipeline import compile_graph
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.program import Role
from ascforge.ir.target import find_target
from ascforge.ir.timing import time_program
from ascforge.ir.timing.constants import chip_of

GATE, UP = (normal(200, 320, seed=seed) / 16 for seed in (1, 2))
BIAS = normal(320)


def feed_forward(x, residual):
    total, const = x + residual, x.builder.const
    normed = total / ((total * total).reduce("sum", [1]) / 200).op("sqrt")
    gate = normed.op("matmul", const(GATE)) + const(BIAS)
    return total, gate * gate.op("sigmoid") * normed.op("matmul", const(UP))


@pytest.mark.parametrize(
    ("rows", "target", "backend"),
    [(1, "a2", "sim"), (37, "950pr", "sim"), pytest.param(131, "a2", "host", marks=needs_compiler)],
)
def test_a_residual_a_norm_and_a_gated_pair_are_one_kernel(rows, target, backend, monkeypatch):
    monkeypatch.setattr(fuse, "LAUNCH_WORTH_US", 1e6)
    inputs = {"x": normal(rows, 200), "residual": normal(rows, 200, seed=3)}
    result = compiled(feed_forward, target, **inputs)
    (plan,) = result.fused.plans
    assert plan.program.grid.points > 1
    total = inputs["x"] + inputs["residual"]
    normed = total / np.sqrt((total * total).mean(1, keepdims=True))
    gate = normed @ GATE + BIAS
    outputs = run(result.program, inputs, backend)
    np.testing.assert_array_equal(outputs["y0"], total)
    np.testing.assert_allclose(outputs["y1"], gate / (1 + np.exp(-gate)) * (normed @ UP), atol=1e-4)


def decode_step(width, heads, key_heads, hidden, context, layers):
    """Llama's layers for one token, in bf16, with their caches as state."""
    depth = width // heads

    def linear(x, outputs):
        weight = np.zeros((outputs, x.shape[-1]), DType.BF16.numpy)
        return x.op("matmul", x.builder.const(weight).transpose((1, 0)))

    def norm(x):
        return x.op("rms_norm", axes=(1,), epsilon=1e-5) * x.builder.const(normal(width), DType.BF16)

    def model(x, position, cos, sin, *caches):
        def rotated(x):
            low, high = (x.slice(3, start, depth // 2) for start in (0, depth // 2))
            return x * cos + (-high).op("concat", low, axis=3) * sin

        written, seen = [], x.builder.iota(context, DType.I32) <= position.reshape((1, 1))
        for old in zip(caches[::2], caches[1::2], strict=True):
            q, k, v = (linear(y, n * depth).reshape((1, n, 1, depth)) for y in [norm(x)] for n in counts)
            for cache, new in zip(old, (rotated(k), v), strict=True):
                written.append(cache.op("scatter", position, new, axis=2, drops=False, unique=True))
            x += linear(attention(rotated(q), *written[-2:], seen).reshape((1, width)), width)
            gate, up = (linear(y, hidden) for y in [norm(x)] * 2)
            x += linear(gate * gate.op("sigmoid") * up, width)
        return x, *written

    counts, angles = (heads, key_heads, key_heads), TensorType(DType.BF16, (depth,))
    caches = {f"cache{n}": TensorType(DType.BF16, (1, key_heads, context, depth)) for n in range(2 * layers)}
    inputs = {"x": TensorType(DType.BF16, (1, width)), "position": TensorType(DType.I32, (1,))}
    graph = graph_of(model, **inputs, cos=angles, sin=angles, **caches)
    state = {f"y{number}": name for number, name in enumerate(caches, 1)}
    return compile_graph(graph, find_target("a2"), state=state).program


def test_a_small_layer_takes_at_most_six_launches():
    two, three = (len(decode_step(576, 9, 3, 1536, 256, layers).kernels) for layers in (2, 3))
    assert three - two <= 6


def test_a_layer_of_llama_7b_is_modelled_near_the_rate_of_hbm():
    program = decode_step(4096, 32, 32, 11008, 2048, layers=1)
    nbytes = 2 * 4096 * (4 * 4096 + 3 * 11008 + 2 * 2048)
    assert program.arena_bytes(Role.WEIGHT) < nbytes
    assert (
        sum(time.estimated_us for time in time_program(program))
        <= 1.25 * nbytes / chip_of(program.target).hbm_rate
    )
