"""The backward pass sees what the forward pass saw, whatever hooks do and users edit."""

import io

import pytest
import torch
from support import oracle

import longattn
from longattn import Window


def test_an_edited_mask_is_noticed_in_the_backward_pass():
    query, key, value = oracle.inputs(9)
    real = torch.ones(1, 9, dtype=torch.bool)
    out = longattn.attention(query.requires_grad_(), key, value, Window(2, 2), key_mask=real)
    real[0, 3] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_backward_pass_uses_the_masks_that_hooks_saved():
    query, key, value = oracle.inputs(9)
    real = torch.arange(9)[None] != 3

    def attend():
        return longattn.attention(query, key.requires_grad_(), value, Window(2, 2), key_mask=real)

    (expected,) = torch.autograd.grad(attend().sum(), key)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        out = attend()
    real.fill_(True)
    assert torch.equal(torch.autograd.grad(out.sum(), key)[0], expected)


def sharing_hooks():
    kept = {}
    return lambda x: kept.setdefault((x.data_ptr(), x.shape, x.stride()), x), lambda x: x


def offloading_hooks():
    def pack(tensor):
        torch.save(tensor, file := io.BytesIO())
        return file.getvalue()

    return pack, lambda stored: torch.load(io.BytesIO(stored))


@pytest.mark.parametrize("hooks", [sharing_hooks, offloading_hooks])
@pytest.mark.parametrize("shared", ["bias", "table"])
def test_hooks_may_share_or_store_what_two_calls_save(shared, hooks):
    leaves, large = [x.requires_grad_() for x in oracle.inputs(20)], torch.arange(400).view(20, 20)
    by_bias = {"pattern": Window(5, 2), "bias": large % 7 / 7}
    options = by_bias if shared == "bias" else {"pattern": longattn.Select(large[:, :4] % 19)}

    def loss():
        return sum(longattn.attention(*leaves, scale=x, **options).sin().sum() for x in (0.1, 0.5))

    with torch.autograd.graph.saved_tensors_hooks(*hooks()):
        hooked = loss()
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves) for x in (hooked, loss())))


def test_autocast_saves_its_own_copy_of_a_constant_cache():
    query, key, value = oracle.inputs(2, 30)
    with torch.autocast("cpu", torch.bfloat16):
        outs = [longattn.attention(query.requires_grad_(), key, value, Window(5, 0)) for _ in "ab"]
    (expected,) = torch.autograd.grad(outs[0].sum(), query)
    key.zero_()
    assert torch.equal(torch.autograd.grad(outs[1].sum(), query)[0], expected)
