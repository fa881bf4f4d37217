"""Attention in one kernel, against PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest
from host_tools import needs_compiler

import ascforge as af
from ascforge.compiler.passes import attention as passes
from ascforge.compiler.tiling import attention as tiling
from ascforge.compiler.tiling import attention_operands
from ascforge.testing import assert_matches

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("short_search")

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
TOLERANCES = {"f32": 3e-6, "f16": 2e-3, "bf16": 1.6e-2}
"""Two roundings to the type, of the weights and of a result that lies within about -2 to 2."""
both_chips = pytest.mark.parametrize("target", ["a2", "950pr"])


def draw(dtype, batch, heads, key_heads, queries, keys, depth, value_depth=None):
    rng = np.random.default_rng(keys)
    shapes = [(heads, queries, depth), (key_heads, keys, depth), (key_heads, keys, value_depth or depth)]
    return [rng.standard_normal((batch, *shape)).astype(TYPES[dtype]) for shape in shapes]


def in_torch(q, k, v, mask=None, **options):
    q, k, v = (torch.from_numpy(x.astype(np.float64)) for x in (q, k, v))
    mask = None if mask is None else torch.from_numpy(mask if mask.dtype == bool else mask.astype(np.float64))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options).numpy()


def check(function, arrays, expected, dtype="f32", kernels=1, **options):
    jitted = af.jit(function, **options)
    program = jitted.compile(*arrays)
    assert len(program.kernels) == kernels
    assert "row_sum" in program.kernels[0].source
    np.testing.assert_allclose(jitted(*arrays).astype(np.float64), expected, atol=TOLERANCES[dtype])
    return program


@both_chips
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        ("f32", (2, 2, 2, 37, 53, 40)),
        ("f16", (1, 4, 2, 131, 67, 64, 72)),
        ("bf16", (1, 1, 1, 257, 211, 256)),
        ("bf16", (1, 3, 1, 17, 1201, 80)),
    ],
    ids=str,
)
def test_prime_lengths(dtype, sizes, causal, target):
    arrays = draw(dtype, *sizes)
    expected = in_torch(*arrays, is_causal=causal)
    check(
        lambda q, k, v: af.attention(q, k, v, causal=causal), arrays, expected, dtype, target=target, cores=2
    )


@pytest.mark.parametrize("queries", [193, 224, 256])
def test_a_causal_point_takes_a_short_row_of_blocks_and_a_long_one(queries, monkeypatch):
    monkeypatch.setattr(tiling, "_KEY_SIZES", (64,))
    arrays = draw("f32", 1, 2, 2, queries, queries, 128)
    expected = in_torch(*arrays, is_causal=True)
    program = check(
        lambda q, k, v: af.attention(q, k, v, causal=True), arrays, expected, cores=2, ub_bytes=32768
    )
    assert "other_block" in program.kernels[0].source


@pytest.mark.parametrize("backend", ["sim", pytest.param("host", marks=needs_compiler)])
def test_narrow_forms_on_the_diagonal_and_a_tall_update(backend, monkeypatch):
    monkeypatch.setattr(tiling, "_ROW_SIZES", (64,))
    monkeypatch.setattr(tiling, "_KEY_SIZES", (256,))
    arrays = draw("f16", 1, 1, 1, 499, 499, 64)
    options = {"cores": 2, "ub_bytes": 120_000, "backend": backend}
    function = lambda q, k, v: af.attention(q, k, v, causal=True)  # noqa: E731
    source = check(function, arrays, in_torch(*arrays, is_causal=True), "f16", **options).kernels[0].source
    assert source.count("WholeReduceMax") == 4 and "half_core * 2 + turn" in source


@needs_compiler
@both_chips
@pytest.mark.parametrize("dtype", TYPES)
def test_the_source_runs_on_the_host(dtype, target):
    arrays = draw(dtype, 1, 4, 2, 67, 131, 40)
    expected = in_torch(*arrays, is_causal=True)
    options = {"target": target, "backend": "host", "cores": 4, "ub_bytes": 32768}
    check(lambda q, k, v: af.attention(q, k, v, causal=True), arrays, expected, dtype, **options)


@both_chips
@pytest.mark.parametrize("shape", [(2, 1, 1, 83), (2, 4, 29, 83), (29, 83)], ids=str)
@pytest.mark.parametrize("additive", [False, True])
def test_a_query_that_sees_no_key_gets_zeros(additive, shape, target):
    arrays = draw("f32", 2, 4, 2, 29, 83, 48)
    seen = np.random.default_rng(0).random(shape) < 0.4
    seen[0] = False
    mask = (
        np.where(seen, np.float32(0.5) * np.arange(83, dtype=np.float32) % 3, -np.inf) if additive else seen
    )
    check(af.attention, [*arrays, mask], in_torch(*arrays, mask), target=target)


def test_a_constant_band_is_skipped_and_never_stored(tmp_path):
    arrays = draw("f32", 1, 1, 1, 600, 600, 32)
    ahead = np.arange(600) - np.arange(600)[:, None]
    seen = (ahead > -70) & (ahead <= 3)
    options = {"cores": 2, "ub_bytes": 40960}
    full, expected = af.jit(af.attention, **options).compile(*arrays), in_torch(*arrays, seen)
    added = (np.where(seen, np.float32(0), np.float32(x)) for x in (-np.inf, np.finfo(np.float32).min))
    for mask in (seen, *added):
        program = check(lambda q, k, v: af.attention(q, k, v, mask), arrays, expected, **options)  # noqa: B023
        assert program.kernels[0].moved_bytes < full.kernels[0].moved_bytes / 2
        program.save(tmp_path)
        assert (tmp_path / "weights.bin").stat().st_size == 0


def test_a_constant_mask_with_holes_is_still_applied():
    arrays = draw("f32", 1, 2, 2, 90, 90, 32)
    seen = np.tri(90, dtype=bool) & (np.arange(90) % 7 != 3)
    check(lambda q, k, v: af.attention(q, k, v, seen), arrays, in_torch(*arrays, seen))


@both_chips
@pytest.mark.parametrize(("batch", "kernels"), [(12, 1), (1, 2)])
def test_decode_splits_the_keys_only_if_cores_would_idle(batch, kernels, target):
    arrays = draw("bf16", batch, 8, 2, 1, 1031, 64)
    program = check(af.attention, arrays, in_torch(*arrays), "bf16", kernels, target=target)
    assert program.kernels[0].tile[0] == 4  # the heads of a group are the rows of one product


def cached(queries, lengths, page, causal, mask=None, depth=40):
    """The operands with junk wherever no key lies, and the right answer."""
    batch, most = len(lengths), -(-max(lengths) // page) * page + page
    q, k, v = draw("f32", batch, 4, 2, queries, most, depth)
    key, length = np.arange(most), np.reshape(lengths, (-1, 1, 1, 1))
    seen = key < length - (np.arange(queries)[::-1, None] if causal else 0)
    expected = in_torch(q, k, v, seen if mask is None else seen & mask[..., :most])
    k, v = (np.where(key[:, None] < length, x, np.float32("nan")) for x in (k, v))
    return q, k, v, np.int32(lengths), expected


def in_pages(k, v, lengths, page):
    batch, heads, most, _ = k.shape
    table = np.random.default_rng(1).permutation(batch * most // page).reshape(batch, -1).astype(np.int32)
    caches = [x.reshape(batch, heads, -1, page, x.shape[-1]).swapaxes(1, 2) for x in (k, v)]
    caches = [x.reshape(-1, *x.shape[2:])[table.ravel().argsort()] for x in caches]
    return *caches, np.where(np.arange(0, most, page) < lengths[:, None], table, 10**9).astype(np.int32)


@both_chips
@pytest.mark.parametrize(
    ("queries", "lengths", "kernels"), [(1, [0, 1, 97, 200], 1), (5, [3, 61, 149], 1), (1, [701], 2)]
)
def test_only_the_keys_within_a_length_are_read(queries, lengths, kernels, target):
    *arrays, expected = cached(queries, lengths, 16, causal=True)
    function = lambda q, k, v, n: af.attention(q, k, v, lengths=n, causal=True)  # noqa: E731
    check(function, arrays, expected, kernels=kernels, target=target)


@pytest.mark.parametrize(
    ("target", "backend", "page", "queries", "lengths", "kernels"),
    [
        ("a2", "sim", 16, 1, [0, 1, 97, 200], 1),
        ("950pr", "sim", 24, 3, [2, 61, 149], 1),
        ("a2", "sim", 128, 1, [701], 2),
        pytest.param("a2", "host", 16, 1, [5, 97], 1, marks=needs_compiler),
        pytest.param("950pr", "host", 7, 2, [5, 97], 1, marks=needs_compiler),
    ],
)
def test_only_the_pages_in_use_are_read(target, backend, page, queries, lengths, kernels):
    q, k, v, lengths, expected = cached(queries, lengths, page, causal=True)
    k, v, table = in_pages(k, v, lengths, page)

    def decode(q, k, v, lengths, table):
        return af.attention(q, k, v, causal=True, lengths=lengths, block_table=table)

    check(decode, [q, k, v, lengths, table], expected, kernels=kernels, target=target, backend=backend)
    inputs = {"q": q, "k": k, "v": v, "lengths": lengths, "table": table}
    assert_matches(af.jit(decode, target=target).compile(**inputs), inputs)


@pytest.mark.parametrize(
    ("backend", "page", "depth"),
    [("sim", 0, 64), ("sim", 6, 48), pytest.param("host", 16, 64, marks=needs_compiler)],
)
def test_decode_copies_several_keys_as_one_row(backend, page, depth):
    q, k, v, lengths, expected = cached(1, [601, 256, 3], page or 16, causal=False, depth=depth)
    arrays = [q, lengths, *(in_pages(k, v, lengths, page) if page else (k, v))]
    functions = (
        lambda q, n, k, v: af.attention(q, k, v, lengths=n),
        lambda q, n, k, v, table: af.attention(q, k, v, lengths=n, block_table=table),
    )
    program = check(functions[page > 0], arrays, expected, backend=backend, cores=4)
    assert "++set" in program.kernels[0].source


@both_chips
@pytest.mark.parametrize("kind", ["causal", "window", "mask", "pages"])
def test_a_few_queries_of_the_heads_of_a_group_are_the_rows_of_one_product(kind, target, monkeypatch):
    monkeypatch.setattr(passes, "_heads_are_better_rows", lambda *_: True)
    if kind == "pages":
        q, k, v, lengths, expected = cached(3, [2, 61, 149], 24, causal=True)
        arrays = [q, lengths, *in_pages(k, v, lengths, 24)]
        function = lambda q, n, k, v, t: af.attention(q, k, v, causal=True, lengths=n, block_table=t)  # noqa: E731
    else:
        arrays, behind = draw("f32", 2, 6, 2, 7, 131, 24), np.arange(124, 131)[:, None] - np.arange(131)
        seen = (behind >= 0) & {"causal": True, "window": behind < 19, "mask": behind % 3 != 1}[kind]
        expected, function = in_torch(*arrays, seen), lambda q, k, v: af.attention(q, k, v, seen)
    jitted = af.jit(function, target=target, cores=2, fuse=False)
    np.testing.assert_allclose(jitted(*arrays), expected, atol=TOLERANCES["f32"])
    (kernel,) = (kernel for kernel in jitted.compile(*arrays).kernels if kernel.unit == "mix")
    assert kernel.tile[0] > arrays[0].shape[2]


@pytest.mark.parametrize(
    ("target", "backend", "dtype", "queries", "depths"),
    [
        ("a2", "sim", "f16", 33, (512, 72)),
        ("950pr", "sim", "f32", 1, (48, 5)),
        pytest.param("950pr", "host", "bf16", 19, (32, 24), marks=needs_compiler),
    ],
)
def test_the_cube_reads_the_parts_of_a_concat_where_they_lie(target, backend, dtype, queries, depths):
    q, k, _ = draw(dtype, 2, 1, 1, queries, 77, sum(depths))

    def latent(q, q_rope, k, k_rope):
        keys = af.concat([k, k_rope], -1)
        return af.attention(af.concat([q, q_rope], -1), keys, keys[..., : depths[0]])

    arrays = [part.copy() for x in (q, k) for part in np.split(x, depths[:1], -1)]
    check(latent, arrays, in_torch(q, k, arrays[2]), dtype, target=target, backend=backend)


@pytest.mark.parametrize(
    ("target", "backend"), [("950pr", "sim"), pytest.param("a2", "host", marks=needs_compiler)]
)
def test_gathered_keys_and_values_are_never_stored(target, backend, monkeypatch):
    monkeypatch.setattr(attention_operands, "_SMALLEST_BYTES", 0)
    q, k, v = draw("f16", 3, 2, 2, 21, 150, 40, 24)
    at = np.random.default_rng(0).integers(-900, 900, (3, 2, 211), np.int32)
    k, v = k.reshape(900, -1), v.reshape(900, -1)
    function = lambda q, k, v, at: af.attention(q, af.index_select(k, 0, at), af.index_select(v, 0, at))  # noqa: E731
    check(function, [q, k, v, at], in_torch(q, k[at], v[at]), "f16", target=target, backend=backend, cores=2)


@both_chips
def test_a_quantised_cache_is_widened_block_by_block(target, monkeypatch):
    monkeypatch.setattr(attention_operands, "_SMALLEST_BYTES", 0)
    monkeypatch.setattr(tiling, "_KEY_SIZES", (64,))
    (q, *_), rng = draw("f16", 2, 4, 2, 1, 1, 32), np.random.default_rng(0)
    codes, scales = rng.integers(-128, 128, (2, 203, 2, 64), np.int8), rng.random((2, 203, 2, 1)) / 64
    scales, lengths = scales.astype(np.float16), np.int32([203, 70])

    def decode(q, codes, scales, lengths):
        cache = (codes.cast(af.DT_FP16) * scales).transpose(1, 2)
        return af.attention(q, cache[..., :32], cache[..., 32:], lengths=lengths)

    seen = np.arange(203) < lengths.reshape(2, 1, 1, 1)
    expected = in_torch(q, *np.split((codes * scales).swapaxes(1, 2), 2, -1), seen)
    check(decode, [q, codes, scales, lengths], expected, "f16", target=target, cores=2)


def test_deep_heads_and_many_queries_fit_l1():
    q, k = (af.Tensor([1, heads, 256, 256], af.DT_BF16) for heads in (64, 4))

    @af.jit
    def prefill(q: q, k: k, v: k):
        return af.attention(q, k, v, causal=True)

    assert len(af.compile(prefill, "950pr").kernels) == 1


def test_a_mask_goes_with_lengths():
    mask = np.random.default_rng(2).random((2, 4, 3, 64)) < 0.7
    *arrays, expected = cached(3, [41, 9], 16, causal=False, mask=mask)
    check(lambda q, k, v, n, m: af.attention(q, k, v, m, lengths=n), [*arrays, mask], expected)


@pytest.mark.parametrize(("target", "keys", "kernels"), [("950pr", 19, 1), ("a2", 1100, 2)])
def test_a_query_that_sees_no_key_gets_0_whatever_the_values_hold(target, keys, kernels):
    """As in a row of the batch that is all padding. With many keys, a second kernel joins their parts."""
    q, k, v = draw("f32", 2, 1, 1, 3, keys, 16)
    mask = np.arange(keys) < np.reshape([keys - 2, 0], (2, 1, 1, 1))
    expected = in_torch(q, k, v, mask)
    v[1, 0, :2] = [[np.nan], [np.inf]]
    check(
        lambda q, k, v, m: af.attention(q, k, v, m), [q, k, v, mask], expected, "f32", kernels, target=target
    )


def test_a_page_beyond_the_cache_is_refused():
    q, k, v, lengths, _ = cached(1, [20], 16, causal=False)
    k, v, table = in_pages(k, v, lengths, 16)
    table[0, 1] = len(k)
    decode = af.jit(lambda q, k, v, n, t: af.attention(q, k, v, lengths=n, block_table=t))
    with pytest.raises(af.AscforgeError, match=r"attention.*index"):
        decode(q, k, v, lengths, table)


def test_work_on_the_result_joins_the_kernel():
    arrays = draw("f16", 2, 6, 2, 45, 45, 32)
    expected = in_torch(*arrays).swapaxes(1, 2).reshape(2, 45, -1) / 2
    check(
        lambda q, k, v: af.attention(q, k, v).transpose(1, 2).reshape([2, 45, -1]) / 2,
        arrays,
        expected,
        "f16",
    )


def test_without_room_it_is_spelled_out():
    q, k, v, lengths, expected = cached(2, [20, 7], 16, causal=True)
    jitted = af.jit(lambda q, k, v, n: af.attention(q, k, v, lengths=n, causal=True), ub_bytes=8192)
    np.testing.assert_allclose(jitted(q, k, v, lengths), expected, atol=TOLERANCES["f32"])


@pytest.mark.parametrize("with_lengths", [False, True])
def test_gradients(with_lengths):
    q, k, v = draw("f32", 2, 4, 2, 9, 13, 16)
    lengths = np.int32([13, 5])
    seen = np.arange(13) < lengths.reshape(2, 1, 1, 1)

    def loss(q, k, v):
        result = af.attention(q, k, v, lengths=lengths) if with_lengths else af.attention(q, k, v, seen)
        return (result * result).sum()

    leaves = [torch.from_numpy(x).double().requires_grad_() for x in (q, k, v)]
    result = torch.nn.functional.scaled_dot_product_attention(
        *leaves, torch.from_numpy(seen), enable_gqa=True
    )
    (result * result).sum().backward()
    for ours, leaf in zip(af.grad(loss, (0, 1, 2))(q, k, v), leaves, strict=True):
        np.testing.assert_allclose(ours, leaf.grad.numpy(), atol=5e-5)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((1, 3, 2, 4, 4, 8), {}, "3 heads of queries cannot share 2"),
        ((1, 2, 2, 4, 4, 8), {"mask": np.ones((3, 4), bool)}, r"broadcast to \[1,2,4,4\]"),
        ((2, 2, 2, 4, 4, 8), {"lengths": np.int32([1])}, "lengths is i32.1., and the batch is 2"),
        ((1, 2, 2, 4, 4, 8), {"lengths": np.float32([1])}, "cast it to one of i32, i64"),
        ((1, 2, 2, 4, 4, 8), {"block_table": np.int32([0])}, r"pass \[batch, pages\]"),
    ],
)
def test_refusals(sizes, options, message):
    with pytest.raises(af.AscforgeError, match=message):
        af.jit(lambda q, k, v: af.attention(q, k, v, **options))(*draw("f32", *sizes))
