"""The flash-attn functions, against dense attention on one sequence at a time."""

import inspect

import pytest
import torch
from support.flash import (
    NAN,
    close,
    dense,
    dense_packed,
    ints,
    learning,
    on,
    packed,
    with_gradients,
)

from longattn.compat import flash_attn as fa
from longattn.compat.flash_attn import bert_padding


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
