"""For each differentiable op, small functions of it with their input shapes."""

import numpy as np
from graph_tools import graph_of

from ascforge.compiler.frontend.loops import LoopBuilder
from ascforge.compiler.passes.autodiff import differentiate
from ascforge.ir.dtypes import DType, TensorType
from ascforge.ir.graph_text import format_graph
from ascforge.runtime.diff.compare import largest_finite
from ascforge.runtime.diff.random_inputs import draw_inputs


def _op(name, *shapes, **attrs):
    return name, lambda *operands: operands[0].op(name, *operands[1:], **attrs), shapes


def _conv(name, x, w, strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)), groups=1):
    return _op(name, x, w, strides=strides, dilations=dilations, pads=pads, groups=groups)


def _pool(name, sizes, strides, dilations=(1, 1), pads=((0, 0), (0, 0))):
    return _op(name, (2, 3, 9, 8), sizes=sizes, strides=strides, dilations=dilations, pads=pads)


def _gather_known(x):
    return x.op("gather", x.builder.const(np.int64([[4, 0, 4], [-1, 2, 4]])), axis=1)


def _gather_computed(x, at):
    return x.op("gather", (at.op("tanh") * 4).cast(DType.I64), axis=1)


def _scatter(name, at):
    def write(x, new):
        return x.op(name, x.builder.const(np.int64(at)), new, axis=0, drops=False, unique=False)

    return name, write, [(5, 3), (len(at), 3)]


def _scatter_elements(x, new):
    at = x.builder.const(np.int64([[4, 0, 4], [1, 2, 1]]))
    return x.op("scatter_elements", at, new, axis=1, fold="add", drops=False)


def _gather_elements(x):
    return x.op("gather_elements", x.builder.const(np.int64([[4, 0, 4], [1, 2, 1]])), axis=1)


def _cached_attention(q, k, v):
    lengths = q.builder.const(np.int32([6, 4]))
    return q.op("cached_attention", k, v, lengths, paged=False, causal=True, scale=0.4)


def _recurrence(first, x, w):
    loop = LoopBuilder(x.builder)
    trip = loop.serial(x.shape[0])
    row = loop.pick(x, trip)
    return loop.scan([first], lambda state: [(state[0].op("matmul", w) + row).op("tanh")], lambda _: trip)[0]


