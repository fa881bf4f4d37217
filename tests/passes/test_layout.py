import numpy as np
import pytest
from graph_tools import graph_of, normal, op_names
from product_cases import assert_close, conv

from ascforge.compiler.passes.decompose import decompose
from ascforge.compiler.passes.layout import choose_layouts
from ascforge.ir.graph import Origin
from ascforge.ir.graph_text import format_graph
from ascforge.ir.graph_verify import verify_graph
from ascforge.runtime.reference import run_graph


def laid_out(model, **inputs):
    """The result is held against the original before it is returned."""
    graph = graph_of(model, **inputs)
    result = choose_layouts(decompose(graph))
    verify_graph(result)
    assert_close(run_graph(result, inputs)["y"], run_graph(graph, inputs)["y"])
    return result


def layer(x, outputs=16, groups=1):
    w = normal(outputs, x.shape[1] // groups, *(3,) * (x.rank - 2))
    return conv(x, x.builder.const(w), pads=1, groups=groups)


def prelu(x):
    return x.op("prelu", x.builder.const(normal(x.shape[1], 1, 1)))


def pool(x):
    return x.op("max_pool", sizes=(3, 3), strides=(2, 2), dilations=(1, 1), pads=((1, 1), (1, 1)))


def test_text(golden):
    graph = laid_out(lambda x: layer(pool(prelu(layer(x, 10)))), x=normal(1, 3, 8, 8))
    golden("passes/layout.txt", format_graph(graph) + "\n")


@pytest.mark.parametrize(
    "between",
    [
        prelu,
        pool,
        lambda x: layer(x, 16, groups=16),
        lambda x: layer(x, 32, groups=16) + 1,
        lambda x: x + layer(x),
        lambda x: x.op("concat", prelu(x), axis=1),
        lambda x: x.slice(1, 2, 8),
        lambda x: x.pad([(0, 0), (0, 4), (0, 0), (0, 0)]),
        lambda x: x * x.reduce("mean", [2, 3]).op("sigmoid"),
        lambda x: x.op("softmax", axes=(1,)),
        lambda x: x.op("gather", x.builder.const(np.array([0, 0, 1, 1, 2], np.int32)), axis=2),
        lambda x: prelu(x).reshape((2, 16, 30)),
        lambda x: x.reshape((2, 4, 4, 6, 5)).op("layer_norm", axes=(2, 3, 4), epsilon=1e-5).reshape(x.shape),
    ],
)
def test_only_the_input_is_copied(between):
    graph = laid_out(lambda x: layer(between(layer(x))), x=normal(2, 3, 6, 5))
    assert op_names(graph).count("copy") == 1


def test_attention_reads_its_heads_in_place():
    def scores(q, k):
        q, k = (x.reshape((2, 32, 4, 8)) for x in (q, k))
        return (q.transpose((0, 2, 1, 3)) * 0.5).op("matmul", k.transpose((0, 2, 3, 1)))

    assert "copy" not in op_names(laid_out(scores, q=normal(2, 32, 32), k=normal(2, 32, 32, seed=1)))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.slice(1, 0, 16, 2),
        lambda x: x.slice(0, 31, 32, -1),
        lambda x: x.reshape((32, 4, 8)).transpose((0, 2, 1)).reshape((32, 32)),
    ],
)
def test_views_that_no_pitch_describes_are_copied(view):
    def model(x):
        return view(x).op("matmul", x.builder.const(normal(view(x).shape[1], 16)))

    assert op_names(laid_out(model, x=normal(32, 32)))[-2:] == ["copy", "cube_matmul"]


def test_an_op_with_a_tile_keeps_its_axes():
    def model(x):
        flipped = x.transpose((1, 0))
        with x.builder.at(Origin("exp", "model.py:4", tile=(2, 8))):
            return flipped.op("exp")

    assert op_names(laid_out(model, x=normal(8, 4))) == ["transpose", "exp"]


def random_step(x, rng):
    axis = int(rng.integers(x.rank))
    other = x.builder.const(normal(*(n if rng.random() < 0.5 else 1 for n in x.shape[axis:])))
    indices = x.builder.const(rng.integers(x.shape[axis], size=[(), (3,), (2, 2)][rng.integers(3)]))
    size = min(x.shape[axis], 2)
    steps = [
        lambda: x.transpose(rng.permutation(x.rank)),
        lambda: x.transpose(rng.permutation(x.rank)),
        lambda: x * other + x.reduce("max", [axis]),
        lambda: x.pad(rng.integers(2, size=(x.rank, 2)), 2),
        lambda: x.slice(axis, x.shape[axis] - 1, size, -1),
        lambda: x.op("concat", x + 1, axis=axis),
        lambda: x.reshape((*x.shape[:axis], 1, *x.shape[axis:])).broadcast(
            (*x.shape[:axis], 2, *x.shape[axis:])
        ),
        lambda: x.reshape((*x.shape[:axis], -1, *x.shape[axis + 2 :])),
        lambda: x.reshape((*x.shape[:axis], 2 - x.shape[axis] % 2, -1, *x.shape[axis + 1 :])),
        lambda: x.op("window", axes=(axis,), sizes=(size,), strides=(2,), dilations=(1,)),
        lambda: x.op("gather", indices, axis=axis) if x.rank > 1 else x,
    ]
    return steps[rng.integers(len(steps))]()


def test_random_chains_keep_their_values():
    for seed in range(300):

        def model(x, rng=np.random.default_rng(seed)):  # noqa: B008
            for _ in range(6):
                x = random_step(x, rng)
            return x

        laid_out(model, x=normal(2, 3, 4))


def test_an_upsampling_between_convolutions_stays_channels_last():
    def doubled(x, axis):
        before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
        pairs = x.reshape((*before, 1, *after)).broadcast((*before, 2, *after))
        return pairs.reshape((*before[:-1], -1, *after))

    def model(x):
        return layer(doubled(doubled(layer(x.move_axis(3, 1)), 3), 2)).move_axis(1, 3)

    assert "transpose" not in op_names(laid_out(model, x=normal(2, 4, 4, 16)))
