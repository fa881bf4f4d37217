"""Finds an op's decomposition, and holds those that torch lacks or whose own would read values."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ascforge.compiler.frontend.torch.call import F, find_by_op

aten = torch.ops.aten

_OURS: dict[str, Callable[..., Any]] = {}


def find_decomposition(op: torch._ops.OpOverload) -> Callable[..., Any] | None:
    """Ours, or what eager PyTorch does for a composite op, or what torch's compilers do."""
    if op.name().startswith("aten::_foreach_"):
        return _for_each(op)
    is_composite = op._can_decompose() and not op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU)
    composite = op.decompose if is_composite else None
    found: Callable[..., Any] | None = (
        find_by_op(_OURS, op) or composite or torch._decomp.decomposition_table.get(op)
    )
    return found or getattr(op, "impl_aten", None)  # which an op of prims has


@functools.cache
def _for_each(op: torch._ops.OpOverload) -> Callable[..., Any] | None:
    """An op on lists of tensors is the op of that name on each."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    single = _FOR_ONE.get(name) or getattr(torch, name, None)
    if single is None:
        return None

    def each(*args: Any, **kwargs: Any) -> list[Tensor]:
        count = len(next(x for x in args if isinstance(x, list)))
        return [single(*(x[i] if isinstance(x, list) else x for x in args), **kwargs) for i in range(count)]

    return each


_FOR_ONE: dict[str, Any] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": torch.linalg.vector_norm,
    "zero": torch.zeros_like,
}


def decomposes(*names: str) -> Callable[[F], F]:
    """Named as for `converts`. The function is called as the op is."""

    def declare(function: F) -> F:
        _OURS.update(dict.fromkeys(names, function))
        return function

    return declare


@decomposes("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    blind = (x == -math.inf).all(dim, keepdim=True)
    return x.softmax(dim, dtype).masked_fill(blind, 0)


@decomposes("prims.fmax")
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a >= b) | b.isnan(), a, b)


@decomposes("prims.fmin")
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a <= b) | b.isnan(), a, b)


@decomposes("prims.hypot")
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """The squares themselves could overflow."""
    long, short = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    length = long * (1 + torch.where(long == 0, 0, short / long) ** 2).sqrt()
    return torch.where(a.isinf() | b.isinf(), math.inf, length)


@decomposes("isin.Tensor_Tensor", "isin.Scalar_Tensor")
def isin(x: Any, known: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    """torch's own reads the first of `known`, which is padding if the data leaves it empty."""
    if isinstance(known.numel(), int):
        return torch._decomp.decompositions.isin(x, known, assume_unique=assume_unique, invert=invert)
    found = (known.reshape(-1) == (x[..., None] if isinstance(x, Tensor) else x)).any(-1)
    return ~found if invert else found


@decomposes("diagonal_scatter")
def _diagonal_scatter(x: Tensor, source: Tensor, *diagonal: int, **named: int) -> Tensor:
    targets = torch.arange(x.numel()).reshape(x.shape).diagonal(*diagonal, **named)
    return _put(x, targets, source.to(x.dtype))