UNARY = "neg abs exp log sqrt rsqrt reciprocal erf tanh sin cos relu sigmoid copy"
CURVES = "exp2 expm1 log1p log2 log10 erfc tan cosh sinh asinh acosh atanh softplus mish"
BINARY = "add sub mul div maximum minimum pow prelu fmod remainder"
CASES = [
    *(_op(name, (3, 5)) for name in f"{UNARY} {CURVES}".split()),
    *(_op(name, (2, 1, 5), (3, 1)) for name in BINARY.split()),
    *(_op(f"reduce_{kind}", (3, 4, 5), axes=(0, 2)) for kind in ("sum", "mean", "max", "min", "prod")),
    _op("reduce_var", (3, 4, 5), axes=(0, 2), correction=1),
    *(_op(name, (3, 7, 2), axes=(1,)) for name in ("cumsum", "cumprod", "cummax", "cummin")),
    _op("clip", (4, 6, 5), (6, 1), (5,)),
    *(_op("elu", (3, 5), alpha=alpha, width=width) for alpha, width in ((1.5, 1), (-0.75, -0.75))),
    _op("hard_sigmoid", (3, 5), alpha=0.4, beta=0.5),
    *(_op("gelu", (3, 5), approximate=approximate) for approximate in (False, True)),
    *(_op(name, (3, 4, 5), axes=(1,)) for name in ("softmax", "log_softmax")),
    *(_op(name, (3, 4, 5), axes=(1, 2), epsilon=1e-5) for name in ("rms_norm", "layer_norm")),
    ("select", lambda a, b: (a > b).select(a, b), [(3, 5), (5,)]),
    _op("cast", (3, 5), dtype=DType.BF16),
    _op("reshape", (3, 4), shape=(2, 6)),
    _op("transpose", (2, 3, 4), perm=(1, 2, 0)),
    _op("broadcast", (3, 1), shape=(2, 3, 4)),
    _op("slice", (5, 9, 7), starts=(1, 7, 0), steps=(1, -3, 2), shape=(3, 3, 3)),
    _op("window", (9, 8), axes=(1, 0), sizes=(3, 2), strides=(2, 1), dilations=(1, 3)),
    _op("pad", (3, 4), widths=((1, 0), (2, 3)), value=7),
    _op("concat", (3, 2), (3, 5), (3, 1), axis=1),
    ("gather", _gather_known, [(2, 5, 3)]),
    ("gather", _gather_computed, [(2, 5, 3), (2, 6)]),
    ("scatter_elements", _scatter_elements, [(2, 5), (2, 3)]),
    ("gather_elements", _gather_elements, [(2, 5)]),
    _scatter("scatter", [3, 0, 4]),
    *(_scatter(f"scatter_{fold}", [3, 0, 3, 1]) for fold in ("add", "mul", "max", "min")),
    _op("length_of", (3,), of=()),
    _op("matmul", (2, 3, 4), (4, 5)),
    _op("matmul", (2, 1, 3, 4), (3, 4, 5)),
    _conv("conv", (2, 3, 8, 9), (4, 3, 3, 2), pads=((1, 1), (0, 3))),
    _conv("conv", (2, 4, 11, 10), (6, 2, 3, 2), (2, 3), (2, 1), ((1, 0), (0, 0)), groups=2),
    _conv("conv", (2, 3, 8, 8), (3, 1, 3, 3), (2, 2), pads=((1, 1), (1, 1)), groups=3),
    _conv("conv", (2, 34, 6, 5), (4, 17, 3, 2), (2, 1), pads=((1, 1), (0, 1)), groups=2),
    _conv("conv", (2, 3, 9), (4, 3, 3), (2,), (1,), ((1, 1),)),
    _conv("conv_transpose", (2, 3, 5, 4), (3, 2, 3, 3), (2, 2), pads=((1, 0), (1, 0))),
    _conv("conv_transpose", (2, 4, 4, 5), (4, 3, 3, 2), (2, 3), (1, 2), ((1, 0), (0, -1)), groups=2),
    _pool("max_pool", (2, 2), (2, 2)),
    _pool("max_pool", (3, 3), (2, 1), (1, 2), ((1, 1), (0, 1))),
    _pool("sum_pool", (3, 2), (2, 3), pads=((1, 1), (0, 0))),
    _pool("sum_pool", (9, 8), (1, 1)),
    _op(
        "mean_pool", (2, 3, 4, 6), (2, 2), sizes=(2, 3), strides=(2, 3), dilations=(1, 1), pads=((0, 0),) * 2
    ),
    *(_op("reduce_norm", (3, 4, 5), axes=(0, 2), order=order) for order in (1, 2, 3)),
    _op(
        "flash_attention",
        *((2, 5, 4), (2, 6, 4), (2, 6, 3)),
        products=DType.F32,
        steps=(),
        blind="nan",
        dtype=DType.F32,
        band=(-2, 1),
    ),
    ("cached_attention", _cached_attention, [(2, 4, 3, 5), (2, 2, 7, 5), (2, 2, 7, 3)]),
    ("loop", _recurrence, [(2, 3), (4, 2, 3), (3, 3)]),
]
IDS = [name for name, _, _ in CASES]


def case_graph(case):
    _, function, shapes = case
    return graph_of(function, **{f"x{i}": TensorType(DType.F32, shape) for i, shape in enumerate(shapes)})


def assert_gradients_match(graph, run, prepare=lambda array: array):
    """`run` takes the differentiated graph and its inputs. Elements that PyTorch gives as NaN are skipped."""
    from torch_twin import torch_gradients

    both = differentiate(graph)
    inputs = {name: np.asarray(prepare(array)) for name, array in draw_inputs(both, 0).items()}
    outputs = run(both, inputs)
    for name, expected in torch_gradients(graph, inputs).items():
        known = ~np.isnan(expected)
        tolerance = 1e-4 * max(largest_finite(expected), 1)
        message = f"{name} of\n{format_graph(graph)}"
        np.testing.assert_allclose(outputs[name][known], expected[known], 0, tolerance, err_msg=message)
