"""Modules that are compiled once for ranges of sizes, against eager PyTorch."""

import collections
import types

import pytest
import torch
from torch.nn import functional
from torch_tools import Module, assert_close

import ascforge as af
from ascforge import AscforgeError
from ascforge.compiler.frontend.torch.writes import with_writes_as_results
from ascforge.driver.load import load_model
from ascforge.driver.options import Options
from ascforge.runtime.reference import run_graph


def test_ops_on_free_axes():
    def forward(m, x):
        rows, columns = x.shape
        return [
            x.tril() + torch.arange(2, 2 + columns) * rows**-0.5,
            x[-1, 1::2] + m.table[: columns // 2],
            functional.pad(x, (0, -columns % 4)),
            functional.avg_pool2d(x[None], 3, 2, 1, count_include_pad=False),
            functional.interpolate(x[None], scale_factor=2.0, mode="linear"),
            functional.max_pool1d(x, 3, 2, 1),
            x.var(1).repeat(2).log_softmax(0),
        ]

    module = Module(forward, table=torch.randn(16))
    options = Options.parse(shapes={"x": [(1, 5), (6, 20)]})
    graph = load_model(module, options, example_inputs=[torch.randn(1, 7)]).graph
    for shape in ((1, 6), (4, 13), (5, 20)):
        x = torch.randn(shape)
        outputs = run_graph(graph.at({"x_0": shape[0], "x_1": shape[1]}), {"x": x.numpy()})
        for actual, expected in zip(outputs.values(), module(x), strict=True):
            assert_close(actual, expected)


def test_a_cache_that_another_object_holds_too():
    def forward(_, x):
        cache.rows.index_copy_(0, cache.length + torch.arange(x.shape[0]), x)
        cache.length.add_(x.shape[0])
        return cache.rows * 2

    cache = types.SimpleNamespace(rows=torch.zeros(8, 8), length=torch.tensor(0))
    x = torch.randn(8, 8)
    program = af.compile(Module(forward, **vars(cache)), example_inputs=[x], shapes={"x": [(1, 8), 8]})
    for part in x.split([5, 1, 2]):
        result, *_ = program.run({"x": part}).values()
    assert_close(result, x * 2)
    assert not cache.rows.any()


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda _, x: x + 1 if x.shape[0] != 7 else x, r"traced it for x.shape\[0\] != 7"),
        (lambda _, x: x + 1 if x.shape[0] == 1 else x * 3, "does something else when x_0 is 1"),
        (lambda _, x: x * (1e-3 if x.shape[0] == 1 else 2e-3), "does something else when x_0 is 1"),
        (lambda _, x: x + 1 if x.shape[0] // 4 != 1 else x, "does something else when x_0 is 4"),
        (lambda _, x: x.squeeze() + 1, r"squeeze: .*\(x_0 = 1..9\); fix the axis"),
        (lambda _, x: sum(x), "traced it for 3 alone on axis 0"),
        (lambda _, x: x[-2:] + 1, "slice: .* start the range of x_0 at 2"),
        (lambda _, x: x[:3] + 1, "only for lengths from 3 up; keep the range within those"),
    ],
)
def test_a_branch_on_a_size_is_not_compiled_in(forward, message):
    with pytest.raises(AscforgeError, match=message):
        af.compile(Module(forward), example_inputs=[torch.ones(3, 2)], shapes={"x": [(1, 9), 2]})


def plain_writes(m, x):
    before = m.total * 2
    m.total.add_(x.sum(0)).mul_(0.5)
    return (x + before).relu_() + m.total


def write_under_a_view(m, x):
    view = m.total[None]
    m.total.add_(x.sum(0))
    return x + view


def write_through_an_unmarked_alias(m, x):
    functional.dropout(m.total, training=False).add_(x.sum(0))
    return x + m.total


@pytest.mark.parametrize("forward", [plain_writes, write_under_a_view, write_through_an_unmarked_alias])
def test_writes_are_traced_again_only_where_memory_is_shared(forward):
    module, x = Module(forward, total=torch.randn(2)), torch.randn(3, 2)
    exported = torch.export.export(module, (x,))
    assert (with_writes_as_results(exported) is None) == (forward is not plain_writes)
    program = af.compile(module, example_inputs=[x], shapes={"x": [(2, 4), 2]})
    for rows in (2, 3):
        result, total = program.run({"x": x[:rows]}, "reference").values()
        assert_close(result, module(x[:rows]))
        assert_close(total, module.total)


@pytest.mark.parametrize("is_exported", [False, True])
def test_writes_reach_the_aliases_that_ops_do_not_declare(is_exported):
    def forward(_, x):
        a, b, c, d = (x * factor for factor in (2, 3, 4, 5))
        dropped = functional.dropout(a, training=False)
        a.add_(1)
        functional.dropout(b, training=False)[:, 0] = 7
        torch.einsum("ij->ji", c).add_(1)
        d.type_as(x).mul_(2)
        return dropped, b, c, d

    module, x = Module(forward), torch.randn(3, 2)
    if is_exported:
        program = af.compile(torch.export.export(module, (x,)))
    else:
        program = af.compile(module, example_inputs=[x], shapes={"x": [(3, 4), 2]})
    outputs = program.run({"x": x}, "reference")
    for actual, expected in zip(outputs.values(), module(x), strict=True):
        assert_close(actual, expected)


def test_a_written_dropout_leaves_the_names_of_outputs_alone():
    def forward(_, x):
        return functional.dropout(functional.dropout(x * 2, training=False).add_(x), training=False)

    graph = load_model(Module(forward), Options(), example_inputs=[torch.ones(2)]).graph
    assert list(graph.outputs) == ["clone_1"]


def test_an_input_that_has_the_name_of_a_builtin():
    module, x = torch.nn.Sequential(torch.nn.ReLU()), torch.randn(3, 2)
    program = af.compile(module, example_inputs=[x], shapes={"input": [(1, 4), 2]})
    assert_close(program.run({"input": x}, "reference")["relu"], module(x))


def test_a_field_of_a_named_tuple_has_a_range_under_a_global_max_pool():
    batch = collections.namedtuple("Batch", "rows")
    module = Module(lambda m, x: functional.adaptive_max_pool1d(x.rows, 1))
    program = af.compile(module, example_inputs=[batch(torch.ones(2, 3))], shapes={"x_rows": [2, (1, 9)]})
    for x in (torch.randn(2, 1), torch.randn(2, 9)):
        (result,) = program.run({"x_rows": x}, "reference").values()
        assert_close(result, module(batch(x)))


@pytest.mark.parametrize("pool", [functional.max_pool2d, functional.avg_pool2d])
def test_the_gradient_of_overlapping_windows(pool):
    module, shapes = Module(lambda _, x: pool(x, 3, 2, 1)), {"x": [1, 2, (4, 9), 5]}
    program = af.compile(module, example_inputs=[torch.ones(1, 2, 6, 5)], shapes=shapes, grad=True)
    for height in (4, 9):
        x = torch.randn(1, 2, height, 5, requires_grad=True)
        (y := module(x)).backward(seed := torch.randn_like(y))
        assert_close(program.run({"x": x.detach(), f"grad_{pool.__name__}": seed})["grad_x"], x.grad)