@decomposes("logcumsumexp", "_logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Each step folds in the totals from twice as far back."""
    totals = torch.atleast_1d(x).movedim(dim, -1)
    for step in range((totals.shape[-1] - 1).bit_length()):
        totals = totals.logaddexp(aten.constant_pad_nd(totals, [2**step, -(2**step)], -math.inf))
    return totals.movedim(-1, dim).reshape(x.shape)


def _ranked(x: Tensor, dim: int, keepdim: bool, place: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    """The value and the position of one element of each sorted row. `place` picks it from the sorted rows."""
    rows = torch.atleast_1d(x).movedim(dim, -1).sort(stable=True)
    at = place(rows.values)
    picked = (y.gather(-1, at).movedim(-1, dim) for y in rows)
    return tuple(y if keepdim and x.ndim else y.squeeze(dim) for y in picked)


def _everywhere(rows: Tensor, place: int) -> Tensor:
    return torch.full((*rows.shape[:-1], 1), place)


@decomposes("kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _ranked(x, dim, keepdim, lambda rows: _everywhere(rows, k - 1))


@decomposes("median.dim")
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """NaN sorts last, and the first one is the median of its row."""

    def place(rows: Tensor) -> Tensor:
        numbers = (~rows.isnan()).sum(-1, keepdim=True)
        return torch.where(numbers < rows.shape[-1], numbers, (rows.shape[-1] - 1) // 2)

    return _ranked(x, dim, keepdim, place)


@decomposes("nanmedian.dim")
def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _ranked(x, dim, keepdim, lambda rows: ((~rows.isnan()).sum(-1, keepdim=True) - 1).clamp(0) // 2)


@decomposes("median.default")
def _median_of_all(x: Tensor) -> Tensor:
    return _median(x.flatten(), 0)[0] if x.numel() else x.new_full((), math.nan)


@decomposes("nanmedian.default")
def _nanmedian_of_all(x: Tensor) -> Tensor:
    return _nanmedian(x.flatten(), 0)[0] if x.numel() else x.new_full((), math.nan)


@decomposes("mode")
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    """The smallest of the commonest values, at its last position."""

    def place(rows: Tensor) -> Tensor:
        run = (rows[..., None] == rows[..., None, :]).tril().sum(-1)
        return run.argmax(-1, keepdim=True)

    return _ranked(x, dim, keepdim, place)


@decomposes("searchsorted")
def _searchsorted(
    ordered: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Counts the elements that come before, so their order does not matter."""
    x = x[..., None] if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.result_type(ordered, x))
    rows = ordered if ordered.ndim == 1 else ordered[..., None, :]
    before = (rows <= x if right or side == "right" else rows < x) | x.isnan()
    return before.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@decomposes("bucketize")
def _bucketize(x: Tensor | float, boundaries: Tensor, **options: bool) -> Tensor:
    return _searchsorted(boundaries, x, **options)  # type: ignore[arg-type]


@decomposes("histc")
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = x.flatten()
    low, high = (x.min(), x.max()) if min == max and x.numel() else (x.new_full((), n) for n in (min, max))
    low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    places = ((x - low) * bins / (high - low)).floor().clamp(max=bins - 1)
    return ((places == torch.arange(bins)[:, None]) & (x >= low) & (x <= high)).sum(-1, dtype=x.dtype)


def _bin_edges(x: Tensor, bins: int, ends: Sequence[float] | None) -> Tensor:
    spans = ends is None and x.numel()
    low, high = (x.min(), x.max()) if spans else (x.new_full((), end) for end in ends or (0, 1))
    margin = torch.where(low == high, 0.5, 0)
    return torch.lerp(low - margin, high + margin, torch.linspace(0, 1, bins + 1, dtype=x.dtype))


@decomposes("_histogramdd_bin_edges")
def _histogramdd_bin_edges(x: Tensor, bins: Sequence[int], **options: Any) -> list[Tensor]:
    ends = options.get("range")
    return [_bin_edges(x[..., i], count, ends and ends[2 * i : 2 * i + 2]) for i, count in enumerate(bins)]


@decomposes("_histogramdd_from_bin_tensors")
def _histogramdd(
    x: Tensor, edges: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    """The last bin of each axis takes its upper edge too."""
    counts = x.new_ones(math.prod(x.shape[:-1])) if weight is None else weight.flatten()
    volumes = x.new_ones(())
    for axis, along in enumerate(edges):
        at, last = x[..., axis].flatten(), (torch.arange(len(along) - 1) == len(along) - 2)[:, None]
        inside = (at >= along[:-1, None]) & ((at < along[1:, None]) | (last & (at == along[-1])))
        counts, volumes = torch.where(inside, counts[..., None, :], 0), volumes[..., None] * along.diff()
    counts = counts.sum(-1)
    return counts / counts.sum() / volumes if density else counts


@decomposes("_histogramdd_from_bin_cts")
def _histogramdd_of_counts(x: Tensor, bins: Sequence[int], **options: Any) -> Tensor:
    return _histogramdd(x, _histogramdd_bin_edges(x, bins, range=options.pop("range", None)), **options)


@decomposes("histogram")
def _histogram(x: Tensor, bins: Tensor | int = 100, **options: Any) -> tuple[Tensor, Tensor]:
    edges = bins if isinstance(bins, Tensor) else _bin_edges(x, bins, options.pop("range", None))
    return _histogramdd(x[..., None], [edges], **options), edges


@decomposes("take")
def _take(x: Tensor, indices: Tensor) -> Tensor:
    return aten.index(x.flatten(), [indices])


@decomposes("put")
def _put(x: Tensor, indices: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((indices.flatten(),), source.flatten(), accumulate).reshape(x.shape)


@decomposes("index_reduce")
def _index_reduce(x: Tensor, dim: int, indices: Tensor, source: Tensor, how: str, **options: bool) -> Tensor:
    spread = indices.reshape([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)])
    return x.scatter_reduce(dim, spread.expand(source.shape).long(), source, how, **options)


@decomposes("masked_scatter_backward")
def _masked_scatter_backward(gradient: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    """The elements that the mask leaves out go to a spare place at the end."""
    count, mask = math.prod(sizes), mask.expand(gradient.shape).flatten()
    targets = torch.where(mask, mask.cumsum(0) - 1, count)
    return gradient.new_zeros(count + 1).index_put((targets,), gradient.flatten())[:count].reshape(sizes)


def _unpooled(values: Tensor, indices: Tensor, extents: Sequence[int], write: Any) -> Tensor:
    """`indices` count within each plane of `extents`."""
    outer = values.shape[: -len(extents)]
    planes = values.new_zeros((*outer, math.prod(extents)))
    return write(planes, -1, indices.flatten(len(outer)), values.flatten(len(outer))).reshape(
        *outer, *extents
    )


@decomposes("max_unpool2d", "max_unpool3d")
def _max_unpool(x: Tensor, indices: Tensor, extents: Sequence[int], *_: object) -> Tensor:
    return _unpooled(x, indices, extents, torch.scatter)


@decomposes("adaptive_max_pool2d_backward")
def _adaptive_max_pool2d_backward(gradient: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return _unpooled(gradient, indices, x.shape[-2:], torch.scatter_add)


@decomposes("adaptive_max_pool3d_backward")
def _adaptive_max_pool3d_backward(gradient: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return _unpooled(gradient, indices, x.shape[-3:], torch.scatter_add)


@decomposes("_cdist_forward")
def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, -1)


@decomposes("_pdist_forward")
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


@decomposes("_trilinear")
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Tensor:
    """`dims` are the axes that each operand lacks, and then those to sum over."""
    every = range(a.ndim + len(dims[0]))
    labels = [[axis for axis in every if axis not in lacking] for lacking in dims[:4]]
    return torch.einsum(a, labels[0], b, labels[1], c, labels[2], labels[3])


@decomposes("_grouped_mm")
def grouped_mm(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    """`offs` ends each group along an axis of the operand that has no axis for the groups.

    Every group is multiplied at the full length, and masked. Past the last are zeros.
    """
    if bias is not None or out_dtype not in (None, input.dtype):
        raise NotImplementedError("as in eager PyTorch, it takes no bias and keeps its operands' dtype")
    if offs is None:
        return input @ mat2
    at = torch.arange(
        input.shape[0] if mat2.ndim == 3 else mat2.shape[1] if input.ndim == 3 else mat2.shape[0]
    )
    inside = (at >= aten.constant_pad_nd(offs, [1, -1])[:, None]) & (at < offs[:, None])
    rows, columns = inside[:, :, None], inside[:, None]
    if mat2.ndim == 3:
        return (input.where(rows, 0) @ mat2).where(rows, 0).sum(0)
    if input.ndim == 3:
        return (input @ mat2.where(columns, 0)).where(columns, 0).sum(0)
    return input.where(columns, 0) @ mat2.where(rows, 0)


@decomposes("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    """`mode` is 0 for the sum, 1 for the mean and 2 for the maximum. The other results serve the gradient."""
    at = torch.arange(len(indices))
    ends = offsets[1:] if include_last_offset else torch.cat([offsets[1:], offsets.new_full((1,), len(at))])
    inside = (at >= offsets[: len(ends), None]) & (at < ends[:, None]) & (indices != padding)
    rows, sizes = table[indices] if weights is None else table[indices] * weights[:, None], inside.sum(1)
    bags, winners = (at >= offsets[1:, None]).sum(0), sizes
    if mode == 2 and len(at):
        result, places = torch.where(inside[..., None], rows, -math.inf).max(1)
        result, winners = torch.where(sizes[:, None] > 0, result, 0), indices[places]
    else:
        result = torch.where(inside[..., None], rows, 0).sum(1)
    return result / sizes.clamp(1)[:, None] if mode == 1 else result, bags, sizes, winners


@decomposes("_embedding_bag_backward")
def _embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    sizes = sizes[: len(gradient), None]
    if mode == 2 and len(indices):
        table = gradient.new_zeros(rows, gradient.shape[1])
        return table.scatter_add(0, winners, torch.where(sizes > 0, gradient, 0))
    shares = _bag_rows(gradient / sizes.clamp(1) if mode == 1 else gradient, indices, offsets)
    shares = shares if weights is None else shares * weights[:, None]
    return aten.embedding_dense_backward(shares, indices, rows, padding, by_frequency)


@decomposes("_embedding_bag_per_sample_weights_backward")
def _embedding_bag_weights_backward(
    gradient: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, _: Tensor, mode: int, padding: int = -1
) -> Tensor:
    return torch.where(indices == padding, 0, (_bag_rows(gradient, indices, offsets) * table[indices]).sum(1))


def _bag_rows(bags: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """For each index the row of its bag, or zeros if it comes after the last."""
    places = _searchsorted(offsets[1:], torch.arange(len(indices)), right=True)
    return aten.constant_pad_nd(bags, [0, 0, 0, 1])[places]


@decomposes("embedding_renorm")
def _embedding_renorm(table: Tensor, indices: Tensor, max_norm: float, p: float) -> Tensor:
    norms = torch.linalg.vector_norm(table, p, 1, keepdim=True)
    read = (torch.arange(len(table))[:, None] == indices.flatten() % len(table)).any(1, keepdim=True)
    return torch.where(read & (norms > max_norm), table * (max_norm / (norms + 1e-7)), table)


@decomposes("_weight_norm_interface_backward")
def _weight_norm_backward(
    gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, ...]:
    direction = v / norms
    along = (gradient * direction).sum_to_size(g.shape)
    return (g / norms * (gradient - direction * along)).to(v.dtype), along.to(g.dtype)


@decomposes("_cdist_backward")
def _cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    gaps, distances = a[..., None, :] - b[..., None, :, :], distances[..., None]
    if p == math.inf:
        slopes = gaps.sign() * (gaps.abs() == distances)
    else:
        slopes = torch.where(gaps == 0, 0, gaps.sign() * (gaps.abs() / distances) ** (p - 1)) * (p > 0)
    return (slopes * gradient[..., None]).sum(-2)


@decomposes("_pdist_backward")
def _pdist_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    pairs = tuple(torch.triu_indices(len(x), len(x), 1))
    upper = (x.new_zeros(len(x), len(x)).index_put(pairs, y) for y in (gradient, distances))
    gradients, distances = (y + y.T for y in upper)
    return _cdist_backward(gradients, x, x, p, distances)


@decomposes("nonzero_static")
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    flat = _searchsorted((x.flatten() != 0).cumsum(0), torch.arange(size), right=True)[:, None]
    strides = torch.tensor(
        [max(math.prod(x.shape[axis + 1 :]), 1) for axis in range(x.ndim)], dtype=torch.int64
    )
    extents = torch.tensor([max(extent, 1) for extent in x.shape], dtype=torch.int64)
    return torch.where(flat < x.numel(), flat // strides % extents, fill_value)


@decomposes("segment_reduce")
def _segment_reduce(
    x: Tensor,
    how: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
    **_: object,
) -> Tensor:
    bounds = aten.constant_pad_nd(lengths.cumsum(-1), [1, 0]) if lengths is not None else offsets
    assert bounds is not None
    axis, at = axis % x.ndim, torch.arange(x.shape[axis])
    inside = (at >= bounds[..., :-1, None]) & (at < bounds[..., 1:, None])
    inside = inside.reshape(inside.shape + (1,) * (x.ndim - axis - 1))
    neutral, fold = _SEGMENT_FOLDS[how]
    terms = torch.where(inside, x.unsqueeze(axis), neutral).movedim(axis + 1, -1)
    total = fold(aten.constant_pad_nd(terms, [1, 0], neutral if initial is None else initial), -1)
    counts = inside.sum(axis + 1)
    return total / (counts if initial is None else counts.clamp(1)) if how == "mean" else total


_SEGMENT_FOLDS = {
    "max": (-math.inf, torch.amax),
    "mean": (0, torch.sum),
    "min": (math.inf, torch.amin),
    "prod": (1, torch.prod),
    "sum": (0, torch.sum),
}


@decomposes("_transformer_encoder_layer_fwd")
def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    *rest: Any,
) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls without gradients. Any entry of its mask but 0 hides a key."""
    norms, up, down = (rest[:2], rest[2:4]), rest[4:6], rest[6:8]
    mask, mask_type = (*rest[8:], None, None)[:2]
    visible = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0

    def attend(y: Tensor) -> Tensor:
        parts = functional.linear(y, qkv_weight, qkv_bias).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (heads, width // heads)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, visible)
        return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(y: Tensor) -> Tensor:
        return functional.linear(
            (functional.gelu if use_gelu else torch.relu)(functional.linear(y, *up)), *down
        )

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
