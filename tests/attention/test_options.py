"""Every option of `attention`, with every kind of pattern."""

import math
from unittest import mock

import pytest
import torch
from support import oracle
from torch.utils.checkpoint import checkpoint

import longattn
from longattn import BlockSparse, Graph, Window
from longattn.ops import _masks

LENGTH = 150


def generator():
    return torch.Generator().manual_seed(2)


PATTERNS = {
    "window": lambda: Window(20, 11),
    "dilated": lambda: Window(9, 0, dilation=[1, 3]),
    "graph": lambda: Graph(torch.randint(-20, LENGTH, (LENGTH, 9), generator=generator())),
    "blocks": lambda: BlockSparse(torch.rand(2, 7, 7, generator=generator()) < 0.4, 24),
}


@pytest.fixture(params=PATTERNS)
def pattern(request):
    return PATTERNS[request.param]()


def padding():
    mask = torch.rand(3, LENGTH, generator=generator()) < 0.8
    mask[1, :100] = False
    mask[2] = False
    return mask


def global_tokens():
    mask = torch.zeros(3, LENGTH, dtype=torch.bool)
    mask[0, [0, 77, LENGTH - 1]] = mask[1, 120] = True
    return mask


def documents():
    ordered = torch.tensor([0, 1, 2, 3]).repeat_interleave(torch.tensor([1, 70, 14, 65]))
    scattered = torch.randint(-1, 2, (LENGTH,), generator=generator()) * 2**40
    return torch.stack([ordered, scattered, torch.zeros(LENGTH, dtype=torch.long)])


OPTIONS = {
    "key_mask": lambda: {"key_mask": padding()},
    "global_mask": lambda: {"global_mask": global_tokens()},
    "segment_ids": lambda: {"segment_ids": documents()},
    "softcap": lambda: {"softcap": 1.5},
    "wide softcap": lambda: {"softcap": 5000.0},
    "sinks": lambda: {"sinks": torch.tensor([0.5, -math.inf])},
    "dropout": lambda: {"dropout_p": 0.3},
    "all but global_mask": lambda: {
        "key_mask": padding().long(),
        "segment_ids": documents(),
        "softcap": 2.0,
        "sinks": torch.tensor([0.5, -1.0]),
        "dropout_p": 0.2,
    },
    "all but dropout": lambda: {
        "key_mask": padding().float(),
        "global_mask": global_tokens().int(),
        "segment_ids": documents(),
        "softcap": 2.0,
        "sinks": torch.tensor([0.5, -1.0]),
    },
}


@pytest.mark.emulated
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_matches_the_oracle(name, pattern, dtype, device):
    inputs = oracle.inputs(LENGTH, batch=3, key_heads=1, dtype=dtype, device=device)
    oracle.check(*inputs, pattern, **OPTIONS[name]())


@pytest.mark.emulated
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("queries", "q_offset"), [(1, None), (3, 76), (50, 60)])
def test_some_queries_against_a_cache(name, queries, q_offset, device):
    inputs = oracle.inputs(queries, LENGTH, batch=3, device=device)
    oracle.check(*inputs, Window(140, 2, [1, 2]), q_offset=q_offset, **OPTIONS[name]())


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("others", [{}, {"global_mask": global_tokens()}], ids=["plain", "global"])
def test_padded_keys_have_no_effect(pattern, dtype, others, device):
    query, key, value = oracle.inputs(LENGTH, batch=3, dtype=dtype, device=device)
    clean = oracle.check(query, key, value, pattern, key_mask=padding(), **others)
    padded = ~padding().to(device)[:, None, :, None]
    key, value = key.masked_fill(padded, math.nan), value.masked_fill(padded, math.inf)
    dirty = oracle.check(query, key, value, pattern, key_mask=padding(), **others)
    assert all(map(torch.equal, clean, dirty))
    assert not any(grad.masked_select(padded).any() for grad in dirty[3:])


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_a_query_with_no_keys_gives_zeros(dtype, device):
    inputs = oracle.inputs(16, dtype=dtype, device=device)
    mask = torch.arange(16)[None] >= 10
    out, lse, *grads = oracle.check(*inputs, Window(2, 2), key_mask=mask)
    assert not out[:, :, :8].any() and not grads[0][:, :, :8].any()
    assert (lse[:, :, :8] == -math.inf).all()
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.emulated
def test_packed_documents_equal_separate_calls(device):
    query_lengths, key_lengths = [0, 1, 0, 1], [0, 3, 0, 5]
    inputs = oracle.inputs(2, 8, heads=9, key_heads=3, device=device)
    ids = tuple(
        torch.arange(4).repeat_interleave(torch.tensor(lengths))[None].to(device)
        for lengths in (query_lengths, key_lengths)
    )
    packed = longattn.attention(*inputs, Window(None, None), segment_ids=ids)
    parts = [
        x.split(n, 2) for x, n in zip(inputs, [query_lengths, *[key_lengths] * 2], strict=True)
    ]
    alone = [longattn.attention(*part, Window(None, None)) for part in zip(*parts, strict=True)]
    torch.testing.assert_close(packed, torch.cat(alone, 2))


