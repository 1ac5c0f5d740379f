"""The flash-attn functions, against dense attention on one sequence at a time."""

import inspect
import itertools
import math

import pytest
import torch
from torch.nn import attention as torch_attention
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode

from longattn.compat import flash_attn as fa
from longattn.compat.flash_attn import bert_padding

NAN = math.nan
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.4, "softcap": 2.0},
    "window": {"window_size": (5, 2), "alibi_slopes": (4,)},
    "own-slopes": {"causal": True, "window_size": (20, 9), "alibi_slopes": (3, 4)},
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=OPTIONS)
def options(request):
    chosen = OPTIONS[request.param]
    return {name: torch.rand(x) if name == "alibi_slopes" else x for name, x in chosen.items()}


def dense(sequence, q, k, v, options):
    """Take (length, heads, size), and return the output and the (heads, queries) log-sum-exp."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scale = options.get("softmax_scale", q.shape[2] ** -0.5)
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if (slopes := options.get("alibi_slopes")) is not None:
        slopes = slopes[sequence] if slopes.dim() == 2 else slopes
        scores = scores - slopes[:, None, None] * ahead.abs()
    left, right = (math.inf if x < 0 else x for x in options.get("window_size", (-1, -1)))
    seen = (ahead >= -left) & (ahead <= (0 if options.get("causal") else right))
    scores = scores.masked_fill(~seen, -1e30)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(2) * seen, v)
    return out, scores.logsumexp(2).masked_fill(~seen.any(1), math.inf)


def dense_packed(q, k, v, cu_q, cu_k, options):
    bounds = zip(*(itertools.pairwise(x.tolist()) for x in (cu_q, cu_k)), strict=True)
    each = [dense(n, q[a:b], k[c:d], v[c:d], options) for n, ((a, b), (c, d)) in enumerate(bounds)]
    return torch.cat([x[0] for x in each]), torch.cat([x[1] for x in each], 1)


def on(device, values):
    if isinstance(values, dict):
        return dict(zip(values, on(device, values.values()), strict=True))
    return [x.detach().to(device, copy=True) if torch.is_tensor(x) else x for x in values]


def close(got, wanted, bound=2e-5):
    got, wanted = ([x.detach().cpu().double() for x in each] for each in (got, wanted))
    torch.testing.assert_close(got, wanted, atol=bound, rtol=bound, equal_nan=True)


def with_gradients(results, inputs):
    slope = torch.randn(results[0].shape, generator=torch.Generator().manual_seed(1))
    return (*results[:2], *torch.autograd.grad(results[0], inputs, slope.to(results[0])))


def learning(tensors):
    return [x.requires_grad_() for x in tensors]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def packed(queries=(19, 1, 30), keys=(7, 40, 30)):
    inputs = [torch.randn(sum(n), heads, 16) for n, heads in ((queries, 4), (keys, 2), (keys, 2))]
    return inputs, [ints(0, *itertools.accumulate(x)) for x in (queries, keys)]


@pytest.mark.parametrize(("queries", "keys"), [(9, 30), (30, 9)])
def test_a_batch(device, options, queries, keys):
    inputs = [torch.randn(3, n, heads, 16) for n, heads in ((queries, 4), (keys, 2), (keys, 2))]
    own = learning(on(device, inputs))
    got = fa.flash_attn_func(*own, **on(device, options), return_attn_probs=True)
    each = [dense(n, *(x[n] for x in learning(inputs)), options) for n in range(3)]
    wanted = [torch.stack(x) for x in zip(*each, strict=True)]
    close(with_gradients(got, own), with_gradients(wanted, inputs))
    assert got[0].is_contiguous()


@pytest.mark.parametrize("lengths", [(), ((0, 5, 3), (4, 0, 6))], ids=["ragged", "some-empty"])
def test_each_packed_sequence_is_aligned_to_its_own_end(device, no_waiting, options, lengths):
    inputs, bounds = packed(*lengths)
    own, own_bounds, given = learning(on(device, inputs)), on(device, bounds), on(device, options)
    with no_waiting():
        got = fa.flash_attn_varlen_func(*own, *own_bounds, 30, 40, **given, return_attn_probs=True)
    wanted = dense_packed(*learning(inputs), *bounds, options)
    close(with_gradients(got, own), with_gradients(wanted, inputs))


def test_a_few_packed_queries_meet_only_their_own_keys(device, options):
    inputs, bounds = packed((1, 3, 2))
    inputs[2][:7] = NAN
    got = fa.flash_attn_varlen_func(*on(device, (*inputs, *bounds)), 3, 40, **on(device, options))
    close([got[1:]], [dense_packed(*inputs, *bounds, options)[0][1:]])


def test_tokens_after_the_last_sequence_give_zeros(options):
    inputs, bounds = packed()
    longer = [torch.cat([x, torch.randn_like(x[:3])]) for x in inputs]
    got = fa.flash_attn_varlen_func(*longer, *bounds, 30, 40, **options)
    close([got[:-3], got[-3:]], [dense_packed(*inputs, *bounds, options)[0], torch.zeros(3, 4, 16)])


def test_the_stacked_forms_pass_every_option_on():
    qkv, bounds = torch.randn(2, 20, 3, 4, 8), ints(0, 20, 40)
    flat, rest = qkv.flatten(0, 1), (0.3, 0.5, True, (6, -1), 3.0, torch.rand(4), True, True)
    calls = [
        (fa.flash_attn_func, *qkv.unbind(2)),
        (fa.flash_attn_kvpacked_func, qkv[:, :, 0], qkv[:, :, 1:]),
        (fa.flash_attn_qkvpacked_func, qkv),
        (fa.flash_attn_varlen_func, *flat.unbind(1), bounds, bounds, 20, 20),
        (fa.flash_attn_varlen_kvpacked_func, flat[:, 0], flat[:, 1:], bounds, bounds, 20, 20),
        (fa.flash_attn_varlen_qkvpacked_func, flat, bounds, 20),
    ]
    names = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic"
    results = []
    for function, *arguments in calls:
        torch.manual_seed(0)
        results.append(function(*arguments, *rest))
        assert names in " ".join(inspect.signature(function).parameters)
    for n in 1, 2, 4, 5:
        close(results[n], results[n // 3 * 3], 0)


def test_dropout_drops_weights_at_its_rate():
    q, v = torch.zeros(1, 64, 2, 64), torch.eye(64)[None, :, None].expand(-1, -1, 2, -1)
    bounds = ints(0, 64)
    packed_out = fa.flash_attn_varlen_func(q[0], q[0], v[0], bounds, bounds, 64, 64, 0.25)
    for out in fa.flash_attn_func(q, q, v, 0.25), packed_out:
        assert abs((out == 0).float().mean() - 0.25) < 0.02
        assert torch.allclose(out[out != 0], torch.tensor(1 / 48))


def turned(x, cos, sin, positions, interleaved):
    x, pairs = x.double().clone(), cos.shape[1]
    real = torch.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    angles = torch.complex(cos.double(), sin.double())[positions, None]
    product = torch.complex(x[..., real], x[..., imaginary]) * angles
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


def stored(kind, sequences):
    """Return a cache that holds (3, 48, 2, heads, size) keys and values, and how to find them."""
    if "pages" not in kind:
        rows = ints(4, 0, 2) if kind == "rows" else ints(0, 1, 2)
        cache = torch.full((5, *sequences.shape[1:]), NAN).to(sequences)
        cache[rows] = sequences
        return cache.unbind(2), {"cache_batch_idx": rows} if kind == "rows" else {}
    table, cache = torch.randperm(11)[:9].view(3, 3), torch.full((11, 16, 2, 2, 16), NAN)
    cache = cache.to(sequences)
    cache[table] = sequences.unflatten(1, (3, 16))
    keys, values = cache.unbind(2)
    if kind == "pages-heads-first":
        keys, values = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (keys, values))
    if kind == "pages-unalike":
        keys, values = keys.contiguous(), values.transpose(0, 1).contiguous().transpose(0, 1)
    return (keys, values), {"block_table": table.int()}


KINDS = ["level", "ragged", "rows", "pages", "pages-heads-first", "pages-unalike"]


@pytest.mark.parametrize("queries", [2, 19])  # Few read pages in place, and many copy them.
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_on_a_cache(device, no_waiting, options, kind, queries):
    lengths = ints(15, 15, 15) if kind == "level" else ints(15, 0, 48 - queries)
    pads = ints(3, 0, 17) if kind in ("ragged", "pages") else ints(0, 0, 0)
    held, tokens = torch.randn(3, 48, 2, 2, 16), torch.arange(48)
    held[(tokens >= lengths[:, None]) | (tokens < pads[:, None])] = NAN
    q, k, v = (torch.randn(3, queries, heads, 16) for heads in (4, 2, 2))
    angles, interleaved = torch.randn(48, 6), KINDS.index(kind) % 2 == 0
    rotary, after, wanted = (angles.cos(), angles.sin()), held.double(), []
    for n, (first, length) in enumerate(zip(pads.tolist(), lengths.tolist(), strict=True)):
        new = torch.arange(length, length + queries)
        after[n, new, 0], after[n, new, 1] = turned(k[n], *rotary, new, interleaved), v[n].double()
        own = turned(q[n], *rotary, new if options else new[:1], interleaved)
        wanted.append(dense(n, own, *after[n, first : length + queries].unbind(1), options))

    state = torch.get_rng_state()
    caches, given = stored(kind, held)
    given["cache_seqlens"] = 15 if kind == "level" else lengths
    given |= {"cache_leftpad": pads} if pads.any() else {}
    own, given = on(device, (q, *caches, k, v, *rotary)), on(device, given | options)
    with no_waiting():
        got = fa.flash_attn_with_kvcache(
            *own, **given, rotary_interleaved=interleaved, return_softmax_lse=True
        )
    close(got, [torch.stack(x) for x in zip(*wanted, strict=True)])
    torch.set_rng_state(state)
    close(own[1:3], stored(kind, after)[0])


@pytest.mark.parametrize("hidden", [{"cache_leftpad": ints(33)}, {"window_size": (17, 0)}])
def test_what_a_cache_holds_before_the_keys_in_sight_has_no_effect(cpu_target, hidden):
    q, (k, v) = torch.randn(1, 20, 2, 16).bfloat16(), torch.randn(2, 1, 70, 2, 16).bfloat16()
    wanted = fa.flash_attn_with_kvcache(q, k, v, **hidden)
    k[:, :33] = v[:, :33] = NAN
    assert torch.equal(fa.flash_attn_with_kvcache(q, k, v, **hidden), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_page_may_repeat_and_those_out_of_sight_may_be_any(device, dtype):
    q, (k, v) = torch.randn(1, 1, 4, 16).to(dtype), torch.randn(2, 3, 16, 2, 16).to(dtype)
    table, options = ints(-1, 1, 0, 1, 99)[None], {"window_size": (40, 0)}
    given = on(device, {"cache_seqlens": ints(60), "block_table": table})
    got = fa.flash_attn_with_kvcache(*on(device, (q, k, v)), **given, **options)
    seen = (x[[1, 0, 1]].flatten(0, 1)[:44] for x in (k, v))
    close(got, dense(0, q[0], *seen, options)[:1], 2e-5 if dtype == torch.float32 else 2**-7)


@pytest.mark.parametrize("queries", [(1, 2, 0), (19, 1, 30)])
def test_packed_queries_on_pages(device, no_waiting, options, queries):
    (q, k, v), bounds = packed(queries)
    held = torch.full((3, 48, 2, 2, 16), NAN)
    held[torch.arange(48) < bounds[1].diff()[:, None]] = torch.stack([k, v], 1)
    caches, given = stored("pages", held)
    own, given = on(device, (q, *caches, *bounds, max(queries), 40)), on(device, given | options)
    with no_waiting():
        got = fa.flash_attn_varlen_func(*own, **given, return_attn_probs=True)
    close(got[:2], dense_packed(q, k, v, *bounds, options))


class Largest(TorchDispatchMode):
    """Finds the most bytes that any result adds to the storages that it was told of."""

    def __init__(self, *known):
        super().__init__()
        self.known, self.bytes = {x.untyped_storage().data_ptr() for x in known}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if torch.is_tensor(result) and result.untyped_storage().data_ptr() not in self.known:
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("kind", ["level", "ragged", "rows", "pages"])
def test_a_step_copies_nothing_of_the_cache(kind):
    q, cache = torch.randn(2, 1, 4, 64), torch.zeros(2, 4096, 2, 64)
    given = {"cache_seqlens": 4000 if kind == "level" else ints(4000, 300)}
    given |= {"cache_batch_idx": ints(1, 0)} if kind == "rows" else {}
    if kind == "pages":
        cache, given["block_table"] = cache.view(32, 256, 2, 64), torch.randperm(32).view(2, 16)
    new = q[:, :, :2]
    with Largest(cache) as largest, torch.autocast("cpu"):
        fa.flash_attn_with_kvcache(q, cache, cache, new, new, **given, alibi_slopes=torch.rand(4))
    assert 0 < largest.bytes <= cache.nbytes // 100


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cache_seqlens": 7}, "leave room"),
        ({"cache_seqlens": -1}, "at least 0"),
        ({"cache_seqlens": None}, "all of k, v and cache_seqlens"),
        ({"cache_seqlens": ints(1, 7)}, r"leave room.*got 7 at \[1\]"),
        ({"cache_seqlens": ints(-2, 1)}, "at least 0"),
        ({"cache_seqlens": torch.tensor([2**63 - 1, 1])}, "leave room"),
        ({"cache_seqlens": ints(1)}, r"cache_seqlens must have shape \(batch,\)"),
        ({"cache_batch_idx": ints(0, 3)}, "cache_batch_idx must name"),
        ({"cache_batch_idx": ints(-1, 0)}, "cache_batch_idx must name"),
        ({"cache_leftpad": ints(0, 4)}, "cache_leftpad must be"),
        ({"block_table": ints([0, 1], [2, -1]), "cache_seqlens": 7}, r"got -1 at \[1, 1\]"),
        ({"block_table": ints([3, 1], [2, 0])}, "block_table must name"),
        ({"block_table": ints([0], [1]), "cache_seqlens": 8}, "leave room"),
        ({"block_table": ints([0], [1]), "cache_batch_idx": ints(0, 1)}, "no rows"),
        ({"rotary_cos": torch.ones(4, 2), "rotary_sin": torch.ones(4, 2)}, "a row for each"),
        ({"rotary_cos": torch.ones(9, 5), "rotary_sin": torch.ones(9, 5)}, "at most size / 2"),
        ({"rotary_cos": torch.ones(9, 2)}, "all of rotary_cos"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes must have shape"),
        ({"softmax_scale": math.nan}, "scale must be finite"),
        ({"softcap": math.inf}, "softcap must be positive"),
    ],
)
def test_a_bad_step_is_refused_before_it_writes(given, message):
    new, cache = torch.ones(2, 2, 1, 8), torch.zeros(3, 8, 1, 8)
    with pytest.raises(ValueError, match=message):
        fa.flash_attn_with_kvcache(new, cache, cache, new, new, **{"cache_seqlens": 3} | given)
    assert not cache.any()


@pytest.mark.parametrize(
    ("dtype", "size", "slopes", "message"),
    [
        (torch.float64, 8, None, "all float32"),
        (torch.float32, 640, None, "head sizes"),
        (torch.float32, 8, ints(1), "floating-point"),
    ],
)
def test_what_attention_refuses_is_not_written_either(dtype, size, slopes, message):
    new, cache = torch.ones(2, 2, 1, size, dtype=dtype), torch.zeros(2, 8, 1, size, dtype=dtype)
    with pytest.raises((TypeError, ValueError), match=message):
        fa.flash_attn_with_kvcache(
            new, cache, cache, new, new, cache_seqlens=3, alibi_slopes=slopes
        )
    assert not cache.any()


@pytest.mark.parametrize("name", ["cache_batch_idx", "cache_leftpad", "block_table"])
def test_a_list_is_not_taken_for_an_absent_table(name):
    x = torch.ones(1, 2, 1, 8)
    with pytest.raises(TypeError, match=f"{name} must be a torch.Tensor"):
        fa.flash_attn_with_kvcache(x, x, x, **{name: [0]})


def test_bad_sequences_are_refused():
    inputs, (cu_q, cu_k) = packed()
    for bad in cu_k + 1, cu_k.flip(0), cu_k - 1:
        with pytest.raises(ValueError, match="cu_seqlens_k must ascend"):
            fa.flash_attn_varlen_func(*inputs, cu_q, bad, 30, 40)
    with pytest.raises(ValueError, match="longer than max_seqlen_q"):
        fa.flash_attn_varlen_func(*inputs, cu_q, cu_k, 29, 40, alibi_slopes=torch.ones(3, 4))
    with pytest.raises(ValueError, match=r"q must have shape \(batch, length, heads, size\)"):
        fa.flash_attn_func(*inputs)
    with pytest.raises(ValueError, match=r"qkv must have shape \(total, 3,"):
        fa.flash_attn_varlen_qkvpacked_func(torch.ones(50, 2, 4, 8), cu_q, 30)


def test_a_compiled_step_follows_its_lengths_and_checks_them():
    q, k, v = (torch.randn(3, 1, heads, 16) for heads in (4, 2, 2))
    caches, given = stored("pages", torch.randn(3, 48, 2, 2, 16))
    caches, copies = on("cpu", caches), on("cpu", caches)
    step = torch.compile(fa.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    for lengths in ints(1, 2, 3), ints(47, 16, 30):
        wanted = fa.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, **given)
        close([step(q, *copies, k, v, cache_seqlens=lengths, **given), *copies], [wanted, *caches])
    with pytest.raises(RuntimeError, match="leave room"):
        step(q, *copies, k, v, cache_seqlens=ints(48, 0, 0), **given)


def test_an_additive_mask_is_not_read_inside_out():
    with pytest.raises(ValueError, match=r"1 for a token.*got -10000.0 at \[0, 2\]"):
        bert_padding.unpad_input(torch.ones(1, 3, 4), torch.tensor([[0, 0, -1e4]]))


def test_none_is_an_unbounded_side():
    inputs = torch.randn(3, 1, 20, 2, 8)
    got = fa.flash_attn_func(*inputs, window_size=(None, 3))
    close([got[0]], dense(0, *inputs[:, 0], {"window_size": (-1, 3)})[:1])


def test_padding_is_removed_and_restored():
    x, mask = torch.randn(2, 3, 4), ints([0, 1, 1], [1, 0, 0])
    tokens, indices, bounds, longest, used = bert_padding.unpad_input(x, mask)
    assert (bounds.tolist(), longest, used.tolist()) == ([0, 2, 3], 2, [2, 1])
    assert torch.equal(bert_padding.pad_input(tokens, indices, 2, 3), x * mask[..., None])


@pytest.fixture
def activated():
    assert torch_attention.current_flash_attention_impl() != "longattn"
    fa.activate_for_torch()
    yield
    torch_attention.restore_flash_attention_impl()
    x, bounds = torch.ones(2, 1, 8), ints(0, 2)
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        varlen.varlen_attn(x, x, x, bounds, bounds, 2, 2)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (5, 2)])
def test_varlen_attn_trains_on_the_cpu(activated, window):
    inputs, bounds = packed()
    own, options = learning(on("cpu", inputs)), {"softmax_scale": 0.4, "window_size": window}
    given = {"scale": 0.4, "window_size": window, "return_aux": varlen.AuxRequest(lse=True)}
    got = varlen.varlen_attn(*own, *bounds, 30, 40, **given, enable_gqa=True)
    wanted = dense_packed(*learning(inputs), *bounds, options)
    close(with_gradients(got, own), with_gradients(wanted, inputs))


@pytest.mark.parametrize("paged", [False, True])
def test_varlen_attn_reads_a_cache(activated, paged):
    (q, k, v), bounds = packed()
    held = torch.full((3, 48, 2, 2, 16), NAN)
    held[torch.arange(48) < bounds[1].diff()[:, None]] = torch.stack([k, v], 1)
    caches, given = stored("pages", held) if paged else (held.flatten(0, 1).unbind(1), {})
    given |= {"seqused_k": bounds[1].diff(), "window_size": (-1, 0), "enable_gqa": True}
    out, starts = torch.empty_like(q), None if paged else ints(0, 48, 96, 144)
    varlen.varlen_attn_out(out, q, *caches, bounds[0], starts, 30, 48, **given)
    close([out], dense_packed(q, k, v, *bounds, {"causal": True})[:1])
