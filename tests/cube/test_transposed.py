"""A transposed convolution against its definition: each pixel adds its filter into the result."""

import itertools

import numpy as np
import pytest
from graph_tools import graph_of, normal
from product_cases import conv
from program_tools import checked, compiled

from ascforge.compiler.passes.decompose import decompose
from ascforge.ir.errors import AscforgeError
from ascforge.runtime.reference import run_graph


def scattered(x, w, stride, dilation, pads):
    """One axis and one group."""
    margin, (low, high) = 4, pads
    full = (x.shape[2] - 1) * stride + (w.shape[2] - 1) * dilation + 1
    y = np.zeros((len(x), w.shape[1], full + 2 * margin), np.float32)
    with np.errstate(invalid="ignore"):
        for pixel, tap in np.ndindex(x.shape[2], w.shape[2]):
            y[:, :, margin + pixel * stride + tap * dilation] += x[:, :, pixel] @ w[:, :, tap]
    return y[:, :, margin + low : margin + full - high]


def transposed(w, **options):
    return lambda x: conv(x, x.builder.const(w), op="conv_transpose", **options)


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("dilation", [1, 2, 3])
def test_an_infinity_reaches_only_the_outputs_under_its_filter(stride, dilation):
    for extent, size, pads in itertools.product((1, 7), range(1, 7), [(0, 0), (1, -1), (-2, 1), (3, -3)]):
        x, w = normal(2, 2, extent), normal(2, 3, size)
        x[0, 0, extent // 2] = np.inf
        expected = scattered(x, w, stride, dilation, pads)
        graph = graph_of(transposed(w, strides=stride, dilations=dilation, pads=(pads,)), x=x)
        for form in (graph, decompose(graph)):
            np.testing.assert_allclose(run_graph(form, {"x": x})["y"], expected, atol=1e-5)


@pytest.mark.parametrize("target", ["a2", "950pr"])
def test_kernels_keep_a_nan_under_its_filter(target):
    x = normal(1, 8, 6, 6)
    x[0, 3, 2, 4] = np.nan
    model = transposed(normal(8, 5, 3, 3), strides=2, pads=((1, 0), (1, 0)))
    checked(model, target, x=x)
    expected = np.zeros((1, 5, 12, 12), bool)
    expected[:, :, 3:6, 7:10] = True
    assert (np.isnan(run_graph(graph_of(model, x=x), {"x": x})["y"]) == expected).all()


def test_a_nan_among_the_weights_spoils_only_its_phase():
    x, w = normal(1, 2, 5), normal(2, 3, 2)
    w[0, 1, 1] = np.nan
    checked(lambda x, w: conv(x, w, op="conv_transpose", strides=3), x=x, w=w)
    y = run_graph(graph_of(transposed(w, strides=3), x=x), {"x": x})["y"]
    np.testing.assert_allclose(y, scattered(x, w, 3, 1, (0, 0)), atol=1e-5)


@pytest.mark.parametrize(("size", "pads", "products"), [(2, 0, 1), (4, 1, 1), (3, 1, 4)])
def test_phases_with_the_same_taps_share_a_product(size, pads, products):
    model = transposed(normal(16, 16, size, size), strides=2, pads=pads)
    kernels = compiled(model, x=normal(1, 16, 8, 8)).program.kernels
    assert sum(node.op.startswith("cube_") for k in kernels for node in k.reference.nodes) == products


@pytest.mark.parametrize(("size", "stride", "dilation"), [(17, 34, 2), (40, 64, 3), (7, 4, 1)])
def test_many_phases_take_few_products(size, stride, dilation):
    model = transposed(normal(4, 4, size), strides=stride, dilations=dilation, pads=1)
    kernels = checked(model, x=normal(1, 4, 5)).kernels
    assert sum(node.op.startswith("cube_") for k in kernels for node in k.reference.nodes) <= 2


def test_padding_that_crops_everything_is_refused():
    with pytest.raises(AscforgeError, match=r"crops all of a result of \[4\]; pass less"):
        graph_of(transposed(normal(2, 3, 2), strides=2, pads=2), x=normal(1, 2, 2))
