"""Torch functions whose own code reads values or takes float64 while it is traced, written again without.

A decomposition comes too late for these, since torch fails before there is an ATen op to decompose.
"""

import itertools
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional
from torch.nn.modules import transformer
from torch.nn.modules.batchnorm import _BatchNorm

from ascforge.compiler.frontend.torch.call import F
from ascforge.compiler.frontend.torch.decompositions import grouped_mm
from ascforge.compiler.frontend.torch.locations import user_line
from ascforge.compiler.frontend.torch.module_state import is_same_view
from ascforge.ir.errors import AscforgeError

_OVERRIDES: dict[object, Callable[..., Any]] = {}
_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_IMPOSSIBLE = -1e30
"""The logarithm of a probability of 0. With -inf, gradients would be NaN."""


class UntracedWriteError(AscforgeError):
    """No export would record the write, so a strict one is not worth trying."""


class _Overrides(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return _OVERRIDES.get(function, function)(*args, **(kwargs or {}))


@contextmanager
def overriding() -> Iterator[None]:
    """While it is entered, the functions below take the place of torch's."""
    with (
        _Overrides(),
        mock.patch.object(_BatchNorm, "forward", _batch_norm),
        mock.patch.object(transformer, "_detect_is_causal_mask", _is_causal),
    ):
        yield


def _is_causal(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """torch's transformer stacks read a mask to see whether they can do without it."""
    return is_causal is True


def _batch_norm(layer: Any, input: Tensor, forward: Any = _BatchNorm.forward) -> Any:
    """Without a momentum, torch's layer turns its count of batches into a Python float."""
    if not (layer.momentum is None and layer.training and layer.track_running_stats):
        return forward(layer, input)
    layer._check_input_dim(input)
    variance, mean = torch.var_mean(input.detach().float(), [0, *range(2, input.ndim)])
    count = layer.num_batches_tracked.add_(1)
    for average, latest in ((layer.running_mean, mean), (layer.running_var, variance)):
        average.add_(((latest - average) / count).to(average.dtype))
    return functional.batch_norm(input, None, None, layer.weight, layer.bias, True, 0.0, layer.eps)


def _overrides(*functions: object) -> Callable[[F], F]:
    """The parameters have torch's names, since a caller may use them."""

    def declare(override: F) -> F:
        _OVERRIDES.update(dict.fromkeys(functions, override))
        return override

    return declare


_overrides(Tensor.data.__get__)(Tensor.detach)
_overrides(torch._grouped_mm)(grouped_mm)  # which torch traces only for bfloat16


@_overrides(torch.equal, Tensor.equal)
def _equal(input: Tensor, other: Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()


@_overrides(torch.allclose, Tensor.allclose)
def _allclose(input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(input, other, *args, **kwargs).all().item()


@_overrides(torch.narrow, Tensor.narrow)
def _narrow(input: Tensor, dim: int, start: Tensor | int, length: int) -> Tensor:
    if not isinstance(start, Tensor):
        return input.narrow(dim, start, length)
    return input.index_select(dim, torch.arange(length) + start + (start < 0) * input.shape[dim])


@_overrides(functional.max_pool1d)
def _max_pool1d(input: Tensor, kernel_size: Any, stride: Any = None, **options: Any) -> Any:
    """torch's own fixes a free length."""
    if isinstance(input.shape[-1], int):
        return functional.max_pool1d(input, kernel_size, stride, **options)

    def pair(first: int, n: Any) -> list[int]:
        return [first, n if isinstance(n, int) else n[0]]

    window, step = pair(1, kernel_size), pair(1, stride or kernel_size)
    padding, dilation = pair(0, options["padding"]), pair(1, options["dilation"])
    return torch.max_pool2d(
        input.unsqueeze(-2), window, step, padding, dilation, options["ceil_mode"]
    ).squeeze(-2)


@_overrides(torch.select, Tensor.select)
def _select(input: Tensor, dim: int, index: Any) -> Tensor:
    return input.select(dim, index.item() if _is_traced_position(index) else index)


@_overrides(Tensor.__getitem__)
def _get_item(tensor: Tensor, index: Any) -> Tensor:
    view, rest = _at_positions(tensor, index)
    return view[rest]


@_overrides(Tensor.__setitem__)
def _set_item(tensor: Tensor, index: Any, value: Any) -> None:
    """A row, as in `cache[:, step] = row`, is written by one op on the whole tensor, which is no view."""
    parts = index if isinstance(index, tuple) else (index,)
    is_advanced = (isinstance(x, Tensor | list | bool) and not _is_traced_position(x) for x in parts)
    if not any(map(_is_traced_position, parts)) or any(is_advanced):
        view, rest = _at_positions(tensor, index)
        view[rest] = value
        return
    block = tensor.new_zeros(tensor[tuple(0 if _is_traced_position(x) else x for x in parts)].shape)
    block[...] = value
    parts = tuple(x[None] if _is_traced_position(x) else x for x in parts)
    tensor[parts] = block.reshape(tensor[parts].shape)


def _at_positions(tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """The view at an index's scalar tensors, whose values torch would read, and the rest of the index."""
    parts = index if isinstance(index, tuple) else (index,)
    if not any(map(_is_traced_position, parts)):
        return tensor, index
    axis, skipped = 0, tensor.ndim - sum(map(_axes_indexed, parts))
    for x in parts:
        if _is_traced_position(x):
            tensor = _select(tensor, axis, x)
        else:
            axis += skipped if x is ... else _axes_indexed(x)
    return tensor, tuple(x for x in parts if not _is_traced_position(x))


def _axes_indexed(x: Any) -> int:
    if x is None or x is ... or isinstance(x, bool):
        return 0
    if getattr(x, "dtype", None) in (torch.bool, torch.uint8, bool):
        return int(x.ndim)
    return 1


def _is_traced_position(x: Any) -> bool:
    return (
        isinstance(x, FakeTensor)
        and x.constant is None
        and not x.ndim
        and x.dtype in (torch.int32, torch.int64)
    )


@_overrides(Tensor.data.__set__)
def _set_data(tensor: Tensor, data: Tensor) -> None:
    """A trace would go on with the old values. `w.data = w.data.to(w.dtype)` changes nothing, and passes."""
    if not is_same_view(tensor, data):
        raise UntracedWriteError(
            "torch does not trace an assignment to .data; write x.data.copy_(y) for x.data = y",
            user_line((frame.filename, frame.lineno) for frame in traceback.extract_stack()),
        )


@_overrides(torch.unique_consecutive, Tensor.unique_consecutive)
def _unique_consecutive(input: Tensor, *flags: Any, dim: int | None = None, **options: bool) -> Any:
    """For a `dim` of -1, torch traces other shapes than it computes."""
    return torch.unique_consecutive(input, *flags, dim=dim and dim % max(input.ndim, 1), **options)


def _spaced_in_f32(start: Any, end: Any, steps: int, dtype: torch.dtype | None) -> Tensor | None:
    """Between ends that are tensors, which torch would take to float64. Whole results do need that."""
    if not any(map(torch.is_tensor, (start, end))) or dtype not in (None, *_NARROW_FLOATS):
        return None
    first, last = (x.float() if torch.is_tensor(x) else torch.scalar_tensor(x) for x in (start, end))
    return torch.lerp(first, last, torch.arange(steps) / max(steps - 1, 1))


@_overrides(torch.linspace)
def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    x = _spaced_in_f32(start, end, steps, options.get("dtype"))
    return torch.linspace(start, end, steps, **options) if x is None else x.to(options.get("dtype"))


@_overrides(torch.logspace)
def _logspace(start: Any, end: Any, steps: int, base: float = 10, **options: Any) -> Tensor:
    x = _spaced_in_f32(start, end, steps, options.get("dtype"))
    return (
        torch.logspace(start, end, steps, base, **options)
        if x is None
        else (base**x).to(options.get("dtype"))
    )


@_overrides(torch.combinations)
def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    table = torch.tensor(list(choose(range(len(input)), r)), dtype=torch.int64)
    return input[table.reshape(-1, r)] if r else input.new_zeros(0)


@_overrides(torch.cov, Tensor.cov)
def _cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    rows = torch.atleast_2d(input if input.is_floating_point() else input.float())
    given = [x for x in (fweights, aweights) if x is not None]
    weights = math.prod(given, start=rows.new_ones(rows.shape[1]))
    total = weights.sum()
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    return (centred @ (centred * weights).T / freedom.clamp(0)).squeeze()


@_overrides(torch.corrcoef, Tensor.corrcoef)
def _corrcoef(input: Tensor) -> Tensor:
    covariance = _cov(input)
    if not covariance.ndim:
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return {"none": torch.clone, "mean": torch.mean, "sum": torch.sum}[reduction](losses)


@_overrides(functional.gaussian_nll_loss)
def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool, eps: float, reduction: str
) -> Tensor:
    """A negative variance, for which torch raises, gives NaN. The gradient ignores `eps`."""
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = var[..., None] if var.ndim < input.ndim else var
    var = torch.where((var >= 0) & (var < eps), var - var.detach() + eps, var)
    constant = math.log(2 * math.pi) if full else 0
    return _reduced((var.log() + (input - target) ** 2 / var + constant) / 2, reduction)


@_overrides(getattr(functional, "linear_cross_entropy", None))
def _linear_cross_entropy(*args: Any, options: object = None, **kwargs: Any) -> Any:
    """The options only say how torch saves memory."""
    return functional.linear_cross_entropy(*args, **kwargs)


@_overrides(functional.ctc_loss)
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    """The forward algorithm, over the labels with a blank before each and after the last."""
    frames, counts = (torch.as_tensor(x).reshape(-1, 1) for x in (input_lengths, target_lengths))
    batch = log_probs.reshape(len(log_probs), len(frames), -1)
    # torch's gradient is that of log_softmax's operand. This term is 0, and adds the difference.
    mass = (batch.exp().sum(-1) * (torch.arange(len(batch)) < frames).T).sum(0)
    places = torch.arange(2 * targets.shape[-1] + 1)
    starts = counts.cumsum(0) - counts if targets.ndim == 1 else torch.arange(len(counts))[:, None]
    starts = starts * (1 if targets.ndim == 1 else targets.shape[1])
    is_label = (places % 2 == 1) & (places < 2 * counts)
    listed = functional.pad(targets.flatten().long(), (1, 0), value=blank)
    labels = listed[torch.where(is_label, starts + places // 2 + 1, 0)]
    may_skip = is_label & (labels != labels.roll(2, 1))
    paths = torch.where(places == 0, 0, _IMPOSSIBLE).to(batch.dtype).expand(labels.shape)
    for time, scores in enumerate(batch.gather(2, labels.expand(len(batch), -1, -1))):
        step, skip = (functional.pad(paths, (n, 0), value=_IMPOSSIBLE)[:, :-n] for n in (1, 2))
        reached = torch.stack([paths, step, skip.where(may_skip, _IMPOSSIBLE)]).logsumexp(0)
        paths = torch.where(time < frames, (reached + scores).clamp(_IMPOSSIBLE), paths)
    is_end = (places == 2 * counts) | (places == 2 * counts - 1)
    losses = mass - mass.detach() - paths.where(is_end, _IMPOSSIBLE).logsumexp(1)
    losses = losses.masked_fill(losses > -_IMPOSSIBLE / 2, 0 if zero_infinity else math.inf)
    losses = losses / counts[:, 0].clamp(1) if reduction == "mean" else losses
    return _reduced(losses.reshape(log_probs.shape[1:-1]), reduction)
