"""Launches that fill a GPU, where blocks share multiprocessors and copies arrive late."""

import pytest
import torch
from support import oracle

import longattn
from longattn._spec.signatures.attention import CUDA_TILED_SIZES

LENGTH = 2000
PATTERNS = {
    "window": longattn.Window(256, 256),
    "causal": longattn.Window(None, 0),
    "blocks": longattn.BlockSparse.bigbird(LENGTH, 64),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", CUDA_TILED_SIZES)
@pytest.mark.parametrize("name", PATTERNS)
def test_results_match_dense_attention(name, size, dtype, device):
    inputs = oracle.inputs(LENGTH, heads=32, key_heads=16, size=size, dtype=dtype, device=device)
    hidden, grad = ~PATTERNS[name].to_dense(LENGTH, LENGTH).to(device), torch.randn_like(inputs[0])

    def dense(query, key, value):
        key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        return (query @ key.mT * size**-0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ value

    def step(attention, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        out = attention(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(dtype))]

    with oracle.poisoned():
        ours = step(lambda *inputs: longattn.attention(*inputs, PATTERNS[name]), dtype)
    for found, exact, plain in zip(
        ours, step(dense, torch.float32), step(dense, dtype), strict=True
    ):
        assert (found - exact).abs().max() <= 2 * (plain - exact).abs().max()
        assert (found - exact).norm() <= 2 * (plain - exact).norm()
