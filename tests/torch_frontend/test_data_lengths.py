"""Results whose length depends on the data, and what follows them, against eager PyTorch."""

import pytest
import torch
from torch.nn import functional
from torch_tools import Module, assert_as_eager, assert_close

import ascforge as af
from ascforge.driver.load import load_model
from ascforge.driver.options import Options
from ascforge.driver.torch_backend import compile_graph
from ascforge.ir.lengths import trimmed
from ascforge.runtime.reference import run_graph
from ascforge.testing import assert_matches

X = torch.tensor([[2.0, -1, 0], [2, -1, 0], [-3, 5, 5], [2, -1, 0], [0, 0, 7]])


def routed(_, x):
    """As an expert of a mixture takes its tokens."""
    (chosen,) = torch.where(x[:, 0] > 0)
    return [x.index_add(0, chosen, functional.silu(x[chosen]))]


def test_unique_through_kernels():
    x = torch.tensor([[torch.nan, 1, -torch.inf, 0], [1, torch.nan, 0, 1]])
    assert_as_eager(Module(lambda _, x: x.unique(return_inverse=True, return_counts=True)), x)


def test_each_kind_of_selection():
    def forward(_, x):
        return [
            *x.unique(dim=0, return_inverse=True),
            *x.unique_consecutive(dim=-1, return_counts=True),
            x[x > 0].long().unique(),
            x.nonzero()[-2:] * 2,
            x.masked_select(x[0] < 1).mean(),
        ]

    graph = load_model(Module(forward), Options(), example_inputs=[X]).graph
    outputs = trimmed(graph, run_graph(graph, {"x": X.numpy()}))
    for actual, expected in zip(outputs.values(), forward(None, X), strict=True):
        assert_close(actual, expected)


def test_nothing_is_in_an_empty_selection():
    def forward(_, x):
        return [torch.isin(x, x[x > 0]), torch.isin(x, x[x > 7]), torch.isin(2, x[x > 7], invert=True)]

    graph = load_model(Module(forward), Options(), example_inputs=[X]).graph
    for actual, expected in zip(run_graph(graph, {"x": X.numpy()}).values(), forward(None, X), strict=True):
        assert_close(actual, expected)


def test_one_build_serves_a_range_and_any_count():
    program = af.compile(Module(routed), example_inputs=[X], shapes={"x": [(4, 5), 3]})
    for x in (X, -X.abs(), X[1:]):
        for actual, expected in zip(program.run({"x": x}).values(), routed(None, x), strict=True):
            assert_close(actual, expected)


def test_diff_holds_lengths_and_gradients_against_eager_pytorch():
    assert_matches(torch.export.export(Module(lambda _, x: x[x[:, 0] > 0].exp()), (X,)), grad=True)


def test_repeats_are_held_to_their_stated_bound():
    def forward(_, x, y):
        repeated = x.repeat_interleave(y, 0)
        torch._check(repeated.shape[0] <= 6)
        return repeated

    times = torch.tensor([0, 3, 0, 1, 2])
    program = af.compile(Module(forward), example_inputs=[X, times])
    assert_close(*program.run({"x": X, "y": times}).values(), forward(None, X, times))
    with pytest.raises(af.AscforgeError, match="index 11 is out of range"):
        program.run({"x": X, "y": times + 1})


def test_torch_compile_trains_through_a_selection():
    def function(x):
        return x[x > 0].tanh() * x.masked_select(x > 1).sum()

    torch.compiler.reset()
    compiled = torch.compile(
        function, backend=compile_graph, fullgraph=True, options={"backend": "reference"}
    )
    for x in (X.clone().requires_grad_(), (-X.abs()).requires_grad_()):
        ours, theirs = compiled(x), function(x)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))
