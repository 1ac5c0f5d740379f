"""Tensors of more than 2**31 elements. This needs about 24 GB of GPU memory."""

import pytest
import torch

import longattn

LENGTH, SIZE = 2**14, 64
BATCH = 2**31 // (LENGTH * SIZE) + 1
PATTERNS = {
    "window": lambda: longattn.Window(16, 16),
    "graph": lambda: longattn.Graph(torch.randint(LENGTH, (LENGTH, 2))),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_the_last_batch_item_equals_a_separate_run(name, device):
    pattern = PATTERNS[name]()
    one = torch.randn(2, 1, 1, LENGTH, SIZE, device=device, dtype=torch.bfloat16)

    def last_results(query):
        # Only the query is large in memory. The output and the gradients all are.
        key, value = (x.expand_as(query).requires_grad_() for x in one)
        out = longattn.attention(query.requires_grad_(), key, value, pattern)
        grads = torch.autograd.grad(out, (query, key, value), query.detach())
        return [x[-1].clone() for x in (out.detach(), *grads)]

    query = torch.randn(BATCH, 1, LENGTH, SIZE, device=device, dtype=torch.bfloat16)
    expected = last_results(query[-1:].clone())
    assert all(map(torch.equal, last_results(query), expected))
