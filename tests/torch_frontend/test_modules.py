"""What an exporter to ONNX forgets: torch's own gradients, writes, and the edges of its ops."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch_tools import Module, assert_as_eager, assert_close

import ascforge as af


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def test_gradients_are_those_of_torchs_own_autograd():
    def forward(m, x):
        with torch.no_grad():
            frozen = x.exp()
        m.calls = getattr(m, "calls", 0) + 1
        rounded = x + (x.round() - x).detach()
        return torch.stack(
            [Reverse.apply(x), rounded, frozen * x, F.selu(x), x * m.log_scale.exp()]
        ) + x.norm(dim=1)

    module = Module(forward, log_scale=nn.Parameter(torch.tensor(0.5)))
    x, seed = torch.tensor([[1.0, -2, 2], [0, 0, 0], [0.5, 0, 3]], requires_grad=True), torch.randn(5, 3, 3)
    with torch.inference_mode():
        program = af.compile(module, example_inputs=[x], grad=True)
    outputs = program.run({"x": x, "grad_add_1": seed})
    assert not hasattr(module, "calls")
    module(x).backward(seed)
    assert list(outputs) == ["add_1", "grad_x", "grad_log_scale"]
    assert_close(outputs["grad_x"], x.grad)
    assert_close(outputs["grad_log_scale"], module.log_scale.grad)


def test_a_backward_op_that_we_lack_is_charged_to_the_forward_line():
    class Odd(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: torch.linalg.inv(gradient))

    def forward(m, x):
        return Odd.apply(x.exp()).exp()

    line = forward.__code__.co_firstlineno + 1
    with pytest.raises(af.AscforgeError, match=rf"^test_modules.py:{line}: .*aten\.linalg_inv_ex on float32"):
        af.compile(Module(forward), example_inputs=[torch.ones(2, 2)], grad=True)


def test_buffers_and_inputs_keep_their_writes():
    def forward(m, x, y):
        m.cache[y] = x
        m.steps = m.steps + 1
        x.mul_(2)
        return m.cache.sum(0) * m.steps

    module = Module(forward, cache=torch.ones(4, 16), steps=torch.tensor(0))
    x = torch.randn(1, 16)
    program = af.compile(module, example_inputs=[x, torch.tensor([0])])
    for step in range(3):
        outputs = program.run({"y": np.array([step])} | ({} if step else {"x": x}))
        assert list(outputs) == ["mul_1", "new_cache", "new_steps", "new_x"]
        assert_close(outputs["mul_1"], module(x, torch.tensor([step])))
        assert_close(outputs["new_cache"], module.cache)
    program.reset()
    assert {name: held.max() for name, held in program.state.items()} == {"cache": 1, "steps": 0, "x": 0}


@pytest.mark.parametrize("grad", [False, True])
def test_batch_norm_in_training_mode_uses_the_batch_and_keeps_its_averages(grad):
    module, seed = Module(lambda m, x: m.norm(x), norm=nn.BatchNorm1d(4)), torch.randn(8, 4)
    program = af.compile(module, example_inputs=[seed], grad=grad)
    for _ in range(2):
        x = (torch.randn(8, 4) * 2 + 3).requires_grad_()
        outputs, y = program.run({"x": x} | ({"grad_getitem": seed} if grad else {})), module(x)
        assert list(outputs) == ["getitem", *(["grad_x", "grad_norm.weight", "grad_norm.bias"] * grad)]
        assert_close(outputs["getitem"], y)
        if grad:
            assert_close(outputs["grad_x"], *torch.autograd.grad(y, x, seed))
    for name, buffer in module.named_buffers():
        assert_close(program.state[name], buffer)


def test_batch_norm_without_a_momentum_averages_all_batches():
    module = Module(lambda m, x: m.norm(x), norm=nn.BatchNorm1d(4, momentum=None))
    program = af.compile(module, example_inputs=[torch.ones(8, 4)])
    for x in torch.randn(3, 8, 4):
        assert_close(*program.run({"x": x}, "reference").values(), module(x))
    for name, buffer in module.named_buffers():
        assert_close(program.state[name], buffer)


def test_buffers_that_start_in_one_memory():
    def replace_one(m, x):
        m.a = m.a + x
        return m.a * m.b

    ones = torch.ones(4)
    module = Module(replace_one, a=ones, b=ones)
    program = af.compile(module, example_inputs=[ones])
    assert module.a is module.b
    for x in torch.randn(2, 4):
        assert_close(program.run({"x": x}, "reference")["mul"], module(x))
    with pytest.raises(af.AscforgeError, match="into 'a', which shares its memory with 'b'"):
        af.compile(Module(lambda m, x: m.a.add_(x) * m.b, a=ones[:3], b=ones[1:]), example_inputs=[ones[:3]])


def test_an_assignment_to_data_is_refused_unless_it_changes_nothing():
    def assigning(change):
        def forward(m, x):
            m.total.data = change(m.total.data, x)
            return [m.total * x]

        return Module(forward, total=torch.ones(4))

    x = torch.randn(4)
    with pytest.raises(af.AscforgeError, match=r"test_modules.py:\d+: .* write x.data.copy_"):
        af.compile(assigning(torch.add), example_inputs=[x])
    assert_as_eager(assigning(lambda total, x: total.to(x.dtype)), x)


def test_writes_that_torch_does_not_declare():
    def forward(m, x):
        m.total = m.total + x
        return m.norm(x + m.total)

    module, x = Module(forward, norm=nn.InstanceNorm1d(3, track_running_stats=True)), torch.randn(2, 3, 4)
    module.total = torch.ones(4)
    with pytest.warns(UserWarning, match="every run starts from the same 'total'; register it as a buffer"):
        program = af.compile(module, example_inputs=[x])
    assert_close(program.run({"x": x}, "reference")["instance_norm"], module(x))
    assert_close(program.state["norm.running_var"], module.norm.running_var)


@pytest.mark.filterwarnings("ignore")
def test_an_export_that_lost_a_buffer_says_how_to_keep_it():
    def forward(m, x):
        return m.cache.rows.index_copy_(0, torch.tensor([1]), m.dense(x)) * 2

    def exported(strict):
        module = Module(forward, dense=nn.Linear(4, 4))
        module.register_buffer("rows", torch.zeros(3, 4))
        module.cache = SimpleNamespace(rows=module.rows)
        return torch.export.export(module, (torch.ones(1, 4),), strict=strict)

    with pytest.raises(af.AscforgeError, match=r"exported as a constant; .* strict=True"):
        af.compile(exported(strict=False))
    assert list(af.compile(exported(strict=True)).state) == ["rows"]


def test_the_edges_of_ops():
    def forward(m, x, y):
        far = torch.tensor([-120.0, -95, 0, 120]) + x
        rows, visible = x.expand(1, 2, 5, 4), torch.ones(5, 5).tril().bool() & y
        return [
            F.binary_cross_entropy_with_logits(far, (far < 1).float(), reduction="none"),
            x.masked_scatter(y[:, None], x.flip(0)),
            F.scaled_dot_product_attention(rows, rows, rows, visible),
            F.scaled_dot_product_attention(rows, rows, rows, torch.where(visible, x[:, :1], -torch.inf)),
            x[m.kept] + x[y.sum()],
            torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]),
            torch.view_as_real(torch.view_as_complex(x.reshape(5, 2, 2)) * torch.polar(x[:, :2], x[:, 2:])),
            torch.fft.irfft(torch.fft.rfft(x).abs() * 1j),
        ]

    y = torch.tensor([False, False, True, True, False])
    assert_as_eager(Module(forward, kept=~y), torch.randn(5, 4), y)


def test_a_complex_tensor_without_elements():
    assert_as_eager(Module(lambda _, x: [torch.view_as_real(torch.polar(x[:0], x[:0]))]), torch.ones(2, 3))


def test_recurrent_layers_and_a_transformer_layer():
    parts = {
        "lstm": nn.LSTM(4, 3, bidirectional=True),
        "gru": nn.GRU(4, 3),
        "block": nn.TransformerEncoderLayer(4, 2, 8),
    }
    module = Module(lambda m, x: [m.lstm(x)[0], m.gru(x)[1], m.block(x)], **parts).eval()
    assert_as_eager(module, torch.randn(2, 1, 4), backend="reference")


def test_functions_whose_own_code_reads_values():
    def forward(_, x, y):
        scores = x.log_softmax(-1)[:, None]
        return [
            torch.corrcoef(x),
            x.narrow(0, y[0] - 3, 2),
            torch.nn.functional.gaussian_nll_loss(x, x.flip(0), x.abs()),
            torch.nn.functional.ctc_loss(scores, y[None], y[1:2] + 3, y[2:] + 1),
            torch.linspace(x[0, 0], 4, 5),
        ]

    assert_as_eager(Module(forward), torch.randn(5, 4), torch.tensor([1, 2, 2]), backend="reference")


def test_the_incomplete_gamma_function_on_both_sides_of_its_switch():
    a = torch.tensor([0.01, 0.5, 3, 11.9, 12, 80, 5000])[:, None]
    x = a * torch.tensor([0, 1e-3, 0.4, 0.71, 0.99, 1, 1.05, 1.31, 4, 200, torch.inf])
    assert_as_eager(Module(lambda _, a, x: [torch.igamma(a, x)]), a, x, backend="reference")


def add_up(m, x):
    m.a = m.a + x
    return m.a * m.b


def swap(m, x):
    m.a, m.b = m.b, m.a + x
    return m.a * x


def give_the_last(m, x):
    last, m.a = m.a, x * 2
    return last


def fill_both(m, x):
    y, m.a = m.a * m.b, x * 2
    m.b = m.a
    return y


def spread_and_cast(m, x):
    y = m.a + m.counts
    m.a.copy_(x.sum())
    m.counts.copy_(x * 9)
    return y


@pytest.mark.parametrize("forward", [add_up, swap, give_the_last, fill_both, spread_and_cast])
def test_an_inner_layer_keeps_what_it_assigns_to_its_buffers(forward):
    layer = Module(forward, a=torch.randn(4), b=torch.randn(4), counts=torch.arange(4))
    module = nn.Sequential(layer)
    program = af.compile(module, example_inputs=[torch.ones(4)])
    for x in torch.randn(3, 4):
        assert_close(next(iter(program.run({"input": x}).values())), module(x))


def test_python_state_that_the_next_call_would_read_gives_a_warning():
    def forward(m, x):
        m.seen.append(x)
        m.last = x
        m.table = torch.arange(4) if m.table is None else m.table
        return m.table * (sum(m.seen) if m.remembers else x)

    module = Module(forward, table=None)
    module.seen, module.remembers = [], False
    with warnings.catch_warnings(action="error", category=UserWarning):
        af.compile(module, example_inputs=[torch.zeros(4)])
    module.remembers = True
    with pytest.warns(UserWarning, match="every run starts from the same .*'seen'"):
        af.compile(module, example_inputs=[torch.zeros(4)])
    assert module.seen == [] and module.table is None and not hasattr(module, "last")


def test_a_parameter_keeps_its_hooks_and_its_own_gradient():
    weight = nn.Parameter(torch.randn(4))
    weight.register_hook(lambda gradient: gradient * torch.tensor([0.0, 1, 2, 3]))
    module = Module(lambda m, x: (x * m.a + m.b) * weight, a=weight, b=nn.Parameter(weight.data))
    x, seed = torch.randn(2, 4)
    outputs = af.compile(module, example_inputs=[x], grad=True).run({"x": x, "grad_mul_1": seed})
    module(x).backward(seed)
    assert_close(outputs["grad_a"], module.a.grad)
    assert_close(outputs["grad_b"], module.b.grad)


def test_a_cache_is_written_at_a_scalar_position():
    def forward(m, x):
        m.cache[:, m.step % 3] = x
        m.step += 1
        return m.cache * 2

    module = Module(forward, cache=torch.zeros(2, 3, 4), step=torch.tensor(1))
    program = af.compile(module, example_inputs=[torch.ones(4)])
    for x in torch.randn(3, 4):
        assert_close(program.run({"x": x})["mul"], module(x))


def test_a_layer_that_is_used_twice_has_one_state():
    layer = Module(add_up, a=torch.randn(4), b=torch.randn(4))
    module = nn.Sequential(layer, layer)
    program = af.compile(module, example_inputs=[torch.ones(4)])
    for x in torch.randn(2, 4):
        result, state = program.run({"input": x}, "reference").values()
        assert_close(result, module(x))
        assert_close(state, layer.a)


def test_a_scalar_tensor_picks_a_view():
    def forward(m, x, at):
        y = x * x
        y[:, at] += x[:, 0]
        y[at, [0, 2]] = x[..., at][:2]
        return y.sin()

    module, x, seed = Module(forward), torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    program = af.compile(module, example_inputs=[x, torch.tensor(0)], grad=True)
    result, gradient = program.run({"x": x, "y": torch.tensor(-2), "grad_sin": seed}).values()
    assert_close(result, expected := module(x, torch.tensor(-2)))
    assert_close(gradient, torch.autograd.grad(expected, x, seed)[0])


def test_ops_on_lists_and_on_groups():
    def forward(m, x, ends):
        parts = [x * 2, x[0] + 1]
        torch._foreach_add_(parts, [x, x[1]], alpha=3)
        torch._foreach_addcmul_(parts, parts, parts, [0.5, 2.0])
        pairs = ((x, m.experts), (m.experts, x), (x, x + 1))
        return [*parts, *torch._foreach_norm(parts), *(F.grouped_mm(a, b, offs=ends) for a, b in pairs)]

    module = Module(forward, experts=torch.randn(3, 8, 8))
    assert_as_eager(module, torch.randn(8, 8), torch.tensor([4, 4, 8]).int(), backend="reference")


def test_a_transformer_stack_takes_a_mask_without_a_hint():
    stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0.0), 1, enable_nested_tensor=False)
    module = Module(lambda m, x, mask: [m.stack(x, mask)], stack=stack).eval()
    assert_as_eager(module, torch.randn(3, 4), torch.randn(3, 3), backend="reference")


def test_a_buffer_that_keeps_its_value_is_no_state():
    def forward(m, x):
        m.a, m.b = m.a.detach(), m.b.float()
        return [x * m.a + m.b]

    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_as_eager(Module(forward, a=torch.randn(4), b=torch.randn(4).half()).eval(), torch.randn(4))


def test_a_hook_that_reads_values_is_left_out_with_a_warning():
    norms, layer, x = [], nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)
    layer.weight.register_hook(lambda gradient: norms.append(f"{gradient.norm():.3f}"))
    layer.register_full_backward_hook(lambda _, shares, seeds: norms.append(seeds[0].numpy()))
    with pytest.warns(UserWarning, match="leave out a backward hook of 'Linear', 'weight'"):
        program = af.compile(layer, example_inputs=[x], grad=True)
    outputs = program.run({"input": x, "grad_view": x}, "reference")
    layer(x).backward(x)
    assert_close(outputs["grad_weight"], layer.weight.grad)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_layer_may_be_traced_torchscript():
    layer = torch.jit.trace(nn.Linear(4, 4), x := torch.randn(4))
    assert_as_eager(Module(lambda m, x: [m.layer(x)], layer=layer).eval(), x, backend="reference")