@pytest.mark.emulated
def test_a_document_that_only_one_side_has(device):
    ids = torch.tensor([[5] * 40 + [9] * 40]), torch.tensor([[1] * 30 + [9] * 10 + [20] * 5])
    oracle.check(*oracle.inputs(80, 45, device=device), Window(None, None), segment_ids=ids)


@pytest.mark.emulated
def test_decoding_prepares_only_the_window_of_its_documents(device):
    inputs, ones = oracle.inputs(1, 5000, device=device), torch.ones(1, 5000, dtype=torch.long)
    with mock.patch.object(_masks, "_segments", wraps=_masks._segments) as segments:
        oracle.check(*inputs, Window(99, 0), key_mask=ones, segment_ids=ones)
    assert {call.args[1].shape for call in segments.call_args_list} == {(1, 100)}


def test_every_token_global(device):
    everyone = torch.ones(1, 40, dtype=torch.bool)
    oracle.check(*oracle.inputs(40, device=device), Window(0, 0), global_mask=everyone)


def weights(pattern, device, seed=0, **options):
    """Expose the weights of uniform attention, with queries of zero and one-hot values."""
    zeros = torch.zeros(3, 2, LENGTH, 8, device=device)
    torch.manual_seed(seed)
    value = torch.eye(LENGTH, device=device).expand(3, 2, -1, -1)
    return longattn.attention(zeros, zeros, value, pattern, **options)


def test_dropout_doubles_the_half_that_it_keeps(pattern, device):
    whole, dropped = weights(pattern, device), weights(pattern, device, dropout_p=0.5)
    kept = dropped != 0
    torch.testing.assert_close(dropped[kept], 2 * whole[kept])
    assert abs(kept.sum() / whole.count_nonzero() - 0.5) < 0.03
    assert torch.equal(weights(pattern, device, dropout_p=0.5), dropped)
    assert not torch.equal(weights(pattern, device, seed=1, dropout_p=0.5), dropped)


def test_dropout_is_independent_along_every_axis(device):
    signs = (weights(Window(None, None), device, dropout_p=0.5) != 0).float() * 2 - 1
    for axis in range(4):
        assert (signs * signs.roll(1, axis)).mean().abs() < 0.02
    assert (signs * signs.mT).mean().abs() < 0.03


def test_dropout_with_global_tokens(pattern, device):
    options = {"global_mask": global_tokens().to(device), "dropout_p": 0.5}
    factors = (weights(pattern, device, **options) != 0).cpu() * 2.0
    assert 0.7 < factors[0, :, 77].mean() < 1.3 and 0.7 < factors[0, :, :, 77].mean() < 1.3
    oracle.check(
        *oracle.inputs(LENGTH, batch=3, device=device), pattern, dropout=factors, **options
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(pattern, reentrant, device):
    def attend(*inputs):
        return longattn.attention(*inputs, pattern, dropout_p=0.5).square()

    def gradients(function):
        inputs = [x.requires_grad_() for x in oracle.inputs(LENGTH, device=device)]
        torch.manual_seed(0)
        function(*inputs).sum().backward()
        return [x.grad for x in inputs]

    recomputed = gradients(lambda *inputs: checkpoint(attend, *inputs, use_reentrant=reentrant))
    assert all(map(torch.equal, gradients(attend), recomputed))


def test_no_dropout_leaves_the_generator_alone():
    inputs, before = oracle.inputs(5), torch.get_rng_state()
    longattn.attention(*inputs, Window(1, 1), dropout_p=0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["all but dropout", "all but global_mask"])
def test_the_same_bits_at_any_thread_count(pattern, name):
    inputs = oracle.inputs(LENGTH, batch=3, key_heads=1)
    oracle.assert_repeatable(lambda: oracle.check(*inputs, pattern, **OPTIONS[name]()))


@pytest.mark.parametrize("window", [Window(40, 40), Window(None, 0), Window(30, 0, 3)], ids=repr)
@pytest.mark.parametrize("length", [700, 40_000])
def test_one_long_head_gives_the_same_bits_at_any_thread_count(window, length):
    length = min(length, 3000) if window.left is None else length
    leaves = [x.requires_grad_() for x in (*oracle.inputs(length, heads=1), torch.zeros(1))]

    def run():
        out = longattn.attention(*leaves[:3], window, sinks=leaves[3])
        return out, *torch.autograd.grad(out, leaves, leaves[0].detach())

    oracle.assert_repeatable(run)
