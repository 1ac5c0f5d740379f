"""The flash-attn functions on a cache: appending, rotary tables and pages."""

import math

import pytest
import torch
from support.flash import NAN, close, dense, dense_packed, ints, on, packed, stored
from torch.utils._python_dispatch import TorchDispatchMode

from longattn.compat import flash_attn as fa


def turned(x, cos, sin, positions, interleaved):
    x, pairs = x.double().clone(), cos.shape[1]
    real = torch.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    angles = torch.complex(cos.double(), sin.double())[positions, None]
    product = torch.complex(x[..., real], x[..., imaginary]) * angles
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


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
