"""`attention` under the transforms of `torch.func`."""

import pytest
import torch

import longattn
from longattn import BlockSparse, Graph, Window

PATTERNS = [Window(3, 1, [1, 2]), Graph.pyramid(8, [2]), BlockSparse(torch.ones(3, 3).tril(), 4)]


def loss_of(pattern, device, dense):
    real = (torch.arange(12, device=device) != 5)[None]

    def loss(x, sinks):
        query, key, value = x[0], x[1], x[2]
        if not dense:
            out, lse = longattn.attention(
                query, key, value, pattern, key_mask=real, sinks=sinks, return_lse=True
            )
            return out.sin().sum() + lse.sum()
        visible = pattern.to_dense(12, 12).to(device) & real
        scores = (query @ key.mT / 2).masked_fill(~visible, -torch.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(1, 2, 12, 1)], -1)
        return (scores.softmax(-1)[..., :-1] @ value).sin().sum() + scores.logsumexp(-1).sum()

    return loss


@pytest.mark.parametrize("pattern", PATTERNS, ids=repr)
@pytest.mark.parametrize("transform", ["grad", "jacrev", "per_sample"])
def test_gradients_equal_dense_attention(pattern, transform, device):
    samples, sinks = torch.randn(2, 3, 1, 2, 12, 4, device=device), torch.randn(2, device=device)

    def gradients(dense):
        loss = loss_of(pattern, device, dense)
        if transform == "per_sample":
            return torch.vmap(torch.func.grad(loss, (0, 1)), (0, None))(samples, sinks)
        return getattr(torch.func, transform)(loss, (0, 1))(samples[0], sinks)

    torch.testing.assert_close(gradients(False), gradients(True), rtol=1e-4, atol=1e-4)


def test_second_and_forward_derivatives_are_refused(device):
    x, sinks = torch.randn(3, 1, 2, 12, 4, device=device), torch.randn(2, device=device)
    first = torch.func.grad(loss_of(PATTERNS[0], device, dense=False))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda x: first(x, sinks).sum())(x)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(loss_of(PATTERNS[0], device, dense=False), (x, sinks), (x, sinks))


def test_functionalize_keeps_the_result(device):
    x, sinks = torch.randn(3, 1, 2, 12, 4, device=device), torch.randn(2, device=device)
    loss = loss_of(PATTERNS[0], device, dense=False)
    assert torch.equal(torch.func.functionalize(loss)(x, sinks), loss(x, sinks))


def test_no_samples_give_empty_results_and_gradients():
    samples, sinks = torch.randn(0, 3, 1, 2, 12, 4), torch.randn(2)
    per_sample = torch.vmap(torch.func.grad(loss_of(PATTERNS[0], "cpu", dense=False)), (0, None))
    assert per_sample(samples, sinks).shape == samples.shape


def test_one_prefix_as_a_tensor_is_one_number_under_a_mode_too():
    with torch.overrides.BaseTorchFunctionMode():
        here, there = (
            longattn.Ranges.prefix_lm(torch.tensor(3), 8, 8, device=x) for x in ("cpu", "meta")
        )
    assert torch.equal(here.to_dense(8, 8), longattn.Ranges.prefix_lm(3, 8, 8).to_dense(8, 8))
    assert there._stop.is_meta


def test_each_sample_may_have_its_own_prefix():
    def attend(x, prefix):
        return longattn.attention(*x, longattn.Ranges.prefix_lm(prefix, 12, 12))

    samples, prefixes = torch.randn(2, 3, 1, 2, 12, 4), torch.tensor([3, 7])
    expected = torch.stack([attend(x, n) for x, n in zip(samples, prefixes, strict=True)])
    assert torch.equal(torch.vmap(attend)(samples, prefixes), expected)
